"""`capc consortium`: assemble the file that all members hold, and change it."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from capc.cli.party.options import CONFIG, ConfigFile
from capc.cli.shared import Delta, Json, columns, report
from capc.documents import MAX_SCHEMA_BYTES
from capc.errors import InputError
from capc.files import check_output, user_path, write_whole

if TYPE_CHECKING:
    from capc.net.consortium import Consortium

app = typer.Typer(
    help="Assemble the consortium file, or change its members, policy or schema.", no_args_is_help=True
)

File = Annotated[
    Path | None, typer.Option(help="The consortium file. Default: the config's, or consortium.json.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would change, and write nothing.")]
_HAND_OUT = "Wrote {}. Give it to every member, and compare fingerprints by phone."
_UPGRADE = "release 0.1 cannot read this file, so have every member upgrade before you hand it out"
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
    consortium = membership.create(members, agreed, policy, allowance or [])
    _write(consortium, path)
    facts, lines = _described(consortium, path, *membership.ABOUT_SUMS * sums)
    report(json, facts, *lines, _HAND_OUT.format(path))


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
    allowance: Annotated[
        list[str] | None, typer.Option(help="NAME=EPSILON, or NAME=none: what one querier may spend.")
    ] = None,
    dry_run: DryRun = False,
    file: File = None,
    config: ConfigFile = CONFIG,
    json: Json = False,
) -> None:
    """Change the parts of the policy that you name. What was spent stays spent."""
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
    if not (changes or allowance):
        raise InputError(
            "name what to change, as in --protocol pairwise --noise shared; "
            "`capc consortium show` prints the policy"
        )
    path, old = _load(file, config)
    new = membership.change_allowances(membership.change_policy(old, changes), allowance or ())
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
    _change(old, new, path, json, *notes, dry_run=dry_run)


@app.command()
def grow(
    feature: Annotated[list[str] | None, typer.Option(help="A new feature's name. One at a time.")] = None,
    centre: Annotated[
        float | None, typer.Option(help="For a number: roughly its mean, from public data.")
    ] = None,
    scale: Annotated[float | None, typer.Option(help="For a number: roughly its standard deviation.")] = None,
    unit: Annotated[str | None, typer.Option(help="Of the number, or of the horizons.")] = None,
    bounds: Annotated[tuple[float, float] | None, typer.Option(help="For a number: LOWEST HIGHEST.")] = None,
    categories: Annotated[str | None, typer.Option(help="For a feature of categories: a,b,c.")] = None,
    shares: Annotated[str | None, typer.Option(help="Roughly how common each is. Default: alike.")] = None,
    category: Annotated[
        list[str] | None, typer.Option(help="FEATURE=a,b: new categories of an old feature. Repeatable.")
    ] = None,
    label: Annotated[list[str] | None, typer.Option(help="New labels: a,b. Repeatable.")] = None,
    event: Annotated[
        list[str] | None, typer.Option(help="A time to an event, new or old, to give horizons.")
    ] = None,
    horizons: Annotated[str | None, typer.Option(help="The event's new horizons: 1,3,5.")] = None,
    schema: Annotated[
        Path | None, typer.Option(help="In place of all those: the whole grown schema.")
    ] = None,
    dry_run: DryRun = False,
    file: File = None,
    config: ConfigFile = CONFIG,
    json: Json = False,
) -> None:
    """Add a feature, a category or a label. Teachers, paid labels and models carry on."""
    from capc.party.setup import growing
    from capc.schema import Schema

    about = {"centre": centre, "scale": scale, "unit": None if event else unit, "bounds": bounds}
    given: dict[str, Any] = {name: value for name, value in about.items() if value is not None}
    given |= {name: _listed(text) for name, text in (("categories", categories), ("shares", shares)) if text}
    if given and not feature:
        raise InputError(f"`{next(iter(given))}` describes a new feature; name it with --feature")
    if len(named := [name.strip() for name in (*(feature or ()), *(event or ()))]) > 1:
        raise InputError("give each --feature or --event a command of its own, or add many by --schema")
    if bool(event) != bool(horizons):
        raise InputError("give --event together with --horizons")
    if bool(schema) == bool(feature or category or label or event):
        raise InputError(
            "name what is new by --feature, --category, --label or --event; or give only --schema"
        )
    path, old = _load(file, config)
    if schema:
        grown = Schema.load(user_path(schema))
    else:
        features = [growing.new_feature(named[0], given)] if feature else []
        chain = (
            {"name": named[0], "horizons": _numbers(horizons)} | ({"unit": unit} if unit else {})
            if horizons
            else None
        )
        labels = [name for names in label or () for name in _listed(names)]
        grown = growing.extended(growing.agreed(old), features, category or (), labels, chain)
    _change(old, growing.grow(old, grown), path, json, dry_run=dry_run)


@app.command("schema")
def change_schema(
    schema: Annotated[Path, typer.Argument(help="The new schema, as from `capc statistics --schema-out`.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Take one that adds to the schema, but also changes it.")
    ] = False,
    dry_run: DryRun = False,
    file: File = None,
    config: ConfigFile = CONFIG,
    json: Json = False,
) -> None:
    """Take another schema. Unless it only adds to the old one, every answerer must train again."""
    from capc.party.setup import growing
    from capc.schema import Schema

    path, old = _load(file, config)
    new = growing.adopt(old, Schema.load(user_path(schema)), replace=replace)
    _change(old, new, path, json, dry_run=dry_run)


@app.command()
def add(
    card: Annotated[Path, typer.Argument(help="The member's NAME.card.json.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="For a renewed or lost key, or a new guardian.")
    ] = False,
    allowance: Annotated[str | None, typer.Option(help="The most ε that this querier may spend.")] = None,
    dry_run: DryRun = False,
    file: File = None,
    config: ConfigFile = CONFIG,
    json: Json = False,
) -> None:
    """Add a member, or replace its card."""
    from capc.party.setup import membership
    from capc.party.setup.card import Card

    path, old = _load(file, config)
    new = membership.add(old, Card.load(user_path(card)), replace=replace, allowance=allowance)
    _change(old, new, path, json, dry_run=dry_run)


@app.command("member")
def change_member(
    name: str,
    allowance: Annotated[str | None, typer.Option(help="The most ε that it may spend, or none.")] = None,
    address: Annotated[str | None, typer.Option(help="HOST:PORT, or none for one that dials out.")] = None,
    roles: Annotated[str | None, typer.Option(help="answerer, querier, or answerer,querier.")] = None,
    dry_run: DryRun = False,
    file: File = None,
    config: ConfigFile = CONFIG,
    json: Json = False,
) -> None:
    """Change a member's allowance, address or roles. It keeps its key."""
    from capc.party.setup import membership

    if (allowance, address, roles) == (None,) * 3:
        raise InputError("name what to change: --allowance, --address or --roles")
    path, old = _load(file, config)
    new = membership.change_member(old, name, allowance=allowance, address=address, roles=roles)
    _change(old, new, path, json, dry_run=dry_run)


