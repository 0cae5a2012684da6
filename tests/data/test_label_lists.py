"""One column of lists gives the labels that it lists, and is never confused with classes."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from capc import InputError, load
from capc.cli import app
from capc.data.drafting import draft
from capc.data.outcomes import declare_labels
from capc.data.site import SiteMap, read_site
from capc.data.site.shards import export_shards

EXPECTED = [[1, 1, 0], [1, 0, 0], [0, 0, 0], [0, 1, 1], [0, 1, 0]]
NAMES = ("flu", "gout", "mumps")
NAMED = {
    "bars": ["Flu|Gout", "flu ", "No Finding", "Mumps | Gout|", "Gout"],
    "semicolons": ["flu; gout", "flu", "none", "mumps;gout", "gout"],
    "commas": ["flu, gout", "flu", "", "mumps,gout", "gout"],
    "python": ["['flu', 'gout']", '["flu"]', "[]", "('mumps', 'gout')", "[gout]"],
    "cells": [["flu", "gout"], ("flu",), [], np.array(["mumps", "gout"]), {"gout"}],
}
NUMBERED = {
    "commas": ["0,1", "0", "", "2,1", "1"],
    "spaces": ["0 1", "0", "", "2 1", "1"],
    "numpy": ["[0 1]", "[0]", "[]", "[2 1]", "[1]"],
    "indicators": EXPECTED,
}


def table(cells):
    return pd.DataFrame({"age": range(len(cells)), "dx": cells})


@pytest.mark.parametrize("form", NAMED)
def test_lists_of_names(form):
    data = load(table(NAMED[form]), labels="dx")
    assert (data.label_names, data.y.tolist(), data.single_label) == (NAMES, EXPECTED, False)


@pytest.mark.parametrize("form", NUMBERED)
def test_lists_of_numbers(form):
    data = load(table(NUMBERED[form]), labels="dx", label_names="flu,gout,mumps")
    assert (data.label_names, data.y.tolist()) == (NAMES, EXPECTED)


def test_a_parquet_column_of_lists(tmp_path):
    table([[0, 1], [0], [], [2, 1], [1]]).to_parquet(tmp_path / "t.parquet")
    assert load(tmp_path / "t.parquet", labels="dx").y.tolist() == EXPECTED


def test_inspect_and_schema_take_the_reading_flags(tmp_path):
    table(NUMBERED["commas"]).to_csv(path := tmp_path / "t.csv", index=False, header=False)
    flags = [str(path), "--columns", "age,dx", "--labels", "dx", "--label-names", "flu,gout,mumps", "--json"]
    for command in (["inspect"], ["schema", "--out", str(tmp_path / "schema.toml")]):
        assert tuple(json.loads(CliRunner().invoke(app, command + flags).stdout)["labels"]) == NAMES


def test_classes_stay_classes():
    towns = load(table(["Bath, Avon", "Bern"] * 3), labels="dx")
    assert towns.single_label and towns.label_names == ("bath, avon", "bern")
    numbered = load(table([2, 0, 1] * 3), labels="dx", label_names=NAMES)
    assert numbered.single_label and [numbered.label_names[at] for at in numbered.y[:2].argmax(1)] == [
        "mumps",
        "flu",
    ]


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["ok", "secret, type 1", "secret, type 2"], {}, "'dx', row at position 1 .* several labels or one"),
        (["1", "1,5", "5"], {}, "several labels or one value"),
        (["flu|gout", "secret"], {"label_names": NAMES}, "position 1: a label is not among the 3"),
        (["1,2", "3"], {"label_names": NAMES}, "Numbers count from 0"),
        ([["flu"], ["gout"]], {"classes": True}, "holds lists"),
        ([[0, 1, 1], [1, 0]], {}, "differ in length"),
    ],
)
def test_doubt_is_refused(cells, options, message):
    with pytest.raises(InputError, match=message) as refusal:
        load(table(cells), labels="dx", **options)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("cells", [["flu|gout", "NA"], [["flu", "gout"], None]])
def test_a_missing_list_is_unknown(cells):
    data = load(table(cells), labels="dx")
    assert (data.y.tolist(), data.known.tolist()) == ([[1, 1], [0, 0]], [[1, 1], [0, 0]])


def test_a_label_that_only_a_private_row_names_is_not_declared():
    public, frame = np.arange(5), table([*NAMED["bars"], "Flu|Anthrax"])
    declared = declare_labels(load(frame, labels="dx"), public)
    assert (declared.label_names, declared.y.tolist()) == (NAMES, [*EXPECTED, [1, 0, 0]])
    given = load(frame, labels="dx", label_names=[*NAMES, "anthrax"])
    assert declare_labels(given, public).label_names == (*NAMES, "anthrax")


def test_an_unknown_list_stays_unknown_among_the_declared_labels():
    declared = declare_labels(load(table(["flu|gout", "NA", "mumps"]), labels="dx"), np.arange(2))
    assert declared.known.tolist() == [[1, 1], [0, 0], [1, 1]]


def test_a_site_lists_the_schemas_labels_and_others():
    schema, _ = draft(table(NAMED["bars"]), labels="dx")
    site = read_site(table(["Gout|Anthrax", "No Finding"]), schema, SiteMap(labels="dx"), labels=True)
    assert site.records.y.tolist() == [[0, 1, 0], [0, 0, 0]]
    assert any("was left out" in str(finding) for finding in site.findings)


def test_shards_keep_lists_and_formulas_as_text(tmp_path):
    frame = table([["flu", "gout"], ["flu"], []]).assign(**{"=note": ["=1+1", "@a", "-b"]})
    frame.to_parquet(tmp_path / "t.parquet")
    export_shards(tmp_path / "t.parquet", tmp_path / "out", 1, person="age")
    shard = tmp_path / "out/shard-1-of-1.csv"
    assert pd.read_csv(shard)['="=note"'].tolist() == ['="=1+1"', '="@a"', '="-b"']
    assert load(shard, labels="dx").y.tolist() == [[1, 1], [1, 0], [0, 0]]
