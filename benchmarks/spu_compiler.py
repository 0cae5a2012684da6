"""The part of SPU's benchmark that is not timed: it compiles, shares the inputs and opens the outputs."""

from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import spu
import spu_network
from jax import Array, nn
from spu import libspu
from spu.utils import frontend
from spu_worker import configured, load_share, log_to, save_share

from capc.processes import Message, Parent

_SECRET = libspu.Visibility.VIS_SECRET
_NOBODY = -1


class Program:
    """Steps that each compute one named value from others. One compilation serves every batch."""

    def __init__(
        self, job: Message, settings: Message, teachers: int, queries: int, stack: int, rows: int
    ) -> None:
        self._job, self._folder, self._io = job, Path(job["folder"]), spu.Io(2, configured(settings))
        self._examples: dict[str, np.ndarray] = {}
        self._steps: list[Message] = []
        self._inputs: list[str] = []
        arrays = dict(np.load(self._folder / "arrays.npz"))
        x, noise = arrays.pop("x")[:queries], arrays.pop("noise", None)
        x = x.astype(np.int32 if job["result"] == "tally" else np.float32)
        self._weight_names = list(arrays)
        # A tally starts from counts that neither party knows.
        owned = settings["protocol"] == "CHEETAH" and job["result"] != "tally"
        querier, answerer = (0, 1) if owned else (_NOBODY, _NOBODY)
        stacks = [
            [self._share(f"{name}.{at}", array[at : at + stack], answerer) for name, array in arrays.items()]
            for at in range(0, teachers, stack)
        ]
        self._outputs = []
        for row in range(0, queries, rows):
            batch, total = self._share(f"x.{row}", x[row : row + rows], querier), f"total.{row}"
            self._outputs.append(self._step(self._compute, [batch, *stacks[0]], total))
            for weights in stacks[1:]:
                self._step(self._accumulate, [total, batch, *weights], total)
            if job["result"] == "round" and job.get("tally", True):
                drawn = self._share(f"noise.{row}", noise[row : row + rows].astype(np.int32))
                self._step(lambda counts, noise: counts + noise > teachers // 2, [total, drawn], "labels")

    def _compute(self, x: Array, *weights: Array) -> Array:
        result = self._job["result"]
        if result in ("relu", "tally"):
            return jnp.maximum(x, 0) if result == "relu" else x > 0
        named = dict(zip(self._weight_names, weights, strict=True))
        logits = spu_network.logits(self._job["architecture"], named, x)
        if result == "round":
            return (logits > 0).astype(jnp.int32).sum(0)
        if result == "argmax":
            return nn.one_hot(logits[0].argmax(1), logits.shape[2], dtype=bool)
        return logits[0]

    def _accumulate(self, total: Array, x: Array, *weights: Array) -> Array:
        return total + self._compute(x, *weights)

    def _share(self, name: str, array: np.ndarray, owner: int = _NOBODY) -> str:
        self._examples[name] = array = np.ascontiguousarray(
            array, array.dtype if array.dtype.kind == "i" else "f4"
        )
        self._inputs.append(name)
        for rank, share in enumerate(self._io.make_shares(array, _SECRET, owner)):
            save_share(self._folder / f"{name}.{rank}.npz", share)
        return name

    def _step(self, function: Callable[..., Array], inputs: list[str], output: str) -> str:
        code = function.__name__.strip("_<>")
        if twin := next((step for step in self._steps if step["code"] == code), None):
            self._examples[output] = self._examples[twin["output"]]
        else:
            examples, hidden = [self._examples[name] for name in inputs], [_SECRET] * len(inputs)
            executable, result = frontend.compile(
                frontend.Kind.JAX, function, examples, {}, inputs, hidden, lambda _: [output]
            )
            (self._folder / code).write_bytes(executable.code)
            self._examples[output] = np.zeros(result.shape, result.dtype)
        self._steps.append({"code": code, "inputs": inputs, "output": output})
        return output

    def described(self) -> Message:
        return {
            "folder": str(self._folder),
            "inputs": self._inputs,
            "steps": self._steps,
            "outputs": self._outputs,
        }

    def open(self) -> None:
        shares = (
            [load_share(self._folder / f"{name}.{rank}.npz") for rank in (0, 1)] for name in self._outputs
        )
        np.save(self._folder / "outputs.npy", np.concatenate(list(map(self._io.reconstruct, shares))))


def main() -> None:
    parent = Parent()
    for order in parent:
        if order.pop("step") == "compile":
            log_to(Path(order["job"]["folder"], "compiler.log"))
            try:
                program = Program(**order)
                parent.reply(**program.described())
            except spu_network.Unsupported as error:
                parent.reply(refusal=str(error))
        else:
            program.open()
            parent.reply()


if __name__ == "__main__":
    main()
