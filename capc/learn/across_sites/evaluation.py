"""`capc.evaluate_across`: how good a model is on all the sites' people together."""

import math
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import ndtri

from capc.errors import InputError
from capc.learn.across_sites import histograms, placements
from capc.learn.across_sites.calibration import calibration, mean_ratio
from capc.learn.across_sites.models import Sent, carrying
from capc.learn.across_sites.results import NOTHING, Estimate, EvaluationAcross, LabelAcross
from capc.learn.bayes.student import Student
from capc.learn.learner import NetworkStudent
from capc.learn.metrics import MIN_PEOPLE
from capc.learn.saved import SavedStudent
from capc.learn.settings import check_choice
from capc.net.consortium import Task
from capc.progress import Progress, silent
from capc.sums.asking import Sums
from capc.sums.histogram import Histogram

SCORES = ("balanced", "logits")
REVEALS = (
    "every answerer gets a copy of the model, and of the baseline, and the guardian learns their size. "
    "No ε covers the people that you trained them on, so a model from `capc retrain` can give away your own "
    "patients. If the answerers may see that, add `reveal_model`; nothing was sent"
)
UNTAUGHT = "the model or the baseline has learned nothing of it"
TOO_RARE = "too few people have it, or lack it, to be told from the noise"
_UNEVEN = (
    "A site missed some of the sums, so they are not all over the same people, and the intervals do not "
    "hold. Pay for a new job when every site is there."
)
_FOR_COUNTS, _FOR_SEARCH, _FOR_HISTOGRAMS, _FOR_AUC = 0.15, 0.08, 0.25, 0.35
"""Shares of the budget. The last is of what the others leave, where there is a gain to measure too."""
_PHASE = "evaluation across sites"


def evaluate_across(
    sums: Sums,
    model: Any,
    rho: float,
    *,
    baseline: Any = None,
    reveal_model: bool = False,
    single_label: bool | None = None,
    scores_are: str | None = None,
    confidence: float = 0.95,
    progress: Progress = silent,
) -> EvaluationAcross:
    """AUC, calibration and the paired gain over a baseline, on the people of all the answerers.

    The intervals count the luck of those people and the noise. Each person counts once, however many rows
    they have, and unknown labels are left out. If these people trained the model, the figures are optimistic.

    Args:
        sums: A new job, from `LocalConsortium.sums` or `capc.connect().sums`. It takes six or eight sums.
        model: A student, a shared model, a torch module from flat rows to logits, or an `Ensemble` of one.
        rho: The most that this may cost any one person.
        baseline: A second model, from which the gain in AUC is measured.
        reveal_model: Must be True, to say that the answerers may see both models. No ε covers the people
            that you trained them on.
        single_label: Whether the labels are classes, of which a row has one. Default: as the model says.
        scores_are: What makes a risk of a score. "balanced" scores are log odds less those of the prevalence,
            which is then measured; "logits" are taken as they are. Default: a student's are balanced.
        confidence: The intervals' coverage.
        progress: Called with the phase, the steps done and their total.
    """
    if reveal_model is not True:
        raise InputError(REVEALS)
    check_rho(sums, rho)
    single_label = _single_label(model) if single_label is None else bool(single_label)
    sent = as_sent(sums.task, model, baseline, single_label)
    if scores_are is None:
        balanced = _balanced(model)
    else:
        check_choice("scores_are", scores_are, SCORES)
        balanced = scores_are == "balanced"
    if not 0 < confidence < 1:
        raise InputError(f"confidence must lie between 0 and 1, got {confidence!r}")
    check_size(sums, rho, sent, single_label)
    classes = single_label and (sent[0].softmax or not balanced)
    names, start, taught, steps = sums.task.labels, sums.rho, _taught(sent), 3 + len(sent)

    progress(_PHASE, 0, steps)
    counts = histograms.count(sums, sent, histograms.side_weights(taught, single_label), rho * _FOR_COUNTS)
    enough = counts.enough & (taught > 0)
    skipped = {name: TOO_RARE if taught[at] else UNTAUGHT for at, name in enumerate(names) if not enough[at]}
    # With no label to judge, the job goes on all the same: to stop would tell the guardian so.
    judged = enough if enough.any() else np.arange(len(names)) == taught.argmax()
    without, having = counts.people.clip(1).T
    offsets = balanced * np.log(having / (without + having if classes else without))
    progress(_PHASE, 1, steps)
    located = histograms.search(sums, sent, counts, judged, rho * _FOR_SEARCH)
    # With no gain to measure, the calibration gets more.
    for_histograms = rho * _FOR_HISTOGRAMS * (3 - len(sent)) ** 0.7
    progress(_PHASE, 2, steps)
    risk: dict[str, Any] = {"single_label": single_label, "offsets": offsets, "classes": classes}
    knots, binned, counts = histograms.histograms(sums, sent, counts, judged, located, for_histograms, **risk)

    measured: list[tuple[Estimate, dict[int, Estimate]]] = []
    left = rho * (1 - _FOR_COUNTS - _FOR_SEARCH) - for_histograms
    shares = (1.0,) if baseline is None else (_FOR_AUC, 1 - _FOR_AUC)
    for target, share in zip((placements.AUC, placements.GAIN), shares, strict=False):
        progress(_PHASE, 3 + len(measured), steps)
        measured.append(
            placements.measure(sums, sent, target, knots, binned, counts, left * share, confidence)
        )
    progress(_PHASE, steps, steps)
    warnings = (_UNEVEN,) * (len(sums.turnouts) > 1)
    about = skipped, _risk(balanced, classes), confidence, sums.rho - start, warnings
    if not enough.any():
        return EvaluationAcross(NOTHING, None if baseline is None else NOTHING, NOTHING, {}, *about)
    (auc, aucs), (gain, gains) = measured[0], (None, {}) if baseline is None else measured[1]
    z = float(ndtri((1 + confidence) / 2))
    fits = {at: calibration(own[0], counts.noise[at], offsets[at], classes, z) for at, own in binned.items()}
    per_label = {
        names[at]: LabelAcross(float(counts.people[at, 1]), aucs[at], gains.get(at), fit.ratio, fit.table)
        for at, fit in fits.items()
    }
    ratio = mean_ratio(list(fits.values()), z)
    return EvaluationAcross(auc, gain, ratio, per_label, *about)


