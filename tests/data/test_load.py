from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from capc import InputError, load

NHANES = Path(__file__).resolve().parents[3] / "shared/data/nhanes/adults.csv.gz"


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "patient_id": ["SECRET-1", "SECRET-2", "secret-2 "],
            "weight [kg]": [61.125, None, 77.625],
            "ward": pd.Categorical([7, 8, None]),
            "dx_a": [True, False, True],
            "dx_b": pd.array([0, 1, 0], dtype="Int64"),
        }
    )


@pytest.mark.parametrize("labels", ["dx_*", "dx_a, dx_b,", ["dx_a", "dx_?"], "DX A,Dx_B"])
def test_ways_to_name_labels(frame, labels):
    data = load(frame, labels=labels, person="patient_id")
    assert data.label_names == ("dx_a", "dx_b")
    assert data.kinds == {"weight [kg]": "numeric", "ward": "category"}
    assert data.person[0] != data.person[1] == data.person[2]
    assert "secret" not in repr(data).lower() and "61" not in repr(data)


def test_ignore_takes_literal_brackets_and_wins_over_labels(frame):
    data = load(frame, labels="dx_*", person="patient_id", ignore="weight [kg],dx_b")
    assert (list(data.kinds), data.label_names) == (["ward"], ("dx_a",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"person": "patient"}, "`person`: .* Did you mean 'patient_id'"),
        ({"labels": "zz*,qq"}, r"(?s)no column 'zz\*'.*no column 'qq'"),
        ({"ignore": "wart"}, "`ignore`: .* Did you mean 'ward'"),
        ({"person": "dx_*"}, "must name one column"),
        ({"person": "dx_a", "labels": "dx_*"}, "both `person` and"),
        ({"labels": "dx_a", "ignore": "dx_a"}, "every column of `labels`"),
        ({"labels": "dx_*", "ignore": "p*,w*"}, "no column left as a feature"),
        ({"labels": "weight*"}, "row at position 0 .*not binary"),
    ],
)
def test_unusable_choices_of_columns(frame, options, message):
    with pytest.raises(InputError, match=message):
        load(frame, **options)


def test_a_frames_floats_are_never_taken_for_thousands(frame):
    data = load(frame.assign(typed=["1,5", "2,5", "3"]))
    np.testing.assert_array_equal(data.features["weight [kg]"], [61.125, np.nan, 77.625])
    assert data.features["typed"].tolist() == [1.5, 2.5, 3]


def test_without_an_id_a_row_is_known_by_content_not_position(frame):
    data = load(frame, labels="dx_*")
    mirrored = load(frame.iloc[:0:-1, ::-1], labels="dx_*")
    assert mirrored.person.tolist() == data.person[:0:-1].tolist()
    assert any("`person`" in note and "'patient_id'" in note for note in data.notes)


def test_rand_matches_the_file_that_statsmodels_ships():
    raw = pd.read_csv(Path(find_spec("statsmodels").origin).parent / "datasets/randhie/src/randhie.csv")
    data = load()
    assert (len(data), len(set(data.person)), len(data.kinds)) == (20_190, 5_912, 17)
    outcomes = ["mdvis", "notmdvis", "drugdol", "suppdol", "mentvis", "totadm"]
    np.testing.assert_array_equal(data.y, raw[outcomes] > 0)
    np.testing.assert_array_equal(data.features["education_years"], raw["educdec"])
    assert [name for name, kind in data.kinds.items() if kind == "category"] == ["site"]


def test_rand_outcomes_not_asked_for_do_not_become_features():
    data = load(labels="*_spending")
    assert (data.label_names, len(data.kinds)) == (("drug_spending", "supplies_spending"), 17)


@pytest.mark.skipif(not NHANES.exists(), reason="NHANES is not on this machine")
def test_nhanes_matches_pandas():
    raw = pd.read_csv(NHANES)
    data = load(NHANES, labels="dx_*", person="participant_id", ignore="cycle")
    numeric = [name for name, kind in data.kinds.items() if kind == "numeric"]
    assert (len(data), len(data.kinds), len(numeric)) == (46_956, 41, 34)
    np.testing.assert_array_equal(data.features[numeric], raw[numeric])
    np.testing.assert_array_equal(data.y, raw.filter(like="dx_"))


def test_a_frames_infinite_floats_do_not_become_a_category(frame):
    with pytest.raises(InputError, match="column 'ratio', row at position 1"):
        load(frame.assign(ratio=[1, np.inf, np.inf]))
