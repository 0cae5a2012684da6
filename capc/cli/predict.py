"""`capc predict`: a model's scores and decisions for some cases."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from capc.cli.party_options import CONFIG, ConfigFile, report
from capc.cli.querier_options import Overwrite, warning_lines
from capc.cli.reading import Reading, reads_records
from capc.cli.shared import Json
from capc.data.options import Options
from capc.study.wording import counted

if TYPE_CHECKING:
    import numpy as np

    from capc.schema import Schema


@reads_records
def predict(
    model: Annotated[Path, Argument(help="A model from `capc retrain`.")],
    cases: Annotated[Path, Argument(help="The cases to score.")],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    overwrite: Overwrite = False,
    config: ConfigFile = CONFIG,
    json: Json = False,
    *,
    reading: Reading,
) -> None:
    """Score cases with this site's own model. Nothing leaves this host."""
    from capc.party.clinic import Clinic, ids_of
    from capc.party.outputs import check_output, unused, write_private
    from capc.party.student_file import student_scores
    from capc.spreadsheets import as_csv

    clinic = Clinic(config, Options(**reading))
    table, labels = clinic.read(cases, labels=False), clinic.schema.labels
    scores = student_scores(model, clinic.fingerprint, table.records.x)
    check_output(out, overwrite=overwrite, inputs=[model, *clinic.inputs])
    ids, taken = ids_of(table), clinic.schema.label_columns
    key, keys = ("row", range(1, len(scores) + 1)) if ids is None else ("id", ids)
    header = [
        unused(key, taken),
        *taken,
        *(unused(f"score: {label}", taken) for label in labels),
    ]
    rows = ([each, *_cells(row, clinic.schema)] for each, row in zip(keys, scores, strict=True))
    write_private(out, as_csv(header, rows))
    facts = {
        "out": str(out),
        "cases": len(scores),
        "labels": labels,
        "clipped": table.clipped,
        "warnings": clinic.warnings,
    }
    lines = [f"Scored {counted(len(scores), 'case')}; {counted(table.clipped, 'value')} had to be clipped."]
    if not clinic.schema.single_label:
        lines.append("A 1 means riskier than this site's average, and is not a diagnosis.")
    report(json, facts, *warning_lines(clinic.warnings), *lines, f"Predictions: {out}")


def _cells(row: "np.ndarray", schema: "Schema") -> list[Any]:
    """The decisions, then the scores. A NaN score leaves both empty."""
    scores = {
        label: score for label, score in zip(schema.labels, row.tolist(), strict=True) if score == score
    }
    rounded = [round(scores[label], 6) if label in scores else None for label in schema.labels]
    if schema.single_label:
        return [max(scores, key=scores.__getitem__, default=None), *rounded]
    return [*(int(scores[label] > 0) if label in scores else None for label in schema.labels), *rounded]
