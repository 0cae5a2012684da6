"""Time and memory of capc.load on long CSV files, beside pandas.read_csv. Prints the table of docs/data.md.

python benchmarks/loading.py [ROWS ...]
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

from capc.data.load import load

READERS = {
    "pandas.read_csv": pd.read_csv,
    "capc.load": lambda path: load(path, labels="dx_*", person="id"),
}


def write(path: Path, rows: int) -> None:
    """An id, eight measurements, a number that never repeats, two categories and four labels."""
    rng = np.random.default_rng(0)
    columns = {"id": rng.permutation(rows), "score": rng.random(rows)}
    columns |= {f"lab_{at}": rng.normal(100, 20, rows).round(at % 3) for at in range(8)}
    columns |= {"sex": rng.choice(["F", "M"], rows), "ward": rng.choice(["north", "south", "NA"], rows)}
    columns |= {f"dx_{at}": (rng.random(rows) < 0.2).astype(int) for at in range(4)}
    pd.DataFrame(columns).to_csv(path, index=False)


def measure(reader: str, path: Path) -> tuple[float, float]:
    """Processor seconds, and the megabytes by which the process's peak grew."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    READERS[reader](path)
    return time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3


def main() -> None:
    print("| rows | file, MB | reader | seconds | memory, MB |\n| --- | --- | --- | --- | --- |")
    # A process for each task, so that none inherits another's peak.
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with pool, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "records.csv")
        for rows in map(int, sys.argv[1:] or (250_000, 1_000_000)):
            pool.submit(write, path, rows).result()
            for reader in READERS:
                seconds, memory = pool.submit(measure, reader, path).result()
                size = path.stat().st_size / 1e6
                print(f"| {rows:,} | {size:.0f} | `{reader}` | {seconds:.1f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
