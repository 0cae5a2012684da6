"""Oblivious transfer and garbled circuits, against numpy."""

import numpy as np
import pytest
from harness import pipes, together
from hypothesis import given, settings
from hypothesis import strategies as st

from capc.errors import ProtocolError
from capc.mpc import ot, tally
from capc.mpc.garbling import Garbler


def run_tally(counts, width, rule, rng):
    evaluator, garbler = pipes()
    share = rng.integers(0, 2**32, counts.shape, np.uint32)
    outputs, _ = together(
        tally.evaluate(evaluator, share, width, rule),
        tally.garble(garbler, counts.astype(np.uint32) - share, width, rule),
    )
    return outputs, evaluator


def test_the_receiver_gets_the_label_that_it_chose(rng):
    bits = rng.random(1000) < 0.5
    left, right = pipes()

    async def receive():
        receiver = await ot.Receiver.start(left)
        receiver.choose(left, bits)
        await left.flush()
        return receiver.labels(len(bits))

    async def send():
        sender = await ot.Sender.start(right)
        return await sender.labels(right, len(bits)), sender.delta

    chosen, (zeros, delta) = together(receive(), send())
    assert np.array_equal(chosen, zeros ^ delta * bits[:, None])
    assert len(np.unique(zeros)) == zeros.size  # false alarm under 1e-12


def test_a_point_outside_the_group_is_refused():
    left, right = pipes()
    left.send(np.zeros(32, np.uint8))
    with pytest.raises(ProtocolError, match="not in the group"):
        together(left.flush(), ot.Sender.start(right))


@settings(max_examples=15)
@given(st.integers(2, 28), st.integers(-(2**29), 2**29), st.integers(0, 40))
def test_a_rule_gives_what_it_gives_on_numpy(width, constant, queries):
    rng = np.random.default_rng([width, queries])
    top = 2 ** (width - 1)
    counts = rng.choice([-top, top - 1, 0, -1, *rng.integers(-top, top, 4)], (3, queries))
    constant >>= 28 - width

    def rule(c):
        return {
            "over": c > constant,
            "near": (c >= constant // 4) ^ (c <= -constant // 8) ^ (c < top - 2) ^ (c > 2 - top),
            "mixed": (c[0] <= c[1]) & ~(c[1] < c[2]) | (c[2] >= 0) ^ (c[0] > -1),
            "sum": c[0] + c[1] - c[2] - constant,
            "same": c,
            "equal": (c[0] == c[1]) | (-c[0] != 1 + (5 - c[2])),
        }

    outputs, _ = run_tally(counts, width, rule, rng)
    assert all(np.array_equal(outputs[name], expected) for name, expected in rule(counts).items())


def test_many_batches(rng):
    counts = rng.integers(-100, 100, (5, 2 * tally.BATCH_CELLS // 5 + 3))
    outputs, _ = run_tally(counts, 8, lambda c: {"over": c > 3}, rng)
    assert np.array_equal(outputs["over"], counts > 3)


def test_equal_inputs_garble_to_distinct_tables():
    """A tweak, a label or an extension's stream used twice would repeat a word. False alarm under 1e-7."""
    evaluator, garbler = pipes()
    zeros, rule = np.zeros((1, 2 * tally.BATCH_CELLS), np.uint32), lambda c: {"over": c > 1}
    together(tally.evaluate(evaluator, zeros, 4, rule), tally.garble(garbler, zeros, 4, rule))
    for heard in (evaluator.heard, garbler.heard):
        words = np.concatenate([a.ravel() for a in heard if a.dtype == np.uint64 and a.size > 1])
        assert len(np.unique(words)) == len(words) > 10_000


def test_a_rule_cannot_branch_on_a_secret(rng):
    with pytest.raises(TypeError, match="no value to branch on"):
        run_tally(np.zeros((1, 1), int), 4, lambda c: {"over": c if c > 0 else c + 1}, rng)


def test_gates_on_the_same_wires_get_distinct_tables(rng):
    """Only the tweaks set them apart. With one used twice, two rows can give Δ away."""
    wire, delta = rng.integers(0, 2**64, (2, 2), np.uint64)
    gates, wires = Garbler(bytes(16), delta | np.uint64(1)), np.tile(wire, (5, 1))
    gates.both(wires, wires), gates.both(wires, wires)
    assert len(np.unique(gates.tables)) == 2 * 2 * 5 * 2


def test_each_tally_has_a_new_offset():
    """Whoever knows Δ reads the garbler's input. False alarm: 2^-127."""

    def offset():
        left, right = pipes()
        return together(ot.Receiver.start(left), ot.Sender.start(right))[1].delta

    assert not np.array_equal(offset(), offset())
