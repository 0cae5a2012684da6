"""`capc.split`: deal a table's people out to the parts of a simulation.

People stand in line by a seeded hash of their id. The test set, the queriers and their pools are served from
the front, and each stops by looking only at those already served. Everyone behind goes to an answerer, by
their own rows. So the front, and all that is computed from it (the schema, the declared sizes), is the same
whoever stands behind it. That is why no size here comes from len(data).
"""

from dataclasses import dataclass, field, replace
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from capc.data.dataset import Dataset
from capc.data.encode import draft_schema, encode
from capc.data.outcomes import declare_labels
from capc.data.parsing.hashing import Hashes, rehash
from capc.data.parsing.labels import declare_classes
from capc.data.parsing.people import hash_rows
from capc.data.records import Records, known_classes
from capc.data.splitting.groups import group_by
from capc.data.splitting.partition import DEFAULT_ANSWERERS, NOWHERE, PARTITIONS, by_groups, by_name
from capc.errors import InputError
from capc.schema import Schema

TEST_SHARE, MAX_TEST_ROWS = 0.2, 8_000
QUERIER_SHARE, MAX_QUERIER_ROWS = 0.15, 300
POOL_SHARE, MAX_POOL_ROWS = 0.15, 6_000

_RARE_CLASS_ROWS = 5
_HASH_RANGE = 2**64


@dataclass(frozen=True, eq=False)
class Holding:
    """What one querier has."""

    records: Records
    pool: NDArray[np.float32] = field(repr=False)  # its unlabelled cases
    pool_positions: NDArray[np.integer] = field(repr=False)  # where each stands in the source
    pool_truth: Records  # the same cases with their labels, only to judge the released ones


@dataclass(frozen=True, eq=False, kw_only=True)
class Split:
    schema: Schema = field(repr=False)
    test: Records
    querier: Records  # the first querier's records
    pool: NDArray[np.float32] = field(repr=False)  # and its unlabelled cases
    sites: list[Records]  # one for each answerer
    site_size: int  # the rough rows of an average site: declared, and safe to show
    site_people: int  # likewise, people
    notes: tuple[str, ...] = ()
    site_sizes: tuple[int, ...] = ()  # the declared rows of each site
    queriers: tuple[Holding, ...] = ()
    test_rows: NDArray[np.intp] = field(repr=False, default_factory=lambda: np.empty(0, np.intp))
    """Which rows of the Dataset the test set holds."""
    sites_per_person: int = 1
    """At how many sites a change to one person can show: 2 where it can move them."""
    validation: Records | None = None
    """People to tune on. They are the same at every seed, and in no other part at any."""


