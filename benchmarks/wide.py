"""CPU time and peak memory of each command on ever wider tables, beside scikit-learn on the same table.

python benchmarks/wide.py [ROWSxCOLUMNSxLABELS ...] [--only COMMAND ...]
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

SIZES = ("1000x500x5", "1000x5000x5", "1000x50x50", "1000x50x500")
OWN_ROWS = 200
CAPC, SELF = (sys.executable, "-m", "capc"), (sys.executable, str(Path(__file__).resolve()))
SIMULATE = "simulate table.csv --labels dx_* --engine plaintext --protocol dealer --noise guardian"
COMMANDS = {
    "scikit-learn": "--peer",
    "simulate": f"{SIMULATE} --queries 500",
    "simulate, gradients": f"{SIMULATE} --learn gradients",
    "train": "train site.csv --config h --teachers 50 --rough-rows 800 --one-row-per-person",
    "ask": "ask --probes 500 --records own.csv --epsilon 4 --out labels.csv --config q",
    "retrain": "retrain own.csv --labels-file labels.csv --out model.safetensors --config q",
    "evaluate": "evaluate own.csv --labels-file labels.csv --folds 2 --config q",
    "predict": "predict model.safetensors table.csv --out risks.csv --config q",
}


def write_tables(rows: int, columns: int, labels: int) -> None:
    """Columns that share 20 factors, and labels that follow those."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    factors = rng.normal(size=(rows, 20))
    x = factors @ rng.normal(0, 0.2, (20, columns)) + rng.normal(size=(rows, columns))
    y = rng.logistic(size=(rows, labels)) < factors @ rng.normal(0, 0.5, (20, labels)) - 1
    parts = [pd.DataFrame(x.round(2)).add_prefix("x"), pd.DataFrame(y.astype(int)).add_prefix("dx_")]
    table, own = pd.concat(parts, axis=1), min(OWN_ROWS, rows // 2)
    for name, part in (("table", table), ("own", table[:own]), ("site", table[own:])):
        part.to_csv(f"{name}.csv", index=False)


def peer() -> None:
    """Read the table, and fit each label once, with no tuning."""
    import pandas as pd
    from sklearn.linear_model import LogisticRegression

    table = pd.read_csv("table.csv")
    x, y = (table.filter(regex=pattern).to_numpy() for pattern in ("^x", "^dx_"))
    for label in y.T:
        LogisticRegression(C=0.01).fit(x, label)


def measured(program: tuple[str, ...], line: str) -> str:
    """This process imports nothing large, since a child's peak starts from its parent's size."""
    with Path("output").open("w") as output:
        child = subprocess.Popen([*program, *line.split()], stdout=output, stderr=output)
        _, status, use = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{line} failed:\n{Path('output').read_text()}")
    return f"{use.ru_utime + use.ru_stime:.1f} s, {use.ru_maxrss >> 10:,} MiB"


def found_consortium() -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    for line in (
        "schema own.csv --labels dx_* --out schema.json",
        f"init g --dir g --role guardian --address 127.0.0.1:{port}",
        "init h --dir h --role answerer",
        "init q --dir q --role querier",
        "consortium create g/g.card.json h/h.card.json q/q.card.json --schema schema.json --epsilon 8 "
        "--protocol dealer --noise guardian",
    ):
        measured(CAPC, line)
    for party in "ghq":
        shutil.copy("consortium.json", party)


@contextmanager
def serving() -> Iterator[None]:
    with ExitStack() as stack:
        for line in ("guard --config g --json", "serve --config h --json"):
            service = subprocess.Popen(
                [*CAPC, *line.split()], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            stack.enter_context(service)
            stack.callback(service.terminate)
            assert service.stdout
            service.stdout.readline()
        yield


def run(size: str, names: list[str]) -> Iterator[str]:
    measured(SELF, f"--write {size}")
    for name in names:
        if name == "train":
            found_consortium()
        with ExitStack() as stack:
            if name == "ask":
                stack.enter_context(serving())
            yield measured(SELF if name == "scikit-learn" else CAPC, COMMANDS[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, help="From train on, each needs those before.")
    parser.add_argument("--write", help=argparse.SUPPRESS)
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        return write_tables(*map(int, options.write.split("x")))
    if options.peer:
        return peer()
    os.environ["OMP_NUM_THREADS"] = "1"
    names, start = [name for name in COMMANDS if name in (options.only or COMMANDS)], Path.cwd()
    print("| rows × columns × labels |", " | ".join(names), "|\n|" + " --- |" * (len(names) + 1))
    for size in options.sizes:
        with TemporaryDirectory() as folder:
            os.chdir(folder)
            print("|", " × ".join(f"{int(side):,}" for side in size.split("x")), end=" |")
            for cell in run(size, names):
                print("", cell, end=" |", flush=True)
            print()
            os.chdir(start)


if __name__ == "__main__":
    main()
