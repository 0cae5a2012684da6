"""From a querier's own records, its labels files and a shared model to a model, or to a verdict on those."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from capc.data.options import Options
from capc.data.site import SiteTable
from capc.data.site.gaps import Gaps
from capc.errors import InputError
from capc.files import check_output
from capc.learn.baseline import BaselineReader, files_among
from capc.learn.comparison import Comparison, CrossValidation
from capc.learn.learner import learner_for, use_of
from capc.learn.saved import SavedStudent, save_student, wanted_sensitivity
from capc.learn.stacking import Baseline
from capc.party.querier import provenance
from capc.party.querier.files import QuerierFiles
from capc.progress import Progress
from capc.wording import counted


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
    sensitivity: Sequence[str] = (),
    baseline: Sequence[str] = (),
    options: Options | None = None,
    **teachers: Any,
) -> tuple[SavedStudent, dict[str, Any]]:
    """Save the student, and say what it learned from. `teachers` are as in `Learner.retrain`."""
    wanted_sensitivity(sensitivity, site.schema)
    table, released = site.read(records, labels=True), site.released(labels_files)
    own, existing = table.records, _existing(site, records, table, baseline, options)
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
        use = use_of(trained, site.schema, existing)
    if existing:
        used = use.stack.names if use.stack else (None,) * len(existing.names)
        names = zip(site.schema.labels, existing.names, used, strict=True)
        if idle := [label for label, given, taken in names if given and not taken]:
            site.warnings.append(
                f"the existing scores for {', '.join(idle)} were not used: no record shows their worth"
            )
    unused = trained.reason if trained.kept_old and (labels_files or shared) else None
    origin = provenance.of_student(site, own, labels_files, shared, kept_old=unused)
    use = use.model_copy(update={"site_map": site.lasting_map, "provenance": origin})
    use = use.aiming_at(sensitivity, site.schema)
    save_student(out, trained.model, site.schema, trained.untaught, use)
    return SavedStudent(trained.model, site.schema, trained.untaught, use), {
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
    test: Path | None = None,
    baseline: Sequence[str] = (),
    test_baseline: Sequence[str] = (),
    options: Options | None = None,
    **teachers: Any,
) -> tuple[Comparison, int]:
    """The models with and without the others' help, on the site's records or on `test`; and their number."""
    common = site.shared(shared) if shared else None
    if common and not test and site.config.records_file.exists():
        site.warnings.append(
            "this site keeps records for sums. If another member paid for the shared model, these people "
            "may have trained it, and its gain here is then flattered"
        )
    table, released = site.read(records, labels=True), site.released(labels_files)
    own, others = table.records, None
    existing: dict[str, Any] = {"baseline": _existing(site, records, table, baseline, options)}
    if test:
        others = (outside := site.read(test, labels=True)).records
        # One file of scores can serve both tables only by its ids.
        try:
            existing["test_baseline"] = _existing(
                site, test, outside, test_baseline or baseline, options, by_order=bool(test_baseline)
            )
        except InputError as error:
            raise InputError(f"{error}\n`test_baseline` names the test set's scores.") from None
        if both := len(np.intersect1d(own.person, others.person)):
            site.warnings.append(
                f"{counted(both, 'person', 'people')} in {outside.name} {'is' if both == 1 else 'are'} "
                f"also in {table.name}. Unless they only share ids, that flatters the models; take them out"
            )
    classes = site.schema.single_label
    trial = CrossValidation(
        own, pool=released.pool, model=model, single_label=classes, folds=folds, seed=seed, test=others
    )
    with threadpool_limits(1):
        found = trial.compare(
            released.x, released.answers, shared=common, progress=progress, **existing, **teachers
        )
    return found, len(own if others is None else others)


def _existing(
    site: QuerierFiles,
    source: Path,
    table: SiteTable,
    given: Sequence[str],
    options: Options | None,
    *,
    by_order: bool = True,
) -> Baseline | None:
    if not given:
        return None
    site.inputs += files_among(given)
    reader = BaselineReader(source, table, site.schema, site.site_map, options or Options(), site.warnings)
    return reader.given(given, by_order=by_order)
