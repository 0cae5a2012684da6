"""`capc predict`: a model's scores and decisions for some cases."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

from capc.cli.party.options import CONFIG, ConfigFile, report
from capc.cli.party.querier_options import Overwrite, warning_lines
from capc.cli.reading import Reading, reads_records
from capc.cli.shared import Json
from capc.data.options import Options
from capc.errors import InputError
from capc.wording import counted

if TYPE_CHECKING:
    import numpy as np

    from capc.data.site import SiteTable
    from capc.schema import Schema


@reads_records
def predict(
    model: Annotated[Path, Argument(help="A model from `capc retrain` or `capc train-private`.")],
    cases: Annotated[Path, Argument(help="The cases to score.")],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    overwrite: Overwrite = False,
    config: ConfigFile = CONFIG,
    json: Json = False,
    *,
    reading: Reading,
) -> None:
    """Score cases with a trained model. Nothing leaves this host."""
    from capc.data.site.gaps import Gaps
    from capc.files import check_output, write_private
    from capc.party.querier.files import ids_of
    from capc.spreadsheets import as_csv, unused

    scored = (_by_private if _is_private(model) else _by_student)(model, cases, config, Options(**reading))
    schema, table, gaps = scored.schema, scored.table, Gaps.of(scored.table, scored.schema)
    scores, warnings = scored.scores, [*scored.warnings, *gaps.warnings]
    scores[~gaps.usable] = float("nan")
    check_output(out, overwrite=overwrite, inputs=[model, cases, *scored.inputs])
    ids, taken = ids_of(table), schema.label_columns
    key, keys = ("row", range(1, len(scores) + 1)) if ids is None else ("id", ids)
    header = [
        unused(key, taken),
        *taken,
        *(unused(f"score: {label}", taken) for label in schema.labels),
    ]
    rows = ([each, *_cells(row, schema)] for each, row in zip(keys, scores, strict=True))
    if any(gaps.notes):
        header.append(unused("note", taken))
        rows = ([*row, note] for row, note in zip(rows, gaps.notes, strict=True))
    write_private(out, as_csv(header, rows))
    facts = {
        "out": str(out),
        "cases": (count := int(gaps.usable.sum())),
        "left_empty": len(scores) - count,
        "labels": schema.labels,
        "clipped": table.clipped,
        "warnings": warnings,
    }
    lines = [f"Scored {counted(count, 'case')}; {counted(table.clipped, 'value')} had to be clipped."]
    if not schema.single_label:
        lines.append(f"A 1 means {scored.yes_means}, and is not a diagnosis.")
    report(json, facts, *warning_lines(warnings), *lines, f"Predictions: {out}")


class _Scored(NamedTuple):
    schema: "Schema"
    table: "SiteTable"
    scores: "np.ndarray"
    yes_means: str
    inputs: list[Path]
    warnings: list[str]


def _is_private(model: Path) -> bool:
    """Without importing torch, which a student does not need."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(model, "np") as file:
            return (file.metadata() or {}).get("format") == "capc-label-dp"
    except OSError:
        raise InputError(f"cannot read the model {model}; check its name and permissions") from None
    except SafetensorError:
        raise InputError(f"{model} is not a capc model, or is damaged; get another copy") from None


def _by_student(model: Path, cases: Path, config: Path, options: Options) -> _Scored:
    from capc.party.querier.files import QuerierFiles
    from capc.party.querier.student_file import student_scores

    clinic = QuerierFiles(config, options)
    table = clinic.read(cases, labels=False)
    scores = student_scores(model, clinic.fingerprint, table.records.x)
    return _Scored(
        clinic.schema, table, scores, "riskier than this site's average", clinic.inputs, clinic.warnings
    )


def _by_private(model: Path, cases: Path, config: Path, options: Options) -> _Scored:
    """The file has its own schema. A party that shares it reads its exports through its map."""
    from capc.label_dp import load_model
    from capc.party.querier.files import QuerierFiles

    private, clinic = load_model(model), None
    if config != CONFIG:
        clinic = QuerierFiles(config, options)
    elif config.exists():
        # Nobody asked for this one, and it may belong to other work.
        with suppress(InputError):
            clinic = QuerierFiles(config, options)
    if clinic and clinic.schema == private.schema:
        table, warnings = clinic.read(cases, labels=False), clinic.warnings
    else:
        table = private.read(cases, options)
        warnings = [f"{cases.name}: {finding}" for finding in table.findings]
        if clinic:
            warnings.append(f"{config} was not used: the model has another schema")
    scores = private.scores(table.records.x)
    return _Scored(
        private.schema, table, scores, "likelier than not", clinic.inputs if clinic else [], warnings
    )


def _cells(row: "np.ndarray", schema: "Schema") -> list[Any]:
    """The decisions, then the scores. A NaN score leaves both empty."""
    scores = {
        label: score for label, score in zip(schema.labels, row.tolist(), strict=True) if score == score
    }
    rounded = [round(scores[label], 6) if label in scores else None for label in schema.labels]
    if schema.single_label:
        return [max(scores, key=scores.__getitem__, default=None), *rounded]
    return [*(int(scores[label] > 0) if label in scores else None for label in schema.labels), *rounded]
