"""The ONNX file under onnxruntime, against capc's own reader and arithmetic."""

import io
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from scipy.special import logit
from torch import cat, manual_seed, nn

from capc.data.options import Options
from capc.export.coefficients import as_table
from capc.export.onnx_file import as_onnx
from capc.learn.calibration import Calibration, Curve
from capc.learn.saved import SavedStudent, Use
from capc.models.ensemble import Ensemble
from capc.models.importers.from_torch import from_torch
from capc.schema import (
    BackboneIdentity,
    CategoryFeature,
    Chain,
    EmbeddedFeature,
    NumericFeature,
    PixelFeature,
    Schema,
)

FEATURES = (
    CategoryFeature(name="sex", categories=("female", "male", "won't say (+)"), shares=(0.5, 0.4, 0.1)),
    NumericFeature(name="_0", centre=50, scale=10, unit="years", bounds=(20, 100)),
    CategoryFeature(
        name="code", categories=("042", "0042", "7", "E11.9", "137L.", "137l."), shares=(0.1,) * 6
    ),
    NumericFeature(name="día", centre=20_000, scale=2),
)
SPELLINGS = {
    "sex": ["female", "Male", " MALE ", "male.", "Won’t  say (+)", "wont say", "", "NA", "other", "females"],
    "code": ["042", "0042", "7", "7.0", "007", "e11.9", "E1119", "137L.", "137l.", "", "70"],
}


def student(schema, hidden=(), untaught=()):
    rng, sizes = np.random.default_rng(0), [*schema.input_shape, *hidden, len(schema.labels)]
    layers = [(rng.normal(0, 0.4, (1, b, a)), rng.normal(size=(1, b))) for a, b in pairwise(sizes)]
    return saved(Ensemble.dense(layers), schema, untaught)


def saved(model, schema, untaught=()):
    slopes = np.linspace(0.7, 0.7 if schema.single_label else 1.2, len(schema.labels))
    curves = tuple(Curve(slope=slope, intercept=-at) for at, slope in enumerate(slopes))
    return SavedStudent(model, schema, list(untaught), Use(calibration=Calibration(curves=curves, records=9)))


def run(model, feeds):
    onnx.checker.check_model(content := as_onnx(model), full_check=True)
    return onnxruntime.InferenceSession(content).run(["risk"], feeds)[0]


def cases(rows=300):
    rng = np.random.default_rng(1)
    table = pd.DataFrame({name: rng.choice(texts, rows) for name, texts in SPELLINGS.items()})
    for name, centre, spread in (("_0", 50, 40), ("día", 20_000, 5)):
        table[name] = np.where(
            rng.random(rows) < 0.2, np.nan, (4 * rng.normal(centre, spread, rows)).round() / 4
        )
    table.loc[0] = ["other", "", np.nan, np.nan]
    return table


def feeds(table):
    return {name: table[[name]].to_numpy(object if name in SPELLINGS else np.float32) for name in table}


@pytest.mark.parametrize(
    ("more", "hidden", "untaught"),
    [
        ({}, (), ()),
        ({"input_bound": 1.5}, (5,), (1,)),
        ({"single_label": True}, (), ()),
        (
            {"chains": (Chain(name="death", unit="years", horizons=(1, 2, 5), labels=("c", "a", "d")),)},
            (),
            (),
        ),
    ],
)
def test_raw_values_give_the_risks_that_the_reader_leads_to(more, hidden, untaught):
    model, table = student(Schema(features=FEATURES, labels=tuple("abc"), **more), hidden, untaught), cases()
    expected = model.schema.risks(model.probabilities(model.predict(table)))
    assert np.isnan(expected[0]).all() and np.isfinite(expected[:, 0]).mean() > 0.95
    np.testing.assert_allclose(run(model, feeds(table)), expected, atol=1e-5)
    assert run(model, feeds(table[:0])).shape == (0, len(model.schema.labels))


