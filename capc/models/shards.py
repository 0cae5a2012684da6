"""Whose records a teacher saw. ε rests on no person being seen by two teachers of one site."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from capc.errors import InputError


@dataclass(frozen=True)
class Shard:
    """One of a site's `count` shards, numbered from 1. Shard 1 of 1 is the whole site."""

    number: int
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(r"([0-9]{1,7})\s*/\s*([0-9]{1,7})", "1/1" if text == "all" else text.strip())
        if not (found and 1 <= int(found[1]) <= int(found[2])):
            raise InputError(f"a shard is written as 3/50, or as all for a whole site; got {text[:40]!r}")
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"


def check_disjoint(shards: Sequence[Shard], teachers: int) -> None:
    """Refuse a site whose teachers, by what was declared of them, may have seen one person twice."""
    if teachers > 1 and Shard(1, 1) in shards:
        raise InputError("a model that saw the whole site must be that site's only teacher")
    if len(counts := sorted({shard.count for shard in shards})) > 1:
        raise InputError(
            f"shards from a split into {counts[0]} and a split into {counts[1]} overlap; "
            "train all teachers on the shards of one `capc shard`"
        )
    seen: set[Shard] = set()
    for shard in shards:
        if shard in seen:
            raise InputError(f"two teachers saw shard {shard}; keep one of them")
        seen.add(shard)
    if 0 < len(shards) < teachers:
        raise InputError("some teachers name their shard and others do not; import all of them with a shard")
