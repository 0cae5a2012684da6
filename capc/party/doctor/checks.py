"""Check all that a round needs, from this party's own files outwards."""

import asyncio
from collections.abc import Iterator
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path

from capc.errors import CapcError, InputError
from capc.net import loop
from capc.net.client import printable
from capc.net.consortium import NO_TASK, Consortium, Member
from capc.net.directory import Directory
from capc.net.identity import Identity, out_of_date
from capc.net.roster import Roster
from capc.net.v1 import capc_pb2 as pb
from capc.party import keys, ledgers
from capc.party.config import Config, locate
from capc.party.doctor import handshake, holdings, host, readiness
from capc.party.doctor.handshake import Handshake, shake_hands
from capc.party.doctor.readiness import Diagnosis, describe_hold, fine, from_error, holds
from capc.privacy.cohorts import at_site
from capc.privacy.ledger import AnswererLedger
from capc.roles import messages
from capc.roles.rounds import MAX_OPEN
from capc.rounding import at_least

_USED_UP = 0.99


def examine(path: Path) -> list[Diagnosis]:
    """`path` names the party's config."""
    config = Config.load(path)
    found = [finding for kind in ledgers.chosen(config, None) for finding in host.ledger(config, kind)]
    found += host.state(config)
    try:
        consortium = config.load_consortium()
    except InputError as error:
        return [*_key(config, None)[1], *found, from_error(error, "consortium", "no-consortium")]
    identity, about_key = _key(config, consortium)
    found = [*about_key, *found, fine("consortium", f"its fingerprint is {consortium.short_fingerprint}")]
    if identity is None:
        return found
    if finding := readiness.membership(config, identity, consortium):
        return [*found, finding]
    found += _own_entry(config, identity, consortium)
    found += host.settings(config, locate(path), consortium)
    no_socket = host.relay_socket(config, consortium)
    found += filter(None, [readiness.processor(config, consortium), no_socket])
    if "answerer" in config.roles:
        found += holdings.examine(config, consortium)
    # The guardian's ledger is noticed twice: in its file, and by its service.
    return list(dict.fromkeys(found + loop.run(_peers(config, identity, consortium, relay=not no_socket))))


def _key(config: Config, consortium: Consortium | None) -> tuple[Identity | None, list[Diagnosis]]:
    path = config.key_file(consortium) if consortium else config.path(config.identity)
    try:
        identity = Identity.load(path)
    except InputError as error:
        return None, [
            Diagnosis("key", "key", str(error), "check its owner, or run `capc renew` if it is lost")
        ]
    try:
        keys.check_private(path)
    except InputError as error:
        return identity, [from_error(error, "key", "key-readable")]
    if path != config.path(config.identity):
        message = "the old key serves, since the consortium file does not name the new one yet"
        fix = f"have it added: `capc consortium add {config.name}.card.json --replace`"
        return identity, [Diagnosis("key", "renewing", message, fix, "warning")]
    return identity, [fine("key", "it is private")]


def _own_entry(config: Config, identity: Identity, consortium: Consortium) -> Iterator[Diagnosis]:
    name, member = config.name, consortium.named(config.name)
    yield readiness.dates(name, identity.certificate) or fine(
        name, "it is a member, with a valid certificate"
    )
    if member and config.roles != ("querier",) and bool(member.address) != bool(config.bind):
        message = f"the consortium file has {name} {f'at {member.address}' if member.address else 'relayed'}"
        fix = "set `address` to match, or run `capc renew` and have the new card added"
        yield Diagnosis(name, "address", f"{message}, and its config does not", fix)
    answerers, needed = len(consortium.answerers_for(name)), consortium.voters_needed(name)
    if "querier" in config.roles and answerers < needed:
        message = f"its rounds need {needed} of the other members to vote, and {answerers} can"
        fix = "add answerers with `capc consortium add`, or agree on `capc consortium policy --min-voters N`"
        # A hospital that also answers can still do that.
        yield Diagnosis(
            name, "few-voters", message, fix, "warning" if "answerer" in config.roles else "problem"
        )
    if config.paused:
        yield Diagnosis(name, "paused", f"{name} is paused", "run `capc resume`", "warning")
    if config.refuse:
        message = f"{name} refuses {', '.join(config.refuse)}"
        yield Diagnosis(name, "paused", message, "run `capc resume QUERIER`", "warning")
    for role in config.roles:
        if role != "querier" and not ledgers.in_service(config, role):
            if role == "answerer":
                yield Diagnosis(
                    name, "stopped", "its service is not running here", "run `capc serve`", "warning"
                )
            yield from host.ports(config)


async def _peers(config: Config, identity: Identity, consortium: Consortium, relay: bool) -> list[Diagnosis]:
    # Before the guardian is asked, so that a round that ends meanwhile does not count against it.
    own = _own_total(config)
    directory = Directory(identity, Roster(consortium), handshake.TIMEOUT, config.proxy)
    try:
        guardian = await _visit(directory, consortium, consortium.guardian)
        if guardian.reply and guardian.reply.behind:
            with suppress(CapcError):
                await ledgers.show_charges(config, directory.guardian())
            guardian = await _visit(directory, consortium, consortium.guardian)
        hello = guardian.reply
        agrees = hello is not None and not hello.behind and hello.consortium == consortium.fingerprint
        # Only a querier must reach the answerers, and only a querier may use the relay.
        asked = [
            m for m in consortium.having("answerer") if "querier" in config.roles and m.name != config.name
        ]
        asked = [member for member in asked if member.address or (hello and relay)]
        visits = await asyncio.gather(*(_visit(directory, consortium, m, agrees) for m in asked))
    finally:
        await directory.close()
    found = [finding for visit in (guardian, *visits) for finding in visit.findings]
    if "guardian" in config.roles:
        found += filter(None, (readiness.dates(m.name, m.certificate) for m in consortium.members))
    if hello and agrees:
        replies = {member.name: visit.reply for member, visit in zip(asked, visits, strict=True)}
        found += _agreement(config, consortium, hello, own)
        found += _fitness(config, consortium, hello, replies)
        found += _budgets(config, consortium, hello)
        found += _under_way(config, consortium, hello)
    return found


