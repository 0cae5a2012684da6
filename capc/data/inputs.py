"""A model's inputs from a user's array, from a numpy file, or from a table through the schema."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from capc.data.formats.numpy_files import read_arrays
from capc.errors import InputError
from capc.files import user_path
from capc.schema import Schema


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
