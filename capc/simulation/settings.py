"""What a simulation or a study's run is asked to do, in groups, checked before any work starts."""

import hashlib
import json
import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from capc.data.splitting.partition import PARTITIONS
from capc.engines.guarantee import threat_model_for
from capc.engines.local import check_engine
from capc.errors import InputError
from capc.learn.queries.choosing import ASKS, STRATEGIES
from capc.learn.registry import MODELS, STUDENTS
from capc.learn.settings import check_count
from capc.mechanisms import Mechanism, ThreatModel, named
from capc.mechanisms.threat_model import NOISES, PROTOCOLS
from capc.net.consortium import Policy
from capc.privacy.accounting import Budget

_MIN_PARTY_BYTES = 50 << 20


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    """Who holds which records."""

    answerers: int | None
    queriers: int
    querier_records: int | None
    pool: int | None
    partition: str
    split_by: str | None


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    teachers: int | None
    model: str
    student: str | None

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


@dataclass(frozen=True, kw_only=True)
class VoteSettings:
    mechanism: str | type[Mechanism] | None
    tau: float | None
    clip: str | None
    threshold: float | None
    sigma_threshold: float | None
    release: str
    publish: bool

    @property
    def vote_options(self) -> dict[str, Any]:
        options = {"tau": self.tau, "clip": self.clip, "release": self.release, "publish": self.publish}
        return options | {"threshold": self.threshold, "sigma_threshold": self.sigma_threshold}


@dataclass(frozen=True, kw_only=True)
class QuerySettings:
    queries: int | None
    ask: str | None
    choose: str | None
    rounds: int


@dataclass(frozen=True, kw_only=True)
class PolicySettings:
    """What the consortium agrees on. Prices and engines see these only through `policy`."""

    epsilon: float
    delta: float
    queries_are: str
    protocol: str | None
    noise: str | None
    colluders: int

    def threat_model(self, engine: str, kind: type[Mechanism] | None) -> ThreatModel:
        return threat_model_for(engine, kind, self.protocol, self.noise, int(self.colluders))

    def policy(self, sites_per_person: int, engine: str, kind: type[Mechanism]) -> Policy:
        return Policy(
            epsilon=float(self.epsilon),
            delta=float(self.delta),
            sites_per_person=sites_per_person,
            scores=True,
            public_queries=self.queries_are == "public",
            trusting=(kind.name,),
            **asdict(self.threat_model(engine, kind)),
        )


@dataclass(frozen=True, kw_only=True)
class Settings(PolicySettings, QuerySettings, VoteSettings, ModelSettings, SplitSettings):
    """The arguments of `simulate`, as given. None stands for a default that follows from the split."""

    engine: str
    seed: int
    report_by: str | None = None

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
            "teachers": self.teachers,
            "querier_records": self.querier_records,
            "queries": self.queries,
        }
        return [
            self._check_answerers,
            *(partial(check_count, f"`{name}`", n, least=1) for name, n in optional.items() if n is not None),
            partial(check_count, "`pool`", 0 if self.pool is None else self.pool, least=0),
            partial(check_count, "`queriers`", self.queriers, least=1),
            partial(check_count, "`rounds`", self.rounds, least=1),
            partial(check_count, "`seed`", self.seed, least=0),
            partial(check_count, "`colluders`", self.colluders, least=0),
            partial(_check_choice, "protocol", self.protocol, *PROTOCOLS, None),
            partial(_check_choice, "noise", self.noise, *NOISES, None),
            self._check_model,
            self._check_mechanism,
            self._check_queries,
            partial(check_engine, str(self.engine)),
            partial(_check_choice, "ask", self.ask, *ASKS, None),
            partial(_check_choice, "choose", self.choose, *STRATEGIES, None),
            partial(_check_choice, "student", self.student, *STUDENTS, None),
            partial(_check_choice, "release", self.release, "labels", "scores"),
            partial(_check_choice, "queries_are", self.queries_are, "secret", "public"),
            partial(_check_choice, "partition", self.partition, *PARTITIONS),
            partial(Budget, self.epsilon, 0.5),
            partial(Budget, math.inf, self.delta),
        ]

    def _check_model(self) -> None:
        if not set(self.teacher_models) <= {*MODELS, "trees"}:
            raise InputError(
                f"`model` must be {', '.join(MODELS)}, trees, mixed or a list such as linear,mlp; "
                f"got {self.model!r}. A torch model of your own goes in a file for `capc study`"
            )
        if "trees" in self.teacher_models and self.queries_are != "public":
            raise InputError(
                "trees cannot run on secret queries; add `queries_are=public` if the answerers may see them"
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

    def _check_queries(self) -> None:
        if self.choose and self.ask == "probes":
            raise InputError("`choose` picks cases from the pool, and probes are made up; leave one out")
        if self.student and (self.ask == "probes" or self.pool == 0):
            raise InputError("`student` learns from real cases, so it needs a `pool`, and no `ask=probes`")

    def _check_answerers(self) -> None:
        if self.answerers is None:
            return
        check_count("`answerers`", self.answerers, least=1)
        if self.engine == "secure" and hasattr(os, "sysconf"):
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            if self.answerers > memory // _MIN_PARTY_BYTES:
                raise InputError(
                    f"each answerer is a process, and {self.answerers:,} do not fit in memory; "
                    "use fewer `answerers` with more `teachers`"
                )

    def as_dict(self) -> dict[str, Any]:
        given = asdict(self) | {"mechanism": getattr(self.mechanism, "name", self.mechanism)}
        return {k: v.item() if isinstance(v, np.generic) else v for k, v in given.items()}


def _check_choice(name: str, value: str | None, *choices: str | None) -> None:
    if value not in choices:
        raise InputError(f"`{name}` must be {' or '.join(filter(None, choices))}; got {value!r}")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def seed_for(seed: int, *purpose: Any) -> int:
    """A separate random stream for each purpose. Stored studies depend on this exact rule."""
    return int(digest(int(seed), *purpose)[:15], 16)
