"""Every mechanism from end to end, on both engines."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import FALSE_ALARM, cluster, random_teachers
from scipy.stats import binomtest, chi2, chisquare
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import capc
from capc import Binary, ClippedBinary, GNMax, LNMax, Powerset

ROOT = Path(__file__).parents[2]
LABELS, TEACHERS, QUIET = 5, 9, 1e-6
TASK = {"input_shape": (4,), "input_bound": 4, "labels": list("abcde"), "epsilon": math.inf}
ENSEMBLE = random_teachers(np.random.default_rng(1), TEACHERS, (4, LABELS))


def clear_queries(count):
    """Queries on which no logit is near zero or near another, so rounding decides nothing."""
    x = np.random.default_rng(2).uniform(-4, 4, (3 * count, 4))
    logits = np.concatenate([ENSEMBLE.logits(x), np.zeros((TEACHERS, len(x), 1))], 2)
    return x[np.diff(np.sort(logits), axis=2).min((0, 2)) > 1e-3][:count]


X = clear_queries(150)
LOGITS = ENSEMBLE.logits(X)


@pytest.fixture(scope="module", params=["secure", "plaintext", "public"])
def consortium(request):
    options = {"queries_are": "public"} if request.param == "public" else {"engine": request.param}
    with capc.LocalConsortium([ENSEMBLE[:4], ENSEMBLE[4:]], **TASK, **options) as opened:
        yield opened


@pytest.mark.parametrize("threshold", [0, 1, 2.5, 3, 100])
@pytest.mark.parametrize("tau", [None, 1.2])
def test_per_label(consortium, threshold, tau):
    options = {"threshold": threshold, "release": "scores"}
    answer = consortium.ask(X, ClippedBinary(QUIET, tau, **options) if tau else Binary(QUIET, **options))
    bits = LOGITS > 0
    norms = np.sqrt(bits.sum(2, keepdims=True)).clip(1)
    yes = (np.floor(1024 * bits * np.minimum(1, (tau or 9) / norms)) / 1024).sum(0)
    assert np.array_equal(answer.scores, yes)
    assert np.array_equal(answer.answered, abs(2 * yes - TEACHERS) >= threshold)
    assert np.array_equal(answer.labels, (yes > TEACHERS / 2) & answer.answered)


@pytest.mark.parametrize("threshold", [0, 0.5, 2])
@pytest.mark.parametrize("kind", [GNMax, LNMax])
def test_plurality(consortium, kind, threshold):
    answer = consortium.ask(X, kind(QUIET, threshold=threshold, release="scores"))
    counts = np.eye(LABELS)[LOGITS.argmax(2)].sum(0)
    confident = np.diff(np.sort(counts))[:, -1] >= threshold
    assert np.array_equal(answer.scores, counts) and np.array_equal(answer.answered, confident)
    assert np.array_equal(answer.labels, np.where(confident, counts.argmax(1), -1))


@pytest.mark.parametrize("tau", [None, 2])
def test_powerset(consortium, tau):
    answer = consortium.ask(X, Powerset(QUIET, tau, threshold=1))
    sets = (LOGITS > 0) & ((-LOGITS).argsort(2).argsort(2) < (tau or LABELS))
    assert answer.scores is None and 0 < answer.answered.mean() < 1
    for query, (labels, answered) in enumerate(zip(answer.labels, answer.answered, strict=True)):
        distinct, counts = np.unique(sets[:, query], axis=0, return_counts=True)
        assert (answered == ((counts == counts.max()).sum() == 1)).all()
        assert np.array_equal(labels, distinct[counts.argmax()] & answered)


@pytest.mark.parametrize(
    "mechanism", [ClippedBinary(3, 2), Powerset(3, 2, threshold=1), GNMax(3, release="scores")]
)
def test_no_queries(consortium, mechanism):
    answer = consortium.ask(X[:0], mechanism)
    assert answer.labels.shape == answer.answered.shape == ((0,) if mechanism.single_label else (0, LABELS))


def test_laplace_noise_is_exact_and_decides(consortium):
    answer = consortium.ask(X.repeat(10, 0), LNMax(gamma=0.5, release="scores"))
    noise = (answer.scores - np.eye(LABELS)[LOGITS.argmax(2)].sum(0).repeat(10, 0)).astype(int).clip(-6, 6)
    z = np.arange(-200, 201)
    mass = np.bincount(z.clip(-6, 6) + 6, np.exp(-abs(z) / 2))
    assert chisquare(np.bincount(noise.ravel() + 6), mass / mass.sum() * noise.size).pvalue > FALSE_ALARM
    assert np.array_equal(answer.labels, answer.scores.argmax(1))


@pytest.mark.parametrize(("publish", "variance"), [(False, 50), (True, 100)])
def test_publishing_adds_the_noise_again(consortium, publish, variance):
    mechanism = Binary(10, release="scores", publish=publish)
    noise = consortium.ask(X.repeat(4, 0), mechanism).scores - (LOGITS > 0).sum(0).repeat(4, 0)
    assert FALSE_ALARM / 2 < chi2.cdf((noise**2).sum() / variance, noise.size) < 1 - FALSE_ALARM / 2
    assert mechanism.price(LABELS, 1) == Binary(10).price(LABELS, 1)


def test_two_noise_mechanisms():
    with capc.LocalConsortium([ENSEMBLE], **TASK, engine="plaintext") as consortium:
        counts = np.eye(LABELS)[LOGITS.argmax(2)].sum(0)
        answer = consortium.ask(X, capc.ConfidentGNMax(QUIET, threshold=4, sigma_threshold=QUIET))
        assert np.array_equal(answer.labels, np.where(counts.max(1) >= 4, counts.argmax(1), -1))

        yes = (LOGITS[:, 0, 0] > 0).sum()
        answer = consortium.ask(
            X[:1].repeat(2000, 0), capc.ConfidentBinary(QUIET, threshold=8, sigma_threshold=3)
        )
        z = np.arange(-99, 100)
        mass = np.exp(-(z**2) / 18)
        chance = mass[max(yes, TEACHERS - yes) + z >= 8].sum() / mass.sum()
        assert binomtest(int(answer.answered[:, 0].sum()), 2000, chance).pvalue > FALSE_ALARM
        assert np.array_equal(answer.labels[:, 0], answer.answered[:, 0] & (yes > TEACHERS / 2))


@pytest.mark.parametrize(
    ("mechanism", "public", "error", "cause"),
    [
        (Binary(1, release="scores"), False, capc.Refused, "labels only"),
        (Binary(1), True, capc.Refused, "public queries"),
        (ClippedBinary(1, tau=2), False, capc.Refused, "allow it by name"),
        (capc.ConfidentGNMax(1, sigma_threshold=1), False, capc.InputError, "plaintext engine"),
    ],
)
async def test_the_guardian_enforces_the_policy(mechanism, public, error, cause, rng, tmp_path):
    from capc.net.v1 import capc_pb2 as pb
    from capc.roles.messages import describe

    async with cluster(tmp_path, [random_teachers(rng, 1, (2, 9))]) as parties:
        fingerprint = parties.consortium.fingerprint
        request = pb.OpenRequest(consortium=fingerprint, mechanism=describe(mechanism), public_queries=public)
        with pytest.raises(error, match=cause):
            await parties.dial("q", "g").call("Open", request)


@pytest.mark.parametrize("engine", ["secure", "plaintext"])
def test_any_callable_votes_on_public_queries(engine, rng):
    x = rng.uniform(-4, 4, (200, 4))
    y = x[:, :2].argmax(1) + 3 * (x[:, 2] > 0)
    trees = GradientBoostingClassifier(n_estimators=5, random_state=0).fit(x, y)
    linear = LogisticRegression().fit(x, y)
    teachers = [[trees, linear.predict], [lambda rows: np.eye(LABELS)[np.full(len(rows), 2)], ENSEMBLE[:1]]]
    with capc.LocalConsortium(teachers, **TASK, queries_are="public", engine=engine) as consortium:
        scores = consortium.ask(X, GNMax(QUIET, release="scores")).scores
    votes = [trees.predict(X), linear.predict(X), np.full(len(X), 2), LOGITS[0].argmax(1)]
    assert np.array_equal(scores, np.eye(LABELS)[votes].sum(0))


def test_callables_are_checked():
    for teacher, options, cause in (
        (lambda rows: rows, {}, "where the queries are public"),
        (lambda rows: rows, {"queries_are": "public"}, "5 numbers for each row"),
        (lambda rows: np.full((len(rows), LABELS), 0.3), {"queries_are": "public"}, "probabilities"),
    ):
        with pytest.raises(capc.InputError, match=cause):
            capc.LocalConsortium([[teacher]], **TASK, **options)


def test_a_teacher_that_fails_still_votes(caplog):
    def picky(rows):
        assert len(rows) != len(X), "secret"
        return np.ones((len(rows), LABELS))

    with capc.LocalConsortium([[picky]], **TASK, queries_are="public") as consortium:
        assert set(np.unique(consortium.ask(X, Binary(QUIET, release="scores")).scores)) == {0, 1}
    assert "votes at random" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize("engine", ["secure", "plaintext"])
def test_the_documented_mechanism_of_ones_own(engine, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "examples"), *sys.path])
    from ternary import Ternary

    assert (ROOT / "examples/ternary.py").read_text() in (ROOT / "docs/mechanisms.md").read_text()
    x = X[(abs(abs(LOGITS) - 1) > 1e-3).all((0, 2))]
    with capc.LocalConsortium([ENSEMBLE], **TASK, mechanisms=[Ternary], engine=engine) as consortium:
        scores = consortium.ask(x, Ternary(QUIET, release="scores")).scores
    assert np.array_equal(scores, np.digitize(ENSEMBLE.logits(x), [-1, 1]).sum(0) / 2)


def test_a_class_is_read_by_name_where_names_are_numbers():
    task = TASK | {"labels": ["1", "2", "3"], "queries_are": "public", "engine": "plaintext"}
    with capc.LocalConsortium([[lambda rows: np.ones(len(rows))]], **task) as consortium:
        assert not consortium.ask(X, GNMax(QUIET)).labels.any()


def test_a_new_ballot_inherits_no_claim():
    class Unpriced(GNMax):
        async def ballot(self, ops, logits):
            return await ops.multiply(logits, logits)

    class Priced(Unpriced):
        def squared_sensitivity(self, labels):
            return 2

    with pytest.raises(TypeError, match="squared_sensitivity"):
        Unpriced(1)
    assert Priced(1).trusts_querier(3)


def test_a_rule_that_cannot_be_garbled_is_found_before_the_round(monkeypatch):
    monkeypatch.setattr(capc.mechanisms.custom, "KNOWN", {})

    class Numpy(Binary):
        def decide(self, counts, teachers):
            return {"labels": np.sqrt(counts) > 1}

    with pytest.raises(capc.InputError, match="has taken the name"):
        capc.mechanisms.custom.check(Numpy(1), 3)
    capc.mechanisms.custom.KNOWN["binary"] = Numpy
    with pytest.raises(capc.InputError, match="cannot run under secret sharing"):
        capc.mechanisms.custom.check(Numpy(1), 3)