@app.command()
def remove(
    name: str, dry_run: DryRun = False, file: File = None, config: ConfigFile = CONFIG, json: Json = False
) -> None:
    """Remove a member. What it has spent stays in the ledgers."""
    from capc.party.setup import membership

    path, old = _load(file, config)
    _change(old, membership.remove(old, name), path, json, dry_run=dry_run)


@app.command()
def show(
    schema_out: Annotated[Path | None, typer.Option(help="Write the schema there: .toml or .json.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file if it exists.")] = False,
    file: File = None,
    config: ConfigFile = CONFIG,
    json: Json = False,
) -> None:
    """Show the members, the policy and the fingerprint."""
    path, consortium = _load(file, config)
    facts, lines = _described(consortium, path)
    if schema_out:
        from capc.data.drafting import write_schema
        from capc.party.setup.growing import agreed

        out = user_path(schema_out)
        if out.suffix.lower() not in (".toml", ".json"):
            raise InputError(f"--schema-out must end in .toml or .json; got {out}")
        check_output(out, overwrite=overwrite, inputs=[path, config], setting="`schema_out`")
        write_schema(agreed(consortium), out)
        lines.append(f"Wrote {out}.")
    report(json, facts, *lines)


@app.command()
def compare(
    new: Annotated[Path, typer.Argument(help="The file that you were sent.")],
    file: File = None,
    config: ConfigFile = CONFIG,
    json: Json = False,
) -> None:
    """Say what a new consortium file would change, before you put it in the place of yours."""
    from capc.party.setup.changes import changes

    (path, ours), (_, theirs) = _load(file, config), _load(new, config)
    found = changes(ours, theirs)
    facts = {"file": str(path), "fingerprint": theirs.short_fingerprint, "changes": list(map(asdict, found))}
    last = f"Its fingerprint is {theirs.short_fingerprint}. To accept it, copy it over {path}."
    report(json, facts, *map(str, found), last if found else f"{new} agrees with {path}.")


