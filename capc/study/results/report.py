"""A study's report: one HTML page that needs no other file and no network."""

from __future__ import annotations

import base64
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from capc.study.results import captions
from capc.study.results.default_views import varying
from capc.study.results.figures import draw, image
from capc.study.results.tables import TextTable
from capc.study.results.tidy import NO_GUARANTEE, CellResult
from capc.study.results.views import spelled
from capc.wording import counted

if TYPE_CHECKING:
    from capc.study.results.results import StudyResults


def render(results: StudyResults, tables: Sequence[TextTable], pictures: Mapping[str, bytes]) -> str:
    """`pictures` holds each figure's PNG, by name."""
    pages = Environment(
        loader=PackageLoader("capc"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"counted": counted, "spelled": spelled, "axis": captions.axis_name}
    records = [entry.record for entry in results.entries]
    figures = [
        (view, _uri(pictures[view.name]), _uri(image(draw(results.tidy, view, narrow=True), "png")))
        for view in results.figures
    ]
    return pages.get_template("study.html").render(
        results=results,
        tables=tables,
        figures=figures,
        seeds=sorted({entry.coordinates["seed"] for entry in results.entries}),
        plaintext=sum(record.engine == "plaintext" for record in records),
        unproven=sum(record.privacy == NO_GUARANTEE for record in records),
        labels_only=sum(record.privacy.startswith("labels only") for record in records),
        unprotected=sum(record.privacy == "none" for record in records),
        cells=_cells(results),
        settings=_values(record.settings for record in records),
        versions=_values(record.versions for record in records),
        data=Counter((record.data, record.data_sha256) for record in records),
    )


def _uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _values(mappings: Iterable[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Every value that each key takes."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for mapping in mappings:
        for key, value in mapping.items():
            found[key]["not set" if value is None else spelled(value)] = None
    return {key: list(values) for key, values in sorted(found.items())}


def _cells(results: StudyResults) -> TextTable:
    """How each setting ran, with its seeds on one row."""
    keys = varying(results.tidy)
    groups: dict[tuple[str, ...], list[CellResult]] = defaultdict(list)
    for entry in results.entries:
        record = entry.record
        privacy = record.privacy + " †" * (record.privacy == NO_GUARANTEE)
        privacy += ", no id" * bool(record.caveats and record.caveats.no_id)
        groups[(*(spelled(entry.coordinates[key]) for key in keys), record.engine, privacy)].append(entry)
    header, rows = [*map(captions.axis_name, keys), "ran on", "privacy"], [list(key) for key in groups]
    if any(entry.tuned for entry in results.entries):
        header.append("chosen on validation data")
        for row, entries in zip(rows, groups.values(), strict=True):
            tuned = _values(entry.tuned for entry in entries)
            row.append("; ".join(f"{key} = {' or '.join(values)}" for key, values in tuned.items()))
    rows = [[*row, str(len(entries))] for row, entries in zip(rows, groups.values(), strict=True)]
    notes = ["An ε covers the chosen run, and not the choosing."] * any(e.tuned for e in results.entries)
    return TextTable("Cells", [*header, "seeds"], rows, len(header), notes)
