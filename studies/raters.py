"""Label matrices and made-up teachers, for the studies of voting alone.

A case's features are its true labels, or the amounts behind them. A teacher is not trained: it sees them
through noise of its own.
"""

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm

from capc.data.image_sets import voc

PREVALENCE = 0.25
BLUR = 0.5
SENSITIVITY, SPECIFICITY = 0.8, 0.99


def random_labels(labels=11, correlation=0.0, cases=5000):
    random = np.random.default_rng(0)
    amounts = _mixed(random.normal(size=(cases, 1)), random.normal(size=(cases, labels)), correlation)
    return _table(amounts, amounts > norm.isf(PREVALENCE))


def voc_labels(path):
    _, y = voc.voc_labels(path)
    return _table(y.astype(float), y)


class BlurredRater(torch.nn.Module):
    def __init__(self, correlation=0.0):
        super().__init__()
        self.correlation = correlation

    def forward(self, amounts):
        errors = _mixed(torch.randn(len(amounts), 1), torch.randn(amounts.shape), self.correlation)
        return amounts + BLUR * errors - norm.isf(PREVALENCE)


class FallibleRater(torch.nn.Module):
    def forward(self, truth):
        # The schema centres each feature, so a present label is the positive one.
        return torch.where(truth > 0, SENSITIVITY, 1 - SPECIFICITY) - torch.rand(truth.shape)


def _mixed(common, own, correlation):
    return correlation**0.5 * common + (1 - correlation) ** 0.5 * own


def _table(x, y):
    columns = {f"seen {at}": values for at, values in enumerate(x.T)}
    columns |= {f"label {at}": values for at, values in enumerate(y.T)}
    return pd.DataFrame({"person": range(len(x)), **columns})
