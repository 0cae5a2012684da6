"""One loader for a simulation's models, with the schema inside them or beside them."""

import csv
from dataclasses import replace

import numpy as np
import pytest

from capc.data.options import Options
from capc.errors import InputError
from capc.fingerprint import fingerprint_of
from capc.learn.saved import save_student
from capc.models.ensemble import Ensemble
from capc.models.shards import Shard
from capc.prediction import load_saved, predict
from capc.schema import NumericFeature, Schema

SCHEMA = Schema(labels=("ill", "old"), features=(NumericFeature(name="age", centre=50, scale=10),))
WEIGHTS = np.zeros((1, 2, SCHEMA.input_shape[0]))
WEIGHTS[0, :, 0] = 2, -1
MODEL = Ensemble.dense([(WEIGHTS, np.zeros((1, 2)))])


@pytest.mark.parametrize("inside", [True, False])
def test_a_simulations_model_predicts_with_no_party(tmp_path, inside):
    path, cases, out = tmp_path / "after.safetensors", tmp_path / "cases.csv", tmp_path / "out.csv"
    if inside:
        save_student(path, MODEL, SCHEMA, [])
    else:
        MODEL.save(path)
        (tmp_path / "schema.json").write_text(SCHEMA.to_json())
    cases.write_text("age,ward\n60,a\n30,b\n")
    predict(
        path, cases, out, config=tmp_path / "none", config_given=False, options=Options(), overwrite=False
    )
    rows = list(csv.reader(out.read_text("utf-8-sig").splitlines()))
    assert np.array([row[:5] for row in rows[1:]], float).tolist() == [[1, 1, 0, 2, -1], [2, 0, 1, -4, 2]]
    # With no calibration, its scores give no risks.
    assert [row[5:] for row in rows] == [["risk: ill", "risk: old"], ["", ""], ["", ""]]


def test_a_model_is_never_read_under_a_schema_that_is_not_its_own(tmp_path):
    path, other = tmp_path / "model", SCHEMA.model_copy(update={"labels": ("ill",)})
    MODEL.save(path)
    with pytest.raises(InputError, match="which schema it reads"):
        load_saved(path, SCHEMA)
    (tmp_path / "schema.json").write_text(other.to_json())
    with pytest.raises(InputError, match="does not fit its schema"):
        load_saved(path)
    replace(MODEL, shards=(Shard.parse("1/2"),)).save(path)
    with pytest.raises(InputError, match="which schema it reads"):
        load_saved(path)
    save_student(path, MODEL, fingerprint_of(SCHEMA).hex(), [1])
    with pytest.raises(InputError, match="another schema"):
        load_saved(path, other)
    assert np.isnan(load_saved(path, SCHEMA).scores(np.ones((1, *SCHEMA.input_shape)))).tolist() == [[0, 1]]
