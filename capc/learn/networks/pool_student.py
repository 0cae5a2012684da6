"""A ready-made network that learns from the querier's unlabelled pool too: what `--student` trains."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import expit, log_softmax, logit

from capc.data.records import Records, targets_of
from capc.device import choose_device
from capc.errors import InputError
from capc.learn.settings import as_cases, check_choice, check_count
from capc.models.ensemble import Ensemble
from capc.schema import Schema

STUDENTS = ("fixmatch", "pate-g")
_STEPS = 600
_MIN_CHANCE = 1e-4


@dataclass(frozen=True, eq=False)
class PoolStudent:
    model: Ensemble = field(repr=False)
    single_label: bool
    untaught: list[int]
    """The labels of which it saw no example."""

    # It never falls back on an earlier model, as `Student` may.
    kept_old = False
    reason = ""

    def scores(self, x: np.ndarray) -> np.ndarray:
        """As `Student`'s: the decision is the top class, or `score > 0` for odds above the average."""
        logits = self.model.logits(as_cases("the cases", x, self.model.architecture.input_shape[0]))[0]
        return log_softmax(logits, axis=1) if self.single_label else logits


def train_with_pool(
    records: Records, pool: np.ndarray, *, student: str, schema: Schema, seed: int = 0
) -> PoolStudent:
    """A small convolutional network for pixels, and one hidden layer for anything else."""
    import torch

    from capc.learn.fixmatch import fixmatch
    from capc.learn.networks import architectures as networks
    from capc.learn.networks.supervised import logits_of, seeded
    from capc.learn.pate_g import pate_g
    from capc.models.importers.from_torch import from_torch

    check_choice("student", student, STUDENTS)
    check_count("seed", seed, least=0)
    usable = records.y & records.known_cells if schema.single_label else records.known_cells
    if not usable.any():
        raise InputError("the querier has no labelled records to train on; give it at least one")
    records, labels, device = records[np.flatnonzero(usable.any(axis=1))], len(schema.labels), choose_device()
    shape = schema.image_shape or schema.input_shape
    x, pool = (
        as_cases("the cases", each, *schema.input_shape).reshape(-1, *shape) for each in (records.x, pool)
    )
    y = targets_of(records, single_label=schema.single_label)
    train: Any = fixmatch if student == "fixmatch" else pate_g
    with seeded(seed % 2**63):
        module: Any = (networks.strided if schema.image_shape else networks.dense)(shape, labels).to(device)
        cases, targets, unlabelled = (torch.tensor(each, device=device) for each in (x, y, pool))
        train(module, cases, targets, pool=unlabelled, steps=_STEPS)
    logits = logits_of(module, pool if len(pool) else x, labels, device)
    if not schema.single_label:
        average = expit(logits).mean(axis=0).clip(_MIN_CHANCE, 1 - _MIN_CHANCE)
        module[-1].bias.data -= torch.tensor(logit(average), device=device)
    flat = torch.nn.Sequential(torch.nn.Unflatten(1, shape), module).cpu().eval()
    untaught = [] if schema.single_label else np.flatnonzero(~usable.any(axis=0)).tolist()
    return PoolStudent(from_torch(flat, schema.input_shape), schema.single_label, untaught)
