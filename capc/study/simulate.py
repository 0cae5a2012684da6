"""`capc.simulate`: from a table of records to a measured gain, by the public steps."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike

from threadpoolctl import threadpool_limits

from capc.data.dataset import Dataset
from capc.data.load import load
from capc.data.split import split
from capc.errors import InputError
from capc.learn.metrics import evaluate, gain_interval
from capc.learn.pooled import train_pooled
from capc.learn.queries import choose_queries
from capc.learn.student import control, retrain, train_alone
from capc.learn.teachers import train_teachers
from capc.mechanisms import Cost
from capc.progress import Progress, silent
from capc.study.design import design_round
from capc.study.local import LocalConsortium
from capc.study.output import check_folder, save
from capc.study.result import Result
from capc.study.settings import Settings


@contextmanager
def _one_thread() -> Iterator[None]:
    """The matrices are small: on a busy machine, BLAS threads mostly wait for each other."""
    with threadpool_limits(1, user_api="blas"):
        yield


@_one_thread()
def simulate(
    data: Dataset | None = None,
    *,
    answerers: int = 4,
    teachers: int | None = None,
    querier_records: int | None = None,
    pool: int | None = None,
    model: str = "linear",
    mechanism: str = "binary",
    epsilon: float = 8.0,
    delta: float = 1e-5,
    queries: int | None = None,
    ask: str = "cases",
    release: str = "labels",
    engine: str = "secure",
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Result:
    """Play a whole consortium on one table (by default the RAND table), and measure the querier's gain.

    `epsilon` is the most that the run costs any one person at an answerer. `seed` fixes the split, the
    teachers and the queries, and never the noise or the masks. `out` is a folder for the result's files.
    """
    clock = _Clock(progress)
    settings = Settings(
        answerers=answerers,
        teachers=teachers,
        querier_records=querier_records,
        pool=pool,
        model=model,
        mechanism=mechanism,
        epsilon=epsilon,
        delta=delta,
        queries=queries,
        ask=ask,
        release=release,
        engine=engine,
        seed=seed,
    )
    if not isinstance(data, Dataset | None):
        raise InputError(
            f"simulate takes what capc.load(path, labels=...) gives, not a {type(data).__name__}"
        )
    if out is not None:
        check_folder(out, overwrite=overwrite)

    with clock.phase("split"):
        data = load() if data is None else data
        parts = split(data, answerers=answerers, querier_records=querier_records, pool=pool, seed=seed)
        design = design_round(parts, settings)

    with clock.phase("training"):
        alone = train_alone(parts.querier, pool=parts.pool, model=model, seed=seed)
        # A test set that can judge no label is refused here, before any process starts.
        before = evaluate(alone, parts.test)
        ensembles = [
            train_teachers(
                records,
                teachers=count,
                shard_size=design.shard_size,
                model=model,
                seed=seed,
                site=site,
                input_bound=parts.schema.input_bound,
                progress=clock.share("training", site, answerers),
            )
            for site, (records, count) in enumerate(zip(parts.sites, design.teachers, strict=True))
        ]
        cases = choose_queries(parts.pool, design.queries, seed=seed)

    with LocalConsortium(
        ensembles, schema=parts.schema, epsilon=epsilon, delta=delta, engine=engine, progress=progress
    ) as consortium:
        answer = consortium.ask(cases, design.mechanism)

    with clock.phase("retraining"):
        student = retrain(alone, cases, answer, shard_size=design.shard_size, seed=seed)

    with clock.phase("evaluation"):
        guessing = control(alone, cases, answer, shard_size=design.shard_size, seed=seed)
        pooled = train_pooled(parts, model=model, seed=seed)
        result = Result(
            settings=settings,
            dataset=data.name,
            split=parts,
            design=design,
            cases=cases,
            answer=answer,
            epsilon=consortium.spent,
            alone=alone,
            student=student,
            before=before,
            after=evaluate(student, parts.test),
            control=evaluate(guessing, parts.test),
            pooled=evaluate(pooled, parts.test),
            gain=gain_interval(alone, student, parts.test),
            costs={"train": clock.cost("training"), **answer.costs, "retrain": clock.cost("retraining")},
            total_seconds=clock.elapsed(),
            notes=(*data.notes, *parts.notes),
        )
    if out is not None:
        with clock.phase("writing of the results"):
            save(result, out, overwrite=overwrite)
    return result


class _Clock:
    """Announces each phase and times it."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._started = progress, time.perf_counter()
        self._seconds: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._progress(name, 0, 1)
        started = self.elapsed()
        yield
        self._seconds[name] = self.elapsed() - started
        self._progress(name, 1, 1)

    def share(self, name: str, index: int, count: int) -> Progress:
        """Report one of `count` equal steps as its part of the phase."""
        return lambda _, done, total: self._progress(name, index * total + done, count * total)

    def cost(self, name: str) -> Cost:
        return Cost(self._seconds[name])

    def elapsed(self) -> float:
        return time.perf_counter() - self._started