def as_sent(task: Task, model: Any, baseline: Any, single_label: bool) -> list[Sent]:
    """The models as they would be sent, if the sites can run them."""
    given = [("the model", model)] + [("the baseline", baseline)] * (baseline is not None)
    sent = [Sent.of(each, task, single_label, what) for what, each in given]
    if not (taught := _taught(sent)).any():
        raise InputError("no label has been learned by every model here; train them on labelled records")
    # This has the checks that a site makes.
    knots, gains = np.tile([0.0, 1.0], (len(sent), len(taught), 1)), np.ones((len(sent), len(taught), 1))
    carrying(Histogram, sent, knots, gains, 0 * taught, False).to_bytes()
    return sent


def check_size(sums: Sums, rho: float, sent: list[Sent], single_label: bool) -> None:
    """Refuse a job that the declared sizes show to be hopeless."""
    weights = histograms.side_weights(_taught(sent), single_label).max(axis=0)
    noise = sums.deviation(rho * _FOR_COUNTS, Histogram.form) / weights
    if (least := np.maximum(MIN_PEOPLE, histograms.SURE * noise).sum()) > sums.people:
        raise InputError(
            f"at this budget a label needs {least:,.0f} people to be told from the noise, and the sites hold "
            f"about {sums.people:,}, so nothing was spent; raise `epsilon`"
        )


def check_rho(sums: Sums, rho: float) -> None:
    if not isinstance(sums, Sums):
        raise InputError("the first argument must be a job of sums, such as `consortium.sums()`")
    if not (isinstance(rho, Real) and 0 < rho < math.inf):
        raise InputError(f"`rho` must be a finite number above 0, such as sums.rho_left / 10; got {rho!r}")
    sums.check_affords(rho)


def _balanced(model: Any) -> bool:
    if isinstance(model, NetworkStudent):
        return model.learner.deployable and not model.single_label
    return isinstance(model, Student | SavedStudent)


def _single_label(model: Any) -> bool:
    return bool(
        getattr(getattr(model, "schema", None), "single_label", getattr(model, "single_label", False))
    )


def _taught(sent: list[Sent]) -> np.ndarray:
    taught = np.ones(sent[0].typical.shape[1])
    taught[[label for each in sent for label in each.untaught]] = 0
    return taught


def _risk(balanced: bool, classes: bool) -> str:
    link = "the softmax of the scores" if classes else "the logistic function of the score"
    moved = f", after adding the {'log' if classes else 'log odds'} of the prevalence at these sites"
    return link + moved * balanced
