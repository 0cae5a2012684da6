"""One whole round, by capc and by CrypTen, in one run. See docs/performance.md for the method."""

import itertools
import math
import multiprocessing
import os
import sys
import tempfile
import time
from importlib import import_module

import numpy as np
import psutil

import capc

TEACHERS, ANSWERERS, QUERIES, SIZES, SIGMA = 200, 4, 1000, (64, 128, 12), 1e-3
CRYPTEN_STACK = 2


def workload():
    rng = np.random.default_rng(0)
    layers = [
        (
            rng.uniform(-1, 1, (TEACHERS, out, inner)) / inner**0.5,
            rng.uniform(-1, 1, (TEACHERS, out)) / inner**0.5,
        )
        for inner, out in itertools.pairwise(SIZES)
    ]
    return capc.Ensemble.dense(layers), rng.normal(size=(QUERIES, SIZES[0])).astype(np.float32)


def run_capc():
    teachers, x = workload()
    each = TEACHERS // ANSWERERS
    sites = [teachers[at : at + each] for at in range(0, TEACHERS, each)]
    labels = [str(label) for label in range(SIZES[-1])]
    with capc.LocalConsortium(
        sites, input_shape=SIZES[:1], input_bound=8, labels=labels, epsilon=math.inf
    ) as c:
        started = time.perf_counter()
        answer = c.ask(x, capc.Binary(SIGMA))
        seconds = time.perf_counter() - started
        time.sleep(2)
        idle = max(child.memory_info().rss for child in psutil.Process().children())
    print(f"capc: the largest idle party holds {idle >> 20} MiB")
    return seconds, answer.labels


def crypten_party(rank, rendezvous, results):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", DISTRIBUTED_BACKEND="gloo", GLOO_SOCKET_IFNAME="lo")
    os.environ["RENDEZVOUS"] = f"file://{rendezvous}"
    import torch

    moved = import_module("torch.onnx._internal.torchscript_exporter.registration")
    sys.modules["torch.onnx._internal.registration"] = moved
    import crypten

    torch.set_num_threads(1)
    crypten.init()
    teachers, x = workload()

    def share(array, owner):
        return crypten.cryptensor(torch.tensor(array), src=owner)

    started = time.perf_counter()
    with crypten.no_grad():
        queries, counts = share(x, 0), 0
        for at in range(0, TEACHERS, CRYPTEN_STACK):
            some = teachers[at : at + CRYPTEN_STACK]
            w1, w2 = (share(some.weights[i].transpose(0, 2, 1), 1) for i in (0, 2))
            b1, b2 = (share(some.biases[i][:, None], 1) for i in (0, 2))
            counts = (((queries.matmul(w1) + b1).relu().matmul(w2) + b2) > 0).sum(0) + counts
        noise = share(np.random.default_rng().normal(0, SIGMA, counts.shape).round(), 1)
        labels = (counts + noise > TEACHERS / 2).get_plain_text().numpy() > 0.5
    if rank == 0:
        results.put((time.perf_counter() - started, labels))


def run_crypten():
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        parties = [
            context.Process(target=crypten_party, args=(r, f"{folder}/meet", results)) for r in range(2)
        ]
        for party in parties:
            party.start()
        result = results.get(timeout=900)
        for party in parties:
            party.join()
    return result


if __name__ == "__main__":
    ensemble, cases = workload()
    expected = (ensemble.logits(cases) > 0).sum(0) > TEACHERS / 2
    times = {}
    for name, run in (("capc", run_capc), ("CrypTen", run_crypten)):
        times[name], released = run()
        print(f"{name}: {times[name]:.2f} s; {(released == expected).mean():.2%} of labels as in the clear")
    print(f"capc is {times['CrypTen'] / times['capc']:.1f} times as fast")
