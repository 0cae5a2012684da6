"""The flags and the lines that the commands share which make or use a model's risks."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from capc.cli.shared import columns

if TYPE_CHECKING:
    from capc.learn.saved import SavedModel

ModelFile = Annotated[
    Path, Argument(help="A model from `capc retrain`, `learn`, `fetch`, `simulate` or `train-private`.")
]
Sensitivity = Annotated[
    list[str] | None,
    Option(help="Set the threshold to catch this share of the cases: 0.9, or LABEL=0.9. It may be repeated."),
]
Existing = Annotated[
    list[str] | None,
    Option(
        "--baseline",
        help="An existing model's scores: a column, LABEL=COLUMN, a pattern such as 'old_*', or a CSV file.",
    ),
]


def risk_facts(model: "SavedModel") -> dict[str, Any]:
    stack, labels = model.use.stack, model.schema.labels
    return {
        "risks": model.risks_are,
        "thresholds": dict(zip(labels, model.thresholds.tolist(), strict=True)),
        "sensitivity": model.use.sensitivity,
        "builds_on": {label: name for label, name in zip(labels, stack.names, strict=True) if name}
        if stack
        else {},
        "caveats": model.caveats,
    }


def risk_lines(model: "SavedModel", *, decides: bool = True) -> list[str]:
    facts, aims, lines = risk_facts(model), model.use.sensitivity, []
    if used := sorted({*facts["builds_on"].values()}):
        lines.append(f"It builds on the existing scores, which cases give as {', '.join(map(repr, used))}.")
    if aims:
        rows = [
            [label, f"{risk:.2%}", f"{aims[label]:.0%}"]
            for label, risk in facts["thresholds"].items()
            if label in aims and not math.isnan(risk)
        ]
        lines += columns([["label", "flagged from a risk of", "to catch"], *rows])
    if decides and not model.schema.single_label and len(aims) < len(model.schema.labels):
        means = "riskier than this site's average" if model.balanced else "likelier than not by its score"
        hint = " `sensitivity` sets another threshold." * (model.risks_are == "calibrated" and not aims)
        lines.append(f"{'Elsewhere, a' if aims else 'A'} 1 means {means}, and is not a diagnosis.{hint}")
    return [*lines, *model.caveats]
