"""A cell's rounds: how many queries each has and at what noise, and the asking itself."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from typing import Any, Protocol

import numpy as np

from capc import mechanisms
from capc.engines.data_dependent import round_rdp
from capc.engines.local import LocalConsortium
from capc.learn.queries.choosing import Queries
from capc.mechanisms import Answer
from capc.privacy import data_dependent as pate
from capc.privacy.accounting import Budget
from capc.privacy.planner import plan
from capc.simulation import voting
from capc.simulation.design import Design, design_round
from capc.simulation.settings import Settings
from capc.study.cell import is_network
from capc.study.methods.teachers import Panel
from capc.study.methods.trial import Trial

DEFAULT_NETWORKS = 50
MAX_PROBES = 10_000
_AMPLE_EPSILON = 1e6
_BLOCK = 256


def design_of(trial: Trial) -> Design:
    """As `simulate` does. Where the cell sets sigma, the budget fixes the number of queries instead."""
    cell, parts = trial.cell, trial.parts
    given: dict[str, Any] = {each.name: getattr(cell, each.name, None) for each in fields(Settings)}
    given |= {"model": cell.model.use, "choose": None, "queries_are": "secret", "querier_records": None}
    given["student"] = None
    if is_network(cell.model):
        given |= {"model": "mlp", "teachers": cell.teachers or max(DEFAULT_NETWORKS, len(parts.sites))}
    if cell.choose or is_network(cell.querier_model):
        given["ask"] = "cases"
    if cell.sigma is not None:
        given |= {"epsilon": _AMPLE_EPSILON, "queries": cell.queriers * cell.rounds}
    settings, labels = Settings(**given), len(parts.schema.labels)
    kind = mechanisms.named(cell.mechanism or ("gnmax" if trial.single_label else "binary"))
    voting.check(kind, settings)
    design = design_round(parts, settings, kind)
    if cell.sigma is None:
        return design

    mechanism = voting.build(kind, settings, cell.sigma, teachers=sum(design.teachers), labels=labels)
    each = min(len(own.pool) for own in parts.queriers) if design.ask == "cases" else MAX_PROBES
    total = min(cell.queriers * each, cell.queries or math.inf)
    if cell.stop == "worst-case" and math.isfinite(cell.epsilon):
        affordable = plan(
            lambda _, queries: mechanism.price(labels, queries, parts.sites_per_person),
            epsilon=cell.epsilon,
            delta=cell.delta,
            sigma=cell.sigma,
        )
        total = min(total, affordable.queries)
    batches = tuple(_evenly(own, cell.rounds) for own in _evenly(int(total), cell.queriers))
    return replace(design, mechanism=mechanism, batches=batches)


def _evenly(total: int, parts: int) -> tuple[int, ...]:
    return tuple(total // parts + (part < total % parts) for part in range(parts))


class Asker(Protocol):
    def ask(self, queries: Queries, counts: np.ndarray, share: float) -> Answer:
        """It may answer only the first few. `share` of the budget may be gone afterwards."""

    def spent(self) -> dict[str, float]: ...


class _InTheClear:
    """The plaintext engine on cached counts, with noise from the cell's seed so that a study repeats."""

    def __init__(self, trial: Trial, panel: Panel) -> None:
        self._trial, self._mechanism, self._teachers = trial, panel.design.mechanism, len(panel)
        self._labels, self._budget = (
            len(trial.parts.schema.labels),
            Budget(trial.cell.epsilon, trial.cell.delta),
        )
        self._random = np.random.default_rng(trial.seed("noise", self._mechanism.parameters(), trial.tuning))
        self._rho, self._rdp = Fraction(0), np.zeros_like(pate.ORDERS)
        self._by_the_votes = trial.cell.stop == "data-dependent"

    def ask(self, queries: Queries, counts: np.ndarray, share: float) -> Answer:
        answers = []
        for at in range(0, counts.shape[1], _BLOCK):
            block = counts[:, at : at + _BLOCK]
            outputs = self._mechanism.in_the_clear(block, self._teachers, self._random)
            answer = Answer.decode(outputs, self._mechanism, self._labels, self._teachers, {})
            kept = self._affordable(block, answer, share) if self._by_the_votes else block.shape[1]
            answers.append(answer.first(kept))
            self._rdp += self._cost(block, answer, kept)
            if kept < block.shape[1]:
                break
        answer = Answer.join(answers)
        price = self._mechanism.price(self._labels, len(answer.labels), self._trial.parts.sites_per_person)
        if not self._by_the_votes:
            self._budget.check("each answerer", self._rho, price)
        self._rho += Fraction(price)
        return answer

    def _cost(self, counts: np.ndarray, answer: Answer, first: int) -> np.ndarray | float:
        return round_rdp(counts[:, :first], answer.first(first), self._labels) if first else 0.0

    def _affordable(self, counts: np.ndarray, answer: Answer, share: float) -> int:
        """The papers' rule: stop before the query that would take the data-dependent ε past the cap."""

        def fits(first: int) -> bool:
            rdp = (self._rdp + self._cost(counts, answer, first)) / share
            return pate.epsilon_from_rdp(rdp, self._budget.delta) <= self._budget.epsilon

        allowed, refused = 0, counts.shape[1]
        if fits(refused):
            return refused
        while refused - allowed > 1:
            middle = (allowed + refused) // 2
            allowed, refused = (middle, refused) if fits(middle) else (allowed, middle)
        return allowed

    def spent(self) -> dict[str, float]:
        worst = self._budget.spent(self._rho)
        # A stop that reads the votes leaks by itself, so then even the worst-case figure bounds nothing.
        spent = {"worst_case_price" if self._by_the_votes else "epsilon": worst}
        if self._trial.parts.sites_per_person == 1:
            spent["data_dependent_epsilon"] = min(worst, pate.epsilon_from_rdp(self._rdp, self._budget.delta))
        return spent


@dataclass
class _UnderSharing:
    """Real parties. Neither the seed nor the cached counts reach them."""

    consortium: LocalConsortium
    design: Design
    input_shape: tuple[int, ...]

    def ask(self, queries: Queries, counts: np.ndarray, share: float) -> Answer:
        return self.consortium.ask(queries.x.reshape(-1, *self.input_shape), self.design.mechanism)

    def spent(self) -> dict[str, float]:
        return {"epsilon": self.consortium.spent}


@contextmanager
def asker(trial: Trial, panel: Panel) -> Iterator[Asker]:
    cell, parts = trial.cell, trial.parts
    if cell.engine == "plaintext":
        yield _InTheClear(trial, panel)
        return
    shape: tuple[int, ...]
    teachers, shape = panel.sites, parts.schema.input_shape
    if is_network(cell.model):
        teachers, shape = [[each.module for each in own] for own in teachers], trial.input_shape
    with LocalConsortium(
        teachers,
        input_shape=shape,
        input_bound=parts.schema.input_bound,
        labels=parts.schema.labels,
        calibration=parts.pool[:_BLOCK].reshape(-1, *shape) if len(parts.pool) else None,
        epsilon=cell.epsilon,
        delta=cell.delta,
        sites_per_person=parts.sites_per_person,
        engine=cell.engine,
    ) as consortium:
        yield _UnderSharing(consortium, panel.design, shape)
