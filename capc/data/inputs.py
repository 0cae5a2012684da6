"""A model's inputs from an array, a numpy file, or a table through the schema.

Named columns are put in the schema's order. Read by position, they would get wrong votes with no sign of it.
"""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from capc.data.formats.numpy_files import read_arrays
from capc.errors import InputError
from capc.files import user_path
from capc.models.columns import fold_name, given_names
from capc.schema import NumericFeature, Schema

_ENCODE = "pass capc.data.encode.encode(schema, table)"


def read_inputs(source: Any, input_shape: tuple[int, ...], schema: Schema | None = None) -> np.ndarray:
    """One or more rows of finite floats, not yet clipped."""
    name = "the calibration"
    if isinstance(source, str | PathLike):
        path = user_path(source)
        name = path.name
        source = _read_array(path) if path.suffix.lower() in (".npy", ".npz") else _read_table(path, schema)
    elif schema and hasattr(source, "columns"):
        # The order of the columns must not decide whether they count as encoded.
        encoded = sorted(map(str, source.columns)) == sorted(schema.columns)
        source = source[list(schema.columns)] if encoded else _read_table(source, schema)
    try:
        x = np.asarray(source.detach().cpu().float() if hasattr(source, "detach") else source)
    except (TypeError, ValueError):
        x = np.array(None)
    if x.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold an array of numbers")
    if x.shape[1:] != input_shape or not len(x):
        sizes = ", ".join(map(str, input_shape))
        raise InputError(f"{name} has the shape {x.shape}, and needs (rows, {sizes}) with one or more rows")
    if not np.isfinite(x).all():
        raise InputError(f"{name}: row {np.argwhere(~np.isfinite(x))[0, 0]} holds NaN or infinity; remove it")
    return x if x.dtype.kind == "f" else x.astype(np.float32)


def _read_array(path: Path) -> np.ndarray:
    arrays = read_arrays(path)
    if "x" in arrays or len(arrays) == 1:
        return arrays.get("x", next(iter(arrays.values())))
    raise InputError(f"{path.name} must hold one array, or name the inputs x")


def _read_table(source: Any, schema: Schema | None) -> np.ndarray:
    if schema is None:
        raise InputError(f"{source.name} is not a .npy or .npz file; a table needs `schema`")
    # These load pandas, which arrays do not need.
    from capc.data.encode import encode
    from capc.data.interpret import interpret
    from capc.data.parsing.selection import select
    from capc.data.sources import read_table

    table = read_table(source)
    columns = {column.name: column for column in table.columns}
    needed = []
    for feature in schema.features:
        column = columns[select(list(columns), [feature.name], option="`calibrate`", source=table.name)[0]]
        declared = "category" if feature.kind == "category" else column.declared
        needed.append(replace(column, name=feature.name, declared=declared))
    features = replace(table, columns=needed, labels=(), person=None, ignore=(), label_names=())
    return encode(schema, interpret(features, labels=None, person=None, ignore=()).features)


def in_order(x: Any, schema: Schema | None, fitted: Sequence[Sequence[str]] = ()) -> Any:
    """A table as an array, by the schema's names or else by one of the lists that teachers were `fitted` on.

    What has no names comes back as it is.
    """
    if (table := _named_columns(x)) is None:
        return x
    if orders := [schema.columns] if schema else fitted:
        fix = f"For raw values, {_ENCODE}" if schema else "Name them as the teachers' were named"
        table = _by_any(table, orders, fix)
    elif table.shape[1] > 1:
        warnings.warn(
            "the queries' columns are read by position, since neither a schema nor a teacher names the "
            "inputs; check their order, and pass an array",
            stacklevel=3,
        )
    try:
        queries = table.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError):
        raise InputError(f"the queries must be numbers; for raw values, {_ENCODE}") from None
    if schema:
        _refuse_raw_values(queries, schema)
    return queries


def _by_any(table: Any, orders: Sequence[Sequence[str]], fix: str) -> Any:
    problems = []
    for names in orders:
        try:
            return _by_name(table, names)
        except InputError as error:
            problems.append(error)
    raise InputError(f"the queries {problems[0]}. {fix}; an array is read by position")


def _named_columns(x: Any) -> Any:
    """`x` as a DataFrame if it names its columns, and else None.

    That covers pandas, Polars and Arrow tables, record arrays, a dict of columns, and rows that are
    dicts, Series or named tuples. One such row by itself is a table of one.
    """
    rows = x if isinstance(x, list | tuple) and not _is_named_row(x) else ()
    if not (_is_table(x) or _is_named_row(x) or any(map(_is_named_row, rows))):
        return None
    import pandas as pd  # arrays do not need it, and it is slow to load

    try:
        if isinstance(x, pd.DataFrame):
            table = x
        elif hasattr(x, "columns"):
            names = getattr(x, "column_names", None) or x.columns
            table = pd.DataFrame({name: x[name].to_numpy() for name in names})
        elif isinstance(x, Mapping) and all(map(pd.api.types.is_list_like, x.values())):
            table = pd.DataFrame(dict(x))
        elif _is_table(x):
            table = pd.DataFrame(x)
        else:
            table = pd.DataFrame(
                [row._asdict() if hasattr(row, "_asdict") else dict(row) for row in rows or [x]]
            )
    except (TypeError, ValueError, AttributeError):
        raise InputError("cannot read these named inputs as one table; pass a pandas DataFrame") from None
    return table if given_names(table.columns) else None


def _is_table(x: Any) -> bool:
    return hasattr(x, "columns") or bool(getattr(getattr(x, "dtype", None), "names", None))


def _is_named_row(x: Any) -> bool:
    return hasattr(x, "keys") or hasattr(x, "_asdict")


def _by_name(table: Any, names: Sequence[str]) -> Any:
    """These columns of a DataFrame, in this order. Case and outer spaces count only to tell two apart."""
    exact: dict[str, list[int]] = defaultdict(list)
    loose: dict[str, list[int]] = defaultdict(list)
    wanted = set(names)
    for at, name in enumerate(map(str, table.columns)):
        (exact[name] if name in wanted else loose[fold_name(name)]).append(at)
    # A category's name is a code, and codes that differ in case are different.
    found = [exact[name] or ([] if "=" in name else loose.pop(fold_name(name), [])) for name in names]
    for name, places in zip(names, found, strict=True):
        if len(places) != 1:
            raise InputError(f"have {len(places) or 'no'} column{'s' * bool(places)} named {name!r}")
    return table.iloc[:, [places[0] for places in found]]


def _refuse_raw_values(queries: np.ndarray, schema: Schema) -> None:
    """A numeric input has its feature's name, so only the values can show that nobody encoded them."""
    place = {name: at for at, name in enumerate(schema.columns)}
    for feature in schema.features:
        if isinstance(feature, NumericFeature):
            values, bound = queries[:, place[feature.name]], schema.input_bound
            raw = (abs(values) > bound) & (abs(values - feature.centre) <= bound * feature.scale)
            if 2 * raw.sum() > len(values):
                raise InputError(
                    f"the queries' column {feature.name!r} holds raw values, and teachers take the "
                    f"schema's encoded inputs; {_ENCODE}"
                )
