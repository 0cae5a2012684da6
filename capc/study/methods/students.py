"""The querier's model in a study: capc's own student, or a torch network."""

from dataclasses import dataclass, replace
from typing import Any

from capc.data.records import Records
from capc.learn.bayes.pooled import train_pooled
from capc.learn.bayes.student import control, retrain, train_alone
from capc.learn.networks.released import decisions, with_released
from capc.learn.queries.choosing import Queries
from capc.mechanisms import Answer
from capc.simulation.design import Design
from capc.study.cell import is_network
from capc.study.methods.trial import Trial


@dataclass(frozen=True)
class OwnStudent:
    trial: Trial
    querier: int

    def alone(self) -> Any:
        trial, own, model = self.trial, self.trial.parts.queriers[self.querier], self.trial.cell.querier_model
        return trial.remembered(
            trial.key("alone", self.querier, model.use),
            lambda: train_alone(
                own.records,
                pool=own.pool,
                model=model.use,
                single_label=trial.single_label,
                seed=trial.cell.seed,
            ),
        )

    def retrained(self, queries: Queries, answer: Answer, design: Design, *, on_guesses: bool = False) -> Any:
        model = self.trial.cell.model
        return (control if on_guesses else retrain)(
            self.alone(),
            queries,
            answer,
            shard_size=design.shard_size,
            teacher_model="mlp" if is_network(model) else model.use,
            seed=self.trial.cell.seed,
        )

    def pooled(self) -> Any:
        parts, cell = self.trial.parts, self.trial.cell
        everyone = Records.concatenate([own.records for own in parts.queriers])
        return train_pooled(replace(parts, querier=everyone), model=cell.querier_model.use, seed=cell.seed)


@dataclass(frozen=True)
class NetworkStudent:
    trial: Trial
    querier: int

    def trained(self, records: Records) -> Any:
        """Each starts from the same weights, so that only the records make a difference."""
        from capc.study.methods.networks import Network

        trial, pool = self.trial, self.trial.parts.queriers[self.querier].pool
        new = Network.new(trial, trial.cell.querier_model, trial.seed("student", self.querier))
        return new.trained(trial, trial.cell.querier_training, records, pool)

    def alone(self) -> Any:
        described = self.trial.cell.described()
        how = [described[name] for name in ("model", "train", "student_model", "student")]
        return self.trial.remembered(
            self.trial.key("alone", self.querier, how),
            lambda: self.trained(self.trial.parts.queriers[self.querier].records),
        )

    def retrained(self, queries: Queries, answer: Answer, design: Design, *, on_guesses: bool = False) -> Any:
        own = self.trial.parts.queriers[self.querier].records
        guesses = None
        if on_guesses:
            guesses = decisions(self.alone().scores(queries.x), single_label=self.trial.single_label)
        return self.trained(with_released(own, queries.x, answer, guesses=guesses))

    def pooled(self) -> Any:
        parts = self.trial.parts
        return self.trained(Records.concatenate([*(own.records for own in parts.queriers), *parts.sites]))


def student_of(trial: Trial, querier: int = 0) -> OwnStudent | NetworkStudent:
    return (NetworkStudent if is_network(trial.cell.querier_model) else OwnStudent)(trial, querier)
