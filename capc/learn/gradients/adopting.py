"""Fit a shared model to one site's own records. Nothing of this leaves the site.

Another member made the model, from other people. So it is trusted only as far as the site's own agree.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from capc.errors import InputError
from capc.learn.bayes.fitting import fit_linear
from capc.learn.bayes.student import Student
from capc.learn.bayes.tuning import tune_hidden_layer
from capc.learn.bayes.validation import NO_FOLD, Candidate, advantage, blend, unless_beaten
from capc.learn.gradients.measurement import Belief, Measurement
from capc.learn.gradients.mixing import NO_HELP, Mixture, mixed
from capc.learn.gradients.shared_model import SharedModel

WEAK, SOUND = 0.15, 0.5
"""Of the scores' variance explained. Noise alone can seem to explain some, so trust grows between these."""
SHIFTS = (0.005, 0.2)
"""How far a site's weights are taken to be from the consortium's: by default, and if its records say so."""
LEAST_SHARE = 0.45
REFUTING = 2.0  # standard errors

FEWEST_JUDGES = 10
"""Fewer people would turn a good model down by chance, and their own model is worth next to nothing."""
TOO_NOISY = "The shared model is too noisy to teach anything: this budget needs more people, or fewer labels."


def check_fit(shared: SharedModel, inputs: int, labels: int, single_label: bool) -> None:
    if not isinstance(shared, SharedModel):
        raise InputError(f"cannot adopt a {type(shared).__name__}; pass what `train_shared` gave")
    found = shared.model.architecture
    if (found.input_shape, found.outputs) != ((inputs,), labels):
        raise InputError(
            f"the shared model has {found.sizes[0]} inputs and {found.outputs} labels, and the student "
            f"{inputs} and {labels}; train both under one schema"
        )
    if shared.single_label != single_label:
        raise InputError("the shared model and the student differ in `single_label`; give both the schema's")


def adopted(student: Student, shared: SharedModel, *, seed: int) -> Student | Mixture:
    """`capc.adopt` for capc's own student."""
    inputs, labels = student.predictor.weights.shape
    check_fit(shared, inputs, labels, student.single_label)
    if shared.measurement is None:
        student = replace(student, reason=NO_HELP)
    else:
        try:
            with np.errstate(all="ignore"):
                student = _informed(student, shared.measurement, seed)
        except np.linalg.LinAlgError:
            student = replace(student, reason=NO_HELP)
        # A student has no softmax and no hidden units of others, so only a mixture can take those in.
        if not shared.single_label and len(shared.model.weights) == 1:
            return student
    fitted = student.candidate
    # The known noise vouches for a softmax. It says nothing of hidden units, which must prove their worth.
    trust = student.explained if shared.single_label and not student.kept_old else 0.0
    return (
        mixed(student, shared, fitted.folds, fitted.held_out, student.own.cases, balanced=True, trust=trust)
        or student
    )


def _informed(student: Student, measurement: Measurement, seed: int) -> Student:
    """The measured weights become the prior of a logistic regression on the site's own records."""
    own, old, folds = student.own, student.candidate, student.candidate.folds
    reading = measurement.seen_from(own.cases)
    rows_each = len(folds.records) / len(np.unique(folds.records.person))

    @cache
    def belief(fold: int) -> Belief:
        return reading.belief(
            own.linear.relevance(own.alone.without(fold).weights), own.linear.label_prior(fold)
        )

    def informed(shift: float) -> Candidate:
        new = Candidate(folds, lambda x, y, fold: fit_linear(x, y, belief(fold).shifted(shift, rows_each)))
        return tune_hidden_layer(new, seed=seed) if student.kind == "mlp" else new

    def size(candidate: Candidate) -> float:
        return float(candidate.final.scores(own.cases).std(axis=0).mean()) + 1e-12

    explained = float(belief(NO_FOLD).explained.mean())
    if not explained >= WEAK:
        return replace(student, reason=TOO_NOISY)
    near, far = map(informed, SHIFTS)
    if not np.isfinite([near.loss, far.loss, size(near), size(far)]).all():
        return replace(student, reason=NO_HELP)

    # Cross-validation on few records sees only large differences, so the known noise sets the mix. What the
    # student has from votes is independent of the gradients, and counts by its own precision.
    precision, old_precision = (each / (1 - each + 1e-9) for each in (explained, student.explained))
    share = (LEAST_SHARE + (1 - LEAST_SHARE) * explained) * precision / (precision + old_precision)
    share *= min(1, (explained - WEAK) / (SOUND - WEAK))
    favourite, *rivals = (
        blend([new, old], [each, (1 - each) * size(new) / size(old)])
        for new, each in ((near, share), (far, share), (far, share / 2))
    )
    refuted = any(advantage(each.losses, favourite.losses, REFUTING) > 0 for each in (*rivals, old))
    if len(old.losses) >= FEWEST_JUDGES and (refuted or not _predicts(belief(NO_FOLD), student)):
        # The model is not what it claims for this site, so now it must prove its worth.
        chosen = max([old, favourite, *rivals], key=lambda each: advantage(each.losses, old.losses))
    else:
        chosen = unless_beaten(favourite, rivals[:1])
    if chosen is old:
        return replace(student, reason=NO_HELP)
    taught = belief(NO_FOLD).explained >= WEAK
    return replace(
        student,
        predictor=chosen.final,
        reason="",
        taught=taught if student.taught is None else taught | student.taught,
        fitted=chosen,
        explained=(precision + old_precision) / (1 + precision + old_precision),
    )


def _predicts(belief: Belief, student: Student) -> bool:
    """Whether the shared weights, which never saw the site's people, rank them better than chance."""
    folds, weights = student.candidate.folds, belief.posterior.basis @ belief.posterior.mean
    cases = student.own.cases @ weights
    scores = (folds.records.x @ weights - cases.mean(axis=0)) / (2 * cases.std(axis=0).mean() + 1e-300)
    return bool(folds.losses(scores).sum() < folds.losses(0 * scores).sum())
