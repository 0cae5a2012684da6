"""Measure how often `capc evaluate` says "better", with useless teachers and with good ones.

    python studies/verdicts.py [--runs 100] [--nhanes adults.csv.gz]

Each run draws a new clinic, new teachers and new noise. With no table, the clinic has 200 made-up patients.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import capc
from capc.data.records import Records
from capc.learn.bayes.student import train_alone
from capc.learn.comparison import Comparison, CrossValidation
from capc.learn.queries.choosing import choose_queries
from capc.learn.teachers.training import train_teachers
from capc.mechanisms import Answer, Binary
from capc.privacy.accounting import rho_for

EPSILON, DELTA, SHARD = 8, 1e-5, 16


def made_up(rng: np.random.Generator) -> tuple[Records, Records]:
    x = (0.85 * rng.normal(size=(8200, 12)) + 0.5 * rng.normal(size=(8200, 1))).clip(-4, 4)
    y = rng.logistic(size=(len(x), 3)) < x @ rng.normal(0, 0.35, (12, 3)) + [0, -1, -3]
    records = Records(x.astype(np.float32), y, np.arange(len(x), dtype=np.uint64))
    return records[:200], records[200:]


def run(clinic: Records, others: Records, probes: int, seed: int) -> Iterator[tuple[str, Comparison]]:
    rng, teachers, labels = np.random.default_rng([seed, 2]), len(others) // SHARD, clinic.y.shape[1]
    x = choose_queries(clinic.x, probes, ask="probes", student=train_alone(clinic), seed=seed).x
    mechanism = Binary(sigma=float(np.sqrt(probes * labels / rho_for(EPSILON, DELTA))))

    def vote(records: Records) -> np.ndarray:
        ensemble = train_teachers(records, teachers=teachers, shard_size=SHARD, seed=seed)
        yes = np.vstack([(ensemble.logits(some) > 0).sum(axis=0) for some in np.array_split(x, 8)])
        return np.asarray(yes + rng.normal(0, mechanism.count_noise, yes.shape) > teachers / 2)

    released = {
        "coin flips": rng.random((probes, labels)) < 0.5,
        "shuffled labels": vote(replace(others, y=rng.permutation(others.y))),
        "good": vote(others),
    }
    folds = CrossValidation(clinic, seed=seed)
    for name, said in released.items():
        yield name, folds.compare(x, Answer(said, np.ones_like(said), None, teachers, mechanism))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--nhanes", type=Path, help="the NHANES table, for clinics of 600 patients")
    options = parser.parse_args()
    data = options.nhanes and capc.load(options.nhanes, labels="dx_*", person="participant_id")
    verdicts: dict[str, Counter[str]] = {}
    for seed in range(options.first, options.first + options.runs):
        if data:
            parts = capc.split(data, answerers=4, querier_records=600, seed=seed)
            clinic, others = parts.querier, Records.concatenate(parts.sites)
        else:
            clinic, others = made_up(np.random.default_rng(seed))
        for name, found in run(clinic, others, 2000 if data else 500, seed):
            verdicts.setdefault(name, Counter())[found.verdict] += 1
            print(f"{seed} {name}: {found.verdict}, {found.gain}, kept old {len(found.reasons)}", flush=True)
    print("\n| teachers | better | cannot tell | worse |\n| --- | --- | --- | --- |")
    for name, count in verdicts.items():
        print(f"| {name} | {count['better']} | {count['cannot tell']} | {count['worse']} |")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
