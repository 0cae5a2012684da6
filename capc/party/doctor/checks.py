"""Check all that a round needs, from this party's own files outwards."""

import asyncio
from collections.abc import Iterator
from contextlib import closing, suppress
from fractions import Fraction

from capc.errors import CapcError, InputError
from capc.net import loop
from capc.net.consortium import Consortium, Member, Role
from capc.net.directory import Directory
from capc.net.identity import Identity, out_of_date
from capc.net.roster import Roster
from capc.net.v1 import capc_pb2 as pb
from capc.party import keys, ledgers
from capc.party.config import Config
from capc.party.doctor import handshake, readiness
from capc.party.doctor.handshake import Handshake, shake_hands
from capc.party.doctor.readiness import Diagnosis, fine
from capc.privacy.ledger import AnswererLedger, GuardianLedger
from capc.roles import messages
from capc.roles.answerer import Answerer
from capc.rounding import at_least

_USED_UP = 0.99


def examine(config: Config) -> list[Diagnosis]:
    found = [finding for role in config.roles for finding in _ledger(config, role)]
    try:
        consortium = config.load_consortium()
    except InputError as error:
        return [*_key(config, None)[1], *found, _from(error, "consortium", "no-consortium")]
    identity, about_key = _key(config, consortium)
    found = [*about_key, *found, fine("consortium", f"its fingerprint is {consortium.short_fingerprint}")]
    if identity is None:
        return found
    if finding := readiness.membership(config, identity, consortium):
        return [*found, finding]
    found += _own_entry(config, identity, consortium)
    if finding := readiness.processor(config, consortium):
        found.append(finding)
    if "answerer" in config.roles:
        found += _teachers(config, identity, consortium)
        found += _records(config, consortium)
    # The guardian's ledger is noticed twice: in its file, and by its service.
    return list(dict.fromkeys(found + loop.run(_peers(config, identity, consortium))))


def _from(error: InputError, subject: str, cause: str) -> Diagnosis:
    message, _, fix = str(error).rpartition("; ")
    return (
        Diagnosis(subject, cause, message, fix)
        if message
        else Diagnosis(subject, cause, fix, "mend the file")
    )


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
        return identity, [_from(error, "key", "key-readable")]
    if path != config.path(config.identity):
        message = "the old key serves, since the consortium file does not name the new one yet"
        fix = f"have it added: `capc consortium add {config.name}.card.json --replace`"
        return identity, [Diagnosis("key", "renewing", message, fix, "warning")]
    return identity, [fine("key", "it is private")]


def _ledger(config: Config, role: Role) -> list[Diagnosis]:
    try:
        with closing(ledgers.opened(config, role)) as ledger:
            if isinstance(ledger, GuardianLedger) and ledger.behind:
                return [readiness.behind(config.name, ledger.behind)]
    except InputError as error:
        return [_from(error, "ledger", "ledger")]
    return [fine("ledger", f"the {role}'s is sound")]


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
        yield Diagnosis(name, "few-voters", message, "add answerers with `capc consortium add`", "warning")
    if config.paused:
        yield Diagnosis(name, "paused", f"{name} is paused", "run `capc resume`", "warning")
    if "answerer" in config.roles and not ledgers.in_service(config, "answerer"):
        yield Diagnosis(name, "stopped", "its service is not running here", "run `capc serve`", "warning")


def _teachers(config: Config, identity: Identity, consortium: Consortium) -> Iterator[Diagnosis]:
    try:
        teachers = readiness.teachers_of(config)
        # The very checks that `capc serve` makes.
        with closing(AnswererLedger(":memory:", create=True)) as scratch:
            Answerer(identity, Roster(consortium), scratch, teachers, lacks=config.lacks)
    except InputError as error:
        yield _from(error, "teachers", "teachers")
    else:
        if teachers:
            yield fine("teachers", f"{sum(map(len, teachers)):,} fit the schema")
        elif config.text is None:
            message, fix = "it has none, so it refuses votes", "run `capc train DATA --rough-rows N`"
            yield Diagnosis("teachers", "teachers", message, fix, "warning")
    if config.text is not None and consortium.policy.public_queries:
        yield fine("text", "there is a [text] table, which `capc serve` checks when it starts")
    elif config.text is not None:
        fix = "the members must agree on a file changed by `capc consortium policy --public-queries`"
        yield Diagnosis("text", "text", "the policy lets nobody ask this site for text", fix, "warning")


