"""The methods that ask teachers: each round, every querier chooses, asks and retrains in turn."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from capc.data.records import Records
from capc.errors import InputError
from capc.learn.metrics import evaluate
from capc.learn.networks.released import as_cells
from capc.learn.queries.choosing import Queries, choose_queries
from capc.mechanisms import Answer, Binary, ConfidentBinary, ConfidentGNMax, GNMax, LNMax
from capc.study.cell import is_network
from capc.study.methods.rounds import Asker, asker, design_of
from capc.study.methods.students import student_of
from capc.study.methods.teachers import Panel
from capc.study.methods.trial import Trial, measures
from capc.study.record import Measure

_WHOLE_VOTES = (Binary, ConfidentBinary, ConfidentGNMax, GNMax, LNMax)


def retrain(trial: Trial) -> Iterator[Measure]:
    return _collaborate(trial, learns=True)


def only_ask(trial: Trial) -> Iterator[Measure]:
    return _collaborate(trial, learns=False)


def _collaborate(trial: Trial, *, learns: bool) -> Iterator[Measure]:
    cell, panel = trial.cell, Panel(trial, design_of(trial))
    queriers = [_Querier(trial, panel, index) for index in range(cell.queriers)]
    if learns and not trial.tuning:
        for querier in queriers:
            if len(querier.own.records):
                yield from trial.scored(querier.model, "before", querier.number, round=0)
    with asker(trial, panel) as teachers:
        for round in range(1, cell.rounds + 1):
            for querier in queriers:
                # Each turn may use an equal share of the one budget, and what earlier turns left.
                turn = (round - 1) * cell.queriers + querier.number
                querier.ask(teachers, round, share=turn / (cell.rounds * cell.queriers))
            for querier in queriers:
                yield from measures("asking", querier.asking() | teachers.spent(), querier.number, round)
                yield from measures("labels", querier.quality(), querier.number, round)
                if learns:
                    yield from querier.learn(round)


class _Querier:
    def __init__(self, trial: Trial, panel: Panel, index: int) -> None:
        self._trial, self._panel, self._student = trial, panel, student_of(trial, index)
        self.own, self.number = trial.parts.queriers[index], index + 1
        self._labels = len(trial.parts.schema.labels)
        self._queries: list[Queries] = []
        self._answers: list[Answer] = []
        self._counts: list[np.ndarray] = []

    @cached_property
    def model(self) -> Any:
        return self._student.alone()

    def ask(self, teachers: Asker, round: int, share: float) -> None:
        if not (count := self._panel.design.batches[self.number - 1][round - 1]):
            return
        queries = self._choose(count, self._trial.seed("queries", self.number, round))
        counts = self._panel.counts(queries.x, queries.rows, self.own.pool)
        answer = teachers.ask(queries, counts, share)
        if kept := len(answer.labels):
            self._queries.append(
                Queries(queries.x[:kept], None if queries.rows is None else queries.rows[:kept])
            )
            self._answers.append(answer)
            self._counts.append(counts[:, :kept])

    def _choose(self, count: int, seed: int) -> Queries:
        cell, ask = self._trial.cell, self._panel.design.ask
        asked = Queries.join(self._queries).rows if self._queries else None
        if cell.choose and not cell.choose.built_in:
            return self._choose_as_told(count, seed, asked)
        strategy = cell.choose.use if cell.choose else "random" if is_network(cell.model) else "diversity"
        needs_model = ask == "probes" or strategy in ("entropy", "margin")
        return choose_queries(
            self.own.pool,
            count,
            ask=ask,
            strategy=strategy,
            student=self.model if needs_model else None,
            exclude=asked,
            input_bound=self._trial.parts.schema.input_bound,
            image_shape=self._trial.parts.schema.image_shape,
            seed=seed,
        )

    def _choose_as_told(self, count: int, seed: int, asked: np.ndarray | None) -> Queries:
        choose, pool = self._trial.cell.choose, self.own.pool
        assert choose
        left = np.setdiff1d(np.arange(len(pool)), [] if asked is None else asked)
        offered = {"scores": self.model.scores(pool[left])} if choose.takes({}, "scores") else {}
        cases = pool[left].reshape(-1, *self._trial.input_shape)
        rows = np.asarray(choose.call({}, cases, count, seed=seed % 2**32, **offered))
        if not (
            rows.shape == (count,)
            and rows.dtype.kind in "iu"
            and np.isin(rows, np.arange(len(left))).all()
            and len(set(rows.tolist())) == count
        ):
            raise InputError(f"{choose.name} must return {count:,} different row numbers of the pool it got")
        return Queries(pool[left[rows]], left[rows])

    def asking(self) -> dict[str, float]:
        asked = {"queries": float(sum(map(len, self._queries))), "sigma": self._panel.design.mechanism.sigma}
        if self._answers:
            answer = Answer.join(self._answers)
            asked["answered"] = float(answer.answered.mean())
            if sent := sum(cost.bytes for cost in answer.costs.values()):
                asked["bytes"] = sent
        return asked

    def quality(self) -> dict[str, float]:
        """Of the released labels: against the vote without noise and, for real cases, against the truth."""
        if not self._answers or not (answer := Answer.join(self._answers)).answered.any():
            return {}
        plain = replace(answer.mechanism, threshold=0.0)
        noiseless, _ = plain.read(plain.decide(np.hstack(self._counts), answer.teachers), self._labels)
        quality = {"agreement": float((answer.labels == noiseless)[answer.answered].mean())}
        if (rows := Queries.join(self._queries).rows) is not None:
            y, known = as_cells(answer, self._labels)
            truth: Records = self.own.pool_truth[rows]
            quality |= self._teachers_accuracy(truth, answer)
            # A handful of answers may hold no label with both classes.
            with suppress(InputError):
                scores = np.where(known, 2.0 * y - 1, np.nan)
                quality |= evaluate(scores, truth, single_label=self._trial.single_label).as_dict()
        return quality

    def _teachers_accuracy(self, truth: Records, answer: Answer) -> dict[str, float]:
        """The mean over single teachers, on the asked cases. Only whole, unclipped votes show it."""
        mechanism = answer.mechanism
        if not (type(mechanism) in _WHOLE_VOTES and truth.known_cells.any()):
            return {}
        shares = np.hstack(self._counts).T / (answer.teachers * mechanism.vote_size)
        if self._trial.single_label:
            return {"teacher_acc": float(shares[truth.y].mean())} if truth.y.any() else {}
        return {"teacher_acc": float(np.where(truth.y, shares, 1 - shares)[truth.known_cells].mean())}

    def learn(self, round: int) -> Iterator[Measure]:
        trial = self._trial
        if not self._answers:
            yield from trial.scored(self.model, "after", self.number, round)
            return
        lesson = Queries.join(self._queries), Answer.join(self._answers), self._panel.design
        self.model = self._student.retrained(*lesson)
        yield from trial.scored(self.model, "after", self.number, round)
        if trial.cell.control and len(self.own.records) and not trial.tuning:
            yield from trial.scored(
                self._student.retrained(*lesson, on_guesses=True), "control", self.number, round
            )
