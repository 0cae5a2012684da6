"""One computing party of SPU's benchmark. It runs what spu_compiler.py has prepared, and needs no JAX."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import spu
from spu import libspu

from capc.processes import Message, Parent

_LINK_DETAILS = re.compile(r"total send bytes (\d+), recv bytes (\d+), send actions (\d+)")


def configured(settings: Message) -> libspu.RuntimeConfig:
    fields = {
        "protocol": settings["protocol"],
        "field": f"FM{settings['ring']}",
        "fxp_fraction_bits": settings["fraction_bits"],
        "max_concurrency": settings["threads"],
        # Local truncation, as CrypTen's: free, and rarely wildly wrong.
        "trunc_allow_msb_error": True,
        "cheetah_2pc_config": {
            "ot_kind": settings["transfer"],
            "disable_matmul_pack": not settings["packed"],
            # A product may be one last place off, as capc's may.
            "enable_mul_lsb_error": True,
        },
        # With this, CHEETAH knows who owns the queries and the weights, and saves half of each product.
        "experimental_enable_colocated_optimization": settings["protocol"] == "CHEETAH",
        # SPU tells its bytes only in this profile.
        "enable_pphlo_profile": True,
    }
    # The kind of transfer can be set in no other way.
    config = libspu.RuntimeConfig()
    if not config.ParseFromJsonString(json.dumps(fields)):
        raise ValueError(f"SPU does not take the settings {fields}")
    return config


@cache
def log_to(path: Path) -> None:
    path.touch()
    options = libspu.logging.LogOptions()
    options.enable_console_logger, options.system_log_path = False, str(path)
    libspu.logging.setup_logging(options)


def save_share(path: Path, share: libspu.Share) -> None:
    np.savez(path, *(np.frombuffer(part, np.uint8) for part in (share.meta, *share.share_chunks)))


def load_share(path: Path) -> libspu.Share:
    share = libspu.Share()
    with np.load(path) as file:
        share.meta, *share.share_chunks = (part.tobytes() for part in file.values())
    return share


class Worker:
    def __init__(self, start: Message) -> None:
        self._rank = start["rank"]
        log_to(log := Path(start["folder"]) / f"{start['ports'][self._rank]}.log")
        self._log = log.open()
        link = libspu.link.Desc()
        link.recv_timeout_ms = link.http_timeout_ms = 600_000
        link.connect_retry_times, link.connect_retry_interval_ms = 300, 100
        link.http_max_payload_size = 32 << 20
        for rank, port in enumerate(start["ports"]):
            link.add_party(str(rank), f"127.0.0.1:{port}")
        self._runtime = spu.Runtime(libspu.link.create_brpc(link, self._rank), configured(start["settings"]))

    def load(self, folder: str, inputs: list[str], steps: list[Message], outputs: list[str]) -> None:
        self._folder = Path(folder)
        for name in inputs:
            self._runtime.set_var(name, load_share(self._folder / f"{name}.{self._rank}.npz"))
        self._outputs = outputs
        self._steps = [
            libspu.Executable(
                name=step["code"],
                input_names=step["inputs"],
                output_names=[step["output"]],
                code=(self._folder / step["code"]).read_bytes(),
            )
            for step in steps
        ]

    def run(self) -> None:
        for step in self._steps:
            self._runtime.run(step)

    def traffic(self) -> Message:
        steps = np.array(_LINK_DETAILS.findall(self._log.read()), int)
        assert len(steps) == len(self._steps), "SPU's log does not tell every step's bytes"
        sent, received, sends = steps.sum(0).tolist()
        return {"bytes": sent + received, "round_trips": sends}

    def save(self) -> None:
        for name in self._outputs:
            save_share(self._folder / f"{name}.{self._rank}.npz", self._runtime.get_var(name))


def main() -> None:
    parent = Parent()
    worker = Worker(next(iter(parent)))
    parent.reply()
    for order in parent:
        parent.reply(**getattr(worker, order.pop("step"))(**order) or {})


if __name__ == "__main__":
    main()
