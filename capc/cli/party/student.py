"""`capc retrain` and `capc evaluate`: a site's model from labels or a shared one, and whether they helped."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from capc.cli.party.options import CONFIG, ConfigFile
from capc.cli.reading import Reading, reads_records
from capc.cli.risks import Existing, Sensitivity, risk_facts, risk_lines
from capc.cli.shared import Json, Overwrite, columns, progress_bars, report, warning_lines
from capc.cli.stopping import stoppable
from capc.data.options import Options
from capc.errors import InputError
from capc.learn import registry
from capc.wording import MODELS, change, counted, either, interval, score

OwnRecords = Annotated[
    Path,
    Argument(metavar="RECORDS", help="This site's labelled records: a file, or a quoted pattern of several."),
]
LABELS_FILE = Option("--labels-file", help="A file from `capc ask`. More may follow.")
MoreLabelsFiles = Annotated[list[Path] | None, Argument(metavar="[MORE]...", help="More labels files.")]
Shared = Annotated[Path | None, Option(help="A shared model, from `capc learn` or `capc fetch`.")]
StudentModel = Annotated[str, Option(help=f"This site's own kind of model: {either(registry.MODELS)}.")]
TeacherModel = Annotated[
    str, Option(help=f"The teachers' kind: {either([*registry.MODELS, 'trees', 'mixed'])}.")
]
ShardSize = Annotated[
    float | None, Option(help="About how many rows each teacher has. Default: as `capc train` makes them.")
]
Seed = Annotated[int, Option(min=0, help="Fixes the folds, and a network's first weights.")]
if TYPE_CHECKING:
    from capc.learn.comparison import Comparison, Versus
    from capc.learn.metrics import Gain, Metrics
    from capc.prediction import Judgement

_MEANINGS = {
    "better": "The retrained model ranks this site's people better than its best model alone.",
    "worse": "Keep to this site's records: `capc retrain --alone` gives that model.",
    "cannot tell": "These people are too few, or the difference too small, to show a gain from the others.",
}
_AGAINST = {
    "better": "ranks these people better than the existing model",
    "worse": "ranks these people worse than the existing model",
    "cannot tell": "cannot be told from the existing model on these people",
}
_CHANCE = 0.55
_OF_RISKS = {
    "expected_over_observed": "E/O",
    "slope": "slope",
    "sensitivity": "sens.",
    "specificity": "spec.",
}


@reads_records
def retrain(
    records: OwnRecords,
    out: Annotated[Path, Option(help="The model file to write, such as model.safetensors.")],
    labels_file: Annotated[list[Path] | None, LABELS_FILE] = None,
    more: MoreLabelsFiles = None,
    shared: Shared = None,
    alone: Annotated[bool, Option("--alone", help="Train on this site's records only.")] = False,
    baseline: Existing = None,
    sensitivity: Sensitivity = None,
    model: StudentModel = "linear",
    student: Annotated[
        str | None,
        Option(help=f"{either(registry.STUDENTS)}: a network that learns from unlabelled cases too."),
    ] = None,
    pool: Annotated[Path | None, Option(help="For --student: this site's unlabelled cases.")] = None,
    teacher_model: TeacherModel = "linear",
    shard_size: ShardSize = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    config: ConfigFile = CONFIG,
    json: Json = False,
    *,
    reading: Reading,
) -> None:
    """Train this site's model on its own records, and on labels or a shared model. This spends nothing."""
    files = _labels_files(labels_file, more, alone or bool(shared or baseline))
    alone = alone or bool(baseline and not (files or shared))
    if alone == bool(files or shared):
        raise InputError("give either a --labels-file from `capc ask`, a --shared model, or both; or --alone")
    if (student is None) != (pool is None):
        raise InputError("--student learns from the unlabelled cases of --pool; give both, or neither")
    if student and (model, teacher_model, shard_size) != ("linear", "linear", None):
        raise InputError("--student has its own network; leave out --model, --teacher-model and --shard-size")
    from capc.party.querier.files import QuerierFiles
    from capc.party.querier.retraining import retrain_into

    site = QuerierFiles(config, options := Options(**reading))
    learning: dict[str, Any] = {"model": model, "student": student, "pool": pool, "seed": seed}
    learning |= {"sensitivity": sensitivity or (), "baseline": baseline or (), "options": options}
    teachers: dict[str, Any] = {"shard_size": shard_size, "teacher_model": teacher_model}
    saved, facts = retrain_into(
        out, site, records, files, overwrite=overwrite, shared=shared, **learning, **teachers
    )
    lines, own = warning_lines(site.warnings), counted(facts["records"], "record")
    others = [counted(facts["queries"], "query", "queries")] * bool(files) + ["the shared model"] * bool(
        shared
    )
    if alone or (facts["kept_old"] and len(others) == 1):
        lines.append(f"Trained on {own} alone. {facts['reason']}".strip())
    else:
        lines.append(
            f"Trained on {own} and {' and '.join(others)}. {facts['reason'] * facts['kept_old']}".strip()
        )
    if shared and facts["kept_old"]:
        lines.append(f"A site with very few records may do better with `capc predict {shared} CASES`.")
    if untaught := facts["untaught"]:
        lines.append(f"Nothing was learned of {', '.join(untaught)}: `capc predict` leaves that empty.")
    report(json, facts | risk_facts(saved), *lines, *risk_lines(saved), f"Model: {out}")


