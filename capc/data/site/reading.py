"""Read a site's own export through its map, as records under the consortium's schema."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from capc.data.encode import encode
from capc.data.features.embedding import Embedding, EmbeddingRequest, embed_column
from capc.data.features.pixels import read_pixels
from capc.data.options import Options
from capc.data.parsing.label_lists import spread
from capc.data.parsing.people import hash_ids, hash_rows, refuse_rounded_ids
from capc.data.parsing.selection import named, suggest
from capc.data.records import Records
from capc.data.site.aliases import as_agreed
from capc.data.site.columns import ColumnReader
from capc.data.site.findings import MIN_TO_JUDGE, Finding, beyond_bounds
from capc.data.site_map import SiteMap, setting
from capc.data.sources import read_table
from capc.data.table import Column, Table
from capc.data.text import fold, tidy
from capc.errors import InputError
from capc.progress import silent
from capc.schema import CategoryFeature, EmbeddedFeature, NumericFeature, Schema

_LEADING = 3  # the columns in which a spreadsheet names a row
_STATISTIC = r"(?:average|(?:sub)?total|avg|mean|median)s?"
_SUMMARY = re.compile(
    r"(?!above |below )(?:\S+ ){0,2}(?:average|(?:sub)?total)s?|(?:average|avg|mean|median)s?(?: \S+){0,2}"
    rf"|(?:(?:grand|group|overall|column|cohort) )?{_STATISTIC}(?: ?/ ?{_STATISTIC})?"
    r"(?: ?\(.*| (?:of|for|all|n|count|patients|cases)\b.*)?"
    r"|sum|summary|overall|minimum|maximum|variance|(?:st|std|standard)\.? ?(?:dev|deviation)"
    r"|mittelwert|durchschnitt|summe|gesamt|moyenne|promedio|итого|среднее|合計|平均"
)
# This counts only where a row has no id of its own, since "Total knee replacement" may be a person's.
_TOTAL = re.compile(r"totals?(?: \S+){1,2}")


@dataclass(frozen=True, eq=False)
class SiteTable:
    name: str
    records: Records
    ids: list[str] = field(repr=False)
    """One for each row: the text in the id column, or else its line."""
    has_ids: bool
    clipped: int
    """How many values lay beyond their feature's bounds, or beyond those of a model's input."""
    findings: tuple[Finding, ...] = field(repr=False)
    columns: dict[str, str] = field(repr=False)
    """The site's column for each of the schema's names that has one."""
    missing: NDArray[np.bool_] = field(repr=False, default_factory=lambda: np.empty((0, 0), bool))
    """(rows, the schema's features): where a feature has no usable value."""
    is_summary: NDArray[np.bool_] = field(repr=False, default_factory=lambda: np.empty(0, bool))
    """The rows that are a spreadsheet's averages or totals, and no record."""

    def refuse_if_unfit(self) -> None:
        if blocking := [str(finding) for finding in self.findings if finding.blocking]:
            raise InputError("\n  ".join([f"{self.name} does not fit the schema:", *blocking]))


def read_site(
    source: Any,
    schema: Schema,
    site_map: SiteMap | None = None,
    *,
    labels: bool,
    strict: bool = True,
    options: Options | None = None,
) -> SiteTable:
    """Read records, or with `labels=False` cases, whose labels are then all unknown.

    An absent column or a likely wrong unit is an InputError; with `strict=False`, only a finding.
    Where the map names no person, a row's id stands for one, or else its features do.

    A row's values follow from that row, the header, the schema and the map. Other people's rows can have the
    file refused, and nothing more.
    """
    site_map = site_map or SiteMap()
    site_map.check(schema)
    table = read_table(
        source, replace(site_map.reading(options), expected=_expected(schema, site_map, labels))
    )
    if labels and not schema.single_label:
        table = _spread_lists(table, schema, site_map)
    findings = [Finding("note", "", note) for note in table.notes]
    columns = _find_columns(table, schema, site_map, labels, findings)
    columns = {name: as_agreed(table, name, column, schema, site_map) for name, column in columns.items()}
    reader = ColumnReader(table, site_map, findings)

    features, embedding = _read_features(table, schema, site_map, columns, reader)
    if len(features) >= MIN_TO_JUDGE:
        empty = [name for name in features if name in columns and features[name].isna().all()]
        findings += [Finding("empty", str(name), "no row has a value") for name in empty]
    y, known = _read_labels(len(features), schema, site_map, columns, reader)
    if labels and not schema.single_label:
        findings += [
            Finding("empty", name, "no row has this label. If you do not record it, list it in data.lacks")
            for name, own in zip(schema.labels, known.T, strict=True)
            if name in columns and not own.any()
        ]

    person = _column(table, site_map.person or table.person)
    if site_map.person and not person and labels:
        findings.append(Finding("absent", "person", _absent(table, site_map.person), blocking=True))
    ids = _column(table, site_map.id)
    if site_map.id and not ids and not labels:
        findings.append(Finding("absent", "id", f"{_absent(table, site_map.id)} Rows go by their line."))
    if ids and not labels:
        refuse_rounded_ids(table, ids)
    if person and labels:
        people, nameless = hash_ids(table, person), None
    else:
        content = hash_rows(features)
        people = hash_ids(table, ids, content) if ids and labels else content
        nameless = people == content
    missing = features.isna().to_numpy()
    own = [columns[each.name].name if each.name in columns else "" for each in schema.features]
    is_summary = _summary_rows(
        table,
        ids or person,
        own,
        [columns[name].name for name in schema.label_columns if name in columns],
        missing,
    )
    if len(rows := np.flatnonzero(is_summary & known.any(axis=1))):
        where = table.locate(ids or person or table.columns[0], rows)
        message = f"{where}: this looks like a row of averages or totals, which everyone sways. Remove it"
        findings.append(Finding("note", "", message, blocking=True))
    read = SiteTable(
        table.name,
        Records(encode(schema, features, embedding), y, people, None if known.all() else known, nameless),
        [ids.texts[code].strip() for code in ids.codes] if ids else list(map(str, table.positions.tolist())),
        ids is not None,
        _count_clipped(schema, features[~is_summary]),
        tuple(sorted(findings, key=lambda finding: not finding.blocking)),
        {name: column.name for name, column in columns.items()},
        missing,
        is_summary,
    )
    if strict:
        read.refuse_if_unfit()
    return read


def _expected(schema: Schema, site_map: SiteMap, labels: bool) -> tuple[str, ...]:
    """The columns that a file must have."""
    names = [feature.name for feature in schema.features if not site_map.of(feature.name).absent]
    if labels and not site_map.labels:
        names += [name for name in schema.label_columns if name not in site_map.lacks]
    own = [site_map.of(name).column or name for name in names]
    return tuple(map(tidy, own + [name for name in (site_map.person, site_map.labels) if name and labels]))


def _summary_rows(
    table: Table, ids: Column | None, read: list[str], labels: list[str], missing: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """A spreadsheet writes "Average" or "Total" in place of the id, or in a column of text."""

    def named_in(column: Column) -> NDArray[np.bool_]:
        texts = [
            fold(text).strip("(*").rstrip(":.)* ") if text.lstrip(" (*")[:1].isalpha() else ""
            for text in column.texts
        ]
        once = (np.bincount(column.codes % len(texts), minlength=len(texts)) == 1) | (column is ids)
        found = np.array(
            [bool(_SUMMARY.fullmatch(text) or (ids and _TOTAL.fullmatch(text))) for text in texts]
        )
        # "Average" may be a rating, which many rows have, unless the column's other cells look like ids.
        if not (found.any() and once[~found].all() and _numbered(column.texts, found)):
            found &= once
        # Max is a name, unless there is another such row, or every other id has a digit.
        doubtful = np.array([text in ("min", "max", "sd", "std", "n", "count") for text in texts])
        if doubtful.any() and (found.any() or (column is ids and _numbered(column.texts, doubtful))):
            found |= once & doubtful
        return found[column.codes]

    found = np.zeros(len(table.positions), bool)
    for column in table.columns[:_LEADING]:
        if column is not ids and column.declared != "numeric" and column.name not in labels:
            # In a feature, the word counts only where it is no category of the schema's.
            found |= named_in(column) & (missing[:, read.index(column.name)] if column.name in read else True)
    if ids is None:
        return found
    return named_in(ids) | (found & np.array([not text.strip() for text in ids.texts])[ids.codes])


def _numbered(ids: list[str], but: NDArray[np.bool_]) -> bool:
    return not but.all() and all(skip or re.search(r"\d", text) for text, skip in zip(ids, but, strict=True))


def _spread_lists(table: Table, schema: Schema, site_map: SiteMap) -> Table:
    """A column of lists says no to each of the schema's labels that a cell does not name."""
    lists = (column for column in table.columns if column.lists and (column.name,) == table.labels)
    if (column := _column(table, site_map.labels) or next(lists, None)) is None:
        if site_map.labels and not table.labels:
            raise InputError(f"data.labels: {_absent(table, site_map.labels)}")
        return table
    own = tuple(site_map.of(name).column or name for name in schema.labels)
    return spread(table, column, expected=own)


def _column(table: Table, name: str | None) -> Column | None:
    by_name = {column.name: column for column in table.columns}
    found = named(list(by_name), tidy(name)) if name else []
    if len(found) > 1:
        raise InputError(f"{table.name}: {name!r} could be any of {found}. Spell it exactly in [data].")
    return by_name[found[0]] if found else None


def _absent(table: Table, name: str) -> str:
    return f"{table.name} has no column {name!r}. {suggest([c.name for c in table.columns], name)}"


def _find_columns(
    table: Table, schema: Schema, site_map: SiteMap, labels: bool, findings: list[Finding]
) -> dict[str, Column]:
    wanted = [feature.name for feature in schema.features if not site_map.of(feature.name).absent]
    asked = [name for name in schema.label_columns if labels and name not in site_map.lacks]
    spelled = {name for name in wanted + asked if not site_map.of(name).column}
    columns: dict[str, Column] = {}
    for name in wanted + asked:
        own = site_map.of(name).column or name
        column = _column(table, own)
        if column is None and table.omitted is not None and re.fullmatch(r"feature_\d+", own):
            # A sparse file lacks the features that are zero in every row.
            column = Column(own, [table.omitted], np.zeros(len(table.positions), int), "numeric")
        # The labels 137L. and 137l. are two, so one's column is never the other's.
        if column is None or (name in spelled and column.name in spelled - {name}):
            rename = setting(name, 'column = "..."')
            lack = "list it in data.lacks" if name in asked else "set `absent = true` there"
            message = f"{_absent(table, own)} Set {rename}"
            if not (schema.single_label and name in asked):
                message += f", or, if you do not record it, {lack}"
            findings.append(Finding("absent", name, message, blocking=True))
        elif twin := next((other for other, taken in columns.items() if taken is column), None):
            # One column of diagnoses may give several labels, by its codes.
            if twin in wanted:
                raise InputError(f"data.columns: {twin!r} and {name!r} both read the column {column.name!r}")
            columns[name] = column
        else:
            columns[name] = column
    return columns


def _read_features(
    table: Table, schema: Schema, site_map: SiteMap, columns: dict[str, Column], reader: ColumnReader
) -> tuple[pd.DataFrame, Embedding | None]:
    present = [(feature, columns[feature.name]) for feature in schema.features if feature.name in columns]
    values: dict[str, Any] = {f.name: np.full(len(table.positions), np.nan) for f in schema.features}
    values |= reader.numbers(
        [(f, c) for f, c in present if isinstance(f, NumericFeature)], schema.input_bound
    )
    for feature, column in present:
        if isinstance(feature, CategoryFeature):
            values[feature.name] = reader.categories(feature.name, column, feature.categories)
    embedding = None
    if embedded := schema.embedded:
        if embedded.name not in columns:
            raise InputError(_absent(table, site_map.of(embedded.name).column or embedded.name))
        values[embedded.name], embedding = _embed(table, embedded, columns[embedded.name], site_map)
    if pixels := schema.pixels:
        if pixels.name not in columns:
            raise InputError(_absent(table, site_map.of(pixels.name).column or pixels.name))
        values[pixels.name], read = read_pixels(table, columns[pixels.name], pixels.shape[1:], silent)
        embedding = replace(read, column=pixels.name)
    return pd.DataFrame(values), embedding


def _embed(
    table: Table, feature: EmbeddedFeature, column: Column, site_map: SiteMap
) -> tuple[pd.Categorical, Embedding]:
    from capc.backbones.backbone import Backbone

    agreed = feature.backbone
    name = f"{agreed.name}@{agreed.revision}" if agreed.revision else agreed.name
    backbone = Backbone(site_map.backbone or name, image_size=agreed.image_size, recipe=agreed.recipe)
    digests, embedding = embed_column(
        table, column, EmbeddingRequest(backbone, column.name, len(feature.axes), silent)
    )
    return digests, replace(embedding, column=feature.name)


def _read_labels(
    rows: int, schema: Schema, site_map: SiteMap, columns: dict[str, Column], reader: ColumnReader
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    y, known = np.zeros((2, rows, len(schema.labels)), bool)
    for at, name in enumerate(schema.label_columns):
        if name in columns and schema.single_label:
            classes = np.asarray(reader.categories(name, columns[name], schema.labels).codes)[:, None]
            y[:], known[:] = classes == np.arange(len(schema.labels)), classes >= 0
        elif name in columns:
            y[:, at], known[:, at] = reader.label(name, columns[name])
    known &= np.array([name not in site_map.lacks for name in schema.labels])
    return y & known, known


def _count_clipped(schema: Schema, features: pd.DataFrame) -> int:
    count = 0
    for feature in schema.features:
        if isinstance(feature, NumericFeature):
            values = features[feature.name].to_numpy(np.float64)
            far = np.abs(values - feature.centre) > schema.input_bound * feature.scale
            count += int((far | beyond_bounds(feature, values, schema.input_bound)).sum())
    return count
