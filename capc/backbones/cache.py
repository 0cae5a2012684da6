"""Embeddings on disk, by the hash of their record. They are as private as the records.

SQLite's transactions outlast a kill, and a checksum on each row catches damage that SQLite would not see.
The cache only saves time, so nothing that goes wrong with it stops a run.
"""

import hashlib
import logging
import os
import sqlite3
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

VERSION = 2
"""Raise it when the layout changes, or when the same record, backbone and recipe would give other numbers."""
_CHECK_BYTES = 16
_PASSING = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


def default_folder() -> Path | None:
    chosen = os.environ.get("CAPC_EMBEDDINGS", "").strip()
    if chosen.lower() in ("off", "0", "no", "none", "false"):
        return None
    return Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "capc", "embeddings"))


class EmbeddingCache:
    """One backbone's embeddings. With no folder, it keeps nothing."""

    def __init__(self, folder: Path | None, backbone: str) -> None:
        self._backbone = backbone
        # A level of our own can be made private, whatever else the user's folder holds.
        self._path = folder and folder / f"capc-v{VERSION}" / f"{backbone}.sqlite"

    def get(self, keys: Iterable[bytes]) -> dict[bytes, np.ndarray]:
        found = {}

        def read(database: sqlite3.Connection) -> None:
            for key in keys:
                for (row,) in database.execute("SELECT CAST(row AS BLOB) FROM vectors WHERE key = ?", (key,)):
                    if row and row == self._checked(key, row[_CHECK_BYTES:]):
                        found[key] = np.frombuffer(row, "<f4", offset=_CHECK_BYTES)

        self._attempt(read)
        return found

    def put(self, vectors: Mapping[bytes, np.ndarray]) -> None:
        rows = [(key, self._checked(key, vector.astype("<f4").tobytes())) for key, vector in vectors.items()]
        if rows:
            self._attempt(lambda database: database.executemany("REPLACE INTO vectors VALUES (?, ?)", rows))

    def _checked(self, key: bytes, content: bytes) -> bytes:
        return hashlib.sha256(self._backbone.encode() + key + content).digest()[:_CHECK_BYTES] + content

    def _attempt(self, work: Callable[[sqlite3.Connection], object]) -> None:
        if self._path is None:
            return
        try:
            path = self._path.expanduser()
            try:
                _transact(path, work)
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode & 0xFF in _PASSING:
                    raise
                path.unlink(missing_ok=True)  # damaged
                _transact(path, work)
        except (OSError, RuntimeError, sqlite3.Error) as error:
            logging.getLogger("capc").warning(
                "Embeddings are not cached, as %s cannot be used: %s. Set CAPC_EMBEDDINGS to another folder.",
                self._path.parent,
                getattr(error, "strerror", None) or error,
            )
            self._path = None


def _transact(path: Path, work: Callable[[sqlite3.Connection], object]) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.chmod(0o700)
    if not path.exists():
        path.touch(mode=0o600)  # SQLite gives its journal the same mode
    with closing(sqlite3.connect(path, timeout=30)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, row BLOB)")
        work(database)
