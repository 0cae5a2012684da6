"""The verdict of cross-validation. studies/verdicts.py measures its rates with more runs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import capc
from capc.data.records import Records
from capc.errors import InputError
from capc.learn.bayes.student import train_alone
from capc.learn.comparison import CrossValidation
from capc.learn.queries.choosing import choose_queries
from capc.learn.teachers.training import train_teachers
from capc.privacy.accounting import rho_for

NHANES = Path(__file__).parents[3] / "shared/data/nhanes/adults.csv.gz"


def test_useless_teachers_are_seldom_called_better(world):
    """At a true rate of 5%, over 3 of these 16 would come up under 1% of the time. The seeds are fixed."""
    verdicts = []
    for seed in range(8):
        rng, others = np.random.default_rng(seed), world.records(3200, seed=100 + seed)
        shuffled = train_teachers(replace(others, y=rng.permutation(others.y)), teachers=200, shard_size=16)
        x = world.records(300, seed=200 + seed).x
        answer = world.vote(shuffled, x, sigma=10, seed=seed)
        coins = replace(answer, labels=rng.random(answer.labels.shape) < 0.5)
        trial = CrossValidation(world.records(100, seed=seed), folds=2, seed=seed)
        verdicts += [trial.compare(x, each).verdict for each in (answer, coins)]
    assert verdicts.count("better") <= 3


def test_no_model_scores_a_person_that_it_has_seen(world, monkeypatch):
    records, seen = world.records(120, seed=0, rows_per_person=3), []

    def spy(some, **options):
        seen.append(set(some.person.tolist()))
        assert len(some) == 3 * len(seen[-1])
        return train_alone(some, **options)

    monkeypatch.setattr("capc.learn.bayes.student.train_alone", spy)
    x = world.records(50, seed=1).x
    found = CrossValidation(records, folds=2).compare(x, world.vote(world.teachers(20), x, sigma=1e6))
    assert found.people == 40 == len(seen[0] | seen[1]) and not seen[0] & seen[1]
    assert (found.verdict, found.gain.mean, len(found.reasons)) == ("cannot tell", 0, 2)


def test_too_little_to_judge_is_refused(world):
    with pytest.raises(InputError, match="30 people"):
        CrossValidation(world.records(60, seed=0, rows_per_person=3))
    records = world.records(60, seed=0)
    with pytest.raises(InputError, match="no label has 5"):
        CrossValidation(replace(records, y=records.y & (np.arange(60) < 4)[:, None]))


@pytest.mark.skipif(not NHANES.exists(), reason="needs the NHANES table")
def test_a_clinic_of_600_can_tell_good_teachers(world):
    """Not every clinic of this size can: docs/asking.md has the rate. This one gains enough."""
    data = capc.load(NHANES, labels="dx_*", person="participant_id")
    parts = capc.split(data, answerers=4, querier_records=600, seed=2)
    clinic, others = parts.querier, Records.concatenate(parts.sites)
    teachers = train_teachers(others, teachers=len(others) // 16, shard_size=16)
    x = choose_queries(clinic.x, 2000, ask="probes", student=train_alone(clinic)).x
    answer = world.vote(teachers, x, sigma=np.sqrt(len(x) * clinic.y.shape[1] / rho_for(8, 1e-5)))
    assert CrossValidation(clinic).compare(x, answer).verdict == "better"
