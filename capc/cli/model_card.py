"""`capc model-card`: one page on a model, for an ethics board."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from capc.cli.party.options import CONFIG, ConfigFile
from capc.cli.reading import Reading, reads_records
from capc.cli.risks import Existing, ModelFile, Sensitivity
from capc.cli.shared import Json, Overwrite, report, warning_lines
from capc.data.options import Options
from capc.errors import InputError
from capc.files import check_output, user_path, write_private
from capc.wording import counted


@reads_records
def model_card(
    model: ModelFile,
    records: Annotated[Path, Argument(help="Labelled records that did not train the model.")],
    out: Annotated[Path, Option(help="The HTML file to write, such as card.html.")],
    by: Annotated[
        list[str] | None,
        Option(help="A column for subgroups, or one with its cuts: age=40,60. Default: age, sex, ethnicity."),
    ] = None,
    labels: Annotated[list[str] | None, Option(help="Only these labels: a,b, or a pattern.")] = None,
    title: Annotated[str | None, Option(help="The card's heading. Default: the model's file.")] = None,
    use: Annotated[str, Option(help="What the model is meant for, in your own words.")] = "",
    sensitivity: Sensitivity = None,
    baseline: Existing = None,
    overwrite: Overwrite = False,
    config: ConfigFile = CONFIG,
    json: Json = False,
    *,
    reading: Reading,
) -> None:
    """Write a model card: data, rounds, ε, ROC, calibration and subgroups. This spends nothing."""
    if (out := user_path(out)).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"`out`: a card is a web page, so its name must end in .html; got {out.name!r}")
    from capc.model_card.card import Card, percent
    from capc.model_card.page import render
    from capc.prediction import Opened

    check_output(out, overwrite=overwrite)
    opened = Opened.at(
        model,
        config,
        config_given=config != CONFIG,
        options=Options(**reading),
        sensitivity=sensitivity or (),
    )
    card = Card.of(
        model,
        opened,
        records,
        by=by or (),
        labels=labels or (),
        baseline=baseline or (),
        title=title,
        use=use,
    )
    if sensitivity:
        card.notes.append(
            f"The thresholds are those of --sensitivity {' --sensitivity '.join(sensitivity)}, which the "
            "model's file does not hold. Its decisions match this card only when it is used with the same."
        )
    check_output(out, overwrite=overwrite, inputs=opened.inputs)
    write_private(out, render(card).encode(errors="replace"))
    lines = warning_lines([*opened.warnings, *card.caveats])
    lines.append(f"Judged {counted(len(card.judged), 'label')} on {card.judged_on}.")
    for each in card.uneven:
        gap = each.gaps[0]
        caught = (
            f"{percent(group.sensitivity.value)} for {group.name}"
            for group in (gap.worst, gap.best)
            if group.sensitivity
        )
        lines.append(f"Uneven sensitivity of {each.label}, by {gap.by}: {', and '.join(caught)}")
    report(json, card.as_dict() | {"out": str(out), "warnings": opened.warnings}, *lines, f"Card: {out}")
