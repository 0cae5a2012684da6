"""A torch module as a teacher or a student: it takes capc's flat rows, and gives scores."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit, log_softmax, logit
from torch import nn

from capc.data.records import Records, targets_of
from capc.device import choose_device
from capc.errors import InputError
from capc.learn.networks.supervised import logits_of, seeded
from capc.models.ensemble import Ensemble

_MIN_PROBABILITY = 1e-4


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    module: nn.Module
    input_shape: tuple[int, ...]
    outputs: int
    single_label: bool
    seed: int
    device: str

    @classmethod
    def of(
        cls, module: nn.Module, input_shape: tuple[int, ...], outputs: int, single_label: bool, seed: int
    ) -> Self:
        """Of a copy of `module`: a layer that a factory reuses would otherwise learn from every shard."""
        device = choose_device()
        return cls(deepcopy(module).float().to(device), input_shape, outputs, single_label, seed, device)

    @classmethod
    def around(cls, module: nn.Module, features: int, *, single_label: bool) -> Self:
        """Of a user's module that takes flat rows. A trial row shows how many outputs it has."""
        network = cls.of(module, (features,), 0, single_label, 0)
        try:
            with torch.no_grad(), seeded(0):
                outputs = network.module.eval()(torch.zeros(1, features, device=network.device)).numel()
        except Exception as error:
            raise InputError(
                f"the model must give logits for flat rows of {features} values, and failed: {error}. "
                "For images, start it with torch.nn.Unflatten."
            ) from None
        return replace(network, outputs=outputs)

    def trained(self, train: Callable[..., Any], records: Records, pool: np.ndarray) -> Self:
        """Call `train(module, x, y)`, with `pool=` if it names that. The caller seeds torch."""
        usable = records.y.any(axis=1) if self.single_label else np.ones(len(records), bool)
        records = records[np.flatnonzero(usable & records.known_cells.any(axis=1))]
        if not len(records):  # The weights stay random.
            return self
        y = torch.tensor(targets_of(records, single_label=self.single_label), device=self.device)
        offered = {"pool": self._tensor(pool)} if "pool" in signature(train).parameters else {}
        result = train(self.module.train(), self._tensor(records.x), y, **offered)
        return replace(self, module=result) if isinstance(result, nn.Module) else self

    def _tensor(self, x: np.ndarray) -> torch.Tensor:
        return torch.tensor(x, device=self.device).reshape(len(x), *self.input_shape)

    def logits(self, x: np.ndarray) -> np.ndarray:
        try:
            cases = np.asarray(x, np.float32).reshape(len(x), *self.input_shape)
            with seeded(self.seed + 2):
                return logits_of(self.module, cases, self.outputs, self.device)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the model fails on cases of the shape {self.input_shape}: {error}") from None

    def scores(self, x: np.ndarray) -> np.ndarray:
        return log_softmax(self.logits(x), axis=1) if self.single_label else self.logits(x)

    def balance(self, cases: np.ndarray) -> None:
        """Move the last layer's bias, so that a score above 0 means odds above the average of `cases`."""
        average = expit(self.logits(cases)).mean(axis=0).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        last: Any = list(self.module.children())[-1]
        last.bias.data -= torch.tensor(logit(average), device=self.device)

    def exported(self) -> Ensemble:
        """The same function of flat rows, as layers that can be saved and that run without torch."""
        from capc.models.importers.from_torch import from_torch

        flat = nn.Sequential(nn.Unflatten(1, self.input_shape), deepcopy(self.module)).cpu().eval()
        return from_torch(flat, (int(np.prod(self.input_shape)),))

    def weights(self) -> dict[str, np.ndarray]:
        return {name: value.detach().cpu().numpy() for name, value in self.module.state_dict().items()}

    def restored(self, weights: dict[str, np.ndarray]) -> Self:
        try:
            self.module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
        except RuntimeError:
            raise InputError("a training function must leave the model's layers as they were made") from None
        return self
