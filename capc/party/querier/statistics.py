"""`capc statistics`, as a job that is paid for once, and its files."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from capc.data.drafting import write_schema
from capc.errors import InputError
from capc.files import check_output, write_whole
from capc.learn.across_sites import summaries
from capc.party.querier.across import measured
from capc.party.querier.files import QuerierFiles
from capc.progress import Progress
from capc.schema import Schema
from capc.spreadsheets import as_csv
from capc.sums.asking import Sums


def statistics_into(
    out: Path | None,
    schema_out: Path | None,
    site: QuerierFiles,
    epsilon: float,
    *,
    dry_run: bool,
    again: bool,
    overwrite: bool,
    progress: Progress,
) -> dict[str, Any]:
    if schema_out and schema_out.suffix.lower() not in (".toml", ".json"):
        raise InputError(f"`schema_out` must end in .toml or .json; got {schema_out}")
    if out and schema_out and out.resolve() == schema_out.resolve():
        raise InputError("`out` and `schema_out` name one file; give each its own")
    for path, setting in ((out, "`out`"), (schema_out, "`schema_out`")):
        if path:
            check_output(path, overwrite=overwrite, inputs=site.inputs, setting=setting)

    def check(sums: Sums, rho: float) -> None:
        summaries.prepare(sums, sums.schema or site.schema, rho)

    def work(sums: Sums, rho: float) -> dict[str, Any]:
        found = summaries.statistics(sums, sums.schema or site.schema, rho, progress=progress).as_dict()
        # A job's own "people" are the declared ones.
        return {"head_count": found.pop("people"), **found}

    def write(facts: dict[str, Any]) -> None:
        drafted = Schema.model_validate(facts.pop("schema"))
        try:
            if schema_out:
                write_schema(drafted, schema_out)
            if out:
                write_whole(out, as_csv(("name", "figure", "category", "value", "error"), _rows(facts)))
        except InputError as error:
            kept = "The figures are kept, and the command then gives them for free"
            raise InputError(f"{error}. {kept}") from None

    facts = measured(
        site, "statistics", {}, epsilon, check, None if dry_run else work, again=again, write=write
    )
    if dry_run:
        return facts
    return facts | {"out": out and str(out), "schema_out": schema_out and str(schema_out)}


def _rows(facts: dict[str, Any]) -> Iterator[list[Any]]:
    def cells(noisy: dict[str, float]) -> list[float | None]:
        return [None if math.isnan(each) else each for each in (noisy["value"], noisy["error"])]

    yield [None, "people", None, *cells(facts["head_count"])]
    for kind in ("labels", "numbers", "categories"):
        for name, own in facts[kind].items():
            for category, share in own.get("shares", {}).items():
                yield [name, "share", category, *cells(share)]
            for figure in filter(own.__contains__, ("prevalence", "mean", "scale", "missing")):
                yield [name, figure, None, *cells(own[figure])]