def _labels_files(first: list[Path] | None, more: list[Path] | None, needless: bool) -> list[Path]:
    if more and not first and (needless or not all(Path(f"{each}.round").exists() for each in more)):
        raise InputError(
            "give labels files after --labels-file. For several files of records, quote their pattern, "
            "as in '2024-q*.csv'"
        )
    return [*(first or []), *(more or [])]


@reads_records
def evaluate(
    records: OwnRecords,
    labels_file: Annotated[list[Path] | None, LABELS_FILE] = None,
    more: MoreLabelsFiles = None,
    shared: Shared = None,
    model_file: Annotated[
        Path | None, Option(help="Or score this model as it stands, on records that did not train it.")
    ] = None,
    baseline: Existing = None,
    test: Annotated[
        Path | None, Option(help="An external test set: train on all of RECORDS, and score these people.")
    ] = None,
    test_baseline: Annotated[
        list[str] | None, Option(help="The existing model's scores of --test. Default: as --baseline says.")
    ] = None,
    sensitivity: Sensitivity = None,
    folds: Annotated[int, Option(min=2, max=100, help="Into how many parts the people are split.")] = 5,
    model: StudentModel = "linear",
    teacher_model: TeacherModel = "linear",
    shard_size: ShardSize = None,
    seed: Seed = 0,
    config: ConfigFile = CONFIG,
    json: Json = False,
    *,
    reading: Reading,
) -> None:
    """Tell whether labels or a shared model give a better model than this site has. This spends nothing."""
    files, options = _labels_files(labels_file, more, True), Options(**reading)
    if bool(files or shared) if model_file else not (files or shared or baseline or test):
        raise InputError(
            "give a --labels-file from `capc ask`, a --shared model, or both; a --model-file; or a --baseline"
        )
    if test and model_file:
        raise InputError(
            "a --model-file is not trained again; leave out --test, and give that file as RECORDS"
        )
    if test_baseline and not test:
        raise InputError("--test-baseline has the scores of a --test set; give both, or use --baseline")
    if sensitivity and not model_file:
        raise InputError("--sensitivity sets a saved model's threshold; give a --model-file, or leave it out")
    from capc.party.querier.files import QuerierFiles
    from capc.party.querier.retraining import cross_validate
    from capc.prediction import Opened, judge

    if model_file:
        opened = Opened.at(
            model_file, config, config_given=config != CONFIG, options=options, sensitivity=sensitivity or ()
        )
        judged = judge(opened, records, baseline or ())
        return _report_saved(json, judged, opened.model.schema.labels, opened.warnings)
    site = QuerierFiles(config, options)
    teachers: dict[str, Any] = {"shard_size": shard_size, "teacher_model": teacher_model}
    with progress_bars() as bars, stoppable(bars) as progress:
        found, rows = cross_validate(
            site,
            records,
            files,
            model=model,
            folds=folds,
            seed=seed,
            progress=progress,
            shared=shared,
            test=test,
            baseline=baseline or (),
            test_baseline=test_baseline or (),
            options=options,
            **teachers,
        )
    labels, people = site.schema.labels, counted(found.people, "person", "people")
    facts = _facts(found, labels) | {"records": rows, "test": test and str(test), "warnings": site.warnings}
    lines = [f"On {people} in {test}" if test else f"Cross-validation over {people}, in {found.folds} folds"]
    if files or shared:
        lines += _lines(found, facts, labels, bool(files))
    elif not found.against:
        lines += ["", *_table(found.after, labels, {})]
    if found.against:
        built_on = found.built_on and _of_versus(found.built_on, labels)
        facts["baseline"] = _of_versus(found.against, labels) | {"built_on": built_on}
        if not (files or shared):
            facts["verdict"] = found.against.verdict
        lines += _versus_lines({"capc": found.against, "both": found.built_on}, labels)
    report(json, facts, *warning_lines(site.warnings), *lines)


