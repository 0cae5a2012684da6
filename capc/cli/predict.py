"""`capc predict`: a model's scores and decisions for some cases."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from capc.cli.party.options import CONFIG, ConfigFile
from capc.cli.reading import Reading, reads_records
from capc.cli.shared import Json, Overwrite, report, warning_lines
from capc.data.options import Options
from capc.wording import counted

_ONLY_RANKS = (
    "A shared model by itself puts uncommon labels' risks far too low, so rank cases by their scores. "
    "For decisions, fit it to this site's records by `capc retrain --shared`."
)


@reads_records
def predict(
    model: Annotated[
        Path, Argument(help="A model from `capc retrain`, `learn`, `fetch`, `simulate` or `train-private`.")
    ],
    cases: Annotated[Path, Argument(help="The cases to score.")],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    overwrite: Overwrite = False,
    config: ConfigFile = CONFIG,
    json: Json = False,
    *,
    reading: Reading,
) -> None:
    """Score cases with a trained model. Nothing leaves this host."""
    from capc import prediction
    from capc.learn.saved import SavedStudent

    found = prediction.predict(
        model,
        cases,
        out,
        config=config,
        config_given=config != CONFIG,
        options=Options(**reading),
        overwrite=overwrite,
    )
    facts = {
        "out": str(out),
        "cases": found.cases,
        "left_empty": found.left_empty,
        "labels": found.model.schema.labels,
        "clipped": found.clipped,
        "warnings": found.warnings,
    }
    lines = [f"Scored {counted(found.cases, 'case')}; {counted(found.clipped, 'value')} had to be clipped."]
    if not found.model.schema.single_label:
        balanced = isinstance(found.model, SavedStudent)
        yes_means = "riskier than this site's average" if balanced else "likelier than not"
        lines.append(f"A 1 means {yes_means}, and is not a diagnosis.")
    if isinstance(found.model, prediction.SavedShared):
        lines.append(_ONLY_RANKS)
    report(json, facts, *warning_lines(found.warnings), *lines, f"Predictions: {out}")
