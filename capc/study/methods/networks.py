"""Torch networks as a study's teachers and students, built and trained by plug-ins."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.special import log_softmax
from torch import nn

from capc.data.records import Records
from capc.device import choose_device
from capc.errors import InputError
from capc.learn.networks.supervised import logits_of, seeded
from capc.study.cache import Arrays
from capc.study.cell import NETWORKS, TRAININGS
from capc.study.methods.trial import Trial
from capc.study.plugins import Plugin


def new_module(model: Plugin, input_shape: tuple[int, ...], outputs: int, seed: int) -> nn.Module:
    # Importing a user's file may draw random numbers, or seed them, so it comes first.
    made_already = isinstance(model.target(NETWORKS), nn.Module)
    with seeded(seed):
        module = None if made_already else model.call(NETWORKS, input_shape=input_shape, outputs=outputs)
    if not isinstance(module, nn.Module):
        raise InputError(f"{model.name} must be a class or function that makes a new torch.nn.Module")
    return module


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    module: nn.Module
    input_shape: tuple[int, ...]
    outputs: int
    single_label: bool
    seed: int
    device: str

    @classmethod
    def new(cls, trial: Trial, model: Plugin, seed: int) -> Self:
        outputs, device = len(trial.parts.schema.labels), choose_device()
        module = new_module(model, trial.input_shape, outputs, seed)
        # A layer that the plug-in made once and reuses would otherwise learn from every shard.
        return cls(deepcopy(module).to(device), trial.input_shape, outputs, trial.single_label, seed, device)

    def trained(self, trial: Trial, training: Plugin, records: Records, pool: np.ndarray) -> Self:
        """With no records, the weights stay random."""
        usable = records.y.any(axis=1) if self.single_label else np.ones(len(records), bool)
        records = records[np.flatnonzero(usable & records.known_cells.any(axis=1))]
        if not len(records):
            return self
        y = torch.tensor(trial.targets(records), device=self.device)
        offered = {"pool": self._tensor(pool)} if training.takes(TRAININGS, "pool") else {}
        with seeded(self.seed + 1):
            self.module.train()
            result = training.call(TRAININGS, self.module, self._tensor(records.x), y, **offered)
        return replace(self, module=result) if isinstance(result, nn.Module) else self

    def _tensor(self, x: np.ndarray) -> torch.Tensor:
        return torch.tensor(x, device=self.device).reshape(len(x), *self.input_shape)

    def logits(self, x: np.ndarray) -> np.ndarray:
        cases = np.asarray(x, np.float32).reshape(len(x), *self.input_shape)
        try:
            with seeded(self.seed + 2):
                return logits_of(self.module, cases, self.outputs, self.device)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the model fails on cases of the shape {self.input_shape}: {error}") from None

    def scores(self, x: np.ndarray) -> np.ndarray:
        return log_softmax(self.logits(x), axis=1) if self.single_label else self.logits(x)

    def weights(self) -> Arrays:
        return {name: value.detach().cpu().numpy() for name, value in self.module.state_dict().items()}

    def restored(self, weights: Arrays) -> Self:
        try:
            self.module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
        except RuntimeError:
            raise InputError("a training function must leave the model's layers as they were made") from None
        return self
