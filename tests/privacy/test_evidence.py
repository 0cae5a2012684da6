"""The audit's statistics."""

import numpy as np
import pytest
from harness import FALSE_ALARM
from scipy.stats import binomtest, norm

from capc.auditing.neighbours import TEACHERS, cases
from capc.privacy import evidence
from capc.roles.kinds.labels import clear_ballots


@pytest.mark.parametrize(("hits", "false_hits"), [(570, 430), (1000, 0), (0, 1000)])
def test_the_bounds_are_clopper_pearson(hits, false_hits):
    low, high = (binomtest(count, 1000).proportion_ci(0.99) for count in (hits, false_hits))
    assert evidence.rate_bounds(hits, false_hits, 1000, 0.01) == pytest.approx((low.low, high.high))


@pytest.mark.parametrize("variance", [2, 3, 8, 16, 1000])
def test_the_allowance_covers_every_cut_off_of_discrete_noise(variance):
    values = np.arange(-1000, 1001)
    mass = np.exp(-(values**2) / (2 * variance))
    below = np.cumsum(mass / mass.sum())
    best = np.diff(norm.ppf(below[(below > 1e-200) & (below < 0.999)])).max() * variance**0.5
    assert 1 < best < evidence.discrete_allowance(variance)


def test_dependence_is_found_at_any_offset(rng):
    one, other = rng.integers(-5, 6, (2, 2, 3000))
    for check in (evidence.dependence_within, evidence.dependence_between):
        assert np.less(*check([one, other], FALSE_ALARM))
    assert np.greater(*evidence.dependence_within([np.resize(one.ravel()[:4096], 6000)], FALSE_ALARM))
    assert np.greater(*evidence.dependence_within([np.stack([one[0], -one[0]])], FALSE_ALARM))
    assert np.greater(*evidence.dependence_between([one, np.roll(one, 77) + other], FALSE_ALARM))


@pytest.mark.parametrize("case", cases(4.0), ids=lambda case: case.name)
def test_the_neighbours_differ_in_one_teacher_by_the_whole_sensitivity(case):
    first, second = case.logits(0), case.logits(1)
    assert len(first) == TEACHERS and (first != second).any(1).sum() == 1
    one, other = (clear_ballots(case.mechanism, side[:, None] * 1.0).sum(1) for side in (first, second))
    assert 0.999 < int(((one - other) ** 2).sum()) / case.mechanism.squared_sensitivity(case.labels) <= 1
