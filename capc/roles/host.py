"""Run a guardian or an answerer as a process: `python -m capc.roles.host`.

It reads its settings as one line of JSON, prints the port that it listens on, and serves until its
standard input closes. So it cannot outlive the process that started it, even one that is killed.
"""

import asyncio
import os
import sys
import threading
from pathlib import Path

import uvloop
from pydantic import BaseModel

from capc.mechanisms.custom import load_mechanisms
from capc.models.ensemble import Ensemble
from capc.net.consortium import Consortium
from capc.net.identity import Identity
from capc.net.roster import Roster
from capc.privacy.ledger import AnswererLedger, GuardianLedger
from capc.roles import memory
from capc.roles.answerer import Answerer
from capc.roles.guardian import Guardian
from capc.roles.hosting import hosting


class HostSettings(BaseModel):
    consortium: Consortium
    identity: Path
    ledger: Path
    teachers: list[Path] = []
    mechanisms: list[Path] = []
    """Python files that define mechanisms of the consortium's own. The operator names them, never a peer."""
    listen: str = "127.0.0.1:0"


async def _serve(settings: HostSettings) -> None:
    for path in settings.mechanisms:
        load_mechanisms(path)
    identity, roster = Identity.load(settings.identity), Roster(settings.consortium)
    role: Guardian | Answerer
    if identity.certificate == roster.current.guardian.certificate:
        role = Guardian(identity, roster, GuardianLedger(settings.ledger, create=True))
    else:
        ledger = AnswererLedger(settings.ledger, create=True)
        role = Answerer(identity, roster, ledger, [Ensemble.load(path) for path in settings.teachers])
    async with hosting(role, identity, roster, settings.listen) as port:
        memory.settle()
        print(port, flush=True)
        idle = memory.IdleRelease()
        while True:
            await asyncio.sleep(1)
            idle.tick(role.rounds)


def _exit_with_parent() -> None:
    sys.stdin.read()
    # The ledgers are always on disk, so there is nothing to tidy.
    os._exit(0)


def main() -> None:
    if line := sys.stdin.readline():
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        uvloop.run(_serve(HostSettings.model_validate_json(line)))


if __name__ == "__main__":
    main()
