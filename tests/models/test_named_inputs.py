"""Named columns and fitted classes mean the same on every route to a vote."""

import math
from collections import namedtuple
from types import SimpleNamespace as Namespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import log_softmax
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import capc
from capc.data.encode import encode
from capc.data.inputs import read_inputs
from capc.mechanisms import Answer
from capc.net.consortium import Task
from capc.party.querier.connection import Connection
from capc.schema import NumericFeature

TABLE = pd.DataFrame(np.random.default_rng(0).uniform(-3, 3, (60, 3)), columns=["age", "bmi", "sugar"])
TABLE = TABLE[TABLE.abs().min(axis=1) > 0.3]
X, YES, MOVED = TABLE.to_numpy(), (TABLE["age"] > 0).to_numpy(), TABLE[["sugar", "age", "bmi"]]
ROUTES = pytest.mark.parametrize("queries_are", ["secret", "public"])
Row = namedtuple("Row", MOVED.columns)


def schema(labels=("dx",), centre=0, **more):
    features = [NumericFeature(name=name, centre=centre, scale=1) for name in TABLE]
    return capc.Schema(features=features, labels=labels, **more)


def votes(teachers, x, queries_are="public", labels=("dx",), mechanism=capc.Binary, **task):
    task = task if "schema" in task else {"input_shape": (3,), "input_bound": 4.0, "labels": labels} | task
    settings = {"engine": "plaintext", "epsilon": math.inf, "queries_are": queries_are} | task
    with capc.LocalConsortium([[each] for each in teachers], **settings) as consortium:
        return consortium.ask(x, mechanism(1e-3)).labels.squeeze().tolist()


@ROUTES
@pytest.mark.parametrize("task", [{}, {"schema": schema()}], ids=["fitted", "schema"])
@pytest.mark.parametrize(
    "cases",
    [
        MOVED,
        MOVED.assign(id="x").rename(columns={"age": "Age "}),
        MOVED.to_records(index=False),
        MOVED.to_dict("list"),
        MOVED.to_dict("records"),
        [row for _, row in MOVED.iterrows()],
        [Row(*row) for row in MOVED.to_numpy()],
        pa.table(MOVED.to_dict("list")),
        pd.DataFrame(X),
        X,
    ],
)
def test_named_queries_go_by_name(cases, task, queries_are):
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(TABLE, YES)
    assert votes([model], cases, queries_are, **task) == model.predict(TABLE).tolist()


def test_names_reach_the_secure_engine_an_imported_model_and_one_row():
    model = LogisticRegression().fit(TABLE, YES)
    imported = capc.import_model(model, shard="all", input_bound=4.0, labels=["dx"])
    assert votes([imported], MOVED, "secret", engine="secure") == YES.tolist()
    assert [votes([model], MOVED.iloc[at]) for at in range(8)] == YES[:8].tolist()
    assert np.array_equal(read_inputs(MOVED, (3,), schema(centre=1)), X)


def test_a_connection_sends_a_table_in_the_schemas_order():
    sent = []

    async def ask(rows, mechanism, *_, **__):
        sent.append(rows)
        return Answer(YES[:, None], YES[:, None], None, 1, mechanism)

    connection = object.__new__(Connection)
    agreed = Namespace(task=Task.of(schema()), agreed_schema=schema(), growths={}, answerers_for=lambda _: [])
    vars(connection).update(
        name="q", _closed=False, _roster=Namespace(current=agreed), _querier=Namespace(ask=ask)
    )
    connection.ask(MOVED, capc.Binary(1.0))
    assert np.array_equal(sent[0], X)


def test_names_that_cannot_be_matched_are_never_guessed():
    unnamed = LogisticRegression().fit(X, YES)
    with pytest.raises(capc.InputError, match="no column named 'bmi'"):
        votes([unnamed], TABLE.rename(columns={"bmi": "weight"}), schema=schema())
    with pytest.raises(capc.InputError, match="2 columns named 'age'"):
        votes([unnamed], TABLE[["age", "age", "bmi", "sugar"]], schema=schema())
    with pytest.raises(capc.InputError, match="holds a NaN"):
        votes([unnamed], TABLE.astype("Float64").mask(TABLE > 2), schema=schema())
    with pytest.raises(capc.InputError, match="'age' holds raw values"):
        votes([unnamed], TABLE + 50, schema=schema(centre=50))
    assert votes([unnamed], encode(schema(centre=50), MOVED + 50), schema=schema(centre=50)) == YES.tolist()
    with pytest.warns(UserWarning, match="read by position"):
        assert votes([unnamed], TABLE) == YES.tolist()


