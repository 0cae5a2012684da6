"""Garbled bits and integers that behave as numpy's do, so one decision rule runs on either.

See docs/protocol.md, "The tally".
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from capc.mpc.garbling import Gates


@dataclass(frozen=True, eq=False)
class Bits:
    """An array of garbled booleans."""

    gates: Gates
    wires: np.ndarray = field(repr=False)

    def __getitem__(self, index: Any) -> Self:
        """Along the first axis."""
        return type(self)(self.gates, self.wires[index])

    def __invert__(self) -> Self:
        return type(self)(self.gates, self.gates.invert(self.wires))

    def __xor__(self, other: Self) -> Self:
        return type(self)(self.gates, self.wires ^ other.wires)

    def __and__(self, other: Self) -> Self:
        return type(self)(self.gates, self.gates.both(self.wires, other.wires))

    def __or__(self, other: Self) -> Self:
        return self ^ other ^ (self & other)

    def __bool__(self) -> bool:
        raise TypeError("a garbled bit has no value to branch on; combine bits with &, | and ~")


class Integers:
    """An array of garbled signed integers, lowest bit first. Results widen, so they never overflow."""

    def __init__(self, bits: tuple[Bits, ...]) -> None:
        self.bits = bits

    @staticmethod
    def from_wires(gates: Gates, wires: np.ndarray) -> "Integers":
        return Integers(tuple(Bits(gates, plane) for plane in wires))

    @staticmethod
    def known(gates: Gates, values: Any, width: int) -> "Integers":
        return Integers.from_wires(gates, gates.known(bit_planes(np.asarray(values, np.int64), width)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bits[0].wires.shape[:-1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Integers":
        return Integers(tuple(bit[index] for bit in self.bits))

    @staticmethod
    def of(gates: Gates, values: Any) -> "Integers":
        """Garbled integers as they are, and public ones as constants."""
        if isinstance(values, Integers):
            return values
        values = np.asarray(values).astype(np.int64, casting="safe")
        return Integers.known(gates, values, int(np.abs(values).max(initial=0)).bit_length() + 1)

    def _coerce(self, other: Any) -> "Integers":
        return self.of(self.bits[0].gates, other)

    def extended(self, width: int) -> tuple[Bits, ...]:
        return self.bits + self.bits[-1:] * (width - len(self.bits))

    def add_modulo(self, other: "Integers", width: int, *, subtract: bool = False) -> "Integers":
        """A ripple-carry adder with one AND for each bit (Kolesnikov, Sadeghi and Schneider 2009)."""
        gates = self.bits[0].gates
        carry, total = Bits(gates, gates.known(np.array(subtract))), []
        for a, b in zip(self.extended(width), other.extended(width), strict=True):
            b = ~b if subtract else b
            total.append(a ^ b ^ carry)
            if len(total) < width:
                carry ^= (a ^ carry) & (b ^ carry)
        return Integers(tuple(total))

    def __add__(self, other: Any) -> "Integers":
        other = self._coerce(other)
        return self.add_modulo(other, max(len(self.bits), len(other.bits)) + 1)

    def __sub__(self, other: Any) -> "Integers":
        other = self._coerce(other)
        return self.add_modulo(other, max(len(self.bits), len(other.bits)) + 1, subtract=True)

    __radd__ = __add__
    # Makes `array + integers` come here, not to numpy.
    __array_ufunc__ = None

    def __rsub__(self, other: Any) -> "Integers":
        return self._coerce(other) - self

    def __lshift__(self, places: int) -> "Integers":
        return Integers((self.bits[0] ^ self.bits[0],) * places + self.bits)

    def __neg__(self) -> "Integers":
        return 0 - self

    def __ne__(self, other: Any) -> Bits:  # type: ignore[override]
        return (self < other) ^ (self > other)

    def __eq__(self, other: Any) -> Bits:  # type: ignore[override]
        return ~(self != other)

    def __lt__(self, other: Any) -> Bits:
        return (self - other).bits[-1]

    def __gt__(self, other: Any) -> Bits:
        return self._coerce(other) < self

    def __le__(self, other: Any) -> Bits:
        return ~(self > other)

    def __ge__(self, other: Any) -> Bits:
        return ~(self < other)


class NoisyCounts(Integers):
    """The sum of the evaluator's share and the garbler's, as signed integers of `width` bits.

    The garbler takes a public number off its share for free. So comparing with one needs one adder, and not
    two, given a spare bit of the evaluator's for the sign.
    """

    def __init__(self, gates: Gates, evaluators: np.ndarray, garblers: np.ndarray, width: int) -> None:
        self._gates, self._width = gates, width
        self._evaluators, self._garblers = Integers.from_wires(gates, evaluators), garblers.astype(np.int64)

    @cached_property
    def bits(self) -> tuple[Bits, ...]:  # type: ignore[override]
        return self._less(0, self._width)

    def _less(self, number: int, width: int) -> tuple[Bits, ...]:
        garblers = Integers.known(self._gates, self._garblers - number, width)
        return Integers(self._evaluators.bits[:width]).add_modulo(garblers, width).bits

    def _is_small(self, other: Any) -> bool:
        spare = len(self._evaluators.bits) > self._width
        return spare and isinstance(other, int) and abs(other) + 1 < 1 << (self._width - 1)

    def __lt__(self, other: Any) -> Bits:
        return self._less(other, self._width + 1)[-1] if self._is_small(other) else super().__lt__(other)

    def __gt__(self, other: Any) -> Bits:
        return ~(self < other + 1) if self._is_small(other) else (Integers(self.bits) > other)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """np.where, for garbled integers too. One of the two may be a public constant."""
    if not isinstance(condition, Bits):
        return np.where(condition, if_true, if_false)
    a, b = (Integers.of(condition.gates, value) for value in (if_true, if_false))
    width = max(len(a.bits), len(b.bits))
    pairs = zip(a.extended(width), b.extended(width), strict=True)
    return Integers(tuple(no ^ (condition & (yes ^ no)) for yes, no in pairs))


def join(first: Any, second: Any) -> Any:
    """np.concatenate, for garbled bits and integers too."""
    if isinstance(first, Bits):
        return Bits(first.gates, np.concatenate([first.wires, second.wires]))
    if isinstance(first, Integers):
        width = max(len(first.bits), len(second.bits))
        return Integers(tuple(map(join, first.extended(width), second.extended(width))))
    return np.concatenate([first, second])


def constant_like(counts: Any, values: np.ndarray) -> Any:
    """Public integers, in the shape of the counts and garbled if those are."""
    values = np.broadcast_to(values, counts.shape)
    return Integers.of(counts.bits[0].gates, values) if isinstance(counts, Integers) else values


def bit_planes(values: np.ndarray, width: int) -> np.ndarray:
    """The low bits of each value, on a new first axis."""
    return np.stack([values >> bit & 1 for bit in range(width)]).astype(bool)
