"""A teacher's vote: a sample from its own distribution, coordinated with the others' or not."""

import numpy as np

from capc.mpc.prg import Prg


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
