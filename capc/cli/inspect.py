"""`capc inspect`: show what was read from a table, and how."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from capc.cli.reading import Reading, reads_records
from capc.cli.shared import (
    Backbone,
    Data,
    Embed,
    Ignore,
    ImageSize,
    Json,
    Labels,
    Person,
    console,
    print_json,
    progress_bars,
    say,
)
from capc.data.options import Options
from capc.errors import InputError

if TYPE_CHECKING:
    from capc.data.dataset import Dataset

_FEATURES_SHOWN = 100
_GLANCE = 32  # the side at which images of mixed sizes are checked and counted


@reads_records
def inspect(
    data: Data = None,
    labels: Labels = None,
    person: Person = None,
    ignore: Ignore = None,
    backbone: Backbone = None,
    embed: Embed = None,
    image_size: ImageSize = None,
    schema: Annotated[Path | None, typer.Option(help="Check the table against this schema file.")] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            envvar="CAPC_CONFIG",
            help="Check it through this party's map, against its consortium's schema or --schema.",
        ),
    ] = None,
    cases: Annotated[bool, typer.Option("--cases", help="With a schema: expect no labels.")] = False,
    json: Json = False,
    *,
    reading: Reading,
) -> None:
    """Show what is read from a table, and how; or check it against a schema."""
    describes = any((labels, ignore, backbone, embed, image_size))
    # CAPC_CONFIG may be set for other commands, so a config alone does not override --labels.
    if schema or (config and data and not describes):
        from capc.cli.inspect_site import inspect_site

        if describes:
            raise InputError(
                "--schema names the labels and the features; leave out --labels, --ignore and the like"
            )
        if not data:
            raise InputError("name the table to check, as in: capc inspect records.csv --schema schema.toml")
        inspect_site(data, schema, config, person, Options(**reading), cases=cases, json=json)
        return

    from capc.data.features.pixels import NeedsImageSize
    from capc.data.load import load

    with progress_bars() as progress:
        read = partial(
            load,
            data or None,
            labels=labels,
            person=person,
            ignore=ignore,
            backbone=backbone,
            embed=embed,
            progress=progress,
            **reading,
        )
        try:
            dataset = read(image_size=image_size)
        except NeedsImageSize as error:
            if image_size:
                raise
            dataset = read(image_size=_GLANCE)
            note = f"The images were read at {_GLANCE}×{_GLANCE} here. Other commands will say: {error}"
            dataset = replace(dataset, notes=(*dataset.notes, note))
    summary = _summarise(dataset)
    if json:
        print_json(summary)
    else:
        _show(summary)


def _summarise(dataset: "Dataset") -> dict[str, Any]:
    features, embedding = dataset.features, dataset.embedding
    notes = list(dataset.notes)
    if not dataset.label_names:
        notes.append("No labels were named. Name them with --labels, such as 'dx_*' or a,b,c.")
    known = dataset.known
    unknown = dataset.y[:0].sum(axis=0) if known is None else (~known).sum(axis=0)
    return {
        "name": dataset.name,
        "rows": len(dataset),
        "people": len(set(dataset.person.tolist())),
        "features": dataset.kinds,
        "labels": dict(zip(dataset.label_names, dataset.y.sum(axis=0).tolist(), strict=True)),
        "class_column": dataset.class_column,
        "unknown": dict(zip(dataset.label_names, unknown.tolist(), strict=True)),
        "parts": {} if dataset.part is None else dict(Counter(dataset.part.tolist())),
        "backbone": embedding
        and embedding.backbone
        and {
            **embedding.backbone.model_dump(),
            "column": embedding.column,
            "width": embedding.vectors.shape[1],
        },
        "empty": {name: int(features[name].isna().sum()) for name in dataset.kinds},
        "distinct": {name: features[name].nunique() for name in dataset.kinds},
        "notes": notes,
    }


def _show(summary: dict[str, Any]) -> None:
    console.print(_plain(f"{summary['name']}: {summary['rows']:,} rows of {summary['people']:,} people"))
    if summary["parts"]:
        console.print(_plain(", ".join(f"{part}: {rows:,}" for part, rows in summary["parts"].items())))
    features = _table(words=["feature", "kind"], numbers=["distinct", "empty"])
    for name, kind in list(summary["features"].items())[:_FEATURES_SHOWN]:
        features.add_row(_plain(name), kind, f"{summary['distinct'][name]:,}", f"{summary['empty'][name]:,}")
    if summary["features"]:
        console.print("", features, sep="\n")
    if (more := len(summary["features"]) - _FEATURES_SHOWN) > 0:
        console.print(f"and {more:,} more features; --json lists all")
    if summary["labels"]:
        kind, count = ("class", "rows") if summary["class_column"] else ("label", "positives")
        gaps = any(summary["unknown"].values())
        labels = _table(words=[kind], numbers=[count, "share", *["unknown"] * gaps])
        for name, positives in summary["labels"].items():
            unknown = summary["unknown"][name]
            share = positives / max(1, summary["rows"] - unknown)
            labels.add_row(_plain(name), f"{positives:,}", f"{share:.1%}", *[f"{unknown:,}"] * gaps)
        console.print("", labels, sep="\n")
    if summary["notes"]:
        console.print()
    for note in summary["notes"]:
        say(f"note: {note}")


def _table(*, words: list[str], numbers: list[str]) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in words:
        table.add_column(title, overflow="fold")
    for title in numbers:
        table.add_column(title, justify="right")
    return table


def _plain(text: str) -> Text:
    """The user's text, which must act neither as rich markup nor as a terminal's control codes."""
    return Text("".join(character if character.isprintable() else "?" for character in text))
