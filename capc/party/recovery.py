"""Mend a party's ledgers. No file is deleted, and no charge is lost."""

import datetime
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from capc.errors import InputError
from capc.files import own_like, put_in_place, writing
from capc.net.consortium import Role
from capc.party import ledgers
from capc.party.config import Config
from capc.privacy.ledger import GuardianLedger, Ledger, LedgerLost


@dataclass(frozen=True)
class Mended:
    role: Role
    action: str
    """kept, restored or created."""
    set_aside: str | None = None
    awaited: Sequence[str] = ()


def recover(config: Config, backup: Path | None, without: Sequence[str]) -> list[Mended]:
    if without and "guardian" not in config.roles:
        raise InputError("only the guardian waits for answerers; leave out `without`")
    answerers = []
    if "guardian" in config.roles:
        answerers = [member.name for member in config.load_consortium().having("answerer")]
    role = _role_of(backup, config) if backup else None
    return [
        _mend(config, each, backup if each == role else None, answerers, without)
        for each in ledgers.chosen(config, None)
    ]


def _role_of(backup: Path, config: Config) -> Role:
    try:
        with backup.open("rb") as file:
            # Where SQLite's header keeps it.
            application_id = int.from_bytes(file.read(72)[68:])
    except OSError as error:
        raise InputError(f"cannot read {backup}: {error.strerror}; check `from`") from None
    for role in config.roles:
        if ledgers.KINDS[role].application_id == application_id:
            return role
    raise InputError(f"{backup} is no backup of this party's ledgers; give one from `capc ledger backup`")


def _mend(
    config: Config, role: Role, backup: Path | None, answerers: list[str], without: Sequence[str]
) -> Mended:
    path, held = config.ledger(role), _held(config, role)
    if backup or held is None:
        with writing(path):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with ledgers.locked(config, role), tempfile.TemporaryDirectory(dir=path.parent) as folder:
                # Again, now that no service can add to it.
                held, draft = _held(config, role), Path(folder, path.name)
                with closing(_drafted(role, draft, backup)) as ledger:
                    better = held is None or _adds_to(held, _facts(ledger))
                    # Before it takes its place, so that a crash cannot leave it there as a fresh budget.
                    awaited = _begin(ledger, answerers, without) if better else []
                if better:
                    aside = _set_aside(path, "damaged" if held is None else "replaced")
                    own_like(draft, path.parent)
                    put_in_place(draft, path)
                    with closing(ledgers.opened(config, role)) as ledger:
                        # With broken seals everywhere, the guardian waits for the queriers too.
                        ledger.seal(whole=role == "guardian" and bool(without))
                    return Mended(role, "restored" if backup else "created", aside, awaited)
    with closing(ledgers.opened(config, role)) as ledger:
        return Mended(role, "kept", None, _begin(ledger, answerers, without, resume=True))


def _held(config: Config, role: Role) -> set[tuple[str, str]] | None:
    """None if the ledger is missing or damaged."""
    try:
        with closing(ledgers.opened(config, role)) as ledger:
            return _facts(ledger)
    except LedgerLost:
        return None


def _facts(ledger: Ledger) -> set[tuple[str, str]]:
    """Its rounds and their charges. These only ever grow."""
    return {(each["round"], voter) for each in ledgers.rounds(ledger) for voter in ("", *each["voters"])}


def _adds_to(held: set[tuple[str, str]], offered: set[tuple[str, str]]) -> bool:
    if held - offered and offered - held:
        raise InputError("the ledger is sound, and holds rounds that the backup lacks; leave out `from`")
    return offered > held


def _drafted(role: Role, draft: Path, backup: Path | None) -> Ledger:
    if backup is None:
        return ledgers.KINDS[role](draft, create=True)
    draft.touch(0o600)
    shutil.copyfile(backup, draft)
    try:
        return ledgers.KINDS[role](draft)
    except InputError:
        raise InputError(
            f"the backup {backup} is damaged, or of a newer format; give another, or leave out `from`"
        ) from None


def _begin(
    ledger: Ledger, answerers: list[str], without: Sequence[str], *, resume: bool = False
) -> list[str]:
    if not isinstance(ledger, GuardianLedger):
        return []
    if unknown := set(without) - {*answerers, *ledger.awaited()}:
        raise InputError(f"no answerer is named {min(unknown)}; see `capc consortium show`")
    awaited = (ledger.awaited() if resume and without else []) or answerers
    ledger.begin_recovery(name for name in awaited if name not in without)
    return ledger.awaited()


def _set_aside(path: Path, why: str) -> str | None:
    aside = path.with_name(f"{path.name}.{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S%f}.{why}")
    # SQLite would play a stray journal into the new file.
    for ending in ("", "-journal", "-wal", "-shm"):
        if (file := Path(f"{path}{ending}")).exists():
            file.rename(f"{aside}{ending}")
    return str(aside) if aside.exists() else None
