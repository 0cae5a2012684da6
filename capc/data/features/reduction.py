"""Shorten embeddings to their principal components among the public rows.

A tiny teacher cannot learn hundreds of weights, and each input costs traffic and needs queries of its own.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from capc.data.features.embedding import Embedding
from capc.errors import InputError
from capc.schema import EmbeddedFeature

_MIN_VARIANCE = 1e-8  # as a share of the largest; below it lies rounding
_WIDEST_DEVIATION = 1.5  # so that the schema's bound seldom clips the first component


def draft_embedded(embedding: Embedding, public: pd.Series) -> EmbeddedFeature | None:
    places = embedding.places(public)
    vectors = embedding.vectors[places[places >= 0]].astype(np.float64)
    if embedding.backbone is None or len(vectors) == 0 or (vectors == vectors[0]).all():
        return None
    centre = vectors.mean(axis=0)
    _, lengths, axes = np.linalg.svd(vectors - centre, full_matrices=False)
    variances = lengths[: embedding.components] ** 2 / len(vectors)
    variances = variances[variances > _MIN_VARIANCE * variances[0]]
    # One scale for all: blowing up the small components, which are mostly noise, gave worse models.
    scale = max(np.sqrt(variances.mean()), np.sqrt(variances[0]) / _WIDEST_DEVIATION)
    axes = axes[: len(variances)] / scale
    return EmbeddedFeature(
        name=embedding.column, backbone=embedding.backbone, centre=centre.tolist(), axes=axes.tolist()
    )


def encode_embedded(
    feature: EmbeddedFeature, embedding: Embedding | None, series: pd.Series
) -> NDArray[np.float64]:
    wanted = feature.backbone
    vectors = embedding.vectors_by(wanted) if embedding and embedding.column == feature.name else None
    if embedding is None or vectors is None:
        raise InputError(
            f"The schema needs column {feature.name!r} embedded by {wanted}, with the same weights. "
            "Give capc.load that backbone, and pass its `embedding` to encode."
        )
    centre, axes = np.array(feature.centre), np.array(feature.axes)
    # Row by row: one large product would round each row by its place among the others.
    reduced = [axes @ (vector - centre) for vector in vectors]
    return np.stack([*reduced, np.zeros(len(axes))])[embedding.places(series)]
