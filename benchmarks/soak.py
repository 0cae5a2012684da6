"""Many rounds on real services, with random kills: `python benchmarks/soak.py [--rounds 1000]`.

One answerer is never killed and another is, as is the guardian in the first half. The survivors' memory,
threads and files must stay flat, and in the end the ledgers must hold one charge for each answer.
"""

import argparse
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import numpy as np
import psutil

import capc
from capc.net.consortium import Consortium
from capc.party.querier.connection import Connection
from capc.privacy.ledger import AnswererLedger, GuardianLedger
from capc.schema import NumericFeature

CAPC = [sys.executable, "-m", "capc"]
SERVICES = {"guardian": "guard", "steady": "serve", "shaky": "serve"}
QUERIES, MECHANISM = 16, capc.Binary(64.0)
ROUNDS_BETWEEN_KILLS = 30
MAX_GROWTH = {"MiB": 20, "threads": 8, "files": 8}


def found(home: Path) -> None:
    """The answerers only dial out, so the relay is soaked too."""

    def run(*arguments: str) -> None:
        subprocess.run([*CAPC, *arguments], cwd=home, check=True, stdout=subprocess.DEVNULL)

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    run("init", "guardian", "--role", "guardian", "--address", address, "--dir", "guardian")
    roles = {"steady": "answerer", "shaky": "answerer", "querier": "querier"}
    for name, role in roles.items():
        run("init", name, "--role", role, "--dir", name)
    features = [NumericFeature(name=name, centre=0, scale=1) for name in "abc"]
    (home / "schema.json").write_text(capc.Schema(features=features, labels=("x", "y")).to_json())
    cards = [f"{name}/{name}.card.json" for name in ("guardian", *roles)]
    run("consortium", "create", *cards, "--schema", "schema.json", "--epsilon", "1000", "--min-voters", "1")
    rng = np.random.default_rng(0)
    for name in ("guardian", *roles):
        (home / name / "consortium.json").write_bytes((home / "consortium.json").read_bytes())
    for name in ("steady", "shaky"):
        (home / name / "teachers").mkdir(exist_ok=True)
        teachers = capc.Ensemble.dense([(rng.normal(size=(8, 2, 3)), np.zeros((8, 2)))])
        teachers.save(home / name / "teachers/all.safetensors")


class Services:
    def __init__(self, home: Path) -> None:
        self._home, self.kills = home, Counter[str]()
        self.running = {name: self._start(name) for name in SERVICES}
        self._killing = threading.Timer(0, lambda: None)

    def _start(self, name: str) -> psutil.Popen:
        with (self._home / name / "log").open("a") as log:
            return psutil.Popen([*CAPC, SERVICES[name]], cwd=self._home / name, stdout=log, stderr=log)

    def kill_soon(self, name: str) -> None:
        """At a random moment of the next few rounds."""
        self.calm()
        self._killing = threading.Timer(random.uniform(0, 0.5), self._restart, [name])
        self._killing.start()

    def _restart(self, name: str) -> None:
        self.running[name].kill()
        self.running[name].wait()
        self.running[name] = self._start(name)
        self.kills[name] += 1

    def calm(self) -> None:
        if self._killing.is_alive():
            self._killing.join()

    def stop(self) -> None:
        self.calm()
        for process in self.running.values():
            process.terminate()
            process.wait()


def use(process: psutil.Process) -> dict[str, int]:
    return {
        "MiB": process.memory_info().rss >> 20,
        "threads": process.num_threads(),
        "files": process.num_fds(),
    }


def ask(consortium: Connection, x: np.ndarray) -> capc.Answer:
    for _ in range(20):
        try:
            return consortium.ask(x, MECHANISM)
        except capc.PeerFailed:
            time.sleep(0.5)
    return consortium.ask(x, MECHANISM)


def soak(home: Path, services: Services, rounds: int) -> list[str]:
    """What went wrong."""
    voted, first, faults = Counter[str](), {}, []
    with capc.connect(home / "querier") as consortium:
        for done in range(1, rounds + 1):
            voted.update(ask(consortium, np.random.default_rng(done).normal(size=(QUERIES, 3))).voters)
            if done % ROUNDS_BETWEEN_KILLS == 0:
                services.kill_soon(random.choice(["shaky", "guardian"]) if done < rounds // 2 else "shaky")
            if done % (rounds // 10) == 0:
                watched = {"querier": psutil.Process(), "steady": services.running["steady"]}
                watched |= {"guardian": services.running["guardian"]} if done > rounds // 2 else {}
                now = {name: use(process) for name, process in watched.items()}
                first = now | first
                print(done, now, dict(services.kills), flush=True)
        services.calm()
        time.sleep(8)
    for name, used in now.items():
        faults += [f"{name}'s {k} grew" for k, most in MAX_GROWTH.items() if used[k] > first[name][k] + most]
    policy = Consortium.load(home / "consortium.json").policy
    price = Fraction(policy.threat_model.price(MECHANISM, 2, QUERIES))
    print(f"protocol: {policy.protocol}; noise: {policy.noise}")
    with closing(GuardianLedger(home / "guardian/state/guardian.sqlite")) as guardians:
        for name, answers in voted.items():
            with closing(AnswererLedger(home / name / "state/answerer.sqlite")) as own:
                charges = guardians.spent(name) / price, own.spent() / price
            print(f"{name}: {answers} answers; charges: {charges[0]} at the guardian, {charges[1]} its own")
            faults += [f"{name}'s ledgers disagree"] * (set(charges) != {answers})
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=1000, help="a multiple of 10")
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory(prefix="capc-soak-") as folder:
        found(Path(folder))
        services = Services(Path(folder))
        try:
            faults = soak(Path(folder), services, rounds)
        finally:
            services.stop()
    sys.exit("; ".join(faults) or None)


if __name__ == "__main__":
    main()