def split(
    data: Dataset,
    *,
    answerers: int | None = None,
    queriers: int = 1,
    querier_records: int | None = None,
    pool: int | None = None,
    test: int | None = None,
    partition: str = "even",
    split_by: str | None = None,
    public: str | None = None,
    validation: float = 0.0,
    seed: int = 0,
) -> Split:
    """Split by person. Sizes are in rows, and a part runs over by as much as keeps its last person whole.

    Args:
        data: What `load` returned.
        answerers: How many. Default: 4, or one for each value of `split_by`.
        queriers: How many.
        querier_records: Each querier's labelled rows. This and the next two default to a share of the data.
        pool: Each querier's unlabelled rows.
        test: The rows of the test set.
        partition: How answerers differ: "even", in "size", or in the "labels" that they see.
        split_by: In place of `partition`, the column that says which answerer holds a person.
        public: A benchmark's part, such as "test", that supplies the test set, the queriers and their pools.
            The answerers hold the other parts, whose sizes count as published.
        validation: The share of the people to set aside.
        seed: Fixes who goes where.
    """
    sizes = {"`answerers`": answerers, "`queriers`": queriers, "`querier_records`": querier_records}
    _check_arguments(data, sizes | {"`pool`": pool, "test": test}, partition, split_by, seed)
    person, content = rehash(data.person, f"seed {seed}"), hash_rows(data.features)
    if data.known is not None:
        data = replace(data, y=data.y & data.known)
    # A person's rows go by content, so the order of the file leaves no trace.
    order = np.lexsort((*(() if data.known is None else data.known.T), *data.y.T, content, person))
    shown, withheld = _public_part(data, public)
    aside = (rehash(data.person, "validation") / _HASH_RANGE < validation) & ~shown & ~withheld
    validation_rows, order = order[aside[order]], order[~(aside | withheld)[order]]

    if public is None:
        line = _Line(person[order], data.name)
        test_rows = line.take_test() if test is None else line.take(test, "test set")
        own_rows, pool_rows = _serve_queriers(line, queriers, querier_records, pool)
        front, schema_rows = pool_rows[-1].stop, slice(test_rows.stop, pool_rows[-1].stop)
        rows_behind, people_behind = line.rough_rest()
    else:
        line = _Line(person[served := order[shown[order]]], f"The {public} part of {data.name}", public=True)
        own_rows, pool_rows = _serve_queriers(line, queriers, querier_records, pool)
        test_rows = line.take(test or max(1, len(served) - pool_rows[-1].stop), "test set")
        front, schema_rows = test_rows.stop, slice(test_rows.start)
        # A benchmark's size is published with it.
        behind = order[~shown[order]]
        order = np.concatenate([served[:front], behind])
        rows_behind, people_behind = len(behind), len(np.unique(person[behind]))
    if people_behind < (wanted := answerers or (DEFAULT_ANSWERERS if split_by is None else 1)):
        raise line.too_small(f"about {round(people_behind):,} people are left for {wanted:,} answerers")
    person = person[order]

    data = declare_labels(data, order[:front])
    labels, y, known = data.label_names, data.y, data.known
    if data.single_label:
        labels, y = declare_classes(labels, y, order[:front])
        known = known_classes(y)
    drafted_from = data.features.iloc[order[schema_rows if len(order[schema_rows]) else test_rows]]
    schema = draft_schema(
        drafted_from, data.kinds, labels, single_label=data.single_label, embedding=data.embedding
    )
    everyone = Records(
        encode(schema, data.features, data.embedding),
        y,
        rehash(data.person, f"seed {seed}"),
        known,
        None if data.has_ids else np.ones(len(y), bool),
    )
    records = everyone[order]

    if split_by is None:
        dealt = by_name(partition, person, records.y, front, answerers or DEFAULT_ANSWERERS)
    else:
        bins = answerers or DEFAULT_ANSWERERS
        groups = group_by(data, split_by, order[:front], option="`split_by`", bins=bins)
        # A person whose rows differ only in an ignored column must not go by the order of the file.
        by_group = np.lexsort((groups.of_row[order], content[order], person))
        dealt = by_groups(groups, order[by_group], person, front, answerers)
    site = dealt.site.copy()
    site[:front] = NOWHERE
    if data.single_label:
        site[~records.y.any(axis=1)] = NOWHERE

    # Index arrays copy. A slice would keep everyone's rows reachable from each part.
    rows = np.arange(front)
    positions = order if data.positions is None else data.positions[order]
    holdings = tuple(
        Holding(
            records[rows[own]],
            records.x[rows[unlabelled]],
            positions[rows[unlabelled]],
            records[rows[unlabelled]],
        )
        for own, unlabelled in zip(own_rows, pool_rows, strict=True)
    )
    return Split(
        schema=schema,
        test=records[rows[test_rows]],
        querier=holdings[0].records,
        pool=holdings[0].pool,
        sites=[records[site == index] for index in range(len(dealt.shares))],
        site_size=rough(rows_behind * dealt.shares.mean()),
        site_people=rough(people_behind * dealt.shares.mean()),
        site_sizes=tuple(rough(rows_behind * share) for share in dealt.shares),
        queriers=holdings,
        test_rows=order[rows[test_rows]],
        sites_per_person=1 if split_by is None else 2,
        notes=_notes(data, schema, records.y[:front]),
        validation=everyone[validation_rows] if validation else None,
    )


def _public_part(data: Dataset, public: str | None) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """The rows of that part, and its people's other rows, which nobody gets."""
    if public is None:
        return np.zeros(len(data), bool), np.zeros(len(data), bool)
    parts = [] if data.part is None else np.unique(data.part).tolist()
    if public not in parts or len(parts) < 2:
        found = f"has the parts {', '.join(parts)}" if len(parts) > 1 else "does not come in parts"
        raise InputError(f"public = {public!r}: {data.name} {found}.")
    shown = np.asarray(data.part == public)
    return shown, np.isin(data.person, data.person[shown]) & ~shown


