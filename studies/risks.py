"""Measure the calibration of saved models on held-out people, and print the table of docs/risks.md.

    python studies/risks.py DATA_FOLDER [--only nhanes] [--seeds 0 1 2]

The folder holds nhanes/adults.csv.gz. Each model is saved and opened again, as `capc predict` would.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from gain import QUERIER_RECORDS, load
from scipy.special import expit

import capc
from capc.data.records import Records
from capc.learn.calibration import agreement
from capc.learn.saved import SavedModel
from capc.prediction import load_saved

SENSITIVITY = "0.9"
RUNS = (("votes", 8), ("gradients", 8), ("gradients", 1))
COLUMNS = ("model", "sigmoid's E/O", "E/O", "slope", "runs within both", "a label's error", "caught")
TITLES = {
    ("votes", "before"): "the site alone",
    ("votes", "after"): "retrained on votes, ε = {}",
    ("gradients", "after"): "fitted to a shared model, ε = {}",
    ("gradients", "shared"): "a shared model as fetched, ε = {}",
}


def measure(model: SavedModel, test: Records) -> dict[str, float]:
    """Means over the labels."""
    scores = model.scores(test.x)
    ratio, slope = agreement(model.risks(test.x), test)
    found = {"sigmoid": agreement(expit(scores), test)[0], "ratio": ratio, "slope": slope}
    found["error"] = np.abs(ratio - 1)
    if model.risks_are == "calibrated":
        yes = model.using(model.use.aiming_at([SENSITIVITY], model.schema)).decisions(scores)
        found["caught"] = (yes * test.y).sum(axis=0) / test.y.sum(axis=0)
    return {name: float(np.nanmean(values)) for name, values in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="nhanes", choices=list(QUERIER_RECORDS))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    args, rows = parser.parse_args(), []
    for seed in args.seeds:
        for learn, epsilon in RUNS:
            with TemporaryDirectory() as folder:
                result = capc.simulate(
                    load(args.only, args.folder),
                    querier_records=QUERIER_RECORDS[args.only],
                    learn=learn,
                    epsilon=epsilon,
                    engine="plaintext",
                    seed=seed,
                    out=folder,
                )
                for (kind, name), title in TITLES.items():
                    if kind == learn:
                        found = measure(load_saved(Path(folder, f"{name}.safetensors")), result.split.test)
                        rows.append({"model": title.format(epsilon)} | found)
                        print(seed, rows[-1], file=sys.stderr, flush=True)

    for cells in (COLUMNS, ["---"] * len(COLUMNS)):
        print("|", " | ".join(cells), "|")
    for title, runs in pd.DataFrame(rows).groupby("model", sort=False):
        mean, within = (
            runs.mean(numeric_only=True),
            runs.ratio.between(0.9, 1.1) & runs.slope.between(0.85, 1.15),
        )
        spans = (
            f"{mean[each]:.2f} ({runs[each].min():.2f} to {runs[each].max():.2f})"
            for each in ("ratio", "slope")
        )
        caught = "" if np.isnan(mean.caught) else f"{mean.caught:.1%}"
        cells = [
            title,
            f"{mean.sigmoid:.2f}",
            *spans,
            f"{within.sum()} of {len(runs)}",
            f"{mean.error:.0%}",
            caught,
        ]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
