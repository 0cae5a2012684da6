"""The audit's neighbours for a sum: one person's vector turns round, and each entry is a decision."""

import math
from dataclasses import asdict, dataclass

import numpy as np

from capc.data.records import Records
from capc.engines.local import LocalConsortium
from capc.mechanisms import ThreatModel
from capc.sums.site import SiteRecords
from capc.sums.totals import Totals

_INPUT = 3
"""Its column in `Totals.table`, with one label."""


@dataclass(frozen=True, eq=False)
class SumTrials:
    hits: list[int]
    """On each side, the entries that point to the first."""
    trials: int
    rho: float
    """The price of one entry."""
    noises: list[np.ndarray]
    """Of each round, as (entries, 1)."""


def try_sums(threat: ThreatModel, answerers: int, sigma: float, decisions: int) -> SumTrials:
    """The clipped vector spreads evenly over the entries. Each has noise of `sigma` times its part."""
    entries, hits, noises, paid = decisions // 2, [], [], 0.0
    question = Totals(np.full(entries, _INPUT), np.zeros(1), np.ones(1))
    for sign in (1, -1):
        # Far too long, and with three records, so that a fault in the clipping shows too.
        sites = [_site(1000.0 * sign), *(_site(0.0) for _ in range(answerers - 1))]
        with LocalConsortium(
            sites, input_shape=(1,), input_bound=1000, labels=["0"], epsilon=math.inf, **asdict(threat)
        ) as consortium:
            sums = consortium.sums()
            found = [sums.ask(question, 2 * entries / sigma**2).parts[0] for _ in range(2)]
        hits.append(sum(int((each > 0).sum()) for each in found))
        noises += [each * math.sqrt(entries) - sign for each in found]
        paid = sums.rho
    return SumTrials(hits, 2 * entries, paid / (2 * entries), noises)


def _site(value: float) -> SiteRecords:
    records = Records(np.full((3, 1), value, np.float32), np.zeros((3, 1), bool), np.zeros(3, np.uint64))
    return SiteRecords(records, people=1)
