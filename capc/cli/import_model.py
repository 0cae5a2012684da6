"""`capc import`: turn a hospital's own model into a model file."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from capc.cli.shared import Json, Overwrite, print_json, say
from capc.errors import InputError
from capc.files import check_output, user_path

_STALE_RECORDS = (
    "this site also keeps records for sums, and those are unchanged. If its people have changed, run "
    "`capc train DATA --records-only` too"
)
_WHY_SHARD = (
    "ε holds only if no person's records reach two teachers of a site, so say whose records this model saw: "
    "--shard 3/50 for the third of `capc shard --teachers 50`, or --shard all for the whole site, "
    "which makes it that site's only teacher"
)


def import_model(
    model: Annotated[
        str,
        typer.Argument(help="An ONNX file, or file.py:name: your code that gives a module or a classifier."),
    ],
    out: Annotated[Path, typer.Option(help="The model file to write.")],
    shard: Annotated[str | None, typer.Option(help="Whose records it saw: 3/50, or all. Required.")] = None,
    weights: Annotated[Path | None, typer.Option(help="A safetensors file to load into the module.")] = None,
    schema: Annotated[Path | None, typer.Option(help="The consortium's schema.json.")] = None,
    input_shape: Annotated[
        str | None, typer.Option(help="With no schema: one input's shape, as 3,224,224.")
    ] = None,
    input_bound: Annotated[
        float | None, typer.Option(help="With no schema: inputs lie within ± this.")
    ] = None,
    labels: Annotated[str | None, typer.Option(help="With no schema: the labels in order, as a,b,c.")] = None,
    calibrate: Annotated[
        Path | None, typer.Option(help="Public inputs: .npy, .npz, or with --schema a CSV file.")
    ] = None,
    trees: Annotated[
        int | None, typer.Option(help="How many trees others see. Default: the model's setting.")
    ] = None,
    depth: Annotated[
        int | None, typer.Option(help="The depth of each tree that others see. Default: the model's setting.")
    ] = None,
    zero_is_empty: Annotated[
        bool, typer.Option("--zero-is-empty", help="Trees take 0, a schema's empty cell, for their NaN.")
    ] = False,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Turn your own model into a teacher's model file."""
    from capc.learn.teachers import importing
    from capc.party.config import RECORDS

    # A model in a Python file is named as file.py:name.
    given = (model, str(model).rpartition(":")[0], weights, schema, calibrate)
    check_output(user_path(out), overwrite=overwrite, inputs=[user_path(each) for each in given if each])
    imported = importing.import_model(
        model,
        shard=shard or _ask_shard(json),
        schema=schema,
        input_shape=None if input_shape is None else _shape(input_shape),
        input_bound=input_bound,
        labels=None if labels is None else [name.strip() for name in labels.split(",") if name.strip()],
        weights=weights,
        calibration=calibrate,
        trees=trees,
        depth=depth,
        zero_is_empty=zero_is_empty,
    )
    imported.save(out, overwrite=overwrite)
    report = imported.as_dict() | {"out": str(out)}
    if user_path(out).with_name(RECORDS).exists():
        report["notes"] = [*report["notes"], _STALE_RECORDS]
    if json:
        print_json(report)
    else:
        _show(report, made_up=calibrate is None)


def _ask_shard(json: bool) -> str:
    if json or not (sys.stdin and sys.stdin.isatty()):
        raise InputError(_WHY_SHARD)
    try:
        return typer.prompt(
            "Which shard did this model see (such as 3/50, or all for the whole site)", err=True
        ).strip()
    except typer.Abort:
        raise InputError(_WHY_SHARD) from None


def _shape(text: str) -> list[int]:
    sizes = re.split(r"\s*[,x×]\s*|\s+", text.strip("()[], "))
    if not all(re.fullmatch(r"[0-9]{1,9}", size) for size in sizes):
        raise InputError(f"--input-shape must be one input's sizes, such as 3,224,224; got {text!r}")
    return list(map(int, sizes))


def _show(report: dict[str, Any], *, made_up: bool) -> None:
    shape = "×".join(map(str, report["input_shape"]))
    say(f"Wrote {report['out']}: shard {report['shard']}, {shape} inputs, {report['outputs']} logits")
    say("layers     " + ", ".join(f"{count} {kind}" for kind, count in report["layers"].items()))
    if report["range"] == "proven":
        say("range      proven for every query within the bound")
    else:
        say(f"range      calibrated, with room for {report['margin']} times the largest value seen;")
        say("           a query beyond that gets a wrong vote, and never costs more ε")
    say(
        f"agreement  {report['agreement']:.2%} of decisions on {report['samples']:,} "
        f"{'made-up' if made_up else 'calibration'} inputs; largest logit error {report['logit_error']:.1e}"
    )
    for note in report["notes"]:
        say(f"note: {note}")
