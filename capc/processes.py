"""The one way to start processes. Children take orders in lines of JSON, and cannot outlive their parent."""

import json
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any

from capc.errors import PeerFailed

Message = dict[str, Any]


def python(*arguments: str) -> list[str]:
    """The command for this interpreter. With -P, no file in the working folder can stand in for a library."""
    return [sys.executable, "-P", *arguments]


def _environment(threads: int) -> dict[str, str]:
    """Numerical libraries read their limits as they load, and each of their threads reserves memory."""
    limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    return {"GRPC_VERBOSITY": "NONE", **os.environ, **limits, "PYTHONUTF8": "1"}


def output_of(command: Sequence[str], content: bytes) -> bytes | None:
    """What a command prints when it reads `content`, or None if it fails."""
    ran = subprocess.run(command, input=content, capture_output=True, env=_environment(1))
    return None if ran.returncode else ran.stdout


class Children:
    def __init__(
        self, commands: Mapping[str, Sequence[str]], *, threads: int = 1, env: Mapping[str, str] = {}
    ) -> None:
        self.processes: dict[str, subprocess.Popen[str]] = {}
        self._lines: SimpleQueue[tuple[str, str | None]] = SimpleQueue()
        self.stop = weakref.finalize(self, _stop, self.processes)
        for name, command in commands.items():
            self.processes[name] = process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                encoding="utf-8",
                env={**_environment(threads), **env},
                # Ctrl-C then reaches this process alone, which ends the others in order.
                start_new_session=True,
            )
            threading.Thread(target=_listen, args=(name, process.stdout, self._lines), daemon=True).start()

    def order(
        self, orders: Mapping[str, Message], on_progress: Callable[[int], None] = lambda done: None
    ) -> dict[str, Message]:
        """Give each named child its order, and wait for their replies."""
        for name, order in orders.items():
            # A child that has died is reported below.
            with suppress(BrokenPipeError):
                print(json.dumps(order), file=self.processes[name].stdin, flush=True)
        replies: dict[str, Message] = {}
        while len(replies) < len(orders):
            name, line = self._lines.get()
            if line is None:
                raise PeerFailed(f"the process of {name} has died")
            if "progress" in (message := json.loads(line)):
                on_progress(message["progress"])
            else:
                replies[name] = message
        return replies


def _listen(name: str, output: IO[str], lines: SimpleQueue[tuple[str, str | None]]) -> None:
    with output:
        for line in output:
            lines.put((name, line))
    lines.put((name, None))


def _stop(processes: Mapping[str, subprocess.Popen[str]]) -> None:
    for process in processes.values():
        process.kill()
    for process in processes.values():
        process.wait()
        if process.stdin:
            with suppress(BrokenPipeError):
                process.stdin.close()


class Parent:
    """A child's end. It exits when its standard input closes, even in the middle of an order."""

    def __init__(self) -> None:
        self._orders: SimpleQueue[Message] = SimpleQueue()
        # Libraries print too. That goes to standard error, so that only replies reach the parent.
        self._replies = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        # Its own reader: one that waits on sys.stdin holds a lock which Python needs in order to exit.
        for line in os.fdopen(os.dup(sys.stdin.fileno()), encoding="utf-8"):
            self._orders.put(json.loads(line))
        os._exit(0)

    def __iter__(self) -> Iterator[Message]:
        while True:
            yield self._orders.get()

    def reply(self, **message: Any) -> None:
        print(json.dumps(message), file=self._replies, flush=True)
