"""The ceiling for a simulation: one model on everybody's records, with no privacy."""

from capc.data.records import Records
from capc.data.splitting.split import Split
from capc.learn.bayes.axes import covariance_of
from capc.learn.bayes.predictor import Predictor
from capc.learn.bayes.tuning import tune_hidden_layer, tune_linear
from capc.learn.settings import check_count, check_model
from capc.learn.validation import Folds


def train_pooled(split: Split, *, model: str = "linear", seed: int = 0) -> Predictor:
    """Train on the querier's and all sites' records, tuned on a held-out fifth of their people."""
    check_model(model)
    check_count("seed", seed, least=0)
    records = Records.concatenate([split.querier, *split.sites])
    pooled = tune_linear(Folds(records, seed=seed, held_out=1), covariance_of(records.x), breadth=1).model
    if model == "mlp":
        pooled = tune_hidden_layer(pooled, seed=seed)
    return pooled.final
