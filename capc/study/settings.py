"""What a user asks of a simulation, checked before any work starts."""

import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from capc.errors import InputError
from capc.learn.settings import check_count, check_model
from capc.mechanisms import named
from capc.privacy.accounting import Budget
from capc.study.local import check_engine

CHOICES = {"ask": ("cases",), "release": ("labels",)}
_LEAST_PARTY_BYTES = 50 << 20


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `simulate`, as given. None stands for a default that follows from the split."""

    answerers: int
    teachers: int | None
    querier_records: int | None
    pool: int | None
    model: str
    mechanism: str
    epsilon: float
    delta: float
    queries: int | None
    ask: str
    release: str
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
            "--pool": self.pool,
            "--queries": self.queries,
        }
        return [
            self._check_answerers,
            *(partial(check_count, flag, n, least=1) for flag, n in optional.items() if n is not None),
            partial(check_count, "--seed", self.seed, least=0),
            partial(check_model, str(self.model)),
            partial(named, str(self.mechanism)),
            partial(check_engine, str(self.engine)),
            *(partial(_check_choice, name, getattr(self, name)) for name in CHOICES),
            partial(_check_epsilon, self.epsilon),
            partial(Budget, math.inf, self.delta),
        ]

    def _check_answerers(self) -> None:
        check_count("--answerers", self.answerers, least=1)
        if self.engine == "secure" and hasattr(os, "sysconf"):
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            if self.answerers > memory // _LEAST_PARTY_BYTES:
                raise InputError(
                    f"each answerer is a process, and {self.answerers:,} do not fit in memory; "
                    "use fewer --answerers with more --teachers"
                )

    def as_dict(self) -> dict[str, Any]:
        return {k: v.item() if isinstance(v, np.generic) else v for k, v in asdict(self).items()}


def _check_choice(name: str, value: str) -> None:
    if value not in CHOICES[name]:
        raise InputError(f"--{name} must be {' or '.join(CHOICES[name])}; got {value!r}")


def _check_epsilon(epsilon: float) -> None:
    if Budget(epsilon, 0.5).epsilon == math.inf:
        raise InputError("epsilon must be finite, since the noise is worked out from it; try a large number")
