"""What a user asks of a simulation, checked before any work starts."""

import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from capc.data.splitting.partition import PARTITIONS
from capc.engines.local import check_engine
from capc.errors import InputError
from capc.learn.networks.pool_student import STUDENTS
from capc.learn.queries.choosing import ASKS, STRATEGIES
from capc.learn.settings import MODELS, check_count
from capc.mechanisms import Mechanism, named
from capc.privacy.accounting import Budget

CHOICES: dict[str, tuple[str | None, ...]] = {
    "ask": (*ASKS, None),
    "choose": (*STRATEGIES, None),
    "student": (*STUDENTS, None),
    "release": ("labels", "scores"),
    "queries_are": ("secret", "public"),
    "partition": PARTITIONS,
}
_MIN_PARTY_BYTES = 50 << 20


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `simulate`, as given. None stands for a default that follows from the split."""

    answerers: int | None
    teachers: int | None
    queriers: int
    querier_records: int | None
    pool: int | None
    partition: str
    split_by: str | None
    model: str
    student: str | None
    mechanism: str | type[Mechanism] | None
    tau: float | None
    clip: str | None
    threshold: float | None
    sigma_threshold: float | None
    release: str
    publish: bool
    epsilon: float
    delta: float
    queries: int | None
    ask: str | None
    choose: str | None
    rounds: int
    queries_are: str
    report_by: str | None
    engine: str
    seed: int

    def __post_init__(self) -> None:
        problems = []
        for check in self._checks():
            try:
                check()
            except InputError as error:
                problems.append(str(error))
        if len(problems) > 1:
            problems.insert(0, f"the settings have {len(problems)} problems:")
        if problems:
            raise InputError("\n  ".join(problems))

    def _checks(self) -> list[Callable[[], object]]:
        optional = {
            "--teachers": self.teachers,
            "--querier-records": self.querier_records,
            "--queries": self.queries,
        }
        return [
            self._check_answerers,
            *(partial(check_count, flag, n, least=1) for flag, n in optional.items() if n is not None),
            partial(check_count, "--pool", 0 if self.pool is None else self.pool, least=0),
            partial(check_count, "--queriers", self.queriers, least=1),
            partial(check_count, "--rounds", self.rounds, least=1),
            partial(check_count, "--seed", self.seed, least=0),
            self._check_model,
            self._check_mechanism,
            self._check_choose,
            self._check_student,
            partial(check_engine, str(self.engine)),
            *(partial(_check_choice, name, getattr(self, name)) for name in CHOICES),
            partial(_check_epsilon, self.epsilon),
            partial(Budget, math.inf, self.delta),
        ]

    @property
    def teacher_models(self) -> tuple[str, ...]:
        """The answerers take these in turn."""
        names = MODELS if self.model == "mixed" else str(self.model).split(",")
        return tuple(dict.fromkeys(name.strip() for name in names))

    @property
    def teacher_model(self) -> str:
        return "mixed" if len(self.teacher_models) > 1 else self.teacher_models[0]

    @property
    def student_model(self) -> str:
        return self.teacher_models[0] if self.teacher_models[0] in MODELS else "linear"

    def _check_model(self) -> None:
        if not set(self.teacher_models) <= {*MODELS, "trees"}:
            raise InputError(
                f"--model must be {', '.join(MODELS)}, trees, mixed or a list such as linear,mlp; "
                f"got {self.model!r}. A torch model of your own goes in a file for `capc study`"
            )
        if "trees" in self.teacher_models and self.queries_are != "public":
            raise InputError(
                "trees cannot run on secret queries; add --queries-are public if the answerers may see them"
            )

    def _check_mechanism(self) -> None:
        kind = self.mechanism
        if isinstance(kind, str):
            named(kind)
        elif kind is not None and not (
            isinstance(kind, type) and issubclass(kind, Mechanism) and "name" in vars(kind)
        ):
            raise InputError(
                "mechanism must be a name, or a subclass of capc.Mechanism with a name of its own. "
                "An instance will not do, since sigma follows from epsilon"
            )

    def _check_choose(self) -> None:
        if self.choose and self.ask == "probes":
            raise InputError("--choose picks cases from the pool, and probes are made up; leave one out")

    def _check_student(self) -> None:
        if self.student and (self.ask == "probes" or self.pool == 0):
            raise InputError("--student learns from real cases, so it needs a --pool, and no --ask probes")

    def _check_answerers(self) -> None:
        if self.answerers is None:
            return
        check_count("--answerers", self.answerers, least=1)
        if self.engine == "secure" and hasattr(os, "sysconf"):
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            if self.answerers > memory // _MIN_PARTY_BYTES:
                raise InputError(
                    f"each answerer is a process, and {self.answerers:,} do not fit in memory; "
                    "use fewer --answerers with more --teachers"
                )

    def as_dict(self) -> dict[str, Any]:
        given = asdict(self) | {"mechanism": getattr(self.mechanism, "name", self.mechanism)}
        return {k: v.item() if isinstance(v, np.generic) else v for k, v in given.items()}


def _check_choice(name: str, value: str) -> None:
    if value not in CHOICES[name]:
        choices = " or ".join(filter(None, CHOICES[name]))
        raise InputError(f"--{name.replace('_', '-')} must be {choices}; got {value!r}")


def _check_epsilon(epsilon: float) -> None:
    if Budget(epsilon, 0.5).epsilon == math.inf:
        raise InputError("epsilon must be finite, since the noise is worked out from it; try a large number")
