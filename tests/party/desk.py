"""An operator's desk: runs commands in this process, and services in their own."""

import io
import json
import socket
import subprocess
import sys
import time
from contextlib import chdir, closing, contextmanager, redirect_stderr, redirect_stdout
from unittest.mock import patch

import numpy as np
import pytest

from capc import cli
from capc.models.ensemble import Ensemble
from capc.privacy.accounting import Budget
from capc.privacy.ledger import GuardianLedger
from capc.schema import NumericFeature, Schema

SCHEMA = Schema(features=tuple(NumericFeature(name=n, centre=0, scale=1) for n in "xy"), labels=("a", "b"))


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


class Desk:
    """The guardian `g`, the hospital `h`, which answers and asks, and the querier `q` share one file."""

    def __init__(self, folder, *policy):
        self.folder = folder
        (folder / "schema.json").write_text(SCHEMA.to_json())
        self.ok(f"init g --dir g --role guardian --address {free_address()}")
        self.ok("init h --dir h --role answerer --role querier")
        self.ok("init q --dir q --role querier")
        cards = " ".join(f"{name}/{name}.card.json" for name in "ghq")
        self.ok(f"consortium create {cards} --schema schema.json --epsilon 8 {' '.join(policy)}")
        self.hand_out()
        self.teach(3)

    def text(self, line):
        out = io.StringIO()
        with (
            chdir(self.folder),
            patch.object(sys, "argv", ["capc", *line.split()]),
            redirect_stdout(out),
            redirect_stderr(io.StringIO()),
            pytest.raises(SystemExit) as ended,
        ):
            cli.main()
        return ended.value.code, out.getvalue()

    def run(self, line):
        status, out = self.text(f"{line} --json")
        return status, json.loads(out)

    def ok(self, line):
        status, shown = self.run(line)
        assert status == 0, shown
        return shown

    def error(self, line):
        status, shown = self.run(line)
        assert status == 2, shown
        return shown["error"]

    def hand_out(self, names="ghq"):
        for name in names:
            draft = self.folder / name / "draft"
            draft.write_bytes((self.folder / "consortium.json").read_bytes())
            draft.replace(draft.with_name("consortium.json"))

    def teach(self, count):
        layers = [(np.ones((count, 2, 2)), np.zeros((count, 2)))]
        Ensemble.dense(layers).save(self.folder / "h/teachers/teachers.safetensors")

    def configure(self, name, settings):
        path = self.folder / name / "party.toml"
        path.write_text(f"{settings}\n{path.read_text()}")

    def charge(self, round_id, price, querier="q"):
        """Put a round into the guardian's ledger."""
        with closing(GuardianLedger(self.folder / "g/state/guardian.sqlite")) as ledger:
            ledger.open(round_id, querier, price, mechanism="binary", queries=7)
            ledger.charge(round_id, ["h"], Budget(8, 1e-5))

    def log(self, name):
        lines = (self.folder / f"{name}.log").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]

    def logged(self, name, event):
        return until(lambda: [line for line in self.log(name) if line["event"] == event])[-1]

    @contextmanager
    def running(self, name):
        command = [
            sys.executable,
            "-m",
            "capc",
            "guard" if name == "g" else "serve",
            "--config",
            name,
            "--json",
        ]
        with (
            (self.folder / f"{name}.log").open("w") as log,
            subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, stderr=log) as process,
        ):
            try:
                assert json.loads(process.stdout.readline()).get("name") == name
                yield process
            finally:
                process.kill()
