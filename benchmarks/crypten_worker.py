"""One process of CrypTen's benchmark. Party 0 has the inputs, party 1 the weights, and party 2 deals."""

from pathlib import Path

import numpy as np

from capc.engines.crypten import adapter
from capc.engines.crypten.network import SharedTeachers, relu
from capc.engines.crypten.operations import decided, summed_ballots
from capc.mechanisms import Binary, GNMax
from capc.models.ensemble import Ensemble
from capc.processes import Message, Parent

# Only their ballots and decisions are used, so sigma plays no part.
_SIGNS, _ARGMAX = Binary(1.0), GNMax(1.0)


class Worker:
    def __init__(self, party: adapter.CrypTenParty, folder: Path, result: str) -> None:
        self._party, self._folder, self._result = party, folder, result

    def load(self, teachers: int, queries: int, stack: int, rows: int) -> None:
        party, arrays = self._party, np.load(self._folder / "arrays.npz")
        x = arrays["x"][:queries]
        self._batches = np.split(party.share_reals(x.shape, x if party.leads else None), queries // rows)
        if self._result == "relu":
            return
        everyone, noise = Ensemble.load(self._folder / "teachers.safetensors"), arrays["noise"][:queries].T
        self._teachers = teachers
        self._stacks = [
            SharedTeachers(
                party, everyone.architecture, stack, None if party.leads else everyone[at : at + stack]
            )
            for at in range(0, teachers, stack)
        ]
        self._noise = party.share(noise.shape, None if party.leads else noise.astype(np.int64))

    def run(self) -> None:
        self._outputs = [self._compute(x) for x in self._batches]
        if self._result == "round":
            decided(self._party, _SIGNS, np.concatenate(self._outputs).T + self._noise, self._teachers)

    def _compute(self, x: np.ndarray) -> np.ndarray:
        if self._result == "relu":
            return relu(self._party, x)
        if self._result == "logits":
            return self._stacks[0].logits(x)[0]
        mechanism = _SIGNS if self._result == "round" else _ARGMAX
        return sum(summed_ballots(self._party, mechanism, stack.logits(x)) for stack in self._stacks).T

    def traffic(self) -> Message:
        return self._party.traffic()

    def open(self) -> None:
        if (outputs := self._party.reveal(np.concatenate(self._outputs))) is not None:
            np.save(self._folder / "outputs.npy", outputs)


def main() -> None:
    parent = Parent()
    start = next(iter(parent))
    folder, threads = Path(start["folder"]), start["threads"]
    if start["rank"] == 2:
        parent.reply()
        return adapter.deal(folder / start["meeting"], threads=threads)
    party = adapter.CrypTenParty(
        start["rank"], folder / start["meeting"], dealer=start["dealer"], threads=threads
    )
    worker = Worker(party, folder, start["result"])
    party.traffic()
    parent.reply()
    for order in parent:
        parent.reply(**getattr(worker, order.pop("step"))(**order) or {})


if __name__ == "__main__":
    main()
