"""Which people of an export a training may use, so that nobody is ever in two of a site's cohorts.

docs/cohorts.md has the argument.
"""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from capc.data.options import Options
from capc.data.parsing.people import hash_ids
from capc.data.parsing.selection import select_one
from capc.data.records import Records
from capc.data.site import SiteMap
from capc.data.sources import read_table
from capc.data.text import fold, tidy
from capc.errors import InputError, Refused
from capc.files import own_like, put_in_place, reserved, writing
from capc.party.config import Config
from capc.party.served import NO_COHORTS_WITH_TEXT, Registered, digests
from capc.privacy.cohorts import FIRST, MAX_COHORTS
from capc.privacy.ledger import AnswererLedger, CohortRegister
from capc.privacy.ledger.register import RETIRED
from capc.wording import counted


class Enrolment:
    """One training's dealings with the register: `select`, then `commit` around the writing of its files."""

    def __init__(
        self, config: Config, cohort: str, site_map: SiteMap, earlier: Sequence[Path], options: Options | None
    ) -> None:
        self._config, self._cohort = config, cohort
        self._column = site_map.person or site_map.id or ""
        self._listed = Registered.load(config)
        self._people: dict[int, str] = {}
        self._joining: set[int] = set()
        self._last_unregistered = 0
        self.notes: list[str] = []
        self._named, doubt = self._look_back()
        self._strangers = self._listed.strangers(config, config.served_files())
        if cohort:
            self._check_named(doubt, bool(earlier))
        self._earlier = self._people_in(earlier, site_map, options) if earlier else None

    def _look_back(self) -> tuple[bool, str | None]:
        """Whether the site has ever had a named cohort, and why the register may lack someone."""
        config, listed, doubts = self._config, self._listed, []
        cohorts, since, until = {*config.cohorts()}, time.time_ns(), 0
        if config.register_file.exists():
            with closing(CohortRegister(config.register_file)) as register:
                self._people, since, until = register.people(), register.since, register.complete_until
                cohorts |= register.cohorts()
                if not register.sealed:
                    doubts.append("the register of cohorts was restored or moved, and may be an older copy")
                if register.columns() - {fold(self._column)}:
                    doubts.append(f"an earlier training did not know everyone by {self._column!r}")
        if listed.files and listed.since != since:
            doubts.append(f"{config.register_file} is not the register that these teachers were trained with")
        if config.ledger("answerer").exists():
            with closing(AnswererLedger(config.ledger("answerer"))) as ledger:
                cohorts |= set(ledger.cohorts())
                self._last_unregistered = ledger.last_unregistered(since)
        if self._last_unregistered > until:
            doubts.append("this site has voted with teachers whose people are in no register")
        return any(cohorts), next(iter(doubts), None)

    def _check_named(self, doubt: str | None, shown: bool) -> None:
        config = self._config
        if config.text is not None:
            raise InputError(NO_COHORTS_WITH_TEXT)
        if not self._column:
            raise InputError(
                "a cohort must know a patient who returns, so it needs ids; name their column with `person`"
            )
        if len({*config.cohorts(), self._cohort}) > MAX_COHORTS:
            raise InputError(f"a site serves at most {MAX_COHORTS} cohorts; delete the folders of spent ones")
        others = [file for file in self._strangers if file.parent != config.cohort_folder(self._cohort)]
        if others and self._named:
            raise InputError(
                f"{others[0]} is not as `capc train` left it there, so its people may be in two cohorts; "
                "move it out of the folder, or train its cohort again"
            )
        if others:
            doubt = f"{others[0]} was made by release 0.1 or by other means, so its people are in no register"
        if doubt and not shown:
            raise InputError(
                f"{doubt}. A new cohort must hold none of those who were trained on before, so first show "
                "who they were: add `earlier=FILE` for each export that this site has ever been trained on. "
                f"Only its column {self._column!r} is read"
            )

    def _people_in(self, files: Sequence[Path], site_map: SiteMap, options: Options | None) -> set[int]:
        if not self._cohort:
            raise InputError("`earlier` says who is not new to a cohort; name that cohort with `cohort`")
        found: set[int] = set()
        for file in files:
            table = read_table(file, replace(site_map.reading(options), expected=(tidy(self._column),)))
            columns = {column.name: column for column in table.columns}
            column = columns[select_one(list(columns), self._column, "`earlier`", table.name)]
            found.update(hash_ids(table, column).view(np.int64).tolist())
        return found

    def select(self, records: Records, name: str) -> np.ndarray:
        """The rows whose people are in this cohort, or join it now. Each goes by its own id alone."""
        if (self._named or self._cohort) and (nameless := int(records.nameless_rows.sum())):
            raise InputError(
                f"{name} has {counted(nameless, 'row')} with no id, which could be of a patient in any "
                "cohort; fill the ids in, and name their column with `person`"
            )
        if records.nameless_rows.any():
            self._column = ""
        places = dict.fromkeys(self._earlier or (), self._earlier_cohort) | self._people
        ids = records.person.astype(np.uint64).view(np.int64)
        everyone = set(ids.tolist())
        new = everyone - places.keys()
        # The first cohort's budget is the most spent, so it is the worst place for a newcomer.
        self._joining = new if self._cohort or not self._named else set()
        own = self._joining | {person for person in everyone - new if places[person] == self._cohort}
        if not own:
            fix = "a new cohort needs new patients" if self._cohort else "give new patients a `cohort`"
            raise InputError(f"nobody in {name} can be in this cohort, and nothing has changed; {fix}")
        self._describe(len(everyone - new - own), len(new - own), bool(places))
        return np.isin(ids, list(own))

    @property
    def _earlier_cohort(self) -> str:
        return RETIRED if self._named else FIRST

    def _describe(self, elsewhere: int, waiting: int, has_history: bool) -> None:
        if elsewhere:
            self.notes.append(f"Left out {elsewhere:,} who are in another cohort, and stay there.")
        elif self._cohort and has_history and self._cohort not in self._people.values():
            self.notes.append(
                "Nobody here is in an earlier cohort. If some patients have returned, their ids have "
                f"changed, and ε does not hold for them: delete {self._config.cohort_folder(self._cohort)}."
            )
        if waiting:
            self.notes.append(f"Left out {waiting:,} who are in no cohort yet. `cohort=NAME` takes them.")
        elif self._joining and self._cohort in self._people.values():
            self.notes.append(
                f"{len(self._joining):,} have joined this cohort for good, and share what is left of its "
                "budget. Patients who first come under a new `cohort` bring a whole one."
            )

    @contextmanager
    def commit(self) -> Iterator[list[Path]]:
        """People are registered before any file holds them. The block lists the files that it writes."""
        config, path = self._config, self._config.register_file
        if not path.exists():
            # Made aside, so that a crash leaves no empty file, which would read as a register that is lost.
            with writing(path), tempfile.TemporaryDirectory(dir=path.parent) as folder:
                CohortRegister(draft := Path(folder, path.name), create=True).close()
                own_like(draft, path.parent)
                put_in_place(draft, path)
            with closing(CohortRegister(path)) as register:
                register.seal()
        with closing(CohortRegister(path)) as register:
            if self._earlier is not None:
                until = max(time.time_ns(), self._last_unregistered)
                register.complete(self._earlier, self._earlier_cohort, fold(self._column), until)
            register.enrol(self._joining, self._cohort, fold(self._column))
            since, until = register.since, register.complete_until
        # A register that has lost the earlier files' people must not pass for theirs.
        if self._listed.files and self._listed.since != since and self._earlier is None:
            since, until = self._listed.since, self._listed.complete_until
        written: list[Path] = []
        yield written
        written += self._strangers if self._earlier is not None and not self._named else []
        files = self._listed.files | digests(config, filter(Path.exists, written))
        Registered(since=since, complete_until=until, files=files).save(config)


@contextmanager
def alone(config: Config) -> Iterator[None]:
    """Two trainings at once could each take the same newcomer."""
    with ExitStack() as stack:
        with writing(config.register_file):
            config.register_file.parent.mkdir(0o700, parents=True, exist_ok=True)
        try:
            stack.enter_context(reserved(config.register_file))
        except Refused:
            raise InputError("another `capc train` is running for this site; wait for it") from None
        yield
