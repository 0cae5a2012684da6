"""A question about the records as an earlier schema encoded them, so that a job outlives that schema."""

from dataclasses import dataclass, field, replace

import numpy as np

from capc.errors import InputError
from capc.growth import Growth
from capc.mechanisms.sums import ClippedSum
from capc.schema import MAX_INPUTS
from capc.sums.question import Parts, Question, Rows, read_question


@dataclass(frozen=True, eq=False, repr=False)
class Narrowed(Question):
    """Each record is cut down by itself, so the clipping and the price are those of the question within."""

    name = "narrowed"

    content: np.ndarray
    """The bytes of the question within."""
    inputs: np.ndarray
    labels: np.ndarray
    """The places of those that it reads."""
    unknown: np.ndarray
    """Rows of (input, first, last): where a record's input is not zero, `inputs` first to last read as 0."""
    _within: Question = field(init=False)

    def __post_init__(self) -> None:
        within = read_question(self.content.tobytes(), but=self.name)
        places = self.inputs, self.labels, self.unknown.T[0]
        # No place comes twice, so the work is no more than on a whole record.
        if any(each.ndim != 1 or (np.diff(each, prepend=-1) <= 0).any() for each in places):
            raise InputError("the question is malformed")
        # A negative place counts from the end, so its span would be longer than it looks.
        spans = self.unknown[:, 1:].astype(float)
        if (spans < 0).any() or np.ptp(spans, axis=1).sum() > MAX_INPUTS:
            raise InputError("the question is malformed")
        object.__setattr__(self, "_within", within)

    @property
    def form(self) -> str:  # type: ignore[override]
        return self._within.form

    @property
    def width(self) -> int:
        return self._within.width

    def parts(self, rows: Rows) -> Parts:
        x = rows.x[:, self.inputs]
        for at, first, last in self.unknown:
            x[rows.x[:, at] != 0, first : last + 1] = 0
        narrowed = (x, rows.y[:, self.labels], rows.known[:, self.labels])
        return self._within.parts(Rows(*map(np.ascontiguousarray, narrowed)))


def narrowed(x: np.ndarray, mechanism: ClippedSum, growth: Growth | None) -> tuple[np.ndarray, ClippedSum]:
    """A round of the old schema, with its question as the one row of `x`, as a round of the new."""
    if growth is None or growth.adds_nothing or not len(x):
        return x, mechanism
    spans = [(at, old[0], old[-1]) for added, old in growth.category_inputs.values() for at in added]
    unknown = np.array(spans, np.int64).reshape(-1, 3)
    content = Narrowed(x[0], growth.old_inputs, growth.old_labels, unknown).to_bytes()
    return np.frombuffer(content, np.uint8)[None], replace(mechanism, question_bytes=len(content))
