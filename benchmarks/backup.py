"""How long `capc ledger backup` keeps a service's writes waiting: `python benchmarks/backup.py`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from capc.errors import Refused
from capc.privacy.ledger import Charge, GuardianLedger


def _fill(ledger: GuardianLedger, rounds: int) -> None:
    """In one transaction, since a commit for each round would take an hour."""
    insert = (
        "INSERT INTO rounds (round, querier, price, state, ticket, share) VALUES (?, 'q', 1e-6, 'open', ?, ?)"
    )
    with ledger._transaction():
        for _ in range(rounds):
            charge = Charge(os.urandom(16).hex(), "q", 1e-6, ("a", "b"), 0)
            ledger._rows(insert, charge.round, os.urandom(300), os.urandom(400))
            ledger._note(
                "opened", round=charge.round, querier="q", price=1e-6, mechanism="binary", queries=10
            )
            ledger._add("charged", charge, charge.voters)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=150_000)
    rounds, capc = parser.parse_args().rounds, [sys.executable, "-m", "capc"]
    with tempfile.TemporaryDirectory(prefix="capc-bench-") as folder:
        init = ["init", "g", "--role", "guardian", "--address", "127.0.0.1:7443"]
        subprocess.run([*capc, *init], cwd=folder, check=True, capture_output=True)
        with closing(GuardianLedger(Path(folder, "state/guardian.sqlite"))) as ledger:
            _fill(ledger, rounds)
            print(f"{rounds:,} rounds, {ledger.path.stat().st_size / 1e6:,.0f} MB")
            for pause in (2, 0.02):
                waits, failed, started = [], 0, time.monotonic()
                with subprocess.Popen([*capc, "ledger", "backup", f"{pause}.backup"], cwd=folder) as backup:
                    while backup.poll() is None:
                        before = time.monotonic()
                        try:
                            ledger.open(os.urandom(16).hex(), "q", 1e-6)
                        except Refused:
                            failed += 1
                        waits.append(time.monotonic() - before)
                        time.sleep(pause)
                print(
                    f"a write every {pause} s: the backup took {time.monotonic() - started:.0f} s; of "
                    f"{len(waits):,} writes {failed} failed, the median took {median(waits):.3f} s and the "
                    f"longest {max(waits):.3f} s"
                )


if __name__ == "__main__":
    main()
