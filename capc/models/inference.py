"""Run a block of teachers on secret queries. Every role runs this same code, each on what it holds.

A value's words are (teachers or 1, *shape, queries).

See docs/protocol.md, "The dealer's vote".
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from math import prod
from operator import add
from typing import assert_never

import numpy as np

from capc.models import clear, layers
from capc.models.architecture import Architecture
from capc.models.layers import Layer, Shape, Weighted
from capc.mpc import functions, ring
from capc.mpc.linear import Patches, truncated
from capc.mpc.party import Party
from capc.mpc.shared import Shared


@dataclass(frozen=True, eq=False)
class Weights:
    """What one role holds of the layers with weights, by the layer's position. The protocol says what."""

    factor: Callable[[int], np.ndarray] = field(repr=False)
    biases: Mapping[int, np.ndarray] | None = field(default=None, repr=False)


class _Value:
    """A secret in one form or both. Masking it costs messages, so that is done once and only on demand."""

    def __init__(self, party: Party, shared: Shared | None = None, masked: np.ndarray | None = None) -> None:
        self._party, self._shared, self._masked = party, shared, masked

    def shared(self) -> Shared:
        if self._shared is not None:
            return self._shared
        assert self._masked is not None
        return Shared(_as_share(self._party, self._masked, np.uint32), self._party.leads)

    async def masked(self) -> np.ndarray:
        if self._masked is None:
            self._masked = await self._party.mask(self.shared())
        return self._masked

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "_Value":
        return _Value(
            self._party,
            None if self._shared is None else self._shared.holding(move(self._shared.words)),
            None if self._masked is None else move(self._masked),
        )

    def reshaped(self, shape: Shape) -> "_Value":
        return self.moved(lambda words: words.reshape(len(words), *shape, words.shape[-1]))


async def query(party: Party, architecture: Architecture, count: int, x: np.ndarray | None) -> np.ndarray:
    """Masked inputs (1, features, queries), from the querier's rows, which it first encodes if need be."""
    size = architecture.sizes[bool(architecture.encoding)]
    if x is not None and architecture.encoding:
        x = clear.apply(architecture.encoding, [np.asarray(x, np.float32)[None]]).reshape(count, size)
    return await party.input((1, size, count), None if x is None else ring.encode(x.T.copy())[None])


async def logits(party: Party, architecture: Architecture, weights: Weights, masked: np.ndarray) -> Shared:
    """Shared logits (labels, teachers, queries), from masked inputs (1, features, queries)."""
    first = int(bool(architecture.encoding))
    values = {first: _Value(party, masked=masked).reshaped(architecture.shapes[first])}
    for at, layer in enumerate(architecture.layers[first:], first):
        inputs = [values[i] for i in layer.inputs]
        if isinstance(layer, Weighted | layers.Sum):
            y = await _affine(party, layer, inputs, weights, at, architecture.shapes[at + 1])
            values[at + 1] = _Value(party, y)
        elif isinstance(layer, layers.Curved):
            epsilon = weights.biases.get(at) if weights.biases else None
            values[at + 1] = _Value(party, await _curved(party, layer, inputs, epsilon))
        else:
            values[at + 1] = await _weightless(party, layer, inputs)
        for i in architecture.spent_after[at]:
            del values[i]
    result = values[len(architecture.layers)].shared()
    return result.holding(result.words.swapaxes(0, 1))


async def _affine(
    party: Party, layer: Weighted | layers.Sum, inputs: list[_Value], weights: Weights, at: int, shape: Shape
) -> Shared:
    if isinstance(layer, layers.Sum):
        terms = (x.shared() if sign > 0 else -x.shared() for x, sign in zip(inputs, layer.signs, strict=True))
        words = reduce(add, terms).words if len(inputs) > 1 else next(terms).words.copy()
    else:
        x, factor = await inputs[0].masked(), weights.factor(at)
        patches = _patches(layer, len(factor), x, shape)
        words = await party.linear(at, factor.reshape(len(patches.words), -1, factor.shape[-1]), patches)
        words = words.reshape(len(factor), *shape, x.shape[-1])
    if weights.biases:
        words += np.expand_dims(weights.biases[at], tuple(range(2, words.ndim)))
    return Shared(words, party.leads)