@pytest.mark.parametrize(
    ("categories", "meant"),
    [
        (
            ("male", "médecin", "18-24"),
            {"ＭＡＬＥ": 0, "male\u202f": 0, "\u200emale": 0, '="male"': 0, "b'male'": 0, "'male": None}
            | {"ME\u0301DECIN": 1, "medecin": None, "18–24": 2, "m": None},
        ),
        (
            ("1", "1.5", "-1", "10"),
            {"+1": 0, "'01": 0, "１": 0, "1.000": 0, "1,5": 1, "1.50": 1, "−1": 2, "0010": 3, "100": None},
        ),
    ],
)
def test_a_category_may_be_spelled_as_the_reader_allows(categories, meant):
    feature = CategoryFeature(name="x", categories=categories, shares=(0.2,) * len(categories))
    model, table = student(Schema(features=(feature,), labels=("a",))), pd.DataFrame({"x": [*meant]})
    plain = run(model, {"x": np.array([*categories, ""], object)[:, None]})
    expected = plain[[-1 if at is None else at for at in meant.values()]]
    np.testing.assert_allclose(run(model, {"x": table.to_numpy(object)}), expected, atol=1e-6)
    np.testing.assert_allclose(model.probabilities(model.predict(table)), expected, atol=1e-5)


@pytest.mark.parametrize("layers", [1, 2])
def test_the_coefficients_give_the_risks_by_hand(layers):
    manual_seed(0)
    network = from_torch(nn.Sequential(nn.Linear(11, 2), *[nn.Linear(2, 2)] * (layers - 1)), (11,))
    model = saved(network, Schema(features=FEATURES, labels=("a", "term"), input_bound=1.5))
    table = cases()[1:]
    table = table[table["sex"].isin(["female", "other"]) & table["code"].isin(["0042", "7"])]
    terms = pd.read_csv(io.BytesIO(as_table(model)), dtype={"category": str})
    log_odds = np.zeros((len(table), 2))
    for _, row in terms.iterrows():
        if (name := row["_term"]) == "(intercept)":
            value = np.ones(len(table))
        elif name in SPELLINGS:
            value = table[name] == row["category"]
        else:
            value = table[name].fillna(row["if empty"]).clip(row["lowest"], row["highest"])
        log_odds += np.outer(value, row[["a", "term"]].astype(float))
    assert terms["unit"].dropna().tolist() == ["years"]
    np.testing.assert_allclose(
        log_odds, logit(model.risks(model.read(table, Options()).records.x)), atol=1e-4
    )
    assert as_table(student(model.schema, hidden=(3,))) is None


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 4, (3, 2), stride=(1, 2), padding=(2, 1), dilation=(2, 1))
        self.norm, self.grouped = nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, padding=1, groups=2)
        self.last = nn.Sequential(
            nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d((2, 3)), nn.Flatten(), nn.Linear(48, 2)
        )
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        x = self.first(x).relu()
        return self.last(cat([self.grouped(self.norm(x).relu()) - x, x], 1))


def test_every_layer_on_pixels():
    manual_seed(0)
    network = from_torch(nn.Sequential(nn.Unflatten(1, (3, 9, 12)), Branches()).eval(), (324,))
    assert len({layer.op for layer in network.architecture.layers}) == 9
    model = saved(network, Schema(features=(PixelFeature(name="film", shape=(3, 9, 12)),), labels=("a", "b")))
    x = np.random.default_rng(0).random((5, 3, 9, 12), np.float32)
    np.testing.assert_allclose(run(model, {"film": x}), model.risks(x.reshape(5, -1)), atol=1e-6)


def test_an_embedding_is_reduced_as_the_schema_says():
    backbone = BackboneIdentity(name="b", fingerprint="f", modality="text")
    feature = EmbeddedFeature(name="note", backbone=backbone, centre=(1, 2, 3), axes=((1, 0, 1), (0, 2, 0)))
    model = student(Schema(features=(feature,), labels=("a",)))
    found = run(model, {"note": np.array([[2, 3, 5], [np.nan] * 3], np.float32)})
    np.testing.assert_allclose(found, [*model.risks(np.array([[3.0, 2.0]])), [np.nan]], atol=1e-6)
