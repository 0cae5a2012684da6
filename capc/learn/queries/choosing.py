"""What to ask the teachers, and how much."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from capc.errors import InputError
from capc.learn.bayes.axes import MAX_AXES, Axes
from capc.learn.bayes.student import Student
from capc.learn.metrics import Scorer, as_scorer, is_module
from capc.learn.networks.neighbours import typical
from capc.learn.queries.cases import by_entropy, by_margin, diverse
from capc.learn.queries.probes import make_probes
from capc.learn.settings import as_cases, check_choice, check_count, check_positive
from capc.mechanisms import Binary, PerLabel, named
from capc.privacy.accounting import rho_for

ASKS = ("cases", "probes")
STRATEGIES = ("diversity", "random", "entropy", "margin", "typical")

MIN_DEFAULT_QUERIES = 500
USUAL_QUERIES = {"cases": (MIN_DEFAULT_QUERIES, 2000), "probes": (2000, 4000)}
MAX_DEFAULT_VOTES = 1e8
"""Teachers × queries × labels, which is what a Binary round's time and traffic grow with."""
MAX_DEFAULT_VALUES = 1 << 24
"""Queries × inputs, which the querier holds several times over."""
MAX_COSTLY_QUERIES = 1000
"""Ballots other than Binary's cost kilobytes each."""
NOISE_PER_TEACHER = 1 / 12
"""The default plan's noise on a yes count, as a share of the teachers: about a typical count's margin."""


@dataclass(frozen=True, eq=False)
class Queries:
    """What the querier asks, and the row of the pool that each query came from: None for probes."""

    x: np.ndarray = field(repr=False)
    rows: np.ndarray | None = field(repr=False)

    def __len__(self) -> int:
        return len(self.x)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """So that queries go wherever an array of cases does."""
        return np.array(self.x, dtype) if copy else np.asarray(self.x, dtype)

    @property
    def kind(self) -> str:
        return "probes" if self.rows is None else "cases"

    @classmethod
    def join(cls, rounds: Sequence[Self]) -> Self:
        """Several rounds as one."""
        if len({(each.kind, each.x.shape[1:]) for each in rounds}) != 1:
            raise InputError("only queries of one kind and one width can be joined: all cases, or all probes")
        rows = [each.rows for each in rounds if each.rows is not None]
        return cls(np.concatenate([each.x for each in rounds]), np.concatenate(rows) if rows else None)


def default_ask(*, model: str, mechanism: str = "binary", pool: int) -> str:
    """Probes for linear teachers that vote on each label by itself, and wherever there is no pool."""
    check_count("pool", pool, least=0)
    per_label = issubclass(named(mechanism), PerLabel)
    return "probes" if not pool or (model == "linear" and per_label) else "cases"


def default_queries(
    *,
    pool: int,
    teachers: int,
    labels: int,
    epsilon: float,
    delta: float = 1e-5,
    ask: str = "cases",
    inputs: int | None = None,
    mechanism: str = "binary",
) -> int:
    """How many queries to spread a budget over, from declared sizes alone.

    A label that is nearly always right wastes budget, since a clear margin and a narrow one release the
    same bit. So ask until the noise is about as large as the margins; more than that only costs time.
    `inputs` is the width of a query: every direction that is measured needs a few.
    """
    check_choice("ask", ask, ASKS)
    check_count("pool", pool, least=0)
    check_count("teachers", teachers, least=1)
    check_count("labels", labels, least=1)
    if inputs is not None:
        check_count("inputs", inputs, least=1)
    if epsilon == math.inf:
        useful = math.inf
    else:
        check_positive("epsilon", epsilon)
        if not 0 < delta < 1:
            raise InputError(f"delta must lie between 0 and 1, got {delta!r}")
        useful = 2 * rho_for(epsilon, delta) * (NOISE_PER_TEACHER * teachers) ** 2 / labels
    count = np.clip(max(useful, 2 * min(inputs or 0, MAX_AXES)), *USUAL_QUERIES[ask])
    affordable = min(MAX_DEFAULT_VOTES / (teachers * labels), MAX_DEFAULT_VALUES / (inputs or 1))
    if not issubclass(named(mechanism), Binary):
        affordable = min(affordable, MAX_COSTLY_QUERIES)
    count = int(max(MIN_DEFAULT_QUERIES, min(count, affordable)))
    return count if ask == "probes" else min(pool, count)


