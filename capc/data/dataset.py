"""A table of records once it is understood, and before it is split or encoded."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from capc.data.features.embedding import Embedding
from capc.data.parsing.hashing import Hashes
from capc.data.table import Kind, Table
from capc.errors import InputError


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    name: str
    features: pd.DataFrame  # float64 or categorical columns, NaN where empty
    kinds: dict[str, Kind]
    label_names: tuple[str, ...]
    y: NDArray[np.bool_]  # (rows, labels)
    person: Hashes  # (rows,)
    notes: tuple[str, ...] = ()  # what was assumed in reading
    class_column: str | None = None  # if set, label_names are its classes and y is one-hot
    positions: NDArray[np.integer] | None = None  # each row's line in the file, or place in the DataFrame
    ignored: Table | None = None  # the ignored columns, unread, which can still form groups
    has_ids: bool = True  # if not, a row's features stand for its person
    embedding: Embedding | None = None  # of the one feature that is a text or an image
    known: NDArray[np.bool_] | None = None  # (rows, labels): where y means anything. None is everywhere
    part: NDArray[np.str_] | None = None  # each row's "train", "val" or "test", where the source says

    @property
    def single_label(self) -> bool:
        return self.class_column is not None

    def as_classes(self) -> Self:
        """One yes-or-no label as two classes."""
        if self.single_label or not self.label_names:
            return self
        if len(self.label_names) > 1:
            raise InputError(
                f"This mechanism picks one class for each record, but there are {len(self.label_names):,} "
                "label columns. Name one class column with `labels`, or use `mechanism=binary`."
            )
        y = np.hstack([~self.y, self.y])
        known = None if self.known is None else self.known.repeat(2, axis=1)
        y = y if known is None else y & known
        return replace(self, label_names=("no", "yes"), y=y, known=known, class_column=self.label_names[0])

    def __len__(self) -> int:
        return len(self.person)

    def __repr__(self) -> str:
        return (
            f"Dataset({self.name!r}, rows={len(self)}, features={len(self.kinds)}, labels={self.label_names})"
        )
