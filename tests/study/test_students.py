"""Students that learn from the pool, in simulations and in studies."""

import numpy as np
import pytest
from study import clinic

import capc
from capc.learn import learner


@pytest.fixture(autouse=True)
def _short_training(monkeypatch):
    monkeypatch.setattr(learner, "_SEMI_SUPERVISED_STEPS", 25)


def test_all_four_models_get_the_pool_and_only_after_gets_the_answers(monkeypatch, tmp_path):
    given, fit = [], learner.NetworkLearner.fit

    def watched(self, records, pool):
        given.append((records, pool))
        return fit(self, records, pool)

    monkeypatch.setattr(learner.NetworkLearner, "fit", watched)
    monkeypatch.setattr("capc.simulation.report.page.gain_chart", lambda *_, **__: "")
    result = clinic.simulate(student="fixmatch", choose="typical", queries=40, out=tmp_path / "run")
    # The saved model is calibrated by further fits, each without some of the querier's people.
    (before, _), (after, _), (control, _), (pooled, _), *folds = given
    assert folds and all(len(records) < len(after) for records, _ in folds)
    assert all(np.array_equal(pool, result.split.pool) for _, pool in given)
    assert len(before) + 40 == len(after) == len(control) < len(pooled)
    assert np.array_equal(after.y[-40:], result.answer.labels)
    assert np.array_equal(control.y[-40:], result.alone.scores(result.cases.x) > 0)
    saved = capc.Ensemble.load(tmp_path / "run/after.safetensors")
    assert (
        capc.evaluate(saved, result.split.test).auc == pytest.approx(result.after.auc)
        and result.after.auc > 0.75
    )
    assert "fixmatch on its own records and pool" in (tmp_path / "run/report.html").read_text(
        encoding="utf-8"
    )


def test_a_gan_learns_a_class_column_over_rounds():
    result = capc.simulate(clinic.classes(), student="pate-g", choose="margin", rounds=2, engine="plaintext")
    assert result.ask == "cases" and result.after.acc > 0.6


def test_pixels_get_a_convolutional_student(tmp_path):
    random = np.random.default_rng(0)
    y = random.integers(2, size=300)
    x = random.integers(100, size=(300, 8, 8)) + 150 * ((np.arange(8) < 4) == y[:, None, None])
    np.savez(tmp_path / "halves.npz", images=x.astype(np.uint8), labels=y)
    parts = capc.split(capc.load(tmp_path / "halves.npz"))
    student = learner.learner_for(parts.schema, student="fixmatch").alone(parts.querier, parts.pool)
    assert "conv" in {layer.op for layer in student.model.architecture.layers}
    assert capc.evaluate(student, parts.test).auc > 0.95


@pytest.mark.parametrize("settings", [{"student": "gan"}, {"ask": "probes"}, {"pool": 0}], ids=str)
def test_what_cannot_work_is_refused(settings):
    with pytest.raises(capc.InputError, match="`student`"):
        clinic.simulate(**{"student": "fixmatch"} | settings)


def always_yes(model, x, y):
    model[-1].weight.data.zero_()
    model[-1].bias.data.fill_(1)


def test_teachers_that_always_say_yes_are_right_as_often_as_the_labels_hold():
    study = {"data": clinic.dataset(), "model": "logistic", "train": always_yes, "teachers": 4}
    study |= {"method": "labels", "sigma": 0.01, "epsilon": float("inf")}
    found = capc.run_study(study, workers=1).table.query("stage == 'labels'").set_index("metric")["value"]
    assert 0.2 < found["teacher_acc"] == pytest.approx(found["acc"])
