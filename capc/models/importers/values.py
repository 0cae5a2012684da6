"""A tensor that depends on the query, as a view of a node, and the layers that carry a view out.

Shapes include the batch. Its rows may lie anywhere: attention merges them with the tokens or the heads.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import gcd, prod
from typing import Literal

import numpy as np

from capc.errors import InputError
from capc.models import builder
from capc.models.builder import Node, Padding

Head = Literal["sigmoid", "softmax", "log_softmax"]
MIXES_ROWS = "it moves or mixes the rows of a batch"
_MAX_PICKED = 1 << 22


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """Views stay pending, since most cost nothing in the next layer."""

    base: Node
    shape: tuple[int, ...]
    order: np.ndarray | None = None
    """Where each number of a row lies in the base, unless they all lie in order."""
    head: Head | None = None
    """What has been applied to these logits."""
    seats: np.ndarray | None = None
    """Where each row's numbers lie in the flattened tensor, unless the rows are its first axis."""
    ids: tuple[Node, np.ndarray] | None = None
    """If the base holds token ids: their one-hot rows, and the number that each id stands for here."""
    unpadded: tuple["Value", Padding] | None = None
    curves: Mapping["Value", np.ndarray] = field(default_factory=dict)
    """Samples of this value as a function of each earlier one, where it is one entry by entry."""

    @classmethod
    def query(cls, shape: Sequence[int], vocabulary: int = 0) -> "Value":
        base = Node(tuple(shape[1:]) or (1,))
        ids = (builder.one_hot(base, vocabulary), np.arange(vocabulary)) if vocabulary else None
        return cls(base, tuple(shape), ids=ids)

    @property
    def rows(self) -> int:
        return self.shape[0] if self.seats is None else len(self.seats)

    @property
    def picks(self) -> np.ndarray:
        return np.arange(prod(self.base.shape)) if self.order is None else self.order

    @property
    def spots(self) -> np.ndarray:
        return np.arange(prod(self.shape)).reshape(self.rows, -1) if self.seats is None else self.seats

    def holding(self, node: Node) -> "Value":
        return Value(node, (self.shape[0], *node.shape))

    def on(self, base: Node) -> "Value":
        """The same view of another node of the base's size."""
        return Value(base, self.shape, self.order, seats=self.seats)

    def node(self, shape: Sequence[int] | None = None) -> Node:
        if self.seats is not None:
            raise InputError(MIXES_ROWS)
        return builder.reshape(_picked(self.base, self.order), shape or self.shape[1:] or (1,))


def reshape(x: Value, shape: Sequence[int]) -> Value:
    if tuple(shape) == x.shape:
        return x
    seats = None if x.seats is None and tuple(shape[:1]) == x.shape[:1] else _seats(x.spots, shape)
    return Value(x.base, tuple(shape), x.order, x.head, seats, x.ids)


def view(x: Value, change: Callable[[np.ndarray], np.ndarray]) -> Value:
    """`change` moves, drops or repeats the entries of an array of x's shape."""
    size = prod(x.base.shape)
    places = np.empty(prod(x.shape), np.int64)
    places[x.spots] = np.arange(x.rows)[:, None] * size + x.picks
    places = np.asarray(change(places.reshape(x.shape)))
    owners, own = np.divmod(places.ravel(), size)
    if not places.size:
        raise InputError("it gives an empty tensor")
    if np.ptp(np.bincount(owners, minlength=x.rows)):
        raise InputError(MIXES_ROWS)
    seats = np.argsort(owners, kind="stable").reshape(x.rows, -1)
    orders = own[seats]
    if (orders != orders[0]).any():
        raise InputError(MIXES_ROWS)
    order = _order(orders[0], size)
    return Value(x.base, places.shape, order, x.head, _seats(seats, places.shape), x.ids)


def blocks(x: Value, axes: int) -> tuple[Value, Callable[[Value], Value]]:
    """x as (rows, blocks, *its last axes), and the way back for a result of that form."""
    first = len(x.shape) - axes
    size, spots = prod(x.shape[first:]), x.spots
    if spots.shape[1] % size:
        raise InputError(MIXES_ROWS)
    numbers = spots[:, ::size] // size
    if not np.array_equal(spots, _spread(numbers, size)):
        raise InputError(MIXES_ROWS)

    def restore(y: Value) -> Value:
        shape = (*x.shape[:first], *y.shape[2:])
        return Value(y.base, shape, y.order, seats=_seats(_spread(numbers, prod(y.shape[2:])), shape))

    return Value(x.base, (*numbers.shape, *x.shape[first:]), x.order), restore


def compact(x: Value) -> Value:
    """The same value, on a base with no number that it does not show."""
    if x.order is None:
        return x
    kept, order = np.unique(x.order, return_inverse=True)
    if len(kept) == prod(x.base.shape):
        return x
    return replace(x, base=_picked(x.base, kept), order=_order(order, len(kept)))


def dense(x: Value) -> Value:
    """The same value, on a base that holds each of its numbers once."""
    x = compact(x)
    if len(x.picks) == prod(x.base.shape):
        return x
    return replace(x, base=_picked(x.base, x.order), order=None)


