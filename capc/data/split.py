"""`capc.split`: deal a table's people out to the parts of a simulation.

People stand in line by a seeded hash of their id. The test set, the querier and the pool are served from
the front, and each stops by looking only at those already served. Everyone behind goes to an answerer, by
their own hash. So the front, and all that is computed from it (the schema, the declared sizes), is the same
whoever stands behind it. That is why no size here comes from len(data).
"""

from dataclasses import dataclass, field
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from capc.data.dataset import Dataset
from capc.data.encode import draft_schema, encode
from capc.data.hashing import Hashes, rehash
from capc.data.people import hash_rows
from capc.data.records import Records
from capc.errors import InputError
from capc.schema import Schema

TEST_SHARE, MAX_TEST_ROWS = 0.2, 8_000
QUERIER_SHARE, MAX_QUERIER_ROWS = 0.15, 300
POOL_SHARE, MAX_POOL_ROWS = 0.15, 6_000

_HASH_RANGE = 2**64


@dataclass(frozen=True, eq=False, kw_only=True)
class Split:
    schema: Schema = field(repr=False)
    test: Records
    querier: Records
    pool: NDArray[np.float32] = field(repr=False)  # the querier's unlabelled cases
    sites: list[Records]  # one for each answerer
    site_size: int  # the rough rows of one site: declared, and safe to show
    site_people: int  # likewise, people
    notes: tuple[str, ...] = ()


def split(
    data: Dataset,
    *,
    answerers: int = 4,
    querier_records: int | None = None,
    pool: int | None = None,
    test: int | None = None,
    seed: int = 0,
) -> Split:
    """Split by person. Sizes are in rows, and a part runs over by as much as keeps its last person whole."""
    _check_arguments(data, answerers, querier_records, pool, test, seed)
    person = rehash(data.person, f"seed {seed}")
    # A person's rows go by content, so the order of the file leaves no trace.
    order = np.lexsort((*data.y.T, hash_rows(data.features), person))
    person = person[order]

    line = _Line(person, data.name)
    test_rows = line.take_test() if test is None else line.take(test, "test set")
    if querier_records is None:
        querier_records = max(1, min(MAX_QUERIER_ROWS, round(QUERIER_SHARE * line.rough_rows())))
    querier_rows = line.take(querier_records, "querier")
    if pool is None:
        pool = min(MAX_POOL_ROWS, round(POOL_SHARE * line.rough_rows()))
    pool_rows = line.take(pool, "pool")
    site_size, site_people = line.rough_site(answerers)

    public = data.features.iloc[order[querier_rows.start : pool_rows.stop]]
    schema = draft_schema(public, data.kinds, data.label_names)
    used = {feature.name for feature in schema.features}
    records = Records(encode(schema, data.features)[order], data.y[order], person)
    private = records[pool_rows.stop :]
    site = rehash(private.person, "site") % np.uint64(answerers)
    # Index arrays copy. A slice would keep everyone's rows reachable from each part.
    rows = np.arange(pool_rows.stop)
    return Split(
        schema=schema,
        test=records[rows[test_rows]],
        querier=records[rows[querier_rows]],
        pool=records.x[rows[pool_rows]],
        sites=[private[site == index] for index in range(answerers)],
        site_size=site_size,
        site_people=site_people,
        notes=tuple(
            f"{name!r} does not vary in the querier's records and pool, and was left out."
            for name in data.kinds
            if name not in used
        ),
    )


class _Line:
    """Rows sorted by person, served from the front."""

    def __init__(self, person: Hashes, source: str) -> None:
        self._person = person
        self._source = source
        self._served = 0  # rows
        self._covered = 0.0  # the share of the hash range that they span

    def take_test(self) -> slice:
        within_share = int(np.searchsorted(self._person, np.uint64(int(TEST_SHARE * _HASH_RANGE))))
        if within_share >= MAX_TEST_ROWS:
            return self.take(MAX_TEST_ROWS, "test set")
        if within_share == 0:
            raise self._too_small("nobody falls to the test set")
        self._served, self._covered = within_share, TEST_SHARE
        return slice(0, within_share)

    def take(self, rows: int, part: str) -> slice:
        start = self._served
        if start + rows > len(self._person):
            raise self._too_small(
                f"the {part} needs {rows:,} rows, and {len(self._person) - start:,} are left"
            )
        if rows:
            last = self._person[start + rows - 1]
            self._served = int(np.searchsorted(self._person, last, side="right"))
            self._covered = (int(last) + 1) / _HASH_RANGE
        return slice(start, self._served)

    def rough_rows(self) -> int:
        """The whole table's size, as hashes are uniform."""
        return _two_digits(self._served / self._covered)

    def rough_site(self, answerers: int) -> tuple[int, int]:
        """The rows and the people that one answerer can expect of those still waiting."""
        ratio = (1 - self._covered) / self._covered / answerers
        people = len(np.unique(self._person[: self._served])) * ratio
        if people < 1:
            raise self._too_small(
                f"about {round(people * answerers):,} people are left for {answerers:,} answerers"
            )
        return _two_digits(self._served * ratio), _two_digits(people)

    def _too_small(self, why: str) -> InputError:
        people = len(np.unique(self._person))
        return InputError(
            f"{self._source} ({len(self._person):,} rows of {people:,} people) is too small for this split: "
            f"{why}. Lower --querier-records, --pool or --answerers, or use more records."
        )


def _two_digits(value: float) -> int:
    return round(float(f"{value:.2g}"))


def _check_arguments(
    data: Dataset, answerers: int, querier_records: int | None, pool: int | None, test: int | None, seed: int
) -> None:
    if not isinstance(data, Dataset):
        raise InputError(f"split takes what capc.load returns, not {type(data).__name__}.")
    problems = []
    if not data.label_names:
        problems.append(f"Name the label columns of {data.name} with --labels, such as 'dx_*' or a,b,c.")
    sizes = [("--querier-records", querier_records, 1), ("--pool", pool, 0), ("test", test, 1)]
    given = [("--answerers", answerers, 1), *((name, n, least) for name, n, least in sizes if n is not None)]
    for name, value, least in given:
        if not isinstance(value, Integral) or value < least:
            problems.append(f"{name} must be a whole number, at least {least}; got {value!r}.")
    if not isinstance(seed, Integral):
        problems.append(f"--seed must be a whole number; got {seed!r}.")
    if problems:
        raise InputError("\n".join(problems))
