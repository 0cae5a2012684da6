"""capc beside its peers, in one run: `python benchmarks/run.py [--only relu,cnn,scaling] [--no-peers]`.

docs/performance.md has the method. Run it on an idle machine.
"""

import argparse
import math
from collections.abc import Callable

import crypten_peer
import limits
import numpy as np
import ours
import spu_peer
import workloads
from measure import Figures, NotRun
from workloads import COMPARED, ROUND_SIGMA, Workload

PEERS: dict[str, Callable[[Workload, int], list[Figures]]] = {
    "CrypTen": crypten_peer.run,
    "SPU": spu_peer.run,
}
COLUMNS = ("wall s", "CPU s", "MB", "round trips", "peak MiB", "as in the clear")
DELAY, REPEATS = 0.05, 5


def show(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    show(*cells)
    show(*["---"] * len(cells))


def agreement(workload: Workload, figures: Figures) -> str:
    if figures.decisions is None:
        return ""
    same = np.reshape(figures.decisions, np.shape(expected := workload.decisions())) == expected
    if workload.result == "round" and workload.teachers is not None:
        # Only where the lead is one that the noise rarely overturns.
        lead = (workload.teachers.logits(workload.x) > 0).sum(0) - len(workload.teachers) / 2
        same = same[np.abs(lead) > 3 * ROUND_SIGMA / math.sqrt(2)]
    return f"{same.mean():.2%}"


def cells(workload: Workload, figures: Figures) -> list[str]:
    return [
        f"{figures.seconds:.3g}",
        f"{figures.cpu_seconds:.3g}",
        f"{figures.bytes / 1e6:,.1f}",
        f"{figures.round_trips:,}",
        f"{figures.peak_bytes >> 20:,}",
        agreement(workload, figures),
    ]


def compare(workload: Workload, *, peers: bool) -> None:
    (own,) = ours.run(workload, repeats=REPEATS)
    show(workload.name, own.engine, *cells(workload, own), "")
    for name, run in PEERS.items() if peers else ():
        try:
            best = min(run(workload, REPEATS), key=lambda figures: figures.seconds)
        except NotRun as reason:
            show("", f"{name}: not run; {reason}", *[""] * (len(COLUMNS) + 1))
        else:
            show("", best.engine, *cells(workload, best), f"{best.seconds / own.seconds:.1f}")


def scale() -> None:
    heading("capc alone", *COLUMNS)
    base = workloads.whole_round()
    for workload, delay, repeats in (
        (base, 0, 2),
        (workloads.whole_round(queries=10_000), 0, 1),
        (workloads.whole_round(teachers=2000), 0, 1),
        (base, DELAY, 2),
        (workloads.resnet(50), 0, 2),
    ):
        (figures,) = ours.run(workload, repeats=repeats, delay=delay)
        show(workload.name + f", {delay * 1000:g} ms round trips" * bool(delay), *cells(workload, figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [*COMPARED, "scaling", "limits"]
    parser.add_argument("--only", default=",".join(names), help="some of: %(default)s")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    chosen = args.only.split(",")
    if unknown := set(chosen) - set(names):
        parser.error(f"--only takes some of {', '.join(names)}; got {', '.join(unknown)}")
    if compared := [COMPARED[name] for name in chosen if name in COMPARED]:
        heading("task", "engine", *COLUMNS, "times capc's wall")
    for make in compared:
        compare(make(), peers=not args.no_peers)
    if "scaling" in chosen:
        scale()
    if "limits" in chosen:
        print(f"\ngRPC with TLS: {limits.seconds_per_byte() * 1e9:.2f} CPU s for a GB")
        print(f"ring products: {1e-9 / limits.seconds_per_multiplication():.1f} billion a second on one core")


if __name__ == "__main__":
    main()