def _report_saved(json: bool, found: "Judgement", labels: Sequence[str], warnings: list[str]) -> None:
    per_label = {
        label: one.as_dict() | {key: float(values[at]) for key, values in found.figures.items()}
        for at, (label, one) in enumerate(zip(labels, found.metrics.per_label, strict=True))
    }
    facts = found.metrics.as_dict() | {key: _mean(values) for key, values in found.figures.items()}
    report(
        json,
        facts
        | {"per_label": per_label, "records": found.records, "warnings": warnings}
        | {"verdict": found.against and found.against.verdict}
        | {"baseline": found.against and _of_versus(found.against, labels)},
        *warning_lines(warnings),
        *_table(found.metrics, labels, found.figures),
        "E/O is expected over observed cases. It and the calibration slope are 1 at best.",
        f"On {counted(found.records, 'record')}. If these people trained the model, the figures flatter it.",
        *(_versus_lines({"capc": found.against}, labels) if found.against else ()),
    )


def _mean(values: Iterable[float]) -> float:
    known = [float(each) for each in values if not math.isnan(each)]
    return sum(known) / len(known) if known else math.nan


def _table(metrics: "Metrics", labels: Sequence[str], more: dict[str, Any]) -> list[str]:
    rows = [
        [label, *map(score, one.as_dict().values()), *(score(each[at]) for each in more.values())]
        for at, (label, one) in enumerate(zip(labels, metrics.per_label, strict=True))
    ]
    mean = ["mean", *map(score, [*metrics.as_dict().values(), *map(_mean, more.values())])]
    return columns([["", "ACC", "BAC", "AUC", "mAP", *map(_OF_RISKS.__getitem__, more)], *rows, mean])


def _of_versus(found: "Versus", labels: Sequence[str]) -> dict[str, Any]:
    def of(existing: "Metrics", model: "Metrics", gain: "Gain") -> dict[str, Any]:
        ranking = {"existing": existing, "model": model}
        return {name: {"auc": m.auc, "map": m.map} for name, m in ranking.items()} | {"gain": gain.as_dict()}

    each = zip(labels, found.existing.per_label, found.model.per_label, found.gain.per_label, strict=True)
    return {
        "verdict": found.verdict,
        **of(found.existing, found.model, found.gain),
        "per_label": {
            label: of(old, new, gain) for label, old, new, gain in each if not math.isnan(gain.mean)
        },
        "turned": [labels[at] for at in found.turned],
    }


