"""From cases to a labels file, in such a way that the same command never pays twice."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from threadpoolctl import threadpool_limits

from capc.data.parsing.selection import select
from capc.data.site import SiteTable
from capc.data.site.gaps import Gaps
from capc.errors import BudgetExceeded, InputError, PeerFailed, Refused
from capc.files import check_output, reserved, writing
from capc.growth import Growth
from capc.learn.settings import size_problem
from capc.learn.voting import choose_mechanism, mechanism_class
from capc.mechanisms import Binary, Cost, Mechanism
from capc.net.v1 import capc_pb2 as pb
from capc.party.querier.budget import Left
from capc.party.querier.connection import Connection, connect
from capc.party.querier.files import QuerierFiles, ids_of, narrowed_table
from capc.party.querier.labels_file import (
    Released,
    holds_against,
    load_sidecar,
    render,
    save_labels,
    sidecar_of,
    today,
)
from capc.privacy.accounting import COSTS_LESS
from capc.privacy.cohorts import sites_of
from capc.progress import Progress
from capc.roles import messages
from capc.roles.invitations import chosen_voters
from capc.rounding import at_least
from capc.schema import Schema

_OUTGROWN = (
    "this was asked before the schema grew, and that round is used: it knows nothing of {}. "
    "Once you have its labels, `again` pays for a new vote"
)


@dataclass(frozen=True, eq=False, repr=False)
class Question:
    kind: Literal["cases", "probes"]
    x: np.ndarray
    ids: list[str] | None = None
    clipped: int = 0
    asked: np.ndarray | None = None
    """For each row of the cases, whether it is among `x`. None where all are."""
    notes: Sequence[str] = ()
    labels: tuple[str, ...] | None = None
    """Those to vote on, in the schema's order. None for all."""
    voters: tuple[str, ...] | None = None
    """The answerers to invite. None for all."""
    before: "Callable[[Growth], Question] | None" = None
    """What the same command asked before a growth."""
    stored: bytes | None = None
    """The ledger's name for it, if it is from before the schema grew. It can then only be taken up."""

    @property
    def chosen(self) -> dict[str, Any]:
        return {name: names for name in ("labels", "voters") if (names := getattr(self, name))}


@dataclass(frozen=True)
class Voting:
    """How the user chose the round: by `epsilon` or by `sigma`."""

    name: str | None
    epsilon: float | None
    sigma: float | None
    options: dict[str, Any]

    def mechanism(self, site: QuerierFiles, question: Question) -> Mechanism:
        if question.labels and mechanism_class(self.name) is not Binary:
            raise InputError("only binary voting can leave labels out; leave out `labels` or `mechanism`")
        return choose_mechanism(
            self.name,
            site.schema,
            site.consortium.policy,
            queries=len(question.x),
            epsilon=self.epsilon,
            sigma=self.sigma,
            labels_asked=len(question.labels) if question.labels else None,
            **self.options,
        )


@dataclass(frozen=True)
class Receipt:
    released: Released
    charged: bool
    """Whether this run began the round. Its one charge counts for that run, whenever it fell."""
    resumed: bool = False
    """Whether this run finished a round that an earlier one began."""
    spent: float | None = None
    """The ε spent so far. None where the guardian was not called, or did not say."""
    rho_left: float | None = None


def about_cases(site: QuerierFiles, path: Path | Sequence[Path]) -> Question:
    table = site.read(path, labels=False)
    gaps = Gaps.of(table, site.schema)
    if not gaps.usable.any():
        raise InputError(
            f"{table.name} holds only summary rows and rows with no features; export at least one case"
        )
    site.warnings += gaps.warnings
    # No refusal, since a network can still learn from these labels.
    if problem := size_problem(site.schema.input_shape[0], len(site.schema.labels)):
        site.warnings.append(problem)

    def before(growth: Growth) -> Question:
        old = narrowed_table(table, growth)
        return _cases(old, Gaps.of(old, growth.old))

    return replace(_cases(table, gaps), before=before)


def _cases(table: SiteTable, gaps: Gaps) -> Question:
    asked = None if gaps.usable.all() else gaps.usable
    return Question("cases", table.records.x[gaps.usable], ids_of(table), table.clipped, asked, gaps.notes)


