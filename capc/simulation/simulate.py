"""`capc.simulate`: from a table of records to a measured gain, by the public steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from capc.data.dataset import Dataset
from capc.data.splitting.groups import group_by
from capc.data.splitting.split import Split, split
from capc.engines.local import LocalConsortium
from capc.learn.metrics import Metrics, Model, evaluate, gain_interval
from capc.learn.queries.choosing import Queries, choose_queries
from capc.learn.teachers.training import train_teachers
from capc.mechanisms import Answer, Mechanism
from capc.progress import Progress, silent
from capc.simulation import voting
from capc.simulation.caveats import caveats
from capc.simulation.clock import Clock
from capc.simulation.design import Design, design_round
from capc.simulation.learners import OwnLearner, PoolLearner
from capc.simulation.outcome import Outcome, subgroups
from capc.simulation.report.output import check_folder, file_names, save
from capc.simulation.result import Result
from capc.simulation.settings import Settings


@contextmanager
def _one_thread() -> Iterator[None]:
    """The matrices are small: on a busy machine, BLAS threads mostly wait for each other."""
    with threadpool_limits(1, user_api="blas"):
        yield


@_one_thread()
def simulate(
    data: Dataset | None = None,
    *,
    answerers: int | None = None,
    teachers: int | None = None,
    queriers: int = 1,
    querier_records: int | None = None,
    pool: int | None = None,
    partition: str = "even",
    split_by: str | None = None,
    model: str = "linear",
    student: str | None = None,
    mechanism: str | type[Mechanism] | None = None,
    tau: float | None = None,
    clip: str | None = None,
    threshold: float | None = None,
    sigma_threshold: float | None = None,
    release: str = "labels",
    publish: bool = False,
    epsilon: float = 8.0,
    delta: float = 1e-5,
    queries: int | None = None,
    ask: str | None = None,
    choose: str | None = None,
    rounds: int = 1,
    queries_are: str = "secret",
    report_by: str | None = None,
    engine: str = "secure",
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Result:
    """Play a whole consortium on one table (by default the RAND table), and measure the querier's gain.

    `epsilon` is the most that the run costs any one person at an answerer, and `queries` counts those of
    all queriers and rounds. `mechanism` is a name, or a subclass of `Mechanism`. `seed` fixes the split,
    the teachers and the first queries, and never the noise or the masks. `out` is a folder for the files.
    `student`, "fixmatch" or "pate-g", gives the querier a network that learns from its pool too.
    """
    given = locals()
    settings, clock = Settings(**{each.name: given[each.name] for each in fields(Settings)}), Clock(progress)
    if out is not None:
        check_folder(out, file_names(queriers, release), overwrite=overwrite)

    with clock.phase("split"):
        data, kind = voting.match(data, mechanism)
        voting.check(kind, settings)
        parts = split(
            data,
            answerers=answerers,
            queriers=queriers,
            querier_records=querier_records,
            pool=pool,
            partition=partition,
            split_by=split_by,
            seed=seed,
        )
        groups = (
            None if report_by is None else group_by(data, report_by, parts.test_rows, option="--report-by")
        )
        run = _Run(settings, parts, design_round(parts, settings, kind), clock)

    with clock.phase("training"):
        alone = [run.learner.alone(querier) for querier in range(queriers)]
        # A test set that can judge no label is refused here, before any process starts.
        run.evaluate(alone[0])
        ensembles = [run.train_teachers(site) for site in range(len(parts.sites))]

    with LocalConsortium(
        ensembles,
        schema=parts.schema,
        epsilon=epsilon,
        delta=delta,
        sites_per_person=parts.sites_per_person,
        engine=engine,
        queries_are=queries_are,
        mechanisms=[] if kind.__module__.startswith("capc.") else [kind],
        trusting=[kind.name],
        progress=progress,
    ) as consortium:
        outcomes = tuple(run.learn(querier, own, consortium) for querier, own in enumerate(alone))

    with clock.phase("evaluation"):
        asking = Answer.join([outcome.answer for outcome in outcomes]).costs
        result = Result(
            settings=settings,
            dataset=data.name,
            class_column=data.class_column,
            split=parts,
            design=run.design,
            outcomes=outcomes,
            epsilon=consortium.spent,
            data_dependent_epsilon=consortium.data_dependent_epsilon,
            pooled=run.evaluate(run.learner.pooled()),
            subgroups=subgroups(groups, parts, outcomes) if groups else (),
            costs={"train": clock.cost("training"), **asking, "retrain": clock.cost("retraining")},
            total_seconds=clock.elapsed(),
            caveats=caveats(data, parts, settings, run.design, helped=all(o.gain.low > 0 for o in outcomes)),
            notes=(*data.notes, *parts.notes),
        )
    if out is not None:
        with clock.phase("writing of the results"):
            save(result, out, overwrite=overwrite)
    return result


@dataclass(frozen=True)
class _Run:
    """The public steps, with one simulation's settings filled in."""

    settings: Settings
    parts: Split
    design: Design
    clock: Clock

    @property
    def learner(self) -> OwnLearner | PoolLearner:
        if self.settings.student:
            return PoolLearner(self.settings, self.parts)
        return OwnLearner(self.settings, self.parts, self.design)

    def train_teachers(self, site: int) -> Any:
        design, schema, records = self.design, self.parts.schema, self.parts.sites[site]
        shards: dict[str, Any] = {"teachers": design.teachers[site], "shard_size": design.shard_sizes[site]}
        if design.models[site] == "trees":
            from capc.learn.teachers.trees import tree_teachers

            return tree_teachers(records, **shards, seed=self.settings.seed, site=site)
        return train_teachers(
            records,
            **shards,
            model=design.models[site],
            mechanism=design.mechanism.name,
            single_label=schema.single_label,
            seed=self.settings.seed,
            site=site,
            input_bound=schema.input_bound,
            progress=self.clock.share("training", site, len(design.teachers)),
        )

    def learn(self, querier: int, alone: Any, consortium: LocalConsortium) -> Outcome:
        """One querier's rounds. Each is chosen with the student of those before."""
        settings, design = self.settings, self.design
        choose = partial(
            choose_queries,
            self.parts.queriers[querier].pool,
            ask=design.ask,
            strategy=settings.choose or "diversity",
            input_bound=self.parts.schema.input_bound,
            image_shape=self.parts.schema.image_shape,
        )
        student, asked, answers, rows = alone, [], [], np.empty(0, int)
        for turn, count in enumerate(design.batches[querier], start=querier * settings.rounds):
            asked.append(choose(count, student=student, exclude=rows, seed=settings.seed + (turn << 32)))
            answers.append(consortium.ask(asked[-1], design.mechanism))
            cases, answer = Queries.join(asked), Answer.join(answers)
            rows = rows if cases.rows is None else cases.rows
            with self.clock.phase("retraining"):
                student = self.learner.retrained(querier, alone, cases, answer)
        with self.clock.phase("evaluation"):
            return Outcome(
                cases=cases,
                answer=answer,
                alone=alone,
                student=student,
                before=self.evaluate(alone),
                after=self.evaluate(student),
                control=self.evaluate(self.learner.retrained(querier, alone, cases, answer, on_guesses=True)),
                gain=gain_interval(alone, student, self.parts.test),
            )

    def evaluate(self, model: Model) -> Metrics:
        return evaluate(model, self.parts.test, single_label=self.parts.schema.single_label)
