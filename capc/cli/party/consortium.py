"""`capc consortium`: assemble the file that all members hold, and change it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from capc.cli.party.options import CONFIG, ConfigFile
from capc.cli.shared import Delta, Json, columns, report
from capc.errors import InputError
from capc.files import user_path

if TYPE_CHECKING:
    from capc.net.consortium import Consortium

app = typer.Typer(help="Assemble the consortium file, or change its members.", no_args_is_help=True)

File = Annotated[
    Path | None, typer.Option(help="The consortium file. Default: the config's, or consortium.json.")
]


@app.command()
def create(
    cards: Annotated[list[Path], typer.Argument(help="Every member's NAME.card.json.")],
    epsilon: Annotated[float, typer.Option(help="The most that any person may lose, over all time.")],
    schema: Annotated[
        Path | None,
        typer.Option(help="The agreed schema, as `capc schema` drafts it. Text alone needs none."),
    ] = None,
    delta: Delta = 1e-5,
    sites_per_person: Annotated[int, typer.Option(help="At how many answerers one person may be known.")] = 1,
    mechanisms: Annotated[str | None, typer.Option(help="Those allowed: a,b. Default: all.")] = None,
    scores: Annotated[bool, typer.Option("--scores", help="Allow releasing the noisy counts.")] = False,
    public_queries: Annotated[
        bool, typer.Option("--public-queries", help="Allow queries that the answerers can read.")
    ] = False,
    trusting: Annotated[
        str | None, typer.Option(help="Mechanisms allowed even where they must trust the querier: a,b.")
    ] = None,
    min_voters: Annotated[
        int | None, typer.Option(help="How many answerers a round needs. Default: all.")
    ] = None,
    allowance: Annotated[
        list[str] | None, typer.Option(help="NAME=EPSILON: the most that one querier may spend. Repeatable.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "--file", help="Default: the config's file, or consortium.json.")
    ] = None,
    config: ConfigFile = CONFIG,
    json: Json = False,
) -> None:
    """Put the cards, the schema and the policy into one file."""
    from capc.party.setup import membership
    from capc.party.setup.card import Card
    from capc.schema import Schema

    path = _path(out, config)
    if path.exists():
        raise InputError(
            f"{path} is there already. Change its members with `capc consortium add` and `remove`, and its "
            'policy by editing "policy" in the file; for another consortium, give --out'
        )
    policy = {
        "epsilon": epsilon,
        "delta": delta,
        "sites_per_person": sites_per_person,
        "mechanisms": membership.mechanisms_named(mechanisms, config) if mechanisms is not None else None,
        "scores": scores,
        "public_queries": public_queries,
        "trusting": membership.mechanisms_named(trusting, config) if trusting else (),
        "min_voters": min_voters,
    }
    members = [Card.load(user_path(card)) for card in cards]
    agreed = Schema.load(user_path(schema)) if schema else None
    _save(membership.create(members, agreed, policy, allowance or []), path, json)


@app.command()
def add(
    card: Annotated[Path, typer.Argument(help="The member's NAME.card.json.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="For a renewed or lost key, or a new guardian.")
    ] = False,
    allowance: Annotated[str | None, typer.Option(help="The most ε that this querier may spend.")] = None,
    file: File = None,
    config: ConfigFile = CONFIG,
    json: Json = False,
) -> None:
    """Add a member, or replace its card."""
    from capc.net.consortium import Consortium
    from capc.party.setup import membership
    from capc.party.setup.card import Card

    path = _path(file, config)
    new = membership.add(
        Consortium.load(path), Card.load(user_path(card)), replace=replace, allowance=allowance
    )
    _save(new, path, json)


@app.command()
def remove(name: str, file: File = None, config: ConfigFile = CONFIG, json: Json = False) -> None:
    """Remove a member. What it has spent stays in the ledgers."""
    from capc.net.consortium import Consortium
    from capc.party.setup import membership

    path = _path(file, config)
    _save(membership.remove(Consortium.load(path), name), path, json)


@app.command()
def show(file: File = None, config: ConfigFile = CONFIG, json: Json = False) -> None:
    """Show the members, the policy and the fingerprint."""
    from capc.net.consortium import Consortium

    path = _path(file, config)
    _show(Consortium.load(path), path, json)


def _path(file: Path | None, config: Path) -> Path:
    from capc.party.config import Config

    if file:
        return user_path(file)
    # Whoever assembles the file need not be a party.
    if config == CONFIG and not config.exists():
        return Path("consortium.json")
    party = Config.load(config)
    return party.path(party.consortium)


def _save(consortium: "Consortium", path: Path, json: bool) -> None:
    from capc.files import write_whole

    write_whole(path, consortium.to_json().encode())
    _show(
        consortium, path, json, f"Wrote {path}. Give it to every member, and compare fingerprints by phone."
    )


def _show(consortium: "Consortium", path: Path, json: bool, *after: str) -> None:
    from capc.net.consortium import NO_TASK
    from capc.party.setup.card import describe
    from capc.party.setup.membership import warnings

    policy, members, notes = consortium.policy, list(map(describe, consortium.members)), warnings(consortium)
    labels = () if consortium.task == NO_TASK else consortium.task.labels
    rows = [
        [
            m["name"],
            ",".join(m["roles"]),
            m["address"] or "dials out",
            f"{m['allowance'] or '-'}",
            m["expires"],
            m["key"],
        ]
        for m in members
    ]
    report(
        json,
        {
            "file": str(path),
            "fingerprint": consortium.short_fingerprint,
            "policy": policy.model_dump(),
            "labels": labels,
            "members": members,
            "notes": notes,
        },
        *columns([["member", "roles", "address", "allowance", "expires", "key"], *rows]),
        f"Budget: ε = {policy.epsilon:g}, δ = {policy.delta:g}; sites per person: {policy.sites_per_person}",
        f"Mechanisms: {', '.join(policy.mechanisms or ['all'])}; "
        f"trusting the querier: {', '.join(policy.trusting) or 'none'}",
        f"Releases: {'labels and scores' if policy.scores else 'labels'}; public queries: "
        f"{'allowed' if policy.public_queries else 'no'}; voters needed: {policy.min_voters or 'all'}",
        f"Labels: {', '.join(labels) or 'none; this consortium only generates text'}",
        f"Fingerprint: {consortium.short_fingerprint}",
        *(f"note: {note}" for note in notes),
        *after,
    )
