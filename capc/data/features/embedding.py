"""Find a table's column of texts or images, and run a backbone on it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from capc.backbones.backbone import Backbone, BadRecord
from capc.data.features.image_column import blame, images_of, names_images
from capc.data.parsing.selection import select_one
from capc.data.table import Column, Table
from capc.data.text import fold
from capc.errors import InputError
from capc.progress import Progress
from capc.schema import BackboneIdentity, Modality, Recipe

DEFAULT_COMPONENTS = 128
_WORDS = re.compile(r"[^\W\d_].*\s.*[^\W\d_]", re.DOTALL)
_FEW_TEXTS = 20  # so few are categories, however many words they have


@dataclass(frozen=True, eq=False)
class Embedding:
    """The feature `column` holds a hash of each row's content, and this the vector for each hash."""

    column: str
    backbone: BackboneIdentity | None  # with None, a vector is the pixels: (channels, height, width) of uint
    components: int  # how many inputs a schema should reduce a vector to
    digests: pd.Index = field(repr=False)
    vectors: NDArray[Any] = field(repr=False)
    # `capc.load` does not know the schema, which may name another recipe than the one that it used.
    embed_again: Callable[[Recipe], NDArray[Any]] | None = field(default=None, repr=False)

    def vectors_by(self, wanted: BackboneIdentity) -> NDArray[Any] | None:
        """The vectors that a schema's backbone gives, or None if these came from other weights."""
        used = self.backbone
        if used is None or not wanted.same_as(used.model_copy(update={"recipe": wanted.recipe})):
            return None
        if wanted.recipe == used.recipe:
            return self.vectors
        return self.embed_again(wanted.recipe) if self.embed_again else None

    def places(self, series: pd.Series) -> NDArray[np.intp]:
        """Each row's place in `vectors`, or -1 where its cell is empty."""
        places = self.digests.get_indexer(pd.Index(series.astype(object)))
        if (series.notna().to_numpy() & (places < 0)).any():
            raise InputError("The features and the embedding must come from the same call of capc.load.")
        return places


@dataclass(frozen=True)
class EmbeddingRequest:
    """What the user asked of a backbone."""

    backbone: Backbone
    column: str | None
    components: int
    progress: Progress


def find_column(table: Table, features: Sequence[Column], request: EmbeddingRequest) -> Column:
    modality = request.backbone.identity.modality
    if request.column is not None:
        source = f"{table.name}, less its labels, ids and ignored columns,"
        name = select_one([c.name for c in features], request.column, "`embed`", source)
        found = [column for column in features if column.name == name]
    else:
        found = [column for column in features if _holds(column) == modality] or list(features)
        if len(found) > 1:
            raise InputError(
                f"{table.name}: it is not clear which column holds the {modality}s. Name it with `embed`"
                + (f": {' or '.join(repr(c.name) for c in found)}." if len(found) <= 5 else ".")
            )
    if modality == "text" and _holds(found[0]) == "image":
        raise InputError(
            f"Column {found[0].name!r} holds images, and {request.backbone.identity.name} reads text. "
            "Choose a backbone for images, such as microsoft/resnet-50."
        )
    return found[0]


def _holds(column: Column) -> Modality | None:
    if column.images is not None or names_images(column):
        return "image"
    texts = [text for text in column.texts if text.strip()]
    wordy = 2 * sum(bool(_WORDS.search(text[:200])) for text in texts) > len(texts)
    return "text" if wordy and len(texts) > min(_FEW_TEXTS, len(column.codes) / 2) else None


def embed_column(table: Table, column: Column, request: EmbeddingRequest) -> tuple[pd.Categorical, Embedding]:
    """Return each row's content hash, which places a row that has no id, and the vectors."""
    identity = request.backbone.identity
    if identity.modality == "image":
        used, records = images_of(table, column)
    else:
        used = np.flatnonzero([bool(fold(text)) for text in column.texts])
        records = [column.texts[code] for code in used]
    if not records:
        raise InputError(f"{table.name}: column {column.name!r} is empty. Name another with `embed`.")
    try:
        embedded = request.backbone.identify_and_embed(records, request.progress)
    except BadRecord as error:
        raise blame(table, column, used[error.index], error.problem) from None
    rows, first = by_digest(column, used, embedded.digests)
    # The copy holds no network, so the data does not keep one in memory.
    idle = request.backbone.with_recipe(identity.recipe)
    again = partial(_embed_again, idle, [records[at] for at in first], rows.categories)
    return rows, Embedding(
        column.name, identity, request.components, rows.categories, embedded.vectors[first], again
    )


def _embed_again(backbone: Backbone, records: list[Any], digests: pd.Index, recipe: Recipe) -> NDArray[Any]:
    embedded = backbone.with_recipe(recipe).identify_and_embed(records)
    if [digest.hex() for digest in embedded.digests] != list(digests):
        raise InputError("Some images have changed since capc.load read them. Load them again.")
    return embedded.vectors


def by_digest(
    column: Column, used: NDArray[np.intp], digests: Sequence[bytes]
) -> tuple[pd.Categorical, NDArray[np.intp]]:
    """From a digest for each of the `used` texts: each row's, and where each distinct one first comes."""
    distinct, first, inverse = np.unique([d.hex() for d in digests], return_index=True, return_inverse=True)
    codes = np.full(len(column.texts), -1)
    codes[used] = inverse
    return pd.Categorical.from_codes(codes[column.codes], pd.Index(distinct)), first