async def _visit(
    directory: Directory, consortium: Consortium, member: Member, settle: bool = False
) -> Handshake:
    """With `settle`, an answerer must also show that it reaches the guardian."""
    dated = [finding for finding in [readiness.dates(member.name, member.certificate)] if finding]
    if out_of_date(member.certificate):
        return Handshake(None, dated)
    hello = await shake_hands(directory, consortium, member)
    found = hello.findings
    if settle and not found:
        try:
            await (await directory.answerer(member.name)).call("Settle")
        except CapcError as error:
            message = f"{member.name} cannot settle its ledger with the guardian: {error}"
            found = [Diagnosis(member.name, "unreachable", message, f"run `capc doctor` at {member.name}")]
    agreed = fine(member.name, "it answers, and agrees on the file, the protocol and the time")
    return Handshake(hello.reply, (found or [agreed]) + dated)


def _own_total(config: Config) -> Fraction | None:
    try:
        with closing(AnswererLedger(config.ledger("answerer"))) as ledger:
            return ledger.committed()
    except InputError:
        return None


def _agreement(
    config: Config, consortium: Consortium, hello: pb.HelloReply, own: Fraction | None
) -> Iterator[Diagnosis]:
    if own is None or config.name not in hello.spent:
        return
    totals, guardian = hello.accounts or hello.spent, consortium.guardian.name
    theirs = sum(Fraction(totals[each]) for each in at_site(config.name, totals))
    if theirs < own:
        yield readiness.behind(guardian, f"the guardian's ledger shows less spent than {config.name}'s own")
    # The guardian's total is rounded up.
    elif own < float(theirs) * (1 - 1e-9):
        message = "this answerer's ledger shows less charged than the guardian's"
        yield Diagnosis("ledger", "ledger-behind", message, "run `capc serve`, which catches up", "warning")


def _fitness(
    config: Config, consortium: Consortium, hello: pb.HelloReply, replies: dict[str, pb.HelloReply | None]
) -> Iterator[Diagnosis]:
    """What the others say of themselves. An answerer's word is newer than the guardian's."""
    guardian = consortium.guardian.name
    if config.name != guardian and (why := hello.unfit.get(guardian)):
        message = f"{guardian} cannot take rounds: {printable(why)}"
        yield Diagnosis(guardian, "unfit", message, f"run `capc doctor` at {guardian}")
    if config.roles == ("answerer",):
        return
    voters = consortium.answerers_for(config.name)
    unfit = {name: why for name in voters if (why := (replies.get(name) or hello).unfit.get(name))}
    enough = len(voters) - len(unfit) >= consortium.voters_needed(config.name)
    # The guardian has no rounds of its own, and a consortium for text alone has no votes on labels.
    bearable = enough or config.name == guardian or consortium.task == NO_TASK
    for name, why in unfit.items():
        message, fix = f"{name} cannot vote: {printable(why)}", f"run `capc doctor` at {name}"
        yield Diagnosis(name, "unfit", message, fix, "warning" if bearable else "problem")


def _budgets(config: Config, consortium: Consortium, hello: pb.HelloReply) -> Iterator[Diagnosis]:
    """A site takes part for as long as one of its cohorts can."""
    budget, allowance = consortium.policy.budget, consortium.allowance_of(config.name)
    spending, by_caller = messages.spending(hello), hello.accounts_by_caller or hello.spent_by_caller
    for site in (member.name for member in consortium.having("answerer")):
        if config.roles == ("answerer",) and site != config.name:
            continue
        spent = {name: spending.get(name, 0) for name in sorted(at_site(site, hello.serving)) or [site]}
        each = (
            f"ε = {at_least(budget.spent(rho))} of {budget.epsilon:g} is spent at {name}"
            for name, rho in spent.items()
        )
        message = ", and ".join(each)
        able = [name for name, rho in spent.items() if rho < budget.rho * _USED_UP]
        if not able:
            fix = (
                f"new patients bring new budget, by `capc train DATA --cohort NAME` at {site}; "
                "or agree on a higher ε by `capc consortium policy --epsilon`, or go on without it"
            )
            yield Diagnosis("budget", "no-budget", message, fix)
        elif allowance and all(by_caller.get(name, 0) >= allowance.rho * _USED_UP for name in able):
            message = f"{config.name} has used its allowance of ε = {allowance.epsilon:g} at {site}"
            fix = f"ask for more: `capc consortium member {config.name} --allowance EPSILON`"
            yield Diagnosis("budget", "no-budget", message, fix)
        else:
            yield fine("budget", message)


def _under_way(config: Config, consortium: Consortium, hello: pb.HelloReply) -> Iterator[Diagnosis]:
    fix = "wait for its querier to finish, or to stop the command"
    if sum(each.querier == config.name for each in hello.under_way) >= MAX_OPEN:
        yield Diagnosis(
            "budget", "under-way", f"{config.name} has {MAX_OPEN} rounds under way, the most", fix
        )
    for each in holds(hello, consortium):
        yield Diagnosis("budget", "under-way", describe_hold(each), fix, "warning")
