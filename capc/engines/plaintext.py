"""The plaintext engine: the same mechanisms, noise and ledger, with every vote in the clear.

It keeps nothing confidential. It is for studies that need many rounds quickly.
"""

import secrets
import time

import numpy as np

from capc.engines.base import Setup
from capc.mechanisms import Answer, Cost, Mechanism
from capc.privacy.accounting import round_up
from capc.privacy.ledger import GuardianLedger
from capc.roles.kinds import clear_counts, kind_of

_EVERYONE = "each answerer"


class PlaintextEngine:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._labels = setup, len(setup.task.labels)
        self._teachers = [some for own in setup.teachers for some in own]
        self._ledger = GuardianLedger(":memory:", create=True)
        self.history: list[tuple[np.ndarray, Answer]] = []
        """Each round's true counts and answer, for the data-dependent analysis."""

    def ask(self, x: np.ndarray, mechanism: Mechanism) -> Answer:
        started, teachers, policy = time.perf_counter(), sum(map(len, self._teachers)), self._setup.policy
        kind_of(mechanism, self._labels).check(policy, len(x), policy.public_queries)
        mechanism.count_bits(teachers)
        round_id, price = (
            secrets.token_hex(16),
            mechanism.price(self._labels, len(x), policy.sites_per_person),
        )
        policy.budget.check(_EVERYONE, self._ledger.spent(_EVERYONE), price)
        self._ledger.open(round_id, "querier", price)
        for counts, voted in clear_counts(mechanism, self._teachers, x, self._labels):  # noqa: B007
            self._setup.progress("vote, in plaintext", voted, teachers)
        counted = time.perf_counter()
        self._ledger.charge(round_id, [_EVERYONE], policy.budget)
        outputs = mechanism.in_the_clear(counts, teachers)
        costs = {"vote": Cost(counted - started), "tally": Cost(time.perf_counter() - counted)}
        answer = Answer.decode(outputs, mechanism, self._labels, teachers, costs)
        if kind_of(mechanism, self._labels).has_labels:
            self.history.append((counts, answer))
        return answer

    def spent(self) -> float:
        return round_up(self._ledger.spent(_EVERYONE))

    def close(self) -> None:
        self._ledger.close()