@ROUTES
def test_teachers_must_share_one_order_of_columns(queries_are):
    renamed = TABLE.rename(columns={"age": "years"})
    first, moved, other = (LogisticRegression().fit(x, YES) for x in (TABLE, MOVED, renamed))
    assert votes([other, first], MOVED, queries_are) == YES.tolist()
    with pytest.raises(capc.InputError, match="in different places"):
        votes([first, moved], X, queries_are)
    with pytest.raises(capc.InputError, match="another order"):
        votes([moved], X, queries_are, schema=schema())


def test_a_public_pipeline_may_pick_its_columns_by_name():
    model = make_pipeline(make_column_transformer((StandardScaler(), ["age"])), DecisionTreeClassifier())
    assert votes([model.fit(MOVED, YES)], TABLE) == YES.tolist()


@ROUTES
@pytest.mark.parametrize(("no", "yes"), [(0, 1), (-1, 1), ("No", "Yes"), ("healthy", "dx"), (False, True)])
def test_the_class_that_means_yes_is_found(no, yes, queries_are):
    model = LogisticRegression().fit(X, np.where(YES, yes, no))
    teachers = [model, model.predict, model.decision_function] if queries_are == "public" else [model]
    for teacher in teachers:
        assert votes([teacher], X, queries_are) == YES.tolist()


def test_codes_with_no_plain_yes_are_refused():
    coded = np.where(YES, 1, 2)
    linear, tree = LogisticRegression().fit(X, coded), DecisionTreeClassifier().fit(X, coded)
    for teacher in (linear, linear.decision_function, tree.predict, lambda x: linear.predict(x)):
        with pytest.raises(capc.InputError, match=r"which of the model's 2 classes|class codes"):
            votes([teacher], X)
    with pytest.raises(capc.InputError, match="which of the model's 2 classes"):
        votes([DecisionTreeClassifier().fit(X, np.column_stack([YES, coded]))], X, labels=["a", "b"])


def test_public_teachers_of_several_labels():
    y, labels = X > [0, 0, 9], ["a", "b", "c"]
    assert votes([DecisionTreeClassifier().fit(X, y)], X, labels=labels) == y.tolist()
    for kind in (MultiOutputClassifier, OneVsRestClassifier):
        assert votes([kind(DecisionTreeClassifier()).fit(X, X > 0)], X, labels=labels) == (X > 0).tolist()
    words = np.where(X > 0, "yes", "no")
    forest = RandomForestClassifier(3, bootstrap=False, random_state=0).fit(X, words)
    assert votes([forest], X, labels=labels) == (X > 0).tolist()


@pytest.mark.parametrize("labels", [("well", "flu", "rare", "cold"), ("Ab", "x", "ab", "y"), ("well", "flu")])
def test_classes_go_by_name(labels):
    index = X[:, : min(3, len(labels))].argmax(axis=1)
    model = LogisticRegression().fit(X, np.array(labels)[index])
    expected = [labels.index(name) for name in model.predict(X)]
    task = {"schema": schema(labels, single_label=True), "mechanism": capc.GNMax}
    assert votes([model], X, "secret", **task) == expected
    for teacher in (model, model.decision_function, model.predict_log_proba):
        assert votes([teacher], X, **task) == expected


def test_a_public_teacher_that_picks_one_class_gives_no_yes_or_no():
    for teacher in (LogisticRegression().fit(X, X.argmax(axis=1)), lambda x: log_softmax(x, axis=1)):
        with pytest.raises(capc.InputError, match="picks one class"):
            votes([teacher], X, schema=schema(("a", "b", "c")))