def choose_queries(
    pool: np.ndarray,
    count: int,
    *,
    ask: str = "cases",
    strategy: str = "diversity",
    student: Any = None,
    exclude: ArrayLike | None = None,
    input_bound: float = 4.0,
    image_shape: Sequence[int] | None = None,
    single_label: bool = False,
    seed: int = 0,
) -> Queries:
    """Pick different rows of the unlabelled pool, or make up probes.

    Args:
        pool: The querier's unlabelled cases. Probes for capc's own student ignore it.
        count: How many queries.
        ask: "cases" or "probes".
        strategy: How cases are picked: diversity, random, entropy, margin or typical.
        student: For probes, entropy and margin: a student, or a torch module from flat rows to logits.
        exclude: The rows that earlier rounds asked.
        input_bound: Probes stay within ± this.
        image_shape: (channels, height, width) if the rows are pixels, which helps to find typical ones.
        single_label: Whether a plain torch module's logits are those of classes. A student knows its own.
        seed: Fixes the choice.
    """
    check_choice("ask", ask, ASKS)
    check_choice("strategy", strategy, STRATEGIES)
    check_count("the number of queries", count, least=0)
    check_count("seed", seed, least=0)
    if ask == "probes":
        check_positive("input_bound", input_bound)
        if isinstance(_needed(student, "probes"), Student):
            axes, relevance = student.own.axes, student.own.linear.relevance(student.predictor.weights)
        elif len(pool := as_cases("the pool", pool)) > 1:
            # A network says nothing of which features matter, so all count alike.
            axes, relevance = Axes.of(pool), np.ones(pool.shape[1])
        else:
            raise InputError("a network's probes follow the spread of the pool; give it some cases")
        return Queries(make_probes(axes, relevance, count, input_bound=input_bound, seed=seed), None)

    pool = as_cases("the pool", pool)
    asked = _asked(exclude, len(pool))
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(~asked))
    if count > len(rows):
        raise InputError(
            f"cannot ask {count} queries from a pool of {len(rows)} unasked cases; "
            "ask fewer, or enlarge the pool"
        )
    if strategy == "random" or not count:
        rows = rows[:count]
    elif strategy == "diversity":
        rows = rows[diverse(pool[rows], count, pool[asked])]
    elif strategy == "typical":
        if image_shape and math.prod(image_shape) != pool.shape[1]:
            raise InputError(
                f"the pool's rows have {pool.shape[1]} values, so they are no {image_shape} images"
            )
        shaped = pool.reshape(len(pool), *(image_shape or [-1]))
        rows = rows[typical(shaped[rows], count, shaped[asked], seed=seed)]
    else:
        student = as_scorer(_needed(student, f"queries by {strategy}"), pool.shape[1], single_label)
        single_label = getattr(student, "single_label", single_label)
        pick = by_entropy if strategy == "entropy" else by_margin
        rows = rows[pick(student.scores(pool[rows]), count, single_label=single_label)]
    return Queries(pool[rows], rows)


def _needed(student: Any, purpose: str) -> Any:
    if not (isinstance(student, Scorer) or is_module(student)):
        raise InputError(
            f"{purpose} need the querier's model; pass student=capc.train_alone(...), or a torch module"
        )
    return student


def _asked(exclude: ArrayLike | None, pool: int) -> np.ndarray:
    rows = np.asarray([] if exclude is None else exclude)
    if rows.size and (rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= pool):
        raise InputError(f"exclude must hold row numbers of the pool, from 0 to {pool - 1}")
    return np.isin(np.arange(pool), rows)
