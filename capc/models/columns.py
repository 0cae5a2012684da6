"""The names of the columns that a model was fitted on. It reads its inputs by position alone."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from capc.errors import InputError
from capc.schema import Schema


def given_names(columns: Iterable[Any]) -> tuple[str, ...]:
    """Empty where a library has only numbered the columns."""
    columns = list(columns)
    numbered = (str(name).lower().removeprefix("column_") == str(at) for at, name in enumerate(columns))
    return (
        ()
        if all(numbered) or not any(isinstance(name, str) for name in columns)
        else tuple(map(str, columns))
    )


def check_fitted(fitted: Sequence[str] | None, schema: Schema | None) -> None:
    if schema and fitted and tuple(fitted) != schema.columns:
        raise InputError(
            "the model was fitted on other columns than the schema's, or in another order; "
            "fit it on capc.data.encode.encode(schema, features)"
        )


def check_one_order(fitted: Iterable[Sequence[str]]) -> None:
    """Every teacher gets the same query. Sites may name an input differently, but not move it."""
    first: dict[str, set[int]] = {}
    for names in fitted:
        own = defaultdict(set)
        for at, name in enumerate(names):
            own[fold_name(name)].add(at)
        for name, places in own.items():
            if first.setdefault(name, places) != places:
                raise InputError(
                    f"the teachers were fitted with the column {name!r} in different places; "
                    "fit them all on the same columns, in one order"
                )


def fold_name(name: str) -> str:
    return name.strip().casefold()
