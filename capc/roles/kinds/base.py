"""What a kind of round decides. The roles and the engines ask this, and never which mechanism they have."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from capc.errors import Refused
from capc.mechanisms import Mechanism
from capc.mechanisms.tokens import TokenTeachers
from capc.models.callables import CallableTeacher
from capc.models.ensemble import Ensemble
from capc.mpc import tally
from capc.mpc.channel import Channel
from capc.net.consortium import Consortium, Policy, Task
from capc.roles.kinds.words import NARROW, Words
from capc.sums.site import SiteRecords

Teachers = Ensemble | CallableTeacher | TokenTeachers | SiteRecords
M = TypeVar("M", bound=Mechanism)


@dataclass(frozen=True)
class RoundKind(ABC, Generic[M]):
    """One for each round. See docs/protocol.md, "A round"."""

    mechanism: M
    labels: int
    """How many the consortium has."""

    serves: ClassVar[type[Mechanism]]
    """Rounds under this mechanism, or a subclass of it, are of this kind."""
    has_labels: ClassVar[bool]
    """Whether its counts are about the schema's labels. Only then can a site lack some."""
    always_public: ClassVar[bool] = False
    """Whether the answerers see its queries even where the policy keeps cases secret."""
    query_type: ClassVar[type[np.generic]] = np.float32
    """Of a public query's values."""
    words: ClassVar[Words] = NARROW

    def shape(self, queries: int) -> tuple[int, int]:
        """Of the counts that the answerers add up."""
        return self.mechanism.cells(self.labels), queries

    def price(self, policy: Policy, queries: int, public_queries: bool) -> float:
        """In ρ, for each answerer. See docs/protocol.md, "The price"."""
        sites = policy.sites_per_person
        return policy.threat_model.price(self.mechanism, self.labels, queries, sites, public=public_queries)

    def check(self, policy: Policy, queries: int, public_queries: bool) -> None:
        """Refuse a round that the policy forbids."""
        mechanism = self.mechanism
        if policy.mechanisms is not None and mechanism.name not in policy.mechanisms:
            allowed = ", ".join(policy.mechanisms)
            raise Refused(
                f"this consortium allows only {allowed}, not {mechanism.name}; its members can agree on "
                "`capc consortium policy --mechanisms`"
            )
        if mechanism.release == "scores" and not policy.scores:
            raise Refused(
                "this consortium releases labels only, not scores; its members can agree on "
                "`capc consortium policy --scores`"
            )
        if public_queries and not policy.public_queries:
            raise Refused(
                "this consortium does not take public queries; its members can agree on "
                "`capc consortium policy --public-queries`"
            )

    @abstractmethod
    def query_width(self, task: Task) -> int:
        """How many values a public query has."""

    @abstractmethod
    def voting(self, teachers: Sequence[Teachers]) -> Sequence[Teachers]:
        """Those of a site's teachers that take part."""

    @abstractmethod
    def check_teachers(
        self, teachers: Sequence[Teachers], consortium: Consortium, public_queries: bool
    ) -> None:
        """Refuse a round that a site's teachers cannot vote in."""

    @abstractmethod
    def contribution(
        self, teachers: Sequence[Teachers], x: np.ndarray, bound: float = np.inf
    ) -> Iterator[tuple[np.ndarray, int]]:
        """On queries in the clear: the running counts after each batch of teachers, and how many have voted.

        `x` may hold anything, since a querier may lie. `bound` is the consortium's, on a model's inputs.
        """

    def lacked(self, task: Task, names: Collection[str]) -> list[int]:
        """The rows of the counts in which a site that lacks these labels does not vote."""
        return [at for at, label in enumerate(task.labels) if self.has_labels and label in names]

    def release(self, counts: Any, teachers: int) -> dict[str, Any]:
        """All that the querier is told of the noisy counts, which may be garbled."""
        return self.mechanism.outputs(counts, teachers)

    async def send_release(self, channel: Channel, share: np.ndarray, teachers: int) -> None:
        """The guardian's side of `release`, on its share of the noisy counts."""
        rule = partial(self.release, teachers=teachers)
        await tally.garble(channel, share, self.mechanism.count_bits(teachers), rule)

    async def receive_release(
        self, channel: Channel, share: np.ndarray, teachers: int
    ) -> dict[str, np.ndarray]:
        """The querier's side."""
        rule = partial(self.release, teachers=teachers)
        return await tally.evaluate(channel, share, self.mechanism.count_bits(teachers), rule)
