"""Search for the best model that some labelled records give with no outside help."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from capc.learn.bayes.axes import covariance_of, variances_of
from capc.learn.bayes.fitting import (
    Examples,
    Prior,
    fit_hidden_layer,
    fit_linear,
    has_both_classes,
    relevance_of,
)
from capc.learn.bayes.validation import MIN_JUDGES, Candidate, Folds, best, blend, unless_beaten

PENALTIES = (300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1)
# How far to trust a first fit about which labels go together, and about which features matter.
SHARING = ((0.3, 0.0), (0.7, 0.0), (0.7, 0.6))
DECAYS = (1.0, 3.0, 10.0)


@dataclass(frozen=True, eq=False, repr=False)
class Tuned:
    """The best linear model of some records, and the prior that cross-validation chose for its weights."""

    model: Candidate
    cases: np.ndarray
    scales: np.ndarray
    """Each feature's share of the prior variance, before any fit."""
    winners: dict[Candidate, tuple[float, float, float]]
    """The models that it is the mean of, each with its penalty, label trust and feature trust."""

    def relevance(self, weights: np.ndarray) -> np.ndarray:
        """Each feature's share of the prior variance, given some fitted weights."""
        trust = float(np.mean([trust for _, _, trust in self.winners.values()]))
        return _relevance(weights, self.scales, trust)

    def label_prior(self, fold: int) -> np.ndarray:
        """The covariance of one feature's weights over the labels, as learned without `fold`."""
        # The weights of a label with one class say nothing of which labels it goes with.
        learned = has_both_classes(self.model.folds.y[self.model.folds.fold != fold])
        priors = [
            label_correlation(winner.without(fold).weights * learned, self.cases, trust) / penalty
            for winner, (penalty, trust, _) in self.winners.items()
        ]
        return np.mean(priors, axis=0)


def label_correlation(weights: np.ndarray, cases: np.ndarray, trust: float) -> np.ndarray:
    """How the labels' scores of the `cases` move together, shrunk towards not at all."""
    moments = covariance_of(cases @ weights.astype(cases.dtype))
    spread = np.sqrt(np.diag(moments).clip(0)) + 1e-12
    correlation = trust * moments / np.outer(spread, spread)
    np.fill_diagonal(correlation, 1)
    return correlation


def _relevance(weights: np.ndarray, scales: np.ndarray, trust: float) -> np.ndarray:
    return scales * relevance_of(weights / np.sqrt(scales)[:, None], trust)


def _evened(variances: np.ndarray) -> np.ndarray:
    """Prior variances that let a rare indicator, such as a rare word, weigh more than a common one."""
    scales = (variances + 0.1 * variances.mean() + 1e-12) ** -0.75
    return scales / np.average(scales, weights=variances + 1e-12)


def tune_linear(folds: Folds, cases: np.ndarray, *, breadth: int = 3) -> Tuned:
    """Give the mean of the best `breadth` settings. The `cases` show how the features vary."""
    features, labels = cases.shape[1], folds.records.y.shape[1]

    def separate(penalty: float, scales: np.ndarray) -> Candidate:
        prior = partial(Prior.around_zero, np.sqrt(scales), np.eye(labels) / penalty)
        return Candidate(folds, lambda x, y, fold: fit_linear(x, y, prior(x)))

    def shared(first: Candidate, penalty: float, label_trust: float, feature_trust: float) -> Candidate:
        def prior(x: np.ndarray, fold: int) -> Prior:
            weights = first.without(fold).weights
            spread = np.sqrt(_relevance(weights, scales, feature_trust))
            return Prior.around_zero(spread, label_correlation(weights, cases, label_trust) / penalty, x)

        return Candidate(folds, lambda x, y, fold: fit_linear(x, y, prior(x, fold)))

    def search(scales: np.ndarray) -> dict[Candidate, tuple[float, float, float]]:
        """Weaken the penalty until that stops helping."""
        tried: dict[Candidate, tuple[float, float, float]] = {}
        for penalty in PENALTIES:
            latest = separate(penalty, scales)
            tried[latest] = (penalty, 0.0, 0.0)
            if latest not in best(list(tried), breadth):
                break
        return tried

    scales, evened = np.ones(features), _evened(variances_of(cases))
    settings = search(scales)
    [plain] = best(list(settings), 1)
    if unless_beaten(plain, [separate(settings[plain][0], evened)]) is not plain:
        scales, settings = evened, search(evened)
    firsts = best(list(settings), breadth)
    for first, (label_trust, feature_trust) in product(firsts, SHARING[-breadth:]):
        for beaten in settings.keys() - {*firsts, *best(list(settings), breadth)}:
            beaten.forget()
        penalty = settings[first][0]
        settings[shared(first, penalty, label_trust, feature_trust)] = (penalty, label_trust, feature_trust)

    winners = best(list(settings), breadth)
    return Tuned(blend(winners), cases, scales, {winner: settings[winner] for winner in winners})


def tune_hidden_layer(linear: Candidate, *, seed: int, released: Examples | None = None) -> Candidate:
    """Correct `linear` with a hidden layer, as strongly as held-out people support."""

    def with_decay(decay: float) -> Candidate:
        return Candidate(
            linear.folds,
            lambda x, y, fold: fit_hidden_layer(
                linear.without(fold), x, y, decay=decay, seed=seed, released=released
            ),
        )

    networks = [with_decay(decay) for decay in DECAYS]
    if len(linear.losses) < MIN_JUDGES:
        return blend([networks[-1], linear], [0.1, 0.9])
    damped = [blend([network, linear], [share, 1 - share]) for network in networks for share in (0.1, 0.5)]
    return best([*damped, *networks], 1)[0]
