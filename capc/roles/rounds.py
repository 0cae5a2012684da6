"""The rounds that a serving party has under way. They live in memory: a restart ends them."""

import time
from typing import Generic, TypeVar

from capc.errors import ProtocolError, Refused

State = TypeVar("State")

IDLE_SECONDS = 900
LONGEST_SECONDS = 24 * 3600
MOST_OPEN = 16
"""For each querier."""


class OpenRounds(Generic[State]):
    def __init__(self) -> None:
        self._rounds: dict[str, tuple[str, State]] = {}
        self._used: dict[str, float] = {}
        self._opened: dict[str, float] = {}
        self.begun = 0

    def __len__(self) -> int:
        self._expire()
        return len(self._rounds)

    def make_room(self, querier: str) -> None:
        self._expire()
        if sum(owner == querier for owner, _ in self._rounds.values()) >= MOST_OPEN:
            raise Refused(f"{querier} has {MOST_OPEN} rounds under way; finish one first")

    def add(self, round_id: str, querier: str, state: State) -> None:
        self._rounds[round_id], self._used[round_id] = (querier, state), time.monotonic()
        self._opened[round_id] = time.monotonic()
        self.begun += 1

    def get(self, round_id: str, querier: str | None = None) -> State:
        """The round's state; where a querier is named, only if the round is theirs."""
        if round_id not in self._rounds or querier not in (None, self._rounds[round_id][0]):
            raise Refused("you have no such round under way")
        self._used[round_id] = time.monotonic()
        return self._rounds[round_id][1]

    def drop(self, round_id: str) -> None:
        self._rounds.pop(round_id, None)
        self._used.pop(round_id, None)
        self._opened.pop(round_id, None)

    def __contains__(self, round_id: str) -> bool:
        self._expire()
        return round_id in self._rounds

    def _expire(self) -> None:
        for round_id, used in list(self._used.items()):
            if time.monotonic() > min(used + IDLE_SECONDS, self._opened[round_id] + LONGEST_SECONDS):
                self.drop(round_id)


class Once:
    """Steps that must not run twice, since a second run would reuse their masks."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, step: str) -> None:
        if step in self._taken:
            raise ProtocolError(f"{step} has been served once already")
        self._taken.add(step)
