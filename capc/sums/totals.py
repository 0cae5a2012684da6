"""The plainest question: a weighted head count, the labels, and the inputs with their squares."""

from dataclasses import dataclass

import numpy as np

from capc.errors import InputError
from capc.sums.question import Parts, Question, Rows

_MAX_COLUMNS = 1 << 20


@dataclass(frozen=True, eq=False, repr=False)
class Totals(Question):
    """The sum has one part: for each of `columns`, its entry in `table`, less `centres`, times `weights`."""

    columns: np.ndarray
    centres: np.ndarray
    weights: np.ndarray

    name = "totals"

    def __post_init__(self) -> None:
        if max(self.columns.size, self.centres.size, self.weights.size) > _MAX_COLUMNS:
            raise InputError(f"a question takes the totals of {_MAX_COLUMNS:,} columns at most")

    @staticmethod
    def table(rows: Rows) -> np.ndarray:
        """A one, the positive labels, the known labels, the inputs, and their squares."""
        return np.hstack([rows.ones, rows.y, rows.known, rows.x, np.square(rows.x)])

    def parts(self, rows: Rows) -> Parts:
        chosen = self.table(rows)[:, self.columns.ravel()]
        return [((chosen - self.centres.ravel()) * self.weights.ravel(), rows.ones)]
