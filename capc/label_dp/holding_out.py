"""Part a table into people to train on and people to score on, with no look at the former's labels."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from capc.data.dataset import Dataset
from capc.data.encode import draft_schema, encode
from capc.data.parsing.hashing import Hashes, rehash
from capc.data.parsing.people import hash_rows
from capc.data.records import Records
from capc.errors import InputError
from capc.label_dp.declaring import declared
from capc.label_dp.task import UNKNOWN
from capc.schema import Schema

DEFAULT_SHARE = 0.2
_ROWS_FOR_AXES = 10_000  # more would make an embedding's principal components slow, and no better


@dataclass(frozen=True, eq=False, repr=False)
class Parts:
    schema: Schema
    own: Records
    held_out: Records
    """Their labels are outside ε."""
    by_person: bool

    @classmethod
    def of_records(cls, schema: Schema, records: Records, *, by_person: bool, share: float | None) -> Self:
        """Under a schema that was declared."""
        held = _by_hash(records.person, share)
        return cls(schema, records[~held], records[held], by_person)

    @classmethod
    def of_dataset(cls, data: Dataset, *, share: float | None) -> Self:
        """The features' scales come from all rows, and the names of the labels from the held-out ones."""
        if not data.label_names:
            raise InputError(f"Name the label columns of {data.name} with `labels`, such as 'dx_*' or a,b,c.")
        held = _own_test_part(data) if share is None else None
        held = _by_hash(data.person, share) if held is None else held
        data = declared(data, np.flatnonzero(held))
        # A file may be sorted by label, and a sum's last bits tell its order.
        order = np.lexsort((data.person, hash_rows(data.features)))
        embedded = data.embedding is not None and data.embedding.backbone is not None
        schema = _drafted(data, order[:_ROWS_FOR_AXES] if embedded else order)
        records = Records(encode(schema, data.features, data.embedding), data.y, data.person, data.known)
        trained_on = ~np.isin(data.person, data.person[held])
        if not trained_on.any():
            raise InputError(f"everyone in {data.name} is in its test part; give `held_out` a share instead")
        return cls(schema, records[order[trained_on[order]]], records[held], data.has_ids)

    @property
    def targets(self) -> np.ndarray:
        """As `train` takes them. A row of an unlisted class stays, as unknown: dropping it would tell."""
        if self.schema.single_label:
            return np.where(self.own.y.any(axis=1), self.own.y.argmax(axis=1), UNKNOWN)
        return np.where(self.own.known_cells, self.own.y, UNKNOWN)


def _by_hash(person: Hashes, share: float | None) -> NDArray[np.bool_]:
    """No seed moves this, or each run would give away other people's labels."""
    share = DEFAULT_SHARE if share is None else share
    if not 0 <= share < 1:
        raise InputError(f"`held_out` must be a share of the people, from 0 to below 1; got {share!r}")
    held = rehash(person, "label-dp held out") / 2.0**64 < share
    if held.all() or (share and not held.any()):
        raise InputError(
            f"{len(person):,} row(s) are too few to hold out {share:g} of the people; "
            "add records, or change `held_out`"
        )
    return held


def _own_test_part(data: Dataset) -> NDArray[np.bool_] | None:
    parts = [] if data.part is None else np.unique(data.part).tolist()
    name = next((name for name in ("test", "val") if name in parts), None)
    return np.asarray(data.part == name) if name and len(parts) > 1 else None


def _drafted(data: Dataset, rows: NDArray[np.intp]) -> Schema:
    try:
        schema = draft_schema(
            data.features.iloc[rows],
            data.kinds,
            data.label_names,
            single_label=data.single_label,
            embedding=data.embedding,
        )
    except InputError as error:
        raise InputError(str(error).replace(", or raise `querier_records` or `pool`", "")) from None
    return schema.model_copy(update={"class_column": data.class_column}) if data.class_column else schema
