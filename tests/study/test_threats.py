"""The protocol and the noise of a simulation and of a study: their defaults, and what the results say."""

import math

import pytest
from study import clinic

import capc
from capc.mechanisms import ThreatModel
from capc.simulation import design
from capc.simulation.report.page import render
from capc.simulation.report.summary import summary
from capc.study.config import RunConfig

EVERYONE = "ε holds against the guardian and other members together, if at most 1 of them is an answerer."


def test_a_simulation_trusts_no_single_party_and_says_so():
    result = clinic.simulate(queries=50)
    shown = result.as_dict()
    assert (shown["protocol"], shown["noise"], shown["colluders"]) == ("pairwise", "shared", 1)
    assert shown["total_sigma"] == pytest.approx(shown["sigma"] * math.sqrt(4 / 3))
    assert result.answer.mechanism.count_noise == pytest.approx(shown["total_sigma"] / math.sqrt(2))
    terminal = "\n".join(part for part in summary(result) if isinstance(part, str))
    assert all(EVERYONE in text for text in (shown["holds_against"], terminal, render(result)))


def test_the_pairwise_vote_on_classes_takes_more_noise_for_the_same_epsilon():
    dealer, pairwise, public = (
        capc.simulate(clinic.classes(), engine="plaintext", queries=50, **settings)
        for settings in ({"protocol": "dealer", "noise": "guardian"}, {}, {"queries_are": "public"})
    )
    assert dealer.total_sigma == dealer.sigma == pytest.approx(public.sigma)
    assert pairwise.sigma == pytest.approx(dealer.sigma * math.sqrt(2 * (1 - 1 / 3)))


def test_default_queries_are_those_of_a_budget_that_is_smaller_by_the_extra_noise(monkeypatch):
    budgets = []
    monkeypatch.setattr(design, "default_queries", lambda **given: budgets.append(given["epsilon"]) or 20)
    clinic.simulate(answerers=2), clinic.simulate(answerers=2, noise="guardian")
    shared, guardian = (design.Budget(epsilon, 1e-5).rho for epsilon in budgets)
    assert shared == pytest.approx(guardian / 2)


def test_a_tiny_budget_lasts_through_its_last_round():
    assert 0.00099 < clinic.simulate(epsilon=0.001, rounds=4, queries=8, ask="cases").epsilon <= 0.001


def test_a_confident_mechanism_runs_as_it_can_unless_told_otherwise():
    result = clinic.simulate(mechanism="confident-binary", queries=20)
    assert result.design.policy.threat_model == ThreatModel("dealer", "guardian")
    assert "no secure protocol runs confident-binary" in result.holds_against


def test_a_mechanism_that_trusts_the_querier_says_so_in_the_same_line():
    frame = clinic.table(labels=[f"dx_{n}" for n in range(9)])
    result = clinic.simulate(frame, mechanism="clipped", tau=1, queries=20)
    assert result.holds_against.endswith(f"{EVERYONE} Queriers must follow the protocol.")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"protocol": "dealers"}, "pairwise or dealer"),
        ({"noise": ""}, "shared or guardian"),
        ({"colluders": -1}, "colluders"),
        ({"engine": "crypten", "noise": "shared"}, "CrypTen engine has no"),
        ({"mechanism": "confident-binary", "protocol": "pairwise"}, "confident-binary has no"),
    ],
)
def test_bad_choices(settings, words):
    with pytest.raises(capc.InputError, match=words):
        clinic.simulate(**settings)


def test_a_study_keeps_the_dealer_and_the_guardian_unless_told(monkeypatch):
    monkeypatch.setattr(capc.StudyResults, "save", lambda *_: None)
    assert not {"protocol", "noise", "colluders"} & RunConfig().described().keys()
    settings = {"data": clinic.dataset(), "method": "labels", "teachers": 8, "queries": 20, "answerers": 3}
    (usual,) = capc.run_study(settings, workers=1).holds_against
    assert "unless the guardian cheats or joins them" in usual
    grid = {"noise": ["guardian", "shared"]}
    results = capc.run_study(settings | {"protocol": "pairwise", "grid": grid}, workers=1)
    assert results.holds_against == (
        f"For noise = guardian: {usual}",
        f"For noise = shared: In a secure run, {EVERYONE}",
    )
    figures = results.table.query("noise == 'shared' and stage == 'asking'").set_index("metric").value
    assert figures["total_sigma"] == pytest.approx(figures["sigma"] * math.sqrt(3 / 2))
    with pytest.raises(capc.InputError, match='needs protocol = "dealer"'):
        capc.run_study(settings | {"noise": "shared", "sigma": 5, "stop": "data-dependent"}, workers=1)
