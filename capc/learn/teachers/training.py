"""Train one site's teachers, each on its own shard of the site's people.

The privacy guarantee rests on this file: a teacher is a function of its shard, its random stream and
the arguments, bit for bit. No sum runs over two shards, and no shape depends on the records.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from capc.data.memory import check_room
from capc.data.records import Records, shard_of
from capc.errors import InputError
from capc.learn.settings import ROWS_PER_TEACHER, check_choice, check_count, check_model, check_positive
from capc.learn.teachers.mlp import BLOCK, train_mlps
from capc.mechanisms import Binary, named
from capc.models.ensemble import Ensemble
from capc.progress import Progress, silent

PHASE = "train"
MAX_DEFAULT_TEACHERS = 4000
LARGEST_VALUE = 900.0
"""No layer's output can pass this for inputs in bounds, so teachers fit the fixed-point range."""
_BLOCK_WEIGHTS = 1 << 20
_BYTES_PER_WEIGHT = 12  # in singles: themselves, and two copies while they are saved or sent

Layers = list[tuple[np.ndarray, np.ndarray]]


def default_teachers(rough_rows: int, model: str = "linear") -> int:
    """How many teachers a consortium should train in all, given the rough number of rows it declares."""
    check_choice("model", model, ROWS_PER_TEACHER)
    check_count("rough_rows", rough_rows, least=0)
    return int(np.clip(round(rough_rows / ROWS_PER_TEACHER[model]), 1, MAX_DEFAULT_TEACHERS))


