"""The samplers of plaintext studies, against the exact mass functions."""

from fractions import Fraction

import numpy as np
import pytest
from scipy.stats import chisquare

from capc.privacy.noise import Gaussian, Laplace

FALSE_ALARM_RATE = 1e-6  # of each case
DRAWS = 200_000


@pytest.mark.parametrize(
    ("noise", "log_mass"),
    [
        (Gaussian(Fraction(1, 4)), lambda z: -2 * z**2),
        (Gaussian(Fraction(49, 2)), lambda z: -(z**2) / 49),
        (Gaussian(Fraction(10_000)), lambda z: -(z**2) / 20_000),
        (Laplace(0.5), lambda z: -2 * abs(z)),
        (Laplace(20.0), lambda z: -abs(z) / 20),
    ],
)
def test_draws_follow_the_mass_function(noise, log_mass, rng):
    support = np.arange(-noise.reach, noise.reach + 1)
    mass = np.exp(log_mass(support))
    expected = DRAWS * mass / mass.sum()
    found = np.bincount(noise.simulate(DRAWS, rng) + noise.reach, minlength=len(support))
    # The tails join the last values that are common enough for the χ² approximation.
    starts = [0, *np.flatnonzero(expected >= 50)[1:]]
    assert (
        chisquare(np.add.reduceat(found, starts), np.add.reduceat(expected, starts)).pvalue > FALSE_ALARM_RATE
    )


@pytest.mark.parametrize("noise", [Gaussian(Fraction(9)), Laplace(3.0)])
def test_a_seed_repeats(noise):
    first, again, other = (noise.simulate(100, np.random.default_rng(seed)).tolist() for seed in (0, 0, 1))
    assert first == again != other
    assert noise.simulate(0, np.random.default_rng(0)).shape == (0,)


def test_next_to_no_noise(rng):
    assert not Gaussian(Fraction(1, 10**24)).simulate(1000, rng).any()
