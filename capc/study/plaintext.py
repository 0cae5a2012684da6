"""The plaintext engine: the same mechanisms, noise and ledger, with every vote in the clear.

It keeps nothing confidential. It is for studies that need many rounds quickly.
"""

import secrets
import time
from collections.abc import Iterator, Sequence

import numpy as np

from capc.mechanisms import Answer, Cost, Mechanism
from capc.models.ensemble import Ensemble
from capc.mpc import ring
from capc.mpc.clear import ClearOperations, run_now
from capc.mpc.shared import Shared
from capc.net.consortium import Policy, Task
from capc.privacy.accounting import round_up
from capc.privacy.ledger import GuardianLedger
from capc.progress import Progress

_BATCH_VALUES = 1 << 21
_EVERYONE = "each answerer"


class PlaintextEngine:
    def __init__(
        self, teachers: Sequence[Sequence[Ensemble]], task: Task, policy: Policy, progress: Progress
    ) -> None:
        self._teachers = [ensemble for own in teachers for ensemble in own]
        self._labels, self._policy = len(task.labels), policy
        self._ledger = GuardianLedger(":memory:", policy.budget)

    def ask(self, x: np.ndarray, mechanism: Mechanism, progress: Progress) -> Answer:
        started, teachers = time.perf_counter(), sum(map(len, self._teachers))
        round_id, price = (
            secrets.token_hex(16),
            mechanism.price(self._labels, len(x), self._policy.sites_per_person),
        )
        mechanism.count_bits(teachers)
        self._ledger.open(round_id, "querier", b"", [_EVERYONE], price)
        counts, done = np.zeros((mechanism.cells(self._labels), len(x)), np.int64), 0
        for batch in self._batches(len(x)):
            counts += clear_ballots(mechanism, batch.logits(x)).sum(1)
            done += len(batch)
            progress("vote, in plaintext", done, teachers)
        voted = time.perf_counter()
        counts += mechanism.noise.sample(counts.size).reshape(counts.shape)
        self._ledger.charge(round_id, [_EVERYONE], price, b"", b"")
        outputs = mechanism.decide(counts, teachers)
        costs = {"vote": Cost(voted - started), "tally": Cost(time.perf_counter() - voted)}
        return Answer.decode(outputs, mechanism, teachers, costs)

    def _batches(self, queries: int) -> Iterator[Ensemble]:
        for ensemble in self._teachers:
            step = max(1, _BATCH_VALUES // max(1, queries * max(ensemble.architecture.sizes[1:])))
            yield from (ensemble[at : at + step] for at in range(0, len(ensemble), step))

    def spent(self) -> float:
        return round_up(self._ledger.spent(_EVERYONE))

    def close(self) -> None:
        self._ledger.close()


def clear_ballots(mechanism: Mechanism, logits: np.ndarray) -> np.ndarray:
    """Ballots (cells, teachers, queries), from float logits (teachers, queries, labels)."""
    # Rounding up keeps every sign.
    words = np.ceil(logits.transpose(2, 0, 1) * ring.ONE).astype(np.int64)
    return run_now(mechanism.ballot(ClearOperations(), Shared(words, leads=True))).words
