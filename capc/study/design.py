"""The shape of a simulation's round. Every party sees it, so it follows from declared sizes alone."""

from dataclasses import dataclass

from capc.data.split import Split
from capc.errors import InputError
from capc.learn.queries import default_queries
from capc.learn.teachers import default_teachers
from capc.mechanisms import Mechanism, named
from capc.privacy.planner import plan
from capc.roles.messages import MOST_CELLS
from capc.study.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Design:
    teachers: tuple[int, ...]  # at each answerer
    shard_size: float  # the rough rows of one teacher
    queries: int
    mechanism: Mechanism


def design_round(parts: Split, settings: Settings) -> Design:
    """Spend the whole budget on one round. This never looks inside `parts.sites`."""
    answerers, labels = settings.answerers, len(parts.schema.labels)
    teachers = _teachers(parts, settings)
    queries = _queries(parts, settings, teachers)
    kind = named(settings.mechanism)
    sigma = plan(
        lambda sigma, queries: kind(sigma).price(labels, queries),
        epsilon=settings.epsilon,
        delta=settings.delta,
        queries=queries,
    ).sigma
    mechanism = kind(sigma)
    if queries > (most := MOST_CELLS // mechanism.cells(labels)):
        raise InputError(f"a round on {labels:,} labels holds at most {most:,} queries; lower --queries")
    try:
        mechanism.count_bits(teachers)
    except InputError:
        raise InputError(
            f"ε = {settings.epsilon:g} over {queries:,} queries needs more noise than the tally can hold; "
            "raise --epsilon or lower --queries"
        ) from None
    each, extra = divmod(teachers, answerers)
    return Design(
        teachers=tuple(each + (site < extra) for site in range(answerers)),
        shard_size=parts.site_size * answerers / teachers,
        queries=queries,
        mechanism=mechanism,
    )


def _teachers(parts: Split, settings: Settings) -> int:
    answerers, teachers = settings.answerers, settings.teachers
    people = parts.site_people * answerers
    if teachers is None:
        wanted = default_teachers(parts.site_size * answerers, settings.model)
        return int(max(answerers, min(wanted, people)))
    if teachers > people:
        raise InputError(
            f"there are more teachers ({teachers:,}) than people at the answerers (about {people:,}); "
            "lower --teachers, or leave it out"
        )
    if teachers < answerers:
        raise InputError(
            f"{answerers:,} answerers need a teacher each, and --teachers counts them all; got {teachers:,}. "
            "Raise --teachers or lower --answerers"
        )
    return int(teachers)


def _queries(parts: Split, settings: Settings, teachers: int) -> int:
    pool = len(parts.pool)
    if not pool:
        raise InputError("the pool holds no case to ask about; set --pool to 1 or more")
    if settings.queries is None:
        labels = len(parts.schema.labels)
        return default_queries(
            pool=pool, teachers=teachers, labels=labels, epsilon=settings.epsilon, delta=settings.delta
        )
    if settings.queries > pool:
        raise InputError(
            f"cannot ask {settings.queries:,} queries from a pool of {pool:,} cases; "
            "lower --queries or raise --pool"
        )
    return int(settings.queries)
