"""The rounds that a serving party has under way. They live in memory: a restart ends them."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from capc.errors import ProtocolError, Refused

State = TypeVar("State")

NO_SUCH_ROUND = "you have no such round under way"
IDLE_SECONDS = 900
UNHELD_SECONDS = 10
"""For a querier whose link has dropped to take hold of its round again."""
LONGEST_SECONDS = 24 * 3600
MAX_OPEN = 16
ROUNDS_A_SECOND, BURST = 50, 500
"""For each querier."""


class OpenRounds(Generic[State]):
    def __init__(self) -> None:
        self._rounds: dict[str, tuple[str, State]] = {}
        self._used: dict[str, float] = {}
        self._opened: dict[str, float] = {}
        self._holds: Counter[str] = Counter()
        self._let_go: dict[str, float] = {}
        self.begun = 0

    def __len__(self) -> int:
        self._expire()
        return len(self._rounds)

    def make_room(self, querier: str) -> None:
        self._expire()
        if sum(owner == querier for owner, _ in self._rounds.values()) >= MAX_OPEN:
            raise Refused(f"{querier} has {MAX_OPEN} rounds under way; finish one first")

    def items(self) -> list[tuple[str, State]]:
        self._expire()
        return [(round_id, state) for round_id, (_, state) in self._rounds.items()]

    def add(self, round_id: str, querier: str, state: State) -> None:
        self._rounds[round_id], self._used[round_id] = (querier, state), time.monotonic()
        self._opened[round_id] = time.monotonic()
        self.begun += 1

    def get(self, round_id: str, querier: str | None = None) -> State:
        """The round's state; where a querier is named, only if the round is theirs."""
        if round_id not in self._rounds or querier not in (None, self._rounds[round_id][0]):
            raise Refused(NO_SUCH_ROUND)
        self._used[round_id] = time.monotonic()
        return self._rounds[round_id][1]

    @contextmanager
    def held(self, round_id: str) -> Iterator[None]:
        """A round ends soon after the last such block has: its querier has died, or has given it up."""
        self._holds[round_id] += 1
        self._let_go.pop(round_id, None)
        try:
            yield
        finally:
            self._holds -= Counter([round_id])
            if round_id in self._rounds and not self._holds[round_id]:
                self._let_go[round_id] = time.monotonic()

    def is_let_go(self, round_id: str) -> bool:
        return round_id in self._let_go

    def drop(self, round_id: str) -> None:
        for each in (self._rounds, self._used, self._opened, self._let_go):
            each.pop(round_id, None)

    def __contains__(self, round_id: object) -> bool:
        self._expire()
        return round_id in self._rounds

    def _expire(self) -> None:
        for round_id, used in list(self._used.items()):
            idle = math.inf if self._holds[round_id] else used + IDLE_SECONDS
            unheld = self._let_go.get(round_id, math.inf) + UNHELD_SECONDS
            if time.monotonic() > min(idle, unheld, self._opened[round_id] + LONGEST_SECONDS):
                self.drop(round_id)


class Once:
    """Steps that must not run twice, since a second run would reuse their masks."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, step: str) -> None:
        if step in self._taken:
            raise ProtocolError(f"{step} has been served once already")
        self._taken.add(step)


class Pace:
    """A token bucket for each querier. A round of no queries is free, but still takes room in the ledgers."""

    def __init__(self) -> None:
        self._due: dict[str, float] = {}

    def take(self, querier: str) -> None:
        now = time.monotonic()
        due = max(now, self._due.get(querier, now)) + 1 / ROUNDS_A_SECOND
        if due > now + BURST / ROUNDS_A_SECOND:
            raise Refused(f"{querier} opens more than {ROUNDS_A_SECOND} rounds a second; ask in larger ones")
        self._due[querier] = due
