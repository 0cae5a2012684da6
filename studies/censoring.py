"""A chain's risks against Kaplan-Meier's, and against two shortcuts, on simulated follow-up."""

import numpy as np
import pandas as pd
from statsmodels.duration.survfunc import SurvfuncRight

from capc.data.site import SiteMap, read_site
from capc.schema import Schema

ROWS, HORIZONS = 400_000, np.array([1, 2, 3, 5])
SCHEMA = Schema(
    features=[{"kind": "numeric", "name": "x", "centre": 0, "scale": 1}],
    chains=[{"name": "death", "unit": "years", "horizons": HORIZONS.tolist()}],
)


def main() -> None:
    rng = np.random.default_rng(0)
    censorings = {
        "exponential, mean 2.5 years": rng.exponential(2.5, ROWS),
        "uniform over 6 years": rng.uniform(0, 6, ROWS),
        "at 0.5, 1.6, 4.1 or 6 years": rng.choice([0.5, 1.6, 4.1, 6], ROWS),
    }
    print("| censoring | censored | Kaplan-Meier | capc | whole intervals only | without the censored |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, lost in censorings.items():
        death = 12 * rng.weibull(1.1, ROWS)
        time, event = np.minimum(death, lost).round(3), death <= lost
        frame = pd.DataFrame({"id": range(ROWS), "x": 0, "death": event, "death_years": time})
        records = read_site(frame, SCHEMA, SiteMap(person="id"), labels=True).records
        events, curve = records.y.sum(axis=0), SurvfuncRight(time, event)
        whole = records.y | (time[:, None] >= HORIZONS)
        figures = [
            (~event & (time < 5)).mean(),
            1 - curve.surv_prob[curve.surv_times <= 5][-1],
            SCHEMA.risks(events / records.known_cells.sum(axis=0))[-1],
            SCHEMA.risks(events / whole.sum(axis=0))[-1],
            events.sum() / (event | (time >= 5)).sum(),
        ]
        print(f"| {name} | {' | '.join(f'{each:.1%}' for each in figures)} |")


if __name__ == "__main__":
    main()
