"""`capc evaluate`: whether the teachers' labels helped, by cross-validation over a site's own people."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from capc.cli.party import querier_options as options
from capc.cli.party.options import CONFIG, ConfigFile, columns, report
from capc.cli.reading import Reading, reads_records
from capc.cli.shared import Json, progress_bars
from capc.cli.stopping import stoppable
from capc.data.options import Options
from capc.wording import MODELS, change, counted, interval, score

if TYPE_CHECKING:
    from capc.learn.comparison import Comparison

_MEANINGS = {
    "better": "The retrained model ranks this site's people better than its best model alone.",
    "worse": "Keep to this site's records: `capc retrain --alone` gives that model.",
    "cannot tell": "These people are too few, or the difference too small, to show a gain from the teachers.",
}


@reads_records
def evaluate(
    records: options.OwnRecords,
    labels_file: Annotated[list[Path], options.LABELS_FILE],
    more: options.MoreLabelsFiles = None,
    folds: Annotated[int, Option(min=2, max=100, help="Into how many parts the people are split.")] = 5,
    model: options.StudentModel = "linear",
    teacher_model: options.TeacherModel = "linear",
    shard_size: options.ShardSize = None,
    seed: options.Seed = 0,
    config: ConfigFile = CONFIG,
    json: Json = False,
    *,
    reading: Reading,
) -> None:
    """Tell whether the teachers' labels made this site's model better. This spends nothing."""
    from capc.party.querier.files import QuerierFiles
    from capc.party.querier.retraining import cross_validate

    site, files = QuerierFiles(config, Options(**reading)), [*labels_file, *(more or [])]
    teachers: dict[str, Any] = {"shard_size": shard_size, "teacher_model": teacher_model}
    with progress_bars() as bars, stoppable(bars) as progress:
        found, rows = cross_validate(
            site, records, files, model=model, folds=folds, seed=seed, progress=progress, **teachers
        )
    facts = _facts(found, site.schema.labels) | {"records": rows, "warnings": site.warnings}
    report(json, facts, *options.warning_lines(site.warnings), *_lines(found, facts, site.schema.labels))


def _facts(found: "Comparison", labels: Sequence[str]) -> dict[str, Any]:
    each = list(zip(labels, found.before.per_label, found.after.per_label, found.gain.per_label, strict=True))
    return {
        "verdict": found.verdict,
        **{name: getattr(found, name).as_dict() for name in ("before", "after", "control", "gain")},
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


def _lines(found: "Comparison", facts: dict[str, Any], labels: Sequence[str]) -> list[str]:
    from capc.learn.comparison import MIN_IN_CLASS

    models = [
        [name, *map(score, facts[name].values()), MODELS[name]] for name in ("before", "after", "control")
    ]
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
        f"Over the control: {change(found.over_control.mean)} ({interval(found.over_control)})",
    ]
    if skipped := facts["not_judged"]:
        why = f"under {MIN_IN_CLASS} people on one side are too few to tell"
        lines.append(f"Not judged, as {why}: {', '.join(skipped)}")
    if found.reasons:
        lines.append(f"{len(found.reasons)} of {found.folds} folds kept the old model. {found.reasons[0]}")
    return [*lines, f"Verdict: {found.verdict}. {_MEANINGS[found.verdict]}"]