def _serve_queriers(
    line: "_Line", queriers: int, records: int | None, pool: int | None
) -> tuple[list[slice], list[slice]]:
    if records is None:
        records = max(1, min(MAX_QUERIER_ROWS, round(QUERIER_SHARE * line.rough_rows() / queriers)))
    own = [line.take(records, "querier") for _ in range(queriers)]
    if pool is None:
        pool = min(MAX_POOL_ROWS, round(POOL_SHARE * line.rough_rows() / queriers))
    return own, [line.take(pool, "pool") for _ in range(queriers)]


def _notes(data: Dataset, schema: Schema, public_y: NDArray[np.bool_]) -> tuple[str, ...]:
    used = {feature.name for feature in schema.features}
    notes = [
        f"{name!r} does not vary in the querier's records and pool, and was left out."
        for name in data.kinds
        if name not in used
    ]
    if embedded := schema.embedded:
        notes.append(
            f"The {len(embedded.centre):,} numbers of each embedding were reduced to {len(embedded.axes):,} "
            "inputs, by the querier's records and pool alone."
        )
    if schema.single_label:
        notes += [
            f"The class {name!r} has only {rows} of the rows that the classes are taken from. Is it a typo?"
            for name, rows in zip(schema.labels, public_y.sum(axis=0), strict=True)
            if rows < _RARE_CLASS_ROWS
        ]
    return tuple(notes)


class _Line:
    """Rows sorted by person, served from the front."""

    def __init__(self, person: Hashes, source: str, *, public: bool = False) -> None:
        self._person = person
        self._source = source
        self._served = 0  # rows
        self._covered = 0.0  # the share of the hash range that they span
        self._public = public  # then its length is no secret

    def take_test(self) -> slice:
        within_share = int(np.searchsorted(self._person, np.uint64(int(TEST_SHARE * _HASH_RANGE))))
        if within_share >= MAX_TEST_ROWS:
            return self.take(MAX_TEST_ROWS, "test set")
        if within_share == 0:
            raise self.too_small("nobody falls to the test set")
        self._served, self._covered = within_share, TEST_SHARE
        return slice(0, within_share)

    def take(self, rows: int, part: str) -> slice:
        start = self._served
        if start + rows > len(self._person):
            raise self.too_small(
                f"the {part} needs {rows:,} rows, and {len(self._person) - start:,} are left"
            )
        if rows:
            last = self._person[start + rows - 1]
            self._served = int(np.searchsorted(self._person, last, side="right"))
            self._covered = (int(last) + 1) / _HASH_RANGE
        return slice(start, self._served)

    def rough_rows(self) -> int:
        """The whole table's size, as hashes are uniform."""
        return rough(len(self._person) if self._public else self._served / self._covered)

    def rough_rest(self) -> tuple[float, float]:
        """The rows and the people that can be expected to be still waiting."""
        ratio = (1 - self._covered) / self._covered
        return self._served * ratio, len(np.unique(self._person[: self._served])) * ratio

    def too_small(self, why: str) -> InputError:
        people = len(np.unique(self._person))
        return InputError(
            f"{self._source} ({len(self._person):,} rows of {people:,} people) is too small for this split: "
            f"{why}. Lower `querier_records`, `pool`, `queriers` or `answerers`, or use more records."
        )


def rough(value: float) -> int:
    return max(1, round(float(f"{value:.2g}")))


def _check_arguments(
    data: Dataset, sizes: dict[str, int | None], partition: str, split_by: str | None, seed: int
) -> None:
    if not isinstance(data, Dataset):
        raise InputError(f"split takes what capc.load returns, not {type(data).__name__}.")
    problems = []
    if not data.label_names:
        problems.append(f"Name the label columns of {data.name} with `labels`, such as 'dx_*' or a,b,c.")
    for name, value in sizes.items():
        least = 0 if name in ("`pool`", "`querier_records`") else 1
        if value is not None and (not isinstance(value, Integral) or value < least):
            problems.append(f"{name} must be a whole number, at least {least}; got {value!r}.")
    if partition not in PARTITIONS:
        problems.append(f"`partition` must be one of {', '.join(PARTITIONS)}; got {partition!r}.")
    elif split_by is not None and partition != "even":
        problems.append("`partition` and `split_by` both say who holds whom. Give one.")
    if not isinstance(seed, Integral):
        problems.append(f"`seed` must be a whole number; got {seed!r}.")
    if problems:
        raise InputError("\n".join(problems))
