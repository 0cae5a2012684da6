"""The layers beyond ReLU networks: in the clear, under both protocols and in the compiler, against torch."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from harness import one_chunk, watch_logits
from pydantic import ValidationError
from torch.nn import functional as F
from two_parties import ideal_base_transfers, pairwise_chunk

import capc
from capc.models import curves, fixed_point, layers
from capc.models.architecture import Architecture
from capc.models.fixed_point import calibrate, emulate, fit
from capc.models.scales import Groups
from capc.roles.protocols import PROTOCOLS
from capc.roles.vote import Shape
from capc.sums.network import NetworkGradient

TAP = {"kernel": (1, 1), "padding": ((0, 0), (0, 0))}
WIDTH, HEADS, TOKENS, VOCABULARY = 8, 2, 5, 11


def model(shape, layers, teachers=2, gains=None):
    """Each layer is its op, its inputs and its options. `gains` multiplies some layers' random weights."""
    layers = [{"op": op, "inputs": inputs, **dict(*options)} for op, inputs, *options in layers]
    layout, rng = Architecture(input_shape=shape, layers=layers), np.random.default_rng(0)

    def draw(at, *sizes):
        return (rng.normal(size=(teachers, *sizes)) * (gains or {}).get(at, 1)).astype(np.float32)

    weights = {at: draw(at, rows, inner) / inner**0.5 for at, (rows, inner) in layout.weight_shapes.items()}
    return capc.Ensemble(layout, weights, {at: draw(at, n) / 4 for at, n in layout.bias_sizes.items()})


def expected_of(ensemble, oracle, x):
    """`oracle(x, w, b)` is the model in torch, given a teacher's weights and biases by layer."""

    def own(arrays, teacher):
        return {at: torch.tensor(each[teacher]).double() for at, each in arrays.items()}

    each = [(own(ensemble.weights, t), own(ensemble.biases, t)) for t in range(len(ensemble))]
    return np.stack([oracle(torch.tensor(x), *arrays).flatten(1) for arrays in each])


def check(ensemble, oracle, tolerance=2e-3, spread=4):
    x = np.random.default_rng(9).uniform(-spread, spread, (4, *ensemble.architecture.input_shape))
    expected = expected_of(ensemble, oracle, x)
    assert expected.std() > 0.1
    np.testing.assert_allclose(ensemble.logits(x), expected, atol=2e-4)
    np.testing.assert_allclose(emulate(ensemble, 4, fit(ensemble, 4).scale, x), expected, atol=tolerance)
    for vote in (one_chunk, pairwise_chunk):
        with watch_logits() as logits, ideal_base_transfers():
            scale = vote(ensemble, x.reshape(len(x), -1), capc.Binary(1.0)).scale
        np.testing.assert_allclose(logits() / scale[:, None, None], expected, atol=tolerance)


def between(layer, gains=None):
    return model((6,), [("linear", [0], {"outputs": 12}), layer, ("linear", [2], {"outputs": 3})], 2, gains)


def around(function):
    return lambda x, w, b: F.linear(function(F.linear(x, w[0], b[0])), w[2], b[2])


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu", "sigmoid", "tanh"])
def test_smooth_activations_are_proven_and_right(name):
    function = getattr(F, name, lambda x: F.gelu(x, approximate="tanh"))
    ensemble = between(("smooth", [1], {"function": name}))
    assert fit(ensemble, 4).proven.all()
    check(ensemble, around(function))


def test_a_step_is_exact_on_inputs_far_beyond_the_ring():
    check(between(("step", [1]), {0: 5000}), around(lambda x: (x > 0).double()))


def test_a_probe_on_a_threshold_refuses_no_model():
    ensemble = between(("step", [1]))
    ensemble.biases[0][:] = -ensemble.weights[0] @ fixed_point.probes((6,), 4)[0]
    assert fit(ensemble, 4).proven.all()


