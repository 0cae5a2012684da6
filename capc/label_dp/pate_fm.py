"""PATE-FM (Malek et al. 2021): FixMatch teachers, each on one shard's labels and all the features."""

from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from capc.errors import InputError
from capc.label_dp.task import UNKNOWN, Trained, TrainingTask, rows_of
from capc.learn.fixmatch import fixmatch
from capc.learn.networks.supervised import seeded
from capc.mechanisms import Answer, ConfidentBinary, ConfidentGNMax, Mechanism
from capc.privacy.planner import plan

# The test's noise over the answer's, as in the paper's runs.
_TEST_NOISE = 1.6


@dataclass(frozen=True, kw_only=True)
class PateFM:
    teachers: int = 250
    teacher_steps: int = 50
    queries: int = 100
    agreement: float = 0.5
    """A query is answered where this share of the teachers agree, up to the noise."""
    steps: int = 1000
    learning_rate: float = 0.005

    def train(self, task: TrainingTask) -> Trained:
        asked = self.choose(task)
        return self.learn(task, asked, self.counts(task, asked))

    def choose(self, task: TrainingTask) -> Tensor:
        return task.own.x[task.tensor(task.rng.permutation(len(task.own.x))[: self.queries])]

    def counts(self, task: TrainingTask, asked: Tensor) -> np.ndarray:
        """The true votes (classes or labels, queries)."""
        if self.teachers > len(task.people):
            raise InputError(f"{self.teachers:,} teachers need as many people; got {len(task.people):,}")
        own, votes = task.own, []
        # Each has its own stream, so that one shard's labels cannot move another's training.
        for teacher in range(self.teachers):
            rows = task.tensor(rows_of(task.people[teacher :: self.teachers]))
            with seeded(torch.initial_seed() + 1 + teacher):
                model = deepcopy(task.model)
                self._fixmatch(task, model, own.x[rows], own.y[rows], self.teacher_steps)
                with torch.no_grad():
                    ballot = own.one_hot(own.log_probs(model.eval()(asked)).argmax(2))
            votes.append((ballot[:, 0] if own.single_label else ballot[:, :, 1]).T.bool())
            task.progress("teachers", teacher + 1, self.teachers)
        return torch.stack(votes).sum(0).cpu().numpy()

    def learn(self, task: TrainingTask, asked: Tensor, counts: np.ndarray) -> Trained:
        budget, labels = task.budget, len(counts)

        def price(sigma: float, queries: int) -> float:
            return self._mechanism(task, sigma).price(labels, queries)

        sigma = plan(price, epsilon=budget.epsilon, delta=budget.delta, queries=len(asked)).sigma
        mechanism = self._mechanism(task, sigma)
        outputs = mechanism.in_the_clear(counts, self.teachers, task.rng.seeded)
        answer = Answer.decode(outputs, mechanism, labels, self.teachers, {})
        x, y = asked, task.tensor(np.where(answer.answered, answer.labels, UNKNOWN).reshape(len(asked), -1))
        if task.released:
            x, y = torch.cat([x, task.released.x]), torch.cat([y, task.released.y])
        self._fixmatch(task, task.model, x, y, self.steps)
        return Trained(budget.spent(price(sigma, len(asked))), budget.delta)

    def _mechanism(self, task: TrainingTask, sigma: float) -> Mechanism:
        kind = ConfidentGNMax if task.own.single_label else ConfidentBinary
        test = min(_TEST_NOISE * sigma, 1e12)
        return kind(sigma, threshold=self.agreement * self.teachers, sigma_threshold=test)

    def _fixmatch(self, task: TrainingTask, model: nn.Module, x: Tensor, y: Tensor, steps: int) -> None:
        usable = (y != UNKNOWN).any(1)
        targets = task.own.targets(y[usable])
        fixmatch(model, x[usable], targets, pool=task.own.x, steps=steps, learning_rate=self.learning_rate)
