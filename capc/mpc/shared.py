"""Secret integers, and the operations on them that a ballot may use."""

from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np

from capc.mpc import kernels
from capc.mpc.ring import WEIGHT_BITS


@dataclass(frozen=True, eq=False)
class Shared:
    """One party's additive share of an array of integers. Linear operations need no message.

    `words` holds the share, and `leads` says whether this is the party that adds public constants.
    """

    words: np.ndarray = field(repr=False)
    leads: bool

    # Makes `array + shared` come here, not to numpy.
    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words.shape

    def __len__(self) -> int:
        return len(self.words)

    def holding(self, words: np.ndarray) -> Self:
        """The same party's share of something else: `words`."""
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
        return self.holding(self.words - other.words) if isinstance(other, Shared) else self + -other

    def __rsub__(self, other: Any) -> Self:
        return -self + other

    def __mul__(self, public: Any) -> Self:
        return self.holding(self.words * self._public(public))

    __rmul__ = __mul__

    def sum(self, axis: int = 0) -> Self:
        """Along `axis`."""
        return self.holding(self.words.sum(axis, dtype=self.words.dtype))

    def join(self, *others: Self) -> Self:
        """With `others`, along the first axis."""
        return self.holding(np.concatenate([part.words for part in (self, *others)]))

    def mix(self, table: np.ndarray) -> Self:
        """The public matrix of integers `table` times the first axis."""
        words = self.words.reshape(len(self), -1)
        if words.dtype == np.uint32:
            # The kernel drops the weights' fraction, so the table is shifted to meet it.
            factors = (table.astype(np.int64, casting="safe") << WEIGHT_BITS).view(np.uint64)
            mixed = kernels.product(
                np.ascontiguousarray(factors[None]), np.array(words[None], np.uint64, order="C")
            )
        else:
            mixed = self._public(table) @ words
        return self.holding(mixed.reshape(len(table), *self.shape[1:]))


class Operations(Protocol):
    """The steps that need the other parties. The secure and the plaintext engines both provide them."""

    async def positive(self, x: Shared) -> Shared:
        """1 where `x` > 0, else 0. The result is a bit whatever the querier sends."""

    async def one_hot(self, index: Shared, size: int) -> Shared:
        """A new first axis with a 1 at `index`, modulo the next power of two, cut to `size` slots.

        The result has at most one 1, and zeros elsewhere, whatever the querier sends.
        """

    async def multiply(self, x: Shared, y: Shared) -> Shared:
        """`x` · `y`, with numpy's broadcasting. A querier that lies can make the result anything."""


def slots(size: int) -> int:
    """An index wraps at a power of two, since that divides the ring's size."""
    return 1 << (size - 1).bit_length()