def joined(a: Value, b: Value, join: Callable[[Node, Node], Node], *, plain: bool = False) -> Value:
    """An operation entry by entry. What broadcasts is not repeated, and the larger value stays in place.

    A `plain` one leaves a ReLU network in the layers that a party of release 0.1 knows.
    """
    direct = a.order is b.order is None or (plain and a.base.relu_network and b.base.relu_network)
    if direct and a.shape == b.shape and a.seats is b.seats is None and len(a.shape) <= 5:
        return Value(join(a.node(), b.node()), a.shape)
    shape = np.broadcast_shapes(a.shape, b.shape)
    a, b = (view(each, lambda places: np.broadcast_to(places, shape)) for each in (a, b))
    if not np.array_equal(a.spots, b.spots):
        raise InputError(MIXES_ROWS)
    lead = max(a, b, key=lambda each: len(np.unique(each.picks)))
    whole = len(np.unique(lead.picks)) == len(lead.picks)
    sequence = np.argsort(lead.picks) if whole else np.arange(len(lead.picks))
    picks = np.stack([a.picks[sequence], b.picks[sequence]])
    axes = _axes(picks)
    if not axes or len(axes) > 4 or not all(strides.any() for _, strides in axes):
        axes = [(len(sequence), np.ones(2))]
    nodes = []
    for i, each in enumerate((a, b)):
        kept = picks[i].reshape([size for size, _ in axes])[*(slice(None if s[i] else 1) for _, s in axes)]
        nodes.append(builder.reshape(arranged(each.base, kept.ravel()), kept.shape))
    node = join(*nodes)
    if whole and prod(lead.base.shape) == len(sequence):
        node = builder.reshape(node, lead.base.shape)
    return Value(node, shape, _order(np.argsort(sequence), len(sequence)), seats=a.seats)


def arranged(base: Node, order: np.ndarray | None) -> Node:
    """A node whose numbers are the base's at `order`, by slices and transposes where those can do it."""
    if order is None or _order(order, prod(base.shape)) is None:
        return base
    found = _axes(order[None])
    axes = [(size, int(stride)) for size, (stride,) in found or ()]
    lying = sorted(range(len(axes)), key=lambda i: (axes[i][1] != 0, -axes[i][1]))
    node = None if found is None else _sliced(base, int(order[0]), [axes[i] for i in lying if axes[i][1]])
    if node is None:
        return _multiplied(base, order)
    if (copies := len(order) // prod(node.shape)) > 1:
        zeros = builder.constant(base, np.zeros((copies, 1)))
        node = builder.add([builder.reshape(node, (1, prod(node.shape))), zeros])
    for i, (size, _) in enumerate(axes):
        at = lying.index(i)
        if at > i:
            before, between, after = (
                prod(axes[j][0] for j in part) for part in (lying[:i], lying[i:at], lying[at + 1 :])
            )
            node = builder.transpose(builder.reshape(node, (before, between, size, after)), (0, 2, 1, 3))
            lying.insert(i, lying.pop(at))
    return node


def _picked(base: Node, order: np.ndarray | None) -> Node:
    """A ReLU network keeps to the layers that a party of release 0.1 knows, wherever it can."""
    if order is None or not base.relu_network:
        return arranged(base, order)
    size = prod(base.shape)
    if len(order) == size > 1 and order[0] == 0 and (channels := int(order[1])) and size % channels == 0:
        last = np.array_equal(order, np.arange(size).reshape(-1, channels).T.ravel())
        if last and channels * channels <= _MAX_PICKED:
            # From channels last to channels first, as Keras' graphs begin.
            pixels = builder.reshape(base, (1, size // channels, channels))
            return builder.conv(pixels, np.eye(channels)[:, None, None])
    return _multiplied(base, order) if size * len(order) <= _MAX_PICKED else arranged(base, order)


def _multiplied(base: Node, order: np.ndarray) -> Node:
    """With weights of zero and one."""
    if prod(base.shape) * len(order) > _MAX_PICKED:
        raise InputError("its input is an uneven selection of too many values")
    picked = builder.linear(base, order[:, None] == np.arange(prod(base.shape)))
    return replace(picked, squashed=base.squashed)


def _sliced(node: Node, start: int, axes: list[tuple[int, int]]) -> Node | None:
    """The numbers from `start` on along these axes, each a size and a stride, the longest stride first."""
    outer, inner = 1, prod(node.shape)
    for i, (size, stride) in enumerate([*axes, (1, 1)]):
        unit = gcd(inner, stride)
        first, start = divmod(start, unit)
        if stride < 0 or start + sum((count - 1) * gap for count, gap in axes[i + 1 :]) >= unit:
            return None
        if size < inner // unit:
            span = first, first + (size - 1) * stride // unit + 1, stride // unit
            node = builder.cut(builder.reshape(node, (outer, inner // unit, unit)), 1, span)
        outer, inner = outer * size, unit
    return node


def _axes(places: np.ndarray) -> list[tuple[int, np.ndarray]] | None:
    """The fewest axes along which all these lists step evenly: each a size, and a stride for each list."""
    axes: list[tuple[int, np.ndarray]] = []
    while (count := places.shape[1]) > 1:
        strides = places[:, 1] - places[:, 0]
        breaks = (np.diff(places) != strides[:, None]).any(0)
        size = int(breaks.argmax()) + 1 if breaks.any() else count
        if count % size or np.append(breaks, False).reshape(-1, size)[:, :-1].any():
            return None
        axes.insert(0, (size, strides))
        places = places[:, ::size]
    return axes


def _spread(numbers: np.ndarray, size: int) -> np.ndarray:
    return (numbers[:, :, None] * size + np.arange(size)).reshape(len(numbers), -1)


def _order(order: np.ndarray, size: int) -> np.ndarray | None:
    return None if np.array_equal(order, np.arange(size)) else order


def _seats(seats: np.ndarray, shape: Sequence[int]) -> np.ndarray | None:
    first = tuple(shape[:1]) == seats.shape[:1] and _order(seats.ravel(), seats.size) is None
    return None if first else seats
