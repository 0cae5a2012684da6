"""End a command in order on Ctrl-C or a polite kill, and say in which phase."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from capc.errors import CapcError
from capc.progress import Progress

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_TIDY_SECONDS = 5


class Stopped(CapcError):
    def __init__(self, number: int, phase: str = "") -> None:
        cause = "interrupted" if number == signal.SIGINT else f"stopped by {signal.Signals(number).name}"
        super().__init__(f"{cause} during the {phase}" if phase else cause)
        self.exit_status = 128 + number


@contextmanager
def stoppable(progress: Progress) -> Iterator[Progress]:
    """Give a Progress that notes the phase. A signal unwinds the block, and leaves it as Stopped."""
    phase = "start"
    stopped: Stopped | None = None
    deaf_until = 0.0

    def follow(name: str, done: int, total: int) -> None:
        nonlocal phase
        phase = name
        progress(name, done, total)

    def stop(number: int, _: object) -> None:
        nonlocal stopped, deaf_until
        # An impatient second Ctrl-C must not cut the clean-up short.
        if time.monotonic() >= deaf_until:
            stopped, deaf_until = stopped or Stopped(number, phase), time.monotonic() + _TIDY_SECONDS
            raise KeyboardInterrupt

    # A signal that nohup or a shell has switched off stays off.
    previous = {n: signal.signal(n, stop) for n in _SIGNALS if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield follow
    except BaseException:
        # Compiled code may have turned the interrupt into an error of its own.
        if stopped is None:
            raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_IGN if stopped else handler)
    if stopped:
        raise stopped
