"""Hot PATE's vote on the next token of a public text (Cohen et al. 2024)."""

import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import takewhile
from typing import Any, Self

import numpy as np

from capc.errors import InputError
from capc.mechanisms.base import Counts
from capc.mechanisms.plurality import ABSTAINED, GNMax, knockout
from capc.mpc.circuit import constant_like, join, where
from capc.mpc.prg import SEED_BYTES

SAMPLINGS = ("hot", "cold")
ENSEMBLES = ("homogeneous", "heterogeneous")
DRAW_BITS = 16
MAX_VOCABULARY = 1 << 19
MAX_PREFIX = 496
PROMPT_VALUES = SEED_BYTES + MAX_PREFIX


@dataclass(frozen=True)
class Prompt:
    """One query: the text so far, and the seed of the randomness that the teachers share. Both are public."""

    prefix: tuple[int, ...]
    seed: bytes = field(default_factory=lambda: secrets.token_bytes(SEED_BYTES))

    def as_row(self) -> np.ndarray:
        return np.array([*self.seed, *self.prefix, *[-1] * (MAX_PREFIX - len(self.prefix))], np.float32)

    @classmethod
    def of(cls, row: np.ndarray, vocabulary: int) -> Self:
        """Any row gives a valid prompt."""
        values = np.nan_to_num(row).clip(-1, MAX_VOCABULARY).astype(np.int64).tolist()
        prefix = takewhile(lambda token: 0 <= token < vocabulary, values[SEED_BYTES:])
        return cls(tuple(prefix), bytes(value % 256 for value in values[:SEED_BYTES]))


class TokenTeachers(ABC):
    """Some of an answerer's teachers, each of which has seen one shard of its texts."""

    tokenizer: str
    """A fingerprint of the vocabulary."""
    vocabulary: int

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def votes(self, prompt: Prompt, *, hot: bool) -> np.ndarray:
        """One token for each teacher."""


@dataclass(frozen=True)
class Tokens(GNMax):
    """GNMax over a whole vocabulary, which abstains unless a noisy count reaches `threshold`.

    An attempt costs ρ = 1 / sigma², answered or not. A homogeneous ensemble gives the leading token. A
    heterogeneous one gives any that reaches the threshold, with a chance in proportion to its noisy count.
    """

    _: KW_ONLY
    vocabulary: int
    tokenizer: str = ""
    sampling: str = "hot"
    ensemble: str = "homogeneous"
    draw: int = 0
    """The querier's public random number below 2¹⁶, which picks among a heterogeneous ensemble's tokens."""
    publish: bool = True

    name = "tokens"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, choices in (("sampling", SAMPLINGS), ("ensemble", ENSEMBLES)):
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be {' or '.join(choices)}; got {getattr(self, name)!r}")
        if not (type(self.vocabulary) is int and 2 <= self.vocabulary <= MAX_VOCABULARY):
            raise InputError(f"the vocabulary must have 2 to {MAX_VOCABULARY:,} tokens")
        if not (type(self.draw) is int and 0 <= self.draw < 1 << DRAW_BITS):
            raise InputError(f"draw must be a whole number below {1 << DRAW_BITS}")
        if not (isinstance(self.tokenizer, str) and len(self.tokenizer) <= 64):
            raise InputError("tokenizer must be a fingerprint of up to 64 characters")
        self._number("threshold", least=1)
        if not self.publish or self.release != "labels":
            raise InputError("generated text is for publication: it needs publish, and releases no scores")

    def cells(self, labels: int) -> int:
        return self.vocabulary

    def counts(self, teachers: Sequence[TokenTeachers], x: np.ndarray) -> np.ndarray:
        """The true counts (vocabulary, queries), for rows of `Prompt.as_row`."""
        counts = np.zeros((self.vocabulary, len(x)), np.int64)
        for query, row in enumerate(x):
            prompt = Prompt.of(row, self.vocabulary)
            for some in teachers:
                votes = some.votes(prompt, hot=self.sampling == "hot").reshape(len(some))
                counts[:, query] += np.bincount(votes, minlength=self.vocabulary)
        return counts

    def decide(self, counts: Counts, teachers: int) -> dict[str, Any]:
        least = math.ceil(self.threshold)
        if self.ensemble == "homogeneous":
            token, count, _ = knockout(counts, with_lead=False)
            answered = count >= least
        else:
            token, total = _in_proportion(where(counts >= least, counts, 0), self.draw)
            answered = total > 0
        return {"labels": where(answered, token, ABSTAINED), "answered": answered}


def _in_proportion(weights: Counts, draw: int) -> tuple[Any, Any]:
    """The index that holds the point draw / 2¹⁶ of the way along the weights, by halving; and their total."""
    total = _sum(weights)
    index = point = constant_like(total, np.array(0))
    for bit in range(DRAW_BITS):
        if draw >> bit & 1:
            point = point + (total << bit)
    while len(weights) > 1:
        if len(weights) % 2:
            weights = join(weights, constant_like(weights[:1], np.array(0)))
        half = len(weights) // 2
        before = _sum(weights[:half]) << DRAW_BITS
        later = point >= before
        point, index = point - where(later, before, 0), index + where(later, half, 0)
        weights = where(later, weights[half:], weights[:half])
    return index, total


def _sum(values: Counts) -> Any:
    while len(values) > 1:
        half = len(values) // 2
        values = join(values[:half] + values[half : 2 * half], values[2 * half :])
    return values[0]
