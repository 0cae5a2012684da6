"""Run a study's jobs on a Dask cluster. Only strings go out and come back."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any

import capc
from capc.errors import InputError, PeerFailed
from capc.extras import require

CONNECT_SECONDS = 10.0
WORKERLESS_SECONDS = 60.0
"""How long a cluster may be without any worker, at the start or on the way."""
_POLL_SECONDS = 1.0
_FETCH_SECONDS = 30.0

# Jobs seed torch's generator, which all the threads of a process share.
_ONE_JOB = threading.Lock()


class Cluster:
    def __init__(self, address: str) -> None:
        if not address.strip():
            raise InputError("the scheduler's address is empty. Give one like tcp://HOST:8786")
        self._dask = require("distributed", extra="dask", purpose="A study on a cluster")
        self._address = address
        self._client: Any = None

    def run(self, jobs: Sequence[str]) -> Iterator[tuple[int, str]]:
        if not jobs:
            return
        if self._client is None:
            self._connect()
        finished: SimpleQueue[Any] = SimpleQueue()
        indices = {}
        with self._explained():
            self._check_workers()
            for index, job in enumerate(jobs):
                # pure=False: another study's equal job may have read other files.
                future = self._client.submit(study_job, job, capc.__version__, pure=False, priority=-index)
                indices[future] = index
                future.add_done_callback(finished.put)
        while indices:
            with self._explained():
                future = self._patiently(finished.get)
                # A result is computed again if its worker dies before it has been fetched.
                result = self._patiently(future.result, _FETCH_SECONDS)
            yield indices.pop(future), result

    def close(self) -> None:
        """The scheduler then drops the jobs that have not started."""
        if self._client is not None:
            self._client.close()

    def _connect(self) -> None:
        try:
            self._client = self._dask.Client(self._address, timeout=CONNECT_SECONDS, set_as_default=False)
        except OSError:
            raise PeerFailed(
                f"no Dask scheduler answers at {self._address}. Start one with `dask scheduler`, "
                "and give the address that it prints"
            ) from None
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"cannot use the scheduler's address {self._address!r}, which should be like "
                f"tcp://HOST:8786: {error}"
            ) from None

    def _check_workers(self) -> None:
        # Nested, so that it travels as code: a worker that lacks capc could not import it.
        def installed() -> str:
            try:
                import capc
            except ImportError:
                return "no capc"
            return f"capc {getattr(capc, '__version__', 'of no version')}"

        self._wait_for_a_worker()
        # A worker that dies meanwhile is left out.
        for worker, found in sorted(self._client.run(installed, on_error="ignore").items()):
            _require_same(f"the Dask worker {worker}", found, f"capc {capc.__version__}")

    def _patiently(self, fetch: Callable[..., Any], seconds: float = _POLL_SECONDS) -> Any:
        """Wait as long as there is a worker. Dask itself would wait for ever without one."""
        while True:
            try:
                return fetch(timeout=seconds)
            except (Empty, TimeoutError):
                self._wait_for_a_worker()

    def _wait_for_a_worker(self) -> None:
        deadline = time.monotonic() + WORKERLESS_SECONDS
        while not self._client.nthreads():
            if time.monotonic() >= deadline:
                raise PeerFailed(
                    f"the Dask scheduler at {self._address} has had no worker for {WORKERLESS_SECONDS:g} s. "
                    f"Start some with `dask worker {self._address} --nthreads 1`"
                )
            time.sleep(_POLL_SECONDS)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._dask.KilledWorker:
            raise PeerFailed(
                "several Dask workers in turn died on the same job. If memory ran out, raise "
                "`dask worker --memory-limit`; otherwise see their logs. Finished runs are kept"
            ) from None
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, CancelledError | OSError):
                raise
            raise PeerFailed(
                f"lost the Dask scheduler at {self._address}. Finished runs are kept: "
                "once it is back, the same command resumes"
            ) from None


def study_job(job: str, version: str) -> str:
    """Run on a worker, which may have joined after the others were checked."""
    _require_same("a Dask worker", f"capc {capc.__version__}", f"capc {version}")
    from capc.study.runners.worker import work

    with _ONE_JOB:
        return work(job)


def _require_same(worker: str, found: str, wanted: str) -> None:
    if found != wanted:
        raise InputError(f"{worker} has {found}. Install {wanted} there, and restart the worker")
