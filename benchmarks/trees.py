"""XGBoost and LightGBM on NHANES as teachers on secret queries: agreement, seconds and bytes.

python benchmarks/trees.py adults.csv.gz
"""

import argparse
import math
import time

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from tables import heading, show
from xgboost import XGBClassifier

import capc

MARGIN = 0.03
BOUND = 1e5
"""The values are raw, with NaN for an empty cell, as a hospital fits these libraries."""


def run(path: str, label: str, records: int, queries: int) -> None:
    table = pd.read_csv(path).sample(records + queries, random_state=0)
    features = table.drop(columns=["participant_id", "cycle", *table.filter(like="dx_")])
    x, y = pd.get_dummies(features, dtype=float).to_numpy(), table[label].to_numpy()
    asked = x[records:]
    task = {"input_shape": x.shape[1:], "input_bound": BOUND, "labels": [label]}
    print(f"{x.shape[1]} inputs; {np.isnan(asked).any(1).sum()} of {queries} queries have an empty cell")
    heading("default model", "protocol", "equal votes", f"beyond {MARGIN}", "seconds", "MB")
    for model in (XGBClassifier(n_jobs=1), LGBMClassifier(n_jobs=1, verbose=-1)):
        risk = model.fit(x[:records], y[:records]).predict_proba(asked)[:, 1]
        logits = np.log(risk / (1 - risk))
        teacher, far = capc.import_model(model, shard="all", **task), np.abs(logits) >= MARGIN
        for protocol in ("dealer", "pairwise"):
            with capc.LocalConsortium([[teacher]], epsilon=math.inf, protocol=protocol, **task) as parties:
                started = time.perf_counter()
                answer = parties.ask(asked, capc.Binary(1e-3))
                seconds = time.perf_counter() - started
            equal = answer.labels[:, 0] == (logits > 0)
            counts = (f"{each.sum()} of {len(each)}" for each in (equal, equal[far]))
            sent = sum(cost.bytes for cost in answer.costs.values())
            show(type(model).__name__, protocol, *counts, f"{seconds:.1f}", f"{sent / 1e6:,.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--label", default="dx_hypertension")
    parser.add_argument("--records", type=int, default=5000)
    parser.add_argument("--queries", type=int, default=1000)
    run(**vars(parser.parse_args()))
