"""What a labels file, or a job of gradients, says of its rounds: for the header of a model."""

import datetime
import hashlib
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from capc import __version__
from capc.data.records import Records
from capc.learn.saved import header_of
from capc.party.querier.files import QuerierFiles
from capc.party.querier.labels_file import load_sidecar, today
from capc.privacy.accounting import round_up
from capc.privacy.provenance import Provenance, Source


def of_student(
    site: QuerierFiles,
    own: Records,
    labels_files: Sequence[Path] = (),
    shared: Path | None = None,
    *,
    kept_old: str | None = None,
) -> Provenance:
    """Of a model from the site's `own` records and these files. `kept_old` says why they went unused."""
    sources = [_of_labels(site, path) for path in labels_files]
    if shared:
        published = Provenance.from_header(header_of(shared), shared)
        found = published.sources if published else [Source(kind="gradients")]
        sources += [_for_more_sites(each, site.consortium.policy.sites_per_person) for each in found]
    return _made_at(
        site,
        today(),
        records=len(own),
        people=len(np.unique(own.person)),
        records_digest=digest_of(own),
        sources=tuple(sources),
        answerers=tuple(member.name for member in site.consortium.having("answerer")),
        kept_old=kept_old,
    )


def of_job(site: QuerierFiles, facts: dict[str, Any]) -> Provenance:
    """Of a shared model, from `Job.facts` once its last sum is in."""
    policy, date = site.consortium.policy, today()
    source = Source(
        kind="gradients",
        consortium=site.consortium.id,
        querier=site.config.name,
        date=date,
        rounds=facts["steps"],
        voters=facts["sites"],
        accounts=facts.get("cohorts") or facts["sites"],
        rho=facts["rho"],
        sites_per_person=policy.sites_per_person,
        holds_against=facts["holds_against"],
        hidden_from_guardian=facts["noise"] == "guardian",
        people=facts["people"],
    )
    return _made_at(site, date, sources=(source,))


def digest_of(records: Records) -> str:
    """The same in any order of the rows."""
    rows = sorted(row.tobytes() for row in np.ascontiguousarray(records.x, np.float32))
    return hashlib.sha256(b"".join(rows)).hexdigest()[:16]


def _for_more_sites(source: Source, sites: int) -> Source:
    """As in the ledgers, a higher `sites_per_person` also counts for earlier rounds."""
    then = source.sites_per_person
    if source.rho is None or then is None or sites <= then:
        return source
    rho = round_up(Fraction(source.rho) * Fraction(sites, then) ** 2)
    return source.model_copy(update={"rho": rho, "sites_per_person": sites})


def _of_labels(site: QuerierFiles, path: Path) -> Source:
    released = load_sidecar(path)
    answer, mechanism = released.answer, released.answer.mechanism
    schema = site.schema_of(released.schema_fingerprint)
    return Source(
        kind=released.kind,
        consortium=released.consortium,
        querier=released.querier,
        date=released.date,
        rounds=1,
        voters=answer.voters,
        accounts=answer.cohorts or answer.voters,
        # A higher `sites_per_person` also counts for earlier rounds, and a lower one refunds nothing.
        rho=max(released.rho or 0, released.price(site.consortium.policy, schema)),
        sites_per_person=site.consortium.policy.sites_per_person,
        holds_against=released.holds_against(schema),
        hidden_from_guardian=released.threat_model.noise == "guardian" and not mechanism.publish,
        queries=len(released.x),
        labels=released.labels or (None if schema.labels == site.schema.labels else schema.labels),
        mechanism=mechanism.name,
        sigma=mechanism.sigma,
        teachers=answer.teachers,
    )


def _made_at(site: QuerierFiles, date: datetime.date, **facts: Any) -> Provenance:
    consortium = site.consortium
    return Provenance(
        site=site.config.name,
        consortium=consortium.id,
        date=date,
        release=__version__,
        delta=consortium.policy.delta,
        **facts,
    )
