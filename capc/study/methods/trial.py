"""What every method of a study works with: the cell, its split, the cache, and how models are scored."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from capc.data.records import Records, targets_of
from capc.data.splitting.split import Split
from capc.errors import InputError
from capc.learn.metrics import Scorer, evaluate
from capc.study.cache import ArrayCache
from capc.study.cell import Cell, digest
from capc.study.datasets import Dealt
from capc.study.record import Measure, Stage

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Trial:
    cell: Cell
    dealt: Dealt
    cache: ArrayCache
    tuning: bool
    """Then it is scored on the validation people, and never sees the test set."""

    @property
    def parts(self) -> Split:
        return self.dealt.parts

    @property
    def single_label(self) -> bool:
        return self.parts.schema.single_label

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.parts.schema.image_shape or self.parts.schema.input_shape

    def key(self, *parts: Any) -> str:
        """Of the split, and whatever else a result depends on."""
        return digest(self.dealt.key, *parts)

    def seed(self, *purpose: Any) -> int:
        return int(digest(self.cell.seed, *purpose)[:15], 16)

    def remembered(self, key: str, make: Callable[[], T]) -> T:
        if key not in self.dealt.memory:
            self.dealt.memory[key] = make()
        return self.dealt.memory[key]

    def targets(self, records: Records) -> np.ndarray:
        return targets_of(records, single_label=self.single_label)

    def scored(self, model: Scorer, stage: Stage, querier: int = 1, round: int = 1) -> Iterator[Measure]:
        records = self.parts.validation if self.tuning else self.parts.test
        assert records is not None
        scores = model.scores(records.x)
        metrics = evaluate(scores, records, single_label=self.single_label)
        own = {name: self._own_metric(name, records, scores) for name in self.cell.metrics}
        yield from measures(stage, metrics.as_dict() | own, querier, round)
        if not self.tuning:
            for label, each in zip(self.parts.schema.labels, metrics.per_label, strict=True):
                recall = {"recall": each.acc} if self.single_label else {}
                yield from measures(stage, each.as_dict() | recall, querier, round, label)

    def _own_metric(self, name: str, records: Records, scores: np.ndarray) -> float:
        # A class index has no NaN, and a metric would take -1 for one more class.
        rows = records.y.any(axis=1) | (not self.single_label)
        value = self.cell.metrics[name].call({}, self.targets(records)[rows], scores[rows])
        try:
            return float(value)
        except (TypeError, ValueError):
            raise InputError(f"the metric {name!r} must return one number") from None


def measures(
    stage: Stage, values: dict[str, float], querier: int = 1, round: int = 1, label: str = ""
) -> Iterator[Measure]:
    """A figure that is undefined, such as the AUC of a label with no positives, is left out."""
    for metric, value in values.items():
        if math.isfinite(value):
            yield Measure(querier=querier, round=round, stage=stage, label=label, metric=metric, value=value)
