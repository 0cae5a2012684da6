"""From a site's records to its teachers' model file, and to the records that it keeps for sums.

Nothing here changes what was spent.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from capc.data.options import Options
from capc.data.parsing.hashing import hash_texts
from capc.data.parsing.people import NO_ID
from capc.data.records import Records, shard_of
from capc.data.site import SiteMap, SiteTable, read_site
from capc.data.site.shards import MAX_SHARDS
from capc.data.text import fold
from capc.errors import InputError
from capc.files import writing
from capc.fingerprint import fingerprint_of
from capc.learn.registry import TEACHERS
from capc.learn.settings import ROWS_PER_TEACHER, check_choice, check_count
from capc.learn.teachers.training import default_teachers, train_teachers
from capc.models.ensemble import Ensemble
from capc.models.shards import Shard
from capc.party import kept_records
from capc.party.cohorts import Enrolment, alone
from capc.party.config import Config, cohort_named
from capc.privacy.cohorts import account
from capc.progress import Progress, silent
from capc.schema import Schema
from capc.sums.site import SiteRecords

FILE = "trained.safetensors"
_FORGOTTEN = "The records that were kept are deleted, so these people take no part in sums."
_NOT_IN_SUMS = "This cohort takes no part in sums, though another does. `keep_records` opts it in."
_OLD_TEACHERS = "The teachers are as they were. If someone has withdrawn, train those again too."
_NO_TEACHERS = (
    "These people have no teachers, so they cast no votes. `rough_rows` without `records_only` trains some."
)


@dataclass(frozen=True)
class TrainedTeachers:
    """For the site's own operator. Only `teachers`, `model` and `rough_people` are ever seen by others."""

    path: Path | None
    """None where only the records were kept."""
    teachers: int
    model: str | None
    replaced: bool
    table: SiteTable
    """With the cohort's records alone."""
    idle: dict[str, int]
    """For each label that the site has, the teachers whose shard lacks a yes or a no."""
    kept: Path | None = None
    rough_people: int | None = None
    notes: Sequence[str] = ()
    cohort: str | None = None

    def summarise(self, site_map: SiteMap) -> dict[str, Any]:
        table, notes = self.table, [*map(str, self.table.findings), *self.notes]
        if self.path and not site_map.person and not (table.has_ids and all(map(fold, table.ids))):
            notes.append(f'{NO_ID[:-1]} that every row has: id = "..." under [data].')
        if mute := [label for label, idle in self.idle.items() if idle == self.teachers]:
            notes.append(
                f"No teacher saw both a yes and a no for {', '.join(mute)}, so their votes there cancel out."
            )
        nameless = table.records.nameless_rows
        # Rows with no id share a teacher if they look alike, but each is a person in a sum.
        people = len(set(table.records.person[~nameless].tolist())) + int(nameless.sum())
        if self.rough_people and not people / 2 <= self.rough_people <= people * 2:
            notes.append(
                f"This site declares about {self.rough_people:,} people and has {people:,}. Jobs of sums "
                "plan by that number, so give a nearer round one as `rough_people`."
            )
        if self.rough_people == people and people % 10:
            notes.append("`rough_people` is the exact count, which no noise hides; give a round number.")
        return {
            "out": self.path and str(self.path),
            "cohort": self.cohort,
            "kept_records": self.kept and str(self.kept),
            "rough_people": self.rough_people,
            "teachers": self.teachers,
            "model": self.model,
            "replaced": self.replaced,
            "rows": len(table.records),
            "people": people,
            "clipped": table.clipped,
            "idle": self.idle,
            "lacks": site_map.lacks,
            "notes": notes,
        }


def agreed_schema(config: Config, file: Path | None = None) -> Schema:
    """The consortium's schema, or that of `file` until the consortium has one."""
    if file:
        given, exists = Schema.load(file), config.path(config.consortium).exists()
        if exists and config.load_consortium().agreed_schema not in (None, given):
            raise InputError(f"`schema`: {file} differs from the consortium's schema; leave the option out")
        return given
    if (schema := config.load_consortium().agreed_schema) is None:
        raise InputError(
            f"{config.path(config.consortium)} has no schema, so a table cannot be read by it; "
            "make it with `capc consortium create --schema`"
        )
    return schema


