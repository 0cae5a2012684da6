"""The model that a job of gradients gives, and its file. Any member may have published it, so it is checked."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
from scipy.special import log_softmax

from capc.errors import InputError
from capc.learn.saved import header_of
from capc.learn.settings import as_cases
from capc.models.ensemble import Ensemble


@dataclass(frozen=True, eq=False)
class SharedModel:
    """It follows from noisy sums alone, so every member may have it at no further cost."""

    model: Ensemble = field(repr=False)
    """Of one member, from flat encoded rows to logits."""
    single_label: bool = False
    schema: str | None = field(default=None, repr=False)
    """The fingerprint of the schema that it reads, where that is known."""

    def scores(self, x: np.ndarray) -> np.ndarray:
        """Each case's log odds of each label, or with `single_label` the log of each class's probability."""
        logits = self.model.logits(as_cases("the cases", x, self.model.architecture.sizes[0]))[0]
        return log_softmax(logits, axis=1) if self.single_label else logits

    def to_bytes(self, schema: str | None = None) -> bytes:
        """A capc model file. `schema` is a fingerprint, in hexadecimal."""
        header = {"shared": "1", "single_label": str(self.single_label).lower()}
        return replace(self.model, schema=schema or self.schema).to_bytes(**header)

    @classmethod
    def from_bytes(cls, content: bytes, name: str = "the shared model") -> Self:
        with TemporaryDirectory() as folder:
            (path := Path(folder, "model")).write_bytes(content)
            try:
                model, header = Ensemble.load(path), header_of(path)
            except InputError as error:
                raise InputError(str(error).replace(str(path), name)) from None
        if header.get("shared") != "1" or len(model) != 1:
            raise InputError(f"{name} is no shared model of this release of capc; fetch it again, or upgrade")
        return cls(model, header.get("single_label") == "true", model.schema)