def about_probes(site: QuerierFiles, records: Path, count: int, seed: int) -> Question:
    table = site.read(records, labels=True)
    question = _probes(table, site.schema, count, seed)
    if not question.x.any():
        raise InputError(f"the records of {records} do not vary, so they give no probes; add records")
    return replace(question, before=lambda g: _probes(narrowed_table(table, g), g.old, count, seed))


def _probes(table: SiteTable, schema: Schema, count: int, seed: int) -> Question:
    from capc.learn.bayes.student import train_alone
    from capc.learn.queries.choosing import choose_queries

    own = table.records
    # Resuming needs the same probes bit for bit, and threads would change the order of sums.
    with threadpool_limits(1):
        student = train_alone(own, single_label=schema.single_label)
        probes = choose_queries(
            own.x, count, ask="probes", student=student, input_bound=schema.input_bound, seed=seed
        )
    return Question("probes", probes.x)


def as_asked_before(
    site: QuerierFiles, question: Question, voting: Voting, *, again: bool
) -> tuple[QuerierFiles, Question]:
    """Both under an earlier schema, if the ledger has this command's round under that one and no later."""
    growths = list(site.consortium.growths.values())[:-1]
    if not (growths and question.before):
        return site, question
    with connect(site.config_file) as connection:
        find = partial(
            connection.stored_before, reuse=not again, labels=question.labels, voters=question.voters
        )
        if find(Growth(site.schema, site.schema), question.x, voting.mechanism(site, question)):
            return site, question
        for growth in reversed(growths):
            labels = tuple(each for each in growth.old.labels if each in (question.labels or [each]))
            if not labels:
                continue
            # What cannot be asked under that schema never was.
            with suppress(InputError):
                then, chosen = site.before(growth), None if labels == growth.old.labels else labels
                asked = replace(question.before(growth), labels=chosen, voters=question.voters)
                if name := find(growth, growth.grown_inputs(asked.x), voting.mechanism(then, asked)):
                    new = *growth.new_features, *growth.new_labels
                    new += tuple(f"the new categories of {each}" for each in growth.new_categories)
                    then.warnings.append(_OUTGROWN.format(", ".join(new)))
                    return then, replace(asked, stored=name)
    return site, question


def labels_named(site: QuerierFiles, names: Sequence[str]) -> tuple[str, ...] | None:
    """Each of `names` is a label, a pattern, or several with commas between."""
    labels = site.schema.labels
    if not names:
        return None
    if site.schema.single_label:
        raise InputError("the schema has classes, and a vote is among all of them; leave out `labels`")
    found = {each for name in names for each in select(labels, name, option="`labels`", source="the schema")}
    if not found:
        raise InputError("`labels` names no label; name one, or leave it out to ask for all")
    return None if len(found) == len(labels) else tuple(each for each in labels if each in found)


def voters_named(site: QuerierFiles, names: Sequence[str]) -> tuple[str, ...] | None:
    if not names:
        return None
    found = {each.strip().lower() for name in names for each in name.split(",")}
    if len(found) > 1:
        found.discard("")
    voters = chosen_voters(site.consortium, site.config.name, found)
    return None if voters == site.consortium.answerers_for(site.config.name) else tuple(sorted(voters))


