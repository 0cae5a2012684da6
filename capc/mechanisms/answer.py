"""What a round gives the querier."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from capc.errors import InputError
from capc.mechanisms.base import Mechanism
from capc.mechanisms.threat_model import ThreatModel


@dataclass(frozen=True)
class Cost:
    """What one phase took. Bytes count every party's payload, the dealer's included."""

    seconds: float = 0.0
    bytes: int = 0
    round_trips: int = 0
    """Those that follow one another. Several chunks and answerers run side by side."""
    links: Mapping[tuple[str, str], int] = field(default_factory=dict, hash=False)
    """The same bytes by (sender, receiver), where the parties are real ones."""

    @classmethod
    def over(cls, links: Mapping[tuple[str, str], int], seconds: float, round_trips: int) -> Self:
        return cls(seconds, sum(links.values()), round_trips, dict(+Counter(links)))

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.seconds + other.seconds,
            self.bytes + other.bytes,
            self.round_trips + other.round_trips,
            dict(Counter(self.links) + Counter(other.links)),
        )

    @property
    def traffic(self) -> list[dict[str, str | int]]:
        """`links`, as results give them in JSON."""
        return [
            {"sender": sender, "receiver": receiver, "bytes": count}
            for (sender, receiver), count in sorted(self.links.items())
        ]


@dataclass(frozen=True, eq=False)
class Answer:
    labels: np.ndarray = field(repr=False)
    """bool (queries, labels), or class indices (queries,). False, or -1, where the teachers abstained."""
    answered: np.ndarray = field(repr=False)
    """The same shape: False where the teachers abstained."""
    scores: np.ndarray | None = field(repr=False)
    """The noisy counts (queries, counts), in votes; None unless released."""
    teachers: int
    mechanism: Mechanism
    clipped: int = 0
    """How many of the queries' values lay outside the schema's bounds."""
    costs: Mapping[str, Cost] = field(default_factory=dict)
    voters: tuple[str, ...] = ()
    """The answerers that voted, where there are real ones."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why each of the others did not."""
    threat_model: ThreatModel | None = None
    """That of a real round, which may be older than the policy."""
    cohorts: tuple[str, ...] = ()
    """The accounts that were charged: "site" for a site's first cohort, and "site/NAME" for a later one."""
    rho: float | None = None
    """What a real round was charged."""

    @classmethod
    def decode(
        cls,
        outputs: Mapping[str, np.ndarray],
        mechanism: Mechanism,
        labels: int,
        teachers: int,
        costs: Mapping[str, Cost],
    ) -> Self:
        """From `Mechanism.outputs`."""
        scores = outputs["scores"].T / mechanism.vote_size if "scores" in outputs else None
        return cls(*mechanism.read(outputs, labels), scores, teachers, mechanism, costs=costs)

    def first(self, queries: int) -> Self:
        """The answers to only this many `queries`, at the whole round's cost."""
        scores = None if self.scores is None else self.scores[:queries]
        return replace(self, labels=self.labels[:queries], answered=self.answered[:queries], scores=scores)

    @classmethod
    def join(cls, answers: Sequence[Self]) -> Self:
        """The `answers` of several rounds as one."""
        if len({(answer.mechanism, answer.teachers) for answer in answers}) != 1:
            raise InputError("only answers from one mechanism and the same teachers can be joined")
        scores = [answer.scores for answer in answers if answer.scores is not None]
        prices = [answer.rho for answer in answers if answer.rho is not None]
        return cls(
            np.concatenate([answer.labels for answer in answers]),
            np.concatenate([answer.answered for answer in answers]),
            np.concatenate(scores) if scores else None,
            answers[0].teachers,
            answers[0].mechanism,
            sum(answer.clipped for answer in answers),
            {
                phase: sum((answer.costs.get(phase, Cost()) for answer in answers), Cost())
                for phase in answers[0].costs
            },
            answers[0].voters,
            answers[0].left_out,
            answers[0].threat_model if len({answer.threat_model for answer in answers}) == 1 else None,
            tuple(sorted({account for answer in answers for account in answer.cohorts})),
            sum(prices) if len(prices) == len(answers) else None,
        )
