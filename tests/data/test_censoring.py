"""A time and an event flag become a chain's labels, whose risks are those of Kaplan and Meier."""

import re
import tomllib

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.survfunc import SurvfuncRight

import capc
from capc.data.drafting import to_toml
from capc.data.site import SiteMap, read_site
from capc.schema import Schema

FEATURES = [{"kind": "numeric", "name": "x", "centre": 0, "scale": 1}]
DEATH = {"name": "death", "unit": "years", "horizons": [1, 2, 3, 5]}
SCHEMA = Schema(features=FEATURES, chains=[DEATH])
CENSORING = {
    "steady loss": lambda rng, rows: rng.exponential(2.5, rows),
    "staggered entry": lambda rng, rows: rng.uniform(0, 6, rows),
    # Rounding each to the nearer horizon would be far out here.
    "waves": lambda rng, rows: rng.choice([0.5, 1.6, 4.1, 6], rows),
}


def table(frame, toml="", schema=SCHEMA):
    site_map = SiteMap.parse(tomllib.loads(f'person = "id"\n[columns.death]\n{toml}'))
    frame = pd.DataFrame(frame)
    return read_site(frame.assign(id=range(len(frame)), x=0.5), schema, site_map, labels=True)


def records(frame, toml=""):
    return table(frame, toml).records


def cells(read):
    return ["".join(row) for row in np.where(read.known_cells, np.where(read.y, "y", "n"), "?")]


@pytest.mark.parametrize("censoring", CENSORING)
def test_risks_are_kaplan_meiers_under_heavy_censoring(censoring):
    """A life table is up to 0.003 low here, give or take 0.0013, so false alarms are under 1e-5."""
    rng, rows = np.random.default_rng(0), 40_000
    death, lost = 12 * rng.weibull(1.1, rows), CENSORING[censoring](rng, rows)
    time, event = np.minimum(death, lost).round(3), death <= lost
    whole = table({"death": event, "death_years": time})
    assert not whole.findings
    read = whole.records
    risks = SCHEMA.risks(read.y.sum(axis=0) / read.known_cells.sum(axis=0))

    curve = SurvfuncRight(time, event)
    expected = 1 - curve.surv_prob[np.searchsorted(curve.surv_times, DEATH["horizons"], "right") - 1]
    assert (~event & (time < 5)).mean() > 0.6
    assert risks == pytest.approx(expected, abs=0.01)
    dropping_the_censored = (event & (time <= 5)).sum() / (event | (time >= 5)).sum()
    assert dropping_the_censored > expected[-1] + 0.1


def test_each_row_by_itself():
    time = ["0", "12", "12", "12.1", "60", "61", "24", "0", "-1", "", "30", "30"]
    died = ["1", "1", "2", "1", "1", "1", "2", "2", "1", "1", "9", ""]
    toml = 'time = "t"\nunit = "months"\nevent = "died"\ncodes = { 2 = "no" }\nmissing = 9'
    expected = "y??? y??? n??? ny?? nnny nnnn nn?? ???? ???? ???? ???? ????"
    assert cells(records({"t": time, "died": died}, toml)) == expected.split()
    assert cells(records({"t": ["9"], "died": ["1"]}, toml)) == ["y???"]


def test_someone_followed_for_a_share_of_an_interval_counts_that_often():
    """Five standard deviations: a false alarm has a chance under 1e-6."""
    read = records({"death": [0] * 10_000, "death_years": 3.5})
    assert not read.y.any() and read.known_cells[:, :3].all()
    assert read.known_cells[:, 3].mean() == pytest.approx(0.25, abs=0.022)


def test_a_persons_draw_is_the_same_in_every_export():
    early = records({"death": [0] * 500, "death_years": 3.5})
    later = pd.DataFrame({"id": range(499, 99, -1), "x": 2, "death": 0, "death_years": 3.5})
    again = read_site(later, SCHEMA, SiteMap(person="id"), labels=True).records
    assert cells(again)[::-1] == cells(early)[100:]
    longer = records({"death": [0] * 500, "death_years": 4})
    assert (longer.known_cells >= early.known_cells).all() and cells(longer) != cells(early)


