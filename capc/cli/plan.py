"""`capc plan`: give two of ε, σ and queries, and get the third."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from capc.cli.shared import Delta, Json, Mechanism, print_json, say
from capc.errors import InputError
from capc.study.wording import at_least, counted

_MOST = 10**9


def plan(
    num_labels: Annotated[int, Option(min=1, max=_MOST, help="How many labels each query has.")],
    teachers: Annotated[int | None, Option(min=1, max=_MOST, help="Teachers over all answerers.")] = None,
    mechanism: Mechanism = "binary",
    epsilon: Annotated[float | None, Option(help="The most that the round may cost any one person.")] = None,
    sigma: Annotated[float | None, Option(help="The noise on each count, in votes.")] = None,
    queries: Annotated[int | None, Option(help="How many cases are asked about.")] = None,
    delta: Delta = 1e-5,
    json: Json = False,
) -> None:
    """Give two of --epsilon, --sigma and --queries, and get the third."""
    from capc.mechanisms import named
    from capc.privacy import planner

    kind = named(mechanism)
    found = planner.plan(
        lambda sigma, queries: kind(sigma).price(num_labels, queries),
        epsilon=epsilon,
        delta=delta,
        sigma=sigma,
        queries=queries,
    )
    chosen, notes = kind(found.sigma), []
    if not found.queries:
        notes.append("This ε does not pay for one query. Raise --sigma or --epsilon.")
    try:
        chosen.count_bits(teachers or 1)
    except InputError as error:
        notes.append(f"This round cannot be run: {error}.")
    if json:
        given = {"mechanism": mechanism, "num_labels": num_labels, "teachers": teachers}
        print_json(asdict(found) | given | {"notes": notes})
        return
    say(f"{mechanism} voting on {counted(num_labels, 'label')}")
    say(f"ε        {at_least(found.epsilon, 6)} at δ = {at_least(found.delta, 6)}")
    say(f"σ        {at_least(found.sigma, 6)}")
    say(f"queries  {found.queries:,}")
    if teachers:
        noise = chosen.count_noise
        say(
            f"noise    {noise:.4g} votes on a count, {noise / teachers:.1%} of {counted(teachers, 'teacher')}"
        )
    for note in notes:
        say(f"note: {note}")
