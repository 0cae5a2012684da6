"""The questions behind a shared model: what they compute, and what a site refuses."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import numpy as tensors

from capc.errors import InputError
from capc.sums.gradient import Gradient
from capc.sums.moments import Moments, Outline, Sketch
from capc.sums.question import Rows, read_question

INPUTS, LABELS, COUNT = 5, 3, 12


@pytest.fixture
def frame(rng):
    axes = np.linalg.qr(rng.normal(size=(INPUTS, 2))).Q
    return {"scale": rng.uniform(0.5, 2, INPUTS), "axes": axes, "gains": np.array([0.3, 2.0])}


def matrix(frame):
    """The frame as one matrix, from a full orthonormal basis."""
    basis = np.linalg.qr(frame["axes"], mode="complete").Q
    return np.diag(frame["scale"]) @ basis @ np.diag([*frame["gains"], 1, 1, 1]) @ basis.T


def some_rows(rng, single_label=False):
    known = (rng.random((COUNT, 1 if single_label else LABELS)) < 0.7) & np.ones(LABELS, bool)
    y = (
        np.eye(LABELS, dtype=bool)[rng.integers(LABELS, size=COUNT)]
        if single_label
        else rng.random(known.shape) < 0.5
    )
    return Rows(rng.normal(size=(COUNT, INPUTS)), y & known, known)


def gradient(rng, frame, units=4, single_label=False):
    shapes = (INPUTS + 1, LABELS), (INPUTS + 1, units), (units, LABELS)
    weights, first, last = (rng.normal(size=shape) / 2 for shape in shapes)
    return Gradient(*frame.values(), 0.4, weights, first, last, rng.uniform(0.5, 2, LABELS), single_label)


@pytest.mark.parametrize("units", [0, 4])
@pytest.mark.parametrize("single_label", [False, True])
def test_each_records_gradient_is_autograds(rng, frame, units, single_label):
    question, rows = gradient(rng, frame, units, single_label), some_rows(rng, single_label)
    question = replace(question, emphasis=np.full(LABELS, 0.7)) if single_label else question
    (curvature, _), *found = read_question(question.to_bytes()).parts(rows)
    assert len(found) == (3 if units else 1)
    for at in range(COUNT):
        layers = [
            torch.tensor(w, requires_grad=True)
            for w in (question.weights, question.hidden_in, question.hidden_out)
        ]
        z = torch.tensor(np.r_[rows.x[at] @ matrix(frame), 0.4])
        y, weight = torch.tensor(rows.y[at] * 1.0), torch.tensor(rows.known[at] * question.emphasis)

        def loss(logits, y=y, weight=weight):
            if single_label:
                return weight[0] * torch.nn.functional.cross_entropy(logits, y)
            return torch.nn.functional.binary_cross_entropy_with_logits(logits, y, weight, reduction="sum")

        logits = z @ layers[0] + torch.relu(z @ layers[1]) @ layers[2]
        wanted = torch.autograd.grad(loss(logits), layers)
        for (left, right), each in zip(found, wanted, strict=False):
            assert np.outer(left[at], right[at]) == pytest.approx(each.numpy(), abs=1e-9)
        hessian = torch.autograd.functional.hessian(loss, logits.detach())
        assert curvature[at] / Gradient.CURVATURE == pytest.approx(hessian.diag().numpy(), abs=1e-9)


def test_the_moments_are_those_of_unit_vectors_in_the_frame(rng, frame):
    rows = some_rows(rng)
    z = rows.x @ matrix(frame)
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    along = z @ frame["axes"]
    for question, wanted in [
        (Moments(**frame), z.T @ z),
        (Moments(**frame, along_axes=True), along.T @ along),
        (Sketch(**frame), z.T @ (along / np.linalg.norm(along, axis=1, keepdims=True))),
    ]:
        [(left, right)] = read_question(question.to_bytes()).parts(rows)
        assert left.T @ right == pytest.approx(wanted)


@pytest.mark.parametrize("size", [0, 1, 1e6])
def test_an_outline_is_never_clipped_so_its_head_count_is_true(rng, frame, size):
    known = rng.random((500, 40)) < rng.random((500, 1))
    rows = Rows(size * rng.normal(size=(500, INPUTS)), known, known)
    vectors = np.hstack([left for left, _ in Outline(**frame).parts(rows)])
    assert vectors.min() >= 0 and np.linalg.norm(vectors, axis=1).max() <= 1


@pytest.mark.parametrize(
    "change",
    [
        {"scale": np.ones(INPUTS + 1)},
        {"scale": np.ones(1), "axes": np.ones((1, 1)), "gains": np.ones(1), "weights": np.ones((2, LABELS))},
        {"axes": np.zeros((0, 1 << 40))},
        {"gains": np.array([np.nan, 1])},
        {"weights": np.ones((INPUTS + 1, LABELS), int)},
        {"weights": [[1.0]]},
        {"hidden_in": np.zeros((0, 1 << 40))},
        {"hidden_out": np.ones((5, LABELS))},
        {"hidden_in": np.zeros((INPUTS + 1, 0)), "hidden_out": None},
        {"emphasis": np.ones(1), "weights": np.ones((INPUTS + 1, 1)), "hidden_out": np.ones((4, 1))},
        {"constant": "1"},
        {"single_label": 2},
        {"surprise": 1},
    ],
    ids=lambda change: "+".join(change),
)
def test_a_malformed_question_is_refused(rng, frame, change):
    fields = vars(gradient(rng, frame)) | change
    arrays = {name: np.ascontiguousarray(v) for name, v in fields.items() if isinstance(v, np.ndarray)}
    rest = json.dumps(["gradient", {name: v for name, v in fields.items() if name not in arrays}])
    with pytest.raises(InputError):
        read_question(tensors.save(arrays | {"": np.frombuffer(rest.encode(), np.uint8)})).shapes(
            INPUTS, LABELS
        )


def test_a_small_question_cannot_ask_for_a_huge_square():
    with pytest.raises(InputError, match="at most"):
        Moments(np.ones(5000), np.zeros((5000, 0)), np.zeros(0))
