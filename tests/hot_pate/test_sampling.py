"""Votes on distributions with known answers. Each statistical assertion's false-alarm rate is FALSE_ALARM."""

from functools import cache

import numpy as np
import pytest
from harness import FALSE_ALARM
from scipy.stats import binomtest, chisquare

from capc.hot_pate import PublicModel
from capc.hot_pate.teachers import Callables, cold_votes, hot_votes, shared_gumbels
from capc.mechanisms.tokens import DRAW_BITS, Prompt, Tokens

DRAWS, WORDS = 6000, 24


@cache
def gumbels():
    return np.stack([shared_gumbels(draw.to_bytes(16), WORDS) for draw in range(DRAWS)])


def padded(chances):
    return np.pad(np.array(chances, float), (0, WORDS - len(chances)))


def logits(chances):
    with np.errstate(divide="ignore"):
        return np.log(padded(chances)).astype(np.float32)


def hot(chances):
    return hot_votes(logits(chances), gumbels())


def plausible(events, chance, alternative="two-sided"):
    return binomtest(int(events.sum()), len(events), chance, alternative).pvalue > FALSE_ALARM


@pytest.mark.parametrize("sampling", ["hot", "cold"])
def test_a_vote_follows_the_teachers_own_distribution(sampling, rng):
    chances = padded([0, 0.5, 0.25, 0, 0.15, 0.09, 0.01])
    votes = hot(chances) if sampling == "hot" else cold_votes(np.tile(logits(chances) + 90, (DRAWS, 1)), rng)
    seen = np.bincount(votes, minlength=WORDS)
    assert not seen[chances == 0].any()
    assert chisquare(seen[chances > 0], DRAWS * chances[chances > 0]).pvalue > FALSE_ALARM


def test_two_teachers_agree_at_the_exact_rate_which_is_above_the_bound(rng):
    for p, q in rng.dirichlet(np.ones(WORDS), (4, 2)):
        # The probability Jaccard index (Moulton and Jiang 2018).
        exact = sum(1 / np.maximum(p / p[j], q / q[j]).sum() for j in range(WORDS))
        distance, agreed = abs(p - q).sum() / 2, hot(p) == hot(q)
        assert plausible(agreed, exact) and plausible(agreed, (1 - distance) / (1 + distance), "less")


def test_the_bound_is_met_by_teachers_that_are_uniform_on_overlapping_sets():
    assert plausible(hot([0.25] * 4) == hot([0, 0, *[0.25] * 4]), (1 - 0.5) / (1 + 0.5))


def test_equal_teachers_all_agree_only_when_hot():
    """Twenty cold votes among 24 tokens are all equal once in 24¹⁹."""
    uniform = [lambda _: np.full(WORDS, 1 / WORDS)] * 20
    teachers = Callables(PublicModel([chr(65 + at) for at in range(WORDS)], uniform[0]), uniform)
    prompt = Prompt((1, 2), bytes(16))
    assert set(teachers.votes(prompt, hot=True)) == {gumbels()[0].argmax()}
    assert len(set(teachers.votes(prompt, hot=False))) > 1


def counts_of(teachers):
    return sum(np.eye(WORDS, dtype=np.int64)[hot(each)] for each in teachers).T


def released(counts, ensemble, threshold, rng):
    draws = rng.integers(1 << DRAW_BITS, size=DRAWS // 10).tolist()
    settings = {"vocabulary": WORDS, "ensemble": ensemble, "threshold": threshold}
    batches = zip(draws, np.split(counts, len(draws), axis=1), strict=True)
    return np.concatenate([Tokens(1, draw=d, **settings).decide(c, 16)["labels"] for d, c in batches])


@pytest.mark.parametrize(
    ("ensemble", "knowing", "threshold"), [("homogeneous", 16, 8), ("heterogeneous", 8, 4)]
)
def test_a_rare_token_transfers_and_none_is_amplified(ensemble, knowing, threshold, rng):
    """Some of 16 teachers give token 0 a chance of q. All give the rest to a token of their own."""
    q, teachers = 0.05, np.zeros((16, WORDS))
    teachers[:knowing, 0] = q
    teachers[range(16), range(1, 17)] = 1 - teachers[:, 0]
    counts = counts_of(teachers)
    tokens = released(counts, ensemble, threshold, rng)
    assert plausible(counts[0] >= knowing / 2, 0.34 * q, "less")
    assert plausible(tokens == 0, 0.34 * q * knowing / 16, "less")
    # By Markov's inequality, γ = n / T.
    assert plausible(tokens == 0, 16 / threshold * teachers[:, 0].mean(), "greater")
    # Exactly: u₀ (1 − q) / q is below the threshold-th largest of the others' u, a sum of exponentials.
    ranks = np.arange(threshold, knowing + 1)
    assert plausible(tokens == 0, 1 - np.prod(ranks / (ranks + q / (1 - q))))
    assert set(tokens) == {-1, 0}


@pytest.mark.parametrize("ensemble", ["homogeneous", "heterogeneous"])
def test_equal_teachers_release_their_whole_distribution(ensemble, rng):
    chances = rng.dirichlet(np.full(WORDS, 5))
    seen = np.bincount(released(counts_of([chances] * 16), ensemble, 16, rng))
    assert chisquare(seen, DRAWS * chances).pvalue > FALSE_ALARM
