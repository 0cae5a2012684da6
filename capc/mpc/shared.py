"""Secret integers, and the operations on them that a ballot may use."""

from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Shared:
    """One party's additive share of an array of integers. Linear operations need no message."""

    words: np.ndarray = field(repr=False)
    leads: bool
    """Exactly one party leads: it adds the public constants."""

    # Makes `array + shared` come here, not to numpy.
    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words.shape

    def __len__(self) -> int:
        return len(self.words)

    def holding(self, words: np.ndarray) -> Self:
        return type(self)(words, self.leads)

    def _public(self, value: Any) -> np.ndarray:
        return np.asarray(value).astype(np.int64, casting="safe").astype(self.words.dtype)

    def __getitem__(self, index: Any) -> Self:
        return self.holding(self.words[index])

    def __add__(self, other: Any) -> Self:
        if isinstance(other, Shared):
            return self.holding(self.words + other.words)
        return self.holding(self.words + self._public(other) * self.leads)

    __radd__ = __add__

    def __neg__(self) -> Self:
        return self.holding(-self.words)

    def __sub__(self, other: Any) -> Self:
        return self + -other

    def __rsub__(self, other: Any) -> Self:
        return -self + other

    def __mul__(self, public: Any) -> Self:
        return self.holding(self.words * self._public(public))

    __rmul__ = __mul__

    def sum(self, axis: int = 0) -> Self:
        return self.holding(self.words.sum(axis, dtype=self.words.dtype))


class Operations(Protocol):
    """The steps that need the other parties. The secure and the plaintext engines both provide them."""

    async def positive(self, x: Shared) -> Shared:
        """1 where x > 0, else 0. The result is a bit whatever the querier sends."""
