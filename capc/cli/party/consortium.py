"""`capc consortium`: assemble the file that all members hold, and change it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from capc.cli.party.options import CONFIG, ConfigFile
from capc.cli.shared import Delta, Json, columns, report, say
from capc.errors import InputError
from capc.files import user_path

if TYPE_CHECKING:
    from capc.net.consortium import Consortium

app = typer.Typer(
    help="Assemble the consortium file, or change its members, policy or schema.", no_args_is_help=True
)

File = Annotated[
    Path | None, typer.Option(help="The consortium file. Default: the config's, or consortium.json.")
]
_EPSILON = "The most that any person may lose, over all time."
_SITES = "At how many answerers one person may be known."
_PROTOCOL = "pairwise, which trusts no third party; or dealer, which is faster and trusts the guardian."
_NOISE = "Who adds the noise: shared (the answerers) or guardian."
_COLLUDERS = "Under shared noise, how many answerers ε also holds against."
_SCORES = "Allow releasing the noisy counts."
_PUBLIC = "Allow queries that the answerers can read."
_SUMS = "Allow noisy sums over the records that sites choose to keep, as `capc learn` needs."
_TRUSTING = "Mechanisms allowed even where they must trust the querier: a,b"


@app.command()
def create(
    cards: Annotated[list[Path], typer.Argument(help="Every member's NAME.card.json.")],
    epsilon: Annotated[float, typer.Option(help=_EPSILON)],
    schema: Annotated[
        Path | None,
        typer.Option(help="The agreed schema, as `capc schema` drafts it. Text alone needs none."),
    ] = None,
    delta: Delta = 1e-5,
    sites_per_person: Annotated[int, typer.Option(help=_SITES)] = 1,
    protocol: Annotated[str, typer.Option(help=_PROTOCOL)] = "pairwise",
    noise: Annotated[str, typer.Option(help=_NOISE)] = "shared",
    colluders: Annotated[int, typer.Option(help=_COLLUDERS)] = 1,
    mechanisms: Annotated[str | None, typer.Option(help="Those allowed: a,b. Default: all.")] = None,
    scores: Annotated[bool, typer.Option("--scores", help=_SCORES)] = False,
    public_queries: Annotated[bool, typer.Option("--public-queries", help=_PUBLIC)] = False,
    sums: Annotated[bool, typer.Option("--sums", help=_SUMS)] = False,
    trusting: Annotated[str | None, typer.Option(help=f"{_TRUSTING}.")] = None,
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
            "policy with `capc consortium policy`; for another consortium, give --out"
        )
    policy = {
        "epsilon": epsilon,
        "delta": delta,
        "sites_per_person": sites_per_person,
        "mechanisms": membership.mechanisms_named(mechanisms, config) if mechanisms is not None else None,
        "scores": scores,
        "public_queries": public_queries,
        "sums": sums,
        "trusting": membership.mechanisms_named(trusting, config) if trusting else (),
        "min_voters": min_voters,
        "protocol": protocol,
        "noise": noise,
        "colluders": colluders,
    }
    members = [Card.load(user_path(card)) for card in cards]
    agreed = Schema.load(user_path(schema)) if schema else None
    notes = membership.ABOUT_SUMS if sums else ()
    _save(membership.create(members, agreed, policy, allowance or []), path, json, *notes)


@app.command("policy")
def change_policy(
    protocol: Annotated[str | None, typer.Option(help=_PROTOCOL)] = None,
    noise: Annotated[str | None, typer.Option(help=_NOISE)] = None,
    colluders: Annotated[int | None, typer.Option(help=_COLLUDERS)] = None,
    epsilon: Annotated[float | None, typer.Option(help=_EPSILON)] = None,
    delta: Annotated[float | None, typer.Option(help="The δ of (ε, δ)-differential privacy.")] = None,
    sites_per_person: Annotated[int | None, typer.Option(help=_SITES)] = None,
    mechanisms: Annotated[str | None, typer.Option(help="Those allowed: a,b, or all.")] = None,
    scores: Annotated[bool | None, typer.Option(help=_SCORES)] = None,
    public_queries: Annotated[bool | None, typer.Option(help=_PUBLIC)] = None,
    sums: Annotated[bool | None, typer.Option(help=_SUMS)] = None,
    trusting: Annotated[str | None, typer.Option(help=f"{_TRUSTING}, or none.")] = None,
    min_voters: Annotated[str | None, typer.Option(help="How many answerers a round needs, or all.")] = None,
    file: File = None,
    config: ConfigFile = CONFIG,
    json: Json = False,
) -> None:
    """Change the parts of the policy that you name. What was spent stays spent."""
    from capc.net.consortium import Consortium
    from capc.party.setup import membership

    given = {
        "protocol": protocol,
        "noise": noise,
        "colluders": colluders,
        "epsilon": epsilon,
        "delta": delta,
        "sites_per_person": sites_per_person,
        "scores": scores,
        "public_queries": public_queries,
        "sums": sums,
    }
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if mechanisms is not None:
        changes["mechanisms"] = (
            None if mechanisms == "all" else membership.mechanisms_named(mechanisms, config)
        )
    if trusting is not None:
        changes["trusting"] = (
            () if trusting in ("none", "") else membership.mechanisms_named(trusting, config)
        )
    if min_voters is not None:
        changes["min_voters"] = None if min_voters == "all" else min_voters
    if not changes:
        raise InputError(
            "name what to change, as in --protocol pairwise --noise shared; "
            "`capc consortium show` prints the policy"
        )
    path = _path(file, config)
    old = Consortium.load(path)
    new = membership.change_policy(old, changes)
    notes = []
    if new.policy.threat_model != old.policy.threat_model:
        notes.append(
            "what was spent stays spent, and each earlier round keeps the promise that it was asked under. "
            "Let queriers finish any interrupted `capc ask` before you hand the file out"
        )
    if new.policy.sums and not old.policy.sums:
        notes += membership.ABOUT_SUMS
    if old.policy.sums and not new.policy.sums:
        notes.append(
            "what was spent stays spent, and members can still fetch the models that were published. "
            "A site deletes the records that it keeps by `capc train --no-keep-records`"
        )
    _save(new, path, json, *notes)


@app.command("schema")
def change_schema(
    schema: Annotated[Path, typer.Argument(help="The new schema, as from `capc statistics --schema-out`.")],
    file: File = None,
    config: ConfigFile = CONFIG,
    json: Json = False,
) -> None:
    """Replace the schema. What was spent stays spent."""
    from capc.net.consortium import Consortium, Task
    from capc.schema import Schema

    path, agreed = _path(file, config), Schema.load(user_path(schema))
    if (old := Consortium.load(path)).agreed_schema == agreed:
        raise InputError(f"{path} has this schema already")
    try:
        task = Task.of(agreed)
    except ValueError:
        raise InputError(f"{schema}: input_bound must lie between 1e-9 and 1e9") from None
    note = (
        "what was spent stays spent. Every answerer must run `capc train` again, and labels files and models "
        "of the old schema are refused under this one. Let queriers finish any interrupted job before you "
        "hand the file out"
    )
    # The id stays, and with it every ledger.
    new = Consortium.model_validate(dict(old) | {"agreed_schema": agreed, "task": task})
    _save(new, path, json, note)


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


def _save(consortium: "Consortium", path: Path, json: bool, *notes: str) -> None:
    from capc.files import write_whole

    write_whole(path, consortium.to_json().encode())
    _show(consortium, path, json, *notes)
    if not json:
        say(f"Wrote {path}. Give it to every member, and compare fingerprints by phone.")


def _show(consortium: "Consortium", path: Path, json: bool, *more_notes: str) -> None:
    from capc.net.consortium import NO_TASK
    from capc.party.setup.card import describe
    from capc.party.setup.membership import threat_facts, warnings

    policy, members = consortium.policy, list(map(describe, consortium.members))
    threat, notes = threat_facts(consortium), [*warnings(consortium), *more_notes]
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
            **threat,
            "labels": labels,
            "members": members,
            "notes": notes,
        },
        *columns([["member", "roles", "address", "allowance", "expires", "key"], *rows]),
        f"Budget: ε = {policy.epsilon:g}, δ = {policy.delta:g}; sites per person: {policy.sites_per_person}",
        f"Protocol: {policy.protocol}; noise: {policy.noise}"
        + f"; colluders: {policy.colluders}" * (policy.noise == "shared"),
        threat["holds_against"],
        f"Mechanisms: {', '.join(policy.mechanisms or ['all'])}; "
        f"trusting the querier: {', '.join(policy.trusting) or 'none'}",
        f"Releases: {'labels and scores' if policy.scores else 'labels'}; public queries: "
        f"{'allowed' if policy.public_queries else 'no'}; voters needed: {policy.min_voters or 'all'}",
        f"Sums: {'allowed, at the sites that keep their records for them' if policy.sums else 'no'}",
        f"Labels: {', '.join(labels) or 'none; this consortium only generates text'}",
        f"Fingerprint: {consortium.short_fingerprint}",
        *(f"note: {note}" for note in notes),
    )
