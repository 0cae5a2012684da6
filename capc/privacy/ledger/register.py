"""A site's register of cohorts: everyone whom it has trained on, and the cohort that each is in for good.

It holds hashes of ids, with no key. Whoever can guess an id can find it there, so it is patients' data.
"""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from capc.privacy.ledger.base import Ledger

RETIRED = "*"
"""The cohort of people whose true one is not known. They reach no teacher again."""


class CohortRegister(Ledger):
    application_id = int.from_bytes(b"capC")
    tables = ("CREATE TABLE people (person INTEGER PRIMARY KEY, cohort TEXT NOT NULL)",)

    def people(self) -> dict[int, str]:
        """Each person's cohort, by the hash of their id as a signed number."""
        with self._reading():
            return dict(self._rows("SELECT person, cohort FROM people"))

    def enrol(self, people: Iterable[int], cohort: str, column: str) -> None:
        """Those who are in no cohort join this one. `column` held their ids; it is empty if some had none."""
        with self._transaction():
            self._enrol("enrolled", people, cohort, column=column, at=time.time_ns())

    def complete(self, people: Iterable[int], cohort: str, column: str, until: int) -> None:
        """Likewise, on the operator's word that with these, nobody who was trained on `until` is missing."""
        with self._transaction():
            self._enrol("completed", people, cohort, column=column, at=time.time_ns(), until=until)
        self.seal()

    def _enrol(self, event: str, people: Iterable[int], cohort: str, **details: Any) -> None:
        insert = "INSERT OR IGNORE INTO people VALUES (?, ?)"
        added = self._db.executemany(insert, ((person, cohort) for person in people)).rowcount
        self._note(event, cohort=cohort, people=max(added, 0), **details)

    @property
    def since(self) -> int:
        """When it was begun, in nanoseconds, as a charge's sequence is."""
        return next((event["at"] for event in self.log()), time.time_ns())

    @property
    def complete_until(self) -> int:
        """The moment up to which the operator has vouched for it; 0 if never."""
        return max((event.get("until", 0) for event in self.log()), default=0)

    def columns(self) -> set[str]:
        """Those that its ids came from, since it was last completed."""
        found: set[str] = set()
        for event in self.log():
            found = {event["column"]} | (set() if event["event"] == "completed" else found)
        return found

    def cohorts(self) -> set[str]:
        return {event["cohort"] for event in self.log()}

    def _agrees_with(self, events: list[dict[str, Any]]) -> bool:
        logged: Counter[str] = Counter()
        for event in events:
            logged[event["cohort"]] += event["people"]
        return +logged == Counter(dict(self._rows("SELECT cohort, count(*) FROM people GROUP BY cohort")))
