"""The records that an answerer keeps for sums. Opting out needs only the slim install."""

from contextlib import suppress
from pathlib import Path

from capc.errors import InputError
from capc.files import sync_folder, writing
from capc.party.config import Config
from capc.privacy.cohorts import FIRST
from capc.sums.site import MAX_PEOPLE, SiteRecords


def keep(path: Path, records: SiteRecords) -> None:
    with writing(path):
        _remove_drafts(path)
    records.save(path)


def forget(config: Config, cohort: str | None = None) -> list[Path]:
    """Take one cohort out of sums, or all of them. Gives the files that were deleted."""
    folders = [FIRST, *(each.name for each in config.cohort_folder().glob("cohorts/*/"))]
    paths = list(map(config.records_of, folders if cohort is None else [cohort]))
    kept = list(filter(Path.exists, paths))
    for path in paths:
        with writing(path):
            path.unlink(missing_ok=True)
            _remove_drafts(path)
        sync_folder(path.parent)
    return kept


def _remove_drafts(path: Path) -> None:
    """A write that was killed leaves its draft, with people who may have withdrawn since."""
    for draft in path.parent.glob(f".{path.name}.*"):
        draft.unlink(missing_ok=True)


def declared_people(path: Path, given: int | None) -> int:
    """From the operator's words alone, now or at an earlier training, since every member sees it."""
    if given is None and path.exists():
        with suppress(InputError):
            given = SiteRecords.load(path).people
    if given is None:
        raise InputError(
            "others see about how many people you keep records of, so capc does not count them. Give "
            "`rough_people`, a round number that you would say in public, such as 5000"
        )
    if not 1 <= given <= MAX_PEOPLE:
        raise InputError(f"`rough_people` must be from 1 to {MAX_PEOPLE:,}; got {given:,}")
    return given
