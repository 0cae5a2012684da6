"""Where a study's jobs run: in this process, in child processes, or on a Dask cluster."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Protocol

from capc.errors import InputError
from capc.study.runners.cluster import Cluster
from capc.study.runners.pool import Pool


class Runner(Protocol):
    def run(self, jobs: Sequence[str]) -> Iterator[tuple[int, str]]:
        """Start the jobs in order, and give each one's index and result as it finishes."""


def runner(*, workers: int, scheduler: str | None) -> AbstractContextManager[Runner]:
    """Nothing starts until there is a job. Workers then last, with what they have read, until the end."""
    if scheduler is not None:
        return closing(Cluster(scheduler))
    if workers < 1:
        raise InputError(f"workers must be at least 1, got {workers}")
    return nullcontext(_ThisProcess()) if workers == 1 else closing(Pool(workers))


class _ThisProcess:
    def run(self, jobs: Sequence[str]) -> Iterator[tuple[int, str]]:
        from capc.study.runners.worker import work

        return enumerate(map(work, jobs))