def _listed(text: str) -> list[str]:
    return [each.strip() for each in text.split(",")]


def _numbers(horizons: str) -> list[float]:
    try:
        return list(map(float, _listed(horizons)))
    except ValueError:
        raise InputError(f"--horizons takes numbers, as in 1,3,5; got {horizons}") from None


def _load(file: Path | None, config: Path) -> tuple[Path, "Consortium"]:
    from capc.net.consortium import Consortium

    path = _path(file, config)
    return path, Consortium.load(path)


def _path(file: Path | None, config: Path) -> Path:
    from capc.party.config import Config

    if file:
        return user_path(file)
    # Whoever assembles the file need not be a party.
    if config == CONFIG and not config.exists():
        return Path("consortium.json")
    party = Config.load(config)
    return party.path(party.consortium)


def _change(old: "Consortium", new: "Consortium", path: Path, json: bool, *notes: str, dry_run: bool) -> None:
    from capc.party.setup.changes import changes

    found = changes(old, new)
    if new.earlier_schemas and not old.earlier_schemas:
        notes += (_UPGRADE,)
    facts, lines = _described(new, path, *notes)
    if dry_run or not found:
        last = "This was a dry run, and nothing was written." if found else "That changes nothing."
    else:
        _write(new, path)
        last = _HAND_OUT.format(path)
        if new.fingerprint != old.fingerprint:
            last += " Until a member has it, that member is in no round with those that do."
    facts |= {"changes": list(map(asdict, found)), "written": bool(found) and not dry_run}
    report(json, facts, *lines, *map(str, found), last)


def _write(consortium: "Consortium", path: Path) -> None:
    if len(content := consortium.to_json().encode()) > MAX_SCHEMA_BYTES:
        raise InputError(
            f"the file would be larger than {MAX_SCHEMA_BYTES >> 20} MiB, which no member can read. It holds "
            "each earlier schema, so add all that is new at once, by `capc consortium grow --schema`"
        )
    write_whole(path, content)


def _described(consortium: "Consortium", path: Path, *more_notes: str) -> tuple[dict[str, Any], list[str]]:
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
    facts = {
        "file": str(path),
        "fingerprint": consortium.short_fingerprint,
        "policy": policy.model_dump(),
        **threat,
        "labels": labels,
        "members": members,
        "added": consortium.added,
        "notes": notes,
    }
    return facts, [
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
        *[f"Added since it began: {', '.join(consortium.added)}"] * bool(consortium.added),
        f"Fingerprint: {consortium.short_fingerprint}",
        *(f"note: {note}" for note in notes),
    ]
