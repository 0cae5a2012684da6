"""What is public in a generation: the tokens, and a model that has seen no record."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from capc.errors import InputError

Distribution = Callable[[tuple[int, ...]], ArrayLike]
"""From the tokens so far to the probability of each next one."""


class Language(ABC):
    tokens: Sequence[str]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(list(self.tokens)).encode()).hexdigest()

    @abstractmethod
    def encode(self, text: str) -> tuple[int, ...]: ...

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def ends(self, token: int) -> bool:
        """Whether this token ends a record."""

    @abstractmethod
    def public_logits(self, prefix: tuple[int, ...]) -> np.ndarray: ...


class PublicModel(Language):
    """A vocabulary of your own, and the distribution to fall back on. A line break ends a record.

    Args:
        tokens: The text of each token.
        distribution: From the tokens so far to the probability of each next one. It has seen no record.
    """

    def __init__(self, tokens: Sequence[str], distribution: Distribution) -> None:
        self.tokens, self._distribution = tuple(tokens), distribution
        if not all(isinstance(token, str) and token for token in self.tokens):
            raise InputError("the tokens must be texts, and none may be empty")
        self.public_logits(())

    def encode(self, text: str) -> tuple[int, ...]:
        """The numbers of the tokens that spell `text`."""
        found: list[int] = []
        while text:
            if not (fitting := [token for token in self.tokens if text.startswith(token)]):
                raise InputError(f"the prefix has no token for {text[:20]!r}")
            found.append(self.tokens.index(longest := max(fitting, key=len)))
            text = text[len(longest) :]
        return tuple(found)

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.tokens[token] for token in tokens)

    def ends(self, token: int) -> bool:
        return "\n" in self.tokens[token]

    def public_logits(self, prefix: tuple[int, ...]) -> np.ndarray:
        return logits_from(self._distribution, prefix, len(self.tokens), "the public model")


def logits_from(distribution: Distribution, prefix: tuple[int, ...], vocabulary: int, who: str) -> np.ndarray:
    try:
        chances = np.asarray(distribution(prefix), np.float64)
    except Exception as error:
        raise InputError(f"{who} fails with {type(error).__name__} on a tuple of token numbers") from None
    if not (chances.shape == (vocabulary,) and (chances >= 0).all() and abs(chances.sum() - 1) < 1e-2):
        raise InputError(f"{who} must give {vocabulary:,} probabilities that add up to 1, and not logits")
    with np.errstate(divide="ignore"):
        return np.log(chances)
