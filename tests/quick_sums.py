"""Sums in floating point with seeded noise, for tests that repeat a job hundreds of times."""

import math

import numpy as np

from capc.net.consortium import Policy
from capc.sums.asking import NoisySum, Sums
from capc.sums.question import Rows


class QuickSums(Sums):
    """For questions whose vectors are plain ones. `seen` has what the guardian learns of each."""

    voters = cohorts = ("site",)

    def __init__(self, records, task, rng, people=None):
        super().__init__(None, lambda: math.inf, task, Policy(epsilon=math.inf, delta=1e-5, sums=True), 1)
        self._rows = Rows(records.x.astype(float), records.y & records.known_cells, records.known_cells)
        _, person, rows = np.unique(records.person, return_inverse=True, return_counts=True)
        self._weights, self._people, self._rng = 1 / rows[person], people or len(rows), rng
        self.seen, self.longest = [], 0.0

    @property
    def people(self):
        return self._people

    def ask(self, question, rho):
        parts, deviation = (
            [left for left, _ in question.parts(self._rows)],
            self.deviation(rho, question.form),
        )
        norms = np.sqrt(sum(np.einsum("ij,ij->i", part, part) for part in parts))
        self.steps, self.rho, self.longest = self.steps + 1, self.rho + rho, max(self.longest, norms.max())
        self.seen.append((rho, question.form, [part.shape[1] for part in parts], len(question.to_bytes())))
        totals = (self._weights / np.maximum(1, norms) @ part for part in parts)
        return NoisySum(
            [self._rng.normal(each, deviation)[:, None] for each in totals], deviation, self.people
        )
