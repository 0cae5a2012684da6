"""What is read from a source, and whether a site's export fits a schema."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from capc.data.dataset import Dataset
from capc.data.features.pixels import NeedsImageSize
from capc.data.load import load
from capc.data.options import Options
from capc.data.records import Records
from capc.data.site import Finding, SiteMap, SiteTable, read_site
from capc.data.site.events import site_risks
from capc.schema import Schema
from capc.wording import counted

_PREVIEW_SIZE = 32  # the side at which images of mixed sizes are checked and counted


def describe(source: Any, image_size: int | None = None, **loading: Any) -> dict[str, Any]:
    """Count what `load` reads. Images of mixed sizes are a note here, and not an error."""
    try:
        return _summarise(load(source, image_size=image_size, **loading))
    except NeedsImageSize as error:
        if image_size:
            raise
        dataset = load(source, image_size=_PREVIEW_SIZE, **loading)
        note = (
            f"The images were read at {_PREVIEW_SIZE}×{_PREVIEW_SIZE} here. Other commands will say: {error}"
        )
        return _summarise(replace(dataset, notes=(*dataset.notes, note)))


def check_fit(
    data: list[Path], schema: Schema, site_map: SiteMap, options: Options, *, labels: bool
) -> tuple[dict[str, Any], Sequence[Finding]]:
    """Count what the schema reads of an export, with its findings. A misfit is reported, not raised."""
    table = read_site(data, schema, site_map, labels=labels, strict=False, options=options)
    records, names = table.records, schema.labels if labels else ()
    problems = sum(finding.blocking for finding in table.findings)
    facts = {
        "name": table.name,
        "rows": len(records),
        "people": len(set(records.person.tolist())),
        "features": {feature.name: feature.kind for feature in schema.features},
        "labels": dict(zip(names, records.y.sum(axis=0).tolist(), strict=False)),
        "unknown": dict(zip(names, (~records.known_cells).sum(axis=0).tolist(), strict=False)),
        "columns": table.columns,
        "derived": {name: _effect(name, table) for name in table.recipes},
        "risks": _risks(records, schema) if labels else {},
        "clipped": table.clipped,
        "findings": [asdict(finding) for finding in table.findings],
        "fits": not problems,
    }
    if problems:
        facts["error"] = f"{table.name} does not fit the schema: mend {counted(problems, 'problem')}"
    return facts, table.findings


def _effect(name: str, table: SiteTable) -> dict[str, Any]:
    """What the map's lines made of one name, so that a wrong line shows."""
    counts = {}
    effect: dict[str, Any] = {"from": table.recipes[name]}
    if name in table.made:
        values = table.made[name].dropna()
        numeric = values.dtype.kind == "f"
        if numeric and len(values) and values.isin((0, 1)).all():
            counts = {"yes": int(values.sum()), "no": int((values == 0).sum())}
        elif numeric and len(values):
            counts = {"filled": len(values)}
            effect["range"] = [float(values.min()), float(values.median()), float(values.max())]
        else:
            counts = {str(each): int(count) for each, count in values.value_counts().items()}
        counts["empty"] = len(table.made) - len(values)
    return effect | {"counts": counts | {what: n for (own, what), n in table.counts.items() if own == name}}


def _risks(records: Records, schema: Schema) -> dict[str, float | None]:
    """The site's own risk by each horizon of a chain, to hold against its Kaplan-Meier curve."""
    risks = site_risks(records, schema)
    return {
        label: None if np.isnan(risk) else risk
        for label, risk in zip(schema.labels, risks.tolist(), strict=True)
        if label in schema.chained
    }


def _summarise(dataset: Dataset) -> dict[str, Any]:
    features, embedding = dataset.features, dataset.embedding
    notes = list(dataset.notes)
    if not dataset.label_names:
        notes.append("No labels were named. Name them with `labels`, such as 'dx_*' or a,b,c.")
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