def dry_run(
    out: Path | None, site: QuerierFiles, question: Question, voting: Voting, *, again: bool, overwrite: bool
) -> dict[str, Any]:
    """What the round would cost, and what is left. With no ε and no σ, it is the largest round that fits."""
    policy = site.consortium.policy
    with connect(site.config_file) as connection:
        left = Left.of(connection, question.voters)
        if voting.epsilon is None and voting.sigma is None:
            if math.isinf(left.epsilon):
                raise InputError("with no cap every round fits; give `epsilon` or `sigma` to see a price")
            if not left.epsilon:
                return {"dry_run": True, "fits": False, "left": left.facts(), "error": left.no_round}
            voting = replace(voting, epsilon=left.epsilon)
        mechanism = voting.mechanism(site, question)
        free = bool(out and not again and _earlier(out, site, question, mechanism))
        if out and not free:
            _check_free(out, site, overwrite)
        free = free or bool(question.stored)
        free = free or (not again and connection.asked_before(question.x, mechanism, **question.chosen))
    if not free:
        asked = pb.OpenRequest(mechanism=messages.describe(mechanism), queries=len(question.x))
        messages.Terms.check(site.consortium, asked)
    rho = _price(site, question, mechanism, mechanism.sigma, len(question.x))
    fits = free or left.fits(rho)
    cohorts = left.bearing(rho) if fits and not free else []
    voters = sorted(sites_of(cohorts))
    among = len(voters or question.voters or site.consortium.answerers_for(site.config.name)) or 1
    facts = {
        **_asked(site, question, policy.threat_model.among(mechanism, among), rho),
        **asdict(policy.threat_model),
        "holds_against": holds_against(policy.threat_model, mechanism, among, site.schema),
        "dry_run": True,
        "fits": fits,
        "paid_before": free,
        "voters": voters,
        "cohorts": cohorts,
        "left": left.facts(),
        "clipped": question.clipped,
    }
    if not fits:
        cause = f"a round of ε = {at_least(facts['epsilon'])} does not fit what is left"
        facts["error"] = f"{cause}. {_advice(left, site, question, voting)}"
    return facts


def ask_into(
    out: Path,
    site: QuerierFiles,
    question: Question,
    voting: Voting,
    *,
    again: bool,
    overwrite: bool,
    progress: Progress,
) -> Receipt:
    with reserved(out, sidecar_of(out)):
        return _ask_into(out, site, question, voting, again, overwrite, progress)


def _ask_into(
    out: Path,
    site: QuerierFiles,
    question: Question,
    voting: Voting,
    again: bool,
    overwrite: bool,
    progress: Progress,
) -> Receipt:
    mechanism = voting.mechanism(site, question)
    check_output(out, overwrite=True, inputs=site.inputs)
    earlier = None if again else _earlier(out, site, question, mechanism)
    if earlier is not None:
        earlier = replace(earlier, asked=question.asked)
        if not _holds(out, render(earlier, site.schema, question.ids, question.notes)):
            check_output(out, overwrite=overwrite)
            save_labels(out, earlier, site.schema, question.ids, question.notes)
        return Receipt(earlier, charged=False)

    counts = len(question.x) * mechanism.cells(len(site.schema.labels))
    room = (
        question.x.nbytes + 32 * counts + sum(map(len, [*(question.ids or ()), *question.notes])) + (1 << 16)
    )
    _check_free(out, site, overwrite, room)
    with connect(site.config_file) as connection:
        try:
            answer = (
                connection.take_up(question.stored, progress)
                if question.stored
                else connection.ask(
                    question.x, mechanism, reuse=not again, progress=progress, **question.chosen
                )
            )
        except BudgetExceeded as error:
            raise _advised(error, connection, site, question, voting) from None
        if answer is None:
            raise Refused(
                "the round from before the schema grew has ended uncharged, and has no labels; repeat the "
                "command to ask under the new schema"
            )
        released = Released(
            consortium=site.consortium.id,
            schema_fingerprint=site.fingerprint,
            kind=question.kind,
            x=question.x,
            answer=answer,
            asked=question.asked,
            labels=question.labels,
            invited=question.voters,
            rho=answer.rho,
            querier=site.config.name,
            # The ledger does not say when a round that it gives back was asked.
            date=today() if answer.costs else None,
        )
        try:
            # If the writing fails, a rerun must not take an older round's sidecar for this one's.
            with writing(out):
                out.unlink(missing_ok=True)
                sidecar_of(out).unlink(missing_ok=True)
            save_labels(out, released, site.schema, question.ids, question.notes)
        except InputError as error:
            raise InputError(
                f"{error}. The labels are kept: repeat the command, without `again`, to get them for free"
            ) from None
        # Costs are those of the phases that ran now.
        charged = "vote" in answer.costs
        resumed = bool(answer.costs) and not charged
        try:
            return Receipt(released, charged, resumed, connection.spent, connection.rho_left)
        except PeerFailed:
            return Receipt(released, charged, resumed)