def train_site(
    data: Path | Sequence[Path],
    config: Config,
    site_map: SiteMap,
    schema: Schema,
    *,
    teachers: int | None = None,
    rough_rows: int | None = None,
    model: str | None = None,
    keep_records: bool | None = None,
    rough_people: int | None = None,
    records_only: bool = False,
    cohort: str | None = None,
    earlier: Sequence[Path] = (),
    options: Options | None = None,
    progress: Progress = silent,
) -> TrainedTeachers:
    """Without `teachers`, `rough_rows` or `model`, the new teachers take the shape of the old ones.

    Without `keep_records`, a site that keeps records keeps the new ones, so that none go stale. With a
    `cohort`, only people who are in no other are used. `earlier` names exports that the register may lack.
    """
    if "answerer" not in config.roles:
        raise InputError(
            f"{config.name} is not an answerer, and only answerers have teachers; check `config`"
        )
    site_map.require_person()
    name = cohort_named(cohort)
    path, records_file = config.cohort_folder(name) / FILE, config.records_of(name)
    kept_before, had_teachers = records_file.exists(), bool(config.teacher_files(name))
    if records_only and (keep_records is False or (teachers, model) != (None, None)):
        raise InputError("`records_only` keeps records and trains nothing; leave out what says otherwise")
    keep = records_only or (kept_before if keep_records is None else keep_records)
    if rough_people is not None and not keep:
        raise InputError("`rough_people` is for the records that a site keeps; add `keep_records`")
    if rough_people is None and site_map.one_row_per_person:
        rough_people = rough_rows
    people = kept_records.declared_people(records_file, rough_people) if keep else None
    sized = (teachers, rough_rows, model) != (None,) * 3
    if trains := not records_only and (had_teachers or sized or not people):
        _refuse_other_teachers(config.teacher_files(name), path)
        teachers, model = _declared(path, teachers, rough_rows, model)
    replaced, stamp = path.exists() if trains else kept_before, fingerprint_of(schema).hex()

    with alone(config):
        enrolment = Enrolment(config, name, site_map, earlier, options)
        table = read_site(data, schema, site_map, labels=True, options=options)
        _check_ids(table, site_map)
        table = replace(table, records=table.records[enrolment.select(table.records, table.name)])
        if not table.records.known_cells.any():
            raise InputError(
                f"{table.name} has no known label to train on; check it with `capc inspect --config`"
            )
        ensemble, notes = None, enrolment.notes
        if trains and teachers and model:
            site = account(config.name, name)
            ensemble = _teachers(table.records, schema, site, teachers, rough_rows, model, progress)
        with enrolment.commit() as written:
            with writing(path):
                for folder in (config.cohort_folder(), path.parent):
                    folder.mkdir(0o700, parents=True, exist_ok=True)
            if people:
                kept_records.keep(records_file, SiteRecords(table.records, people=people, schema=stamp))
                written.append(records_file)
            elif kept_records.forget(config, name):
                notes.append(_FORGOTTEN)
            if ensemble:
                replace(ensemble, schema=stamp).save(path)
                written.append(path)
    kept, cohort = records_file if people else None, name or None
    if not keep and keep_records is None and any(config.records_of(c).exists() for c in config.cohorts()):
        notes.append(_NOT_IN_SUMS)
    if not ensemble:
        notes.append(_OLD_TEACHERS if had_teachers else _NO_TEACHERS)
        return TrainedTeachers(None, 0, None, replaced, table, {}, kept, people, notes, cohort)
    each = zip(schema.labels, _idle(table.records, len(ensemble)), strict=True)
    idle = {label: count for label, count in each if label not in site_map.lacks}
    return TrainedTeachers(path, len(ensemble), model, replaced, table, idle, kept, people, notes, cohort)


def _teachers(
    records: Records,
    schema: Schema,
    site: str,
    teachers: int,
    rough_rows: int | None,
    model: str,
    progress: Progress,
) -> Ensemble:
    shared: dict[str, Any] = {
        "teachers": teachers,
        "shard_size": rough_rows / teachers if rough_rows else ROWS_PER_TEACHER[model],
        # The seed need not be secret: ε holds for every fixed seed, as a person sways one teacher at most.
        "seed": 0,
        "site": int(hash_texts([site])[0]) % 2**32,
        "progress": progress,
    }
    if model == "trees":
        from capc.learn.teachers.trees import train_forests

        ensemble = train_forests(records, **shared)
    else:
        ensemble = train_teachers(
            records,
            model=model,
            mechanism="gnmax" if schema.single_label else "binary",
            single_label=schema.single_label,
            input_bound=schema.input_bound,
            **shared,
        )
    return replace(ensemble, shards=tuple(Shard(i + 1, teachers) for i in range(teachers)))


def _declared(path: Path, teachers: int | None, rough_rows: int | None, model: str | None) -> tuple[int, str]:
    sized = teachers is not None or rough_rows is not None
    if path.exists() and not (sized and model):
        try:
            old = Ensemble.load(path)
        except InputError as error:
            if not sized:
                raise InputError(f"{error}. Give `teachers` or `rough_rows` to replace it") from None
        else:
            model = model or (
                "trees" if old.architecture.encoding else "linear" if len(old.weights) == 1 else "mlp"
            )
            teachers = teachers if sized else len(old)
    model = model or "linear"
    check_choice("model", model, TEACHERS)
    if rough_rows is not None:
        check_count("`rough_rows`", rough_rows, least=1)
        teachers = default_teachers(rough_rows, model) if teachers is None else teachers
    if teachers is None:
        raise InputError(
            "others see how many teachers you have, so capc does not work that out from your records. Give "
            "`rough_rows`, a round number that you would say in public, such as 10000; or `teachers`"
        )
    if not 1 <= teachers <= MAX_SHARDS:
        raise InputError(f"`teachers` must be from 1 to {MAX_SHARDS:,}; got {teachers:,}")
    return teachers, model


def _refuse_other_teachers(files: Sequence[Path], path: Path) -> None:
    if others := [file for file in files if file != path]:
        raise InputError(
            f"{others[0]} holds teachers too. The new ones cover all, so a person would reach two "
            "teachers, which voids ε; move the other model files out of the folder, or add `records_only` "
            "to renew just the records that it keeps for sums"
        )


def _check_ids(table: SiteTable, site_map: SiteMap) -> None:
    if site_map.one_row_per_person and table.has_ids:
        ids = [text for text in table.ids if text]
        if repeats := len(ids) - len(set(ids)):
            raise InputError(
                f"{table.name}: {repeats:,} rows repeat another's {site_map.id!r}, so it is not one row for "
                "each person; name the person's column with `person`"
            )


def _idle(records: Records, teachers: int) -> list[int]:
    shard, known = shard_of(records.person, teachers), records.known_cells
    return [
        teachers - len(np.intersect1d(shard[yes], shard[no]))
        for yes, no in zip((records.y & known).T, (~records.y & known).T, strict=True)
    ]
