"""Gaussian noise on a sum of one clipped vector for each person. See docs/protocol.md, "Sum rounds"."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from capc.errors import InputError
from capc.mechanisms.base import Counts, Mechanism
from capc.mpc.shared import Operations, Shared
from capc.privacy.noise import Gaussian

UNIT = 1 << 36
"""The clipping norm, as an integer. It leaves room for 2^26 people in a word of 64 bits."""
MAX_LENGTH, MAX_QUESTION_BYTES = 1 << 24, 1 << 26
SQUARED_REACH = {"any": 4, "nonnegative": 2, "square": 2}
"""By the vectors' form, how far apart two can be, in squared clipping norms.

Two with no negative entry, or two outer squares a ⊗ a, are never at more than a right angle.
"""


@dataclass(frozen=True)
class ClippedSum(Mechanism):
    """`sigma` is in clipping norms. The guardian reads this, so not even a hash of the question is here."""

    _: KW_ONLY
    length: int
    question_bytes: int
    form: str = "any"
    release: str = "scores"

    name = "clipped-sum"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (type(self.length) is int and 0 < self.length <= MAX_LENGTH):
            raise InputError(f"a sum must have 1 to {MAX_LENGTH:,} entries; use a smaller model")
        if not (type(self.question_bytes) is int and 0 < self.question_bytes <= MAX_QUESTION_BYTES):
            raise InputError(f"a question may take {MAX_QUESTION_BYTES >> 20} MiB; use a smaller model")
        if self.form not in tuple(SQUARED_REACH):
            raise InputError(f"a sum's form must be one of {', '.join(SQUARED_REACH)}")
        if self.threshold or self.publish or self.release != "scores":
            raise InputError("a sum is released whole: it takes no `threshold`, `publish` or `release`")

    async def ballot(self, ops: Operations, logits: Shared) -> Shared:
        raise InputError(f"teachers cannot vote in {self.name}; it adds up people's own vectors")

    def squared_sensitivity(self, labels: int) -> Fraction:
        return Fraction(SQUARED_REACH[self.form] * UNIT**2)

    def trusts_querier(self, labels: int) -> bool:
        return False

    @property
    def noise(self) -> Gaussian:
        return Gaussian((Fraction(self.sigma) * UNIT) ** 2)

    @property
    def vote_size(self) -> int:
        return UNIT

    def cells(self, labels: int) -> int:
        return self.length

    def effort(self, labels: int) -> int:
        return 1

    def count_bits(self, teachers: int) -> int:
        """`teachers` are the declared people. With far more real ones a sum wraps, which leaks nothing."""
        each, parties = self.draws()
        if teachers * UNIT + parties * each.reach >= 1 << 62:
            raise InputError("this sum or its noise overflows 64 bits; spend more ε on each sum")
        return 64

    def decide(self, counts: Counts, teachers: int) -> dict[str, Any]:
        return {}

    def read(self, outputs: Mapping[str, np.ndarray], labels: int) -> tuple[np.ndarray, np.ndarray]:
        none = np.zeros((outputs["scores"].shape[1], 0), bool)
        return none, none
