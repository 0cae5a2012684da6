"""The durable records of what has been spent: the guardian's ledger, and each answerer's own.

Prices are floats that were rounded up. They are summed as exact fractions.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar

from capc.errors import InputError, Refused
from capc.privacy.accounting import Budget

VERSION = 1


class _Ledger:
    application_id: ClassVar[int]
    tables: ClassVar[tuple[str, ...]]

    def __init__(self, path: Path | str, budget: Budget) -> None:
        self.budget = budget
        try:
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            # EXTRA also syncs the folder, so a commit outlives a power cut.
            self._db.execute("PRAGMA synchronous = EXTRA")
        except sqlite3.Error as error:
            raise InputError(f"cannot open the ledger {path}: {error}") from None
        with self._transaction():
            if not self._rows("SELECT 1 FROM sqlite_master"):
                for table in self.tables:
                    self._db.execute(table)
                self._db.execute(f"PRAGMA application_id = {self.application_id}")
                self._db.execute(f"PRAGMA user_version = {VERSION}")
        if self._rows("PRAGMA application_id") != [(self.application_id,)]:
            raise InputError(f"{path} is not this role's ledger")
        if self._rows("PRAGMA user_version") != [(VERSION,)]:
            raise InputError(f"the ledger {path} has a newer format; upgrade capc")

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            self._db.execute("BEGIN IMMEDIATE")
            with self._db:
                yield
        except sqlite3.Error as error:
            raise Refused(f"the ledger cannot be written, so nothing is released: {error}") from None

    def _rows(self, query: str, *arguments: Any) -> list[Any]:
        return self._db.execute(query, arguments).fetchall()

    def _total(self, query: str, *arguments: Any) -> Fraction:
        return sum((Fraction(price) for (price,) in self._rows(query, *arguments)), Fraction(0))

    def close(self) -> None:
        self._db.close()


@dataclass(frozen=True)
class Entry:
    """A round in the guardian's ledger. It has an outcome once it has ended, and a share if charged."""

    querier: str
    ticket: bytes
    outcome: bytes | None
    share: bytes | None = field(repr=False)


class GuardianLedger(_Ledger):
    application_id = int.from_bytes(b"capG")
    tables = (
        "CREATE TABLE rounds (round TEXT PRIMARY KEY, opened TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,"
        " querier TEXT NOT NULL, ticket BLOB NOT NULL, outcome BLOB, share BLOB)",
        "CREATE TABLE charges (answerer TEXT NOT NULL, round TEXT NOT NULL REFERENCES rounds,"
        " rho REAL NOT NULL CHECK (rho >= 0), PRIMARY KEY (answerer, round))",
    )

    def spent(self, answerer: str) -> Fraction:
        return self._total("SELECT rho FROM charges WHERE answerer = ?", answerer)

    def entry(self, round_id: str) -> Entry | None:
        rows = self._rows("SELECT querier, ticket, outcome, share FROM rounds WHERE round = ?", round_id)
        return Entry(*rows[0]) if rows else None

    def open(
        self, round_id: str, querier: str, ticket: bytes, answerers: Sequence[str], price: float
    ) -> None:
        """Record a round that the budget could afford. Nothing is charged yet."""
        with self._transaction():
            for answerer in answerers:
                self.budget.check(answerer, self.spent(answerer), price)
            self._rows(
                "INSERT INTO rounds (round, querier, ticket) VALUES (?, ?, ?)", round_id, querier, ticket
            )

    def charge(
        self, round_id: str, voters: Sequence[str], price: float, outcome: bytes, share: bytes
    ) -> None:
        """Store the voters, their charge and the noised share: all of them, or none."""
        with self._transaction():
            if not self._end(round_id, outcome, share):
                raise Refused("this round has already ended")
            for voter in voters:
                self.budget.check(voter, self.spent(voter), price)
                self._rows("INSERT INTO charges VALUES (?, ?, ?)", voter, round_id, price)

    def void(self, round_id: str, outcome: bytes) -> None:
        """End a round for free, unless it has ended already."""
        with self._transaction():
            self._end(round_id, outcome, None)

    def _end(self, round_id: str, outcome: bytes, share: bytes | None) -> bool:
        update = "UPDATE rounds SET outcome = ?, share = ? WHERE round = ? AND outcome IS NULL"
        return self._db.execute(update, (outcome, share, round_id)).rowcount == 1


class AnswererLedger(_Ledger):
    application_id = int.from_bytes(b"capA")
    tables = (
        "CREATE TABLE rounds (round TEXT PRIMARY KEY, started TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,"
        " querier TEXT NOT NULL, rho REAL NOT NULL CHECK (rho >= 0),"
        " state TEXT NOT NULL CHECK (state IN ('reserved', 'committed', 'void', 'kept')),"
        " handed_over INTEGER NOT NULL DEFAULT 0)",
    )

    def spent(self) -> Fraction:
        """A reservation counts as spent until the guardian says otherwise."""
        return self._total("SELECT rho FROM rounds WHERE state != 'void'")

    def committed(self) -> Fraction:
        return self._total("SELECT rho FROM rounds WHERE state = 'committed'")

    def unresolved(self) -> list[str]:
        return [round_id for (round_id,) in self._rows("SELECT round FROM rounds WHERE state = 'reserved'")]

    def reserve(self, round_id: str, querier: str, price: float) -> None:
        """Succeeds once for a round, so that no mask is used again after a restart."""
        with self._transaction():
            if self._rows("SELECT 1 FROM rounds WHERE round = ?", round_id):
                raise Refused("this ticket has been used; open a new round")
            self.budget.check("this answerer", self.spent(), price)
            insert = "INSERT INTO rounds (round, querier, rho, state) VALUES (?, ?, ?, 'reserved')"
            self._rows(insert, round_id, querier, price)

    def hand_over(self, round_id: str) -> None:
        with self._transaction():
            self._rows("UPDATE rounds SET handed_over = 1 WHERE round = ?", round_id)

    def settle(self, round_id: str, *, charged: bool, doubtful: bool = False) -> None:
        """A doubtful void refunds only a round that was never handed over."""
        with self._transaction():
            query = "SELECT handed_over FROM rounds WHERE round = ? AND state = 'reserved'"
            for (handed_over,) in self._rows(query, round_id):
                state = "committed" if charged else "kept" if doubtful and handed_over else "void"
                self._rows("UPDATE rounds SET state = ? WHERE round = ?", state, round_id)
