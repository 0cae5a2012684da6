"""What answerers and queriers keep against the day when the guardian's ledger is an older copy."""

from collections.abc import Iterable

from capc.privacy.ledger.base import Ledger


class WitnessLedger(Ledger):
    """It holds outcomes that the guardian signed. They vouch for themselves, so the log leaves them out."""

    def witness(self, outcomes: Iterable[tuple[str, int, bytes]]) -> None:
        """Keep each round's sequence and signed outcome."""
        with self._transaction():
            self._rows(
                "CREATE TABLE IF NOT EXISTS witnessed"
                " (round TEXT PRIMARY KEY, sequence INTEGER NOT NULL, proof BLOB NOT NULL)"
            )
            self._rows("CREATE INDEX IF NOT EXISTS witnessed_in_order ON witnessed (sequence)")
            self._db.executemany("INSERT OR REPLACE INTO witnessed VALUES (?, ?, ?)", outcomes)

    def witnessed(self, after: int = 0) -> list[bytes]:
        """Oldest first."""
        return [proof for _, proof in self._witnessed("WHERE sequence > ? ORDER BY sequence", after)]

    def has_witnessed(self, round_id: str) -> bool:
        return bool(self._witnessed("WHERE round = ?", round_id))

    def last_witnessed(self) -> tuple[int, bytes]:
        return next(iter(self._witnessed("ORDER BY sequence DESC LIMIT 1")), (0, b""))

    def _witnessed(self, clause: str, *arguments: int | str) -> list[tuple[int, bytes]]:
        if not self._has("witnessed"):
            return []
        return self._rows(f"SELECT sequence, proof FROM witnessed {clause}", *arguments)