def _patches(layer: Weighted, teachers: int, x: np.ndarray, shape: Shape) -> Patches:
    if isinstance(layer, layers.Scale):
        return Patches.of(np.broadcast_to(x, (teachers, *x.shape[1:])).reshape(teachers * shape[0], 1, -1))
    if isinstance(layer, layers.Linear):
        # Teachers that share their input are one tall matrix.
        return Patches.of(x.reshape(len(x), -1, x.shape[-1]))
    if any(map(any, layer.padding)):
        # A public zero is masked by zero.
        x = np.pad(x, [(0, 0), (0, 0), *layer.padding, (0, 0)])
    if layer.groups > 1:
        x = np.broadcast_to(x, (teachers, *x.shape[1:]))
    x = np.ascontiguousarray(x).reshape(len(x) * layer.groups, -1, *x.shape[2:])
    channel, row, column, query = (prod(x.shape[axis:]) for axis in range(2, 6))
    taps = _offsets(
        (x.shape[1], *layer.kernel), (channel, row * layer.dilation[0], column * layer.dilation[1])
    )
    places = _offsets((*shape[1:], x.shape[-1]), (row * layer.stride[0], column * layer.stride[1], query))
    return Patches(x.reshape(len(x), -1), taps, places)


def _offsets(counts: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    axes = (np.arange(n, dtype=np.uint64) * np.uint64(step) for n, step in zip(counts, strides, strict=True))
    return reduce(np.add.outer, axes).ravel()


async def _curved(
    party: Party, layer: layers.Curved, inputs: list[_Value], epsilon: np.ndarray | None
) -> Shared:
    x = inputs[0]
    match layer:
        case layers.Step():
            return await party.positive(x.shared()) * ring.ONE
        case layers.Smooth():
            return await functions.smooth(party, layer.function, x.shared())
        case layers.Product():
            return await functions.product(party, await x.masked(), await inputs[1].masked())
        case layers.MatMul():
            left, right = [np.moveaxis(await each.masked(), -1, 0) for each in inputs]
            y = await functions.matrix_product(party, left, right)
            return y.holding(np.ascontiguousarray(np.moveaxis(y.words, 0, -1)))
        case layers.Normalize():
            masked = await x.masked()
            epsilon = None if epsilon is None else epsilon.reshape(-1, *[1] * (masked.ndim - 1))
            return await functions.normalize(party, masked, layer.axis + 1, epsilon)
        case layers.Softmax():
            scores, axis = x.shared(), layer.axis + 1
            best = await _tournament(party, scores.holding(np.moveaxis(scores.words, axis, 0)))
            return await functions.softmax(
                party, scores - best.holding(np.expand_dims(best.words, axis)), axis
            )
    assert_never(layer)


async def _weightless(party: Party, layer: Layer, inputs: list[_Value]) -> _Value:
    x = inputs[0]
    assert not isinstance(layer, Weighted | layers.Sum | layers.Curved | layers.Encoding)
    match layer:
        case layers.Relu():
            return _Value(party, masked=await party.relu(x.shared()))
        case layers.Reshape():
            return x.reshaped(layer.shape)
        case layers.Slice() | layers.Transpose():
            return x.moved(partial(layer.of, first=1))
        case layers.Concat():
            return _Value(party, masked=np.concatenate([await each.masked() for each in inputs], 1))
        case layers.MaxPool():
            return _Value(
                party,
                await _largest(party, await _largest(party, x.shared(), layer.rows, 2), layer.columns, 3),
            )
        case layers.AveragePool():
            sums = _as_share(party, layer.sums(await x.masked(), 2), np.uint64)
            words = truncated(sums * ring.encode(layer.factors(), ring.WEIGHT_BITS)[:, :, None])
            return _Value(party, Shared(words, party.leads))
    assert_never(layer)


async def _largest(party: Party, x: Shared, spans: Sequence[layers.Span], axis: int) -> Shared:
    """The largest of each window along one axis. A short window repeats its last entry."""
    windows = [range(*span) for span in spans]
    rivals = [[window[min(i, len(window) - 1)] for window in windows] for i in range(max(map(len, windows)))]
    return await _tournament(party, x.holding(np.stack([x.words.take(indices, axis) for indices in rivals])))


async def _tournament(party: Party, best: Shared) -> Shared:
    """The largest along the first axis."""
    while len(best) > 1:
        half = len(best) // 2
        winners = best[:half] + await party.rectify(best[half : 2 * half] - best[:half])
        best = winners.join(best[2 * half :]) if len(best) % 2 else winners
    return best[0]


def _as_share(party: Party, masked: np.ndarray, dtype: type[np.unsignedinteger]) -> np.ndarray:
    return np.multiply(masked, np.array(party.mask_sign).astype(dtype), dtype=dtype, casting="unsafe")
