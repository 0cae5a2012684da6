"""From a querier's own records, its labels files and a shared model to a model, or to a verdict on those."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from capc.data.site.gaps import Gaps
from capc.errors import InputError
from capc.files import check_output
from capc.learn.comparison import Comparison, CrossValidation
from capc.learn.learner import learner_for
from capc.learn.saved import save_student
from capc.party.querier.files import QuerierFiles
from capc.progress import Progress


def retrain_into(
    out: Path,
    site: QuerierFiles,
    records: Path,
    labels_files: Sequence[Path],
    *,
    model: str,
    student: str | None,
    pool: Path | None,
    seed: int,
    overwrite: bool,
    shared: Path | None = None,
    **teachers: Any,
) -> dict[str, Any]:
    """Save the student, and say what it learned from. `teachers` are as in `Learner.retrain`."""
    own, released = site.read(records, labels=True).records, site.released(labels_files)
    common = site.shared(shared) if shared else None
    if shared and not labels_files and not own.known_cells.any():
        raise InputError(
            f"{records} has no known label to fit the shared model to; use it as it is, by "
            f"`capc predict {shared} CASES`"
        )
    if student and len(released.pool) < len(released.x):
        raise InputError("`student` learns from real cases; leave out the labels files that answer probes")
    unlabelled = released.pool
    if pool:
        cases = site.read(pool, labels=False)
        unlabelled = cases.records.x[Gaps.of(cases, site.schema).usable]
    check_output(out, overwrite=overwrite, inputs=site.inputs)
    learner = learner_for(site.schema, model=model, student=student, seed=seed)
    with threadpool_limits(None if student else 1):
        trained = learner.taught(own, unlabelled, released.x, released.answers, **teachers)
        if common:
            trained = learner.adopt(trained, common)
    save_student(out, trained.model, site.fingerprint, trained.untaught)
    return {
        "out": str(out),
        "records": len(own),
        "queries": len(released.x),
        "shared": shared and str(shared),
        "kept_old": trained.kept_old,
        "reason": trained.reason,
        "untaught": [site.schema.labels[label] for label in trained.untaught],
        "warnings": site.warnings,
    }


def cross_validate(
    site: QuerierFiles,
    records: Path,
    labels_files: Sequence[Path],
    *,
    model: str,
    folds: int,
    seed: int,
    progress: Progress,
    shared: Path | None = None,
    **teachers: Any,
) -> tuple[Comparison, int]:
    """The models with and without the others' help, scored on the site's own records, and their number."""
    common = site.shared(shared) if shared else None
    if common and site.config.records_file.exists():
        site.warnings.append(
            "this site keeps records for sums. If another member paid for the shared model, these people "
            "may have trained it, and its gain here is then flattered"
        )
    own, released = site.read(records, labels=True).records, site.released(labels_files)
    trial = CrossValidation(
        own, pool=released.pool, model=model, single_label=site.schema.single_label, folds=folds, seed=seed
    )
    with threadpool_limits(1):
        found = trial.compare(released.x, released.answers, shared=common, progress=progress, **teachers)
    return found, len(own)
