"""What a local consortium needs of an engine, and what the engines without a guardian share."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from capc.engines.guarantee import threat_model_for
from capc.mechanisms import Answer, Mechanism
from capc.net.consortium import Policy, Task
from capc.privacy.accounting import round_up
from capc.privacy.ledger import GuardianLedger
from capc.progress import Progress
from capc.roles.kinds import Teachers, clear_counts, kind_of
from capc.sums.site import SiteRecords

_EVERYONE = "each answerer"


@dataclass(frozen=True, repr=False)
class Setup:
    teachers: Sequence[Sequence[Teachers]]
    """For each answerer."""
    task: Task
    policy: Policy
    mechanism_files: Sequence[Path]
    progress: Progress

    def is_public(self, mechanism: Mechanism) -> bool:
        return self.policy.public_queries or kind_of(mechanism, len(self.task.labels)).always_public


class Engine(Protocol):
    def ask(self, x: np.ndarray, mechanism: Mechanism) -> Answer:
        """The queries are public if the policy says so."""

    def spent(self) -> float:
        """In ρ."""

    def close(self) -> None: ...


class LedgerEngine:
    """With no guardian's process, this applies the guardian's policy and keeps its ledger, in memory."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._labels = setup, len(setup.task.labels)
        self._teachers = [some for own in setup.teachers for some in own]
        self._voters = sum(len(some) for some in self._teachers if not isinstance(some, SiteRecords))
        self._ledger = GuardianLedger(":memory:", create=True)
        self._spent = 0.0  # read back after each charge, so that it outlasts the ledger

    def _among(self, mechanism: Mechanism) -> Mechanism:
        """The mechanism with all the noise that the policy's parties would add."""
        return self._setup.policy.threat_model.among(mechanism, len(self._setup.teachers))

    def _counted(self, mechanism: Mechanism) -> int:
        """The teachers that vote, or the people that the sites declare for a sum."""
        kind = kind_of(mechanism, self._labels)
        return self._voters if kind.has_labels else sum(map(len, kind.voting(self._teachers)))

    def _check(self, mechanism: Mechanism, queries: int) -> None:
        """Refuse a round that the policy forbids, or that the budget cannot bear."""
        kind, policy = kind_of(mechanism, self._labels), self._setup.policy
        # A mechanism that no protocol runs has no price under the pairwise vote or shared noise.
        threat_model_for("plaintext", type(mechanism), policy.protocol, policy.noise, policy.colluders)
        kind.check(policy, queries, self._setup.is_public(mechanism))
        mechanism.count_bits(self._counted(mechanism))
        policy.budget.check(
            _EVERYONE,
            self._ledger.spent(_EVERYONE),
            kind.price(policy, queries, self._setup.is_public(mechanism)),
        )

    def _count_in_the_clear(self, x: np.ndarray, mechanism: Mechanism, phase: str) -> np.ndarray:
        for counts, voted in clear_counts(mechanism, self._teachers, x, self._labels):  # noqa: B007
            self._setup.progress(phase, voted, self._counted(mechanism))
        return counts

    def _charge(self, mechanism: Mechanism, queries: int) -> None:
        round_id, policy = secrets.token_hex(16), self._setup.policy
        self._ledger.open(
            round_id,
            "querier",
            kind_of(mechanism, self._labels).price(policy, queries, self._setup.is_public(mechanism)),
        )
        self._ledger.charge(round_id, [_EVERYONE], policy.budget)
        self._spent = round_up(self._ledger.spent(_EVERYONE))

    def spent(self) -> float:
        return self._spent

    def close(self) -> None:
        self._ledger.close()
