"""`capc export`: a model as ONNX, and a linear one as a table too."""

from pathlib import Path
from typing import Annotated

from typer import Option

from capc.cli.party.options import CONFIG, ConfigFile
from capc.cli.risks import ModelFile, Sensitivity, risk_facts, risk_lines
from capc.cli.shared import Json, Overwrite, report
from capc.errors import InputError
from capc.extras import require
from capc.files import ONNX, check_output, write_private
from capc.wording import counted

_OWN_PATIENTS = "No ε covers the records of this site that trained or calibrated it."


def export(
    model: ModelFile,
    out: Annotated[Path, Option(help="The file to write, such as model.onnx.")],
    sensitivity: Sensitivity = None,
    overwrite: Overwrite = False,
    config: ConfigFile = CONFIG,
    json: Json = False,
) -> None:
    """Write a model as ONNX, from raw values to risks. A linear one's coefficients go beside it, as CSV."""
    if out.suffix.lower() != ONNX:
        raise InputError(f"`out`: this command writes ONNX, so name the file {out.stem or 'model'}{ONNX}")
    require("onnx", extra="onnx", purpose="Writing an ONNX file")
    from capc.export.coefficients import as_table
    from capc.export.onnx_file import as_onnx
    from capc.prediction import Opened

    opened = Opened.at(model, config, config_given=config != CONFIG, sensitivity=sensitivity or ())
    saved, beside = opened.model, out.with_suffix(".coefficients.csv")
    if saved.risks_are == "absent":
        raise InputError(f"{model}: {saved.caveats[0]}")
    check_output(out, overwrite=overwrite, inputs=opened.inputs, onnx=True)
    check_output(beside, overwrite=overwrite, inputs=opened.inputs)
    content, table = as_onnx(saved), as_table(saved)
    write_private(out, content, onnx=True)
    if table:
        write_private(beside, table)
    else:
        # An earlier model's would pass for this one's.
        beside.unlink(missing_ok=True)
    features, labels = saved.schema.features, saved.schema.labels
    report(
        json,
        {"out": str(out), "coefficients": table and str(beside), "labels": labels} | risk_facts(saved),
        f"It takes {counted(len(features), 'feature')} in the schema's names and units, and gives the "
        f"risks of {counted(len(labels), 'label')}.",
        *risk_lines(saved, decides=False),
        *[_OWN_PATIENTS] * (saved.risks_are == "calibrated"),
        f"Coefficients: {beside}"
        if table
        else "The model is not linear in a table, so it has no coefficients.",
        f"Model: {out}",
    )
