"""What a simulation found, and its form as JSON."""

import math
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from capc import __version__
from capc.data.split import Split
from capc.learn.metrics import Gain, Metrics
from capc.learn.queries import Queries
from capc.learn.student import Student
from capc.mechanisms import Answer, Cost
from capc.study.design import Design
from capc.study.settings import Settings

FORMAT, FORMAT_VERSION = "capc-result", 1
PLAINTEXT_WARNING = (
    "This run used the plaintext engine. It keeps nothing confidential: "
    "one process saw every query, weight, vote and count."
)
_LIBRARIES = ("numpy", "scipy", "scikit-learn", "opendp", "grpcio")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    settings: Settings
    dataset: str
    split: Split
    design: Design
    cases: Queries
    answer: Answer
    epsilon: float
    """What the consortium's ledger says was spent."""
    alone: Student
    student: Student
    before: Metrics
    after: Metrics
    control: Metrics
    pooled: Metrics
    gain: Gain
    """In macro AUC from before to after, with its 95% interval."""
    costs: Mapping[str, Cost]
    total_seconds: float
    notes: tuple[str, ...]

    @property
    def engine(self) -> str:
        return self.settings.engine

    @property
    def confidential(self) -> bool:
        return self.engine != "plaintext"

    @property
    def delta(self) -> float:
        return float(self.settings.delta)

    @property
    def sigma(self) -> float:
        return self.answer.mechanism.sigma

    @property
    def queries(self) -> int:
        return len(self.cases)

    @property
    def teachers(self) -> int:
        return self.answer.teachers

    @property
    def labels(self) -> tuple[str, ...]:
        return self.split.schema.labels

    @property
    def cells(self) -> int:
        return self.queries * len(self.labels)

    @property
    def clipped(self) -> int:
        """How many of the queries' values were cut to the schema's bounds."""
        # Encoding has clipped them before the consortium could count.
        return int((abs(self.cases.x) >= self.split.schema.input_bound).sum())

    @property
    def kept_old(self) -> bool:
        return self.student.kept_old

    @property
    def seconds(self) -> dict[str, float]:
        return {phase: cost.seconds for phase, cost in self.costs.items()}

    @property
    def bytes(self) -> int:
        return sum(cost.bytes for cost in self.costs.values())

    @property
    def metrics(self) -> dict[str, Metrics]:
        return {"before": self.before, "after": self.after, "control": self.control, "pooled": self.pooled}

    def as_dict(self) -> dict[str, Any]:
        """The content of result.json. A figure that is undefined is None."""
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "dataset": self.dataset,
            "engine": self.engine,
            "confidential": self.confidential,
            "mechanism": self.answer.mechanism.name,
            "epsilon": self.epsilon,
            "delta": self.delta,
            "sigma": self.sigma,
            "queries": self.queries,
            "teachers": self.teachers,
            "answerers": len(self.design.teachers),
            "labels": list(self.labels),
            "cells": self.cells,
            **{name: _figures(metrics) for name, metrics in self.metrics.items()},
            "gain": _figures(self.gain),
            "per_label": {label: self._of_label(index) for index, label in enumerate(self.labels)},
            "kept_old": self.kept_old,
            "clipped": self.clipped,
            "rows": {
                "test": len(self.split.test),
                "querier": len(self.split.querier),
                "pool": len(self.split.pool),
                "each_answerer_declared": self.split.site_size,
            },
            "seconds": self.seconds,
            "total_seconds": self.total_seconds,
            "bytes": self.bytes,
            "phase_bytes": {phase: cost.bytes for phase, cost in self.costs.items()},
            "notes": [*([] if self.confidential else [PLAINTEXT_WARNING]), *self.notes],
            "settings": self.settings.as_dict(),
            "versions": {"capc": __version__, "python": platform.python_version()}
            | {library: version(library) for library in _LIBRARIES},
        }

    def _of_label(self, index: int) -> dict[str, Any]:
        return {
            **{name: _figures(metrics.per_label[index]) for name, metrics in self.metrics.items()},
            "gain": _figures(self.gain.per_label[index]),
            "test_positives": int(self.split.test.y[:, index].sum()),
        }

    def __repr__(self) -> str:
        return (
            f"Result(engine={self.engine!r}, epsilon={self.epsilon!r}, "
            f"before.auc={self.before.auc:.3f}, after.auc={self.after.auc:.3f})"
        )


def _figures(figures: Metrics | Gain) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in figures.as_dict().items()}