def test_rows_with_no_id_that_would_share_a_draw_are_refused():
    frame, site_map = pd.DataFrame({"x": 1, "death": [0] * 2000}), SiteMap(one_row_per_person=True)
    with pytest.raises(capc.InputError, match="2,000 censored rows have no id"):
        read_site(frame.assign(death_years=0.5), SCHEMA, site_map, labels=True)
    spread = read_site(frame.assign(death_years=np.linspace(0, 1, 2000)), SCHEMA, site_map, labels=True)
    # Over five standard deviations.
    assert spread.records.known_cells[:, 0].mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("shape", "scale"), [(0.4, 60), (3, 6)])
def test_an_interval_in_which_the_hazard_changes_is_noted_over_all_files(tmp_path, shape, scale):
    rng, rows = np.random.default_rng(0), 8000
    death, lost = scale * rng.weibull(shape, rows), rng.uniform(0, 6, rows)
    time, event = np.minimum(death, lost).round(3), death <= lost
    frame = pd.DataFrame({"id": range(rows), "x": 0, "death": event, "death_years": time})
    frame[time < 2].to_csv(tmp_path / "q1.csv", index=False)
    frame[time >= 2].to_csv(tmp_path / "q2.csv", index=False)

    def notes(*horizons):
        schema = Schema(features=FEATURES, chains=[DEATH | {"horizons": horizons}])
        return [*map(str, read_site(tmp_path, schema, SiteMap(person="id"), labels=True).findings)]

    curve = SurvfuncRight(time, event)
    (note,) = notes(5)
    assert f"Kaplan-Meier's is {1 - curve.surv_prob[curve.surv_times <= 5][-1]:.1%}" in note
    assert not notes(0.5, 1, 2, 3, 4, 5)
    assert "death_10y is extrapolated" in notes(0.5, 1, 2, 3, 4, 5, 10)[0]


def test_times_from_dates():
    frame = {
        "seen": "2015-01-01",
        "died_on": ["2016-06-01", "", "2019-06-01"],
        "last": ["2016-05-01", "2021-01-01", "2019-06-01"],
        "status": ["dead", "alive", "dead"],
    }
    lines = 'since = "seen"\nevent_date = "died_on"\n'
    assert cells(records(frame, lines + 'until = "last"')) == ["ny??", "nnnn", "nnny"]
    assert "after the last contact" in str(*table(frame, lines + 'until = "last"').findings)
    assert cells(records(frame, lines + "until = 2018-01-01")) == ["ny??", "nnn?", "nnn?"]
    flagged = 'since = "seen"\nuntil = "last"\nevent = "status"\ncodes = { dead = "yes", alive = "no" }'
    assert cells(records(frame, flagged)) == ["ny??", "nnnn", "nnny"]


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('time = "t"', 'unit = "days"'),
        ('since = "seen"\nuntil = "died_on"', "a row without the event has no time"),
        ('since = "seen"\nevent_date = "died_on"', "give until"),
        ('time = "t"\nuntil = "seen"', "but not both"),
        ('column = "t"', "column does not go with a chain"),
        ('[columns.death_1y]\ncolumn = "death"', "[data.columns.death]"),
        ("", "no column 'death_years'"),
    ],
)
def test_what_would_bias_the_risks_is_refused(toml, message):
    frame = {"t": 400, "death": [0, 1] * 20, "seen": "2015-01-01", "died_on": ["", "2016-01-01"] * 20}
    with pytest.raises(capc.InputError, match=re.escape(message)):
        records(frame, toml)


def test_a_chain_in_the_schema():
    schema = Schema(features=FEATURES, labels=["death_2y", "gout"], chains=[DEATH | {"horizons": [1, 2]}])
    assert schema.labels == ("death_2y", "gout", "death_1y")
    assert schema.risks([[0.5, 0.3, 0.2]]).tolist() == [pytest.approx([0.6, 0.3, 0.2])]
    assert Schema.from_json(schema.to_json()) == Schema(**tomllib.loads(to_toml(schema))) == schema
    assert "chains" not in Schema(features=FEATURES, labels=["gout"]).to_json()
    for wrong in ({"horizons": [2, 1]}, {"labels": ["one"]}, {"name": "x"}):
        with pytest.raises(ValueError, match=r"must rise|but 1 labels|names a chain"):
            Schema(features=FEATURES, chains=[DEATH | wrong])
