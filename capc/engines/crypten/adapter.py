"""All that touches CrypTen 0.4.1, and every workaround that it needs.

Shares come and go as int64 numpy arrays, with no scale attached. Whatever needs the other party, or
randomness, is CrypTen's own protocol.
"""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from capc.errors import InputError

FRACTION_BITS = 16
"""CrypTen's default. Each further bit makes its truncation fail four times as often."""


def require() -> None:
    if not all(map(find_spec, ("crypten", "omegaconf", "onnx"))):
        raise InputError(
            "the crypten engine needs CrypTen, which is not installed; run `make crypten`, or "
            "`pip install omegaconf onnx` and then `pip install --no-deps crypten==0.4.1`"
        )


def _load(rank: int, meeting: Path, *, dealer: bool, threads: int) -> Any:
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE="2",
        DISTRIBUTED_BACKEND="gloo",
        # Left alone, gloo listens on the host's public address. A file spares the rendezvous a port.
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        RENDEZVOUS=f"file://{meeting}",
        CUDA_VISIBLE_DEVICES="",
    )
    import torch

    torch.set_num_threads(threads)
    # CrypTen imports a private module of torch's from where it used to be.
    if not find_spec(old := "torch.onnx._internal.registration"):
        sys.modules[old] = import_module("torch.onnx._internal.torchscript_exporter.registration")
    import crypten

    crypten.set_grad_enabled(False)
    crypten.cfg.mpc.provider = "TTP" if dealer else "TFP"
    # This only turns on the counting of bytes.
    crypten.cfg.communicator.verbose = True
    # Every operation reads the settings, and OmegaConf takes longer over that than a small operation does.
    plain = {name: SimpleNamespace(**section) for name, section in crypten.cfg.config.items()}
    object.__setattr__(crypten.cfg, "config", SimpleNamespace(**plain))
    return crypten


def deal(meeting: Path, *, threads: int = 1) -> None:
    """Serve as CrypTen's trusted third party. It takes pickled requests, so only benchmarks use it."""
    _load(2, meeting, dealer=True, threads=threads).mpc.provider.TTPServer()


class CrypTenParty:
    """One of the two computing parties. Without a dealer, party 0 makes the triples."""

    def __init__(self, rank: int, meeting: Path, *, dealer: bool = False, threads: int = 1) -> None:
        crypten = _load(rank, meeting, dealer=dealer, threads=threads)
        crypten.init()
        self.rank, self.leads = rank, rank == 0
        self._torch, self._link = import_module("torch"), crypten.communicator.get()
        self._primitives = import_module("crypten.mpc.primitives")
        self._beaver = import_module("crypten.mpc.primitives.beaver")

    def _tensor(self, words: np.ndarray) -> Any:
        return self._torch.from_numpy(np.require(words, np.int64, ["C", "W"]))

    def _wrap(self, words: np.ndarray) -> Any:
        return self._primitives.ArithmeticSharedTensor.from_shares(self._tensor(words), precision=0)

    def _inputs(self, first: np.ndarray, second: np.ndarray) -> tuple[Any, Any]:
        """Party 0's `first` and party 1's `second`, shared bit by bit."""
        binary = self._primitives.BinarySharedTensor
        return binary(self._tensor(first), src=0), binary(self._tensor(second), src=1)

    def _as_number(self, bits: Any) -> np.ndarray:
        return self._beaver.B2A_single_bit(bits & 1).share.numpy()

    def share(self, shape: tuple[int, ...], integers: np.ndarray | None) -> np.ndarray:
        """A share of the sum of the parties' integers. A party with nothing to add gives None."""
        # CrypTen's constructor would pass the integers through float32.
        zeros = self._primitives.ArithmeticSharedTensor.PRZS(shape).share.numpy()
        return zeros if integers is None else zeros + integers

    def share_reals(self, shape: tuple[int, ...], reals: np.ndarray | None) -> np.ndarray:
        scaled = None if reals is None else np.rint(reals * 2.0**FRACTION_BITS).astype(np.int64)
        return self.share(shape, scaled)

    def reveal(self, x: np.ndarray) -> np.ndarray | None:
        """To party 0 alone."""
        opened = self._wrap(x).reveal(dst=0)
        return opened.numpy() if self.leads else None

    def negative(self, x: np.ndarray) -> np.ndarray:
        """1 where x < 0. These are the steps of CrypTen's comparison, less its copies and rescaling."""
        first, second = self._inputs(x, x)
        return self._as_number((first + second) >> 63)

    def zero(self, x: np.ndarray) -> np.ndarray:
        """1 where x = 0."""
        first, second = self._inputs(x, -x)
        return self._as_number(first.eq(second))

    def multiply(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self._beaver.mul(self._wrap(x), self._wrap(y)).share.numpy()

    def square(self, x: np.ndarray) -> np.ndarray:
        return self._beaver.square(self._wrap(x)).share.numpy()

    def matmul(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self._beaver.matmul(self._wrap(x), self._wrap(y)).share.numpy()

    def convolve(self, x: np.ndarray, kernels: np.ndarray, **options: Any) -> np.ndarray:
        """As torch's conv2d."""
        images, filters = self._wrap(x), self._wrap(kernels)
        # torch's integer convolution is a quarter faster in this layout.
        for each in (images, filters):
            each.share = each.share.contiguous(memory_format=self._torch.channels_last)
        return self._beaver.conv2d(images, filters, **options).share.numpy()

    def truncate(self, x: np.ndarray, bits: int = FRACTION_BITS) -> np.ndarray:
        """Each party divides its own share, in place. That is wildly wrong with probability |x| / 2^64."""
        return self._wrap(x).div_(1 << bits).share.numpy()

    def traffic(self) -> dict[str, int]:
        """Since the last call. Party 0 is at one end of every message, so its figures are the totals."""
        sent = {"bytes": int(self._link.comm_bytes), "round_trips": self._link.comm_rounds}
        self._link.reset_communication_stats()
        return sent
