"""A shared model from before the schema grew teaches what it knew, and stands in the way of nothing new."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import capc
from capc.data.encode import encode
from capc.data.records import Records
from capc.errors import InputError
from capc.growth import Growth
from capc.learn.gradients.grown import grown_shared
from capc.schema import NumericFeature, Schema
from capc.sums.site import SiteRecords

FEATURES = tuple(NumericFeature(name=f"x{at}", centre=0, scale=1) for at in range(31))
OLD, NEW = Schema(features=FEATURES[1:], labels=("a", "b")), Schema(features=FEATURES, labels=("a", "b", "c"))


def records(random, count, schema):
    """`a` follows all the old features, `b` the new one too, and the new label `c` follows x1."""
    x = random.normal(size=(count, 31))
    spread = x[:, 1:].sum(axis=1) / np.sqrt(30)
    signals = np.c_[spread, spread + 1.5 * x[:, 0], x[:, 1]]
    y = (signals + random.normal(size=signals.shape) / 2 > 0)[:, : len(schema.labels)]
    frame = pd.DataFrame(x, columns=[each.name for each in FEATURES])
    return Records(encode(schema, frame), y, random.integers(2**63, size=count).astype(np.uint64))


def test_it_teaches_the_old_and_leaves_the_new_to_the_site():
    random = np.random.default_rng(0)
    site = SiteRecords(records(random, 3000, OLD), people=3000)
    with capc.LocalConsortium([[site]], schema=OLD, epsilon=np.inf, engine="plaintext") as parties:
        # At this price the noise is far too small to fail the test.
        shared = capc.train_shared(parties.sums(), 1e6)
    carried, test, found = grown_shared(shared, Growth.between(OLD, NEW)), records(random, 3000, NEW), []
    for _ in range(3):
        alone = capc.train_alone(records(random, 60, NEW))
        students = alone, capc.adopt(alone, carried)
        found.append([roc_auc_score(test.y, each.scores(test.x), average=None) for each in students])
    before, after = np.mean(found, axis=0)
    assert after[0] > before[0] + 0.05
    # Without the new feature, no model of b passes 0.75.
    assert after[1] > max(0.85, before[1])
    assert after[2] > before[2] - 0.03
    with pytest.raises(InputError, match="its own file"):
        carried.to_bytes()
