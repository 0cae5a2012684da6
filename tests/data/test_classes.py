import numpy as np
import pandas as pd
import pytest

import capc
from capc.cli.inspect import inspect
from capc.data.parsing.hashing import rehash

ROWS = 600


def table(values):
    random = np.random.default_rng(0)
    return pd.DataFrame({"who": range(ROWS), "age": random.normal(size=ROWS), "dx": np.resize(values, ROWS)})


def load(frame, **options):
    return capc.load(frame, labels="dx", person="who", **options)


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        (["Flu", "cold ", "flu.", "none"], ("cold", "flu", "none")),
        ([0, 1, 2, 10], ("0", "1", "2", "10")),
        (["benign", "malignant"], ("benign", "malignant")),
        (["F", "M"], ("f", "m")),
    ],
)
def test_one_column_of_other_values_is_a_class_column(values, classes):
    parts = capc.split(load(table(values)))
    assert parts.schema.single_label and parts.schema.labels == classes
    assert all((part.y.sum(axis=1) == 1).all() for part in (parts.test, parts.querier, *parts.sites))
    assert capc.Schema.from_json(parts.schema.to_json()) == parts.schema


def test_yes_and_no_are_a_label_unless_classes_are_asked_for():
    frame = table(["0", "1", "Yes", "no"])
    assert load(frame).label_names == ("dx",)
    asked, converted = capc.split(load(frame, classes=True)), capc.split(load(frame).as_classes())
    assert asked.schema == converted.schema and asked.schema.labels == ("no", "yes")
    assert np.array_equal(asked.test.y, converted.test.y)


@pytest.mark.parametrize("slip", ["2", "maybe"])
def test_a_typo_is_not_a_third_class(slip):
    frame = table(["0", "1"]).astype({"dx": object})
    frame.loc[7, "dx"] = slip
    with pytest.raises(capc.InputError, match=r"position 7: the label is not binary.*gnmax"):
        load(frame)


@pytest.mark.parametrize(
    "values",
    [np.linspace(0, 1, 7), np.arange(20, 85), [f"case {n}" for n in range(ROWS)]],
)
def test_measurements_and_ids_are_refused(values):
    with pytest.raises(capc.InputError, match="measurements or ids"):
        load(table(values), classes=True)


def test_an_empty_class_is_unknown():
    data = load(table(["a", "b", "c", ""]))
    assert data.label_names == ("a", "b", "c")
    assert data.known[:4].all(axis=1).tolist() == data.y[:4].any(axis=1).tolist() == [True] * 3 + [False]


def test_classes_are_refused_where_labels_are_expected():
    frame = table(["a", "b", "c"]).assign(other=1)
    for options in ({"labels": "dx", "classes": False}, {"labels": "dx,other"}):
        with pytest.raises(capc.InputError, match="not binary"):
            capc.load(frame, **options)


def test_a_class_seen_only_at_an_answerer_changes_nothing_else():
    frame = table(["b", "c", "d"])
    data = load(frame)
    base = capc.split(data)
    frame.loc[rehash(data.person, "seed 0") == base.sites[2].person[0], "dx"] = "a"
    other = capc.split(changed := load(frame))
    assert (other.schema, other.site_sizes, other.notes) == (base.schema, base.site_sizes, base.notes)
    assert changed.notes == data.notes
    for old, new in zip([*base.sites[:2], base.sites[2][1:], base.sites[3]], other.sites, strict=True):
        assert np.array_equal(old.x, new.x) and np.array_equal(old.y, new.y)


def test_inspect_counts_the_classes(tmp_path, capsys):
    table(["a", "b", "c"]).to_csv(tmp_path / "t.csv", index=False)
    inspect(tmp_path / "t.csv", labels="dx", person="who")
    shown = capsys.readouterr().out
    assert "class column" in shown and shown.count("33.3%") == 3


def test_the_built_in_table_has_a_class_column():
    data = capc.load(classes=True)
    assert data.class_column == "visit_frequency" and len(data.label_names) == 4
    assert data.kinds == capc.load().kinds
