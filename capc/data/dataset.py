"""A table of records once it is understood, and before it is split or encoded."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from capc.data.hashing import Hashes

Kind = Literal["numeric", "category"]


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    name: str
    features: pd.DataFrame  # float64 or categorical columns, NaN where empty
    kinds: dict[str, Kind]
    label_names: tuple[str, ...]
    y: NDArray[np.bool_]  # (rows, labels)
    person: Hashes  # (rows,)
    notes: tuple[str, ...] = ()  # what was assumed in reading

    def __len__(self) -> int:
        return len(self.person)

    def __repr__(self) -> str:
        return (
            f"Dataset({self.name!r}, rows={len(self)}, features={len(self.kinds)}, labels={self.label_names})"
        )
