"""Cuts the RAND Health Insurance Experiment's table into the files that docs/deploy.md uses.

python examples/sample_data.py FOLDER
"""

import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd

FEATURES = {
    "xage": "age",
    "female": "female",
    "child": "child",
    "educdec": "education_years",
    "linc": "log_family_income",
    "num": "family_size",
    "coins": "coinsurance_pct",
    "mhi": "mental_health_index",
    "disea": "chronic_diseases",
    "physlm": "physical_limitation",
    "hlthf": "health_fair",
    "hlthp": "health_poor",
}
# Each is whether that year's count or spending was above 0.
LABELS = {
    "mdvis": "had_doctor_visit",
    "notmdvis": "had_other_visit",
    "drugdol": "had_drugs",
    "suppdol": "had_supplies",
    "mentvis": "had_mental_care",
    "totadm": "had_admission",
}


def main(folder: Path) -> None:
    with (files("statsmodels") / "datasets/randhie/src/randhie.csv").open() as source:
        raw = pd.read_csv(source)
    general_health = raw["ghindx"].rename("general_health")
    table = pd.concat([raw[["zper", *FEATURES]], (raw[list(LABELS)] > 0).astype(int)], axis=1)
    table = table.rename(columns={"zper": "patient_id"} | FEATURES | LABELS)

    # A row is one year of one person. Nobody is in two files of the first year.
    people = np.random.default_rng(0).permutation(table["patient_id"].unique())
    public, clinic, cases, *hospitals = (
        table[table["patient_id"].isin(group)] for group in np.split(people, [300, 450, 1450, 3680])
    )
    tables = {
        "public": public.drop(columns="patient_id"),
        "st-anne": hospitals[0],
        "riverside": hospitals[1],
        "clinic": clinic,
        "cases": cases.drop_duplicates("patient_id").drop(columns=list(LABELS.values())),
    }
    # In the second year the first year's cases come to the hospitals, and there is one more column.
    newcomers = [cases[cases["patient_id"].isin(group)] for group in np.split(people[450:1450], [300, 600])]
    later = {
        "st-anne-2027": pd.concat([hospitals[0], newcomers[0]]),
        "riverside-2027": pd.concat([hospitals[1], newcomers[1]]),
        "lakeside": newcomers[2],
        "cases-2027": public.drop_duplicates("patient_id").drop(columns=list(LABELS.values())),
    }
    tables |= {name: rows.join(general_health) for name, rows in later.items()}
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        rows.to_csv(folder / f"{name}.csv", index=False)
        print(f"{folder / name}.csv: {len(rows):,} rows")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "sample"))
