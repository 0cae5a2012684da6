"""Statistics across sites: against pandas with negligible noise, and the schema drafted under real noise."""

import math

import numpy as np
import pandas as pd
import pytest
from quick_sums import QuickSums
from scipy.stats import chi2

import capc
from capc.data.drafting import skeleton, write_schema
from capc.data.encode import encode
from capc.data.records import Records
from capc.data.site import read_site
from capc.learn.across_sites import statistics
from capc.net.consortium import Task
from capc.schema import CategoryFeature, NumericFeature, Schema
from capc.sums.question import read_question
from capc.sums.statistics import Statistics

DICTIONARY = """
labels = ["a", "b"]
features = [
  { name = "age", bounds = [0, 100] },
  { name = "smoking", categories = ["never", "former", "current"] },
  { name = "glucose", unit = "mg/dL", bounds = [0, 5000] },
  { name = "insured", bounds = [0, 1] },
  { name = "sex", categories = ["f", "m"] },
  { name = "unmeasured", bounds = [0, 9] },
]
"""


@pytest.fixture
def loose(tmp_path):
    (path := tmp_path / "dictionary.toml").write_text(DICTIONARY)
    return skeleton(path)


def table(rng, rows):
    frame = pd.DataFrame(
        {
            "age": rng.integers(20, 81, rows),
            "smoking": rng.choice(["never", "former", "current"], rows, p=[0.6, 0.3, 0.1]),
            "glucose": 60 + rng.lognormal(3.3, 0.6, rows).round(),
            "insured": 1.0 * (rng.random(rows) < 0.85),
            "sex": rng.choice(["f", "m"], rows),
            "unmeasured": np.nan,
            "a": 1.0 * (rng.random(rows) < 0.3),
            "b": 1.0 * (rng.random(rows) < 0.05),
        }
    )
    return frame.mask(rng.random(frame.shape) < 0.15)


def records_of(frame, schema, person=None):
    labels, person = (
        frame[list(schema.labels)].to_numpy(),
        np.arange(len(frame)) if person is None else person,
    )
    return Records(encode(schema, frame), labels == 1, person.astype(np.uint64), ~np.isnan(labels))


def exactly(records, schema):
    sites = [[capc.SiteRecords(records[records.person % 2 == at], people=500)] for at in range(2)]
    sums = capc.LocalConsortium(sites, schema=schema, epsilon=math.inf, engine="plaintext").sums()
    return statistics(sums, schema, 1e9)


def test_with_negligible_noise_it_is_pandas_with_each_person_once(rng, loose, tmp_path):
    frame = table(rng, 1000)
    person = np.repeat(np.arange(1000), np.where(frame.age > 60, 3, 1))
    found = exactly(records_of(frame.iloc[person], loose, person), loose)
    assert found.people.value == pytest.approx(1000, abs=0.1) and found.rho <= 1e9
    for name, own in (found.labels | found.numbers | found.categories).items():
        assert own.missing.value == pytest.approx(frame[name].isna().mean(), abs=1e-4)
    for name, own in found.labels.items():
        assert own.prevalence.value == pytest.approx(frame[name].mean(), abs=1e-4)
    for name, own in found.categories.items():
        shares = {category: share.value for category, share in own.shares.items()}
        assert shares == pytest.approx(frame[name].value_counts(normalize=True).to_dict(), abs=1e-4)
    for name, own in found.numbers.items():
        truth = frame[name].mean(), frame[name].std(ddof=0)
        assert (own.mean.value, own.scale.value) == pytest.approx(truth, rel=1e-3, nan_ok=True)

    write_schema(found.schema, tmp_path / "schema.toml")
    drafted = Schema.load(tmp_path / "schema.toml")
    age, _, glucose, insured, _, unmeasured = drafted.features
    assert (age.centre, age.scale) == pytest.approx((frame.age.mean(), frame.age.std()), rel=5e-3)
    assert (glucose.unit, glucose.bounds, insured.scale) == ("mg/dL", (0, 5000), 0.5)
    assert unmeasured == loose.features[-1] and "unmeasured" in found.notes[0]
    assert np.abs(encode(drafted, frame).mean(axis=0)).max() < 0.02
    # Under the draft too, an empty cell can be told from every value.
    again = exactly(records_of(frame, drafted), drafted).numbers["age"]
    assert again.missing.value == pytest.approx(frame.age.isna().mean(), abs=1e-4)