@pytest.mark.parametrize(("gain", "epsilon"), [(1, 1e-5), (1e-3, 1e-5), (300, 1e-12), (1, 0.5)])
def test_normalisation_keeps_its_epsilon_at_any_scale(gain, epsilon):
    ensemble = between(("normalize", [1], {"axis": 0, "epsilon": epsilon}), {0: gain})
    check(ensemble, around(lambda x: F.layer_norm(x, (12,), eps=epsilon)), 5e-3)


def test_a_gate_lets_a_product_be_halved():
    layers = [
        ("conv", [0], {"outputs": 3, **TAP}),
        ("linear", [1], {"outputs": 3}),
        ("smooth", [2], {"function": "sigmoid"}),
        ("reshape", [3], {"shape": (3, 1, 1)}),
        ("product", [1, 4]),
        ("linear", [5], {"outputs": 2}),
    ]

    def oracle(x, w, b):
        y = F.conv2d(x, w[0][..., None, None], b[0])
        gated = y * F.linear(y.flatten(1), w[1], b[1]).sigmoid()[..., None, None]
        return F.linear(gated.flatten(1), w[5], b[5])

    ensemble = model((2, 3, 2), layers, gains={0: 400, 1: 1 / 400, 5: 1 / 400})
    assert (fit(ensemble, 4).scale[:, Groups.within(ensemble.architecture).of[5]] < 1).all()
    check(ensemble, oracle, 5e-3)


