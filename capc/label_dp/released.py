"""Learn from the labels that teachers released, beside the party's own."""

import torch
from torch import Tensor, nn

from capc.label_dp.task import UNKNOWN, TrainingTask
from capc.learn.networks.supervised import fit

_BATCH = 256


def warm_start(task: TrainingTask) -> None:
    if (released := task.released) is not None:
        usable = (released.y != UNKNOWN).any(1)
        fit(task.model, released.x[usable], released.targets(released.y[usable]))


class ReleasedLoss:
    """Teachers vote "riskier than average", not "ill", so their labels get a bias of their own."""

    def __init__(self, task: TrainingTask) -> None:
        assert task.released is not None
        self._model, self._released = task.model, task.released
        outputs = task.own.classes if task.own.single_label else task.own.y.shape[1]
        self.bias = nn.Parameter(torch.zeros(outputs, device=task.own.x.device))
        self.share = len(task.released.x) / (len(task.released.x) + len(task.rows))
        """A released row counts as much as one of the party's own."""

    def __call__(self) -> Tensor:
        released = self._released
        rows = torch.randint(len(released.x), (_BATCH,), device=released.x.device)
        logits = self._model(released.x[rows]).reshape(_BATCH, -1) + self.bias
        return -(released.one_hot(released.y[rows]) * released.log_probs(logits)).sum() / _BATCH
