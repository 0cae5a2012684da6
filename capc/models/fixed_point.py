"""Fit an ensemble into the ring: by a proof from the input bound, or else by its calibration."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from capc.errors import InputError
from capc.models import clear
from capc.models.architecture import Architecture
from capc.models.ensemble import Ensemble
from capc.models.layers import AveragePool, Curved, Layer, OneHot, Slice, Sum, Transpose, Weighted
from capc.mpc import ring

TOLERANCE = 1e-2
"""The most that rounding may move a logit, on the probes."""
MARGIN, MIN_MARGIN = 16, 4
"""Without a proof, the ring has room for this many times the largest value seen in calibration. The lesser is
for a teacher that would otherwise lose half the tolerance to rounding."""

_LAST_PLACE = 1 / ring.ONE
_MAX_SCALE = 2.0**10
_PROBE_MULTIPLICATIONS = 1 << 32


@dataclass(frozen=True)
class Arithmetic:
    """How a protocol computes. The default is the dealer's."""

    lattice: bool = False
    """A layer with weights errs by the noise of its encryption, and not only by rounding."""
    doubled: bool = False
    """Teachers that bear short signs fill the ring, so that their top bits say the most."""


class Unproven(InputError):
    """The range cannot be proven, and the model has not been calibrated."""


@dataclass(frozen=True, eq=False)
class FixedPoint:
    architecture: Architecture
    weights: dict[int, np.ndarray] = field(repr=False)
    biases: dict[int, np.ndarray] = field(repr=False)
    """In the narrow ring, since they are added after the truncation."""
    scale: np.ndarray = field(repr=False)
    """What each teacher's logits have been multiplied by. It changes no sign and no order."""


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """How each teacher fits the ring."""

    scale: np.ndarray
    proven: np.ndarray
    reach: np.ndarray
    """The proven bound on its values, or else the largest seen in calibration."""

    @property
    def margin(self) -> int | None:
        """The least room above a calibrated teacher's largest value. None if all are proven."""
        room = (ring.LIMIT / self.scale / self.reach.clip(1e-9))[~self.proven]
        return None if not room.size else MARGIN if room.min() >= MARGIN else MIN_MARGIN


def input_scale(input_bound: float) -> float:
    """The public power of two that the querier multiplies by, so that the bound lies between 2 and 4."""
    return 2.0 ** (2 - math.ceil(math.log2(input_bound)))


def probes(input_shape: tuple[int, ...], input_bound: float) -> np.ndarray:
    """Made-up inputs that fill the bounds."""
    return np.random.default_rng(0).uniform(-input_bound, input_bound, (16, *input_shape)).astype(np.float32)


def calibrate(ensemble: Ensemble, x: np.ndarray) -> Ensemble:
    """Record each teacher's largest value on these inputs, which must be public."""
    peaks = np.zeros(len(ensemble))

    def step(at: int, layer: Layer, inputs: list[np.ndarray]) -> np.ndarray:
        y = ensemble.step(at, layer, inputs)
        if at + 1 not in ensemble.architecture.unweighted:
            np.maximum(peaks, _largest(y), out=peaks)
        return y

    with np.errstate(all="ignore"):
        for some in ensemble.batches(x):
            clear.walk(ensemble.architecture, some, step)
    return replace(ensemble, peaks=peaks)


