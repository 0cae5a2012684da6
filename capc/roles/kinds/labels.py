"""A round of labels: teachers vote on the schema's labels, for secret or for public queries."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from capc.errors import Refused
from capc.mechanisms import Mechanism
from capc.models.callables import CallableTeacher
from capc.models.ensemble import Ensemble
from capc.mpc.clear import ClearOperations, run_now
from capc.mpc.ring import ONE
from capc.mpc.shared import Shared
from capc.net.consortium import Consortium, Policy, Task
from capc.roles.kinds.base import RoundKind, Teachers

NO_TEACHERS = "this site has no teachers for the consortium's schema; it must run `capc train`"
_BATCH_VALUES = 1 << 20
_LARGEST_LOGIT = 2.0**40


def clear_ballots(mechanism: Mechanism, logits: np.ndarray) -> np.ndarray:
    """Ballots (counts, teachers, queries), from float logits (teachers, queries, labels)."""
    bounded = np.nan_to_num(logits.transpose(2, 0, 1)).clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)
    # Rounding up keeps every sign.
    words = np.ceil(bounded * ONE).astype(np.int64)
    return run_now(mechanism.ballot(ClearOperations(), Shared(words, leads=True))).words


class LabelRound(RoundKind[Mechanism]):
    serves = Mechanism
    has_labels = True

    def check(self, policy: Policy, queries: int, public_queries: bool) -> None:
        super().check(policy, queries, public_queries)
        name = self.mechanism.name
        # On public queries the answerer makes its ballots alone, so the querier has no hand in them.
        if not public_queries and self.mechanism.trusts_querier(self.labels) and name not in policy.trusting:
            raise Refused(
                f"on {self.labels} labels, the price of {name} holds only if the querier follows the "
                f"protocol; the consortium must allow it by name: `capc consortium policy --trusting {name}`"
            )

    def query_width(self, task: Task) -> int:
        return prod(task.input_shape)

    def voting(self, teachers: Sequence[Teachers]) -> list[Ensemble | CallableTeacher]:
        return [some for some in teachers if isinstance(some, Ensemble | CallableTeacher)]

    def check_teachers(
        self, teachers: Sequence[Teachers], consortium: Consortium, public_queries: bool
    ) -> None:
        voting = self.voting(teachers)
        ensembles = [some for some in voting if isinstance(some, Ensemble)]
        trained_on = {some.schema for some in ensembles} - {None, consortium.schema_fingerprint.hex()}
        if not voting or (consortium.agreed_schema and trained_on):
            raise Refused(NO_TEACHERS)
        if not public_queries and len(ensembles) < len(voting):
            raise Refused("some of these teachers can vote on public queries only")
        if any(some.ranks_only for some in ensembles) and not self.mechanism.single_label:
            raise Refused("these teachers pick one class, and cannot vote yes or no; use gnmax or lnmax")

    def contribution(
        self, teachers: Sequence[Teachers], x: np.ndarray, bound: float = np.inf
    ) -> Iterator[tuple[np.ndarray, int]]:
        mechanism, labels = self.mechanism, self.labels
        x = x if np.isinf(bound) else np.nan_to_num(x).clip(-bound, bound)
        counts, voted = np.zeros((mechanism.cells(labels), len(x)), np.int64), 0
        for some in self.voting(teachers):
            widest = max(
                mechanism.effort(labels), *some.architecture.sizes[1:] if isinstance(some, Ensemble) else [1]
            )
            rows = max(1, min(len(x), _BATCH_VALUES // widest))
            step = max(1, _BATCH_VALUES // (widest * rows))
            for at in range(0, len(some), step):
                batch = some[at : at + step] if isinstance(some, Ensemble) else some
                for row in range(0, len(x), rows):
                    counts[:, row : row + rows] += clear_ballots(
                        mechanism, batch.logits(x[row : row + rows])
                    ).sum(1)
                voted += len(batch)
                yield counts, voted
