"""Teachers of one shape, stacked so that they run as one batch, and the file that holds them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from capc.errors import InputError
from capc.models.architecture import Architecture, Layer, Linear, Relu

FORMAT = "capc-model"
VERSION = "1"


@dataclass(frozen=True, eq=False)
class Ensemble:
    """One or many models of one architecture. The first axis of every array counts the models."""

    architecture: Architecture
    weights: dict[int, np.ndarray] = field(repr=False)
    biases: dict[int, np.ndarray] = field(repr=False)

    def __post_init__(self) -> None:
        shapes = self.architecture.weight_shapes
        if set(self.weights) != set(shapes) or set(self.biases) != set(shapes):
            raise InputError("the model's weights do not belong to its layers")
        for at, shape in shapes.items():
            weight, bias = self.weights[at], self.biases[at]
            if weight.shape != (len(self), *shape) or bias.shape != (len(self), shape[0]):
                raise InputError(
                    f"layer {at} needs {shape[1]} inputs and {shape[0]} outputs, "
                    f"but its weights have the shape {weight.shape[1:]}"
                )
            if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
                raise InputError(f"layer {at} has a weight that is NaN or infinite; train the model again")

    @classmethod
    def dense(cls, layers: Sequence[tuple[np.ndarray, np.ndarray]]) -> Self:
        """Linear layers with ReLUs between, from weights (models, out, in) and biases (models, out)."""
        chain: list[Layer] = []
        for weight, _ in layers:
            chain += [Linear(outputs=weight.shape[1]), Relu()]
        return cls(
            Architecture(input_shape=(layers[0][0].shape[2],), layers=tuple(chain[:-1])),
            {2 * i: np.asarray(weight, np.float32) for i, (weight, _) in enumerate(layers)},
            {2 * i: np.asarray(bias, np.float32) for i, (_, bias) in enumerate(layers)},
        )

    @classmethod
    def stack(cls, ensembles: Sequence[Self]) -> list[Self]:
        """Merge the ensembles that share an architecture."""
        groups: dict[Architecture, list[Self]] = {}
        for ensemble in ensembles:
            groups.setdefault(ensemble.architecture, []).append(ensemble)
        return [
            cls(
                architecture,
                {at: np.concatenate([e.weights[at] for e in group]) for at in architecture.weight_shapes},
                {at: np.concatenate([e.biases[at] for e in group]) for at in architecture.weight_shapes},
            )
            for architecture, group in groups.items()
        ]

    def __len__(self) -> int:
        return len(next(iter(self.weights.values())))

    def __getitem__(self, models: slice) -> Self:
        return type(self)(
            self.architecture,
            {at: weight[models] for at, weight in self.weights.items()},
            {at: bias[models] for at, bias in self.biases.items()},
        )

    def logits(self, x: np.ndarray) -> np.ndarray:
        """Run in the clear, in floating point. Gives (models, rows, labels)."""
        values = np.asarray(x, np.float32).reshape(1, len(x), self.architecture.sizes[0])
        for at, layer in enumerate(self.architecture.layers):
            if isinstance(layer, Linear):
                values = values @ self.weights[at].transpose(0, 2, 1) + self.biases[at][:, None]
            else:
                values = np.maximum(values, 0)
        return values

    def save(self, path: str | Path) -> None:
        """Write a safetensors file whose header holds the architecture as JSON."""
        tensors = {f"{at}.weight": weight for at, weight in self.weights.items()}
        tensors |= {f"{at}.bias": bias for at, bias in self.biases.items()}
        header = {"format": FORMAT, "version": VERSION, "architecture": self.architecture.model_dump_json()}
        save_file({name: np.ascontiguousarray(t, np.float32) for name, t in tensors.items()}, path, header)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            with safe_open(path, "np") as file:
                header = file.metadata() or {}
                if header.get("format") != FORMAT:
                    raise InputError(f"{path} is not a capc model file")
                if header.get("version") != VERSION:
                    raise InputError(f"{path} has model format {header.get('version')!r}; upgrade capc")
                architecture = Architecture.model_validate_json(header["architecture"])
                weights = {at: file.get_tensor(f"{at}.weight") for at in architecture.weight_shapes}
                biases = {at: file.get_tensor(f"{at}.bias") for at in architecture.weight_shapes}
        except OSError as error:
            raise InputError(f"cannot read the model file {path}: {error}") from None
        except (SafetensorError, ValidationError, KeyError, TypeError):
            raise InputError(f"{path} is damaged, or is not a capc model file") from None
        return cls(architecture, weights, biases)
