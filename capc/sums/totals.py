"""The plainest question: a weighted head count, the labels, and the inputs with their squares."""

from dataclasses import dataclass

import numpy as np

from capc.sums.question import Parts, Question, Rows


@dataclass(frozen=True, eq=False, repr=False)
class Totals(Question):
    """The sum has one part: for each of `columns`, its entry in `table`, less `centres`, times `weights`."""

    columns: np.ndarray
    centres: np.ndarray
    weights: np.ndarray

    name = "totals"

    @staticmethod
    def table(rows: Rows) -> np.ndarray:
        """A one, the positive labels, the known labels, the inputs, and their squares."""
        return np.hstack([rows.ones, rows.y, rows.known, rows.x, np.square(rows.x)])

    def parts(self, rows: Rows) -> Parts:
        chosen = self.table(rows)[:, self.columns.ravel()]
        return [((chosen - self.centres.ravel()) * self.weights.ravel(), rows.ones)]
