"""How a simulation trains each of its four models, for either kind of student."""

from dataclasses import dataclass, replace
from typing import Any

from capc.data.records import Records
from capc.data.splitting.split import Split
from capc.learn.bayes.pooled import train_pooled
from capc.learn.bayes.student import Student, control, retrain, train_alone
from capc.learn.metrics import Model
from capc.learn.networks.pool_student import PoolStudent, train_with_pool
from capc.learn.networks.released import decisions, with_released
from capc.learn.queries.choosing import Queries
from capc.mechanisms import Answer
from capc.simulation.design import Design
from capc.simulation.settings import Settings


@dataclass(frozen=True)
class OwnLearner:
    settings: Settings
    parts: Split
    design: Design

    def alone(self, querier: int) -> Student:
        own, single_label = self.parts.queriers[querier], self.parts.schema.single_label
        model, seed = self.settings.student_model, self.settings.seed
        return train_alone(own.records, pool=own.pool, model=model, single_label=single_label, seed=seed)

    def retrained(
        self, querier: int, alone: Any, cases: Queries, answer: Answer, *, on_guesses: bool = False
    ) -> Student:
        return (control if on_guesses else retrain)(
            alone,
            cases,
            answer,
            shard_size=self.design.shard_size,
            teacher_model=self.settings.teacher_model,
            seed=self.settings.seed,
        )

    def pooled(self) -> Model:
        everyone = Records.concatenate([own.records for own in self.parts.queriers])
        parts = replace(self.parts, querier=everyone)
        return train_pooled(parts, model=self.settings.student_model, seed=self.settings.seed)


@dataclass(frozen=True)
class PoolLearner:
    """All four get the pool and the same first weights, so that only the labels make a difference."""

    settings: Settings
    parts: Split

    def alone(self, querier: int) -> PoolStudent:
        return self._trained(self.parts.queriers[querier].records, querier)

    def retrained(
        self, querier: int, alone: Any, cases: Queries, answer: Answer, *, on_guesses: bool = False
    ) -> PoolStudent:
        guesses = decisions(alone.scores(cases.x), single_label=alone.single_label) if on_guesses else None
        own = self.parts.queriers[querier].records
        return self._trained(with_released(own, cases.x, answer, guesses=guesses), querier)

    def pooled(self) -> Model:
        everyone = [*(own.records for own in self.parts.queriers), *self.parts.sites]
        return self._trained(Records.concatenate(everyone), 0)

    def _trained(self, records: Records, querier: int) -> PoolStudent:
        pool, student = self.parts.queriers[querier].pool, str(self.settings.student)
        return train_with_pool(
            records, pool, student=student, schema=self.parts.schema, seed=self.settings.seed
        )
