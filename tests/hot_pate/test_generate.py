"""`capc.generate` with callables. Its noise takes no seed; the false-alarm rate is under 1e-6 in all."""

import json
import math
from fractions import Fraction

import numpy as np
import pytest

import capc
from capc.engines.secure import SecureEngine
from capc.errors import BudgetExceeded, InputError
from capc.hot_pate import PublicModel
from capc.privacy.accounting import Budget
from capc.privacy.noise import Gaussian

TOKENS = ["\n", "my", " code", " is", " zorblat", " unknown", " s3cr3t", *(f" w{n}" for n in range(13))]


def saying(*words):
    line = [*map(TOKENS.index, words), 0]
    return lambda prefix: np.eye(len(TOKENS))[line[min(len(prefix), len(line) - 1)]]


PUBLIC = PublicModel(TOKENS, saying("my", " code", " is", " unknown"))
SECRET, COMMON = (saying("my", " code", " is", word) for word in (" s3cr3t", " zorblat"))
# They agree on all but the fourth token.
DIVIDED = [SECRET, *(saying("my", " code", " is", f" w{n % 13}") for n in range(39))]


def generate(teachers, **settings):
    usual = {"model": PUBLIC, "count": 1, "epsilon": 1000, "sigma": 1, "max_tokens": 8, "threshold": 20}
    return capc.generate(teachers=teachers, **usual | settings)


@pytest.fixture
def charged(monkeypatch):
    """What the guardian's ledger held at the end."""
    totals, close = [], SecureEngine.close

    def closing(self):
        totals.append(self.spent())
        close(self)

    monkeypatch.setattr(SecureEngine, "close", closing)
    return totals


def test_a_secret_is_not_written_and_every_retry_is_charged(charged):
    made = generate(DIVIDED, count=2, retries=1)
    assert made.engine == "secure" and made.stopped is None and len(made.records) == 2
    for record in made.records:
        assert (record.text, record.tokens, record.public_tokens) == ("my code is unknown", 5, 1)
        assert record.public_spans == ((10, 18),) and record.complete
    assert made.attempts == 2 * (5 + 1) and charged == [pytest.approx(12)]
    assert made.epsilon == pytest.approx(Budget(1000, 1e-5).spent(2 * 8 * 2))


def test_with_no_threshold_and_no_noise_the_secret_is_written():
    """It has the lowest number among the tied tokens."""
    made = generate(DIVIDED[:14], epsilon=math.inf, sigma=None, threshold=1, prefix="my code is")
    assert made.records[0].text == "my code is s3cr3t" and made.epsilon == math.inf


def test_a_common_word_is_written_under_the_queriers_noise_until_the_cap(monkeypatch, charged, tmp_path):
    drawn, sample = [], Gaussian.sample

    def watched(self, count):
        drawn.append((self, count))
        return sample(self, count)

    # The guardian has a process of its own, so these draws are the querier's.
    monkeypatch.setattr(Gaussian, "sample", watched)
    epsilon, out = Budget(1000, 1e-5).spent(4.5), tmp_path / "out.jsonl"
    settings = {"ensemble": "heterogeneous", "prefix": "my code", "answerers": 1, "out": out}
    made = generate([SECRET, *[COMMON] * 39], count=9, epsilon=epsilon, **settings)
    assert drawn == [(Gaussian(Fraction(1)), len(TOKENS))] * 4
    assert [(r.text, r.complete) for r in made.records] == [
        ("my code is zorblat", True),
        ("my code is", False),
    ]
    assert "4 attempts" in made.stopped and made.epsilon <= epsilon and charged == [pytest.approx(4)]
    lines = [json.loads(line) for line in out.read_text().splitlines()]
    cut = {"text": "my code is", "tokens": 1, "public_tokens": 0, "public_spans": [], "complete": False}
    assert len(lines) == 2 and lines[1] == cut | {"version": 1}


def test_an_interrupt_keeps_the_record_under_way(tmp_path):
    def interrupted(prefix):
        if len(prefix) == 2:
            raise KeyboardInterrupt
        return COMMON(prefix)

    with pytest.raises(KeyboardInterrupt):
        generate([interrupted] * 40, engine="plaintext", out=tmp_path / "out")
    assert json.loads((tmp_path / "out").read_text())["text"] == "my code"


def test_neighbouring_public_tokens_make_one_span():
    teachers = [saying(f" w{n % 13}", f" w{n % 13}", " is", f" w{n % 13}") for n in range(40)]
    (record,) = generate(teachers, engine="plaintext").records
    assert [record.text[start:end] for start, end in record.public_spans] == ["my code", " unknown"]
    assert record.public_tokens == 3


def test_a_teacher_that_fails_on_some_prefix_does_not_show_it():
    def failing(prefix):
        return COMMON(prefix) / (len(prefix) != 2 or {}["private"])

    assert generate([failing, *[COMMON] * 39], engine="plaintext").records[0].text == "my code is zorblat"


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"count": 0}, "count"),
        ({"epsilon": -1}, "epsilon|ε"),
        ({"epsilon": math.nan}, "epsilon|ε"),
        ({"sigma": -1}, "sigma"),
        ({"sigma": 0}, "sigma"),
        ({"threshold": 41}, "never reach"),
        ({"sampling": "warm"}, "hot or cold"),
        ({"ensemble": "mixed"}, "homogeneous or"),
        ({"engine": "crypten"}, "engine"),
        ({"template": "no place"}, "{record}"),
        ({"prefix": "my\n"}, "one line"),
        ({"prefix": "your"}, "no token"),
        ({"prefix": None}, "prefix"),
        ({"model": None}, "model"),
        ({"max_tokens": 497}, "at most"),
        ({"temperature": 0}, "temperature"),
        ({"records": ["a"]}, "callables"),
        ({"records": ["a"], "teachers": 40}, "cannot be prompted"),
        ({"teachers": 40}, "give the records"),
        ({"teachers": [lambda _: np.ones(20)] * 40}, "add up to 1"),
        ({"config": "party.toml"}, "only config"),
        ({"out": "."}, "folder"),
    ],
)
def test_bad_input(wrong, cause):
    with pytest.raises(InputError, match=cause):
        generate(**{"teachers": DIVIDED} | wrong)


def test_a_budget_that_buys_nothing_says_so():
    with pytest.raises(BudgetExceeded, match="buys no token"):
        generate(DIVIDED, epsilon=0.1)


def test_shared_noise_is_charged_as_planned(charged):
    made = generate([COMMON] * 60, noise="shared", answerers=3, threshold=30, sigma=4, max_tokens=4)
    assert made.records[0].text == "my code is zorblat" and made.total_sigma**2 == pytest.approx(3 * 16 / 2)
    assert (
        made.holds_against
        == "ε holds against the guardian and other members together, if at most 1 of them is an answerer."
    )
    assert charged[0] > 4 / 16 and made.epsilon == pytest.approx(
        Budget(1000, 1e-5).spent(charged[0]), rel=1e-14
    )
