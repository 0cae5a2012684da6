"""Train a shared network further on one site's own records, in the clear. Nothing of it leaves the site."""

from collections.abc import Callable

import numpy as np
import torch

from capc.data.records import Records, targets_of
from capc.learn.bayes.validation import MIN_JUDGES, Folds, advantage
from capc.learn.networks.supervised import batches, label_loss, seeded
from capc.models.ensemble import Ensemble
from capc.sums.backpropagation import forward
from capc.sums.network import trainable

_PARTS, _STEPS, _BATCH = 3, 60, 64
_RATES = (0.01, 0.1)
"""Adam's, as a part of the size of a layer's weights: for a site like the others, and for one that is not."""
_MAX_VALUES, _MAX_WORK = 1 << 26, 1 << 35
"""In one batch. Another member made the network, and it may be of any size."""


def fine_tuned(
    model: Ensemble, folds: Folds, losses: Callable[[np.ndarray], np.ndarray], *, single_label: bool
) -> tuple[Ensemble, np.ndarray]:
    """The model after training on the records of `folds`, if that beats it by a standard error; else itself.

    With it come each record's logits from a fit that did not see its person. `losses` turns such logits into
    each person's loss.
    """
    records, layout = folds.records, model.architecture
    before = model.logits(records.x)[0].astype(np.float64)
    batch = min(
        _BATCH, _MAX_VALUES // (sum(layout.sizes) + layout.width), _MAX_WORK // layout.multiplications
    )
    if not (batch and trainable(layout)) or len(np.unique(records.person)) < MIN_JUDGES:
        return model, before
    best, held_out = None, before
    for rate in _RATES:
        tried = before.copy()
        for rows in (folds.fold % _PARTS == part for part in range(_PARTS)):
            tried[rows] = _fit(model, records[~rows], single_label, batch, rate).logits(records.x[rows])[0]
        if np.isfinite(tried).all() and advantage(losses(tried), losses(held_out)) > 0:
            best, held_out = rate, tried
    return _fit(model, records, single_label, batch, best) if best else model, held_out


def _fit(model: Ensemble, records: Records, single_label: bool, batch: int, rate: float) -> Ensemble:
    usable = records.y & records.known_cells if single_label else records.known_cells
    records = records[np.flatnonzero(usable.any(axis=1))]
    if not len(records):
        return model
    x = torch.tensor(records.x, dtype=torch.float32)
    y = torch.tensor(targets_of(records, single_label=single_label))
    weights, biases = (
        {at: torch.tensor(each[0]) for at, each in arrays.items()} for arrays in (model.weights, model.biases)
    )
    groups = [
        {
            "params": [weights[at].requires_grad_(), biases[at].requires_grad_()],
            "lr": rate * float(np.sqrt(np.square(model.weights[at], dtype=float).mean())),
        }
        for at in trainable(model.architecture)
    ]
    optimiser = torch.optim.Adam(groups)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _STEPS)
    with seeded(0), torch.enable_grad():
        for rows in batches(len(x), batch, _STEPS, x.device):
            optimiser.zero_grad()
            label_loss(forward(model.architecture, weights, biases, x[rows])[0], y[rows]).backward()
            optimiser.step()
            schedule.step()
    if not all(each.isfinite().all() for each in (*weights.values(), *biases.values())):
        return model
    return Ensemble(
        model.architecture,
        {at: each.detach().numpy()[None] for at, each in weights.items()},
        {at: each.detach().numpy()[None] for at, each in biases.items()},
    )
