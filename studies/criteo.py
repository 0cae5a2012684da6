"""Criteo's Attribution Modeling for Bidding set, and a network that embeds its categories.

Its columns have up to many thousands of categories, too many for an input each. So a category travels as one
number, a hash of its id, and the network hashes that number again to a row of its embeddings.
"""

import pandas as pd
import torch
from torch import nn

FEATURES = ["campaign", *(f"cat{number}" for number in range(1, 10))]
HASHES = 1 << 20


def impressions(path, rows=5_000_000):
    """The first `rows`. The columns on clicks, costs and conversions would give the label away."""
    table = pd.read_csv(path, sep="\t", nrows=rows, usecols=["uid", "attribution", *FEATURES])
    for name in FEATURES:
        table[name] = (pd.util.hash_array(table[name].to_numpy()) % HASHES).astype("int64")
    return table


class Embedder(nn.Module):
    def __init__(self, input_shape, outputs, buckets=4096, width=8, hidden=64):
        super().__init__()
        (columns,), self.buckets = input_shape, buckets
        self.register_buffer("starts", torch.arange(columns) * buckets)
        self.embeddings = nn.Embedding(columns * buckets, width)
        nn.init.normal_(self.embeddings.weight, std=0.1)
        # Without this direct path the gradients start weak, and a projection shrinks weak ones further.
        self.direct = nn.Embedding(columns * buckets, outputs)
        nn.init.zeros_(self.direct.weight)
        self.head = nn.Sequential(nn.Linear(columns * width, hidden), nn.ReLU(), nn.Linear(hidden, outputs))

    def forward(self, x):
        # The schema has centred and scaled each hash, alike in every row.
        bucket = (x * HASHES).floor().long() % self.buckets + self.starts
        return self.direct(bucket).sum(1) + self.head(self.embeddings(bucket).flatten(1))
