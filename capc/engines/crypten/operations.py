"""What a mechanism's `ballot` and `decide` call on, backed by CrypTen."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from capc.engines.crypten.adapter import CrypTenParty
from capc.mechanisms import Mechanism
from capc.mpc.clear import run_now
from capc.mpc.shared import Shared, slots


@dataclass(frozen=True)
class CrypTenOperations:
    party: CrypTenParty

    async def positive(self, x: Shared) -> Shared:
        return x.holding(self.party.negative(-x.words))

    async def one_hot(self, index: Shared, size: int) -> Shared:
        gaps = index - np.arange(size).reshape(size, *[1] * len(index.shape))
        # The shift drops all but the low bits, so the index wraps as it does on the other engines.
        return index.holding(self.party.zero(gaps.words << 64 - (slots(size) - 1).bit_length()))

    async def multiply(self, x: Shared, y: Shared) -> Shared:
        return x.holding(self.party.multiply(x.words, y.words))


def summed_ballots(party: CrypTenParty, mechanism: Mechanism, logits: np.ndarray) -> np.ndarray:
    """Shares of the sums (counts, queries), from shares of the logits (teachers, queries, labels)."""
    shared = Shared(logits.transpose(2, 0, 1), party.leads)
    return run_now(mechanism.ballot(CrypTenOperations(party), shared)).sum(1).words


def decided(
    party: CrypTenParty, mechanism: Mechanism, counts: np.ndarray, teachers: int
) -> dict[str, np.ndarray]:
    """`Mechanism.outputs` on shares of the noisy counts. Party 0 gets them, and party 1 nothing."""
    outputs = {}
    for name, secret in mechanism.outputs(Secret(party, counts), teachers).items():
        if (opened := party.reveal(secret.words)) is not None:
            outputs[name] = opened.astype(bool) if secret.is_bit else opened
    return outputs


@dataclass(frozen=True, eq=False)
class Secret:
    """Shared integers or bits, with the operators that garbled ones have."""

    party: CrypTenParty
    words: np.ndarray = field(repr=False)
    is_bit: bool = False

    # Makes `array + secret` come here, not to numpy.
    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words.shape

    def __len__(self) -> int:
        return len(self.words)

    def _holding(self, words: np.ndarray, *, is_bit: bool = False) -> Self:
        return type(self)(self.party, words, is_bit)

    def _share_of(self, value: Any) -> np.ndarray:
        if isinstance(value, Secret):
            return value.words
        return np.asarray(value).astype(np.int64, casting="safe") * self.party.leads

    def __getitem__(self, index: Any) -> Self:
        return self._holding(self.words[index], is_bit=self.is_bit)

    def __add__(self, other: Any) -> Self:
        return self._holding(self.words + self._share_of(other))

    __radd__ = __add__

    def __sub__(self, other: Any) -> Self:
        return self._holding(self.words - self._share_of(other))

    def __rsub__(self, other: Any) -> Self:
        return -self + other

    def __neg__(self) -> Self:
        return self._holding(-self.words)

    def __lt__(self, other: Any) -> Self:
        return self._holding(self.party.negative((self - other).words), is_bit=True)

    def __gt__(self, other: Any) -> Self:
        return other - self < 0

    def __le__(self, other: Any) -> Self:
        return ~(self > other)

    def __ge__(self, other: Any) -> Self:
        return ~(self < other)

    def __eq__(self, other: Any) -> Self:  # type: ignore[override]
        return self._holding(self.party.zero((self - other).words), is_bit=True)

    def __ne__(self, other: Any) -> Self:  # type: ignore[override]
        return ~(self == other)

    def __invert__(self) -> Self:
        return self._holding((1 - self).words, is_bit=True)

    def __and__(self, other: Self) -> Self:
        return self._holding(self.party.multiply(self.words, other.words), is_bit=True)

    def __or__(self, other: Self) -> Self:
        return ~(~self & ~other)

    def __xor__(self, other: Self) -> Self:
        return self._holding(self.words + other.words - 2 * (self & other).words, is_bit=True)

    def __bool__(self) -> bool:
        raise TypeError("a shared bit has no value to branch on; combine bits with &, | and ~")

    def __array_function__(self, function: Callable[..., Any], _: Any, arguments: Any, options: Any) -> Any:
        """`circuit.where` and `circuit.join` hand all that is not garbled to numpy, which hands it here."""
        if function is np.where:
            condition, if_true, if_false = arguments
            yes, no = self._share_of(if_true), self._share_of(if_false)
            if not isinstance(condition, Secret):
                return self._holding(np.where(condition, yes, no))
            return self._holding(no + self.party.multiply(*np.broadcast_arrays(condition.words, yes - no)))
        if function is np.concatenate:
            return self._holding(np.concatenate(list(map(self._share_of, arguments[0]))), is_bit=self.is_bit)
        return NotImplemented
