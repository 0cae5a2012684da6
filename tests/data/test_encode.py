import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from capc import InputError, Schema
from capc.data.encode import draft_schema, encode

PUBLIC = pd.DataFrame(
    {
        "age": [20, 40, 20, 40, None],
        "smoker": [1, 0, 0, 0, None],
        "blood": ["a", "b", "b", "b", None],
        "constant": [0.1] * 5,
        "blank": [None] * 5,
    }
)
KINDS = {name: "category" if name == "blood" else "numeric" for name in PUBLIC}
SCHEMA = draft_schema(PUBLIC, KINDS, ["dx"])


def test_encoding_worked_by_hand():
    rows = pd.DataFrame(
        {"blood": [" A", "b", "unseen", None], "age": [35, 1e9, -1e9, None], "smoker": [1, 0, None, 0]}
    )
    inputs = encode(SCHEMA, rows)
    assert SCHEMA.columns == ("age", "smoker", "blood=a", "blood=b")
    assert (SCHEMA.input_shape, inputs.dtype) == ((4,), np.float32)
    assert inputs.tolist() == [[0.5, 1.5, 1.5, -1.5], [4, -0.5, -0.5, 0.5], [-4, 0, 0, 0], [0, -0.5, 0, 0]]
    assert encode(SCHEMA, rows[:0]).shape == (0, 4)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (PUBLIC.drop(columns="age"), "lacks .* 'age'"),
        (PUBLIC.assign(age="old"), "'age' must be numeric"),
        (PUBLIC.assign(age=np.inf), "'age' holds an infinite"),
    ],
)
def test_rows_that_do_not_fit_the_schema(rows, message):
    with pytest.raises(InputError, match=message):
        encode(SCHEMA, rows)


@pytest.mark.parametrize(("distinct", "copies"), [(30, 1), (101, 10)])
def test_ids_and_free_text_are_refused(distinct, copies):
    rows = pd.DataFrame({"remark": [f"text {index}" for index in range(distinct)] * copies})
    with pytest.raises(InputError, match=r"'remark'.*`ignore`"):
        draft_schema(rows, {"remark": "category"}, ["dx"])


def test_a_table_of_constants_is_refused():
    with pytest.raises(InputError, match="No feature varies"):
        draft_schema(PUBLIC, {"constant": "numeric"}, ["dx"])


def test_schema_survives_json():
    assert Schema.from_json(SCHEMA.to_json()) == SCHEMA


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"labels": ["dx", "dx"]},
        {"input_bound": float("inf")},
        {"surprise": 1},
        {"features": [{"kind": "numeric", "name": "age", "centre": 0, "scale": 0}]},
        {"features": [{"kind": "category", "name": "blood", "categories": ["a", "b"], "shares": [1]}]},
    ],
)
def test_a_bad_schema_is_refused(change):
    with pytest.raises(InputError, match="schema cannot be used"):
        Schema.from_json(json.dumps(SCHEMA.model_dump() | change))


def test_a_serving_party_needs_neither_pandas_nor_torch():
    script = "import sys, capc.schema, capc.data.records; assert not {'pandas', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
