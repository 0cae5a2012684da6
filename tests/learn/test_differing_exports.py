"""NHANES as four hospitals would export it teaches as much as the clean table does."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from capc.data.drafting import draft
from capc.data.site import SiteMap, read_site
from capc.errors import InputError
from capc.learn.bayes.student import train_alone
from capc.learn.metrics import evaluate
from capc.learn.queries.choosing import choose_queries, default_queries
from capc.learn.steps import retrain
from capc.models.ensemble import Ensemble
from capc.party.config import Config
from capc.party.training import train_site
from capc.privacy.accounting import rho_for

NHANES = Path(__file__).parents[3] / "shared/data/nhanes/adults.csv.gz"
EPSILON, DELTA, ID = 8, 1e-5, "participant_id"


def molar(frame):
    own = frame.assign(
        glucose_mg_dl=(frame.glucose_mg_dl / 18).round(1),
        total_cholesterol_mg_dl=(frame.total_cholesterol_mg_dl / 38.67).round(2),
        creatinine_mg_dl=(frame.creatinine_mg_dl * 88.4).round(),
    ).rename(columns={"glucose_mg_dl": "Glukose"})
    columns = {
        "glucose_mg_dl": {"column": "Glukose", "unit": "mmol/L"},
        "total_cholesterol_mg_dl": {"unit": "mmol/L"},
        "creatinine_mg_dl": {"unit": "µmol/L"},
    }
    return own.to_csv(index=False, sep=";", decimal=","), {"person": ID, "columns": columns}


def imperial(frame):
    own = frame.assign(
        weight_kg=(frame.weight_kg * 2.2046).round(), height_cm=(frame.height_cm / 2.54).round(1)
    )
    columns = {"weight_kg": {"unit": "lb"}, "height_cm": {"factor": 2.54}}
    return own.to_csv(index=False, sep="\t"), {"person": ID, "columns": columns}


def coded(frame):
    labels, sexes = frame.filter(like="dx_"), dict(enumerate(sorted(frame.sex.unique()), start=1))
    own = frame.assign(**(2 - labels), sex=frame.sex.map({sex: code for code, sex in sexes.items()}))
    columns = {name: {"codes": {"1": "yes", "2": "no"}} for name in labels}
    columns["sex"] = {"codes": {str(code): sex for code, sex in sexes.items()}}
    return own.to_csv(index=False, na_rep="-999"), {"person": ID, "missing": [-999], "columns": columns}


def renamed(frame):
    names = {name: f"F{at}" for at, name in enumerate(frame) if name != ID}
    own = frame.rename(columns=names | {ID: "MRN"}).iloc[:, ::-1].assign(ward="B")
    return "Export of ward B\n" + own.to_csv(index=False, sep="|"), {"person": "mrn", "columns": names}


def clean(frame):
    return frame.to_csv(index=False), {"person": ID}


@pytest.mark.skipif(not NHANES.exists(), reason="needs the NHANES table")
def test_four_differing_exports_give_the_gain_of_the_clean_table(tmp_path, world):
    frame = pd.read_csv(NHANES).sample(frac=1, random_state=0)
    frame[:3000].to_csv(public := tmp_path / "public.csv", index=False)
    schema, _ = draft(public, labels="dx_*", person=ID)
    querier, test = (
        read_site(rows, schema, labels=True).records for rows in (frame[3000:3660], frame[3660:11000])
    )
    sites = [frame[11000 + i :: 4] for i in range(4)]
    pool = read_site(public, schema, labels=False).records.x
    before = train_alone(querier, pool=pool, seed=0)

    def gain(exports):
        ensembles = []
        for at, (export, rows) in enumerate(zip(exports, sites, strict=True)):
            text, data = export(rows)
            (path := tmp_path / "export.csv").write_text(text)
            config = Config(folder=tmp_path / str(at), name=f"site-{at}", roles=("answerer",))
            trained = train_site(path, config, SiteMap.parse(data), schema, rough_rows=9000)
            ensembles.append(Ensemble.load(trained.path))
        [teachers] = Ensemble.stack(ensembles)
        labels = len(schema.labels)
        count = default_queries(pool=0, teachers=len(teachers), labels=labels, epsilon=EPSILON, ask="probes")
        queries = choose_queries(pool, count, ask="probes", student=before, seed=0)
        answer = world.vote(teachers, queries.x, sigma=np.sqrt(count * labels / rho_for(EPSILON, DELTA)))
        return (
            evaluate(retrain(before, queries, answer, shard_size=16, seed=0), test).auc
            - evaluate(before, test).auc
        )

    expected, found = gain([clean] * 4), gain([molar, imperial, coded, renamed])
    print(f"gain in AUC: {expected:.4f} clean, {found:.4f} from differing exports")
    assert expected > 0.01
    assert found == pytest.approx(expected, abs=0.001)

    for export, doubts in [(molar, "(?s)mmol/L.*mmol/L.*µmol/L"), (imperial, "(?s)like lb.*like in")]:
        (path := tmp_path / "undeclared.csv").write_text(
            export(sites[0][:300])[0].replace("Glukose", "glucose_mg_dl")
        )
        with pytest.raises(InputError, match=doubts):
            read_site(path, schema, labels=True)
