"""An answerer's teachers. Each votes with a sample of its next token, coordinated with the others' or not."""

import logging
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from capc.errors import InputError
from capc.hot_pate.language import Distribution, Language, logits_from
from capc.mechanisms.tokens import Prompt, TokenTeachers
from capc.mpc.prg import Prg

log = logging.getLogger("capc")


class Sampling(TokenTeachers):
    def __init__(self, language: Language) -> None:
        self.tokenizer, self.vocabulary = language.fingerprint, len(language.tokens)
        # Rounds may overlap, and a model's cache holds one prefix.
        self._busy = threading.Lock()

    @abstractmethod
    def logits(self, prefix: tuple[int, ...]) -> Iterator[np.ndarray]:
        """(some teachers, vocabulary), until all have come."""

    def votes(self, prompt: Prompt, *, hot: bool) -> np.ndarray:
        gumbels, random = shared_gumbels(prompt.seed, self.vocabulary), np.random.default_rng()
        with self._busy:
            batches = self.logits(prompt.prefix)
            return np.concatenate([hot_votes(b, gumbels) if hot else cold_votes(b, random) for b in batches])


class Callables(Sampling):
    def __init__(self, language: Language, teachers: Sequence[Distribution]) -> None:
        super().__init__(language)
        self._teachers = tuple(teachers)
        for teacher in self._teachers:
            logits_from(teacher, (), self.vocabulary, "a teacher")

    def __len__(self) -> int:
        return len(self._teachers)

    def logits(self, prefix: tuple[int, ...]) -> Iterator[np.ndarray]:
        for teacher in self._teachers:
            try:
                yield logits_from(teacher, prefix, self.vocabulary, "a teacher")[None]
            except InputError as error:
                # A failure depends on private records, so only the owner may learn of it.
                log.warning("%s; it votes at random", error)
                yield np.zeros((1, self.vocabulary))


def shared_gumbels(seed: bytes, vocabulary: int) -> np.ndarray:
    """−ln u for the paper's shared u ~ Exp(1), one for each token."""
    uniform = ((Prg(seed, "hot PATE").draw((vocabulary,), np.uint64) >> np.uint64(12)) + 0.5) * 2.0**-52
    return -np.log(-np.log(uniform))


def hot_votes(logits: np.ndarray, gumbels: np.ndarray) -> np.ndarray:
    """argmax p/u for each row. Teachers with like distributions pick the same token, however unlikely."""
    return (logits + gumbels.astype(logits.dtype)).argmax(-1)


def cold_votes(logits: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """An independent sample for each row."""
    with np.errstate(invalid="ignore"):
        reached = np.exp(logits - logits.max(-1, keepdims=True)).cumsum(-1, dtype=np.float64)
    return (reached > random.random((*logits.shape[:-1], 1)) * reached[..., -1:]).argmax(-1)