def transformer(first, shape, **options):
    """`first` has two layers, and gives (WIDTH, 1, TOKENS). The first token's values are read out."""
    heads = {"shape": (3 * HEADS, WIDTH // HEADS, TOKENS)}
    layers = [
        *first,
        ("normalize", [2], {"axis": 0, "epsilon": 1e-5}),
        ("conv", [3], {"outputs": 3 * WIDTH, **TAP}),
        ("reshape", [4], heads),
        *[("slice", [5], {"axis": 0, "span": (i * HEADS, (i + 1) * HEADS, 1)}) for i in range(3)],
        ("transpose", [7], {"order": (0, 2, 1)}),
        ("matmul", [9, 6]),
        ("softmax", [10], {"axis": 1}),
        ("matmul", [8, 11]),
        ("reshape", [12], {"shape": (WIDTH, 1, TOKENS)}),
        ("conv", [13], {"outputs": WIDTH, **TAP}),
        ("sum", [2, 14], {"signs": (1, 1)}),
        ("slice", [15], {"axis": 2, "span": (0, 1, 1)}),
        ("normalize", [16], {"axis": 0, "epsilon": 1e-5}),
        ("linear", [17], {"outputs": 3}),
    ]
    return model(shape, layers, **options)


def attend(x, w, b):
    """Of embedded tokens (queries, tokens, width)."""
    parts = (
        F.linear(F.layer_norm(x, (WIDTH,)), w[3], b[3]).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    )
    mixed = F.scaled_dot_product_attention(*parts, scale=1).transpose(1, 2).flatten(2)
    x = x + F.linear(mixed, w[13], b[13]) + b[14]
    return F.linear(F.layer_norm(x[:, 0], (WIDTH,)), w[17], b[17])


def of_patches(**options):
    first = [("transpose", [0], {"order": (2, 1, 0)}), ("conv", [1], {"outputs": WIDTH, **TAP})]
    return transformer(first, (TOKENS, 1, 3), **options)


def of_tokens(**options):
    first = [("one_hot", [0], {"vocabulary": VOCABULARY}), ("conv", [1], {"outputs": WIDTH, **TAP})]
    return transformer(first, (TOKENS,), **options)


def test_attention():
    ensemble = calibrate(of_patches(), fixed_point.probes((TOKENS, 1, 3), 4))
    check(ensemble, lambda x, w, b: attend(F.linear(x[:, :, 0], w[1], b[1]), w, b), 5e-3)


@pytest.mark.parametrize("protocol", ["dealer", "pairwise"])
def test_tokens_in_a_real_round(protocol, rng, tmp_path):
    ids, ensemble = rng.integers(0, VOCABULARY, (12, TOKENS)), of_tokens(teachers=1)
    calibrate(ensemble, ids).save(tmp_path / "model")
    (expected,) = expected_of(ensemble, lambda x, w, b: attend(F.embedding(x, w[1].T) + b[1], w, b), ids)
    options = {"input_shape": (TOKENS,), "input_bound": VOCABULARY, "labels": list("abc")}
    with capc.LocalConsortium(
        [[tmp_path / "model"]], epsilon=1e12, protocol=protocol, **options
    ) as consortium:
        answer = consortium.ask(ids, capc.Binary(1e-3))
    sure = np.abs(expected) > 0.03
    assert 0 < (expected[sure] > 0).mean() < 1
    assert np.array_equal(answer.labels[sure], expected[sure] > 0)


def test_a_bound_that_would_clip_token_ids_is_refused():
    with pytest.raises(capc.InputError, match=f"set it to {VOCABULARY}"):
        fit(of_tokens(), 4)


def test_much_attention_needs_the_dealer(monkeypatch):
    question = [Shape(of_patches().architecture, 2)], 1, capc.Binary(1.0)
    monkeypatch.setattr(curves, "MAX_PAIRWISE_MULTIPLICATIONS", 2 * WIDTH * TOKENS**2 - 1)
    assert PROTOCOLS["dealer"].plan(*question).chunks
    with pytest.raises(capc.InputError, match=r"400 times for each query.*dealer"):
        PROTOCOLS["pairwise"].plan(*question)


def test_a_curves_input_that_leaves_the_ring_is_refused():
    ensemble = between(("smooth", [1], {"function": "gelu"}), {0: 1000, 2: 1e-3})
    with pytest.raises(fixed_point.Unproven):
        fit(ensemble, 4)
    with pytest.raises(capc.InputError, match="too far for fixed point"):
        fit(calibrate(ensemble, fixed_point.probes((6,), 4)), 4)


@pytest.mark.parametrize(
    "layer",
    [
        *[{"op": "smooth", "function": name} for name in ("gelu", "silu", "sigmoid")],
        {"op": "step"},
        {"op": "softmax", "axis": 1},
        {"op": "normalize", "axis": 2, "epsilon": 0},
        {"op": "product", "inputs": [1, 2]},
        {"op": "matmul", "inputs": [1, 2]},
    ],
)
def test_intervals_hold_every_value_within_them(layer, rng):
    first = [{"op": "scale", "inputs": [0]}] * 2
    last = {"op": "linear", "inputs": [3], "outputs": 1}
    layer = Architecture(input_shape=(9, 3, 3), layers=[*first, {"inputs": [1]} | layer, last]).layers[2]
    intervals = [np.sort(rng.normal(0, 2, (1, 2, 9, 3, 3)), 1) for _ in layer.inputs]
    shares = (rng.uniform(-1, 2, (1, 3000, 9, 3, 3)).clip(0, 1) for _ in intervals)
    inside = [
        each[:, :1] + np.diff(each, axis=1) * share for each, share in zip(intervals, shares, strict=True)
    ]
    bounds, y = curves.bounds(layer, intervals), fixed_point.clear.apply(layer, inside)
    assert (bounds[:, :1] <= y).all() and (y <= bounds[:, 1:]).all()
    if layer.op == "normalize":
        most = curves.most_room_needed(layer, intervals[0], np.zeros(1))
        assert (curves.room_needed(layer, inside[0]) <= most).all()


def test_one_teachers_scales_do_not_depend_on_another():
    x = fixed_point.probes((TOKENS, 1, 3), 4)
    each = [calibrate(of_patches(teachers=1, gains={1: gain}), x) for gain in (1, 30)]
    (both,) = capc.Ensemble.stack(each)
    alone = np.concatenate([fit(teacher, 4).scale for teacher in each])
    assert np.array_equal(fit(both, 4).scale, alone) and (alone[0] != alone[1]).any()


@pytest.mark.parametrize(
    "middle",
    [
        ("step", [0]),
        ("one_hot", [1], {"vocabulary": 3}),
        ("softmax", [1], {"axis": 2}),
        ("normalize", [1], {"axis": 0, "epsilon": float("nan")}),
        ("slice", [1], {"axis": 0, "span": (0, 5000, 1)}),
        ("transpose", [1], {"order": (0, 0)}),
        ("product", [1]),
        ("matmul", [1, 1]),
        ("smooth", [1], {"function": "exp"}),
    ],
)
def test_a_declared_layer_that_cannot_run_is_refused(middle):
    with pytest.raises(ValidationError):
        model((4, 3), [("scale", [0]), middle, ("linear", [2], {"outputs": 1})])


@pytest.mark.parametrize(("shape", "op"), [((1 << 14, 1), "product"), ((1 << 13, 1 << 11), "matmul")])
def test_a_product_cannot_outgrow_the_limits(shape, op):
    layers = [("scale", [0]), ("transpose", [1], {"order": (1, 0)}), (op, [1, 2])]
    with pytest.raises(ValidationError, match=r"values|multiplications"):
        model(shape, [*layers, ("linear", [3], {"outputs": 1})])


def test_a_network_with_a_curve_is_refused_for_gradients():
    ensemble = between(("smooth", [1], {"function": "gelu"}))[:1]
    with pytest.raises(capc.InputError, match="cannot have a gelu layer"):
        NetworkGradient.of(ensemble, [2], np.zeros(1), False)


@pytest.mark.skipif(not find_spec("crypten"), reason="needs CrypTen")
def test_crypten_runs_the_curves_and_says_how_coarsely(rng):
    x = rng.uniform(-1, 1, (16, TOKENS, 1, 3))
    middles = [("smooth", [1], {"function": name}) for name in ("gelu", "silu", "sigmoid", "tanh")]
    layers = [("linear", [0], {"outputs": 6}), *middles, ("step", [1]), ("product", [6, 4])]
    layers += [("concat", [2, 3, 4, 5, 7]), ("linear", [8], {"outputs": 3})]
    teachers = [model(x.shape[1:], layers, 1), of_patches(teachers=1)]
    options = {"input_shape": x.shape[1:], "input_bound": 4, "labels": list("abc"), "calibration": x}
    with pytest.warns(UserWarning) as said:
        consortium = capc.LocalConsortium([teachers], engine="crypten", epsilon=1e12, **options)
    with consortium:
        counts = consortium.ask(x, capc.Binary(1e-3, release="scores")).scores
    logits = np.concatenate([each.logits(x) for each in teachers])
    sure = (np.abs(logits) > 0.05).all(0)
    assert sure.mean() > 0.7 and any("about 1%" in str(each.message) for each in said)
    np.testing.assert_allclose(counts[sure], (logits > 0).sum(0)[sure], atol=0.01)


def test_a_declared_architecture_takes_no_more_than_its_sizes_say():
    def square(side, *last):
        vectors = (layers.Reshape(inputs=(1,), shape=shape) for shape in ((side, 1), (1, side)))
        chain = [layers.Linear(inputs=(0,), outputs=side), *vectors, *last]
        return Architecture(input_shape=(2,), layers=(*chain, layers.Linear(inputs=(len(chain),), outputs=1)))

    row = layers.Slice(inputs=(4,), axis=0, span=(0, 1, 1))
    assert row.of(np.zeros((1, 9, 9)), 1).base is None
    assert square(64, layers.Normalize(inputs=(3,), axis=0, epsilon=0)).width == 16 * 64
    with pytest.raises(capc.InputError, match="67,108,864 times"):
        curves.check_without_dealer(square(8192, layers.Product(inputs=(2, 3)), row))
