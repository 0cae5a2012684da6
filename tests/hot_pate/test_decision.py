"""The decision on noisy counts: garbled, in the clear, and by a plain loop."""

from functools import partial

import numpy as np
import pytest
from harness import pipes, together

from capc.errors import InputError
from capc.mechanisms.tokens import MAX_PREFIX, PROMPT_VALUES, Prompt, Tokens
from capc.mpc import tally


def oracle(counts, mechanism):
    passed = {token: int(count) for token, count in enumerate(counts) if count >= mechanism.threshold}
    if not passed:
        return -1
    if mechanism.ensemble == "homogeneous":
        return max(passed, key=passed.get)
    urn = [token for token, count in passed.items() for _ in range(count)]
    return urn[mechanism.draw * len(urn) // 2**16]


@pytest.mark.parametrize("vocabulary", [2, 3, 13, 37])
@pytest.mark.parametrize(
    ("ensemble", "draw"), [("homogeneous", 0), *(("heterogeneous", d) for d in (0, 32768, 41234, 65535))]
)
def test_the_garbled_decision_is_the_clear_one(ensemble, draw, vocabulary, rng):
    mechanism = Tokens(1.0, vocabulary=vocabulary, threshold=4.5, ensemble=ensemble, draw=draw)
    width = mechanism.count_bits(30)
    most = 2 ** (width - 1) - 1
    counts = rng.integers(-9, 10, (vocabulary, 24))
    counts[:, :5] = [4, 5, most, -most, 0]
    counts[-1, 4] = 5
    share, (evaluator, garbler) = rng.integers(0, 2**32, counts.shape, np.uint32), pipes()
    rule = partial(mechanism.outputs, teachers=30)
    garbled, _ = together(
        tally.evaluate(evaluator, share, width, rule),
        tally.garble(garbler, counts.astype(np.uint32) - share, width, rule),
    )
    expected = np.array([oracle(each, mechanism) for each in counts.T])
    for outputs in (garbled, rule(counts)):
        assert outputs.keys() == {"labels", "answered"}
        assert np.array_equal(outputs["labels"], expected)
        assert np.array_equal(outputs["answered"], expected >= 0)


def test_the_heterogeneous_pick_is_proportional():
    """The weights add up to 64, so every draw between two of these picks as they do."""
    counts = np.array([[24], [3], [8], [-5], [32]])
    kind = partial(Tokens, 1.0, vocabulary=5, threshold=4, ensemble="heterogeneous")
    for offset in (0, 1023):
        picks = [kind(draw=at + offset).decide(counts, 64)["labels"][0] for at in range(0, 2**16, 1024)]
        assert picks == [0] * 24 + [2] * 8 + [4] * 32


def test_any_row_is_a_prompt(rng):
    prompt = Prompt((0, 7, 2**19 - 1), rng.bytes(16))
    assert Prompt.of(prompt.as_row(), 2**19) == prompt
    for odd in (np.nan, np.inf, -np.inf, 3e38, -2, 0.5, 9, 10):
        read = Prompt.of(np.full(PROMPT_VALUES, odd, np.float32), 10)
        assert len(read.seed) == 16 and len(read.prefix) <= MAX_PREFIX and set(read.prefix) <= {0, 9}


@pytest.mark.parametrize(
    "wrong",
    [{"publish": False}, {"release": "scores"}, {"draw": 2**16}, {"threshold": 0}, {"vocabulary": 2**19 + 1}],
)
def test_unsafe_settings_are_refused(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        Tokens(1.0, **{"vocabulary": 5, "threshold": 2} | wrong)