def summarise(site: QuerierFiles, question: Question, receipt: Receipt, out: Path) -> dict[str, Any]:
    answer, threat = receipt.released.answer, receipt.released.threat_model
    rho = receipt.released.rho or receipt.released.price(site.consortium.policy, site.schema)
    cost = sum(answer.costs.values(), Cost())
    return {
        "out": str(out),
        **_asked(site, question, threat.among(answer.mechanism, len(answer.voters)), rho),
        "cells": len(question.x) * len(question.labels) if question.labels else answer.answered.size,
        "answered": int(answer.answered.sum()),
        **asdict(threat),
        "holds_against": receipt.released.holds_against(site.schema),
        "charged": receipt.charged,
        "resumed": receipt.resumed,
        "spent": receipt.spent,
        "rho_left": receipt.rho_left,
        "teachers": answer.teachers,
        "voters": answer.voters,
        "cohorts": answer.cohorts or answer.voters,
        "left_out": {name: why.replace(COSTS_LESS, "") for name, why in answer.left_out.items()},
        "clipped": question.clipped + answer.clipped,
        "bytes": cost.bytes,
        "traffic": cost.traffic,
    }


def _asked(site: QuerierFiles, question: Question, mechanism: Mechanism, rho: float) -> dict[str, Any]:
    policy = site.consortium.policy
    return {
        "ask": question.kind,
        "queries": len(question.x),
        "labels": question.labels or site.schema.labels,
        "not_asked": [each for each in site.schema.labels if question.labels and each not in question.labels],
        "mechanism": mechanism.name,
        "sigma": mechanism.sigma,
        "total_noise": mechanism.count_noise,
        "epsilon": policy.budget.spent(rho),
        "delta": policy.delta,
        "rho": rho,
        "cap": policy.epsilon,
        "warnings": site.warnings,
    }


def _price(site: QuerierFiles, question: Question, mechanism: Mechanism, sigma: float, queries: int) -> float:
    policy, labels = site.consortium.policy, len(question.labels or site.schema.labels)
    return policy.threat_model.price(
        replace(mechanism, sigma=sigma), labels, queries, policy.sites_per_person
    )


def _advice(left: Left, site: QuerierFiles, question: Question, voting: Voting) -> str:
    price = partial(_price, site, question, voting.mechanism(site, question))
    return left.advice(price, len(question.x), voting.sigma)


def _advised(
    error: BudgetExceeded, connection: Connection, site: QuerierFiles, question: Question, voting: Voting
) -> BudgetExceeded:
    """A ledger's refusal, with the very settings that would fit."""
    cause, mechanism = str(error).replace(COSTS_LESS, ""), voting.mechanism(site, question)
    try:
        left = Left.of(connection, question.voters)
    except PeerFailed:
        return BudgetExceeded(f"{cause}. `capc plan` says what is left")
    if left.fits(_price(site, question, mechanism, mechanism.sigma, len(question.x))):
        # It is not the charges that stand in the way, but a round under way or a site's own ledger.
        advice = "; ".join([*left.notes, "`capc plan` says what is left"])
        return BudgetExceeded(f"{cause}, so nothing was spent; {advice}")
    return BudgetExceeded(f"{cause}, so nothing was spent. {_advice(left, site, question, voting)}")


def _earlier(out: Path, site: QuerierFiles, question: Question, mechanism: Mechanism) -> Released | None:
    """The round beside `out`, if it is this very one."""
    try:
        found = load_sidecar(out)
    except InputError:
        return None
    same = (found.consortium, found.schema_fingerprint) == (site.consortium.id, site.fingerprint)
    same &= (found.labels, found.invited) == (question.labels, question.voters)
    return (
        found
        if same and found.answer.mechanism == mechanism and np.array_equal(found.x, question.x)
        else None
    )


def _check_free(out: Path, site: QuerierFiles, overwrite: bool, room: int = 0) -> None:
    stamp = site.fingerprint
    with suppress(InputError):
        stamp = load_sidecar(out).schema_fingerprint
    if not overwrite and stamp != site.fingerprint and site.consortium.growth_from(stamp):
        raise InputError(
            f"`out`: {out} was asked before the schema grew, and still teaches. Asking again is a new round "
            "at a new price; choose another name for that"
        )
    check_output(out, overwrite=overwrite, inputs=site.inputs)
    check_output(sidecar_of(out), overwrite=overwrite, inputs=site.inputs, room=room)


def _holds(path: Path, content: bytes) -> bool:
    try:
        return path.read_bytes() == content
    except OSError:
        return False
