"""One of the engine's two processes. Party 0 has the queries; party 1 has the weights and draws the noise."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from capc.engines.crypten.adapter import CrypTenParty
from capc.engines.crypten.network import SharedTeachers
from capc.engines.crypten.operations import decided, summed_ballots
from capc.mechanisms import Mechanism, parse
from capc.mechanisms.custom import load_mechanisms
from capc.models.architecture import Architecture
from capc.models.ensemble import Ensemble
from capc.processes import Message, Parent
from capc.roles import memory

_BATCH_VALUES = 1 << 17
"""A comparison holds dozens of copies of its input, and slows down once they outgrow the cache."""


class _Worker:
    def __init__(self, parent: Parent, start: Message) -> None:
        for path in start["mechanisms"]:
            load_mechanisms(Path(path))
        self._parent, self.party = parent, CrypTenParty(start["rank"], Path(start["meeting"]))
        self._shapes = [(Architecture.model_validate_json(text), count) for text, count in start["shapes"]]
        self._own = [Ensemble.load(path) for path in start["teachers"]]
        self._counts: np.ndarray = np.empty(0, np.int64)

    def vote(self, mechanism: Mechanism, order: Message) -> None:
        x = self.party.share_reals(tuple(order["shape"]), _load(order))
        self._counts = np.zeros((mechanism.cells(order["labels"]), len(x)), np.int64)
        for teachers, rows, voted in self._stacks(mechanism.effort(order["labels"]), len(x)):
            for at in range(0, len(x), rows):
                logits = teachers.logits(x[at : at + rows])
                self._counts[:, at : at + rows] += summed_ballots(self.party, mechanism, logits)
            if self.party.leads:
                self._parent.reply(progress=voted)

    def _stacks(self, effort: int, queries: int) -> Iterator[tuple[SharedTeachers, int, int]]:
        """Each stack, how many queries it takes at a time, and how many teachers have voted after it."""
        voted = 0
        for (architecture, count), own in zip_longest(self._shapes, self._own):
            widest = max(effort, *architecture.sizes[1:])
            rows = max(1, min(queries, _BATCH_VALUES // widest))
            step = max(1, _BATCH_VALUES // (widest * rows))
            for at in range(0, count, step):
                size, some = min(step, count - at), None if own is None else own[at : at + step]
                voted += size
                yield SharedTeachers(self.party, architecture, size, some), rows, voted

    def take_counts(self, mechanism: Mechanism, order: Message) -> None:
        """For public queries, on which the teachers have voted in the clear."""
        self._counts = self.party.share(tuple(order["shape"]), _load(order))

    def tally(self, mechanism: Mechanism, order: Message) -> None:
        noisy = self._counts
        if not self.party.leads or mechanism.publish:
            noisy = noisy + mechanism.noise.sample(noisy.size).reshape(noisy.shape)
        rows = max(1, _BATCH_VALUES // len(noisy))
        parts = [
            decided(self.party, mechanism, noisy[:, at : at + rows], order["teachers"])
            for at in range(0, noisy.shape[1], rows)
        ]
        if self.party.leads:
            outputs = {name: np.concatenate([part[name] for part in parts], -1) for name in parts[0]}
            save_file({name: np.ascontiguousarray(each) for name, each in outputs.items()}, order["file"])


def _load(order: Message) -> np.ndarray | None:
    return np.load(order["file"], allow_pickle=False) if "file" in order else None


def main() -> None:
    parent = Parent()
    memory.keep_freed()
    worker = _Worker(parent, next(iter(parent)))
    steps = {"vote": worker.vote, "take counts": worker.take_counts, "tally": worker.tally}
    parent.reply(**worker.party.traffic())
    for order in parent:
        steps[order["step"]](parse(*order["mechanism"]), order)
        parent.reply(**worker.party.traffic())


if __name__ == "__main__":
    main()
