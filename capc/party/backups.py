"""One file for all of a party's ledgers. It is a copy of the first, with the others inside in a table.

So it is still what a backup of one ledger is, and release 0.1 can restore that one from it.
"""

import shutil
import sqlite3
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

from capc.errors import InputError
from capc.files import put_in_place, writing
from capc.party import ledgers
from capc.party.config import Config
from capc.party.ledgers import KINDS, REGISTER, Kind
from capc.privacy.ledger.base import create_private

_TABLE = "other_ledgers"
_PIECE_BYTES = 1 << 24
"""SQLite takes no value above a gigabyte."""


def back_up(config: Config, role: str | None, path: Path) -> list[Kind]:
    """Gives the ledgers that the file holds. It appears whole or not at all, and replaces nothing."""
    kinds = ledgers.chosen(config, role)
    taken = InputError(f"{path} is there already; choose another name")
    if path.exists() or path.is_symlink():
        raise taken
    with writing(path), tempfile.TemporaryDirectory(prefix=".capc-", dir=path.parent) as folder:
        first, *others = drafts = [Path(folder, kind) for kind in kinds]
        for kind, draft in zip(kinds, drafts, strict=True):
            with closing(ledgers.opened(config, kind)) as ledger:
                try:
                    ledger.backup(draft)
                except InputError as error:
                    raise InputError(str(error).replace(str(draft), str(path))) from None
        try:
            _pack(first, others)
            create_private(path)
        except sqlite3.Error as error:
            raise InputError(f"cannot write {path}: {error}; check the free space") from None
        except FileExistsError:
            raise taken from None
        put_in_place(first, path)
    return kinds


def _pack(first: Path, others: list[Path]) -> None:
    with closing(sqlite3.connect(first)) as db, db:
        # There is one already if somebody has put a backup in a ledger's place by hand.
        _drop_others(db)
        for other in others:
            db.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE} (kind TEXT NOT NULL, piece BLOB NOT NULL)")
            with other.open("rb") as file:
                pieces = ((other.name, piece) for piece in iter(partial(file.read, _PIECE_BYTES), b""))
                db.executemany(f"INSERT INTO {_TABLE} VALUES (?, ?)", pieces)


def _drop_others(db: sqlite3.Connection) -> None:
    db.execute("PRAGMA secure_delete = ON")
    db.execute(f"DROP TABLE IF EXISTS {_TABLE}")


def unpack(config: Config, backup: Path, folder: Path) -> dict[Kind, Path]:
    """Each of this party's ledgers that the backup holds, checked, as a file in `folder`."""
    own = [
        each for each in KINDS if each in config.roles or (each == REGISTER and "answerer" in config.roles)
    ]
    first = _first_kind(backup, own)
    drafts = {first: folder / first}
    create_private(drafts[first])
    shutil.copyfile(backup, drafts[first])
    try:
        with closing(sqlite3.connect(drafts[first])) as db:
            if db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [_TABLE]).fetchall():
                for kind in (each for each in own if each != first):
                    for (piece,) in db.execute(
                        f"SELECT piece FROM {_TABLE} WHERE kind = ? ORDER BY rowid", [kind]
                    ):
                        drafts.setdefault(kind, folder / kind).touch(0o600)
                        with drafts[kind].open("ab") as file:
                            file.write(piece)
            _drop_others(db)
        for kind, draft in drafts.items():
            KINDS[kind](draft).close()
    except (InputError, sqlite3.Error, TypeError, UnicodeDecodeError) as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            raise InputError(f"the disk of {folder.parent} is full; free some space") from None
        raise InputError(
            f"the backup {backup} is damaged, or of a newer format; give another, or leave out `from`"
        ) from None
    return drafts


def _first_kind(backup: Path, own: list[Kind]) -> Kind:
    try:
        with backup.open("rb") as file:
            # Where SQLite's header keeps it.
            application_id = int.from_bytes(file.read(72)[68:])
    except OSError as error:
        raise InputError(f"cannot read {backup}: {error.strerror}; check `from`") from None
    for kind in own:
        if KINDS[kind].application_id == application_id:
            return kind
    raise InputError(f"{backup} is no backup of this party's ledgers; give one from `capc ledger backup`")
