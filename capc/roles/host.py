"""Run a guardian or an answerer as a process: `python -m capc.roles.host`.

Its one order holds its settings. It replies with its port, and serves for as long as its parent lives.
"""

import asyncio
from pathlib import Path

import uvloop
from pydantic import BaseModel, ConfigDict

from capc.mechanisms.custom import load_mechanisms
from capc.models.ensemble import Ensemble
from capc.net.consortium import Consortium
from capc.net.identity import Identity
from capc.net.roster import Roster
from capc.privacy.ledger import AnswererLedger, GuardianLedger
from capc.processes import Parent
from capc.roles import memory
from capc.roles.answerer import Answerer
from capc.roles.guardian import Guardian
from capc.roles.hosting import hosting
from capc.sums.site import SiteRecords


class HostSettings(BaseModel):
    # The policy writes itself by the outermost model's rule, and by default an infinite ε would become null.
    model_config = ConfigDict(ser_json_inf_nan="strings")

    consortium: Consortium
    identity: Path
    ledger: Path
    teachers: list[Path] = []
    records: Path | None = None
    mechanisms: list[Path] = []
    """Python files that define mechanisms of the consortium's own. The operator names them, never a peer."""
    listen: str = "127.0.0.1:0"


async def _serve(settings: HostSettings, parent: Parent) -> None:
    for path in settings.mechanisms:
        load_mechanisms(path)
    identity, roster = Identity.load(settings.identity), Roster(settings.consortium)
    role: Guardian | Answerer
    if identity.certificate == roster.current.guardian.certificate:
        role = Guardian(identity, roster, GuardianLedger(settings.ledger, create=True))
    else:
        ledger = AnswererLedger(settings.ledger, create=True)
        records = [SiteRecords.load(settings.records)] if settings.records else []
        role = Answerer(identity, roster, ledger, [*map(Ensemble.load, settings.teachers), *records])
    async with hosting(role, identity, roster, settings.listen) as port:
        memory.settle()
        parent.reply(port=port)
        idle = memory.IdleRelease()
        while True:
            await asyncio.sleep(1)
            idle.tick(role.rounds)


def main() -> None:
    # It may end at any moment: the ledgers are always on disk, so there is nothing to tidy.
    parent = Parent()
    uvloop.run(_serve(HostSettings.model_validate_json(next(iter(parent))["settings"]), parent))


if __name__ == "__main__":
    main()
