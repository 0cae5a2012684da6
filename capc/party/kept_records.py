"""The records that an answerer keeps for sums. Opting out needs only the slim install."""

from contextlib import suppress
from pathlib import Path

from capc.errors import InputError
from capc.files import sync_folder, writing
from capc.party.config import Config
from capc.sums.site import MAX_PEOPLE, SiteRecords


def keep(config: Config, records: SiteRecords) -> None:
    with writing(config.records_file):
        config.records_file.parent.mkdir(0o700, parents=True, exist_ok=True)
        _remove_drafts(config.records_file)
    records.save(config.records_file)


def forget(config: Config) -> bool:
    """Opt out of sums, and say whether there were records."""
    path, kept = config.records_file, config.records_file.exists()
    with writing(path):
        path.unlink(missing_ok=True)
        _remove_drafts(path)
    sync_folder(path.parent)
    return kept


def _remove_drafts(path: Path) -> None:
    """A write that was killed leaves its draft, with people who may have withdrawn since."""
    for draft in path.parent.glob(f".{path.name}.*"):
        draft.unlink(missing_ok=True)


def declared_people(config: Config, given: int | None) -> int:
    """From the operator's words alone, now or at an earlier training, since every member sees it."""
    if given is None and config.records_file.exists():
        with suppress(InputError):
            given = SiteRecords.load(config.records_file).people
    if given is None:
        raise InputError(
            "others see about how many people you keep records of, so capc does not count them. Give "
            "`rough_people`, a round number that you would say in public, such as 5000"
        )
    if not 1 <= given <= MAX_PEOPLE:
        raise InputError(f"`rough_people` must be from 1 to {MAX_PEOPLE:,}; got {given:,}")
    return given
