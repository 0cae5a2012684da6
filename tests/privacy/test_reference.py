"""Worst-case prices and data-dependent bounds, against values from independent implementations."""

import json
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import capc
from capc.privacy import data_dependent as pate
from capc.privacy.accounting import epsilon_for
from capc.privacy.planner import plan

CASES = json.loads(Path(__file__).with_name("reference.json").read_text())["cases"]
# Our sigma is on both counts of a label. These give the same mechanism.
TO_BOTH_COUNTS = {"both_counts": 1, "positive_count": math.sqrt(2), "margin": 1 / math.sqrt(2)}


def cases(kind):
    found = [pytest.param(c["inputs"], c["expected"], id=c["id"]) for c in CASES if c["kind"] == kind]
    assert found
    return pytest.mark.parametrize(("given", "expected"), found)


def close(expected):
    return pytest.approx(expected, rel=1e-6, abs=1e-18)


def mechanism_and_labels(given):
    name, sigma = given["mechanism"], given["sigma"] * TO_BOTH_COUNTS[given.get("noise_on", "both_counts")]
    if name.startswith("confident"):
        kind = capc.ConfidentGNMax if name == "confident_gnmax" else capc.ConfidentBinary
        mechanism = kind(sigma, sigma_threshold=given["sigma_threshold"])
    elif "clip" in given:
        mechanism = capc.ClippedBinary(sigma, given["tau"], given["clip"])
    elif name == "powerset":
        mechanism = capc.Powerset(sigma, 3)
    else:
        mechanism = capc.Binary(sigma) if name == "binary" else capc.GNMax(sigma)
    return mechanism, given.get("labels", 10)


@cases("epsilon")
def test_worst_case_price(given, expected):
    mechanism, labels = mechanism_and_labels(given)
    queries = given["queries"]
    rho = mechanism.price(labels, queries)
    # The reference caps the answers in advance. We charge for the others too.
    if "answered" in given:
        rho -= (queries - given["answered"]) / given["sigma"] ** 2
    if "labels_answered_per_query" in given:
        rho -= queries * (labels - given["labels_answered_per_query"]) / given["sigma"] ** 2
    assert mechanism.squared_sensitivity(labels) / Fraction(mechanism.vote_size**2) == close(
        expected["sensitivity_sq"]
    )
    assert rho == close(expected["rho"])
    epsilon = epsilon_for(rho, given["delta"])
    assert expected["epsilon_analytic"] < epsilon == close(expected["epsilon_rdp_best_order"])
    on_grid = pate.epsilon_from_rdp(pate.ORDERS * rho, given["delta"])
    assert epsilon <= on_grid * (1 + 1e-9) < epsilon * 1.001


@cases("max_queries")
def test_most_queries(given, expected):
    mechanism, labels = mechanism_and_labels(given)
    known = {key: given[key] for key in ("epsilon", "delta", "sigma")}
    assert mechanism.price(labels, 1) == close(expected["rho_per_query"])
    found = plan(lambda _, queries: mechanism.price(labels, queries), **known)
    assert found.queries == expected["queries_rdp_best_order"] <= expected["queries_analytic"]


@cases("lnmax_epsilon")
def test_lnmax_price(given, expected):
    epsilon = epsilon_for(capc.LNMax(gamma=given["gamma"]).price(10, given["queries"]), given["delta"])
    assert expected["epsilon_pld_lower"] < epsilon
    assert epsilon == pytest.approx(expected["epsilon_rho_gamma_sq"], rel=1e-4)


@cases("discrete_gnmax_epsilon")
def test_the_price_covers_discrete_noise(given, expected):
    epsilon = epsilon_for(capc.GNMax(given["sigma"]).price(2, given["queries"]), given["delta"])
    assert expected["epsilon_discrete_exact"] < epsilon <= expected["epsilon_rdp"]


@cases("gnmax_data_dependent")
def test_gnmax(given, expected):
    log_miss = pate.gnmax_log_miss(given["votes"], given["sigma"])
    assert log_miss == close(expected["logq"])
    assert pate.gaussian_rdp(log_miss, given["sigma"], np.array(given["orders"])) == close(expected["rdp"])


@cases("lnmax_data_dependent")
def test_lnmax(given, expected):
    log_miss = pate.lnmax_log_miss(given["votes"], given["gamma"])
    assert log_miss == close(expected["logq"])
    assert pate.laplace_rdp(log_miss, given["gamma"], np.array(given["orders"])) == close(expected["rdp"])


@cases("binary_data_dependent")
def test_binary(given, expected):
    log_miss = pate.binary_log_miss(given["positive_counts"], given["teachers"], given["sigma"])
    assert log_miss == close(expected["logq"])
    rdp = pate.gaussian_rdp(log_miss, given["sigma"], np.array(given["orders"])).sum(0)
    assert rdp == close(expected["rdp_per_query"])
    orders = np.arange(2, 100, 0.5)
    rdp = given["queries"] * pate.gaussian_rdp(log_miss, given["sigma"], orders).sum(0)
    classic = rdp - math.log(given["delta"]) / (orders - 1)
    assert classic.min() == close(expected["epsilon_classic"])
    assert orders[classic.argmin()] == expected["best_order"]
    assert pate.epsilon_from_rdp(rdp, given["delta"], orders) < classic.min()


@cases("threshold_data_dependent")
def test_threshold(given, expected):
    spread = given["sigma_threshold"]
    log_pass = pate.threshold_log_pass(max(given["votes"]), given["threshold"], spread)
    assert log_pass == close(expected["log_pr_answered"])
    assert pate.threshold_rdp(log_pass, spread, np.array(given["orders"])) == close(expected["rdp"])
