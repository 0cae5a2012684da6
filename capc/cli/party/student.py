"""`capc retrain` and `capc evaluate`: a site's model from labels or a shared one, and whether they helped."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from capc.cli.party.options import CONFIG, ConfigFile
from capc.cli.reading import Reading, reads_records
from capc.cli.shared import Json, Overwrite, columns, progress_bars, report, warning_lines
from capc.cli.stopping import stoppable
from capc.data.options import Options
from capc.errors import InputError
from capc.learn import registry
from capc.wording import MODELS, change, counted, either, interval, score

OwnRecords = Annotated[Path, Argument(metavar="RECORDS", help="This site's labelled records.")]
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
    from capc.learn.comparison import Comparison

_MEANINGS = {
    "better": "The retrained model ranks this site's people better than its best model alone.",
    "worse": "Keep to this site's records: `capc retrain --alone` gives that model.",
    "cannot tell": "These people are too few, or the difference too small, to show a gain from the others.",
}


@reads_records
def retrain(
    records: OwnRecords,
    out: Annotated[Path, Option(help="The model file to write, such as model.safetensors.")],
    labels_file: Annotated[list[Path] | None, LABELS_FILE] = None,
    more: MoreLabelsFiles = None,
    shared: Shared = None,
    alone: Annotated[bool, Option("--alone", help="Train on this site's records only.")] = False,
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
    files = [*(labels_file or []), *(more or [])]
    if alone == bool(files or shared):
        raise InputError("give either a --labels-file from `capc ask`, a --shared model, or both; or --alone")
    if (student is None) != (pool is None):
        raise InputError("--student learns from the unlabelled cases of --pool; give both, or neither")
    if student and (model, teacher_model, shard_size) != ("linear", "linear", None):
        raise InputError("--student has its own network; leave out --model, --teacher-model and --shard-size")
    from capc.party.querier.files import QuerierFiles
    from capc.party.querier.retraining import retrain_into

    site = QuerierFiles(config, Options(**reading))
    learning: dict[str, Any] = {"model": model, "student": student, "pool": pool, "seed": seed}
    teachers: dict[str, Any] = {"shard_size": shard_size, "teacher_model": teacher_model}
    facts = retrain_into(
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
    report(json, facts, *lines, f"Model: {out}")


@reads_records
def evaluate(
    records: OwnRecords,
    labels_file: Annotated[list[Path] | None, LABELS_FILE] = None,
    more: MoreLabelsFiles = None,
    shared: Shared = None,
    model_file: Annotated[
        Path | None, Option(help="Or score this model as it stands, on records that did not train it.")
    ] = None,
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
    """Tell whether labels or a shared model make this site's model better. This spends nothing."""
    files = [*(labels_file or []), *(more or [])]
    if bool(labels_file or shared) == bool(model_file) or (model_file and more):
        raise InputError("give a --labels-file from `capc ask`, a --shared model, or both; or a --model-file")
    from capc.party.querier.files import QuerierFiles
    from capc.party.querier.retraining import cross_validate
    from capc.prediction import score_saved

    site = QuerierFiles(config, Options(**reading))
    if model_file:
        metrics, rows = score_saved(site, records, model_file)
        each = {name: one.as_dict() for name, one in zip(site.schema.labels, metrics.per_label, strict=True)}
        table = [
            [name, *map(score, one.values())] for name, one in (*each.items(), ("mean", metrics.as_dict()))
        ]
        report(
            json,
            metrics.as_dict() | {"per_label": each, "records": rows, "warnings": site.warnings},
            *warning_lines(site.warnings),
            *columns([["", "ACC", "BAC", "AUC", "mAP"], *table]),
            f"On {counted(rows, 'record')}. If these people trained the model, the figures flatter it.",
        )
        return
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
            **teachers,
        )
    facts = _facts(found, site.schema.labels) | {"records": rows, "warnings": site.warnings}
    report(json, facts, *warning_lines(site.warnings), *_lines(found, facts, site.schema.labels, bool(files)))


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
        f"Cross-validation over {counted(found.people, 'person', 'people')}, in {found.folds} folds",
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
        lines.append(f"{len(found.reasons)} of {found.folds} folds kept the old model. {found.reasons[0]}")
    return [*lines, f"Verdict: {found.verdict}. {_MEANINGS[found.verdict]}"]
