"""One noisy sum of a linear model's gradients, for ever more records, beside Opacus on the same rows.

python benchmarks/sums.py
"""

import time

import numpy as np
import torch
from measure import peak_bytes
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer

import capc
from capc.data.records import Records
from capc.sums.gradient import Gradient

INPUTS, LABELS, BATCH = 64, 12, 4096
QUESTION = Gradient(
    scale=np.ones(INPUTS),
    axes=np.zeros((INPUTS, 0)),
    gains=np.zeros(0),
    constant=1.0,
    weights=np.zeros((INPUTS + 1, LABELS)),
    hidden_in=np.zeros((INPUTS + 1, 0)),
    hidden_out=np.zeros((0, LABELS)),
    emphasis=np.ones(LABELS),
    single_label=False,
)


def ours(records: Records) -> tuple[float, int]:
    """The round's seconds, and the peak memory of the site's process."""
    site = capc.SiteRecords(records, people=len(records))
    labels = list(map(str, range(LABELS)))
    with capc.LocalConsortium(
        [[site]], input_shape=(INPUTS,), input_bound=8, labels=labels, epsilon=8
    ) as all_:
        sums = all_.sums()
        sums.ask(QUESTION, 0.01)
        started = time.perf_counter()
        sums.ask(QUESTION, 0.01)
        return time.perf_counter() - started, peak_bytes([all_._engine.processes["answerer-1"].pid])


def opacus(records: Records) -> float:
    """One full-batch step in the clear, in one thread, as a site has."""
    torch.set_num_threads(1)
    model = GradSampleModule(torch.nn.Linear(INPUTS, LABELS), loss_reduction="sum")
    plain = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = DPOptimizer(
        plain, noise_multiplier=1, max_grad_norm=1, expected_batch_size=len(records), loss_reduction="sum"
    )
    x, y, started = torch.from_numpy(records.x), torch.from_numpy(records.y).float(), time.perf_counter()
    for at in range(0, len(x), BATCH):
        optimizer.signal_skip_step(at + BATCH < len(x))
        logits = model(x[at : at + BATCH])
        torch.nn.functional.binary_cross_entropy_with_logits(
            logits, y[at : at + BATCH], reduction="sum"
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - started


if __name__ == "__main__":
    print("| records | their MiB | the site's peak MiB | secure round, s | Opacus in the clear, s |")
    print("| --- | --- | --- | --- | --- |")
    rng = np.random.default_rng(0)
    for count in (10_000, 100_000, 1_000_000):
        x, y = rng.standard_normal((count, INPUTS), np.float32), rng.random((count, LABELS)) < 0.2
        records = Records(x, y, rng.integers(0, 2**63, count).astype(np.uint64))
        held = x.nbytes + 2 * y.nbytes + records.person.nbytes
        seconds, peak = ours(records)
        print(f"| {count:,} | {held / 2**20:.0f} | {peak >> 20} | {seconds:.2f} | {opacus(records):.2f} |")
