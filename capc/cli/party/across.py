"""`capc evaluate-across`: how good a model is on the people of all the other sites."""

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from capc.cli.party.jobs import DRY_RUN, job_lines, resumable
from capc.cli.party.options import CONFIG, Again, ConfigFile, DryRun, JobEpsilon
from capc.cli.shared import Json, columns, report, warning_lines
from capc.errors import InputError
from capc.files import user_path
from capc.wording import change, score

_OPTIMISTIC = (
    "If these people trained a model, as teachers or by gradients, its figures here are higher than new "
    "patients would give, by enough to pass for a gain. The intervals do not count that, and ε bounds it "
    "only loosely."
)
_MEANINGS = {
    "better": "The model ranks these sites' people better than the baseline does.",
    "worse": "The baseline ranks these sites' people better than the model does.",
    "cannot tell": "The people are too few, the noise too great, or the difference too small.",
}


def evaluate_across(
    model: Annotated[Path, Argument(help="A file from `capc retrain`, `capc learn` or `capc fetch`.")],
    epsilon: JobEpsilon,
    baseline: Annotated[Path | None, Option(help="A second model, from which the gain is measured.")] = None,
    reveal_model: Annotated[
        bool,
        Option("--reveal-model", help="Let every answerer see the models. No ε covers your own patients."),
    ] = False,
    scores_are: Annotated[
        str | None, Option(help="balanced or logits: how a score gives a risk. Default: by the model's kind.")
    ] = None,
    calibration: Annotated[
        bool, Option("--calibration", help="Also print each label's table of expected and observed risks.")
    ] = False,
    dry_run: DryRun = False,
    again: Again = False,
    config: ConfigFile = CONFIG,
    json: Json = False,
) -> None:
    """Measure a model's AUC, calibration and gain on all the other sites' people, from noisy sums."""
    from capc.learn.across_sites.evaluation import SCORES
    from capc.learn.saved import header_of
    from capc.learn.settings import check_choice
    from capc.party.querier.across import evaluate_saved
    from capc.party.querier.files import QuerierFiles
    from capc.prediction import load_saved

    if scores_are is not None:
        check_choice("`scores_are`", scores_are, SCORES)
    site, models = QuerierFiles(config), []
    for path in map(user_path, filter(None, (model, baseline))):
        header = header_of(path)
        models.append(load_saved(path, site.schema_of(header.get("student_schema") or header.get("schema"))))
        if not site.reads(models[-1].schema):
            raise InputError(f"{path} was trained under another schema; run `capc retrain` under this one")
        if models[-1].use.stack:
            raise InputError(
                f"{path} builds on this site's existing scores, which other sites do not have; "
                "give a model from `capc retrain` without its --baseline"
            )
    with resumable() as progress:
        facts = evaluate_saved(
            site,
            models[0],
            models[1] if baseline else None,
            epsilon,
            reveal_model=reveal_model,
            scores_are=scores_are,
            dry_run=dry_run,
            again=again,
            progress=progress,
        )
    lines = [] if dry_run else ["", *_lines(facts, calibration)]
    report(
        json, facts | {"caveats": [_OPTIMISTIC]}, *job_lines(facts), *([DRY_RUN] if dry_run else []), *lines
    )


def _lines(facts: dict[str, Any], calibration: bool) -> list[str]:
    lines, labels = [], facts["per_label"]
    if labels:
        shown = {"auc": ("AUC", score), "gain": ("gain", change)}
        shown["expected_over_observed"] = ("expected / observed", "{:.2f}".format)
        shown = {key: how for key, how in shown.items() if facts[key] is not None}
        rows = [
            [name, f"{own['positives']:,.0f}" if own is not facts else ""]
            + [_with_interval(own[key], form) for key, (_, form) in shown.items()]
            for name, own in [*labels.items(), ("mean", facts)]
        ]
        lines += columns([["label", "cases", *(title for title, _ in shown.values())], *rows])
        lines += ["", "In brackets are 95% intervals, of sampling and noise together."]
        lines.append(f"The risk is {facts['risk']}.")
    for name, own in labels.items() if calibration else ():
        rows = [
            [
                f"{row['people']:,.0f}",
                *(_with_interval(row[key], "{:.1%}".format) for key in row if key != "people"),
            ]
            for row in own["calibration"]
        ]
        lines += [
            "",
            f"{name}, from the lowest scores up",
            *columns([["people", "expected", "observed"], *rows]),
        ]
    lines += [""] * (calibration and bool(labels))
    for why in dict.fromkeys(facts["not_judged"].values()):
        names = (name for name, own in facts["not_judged"].items() if own == why)
        lines.append(f"Not judged, as {why}: {', '.join(names)}")
    if labels:
        lines.append(_OPTIMISTIC)
    lines += warning_lines(facts["warnings"])
    if (verdict := facts["verdict"]) and not facts["warnings"]:
        lines.append(f"Verdict: {verdict}. {_MEANINGS[verdict]}")
    return lines


def _with_interval(estimate: dict[str, float], form: Any) -> str:
    high = form(estimate["high"]) if math.isfinite(estimate["high"]) else "any"
    return f"{form(estimate['mean'])} ({form(estimate['low'])} to {high})"
