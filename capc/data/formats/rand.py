"""The demo's data: the RAND Health Insurance Experiment, which statsmodels ships. A row is a person-year."""

import math
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from capc.data.table import Table, from_frame
from capc.errors import InputError

PERSON = "zper"

# Each is whether that year's count or spending was above 0.
LABELS = {
    "mdvis": "doctor_visit",
    "notmdvis": "other_provider_visit",
    "drugdol": "drug_spending",
    "suppdol": "supplies_spending",
    "mentvis": "mental_health_visit",
    "totadm": "hospital_admission",
}

# The class column for single-label mechanisms: that year's visits to a doctor, up to so many.
CLASS_COLUMN = "visit_frequency"
_CLASSES = {"0 visits": 0, "1-2 visits": 2, "3-5 visits": 5, "6+ visits": math.inf}

# No spending or visit column: those would give the labels away.
_FEATURES = {
    "site": "site",
    "coins": "coinsurance_pct",
    "idp": "individual_deductible",
    "black": "black",
    "linc": "log_family_income",
    "xage": "age",
    "female": "female",
    "educdec": "education_years",
    "num": "family_size",
    "mhi": "mental_health_index",
    "disea": "chronic_diseases",
    "physlm": "physical_limitation",
    "hlthg": "health_good",
    "hlthf": "health_fair",
    "hlthp": "health_poor",
    "child": "child",
    "fchild": "female_child",
}


def read_rand() -> Table:
    raw = pd.read_csv(_locate(), usecols=[PERSON, *_FEATURES, *LABELS]).astype({"site": "category"})
    frame = pd.concat([raw[[PERSON, *_FEATURES]], raw[list(LABELS)] > 0], axis=1)
    frame[CLASS_COLUMN] = pd.cut(raw["mdvis"], [-1, *_CLASSES.values()], labels=list(_CLASSES))
    return from_frame(frame.rename(columns=_FEATURES | LABELS), "RAND Health Insurance Experiment")


def _locate() -> Path:
    # Importing statsmodels would take longer than reading the table.
    package = find_spec("statsmodels")
    if package and package.origin:
        path = Path(package.origin).parent / "datasets/randhie/src/randhie.csv"
        if path.is_file():
            return path
    raise InputError("The demo's table comes with statsmodels. Run `pip install statsmodels`, or name a CSV.")
