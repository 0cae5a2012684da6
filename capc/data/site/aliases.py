"""Read a cell that has several names by the one that the config or the schema knows."""

from dataclasses import replace

from capc.data.formats.aliases import AliasedColumn
from capc.data.parsing.codes import Vocabulary
from capc.data.parsing.labels import is_no, is_yes
from capc.data.site_map import SiteMap
from capc.data.table import Column, Table
from capc.data.text import fold
from capc.errors import InputError
from capc.schema import CategoryFeature, NumericFeature, Schema


def as_agreed(table: Table, name: str, column: Column, schema: Schema, site_map: SiteMap) -> Column:
    """Write each cell by the name that the config knows it by, or else the schema's `name` does."""
    if not isinstance(column, AliasedColumn):
        return column
    own = site_map.of(name)
    configured = Vocabulary([*own.codes, *own.missing, *own.test, *site_map.missing])
    feature = next((feature for feature in schema.features if feature.name == name), None)
    listed = feature.categories if isinstance(feature, CategoryFeature) else ()
    classes = schema.labels if feature is None and schema.single_label else ()
    known = Vocabulary([*listed, *classes])
    numeric = isinstance(feature, NumericFeature)
    yes_or_no = feature.bounds == (0, 1) if isinstance(feature, NumericFeature) else not (listed or classes)

    def named(aliases: tuple[str, ...]) -> str:
        return _first(aliases, configured) or _first(aliases, known)

    def choose(aliases: tuple[str, ...], number: str) -> str:
        if found := named(aliases):
            return found
        # Only a word will do: the code 1 may well be labelled "no".
        words = [word for word in aliases if word.isalpha() and (is_yes(fold(word)) or is_no(fold(word)))]
        if yes_or_no and words:
            return words[0]
        return number if numeric else aliases[0]

    texts = list(map(choose, column.aliases, column.numbers))
    if column.conflict:
        pairs = zip(texts, column.texts, strict=True)
        differ = [text != usual and bool(named((text,))) for text, usual in pairs]
        if len(rows := column.rows_where(differ)):
            raise InputError(f"{table.locate(column, rows)}: {column.conflict}")
    return replace(column, texts=texts)


def _first(aliases: tuple[str, ...], wanted: Vocabulary) -> str:
    return next((alias for alias in aliases if alias and wanted.find(alias) is not None), "")