def train_teachers(
    records: Records,
    *,
    teachers: int,
    shard_size: float,
    model: str = "linear",
    mechanism: str = "binary",
    single_label: bool = False,
    seed: int = 0,
    site: int = 0,
    hidden: int = 16,
    input_bound: float = 4.0,
    progress: Progress = silent,
) -> Ensemble:
    """Train one site's teachers as one batch. A teacher votes yes where its logit is positive.

    Args:
        records: The site's. An unknown label plays no part.
        teachers: How many. A hash of each person's id picks their teacher.
        shard_size: The declared, rough number of rows for each: never work it out from the records.
        model: "linear" or "mlp".
        mechanism: The name of the mechanism under which they will vote.
        single_label: Whether the labels are one-hot classes. They train like any others.
        seed: Fixes the first weights.
        site: Sites that share a `seed` must differ in this, or their idle votes would not cancel out.
        hidden: The width of an MLP.
        input_bound: The largest size of any value in a query.
        progress: Called with the phase, the teachers done and their total.
    """
    check_model(model)
    voting = named(mechanism)
    check_count("teachers", teachers, least=1)
    check_count("hidden", hidden, least=1)
    check_count("seed", seed, least=0)
    check_count("site", site, least=0)
    check_positive("shard_size", shard_size)
    check_positive("input_bound", input_bound)

    if voting.single_label and records.y.shape[1] < 2:
        raise InputError(f"{mechanism} picks one of several classes, but the records have only one label")

    widths = [records.x.shape[1], *([hidden] if model == "mlp" else []), records.y.shape[1]]
    each = check_teachers_fit(teachers, widths)

    progress(PHASE, 0, teachers)
    shard = np.asarray(shard_of(records.person, teachers), np.intp)
    # One path whether or not a label is unknown: otherwise a gap in one shard could round another's sums.
    known, ones = records.known_cells, np.ones(len(shard))
    prevalence = _shard_sums(shard, teachers, ones, records.y & known)
    prevalence /= _shard_sums(shard, teachers, ones, known).clip(1)

    def trained(block: range, own: Records, member: np.ndarray) -> Layers:
        streams = [np.random.default_rng([seed, site, index]) for index in block]
        random, shares = _random_layers(streams, widths), prevalence[block.start : block.stop]
        # A warning about one shard's arithmetic is of no use: that teacher is replaced below.
        with np.errstate(all="ignore"):
            if model == "linear":
                layers = _mean_differences(own, member, shares)
            else:
                layers = train_mlps(
                    own,
                    member,
                    shares,
                    start=random,
                    streams=streams,
                    shard_size=shard_size,
                    report=lambda done: progress(PHASE, done, teachers),
                )
        # Where ballots compare labels, a fixed logit would always win or always lose.
        fixed = issubclass(voting, Binary)
        idle = [*random[:-1], _fixed_votes(random[-1], site + block.start)] if fixed else random
        layers = _idle_where_untrained(layers, idle, both_classes=(shares > 0) & (shares < 1))
        return _scaled_for_fixed_point(layers, input_bound)

    if model == "linear":
        # They hold labels / shard_size times the table, so their copies in doubles are made in blocks.
        layers = [(np.empty((teachers, *widths[::-1]), np.float32), np.empty(prevalence.shape, np.float32))]
        order, step = np.argsort(shard, kind="stable"), int(np.clip(_BLOCK_WEIGHTS // each, 1, BLOCK))
        starts = range(0, teachers, step)
        for at, rows in zip(starts, np.split(order, np.searchsorted(shard[order], starts[1:])), strict=True):
            [found] = trained(range(teachers)[at : at + step], records[rows], shard[rows] - at)
            for whole, part in zip(layers[0], found, strict=True):
                whole[at : at + step] = part
    else:
        layers = trained(range(teachers), records, shard)
    progress(PHASE, teachers, teachers)
    return replace(Ensemble.dense(layers), short_signs=True)


def check_teachers_fit(teachers: int, widths: Sequence[int]) -> int:
    """Refuse teachers with layers of these `widths` that memory cannot hold. Gives the weights of one."""
    each = sum(inputs * outputs for inputs, outputs in pairwise(widths))
    check_room(
        _BYTES_PER_WEIGHT * teachers * each,
        f"{teachers:,} teachers of {widths[0]:,} inputs and {widths[-1]:,} labels",
        "Lower `teachers`, or keep fewer columns or labels.",
    )
    return each


def _random_layers(streams: list[np.random.Generator], widths: list[int]) -> Layers:
    """Weights whose sign is a fair coin, so that any query gets a yes from half of such teachers."""
    layers = []
    for inputs, outputs in pairwise(widths):
        weight = np.stack([stream.standard_normal((outputs, inputs), np.float32) for stream in streams])
        layers.append((weight / np.float32(np.sqrt(inputs)), np.zeros((len(streams), outputs), np.float32)))
    return layers


def _fixed_votes(like: tuple[np.ndarray, np.ndarray], site: int) -> tuple[np.ndarray, np.ndarray]:
    """An output layer with which teachers take turns to say yes, or no, to every query.

    Random weights would cancel out only on average, and leave a false trend in the counts.
    """
    weight, bias = like
    return np.zeros_like(weight), np.where((np.indices(bias.shape).sum(axis=0) + site) % 2, 1.0, -1.0)


def _shard_sums(shard: np.ndarray, teachers: int, row_weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    # A sparse product adds up each shard's rows one by one, in order, whatever the other shards hold.
    members = csr_array((row_weights, (shard, np.arange(len(shard)))), shape=(teachers, len(shard)))
    return members @ np.asarray(values, np.float64)


def _mean_differences(records: Records, shard: np.ndarray, prevalence: np.ndarray) -> Layers:
    """Point each label's weights from the mean of the shard's negatives to the mean of its positives.

    There is no bias: the inputs are centred, so a teacher says yes to half of them however rare the label.
    """
    x = records.x.astype(np.float64)
    centred = np.where(records.known_cells, records.y - prevalence[shard], 0)
    rows, labels = np.indices(centred.shape).reshape(2, -1)
    # As in `_shard_sums`, with a row for each teacher and label.
    places = shard[rows] * centred.shape[1] + labels
    members = csr_array((centred.ravel(), (places, rows)), shape=(prevalence.size, len(x)))
    return [((members @ x).reshape(*prevalence.shape, -1), np.zeros(prevalence.shape))]


def _idle_where_untrained(trained: Layers, idle: Layers, *, both_classes: np.ndarray) -> Layers:
    """Voting no for want of positives would drown a rare label; idle votes cancel out."""
    sound = np.asarray(both_classes.any(axis=1))
    for weight, bias in trained:
        sound &= np.isfinite(weight).all(axis=(1, 2)) & np.isfinite(bias).all(axis=1)
    layers = []
    for at, ((weight, bias), (idle_weight, idle_bias)) in enumerate(zip(trained, idle, strict=True)):
        keep = sound[:, None] & (np.abs(weight).max(axis=2) > 1e-9)
        if at == len(trained) - 1:
            keep &= both_classes
        layers.append((np.where(keep[..., None], weight, idle_weight), np.where(keep, bias, idle_bias)))
    return layers


def _scaled_for_fixed_point(layers: Layers, input_bound: float) -> Layers:
    """Give each unit weights of length 2, or less where its output could pass LARGEST_VALUE.

    A positive scale passes through a ReLU and is undone in the next layer, so no vote changes.
    """
    teachers, _, features = layers[0][0].shape
    bound, scale = np.full((teachers, features), float(input_bound)), np.ones((teachers, features))
    scaled = []
    for weight, bias in layers:
        weight = weight / scale[:, None, :]
        reach = (np.abs(weight) * bound[:, None, :]).sum(axis=2) + np.abs(bias)
        length = np.linalg.norm(weight, axis=2)
        scale = np.minimum(2 / np.where(length > 0, length, 2), LARGEST_VALUE / reach)
        bound = reach * scale
        scaled.append((weight * scale[..., None], bias * scale))
    return scaled
