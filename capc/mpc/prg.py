"""Masks: AES-128 in counter mode, keyed from the operating system's random source."""

import hmac
import secrets
from math import prod

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import DTypeLike

from capc.errors import ProtocolError

SEED_BYTES = 16
# Small enough to stay in the cache while it is encrypted again and again.
_ZEROS = memoryview(bytes(1 << 16))


def new_seed() -> bytes:
    return secrets.token_bytes(SEED_BYTES)


class Prg:
    """The stream of a seed for one purpose. Streams for different purposes are independent."""

    def __init__(self, seed: bytes, *purpose: str | int) -> None:
        if len(seed) != SEED_BYTES:
            raise ProtocolError(f"a seed has {len(seed)} bytes, not {SEED_BYTES}")
        derived = hmac.digest(seed, "/".join(map(str, purpose)).encode(), "sha256")
        self._aes = Cipher(algorithms.AES(derived[:16]), modes.CTR(derived[16:])).encryptor()

    def draw(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = prod(shape) * np.dtype(dtype).itemsize
        # update_into wants room for one more block.
        out = np.empty(size + 16, np.uint8)
        view = out.data
        for at in range(0, size, len(_ZEROS)):
            self._aes.update_into(_ZEROS[: size - at], view[at:])
        return out[:size].view(dtype).reshape(shape)
