"""A desk for sums: the guardian `g`, the sites `a` (dialled) and `b` (relayed), and the querier `q`."""

import csv
from contextlib import ExitStack, closing, contextmanager

import numpy as np
from party.desk import SCHEMA, Desk, free_address, until

from capc.privacy.ledger import AnswererLedger, GuardianLedger


def write_records(path, people, seed, rows_each=1):
    """`a` follows x, and `b` follows y. It gives the features and the labels."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(people * rows_each, 2)).round(3)
    y = (x + random.normal(size=x.shape) / 2 > 0).astype(int)
    with path.open("w", newline="") as file:
        rows = ([f"p{seed}-{i // rows_each}", *x[i], *y[i]] for i in range(len(x)))
        csv.writer(file).writerows([["who", "x", "y", "a", "b"], *rows])
    return x, y


class Sites(Desk):
    def __init__(self, folder, *policy, keeping="ab"):
        self.folder, self.services = folder, {}
        (folder / "schema.json").write_text(SCHEMA.to_json())
        self.ok(f"init g --dir g --role guardian --address {free_address()}")
        self.ok(f"init a --dir a --role answerer --address {free_address()}")
        self.ok("init b --dir b --role answerer")
        self.ok("init q --dir q --role querier")
        cards = " ".join(f"{name}/{name}.card.json" for name in "gabq")
        self.ok(f"consortium create {cards} --schema schema.json --epsilon 20 {' '.join(policy)}")
        self.hand_out()
        for seed, name in enumerate("abq"):
            write_records(folder / f"{name}.csv", 60 if name == "q" else 403, seed)
            config = folder / name / "party.toml"
            config.write_text(config.read_text().replace('# person = "patient_id"', 'person = "who"', 1))
            self.configure(name, "deadline = 10")
        for name in "ab":
            keep = "--keep-records --rough-people 400" * (name in keeping)
            self.ok(f"train {name}.csv --config {name} --teachers 5 {keep}")

    def hand_out(self, names="gabq"):
        super().hand_out(names)

    def agree(self, changes):
        self.ok(f"consortium policy {changes}")
        self.hand_out()

    @contextmanager
    def up(self):
        with ExitStack() as self._stack:
            for name in "gab":
                self.start(name)
            self.await_site("b")
            yield self

    def start(self, name):
        self.services[name] = self._stack.enter_context(self.running(name))

    def await_site(self, name):
        until(lambda: any(c["subject"] == name and c["state"] == "ok" for c in self._checks()))

    def _checks(self):
        return self.run("doctor --config q")[1]["checks"]

    def charges(self, name):
        """The prices above zero that this party's own ledger has charged, read from its log."""
        kind, file = (GuardianLedger, "guardian") if name == "g" else (AnswererLedger, "answerer")
        with closing(kind(self.folder / name / f"state/{file}.sqlite")) as ledger:
            log = ledger.log()
        prices = {event["round"]: event["price"] for event in log if event.get("price")}
        return [
            prices[e["round"]] for e in log if e["event"] in ("charged", "committed") and e["round"] in prices
        ]
