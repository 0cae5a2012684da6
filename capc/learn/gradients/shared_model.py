"""The model that a job of gradients gives, and its file. Any member may have published that."""

from base64 import b64decode, b64encode
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as tensors
from scipy.special import log_softmax

from capc.errors import InputError
from capc.fingerprint import fingerprint_of
from capc.learn.calibration import Calibration
from capc.learn.gradients.measurement import Measurement
from capc.learn.saved import Use, header_of
from capc.learn.settings import as_cases
from capc.models.ensemble import Ensemble
from capc.schema import Schema

_VERSION = "1"


@dataclass(frozen=True, eq=False)
class SharedModel:
    """It follows from noisy sums alone, so every member may have it at no further cost."""

    model: Ensemble = field(repr=False)
    """Of one member, from flat encoded rows to logits."""
    single_label: bool = False
    schema: str | None = field(default=None, repr=False)
    """The fingerprint of the schema that it reads, where that is known."""
    measurement: Measurement | None = field(default=None, repr=False)
    """How surely its linear part is known. A network has none."""
    calibration: Calibration | None = field(default=None, repr=False)
    """For the answerers' people, from the noisy sums. It goes into the file, for `capc predict`."""

    def scores(self, x: np.ndarray) -> np.ndarray:
        """Each case's logit for each label, or with `single_label` the log of each class's probability."""
        logits = self.model.logits(as_cases("the cases", x, self.model.architecture.sizes[0]))[0]
        return log_softmax(logits, axis=1) if self.single_label else logits

    def to_bytes(self, schema: Schema | str | None = None, **more: str) -> bytes:
        """A capc model file, with `more` in its header.

        `schema` is a fingerprint, in hexadecimal, or the schema itself, for a file that is whole.
        """
        header = {"shared": _VERSION, "single_label": str(self.single_label).lower()} | more
        header |= Use(calibration=self.calibration).to_header()
        if isinstance(schema, Schema):
            header["whole_schema"], schema = schema.model_dump_json(), fingerprint_of(schema).hex()
        if self.measurement:
            arrays = {
                name: np.ascontiguousarray(a, np.float64) for name, a in self.measurement.arrays().items()
            }
            header["measurement"] = b64encode(tensors.save(arrays)).decode()
        return replace(self.model, schema=schema or self.schema).to_bytes(**header)

    @classmethod
    def from_bytes(cls, content: bytes, name: str = "the shared model") -> Self:
        """`name` is for the errors."""
        with TemporaryDirectory() as folder:
            (path := Path(folder, "model")).write_bytes(content)
            try:
                model, header = Ensemble.load(path), header_of(path)
            except InputError as error:
                raise InputError(str(error).replace(str(path), name)) from None
        if header.get("shared", _VERSION) != _VERSION:
            raise InputError(f"{name} has a newer format; upgrade capc")
        if "shared" not in header or len(model) != 1 or len(model.architecture.input_shape) != 1:
            raise InputError(f"{name} is no shared model; use one that was trained on gradients")
        measurement, widths = None, (model.architecture.sizes[0], model.architecture.outputs)
        try:
            single_label = {"true": True, "false": False}[header["single_label"]]
            if "measurement" in header:
                measurement = Measurement.of(tensors.load(b64decode(header["measurement"])), *widths)
        except (SafetensorError, KeyError, TypeError, ValueError, AttributeError):
            raise InputError(f"{name} is damaged; get another copy") from None
        return cls(model, single_label, model.schema, measurement)