def _versus_lines(rivals: dict[str, "Versus | None"], labels: Sequence[str]) -> list[str]:
    found = {name: each for name, each in rivals.items() if each}
    first, header = found["capc"], ["AUC", "existing"]
    judged = [at for at, gain in enumerate(first.gain.per_label) if not math.isnan(gain.mean)]
    rows = [[labels[at], score(first.existing.per_label[at].auc)] for at in judged]
    rows.append(["mean", score(first.existing.auc)])
    for name, each in found.items():
        header += [name, "gain", "95% interval"]
        own = [
            *((each.model.per_label[at], each.gain.per_label[at]) for at in judged),
            (each.model, each.gain),
        ]
        for row, (model, gain) in zip(rows, own, strict=True):
            row += [score(model.auc), change(gain.mean), interval(gain)]
    lines = ["", *columns([header, *rows]), ""]
    if first.existing.auc < _CHANCE:
        lines.append("The existing scores do little better than chance. Check that they are these rows' own.")
    if first.turned:
        names = ", ".join(labels[at] for at in first.turned)
        lines.append(f"The existing scores fall with the risk of {names}, and were turned round.")
    lines.append(f"Against the existing model: {first.verdict}. capc's model {_AGAINST[first.verdict]}.")
    if both := found.get("both"):
        lines.append(
            f"Built on it, by `capc retrain --baseline`: {both.verdict}. That {_AGAINST[both.verdict]}."
        )
    return lines


def _facts(found: "Comparison", labels: Sequence[str]) -> dict[str, Any]:
    each = list(zip(labels, found.before.per_label, found.after.per_label, found.gain.per_label, strict=True))
    return {
        "verdict": found.verdict,
        **{name: getattr(found, name).as_dict() for name in ("before", "after", "control", "gain")},
        "shared": found.shared and found.shared.as_dict(),
        "over_control": found.over_control.as_dict(),
        "people": found.people,
        "folds": found.folds,
        "kept_old": len(found.reasons),
        "per_label": {
            label: {"before": before.as_dict(), "after": after.as_dict(), "gain": gain.as_dict()}
            for label, before, after, gain in each
            if not math.isnan(gain.mean)
        },
        "not_judged": [label for label, *_, gain in each if math.isnan(gain.mean)],
    }


def _lines(found: "Comparison", facts: dict[str, Any], labels: Sequence[str], voted: bool) -> list[str]:
    from capc.learn.comparison import MIN_IN_CLASS

    about = {name: MODELS[name] for name in ("before", "after", *["control"] * voted)}
    if found.shared:
        about["after"] = f"with {'the labels and ' * voted}the shared model"
        about["shared"] = "the shared model by itself"
    models = [[name, *map(score, facts[name].values()), meaning] for name, meaning in about.items()]
    by_label = [
        [label, score(before.auc), score(after.auc), change(gain.mean), interval(gain)]
        for label, before, after, gain in zip(
            labels, found.before.per_label, found.after.per_label, found.gain.per_label, strict=True
        )
        if label in facts["per_label"]
    ]
    lines = [
        "",
        *columns([["", "ACC", "BAC", "AUC", "mAP", ""], *models]),
        "",
        *columns([["AUC", "before", "after", "gain", "95% interval"], *by_label]),
        "",
        f"Gain in AUC: {change(found.gain.mean)} (95% interval {interval(found.gain)})",
    ]
    if voted:
        lines.append(f"Over the control: {change(found.over_control.mean)} ({interval(found.over_control)})")
    if skipped := facts["not_judged"]:
        why = f"under {MIN_IN_CLASS} people on one side are too few to tell"
        lines.append(f"Not judged, as {why}: {', '.join(skipped)}")
    if found.reasons:
        kept = f"{len(found.reasons)} of {found.folds} folds" if found.folds > 1 else "Retraining"
        lines.append(f"{kept} kept the old model. {found.reasons[0]}")
    return [*lines, f"Verdict: {found.verdict}. {_MEANINGS[found.verdict]}"]
