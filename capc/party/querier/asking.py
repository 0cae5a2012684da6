"""From cases to a labels file, in such a way that the same command never pays twice."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from threadpoolctl import threadpool_limits

from capc.data.site.gaps import Gaps
from capc.errors import InputError, PeerFailed
from capc.files import check_output, writing
from capc.mechanisms import Mechanism
from capc.party.querier.connection import connect
from capc.party.querier.files import QuerierFiles, ids_of
from capc.party.querier.labels_file import Released, load_sidecar, render, save_labels, sidecar_of
from capc.progress import Progress


@dataclass(frozen=True, eq=False, repr=False)
class Question:
    kind: Literal["cases", "probes"]
    x: np.ndarray
    ids: list[str] | None = None
    clipped: int = 0
    asked: np.ndarray | None = None
    """For each row of the cases, whether it is among `x`. None where all are."""
    notes: Sequence[str] = ()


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


def about_cases(site: QuerierFiles, path: Path) -> Question:
    table = site.read(path, labels=False)
    gaps = Gaps.of(table, site.schema)
    if not gaps.usable.any():
        raise InputError(
            f"{path} holds only summary rows and rows with no features; export at least one case"
        )
    site.warnings += gaps.warnings
    asked = None if gaps.usable.all() else gaps.usable
    return Question("cases", table.records.x[gaps.usable], ids_of(table), table.clipped, asked, gaps.notes)


def about_probes(site: QuerierFiles, records: Path, count: int, seed: int) -> Question:
    from capc.learn.bayes.student import train_alone
    from capc.learn.queries.choosing import choose_queries

    schema, own = site.schema, site.read(records, labels=True).records
    # Resuming needs the same probes bit for bit, and threads would change the order of sums.
    with threadpool_limits(1):
        student = train_alone(own, single_label=schema.single_label)
        probes = choose_queries(
            own.x, count, ask="probes", student=student, input_bound=schema.input_bound, seed=seed
        )
    if not probes.x.any():
        raise InputError(f"the records of {records} do not vary, so they give no probes; add records")
    return Question("probes", probes.x)


def ask_into(
    out: Path,
    site: QuerierFiles,
    question: Question,
    mechanism: Mechanism,
    *,
    again: bool,
    overwrite: bool,
    progress: Progress,
) -> Receipt:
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
    check_output(out, overwrite=overwrite)
    check_output(sidecar_of(out), overwrite=overwrite, inputs=site.inputs, room=room)
    with connect(site.config_file) as connection:
        answer = connection.ask(question.x, mechanism, reuse=not again, progress=progress)
        released = Released(
            consortium=site.consortium.id,
            schema_fingerprint=site.fingerprint,
            kind=question.kind,
            x=question.x,
            answer=answer,
            asked=question.asked,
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
    policy, labels = site.consortium.policy, site.schema.labels
    rho = threat.price(answer.mechanism, len(labels), len(question.x), policy.sites_per_person)
    return {
        "out": str(out),
        "ask": question.kind,
        "queries": len(question.x),
        "labels": labels,
        "cells": answer.answered.size,
        "answered": int(answer.answered.sum()),
        "mechanism": answer.mechanism.name,
        "sigma": answer.mechanism.sigma,
        "total_noise": threat.among(answer.mechanism, len(answer.voters)).count_noise,
        "epsilon": policy.budget.spent(rho),
        "delta": policy.delta,
        "rho": rho,
        **asdict(threat),
        "holds_against": receipt.released.holds_against(site.schema),
        "charged": receipt.charged,
        "resumed": receipt.resumed,
        "spent": receipt.spent,
        "cap": policy.epsilon,
        "rho_left": receipt.rho_left,
        "teachers": answer.teachers,
        "voters": answer.voters,
        "left_out": dict(answer.left_out),
        "clipped": question.clipped + answer.clipped,
        "warnings": site.warnings,
    }


def _earlier(out: Path, site: QuerierFiles, question: Question, mechanism: Mechanism) -> Released | None:
    """The round beside `out`, if it is this very one."""
    try:
        found = load_sidecar(out)
    except InputError:
        return None
    same = (found.consortium, found.schema_fingerprint) == (site.consortium.id, site.fingerprint)
    return (
        found
        if same and found.answer.mechanism == mechanism and np.array_equal(found.x, question.x)
        else None
    )


def _holds(path: Path, content: bytes) -> bool:
    try:
        return path.read_bytes() == content
    except OSError:
        return False