def test_a_round_centre_is_not_taken_for_an_empty_cell(rng):
    schema = Schema(features=[NumericFeature(name="insured", centre=0, scale=1, bounds=(0, 1))], labels=["a"])
    frame = table(rng, 500).dropna(subset="insured")
    found = exactly(records_of(frame, schema), schema)
    assert found.numbers["insured"].mean.value == pytest.approx(frame.insured.mean(), abs=1e-3)
    assert math.isnan(found.numbers["insured"].missing.value) and "round number" in found.notes[0]


def test_a_schema_of_categories_alone_takes_one_sum(rng):
    schema = Schema(
        features=[CategoryFeature(name="sex", categories=("f", "m"), shares=(0.5, 0.5))], labels=["a"]
    )
    sums = QuickSums(records_of(table(rng, 500), schema), Task.of(schema), rng)
    assert statistics(sums, schema, 1.0).rho == 1.0 and sums.steps == 1


def test_loose_ranges_give_good_scales_and_the_errors_are_those_of_the_noise(loose):
    """At about ε = 0.5. Each of the five two-sided tests of χ² fails falsely with a chance of 1e-4."""
    rng, runs = np.random.default_rng(0), 100
    frame = table(rng, 4000)
    records, deviations, seen = records_of(frame, loose), [], []
    for _ in range(runs):
        found = statistics(sums := QuickSums(records, Task.of(loose), rng), loose, 0.01)
        glucose, drafted = found.numbers["glucose"], found.schema.features[2]
        clipped = frame.glucose.clip(*glucose.window)
        pairs = [
            (found.people, 4000),
            (found.labels["a"].prevalence, frame.a.mean()),
            (found.categories["smoking"].shares["never"], (frame.smoking.dropna() == "never").mean()),
            (glucose.mean, clipped.mean()),
            (glucose.scale, clipped.std(ddof=0)),
        ]
        deviations.append([(own.value - truth) / own.error for own, truth in pairs])
        seen.append(sums.seen)
        assert sums.longest < 1 + 1e-9
        assert abs(drafted.centre - frame.glucose.mean()) < 0.5 * frame.glucose.std()
        assert 0.5 < drafted.scale / frame.glucose.std() < 2
    low, high = chi2.interval(1 - 1e-4, runs)
    assert all(low < each < high for each in np.square(deviations).sum(axis=0))
    # The guardian sees these, so they must not follow from the records.
    statistics(sums := QuickSums(records[:9], Task.of(loose), rng, people=4000), loose, 0.01)
    assert all(each == sums.seen for each in seen)


def test_a_skeleton_takes_no_value_within_its_bounds_for_another_unit(rng, loose):
    frame = table(rng, 200).drop(columns="unmeasured").assign(unmeasured=1)
    assert not read_site(frame, loose, labels=True).findings


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (", bounds = [0, 100]", "", "'age': a number needs bounds"),
        ("[0, 100]", "[100, 0]", "a number needs bounds"),
        ("[0, 100]", "[0, inf]", "a number needs bounds"),
        ("[0, 100]", "[0, 100], centre = 50", "both centre and scale"),
        ('["f", "m"]', '["f", "f"]', "'f' is listed 2 times"),
        ("unit", "units", "glucose"),
        ("features = [", "features = [3,", "cannot be used"),
    ],
)
def test_a_faulty_dictionary_is_named(tmp_path, old, new, cause):
    (path := tmp_path / "dictionary.toml").write_text(DICTIONARY.replace(old, new))
    with pytest.raises(capc.InputError, match=cause):
        skeleton(path)


def test_a_refusal_spends_nothing(rng, loose):
    sums = QuickSums(records_of(table(rng, 50), loose), Task.of(loose), rng)
    with pytest.raises(capc.InputError, match="consortium's own"):
        statistics(sums, loose.model_copy(update={"labels": ("b", "a")}), 1.0)
    with pytest.raises(capc.InputError, match="raise `epsilon`"):
        statistics(sums, loose, 1e-3)
    assert sums.steps == 0


@pytest.mark.parametrize("lie", [{"bins": 10**9}, {"columns": np.zeros(10**5, int)}, {"windows": np.ones(3)}])
def test_a_site_refuses_a_question_that_is_malformed_or_too_large(lie):
    question = Statistics(np.arange(2), np.array([[0.0, 0], [1, 1]]), np.ones(2, bool), 4)
    assert read_question(question.to_bytes()).shapes(2, 1) == [(10, 1)]
    vars(question).update(lie)
    with pytest.raises(capc.InputError):
        read_question(question.to_bytes())
