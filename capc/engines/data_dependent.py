"""The data-dependent ε of a plaintext study: what its rounds cost, given how the teachers really voted.

It describes one data set and is itself a secret. It is a diagnostic, and no guarantee.
"""

from collections.abc import Callable

import numpy as np

from capc.mechanisms import (
    Answer,
    Binary,
    ClippedBinary,
    ConfidentBinary,
    ConfidentGNMax,
    GNMax,
    LNMax,
    Mechanism,
    PerLabel,
    Powerset,
    ThreatModel,
)
from capc.mechanisms.confident import Confident
from capc.net.consortium import Policy
from capc.privacy import data_dependent as pate

_ANALYSED = (Binary, ClippedBinary, ConfidentBinary, ConfidentGNMax, GNMax, LNMax, Powerset)
_BATCH = 1024


def covers(policy: Policy) -> bool:
    """Whether the analysis holds against those whom the policy names.

    Colluders who know part of the noise see other gaps than the true ones. And the pairwise vote's proof
    replaces the ballots, so only a worst case survives it.
    """
    return policy.noise == "guardian" and (policy.protocol == "dealer" or policy.public_queries)


def round_rdp(counts: np.ndarray, answer: Answer, labels: int) -> np.ndarray:
    """One round's cost at each of `pate.ORDERS`, from its true counts and its answer. See `covers`."""
    mechanism, teachers = answer.mechanism, answer.teachers
    worst = pate.ORDERS * ThreatModel().price(mechanism, labels, counts.shape[1])
    if not _applies(mechanism):
        return worst
    votes = counts / mechanism.vote_size
    if isinstance(mechanism, PerLabel):
        # A clipped ballot, too, moves each label by one vote at most.
        log_miss = pate.binary_log_miss(votes, teachers, mechanism.sigma)
    elif isinstance(mechanism, LNMax):
        gamma = 1 / mechanism.sigma
        return _total(pate.laplace_rdp, pate.lnmax_log_miss(votes, gamma), gamma)
    else:
        log_miss = pate.gnmax_log_miss(votes, mechanism.sigma)
    if not isinstance(mechanism, Confident):
        return np.minimum(_total(pate.gaussian_rdp, log_miss, mechanism.sigma), worst)
    spread = mechanism.sigma_threshold
    log_pass = pate.threshold_log_pass(mechanism.largest(votes, teachers), mechanism.threshold, spread)
    tests = _total(pate.threshold_rdp, log_pass, spread)
    return tests + _total(pate.gaussian_rdp, log_miss[answer.answered.T], mechanism.sigma)


def _applies(mechanism: Mechanism) -> bool:
    """The analysis covers a bare noisy argmax, all of whose noise is unknown to the querier."""
    return (
        # Not isinstance: a user's subclass may decide otherwise.
        type(mechanism) in _ANALYSED
        and mechanism.release == "labels"
        and not mechanism.publish
        and (not mechanism.threshold or isinstance(mechanism, Confident))
    )


def _total(cost: Callable[[np.ndarray, float], np.ndarray], chances: np.ndarray, noise: float) -> np.ndarray:
    """The sum over decisions. Equal ones are priced once, and in batches, to keep the table small."""
    distinct, repeats = np.unique(chances, return_counts=True)
    total = np.zeros_like(pate.ORDERS)
    for at in range(0, len(distinct), _BATCH):
        total += repeats[at : at + _BATCH] @ cost(distinct[at : at + _BATCH], noise)
    return total
