"""From what a script passes as queries to the rows that a round takes."""

import math
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from typing import Any

import numpy as np

from capc.errors import InputError
from capc.models.architecture import Architecture
from capc.models.fixed_point import query_scale
from capc.models.layers import Digits
from capc.net.consortium import Task


def as_rows(x: Any, task: Task, *, empty: bool = False) -> np.ndarray:
    """Rows of floats, from an array, a tensor or what `choose_queries` gives. `empty` lets NaN through."""
    x = x.x if is_dataclass(x) and hasattr(x, "x") else x
    try:
        queries = np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x, np.float64)
    except (TypeError, ValueError):
        raise InputError("the queries must be an array of numbers") from None
    if queries.shape[1:] != task.input_shape and queries.shape != (0,):
        sizes = ", ".join(map(str, task.input_shape))
        raise InputError(f"the queries have the shape {queries.shape}, and need (rows, {sizes})")
    if not empty:
        refuse_empty(queries)
    return queries.reshape(len(queries), math.prod(task.input_shape))


def refuse_empty(queries: np.ndarray) -> None:
    if np.isnan(queries).any():
        raise InputError(
            f"query {np.argwhere(np.isnan(queries))[0, 0]} holds a NaN; fill in missing values first. "
            "Only trees can read one: a LocalConsortium needs all its teachers to be trees, and a "
            "connection's `ask` needs secret queries and `allow_empty`"
        )


def for_teachers(x: np.ndarray, task: Task) -> Callable[[Architecture], np.ndarray]:
    """The queries as each shape of teacher takes them. Any but trees read NaN as 0, a schema's empty cell.

    A refusal would come once the round has begun, and so tell the answerers that some query holds a NaN.
    """

    @cache
    def taken(scale: float, trees: bool) -> np.ndarray:
        return x if trees else np.where(np.isnan(x), 0, x * scale)

    return lambda each: taken(query_scale(each, task.input_bound), isinstance(each.encoding, Digits))
