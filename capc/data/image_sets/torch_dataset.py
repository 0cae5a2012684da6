"""Read a torch Dataset of (x, y) pairs, once through."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from capc.data.image_sets.arrays import labelled
from capc.data.image_sets.columns import image_column
from capc.data.memory import check_room
from capc.data.options import Options
from capc.data.table import Table, from_frame
from capc.errors import InputError

_PHASE = "reading of the Dataset"


def is_torch_dataset(source: object) -> bool:
    # Whoever holds one has imported torch.
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(source, data.Dataset)


def read_torch_dataset(dataset: Any, options: Options) -> Table:
    name = type(dataset).__name__
    xs: list[Any] = []
    ys: list[np.ndarray] = []
    held = 0
    for index, item in enumerate(_items(dataset, name, options)):
        place = f"{name}, item {index}"
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"{place}: this is not a pair (x, y). Wrap the Dataset so that it gives pairs.")
        x, y = _input(item[0], place), np.atleast_1d(_array(item[1], place, "y", kinds="biufU").squeeze())
        if y.ndim > 1 or (ys and y.shape != ys[0].shape):
            raise InputError(
                f"{place}: y has the shape {y.shape}. Each y must be one class, or a 0 or 1 for every label."
            )
        if xs and _length(x) != _length(xs[0]):
            raise InputError(f"{place}: x differs from the first. Give images, or vectors of one length.")
        held += x.nbytes if isinstance(x, np.ndarray) else x.width * x.height * len(x.getbands())
        check_room(2 * held, f"The first {index + 1:,} items of {name}", "Give fewer or smaller items.")
        xs.append(x)
        ys.append(y)
    if not xs:
        raise InputError(f"{name} has no items.")
    if _length(xs[0]) is None:
        features = [image_column(xs)]
    else:
        features = from_frame(pd.DataFrame(np.stack(xs)).add_prefix("x_"), name).columns
    return replace(labelled(name, features, np.stack(ys), options), position_word="item")


def _items(dataset: Any, name: str, options: Options) -> Iterator[Any]:
    from torch.utils.data import IterableDataset

    if isinstance(dataset, IterableDataset):
        yield from dataset
        return
    if not hasattr(dataset, "__len__"):
        raise InputError(f"{name} has no length. Give it __len__, or make it an IterableDataset.")
    total = len(dataset)
    for index in range(total):
        if index % 100 == 0:
            options.progress(_PHASE, index, total)
        yield dataset[index]
    options.progress(_PHASE, total, total)


def _input(x: Any, place: str) -> Any:
    if isinstance(x, Image.Image):
        return x.copy()
    array = np.atleast_1d(_array(x, place, "x", kinds="biuf"))
    channels_first = hasattr(x, "detach") and array.ndim == 3 and len(array) in (1, 3)
    return array.transpose(1, 2, 0) if channels_first else array


def _array(value: Any, place: str, what: str, *, kinds: str) -> np.ndarray:
    """A copy, since a Dataset may hand out one buffer again and again."""
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu().to_dense()
            value = (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy()
        if (array := np.array(value)).dtype.kind in kinds and array.size:
            return array
    except (TypeError, ValueError):
        pass
    raise InputError(f"{place}: {what} must be numbers or a tensor of them; got {type(value).__name__}.")


def _length(x: Any) -> int | None:
    """Of a vector; None for an image."""
    return len(x) if isinstance(x, np.ndarray) and x.ndim == 1 else None
