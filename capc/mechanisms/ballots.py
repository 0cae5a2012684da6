"""Steps that several ballots share. Each works along the first axis, and the lower index wins a tie."""

import numpy as np

from capc.mpc.shared import Operations, Shared


def column(values: np.ndarray) -> np.ndarray:
    """Public numbers, one for each label, to go with (labels, teachers, queries)."""
    return values[:, None, None]


async def look_up(ops: Operations, index: Shared, table: np.ndarray) -> Shared:
    """The table's row at each index. It is one of the rows, or zeros, whatever the querier sends."""
    return (await ops.one_hot(index, len(table))).mix(table.T)


def as_number(bits: Shared) -> Shared:
    return (bits * column(1 << np.arange(len(bits)))).sum()


def all_patterns(labels: int) -> np.ndarray:
    """Row i holds the bits whose `as_number` is i."""
    return np.arange(1 << labels)[:, None] >> np.arange(labels) & 1


async def argmax(ops: Operations, logits: Shared) -> Shared:
    """The largest logit's index, by a knockout tournament of neighbours."""
    indices = logits * 0 + column(np.arange(len(logits)))
    best = logits.holding(np.stack([logits.words, indices.words], 1))
    while len(best) > 1:
        paired = len(best) // 2 * 2
        step = best[1:paired:2] - best[:paired:2]
        wins = await ops.positive(step[:, :1])
        best = (best[:paired:2] + await ops.multiply(wins, step)).join(best[paired:])
    return best[0, 1]


async def top_positives(ops: Operations, logits: Shared, most: int) -> Shared:
    """Bits for the positive logits, but for no more than the largest `most` of them."""
    labels = len(logits)
    if most >= labels:
        return await ops.positive(logits)
    lower, higher = np.triu_indices(labels, 1)
    bits = await ops.positive(logits.join(logits[higher] - logits[lower]))
    # A label's rank counts the labels that beat it. It starts behind all those with a lower index.
    beaten = np.zeros((labels, *logits.shape), bits.words.dtype)
    beaten[higher, lower], beaten[lower, higher] = bits.words[labels:], -bits.words[labels:]
    rank = bits.holding(beaten).sum() + column(np.arange(labels))
    return await ops.positive(bits[:labels] * most - rank)
