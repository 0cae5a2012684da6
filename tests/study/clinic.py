"""A small synthetic table, for tests in which the data is not the point."""

import numpy as np
import pandas as pd

import capc


def table(rows=1500, labels=("dx_a", "dx_b")):
    """Each person has two rows."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 4))
    frame = pd.DataFrame(x.round(3), columns=["age", "weight", "pulse", "sugar"])
    frame["town"] = random.choice(["Bath", "York", "Hull"], rows)
    frame["who"] = np.arange(rows) // 2
    for label in labels:
        frame[label] = (x @ random.normal(size=4) + random.normal(size=rows) > 0.5).astype(int)
    return frame


def dataset(frame=None):
    frame = table() if frame is None else frame
    return capc.load(frame, labels=list(frame.columns[6:]), person="who")


def simulate(frame=None, **settings):
    return capc.simulate(dataset(frame), **{"engine": "plaintext", "querier_records": 60, **settings})


def class_table():
    frame = table(labels=())
    return frame.assign(diagnosis=np.array(["flu", "=cold", "well"])[frame.iloc[:, :3].to_numpy().argmax(1)])


def classes():
    return capc.load(class_table(), labels="diagnosis", person="who")