def fit(ensemble: Ensemble, input_bound: float, *, lattice: bool = False) -> Fit:
    """Halve each teacher until it fits the ring, and refuse it if too little precision is left."""
    for layer in ensemble.architecture.layers:
        if isinstance(layer, Curved | OneHot | Slice | Transpose):
            raise InputError(f"a {layer.op} layer does not run on secret queries; use public queries")
    count = len(ensemble)
    x = probes(ensemble.architecture.input_shape, input_bound)
    x = x[: max(1, _PROBE_MULTIPLICATIONS // ensemble.architecture.multiplications)]
    # Real inputs may be far smaller than the bound.
    x = np.concatenate([x, x[:4] / 4096])
    with np.errstate(all="ignore"):
        expected = ensemble.logits(x)

        def precise(scale: np.ndarray, tolerance: np.ndarray | float = TOLERANCE) -> np.ndarray:
            hopeful = 2 * _LAST_PLACE / scale < TOLERANCE
            if not hopeful.any():
                return hopeful
            error = np.abs(
                emulate(ensemble, input_bound, np.where(hopeful, scale, 1), x, lattice=lattice) - expected
            )
            return hopeful & (error + 2 * _LAST_PLACE / scale[:, None, None] < tolerance).all((1, 2))

        reach = _reach(ensemble, input_bound, np.ones(count), lattice)
        scale = _halvings(reach * 1.01)
        fits = proven = precise(scale)
        if proven.any():
            fits = proven = proven & (
                _reach(ensemble, input_bound, np.where(proven, scale, 1), lattice) < ring.LIMIT
            )
        if ensemble.peaks is not None and not proven.all():
            reach = np.where(proven, reach, ensemble.peaks)
            # Noise drives a deep network to logits that no real input gives, and the error grows with them.
            tolerance = np.maximum(TOLERANCE, 1e-4 * np.abs(expected).max(2, keepdims=True))
            for margin, allowed in ((MARGIN, tolerance / 2), (MIN_MARGIN, tolerance)):
                if not fits.all():
                    scale = np.where(fits, scale, _halvings(margin * ensemble.peaks))
                    fits = fits | precise(scale, allowed)
    if not fits.all():
        worst = f"{(~fits).sum()} of {count} teachers could reach {reach[~fits].max():.3g}"
        raise (Unproven if ensemble.peaks is None else InputError)(
            f"{worst} on inputs within ±{input_bound:g}, too far for fixed point to keep logits within "
            f"{TOLERANCE:g}; {'calibrate it on public inputs, ' * (ensemble.peaks is None)}"
            "lower the input bound, standardise the inputs, or train with weight decay"
        )
    return Fit(scale, proven, reach)


def _doubled(ensemble: Ensemble, input_bound: float, found: Fit) -> np.ndarray:
    """Each teacher's largest scale that leaves the usual margin, by its own reach."""
    reach = (found.reach * np.where(found.proven, 1.01, MARGIN)).clip(ring.LIMIT / _MAX_SCALE)
    scale = np.maximum(found.scale, 2.0 ** np.floor(np.log2(ring.LIMIT / reach)))
    with np.errstate(all="ignore"):
        fits = _reach(ensemble, input_bound, scale, lattice=True) < ring.LIMIT
    return np.where(fits | ~found.proven, scale, found.scale)


def compile_ensemble(
    ensemble: Ensemble, input_bound: float, arithmetic: Arithmetic | None = None
) -> FixedPoint:
    arithmetic = arithmetic or Arithmetic()
    found = fit(ensemble, input_bound, lattice=arithmetic.lattice)
    scale = (
        _doubled(ensemble, input_bound, found) if arithmetic.doubled and ensemble.short_signs else found.scale
    )
    rounded = _rounded(ensemble, input_bound, scale)
    weights = {at: ring.encode(weight, ring.WEIGHT_BITS) for at, weight in rounded.weights.items()}
    biases = {at: ring.encode(bias).astype(np.uint32) for at, bias in rounded.biases.items()}
    return FixedPoint(ensemble.architecture, weights, biases, scale)


def emulate(
    ensemble: Ensemble, input_bound: float, scale: np.ndarray, x: np.ndarray, *, lattice: bool = False
) -> np.ndarray:
    """In the clear, the logits with the protocol's rounding."""
    rounded = _rounded(ensemble, input_bound, scale)
    chance = np.random.default_rng(0)

    def step(at: int, layer: Layer, inputs: list[np.ndarray]) -> np.ndarray:
        y = rounded.step(at, layer, inputs)
        # The same draws for every teacher, so that none's fit depends on another.
        if lattice and isinstance(layer, Weighted):
            deviation = np.sqrt(0.04 * np.square(rounded.weights[at]).sum(2) + 0.2)
            y += chance.standard_normal(y.shape[1:], np.float32) * _by_output(deviation, y) * _LAST_PLACE
        elif isinstance(layer, Weighted | AveragePool):
            y += (chance.random(y.shape[1:], np.float32) * 2 - 1) * _LAST_PLACE
        return y

    queries = (np.rint(some * input_scale(input_bound) * ring.ONE) / ring.ONE for some in ensemble.batches(x))
    logits = [clear.walk(ensemble.architecture, some, step) for some in queries]
    return np.concatenate(logits, 1) / scale[:, None, None]


def _by_output(values: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(teachers, outputs), to go with a layer's values (teachers, queries, outputs, ...)."""
    return values.reshape(len(values), 1, -1, *[1] * (y.ndim - 3))


def _halvings(reach: np.ndarray) -> np.ndarray:
    return 0.5 ** np.ceil(np.log2(np.maximum(reach / ring.LIMIT, 1)))


def _largest(values: np.ndarray) -> np.ndarray:
    """For each teacher. NaN counts as infinite."""
    largest = np.abs(values).reshape(len(values), -1).max(1, initial=0)
    return np.where(np.isnan(largest), np.inf, largest)


def _rounded(ensemble: Ensemble, input_bound: float, scale: np.ndarray) -> Ensemble:
    """Every layer commutes with a positive factor, so the weights on the query and all biases carry it."""
    architecture = ensemble.architecture

    def on_grid(values: np.ndarray, factor: np.ndarray | float, one: int) -> np.ndarray:
        # The factors are powers of two, so float32 holds each result exactly.
        return np.rint(values.astype(np.float32, copy=False) * np.float32(factor * one)) / np.float32(one)

    entry = (scale / input_scale(input_bound))[:, None, None]
    first = {at for at in ensemble.weights if architecture.layers[at].inputs[0] in architecture.unweighted}
    return Ensemble(
        architecture,
        {
            at: on_grid(w, entry if at in first else 1.0, ring.WEIGHT_ONE)
            for at, w in ensemble.weights.items()
        },
        {at: on_grid(bias, scale[:, None], ring.ONE) for at, bias in ensemble.biases.items()},
    )


def _reach(ensemble: Ensemble, input_bound: float, scale: np.ndarray, lattice: bool) -> np.ndarray:
    """For each teacher, a bound on every value, by interval arithmetic with rounding included."""
    rounded, reach = _rounded(ensemble, input_bound, scale), np.zeros(len(ensemble))

    # The axis of the queries holds the lower and the upper bound.
    def step(at: int, layer: Layer, inputs: list[np.ndarray]) -> np.ndarray:
        if isinstance(layer, Weighted):
            low, high = np.split(inputs[0], 2, 1)
            centre = rounded.step(at, layer, [(high + low) / 2])
            radius = clear.apply(layer, [(high - low) / 2], np.abs(rounded.weights[at]))
            bounds = np.concatenate([centre - radius, centre + radius], 1)
        elif isinstance(layer, Sum):
            bounds = rounded.step(
                at, layer, [x[:, ::sign] for x, sign in zip(inputs, layer.signs, strict=True)]
            )
        else:
            bounds = rounded.step(at, layer, inputs)
        if isinstance(layer, Weighted | AveragePool):
            error: np.ndarray | float = 3
            if lattice and isinstance(layer, Weighted):
                # With every small coefficient at its extreme. See docs/pairwise.md, "Weighted layers".
                error = _by_output(1.32 * np.abs(rounded.weights[at]).sum(2) + 448, bounds)
            bounds[:, :1] -= error * _LAST_PLACE
            bounds[:, 1:] += error * _LAST_PLACE
        np.maximum(reach, _largest(bounds), out=reach)
        return bounds

    high = np.full((1, 1, *ensemble.architecture.input_shape), input_bound * input_scale(input_bound))
    clear.walk(ensemble.architecture, np.concatenate([-high - _LAST_PLACE, high + _LAST_PLACE], 1), step)
    return reach