def _records(config: Config, consortium: Consortium) -> Iterator[Diagnosis]:
    try:
        kept = readiness.records_of(config)
    except InputError as error:
        yield _from(error, "records", "records")
        return
    opt_in = "`capc train DATA --keep-records`"
    if not consortium.policy.sums:
        if kept:
            fix = "agree on `capc consortium policy --sums`, or run `capc train --no-keep-records`"
            yield Diagnosis(
                "records", "records", "they are kept, but the policy allows no sums", fix, "warning"
            )
    elif not kept:
        message = "the policy allows sums, and this site keeps no records for them"
        yield Diagnosis("records", "records", message, f"to take part, run {opt_in}", "warning")
    elif kept[0].schema not in (None, consortium.schema_fingerprint.hex()):
        yield Diagnosis("records", "records", "they were encoded under another schema", f"run {opt_in} again")
    elif config.records_file.stat().st_mode & 0o007:
        message = f"every user of this host can read {config.records_file}"
        yield Diagnosis("records", "records", message, f"run `chmod 600 {config.records_file}`", "warning")
    else:
        yield fine("records", f"they are kept for sums, and declared as about {kept[0].people:,} people")


async def _peers(config: Config, identity: Identity, consortium: Consortium) -> list[Diagnosis]:
    # Before the guardian is asked, so that a round that ends meanwhile does not count against it.
    own = _own_total(config)
    directory = Directory(identity, Roster(consortium), handshake.TIMEOUT)
    try:
        guardian = await _visit(directory, consortium, consortium.guardian)
        if guardian.reply and guardian.reply.behind:
            with suppress(CapcError):
                await ledgers.show_charges(config, directory.guardian())
            guardian = await _visit(directory, consortium, consortium.guardian)
        asks = "querier" in config.roles
        # Only a querier must reach the answerers, and only a querier may use the relay.
        answerers = [m for m in consortium.having("answerer") if asks and m.name != config.name]
        visits = [_visit(directory, consortium, m) for m in answerers if m.address or guardian.reply]
        found = [f for hello in (guardian, *await asyncio.gather(*visits)) for f in hello.findings]
    finally:
        await directory.close()
    if "guardian" in config.roles:
        dated = (readiness.dates(m.name, m.certificate) for m in consortium.members)
        found += [finding for finding in dated if finding]
    if guardian.reply and not guardian.reply.behind and guardian.reply.consortium == consortium.fingerprint:
        found += _agreement(config, consortium, guardian.reply, own)
        found += _budgets(config, consortium, guardian.reply)
    return found


async def _visit(directory: Directory, consortium: Consortium, member: Member) -> Handshake:
    dated = [finding for finding in [readiness.dates(member.name, member.certificate)] if finding]
    if out_of_date(member.certificate):
        return Handshake(None, dated)
    hello = await shake_hands(directory, consortium, member)
    agreed = fine(member.name, "it answers, and agrees on the file, the protocol and the time")
    return Handshake(hello.reply, (hello.findings or [agreed]) + dated)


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
    theirs, guardian = hello.spent[config.name], consortium.guardian.name
    if theirs < own:
        yield readiness.behind(guardian, f"the guardian's ledger shows less spent than {config.name}'s own")
    # The guardian's total is rounded up.
    elif own < theirs * (1 - 1e-9):
        message = "this answerer's ledger shows less charged than the guardian's"
        yield Diagnosis("ledger", "ledger-behind", message, "run `capc serve`, which catches up", "warning")


def _budgets(config: Config, consortium: Consortium, hello: pb.HelloReply) -> Iterator[Diagnosis]:
    budget, allowance = consortium.policy.budget, consortium.allowance_of(config.name)
    for name in (member.name for member in consortium.having("answerer")):
        if config.roles == ("answerer",) and name != config.name:
            continue
        spent = messages.spending(hello).get(name, 0)
        message = f"ε = {at_least(budget.spent(spent))} of {budget.epsilon:g} is spent at {name}"
        if spent >= budget.rho * _USED_UP:
            fix = "the members must agree on a higher ε, or go on without it; the budget never refills"
            yield Diagnosis("budget", "no-budget", message, fix)
        elif allowance and hello.spent_by_caller.get(name, 0) >= allowance.rho * _USED_UP:
            message = f"{config.name} has used its allowance of ε = {allowance.epsilon:g} at {name}"
            fix = f"ask for more: `capc consortium add {config.name}.card.json --replace --allowance EPSILON`"
            yield Diagnosis("budget", "no-budget", message, fix)
        else:
            yield fine("budget", message)
