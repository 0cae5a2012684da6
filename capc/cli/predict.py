"""`capc predict`: a model's risks and decisions for some cases. `capc calibrate`: fit those to a site."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from capc.cli.party.options import CONFIG, ConfigFile
from capc.cli.reading import Reading, reads_records
from capc.cli.risks import Existing, ModelFile, Sensitivity, risk_facts, risk_lines
from capc.cli.shared import Json, Overwrite, report, warning_lines
from capc.data.options import Options
from capc.wording import counted

_TELLS = "The copy tells of these records' labels, and no ε covers that. Keep it at this site."


@reads_records
def predict(
    model: ModelFile,
    cases: Annotated[list[Path], Argument(help="The cases to score, in one file or several.")],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    sensitivity: Sensitivity = None,
    baseline: Existing = None,
    overwrite: Overwrite = False,
    config: ConfigFile = CONFIG,
    json: Json = False,
    *,
    reading: Reading,
) -> None:
    """Give each case its risks and decisions, by a trained model. Nothing leaves this host."""
    from capc import prediction

    found = prediction.predict(
        model,
        cases[0] if len(cases) == 1 else cases,
        out,
        config=config,
        config_given=config != CONFIG,
        options=Options(**reading),
        overwrite=overwrite,
        sensitivity=sensitivity or (),
        baseline=baseline or (),
    )
    facts = {
        "out": str(out),
        "cases": found.cases,
        "left_empty": found.left_empty,
        "labels": found.model.schema.labels,
        "clipped": found.clipped,
        "warnings": found.warnings,
    }
    report(
        json,
        facts | risk_facts(found.model),
        *warning_lines(found.warnings),
        f"Scored {counted(found.cases, 'case')}; {counted(found.clipped, 'value')} had to be clipped.",
        *risk_lines(found.model),
        f"Predictions: {out}",
    )


@reads_records
def calibrate(
    model: ModelFile,
    records: Annotated[Path, Argument(help="Labelled records that did not train the model.")],
    out: Annotated[Path, Option(help="The model file to write, such as calibrated.safetensors.")],
    sensitivity: Sensitivity = None,
    baseline: Existing = None,
    overwrite: Overwrite = False,
    config: ConfigFile = CONFIG,
    json: Json = False,
    *,
    reading: Reading,
) -> None:
    """Fit a model's risks and thresholds to some labelled records. Its scores stay. This spends nothing."""
    from capc import prediction

    opened = prediction.Opened.at(model, config, config_given=config != CONFIG, options=Options(**reading))
    fitted = prediction.calibrate(
        opened, records, out, sensitivity=sensitivity or (), baseline=baseline or (), overwrite=overwrite
    )
    warnings = opened.warnings + [_TELLS] * (not fitted.balanced)
    report(
        json,
        {"out": str(out), "records": fitted.calibration.records, "warnings": warnings} | risk_facts(fitted),
        *warning_lines(warnings),
        f"Calibrated on {counted(fitted.calibration.records, 'record')}.",
        *risk_lines(fitted),
        f"Model: {out}",
    )
