"""The trees of one fitted classifier, and the size that its settings allow, in each library's own terms."""

import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from capc.errors import InputError
from capc.models.forest import Tree, below
from capc.models.importers.outputs import signs_of
from capc.models.importers.trees import TIE, Rows, leaves_of, library_of, only

_CATEGORIES = "it splits on categories; give it one 0/1 column for each category, as a schema does"


@dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    trees: Sequence[Tree]
    logits: Rows
    """The library's own, as (rows, logits). They exceed the sum of the trees by a constant."""
    classes: tuple[object, ...] | None
    """None where each logit is a label's."""
    takes_empty: bool = True
    single: bool = True
    """It rounds its inputs to float32."""


class Settings(NamedTuple):
    """Of a classifier, fitted or not. None is no limit."""

    trees: int | None
    leaves: int | None
    each_class: bool = False
    """It grows so many trees for each class, or for each label."""
    zero_is_empty: bool = False
    classes: int = 1
    """Where a setting gives each of so many classes its own trees, whichever the shard holds."""


def settings_of(model: Any) -> Settings:
    library = library_of(model)
    if not hasattr(model, "get_params"):
        # A booster keeps only the rounds that it ran, which early stopping decides.
        return Settings(None, None, True, bool(getattr(model, "params", {}).get("zero_as_missing")))
    given = {name: value for name, value in model.get_params(deep=False).items() if value is not None}
    classes = given.get("num_class", 1)
    if library == "xgboost":
        trees = model.get_num_boosting_rounds() * (model.get_xgb_params().get("num_parallel_tree") or 1)
        leaves = leaves_of(given.get("max_depth", 6), given.get("max_leaves"))
        return Settings(trees, leaves, True, given.get("missing") == 0, classes)
    if library == "lightgbm":
        leaves = leaves_of(given["max_depth"], given["num_leaves"])
        return Settings(given["n_estimators"], leaves, True, bool(given.get("zero_as_missing")), classes)
    leaves = leaves_of(given.get("max_depth"), given.get("max_leaf_nodes"))
    if "estimator" in given:
        leaves = settings_of(given["estimator"]).leaves if library_of(given["estimator"]) else None
    elif _is(model, "AdaBoostClassifier"):
        leaves = 2
    return Settings(given.get("n_estimators", given.get("max_iter", 1)), leaves, "loss" in given)


def fitted(model: Any) -> Fitted:
    classes: Any = getattr(model, "classes_", ())
    if len(classes) == 1 and not np.ndim(classes[0]) and not _several_labels(model):
        return Fitted([], lambda x: np.ones((len(x), 1)), _classes(model, 1))
    read: Callable[[Any], Fitted] = {"xgboost": _xgboost, "lightgbm": _lightgbm}.get(
        library_of(model) or "", _sklearn
    )
    found = read(model)

    def logits(x: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            return np.asarray(found.logits(x), np.float64).reshape(len(x), -1)

    return replace(found, logits=logits)


def _several_labels(model: Any) -> bool:
    """XGBoost lists one class where no label has a yes."""
    if library_of(model) != "xgboost":
        return False
    return (
        int(json.loads(model.get_booster().save_config())["learner"]["learner_model_param"]["num_target"]) > 1
    )


def _is(model: Any, kind: str) -> bool:
    return any(each.__name__ == kind for each in type(model).__mro__)


def _classes(model: Any, outputs: int) -> tuple[object, ...]:
    return tuple(np.asarray(getattr(model, "classes_", range(max(2, outputs)))).tolist())


def _xgboost(model: Any) -> Fitted:
    from xgboost import Booster, DMatrix

    booster, missing = model, np.nan
    if not isinstance(model, Booster):
        booster, missing = model.get_booster(), model.missing
        if hasattr(model, "best_iteration"):
            booster = booster[: model.best_iteration + 1]
    learner = json.loads(booster.save_raw("json"))["learner"]
    objective, sizes, boosted = (
        learner["objective"]["name"],
        learner["learner_model_param"],
        learner["gradient_booster"],
    )
    if objective not in ("binary:logistic", "binary:hinge", "multi:softprob", "multi:softmax"):
        raise InputError(
            f"its objective is {objective}; fit a classifier, with binary:logistic or multi:softprob"
        )
    if boosted["name"] == "gblinear":
        raise InputError("its booster is gblinear; use gbtree, or LogisticRegression")
    if not (missing == 0 or np.isnan(missing)):
        raise InputError(
            "its `missing` is neither NaN nor 0; write its empty values as NaN, and fit it again"
        )
    grown, outputs = (
        boosted.get("gbtree", boosted)["model"],
        max(int(sizes["num_class"]), int(sizes["num_target"])),
    )
    trees, weights = [], boosted.get("weight_drop") or grown.get("weight_drop") or [1.0] * len(grown["trees"])
    for tree, output, weight in zip(grown["trees"], grown["tree_info"], weights, strict=True):
        if any(tree["split_type"]):
            raise InputError(_CATEGORIES)
        if int(tree["tree_param"]["size_leaf_vector"]) > 1:
            raise InputError("its leaves hold vectors; leave `multi_strategy` at one_output_per_tree")
        # A leaf keeps its value in the place of a threshold.
        numbers = np.array(tree["split_conditions"], np.float32)
        left, right, feature = (
            np.array(tree[key]) for key in ("left_children", "right_children", "split_indices")
        )
        values = only(output, outputs, numbers * weight)
        trees.append(Tree(left, right, feature, below(numbers), np.equal(tree["default_left"], 0), values))

    def logits(x: np.ndarray) -> np.ndarray:
        return booster.predict(DMatrix(x, missing=missing), output_margin=True, validate_features=False)

    return Fitted(trees, logits, None if int(sizes["num_target"]) > 1 else tuple(range(max(2, outputs))))


def _lightgbm(model: Any) -> Fitted:
    booster = getattr(model, "booster_", model)
    dump = booster.dump_model()
    objective, outputs = dump.get("objective", "custom").split()[0], dump["num_tree_per_iteration"]
    if objective not in ("binary", "cross_entropy", "multiclass", "multiclassova"):
        raise InputError(f"its objective is {objective}; fit a classifier, with binary or multiclass")
    trees = []
    for at, tree in enumerate(dump["tree_info"]):
        nodes, rows = [tree["tree_structure"]], []
        for node in nodes:
            if "leaf_coeff" in node:
                raise InputError("its leaves hold linear models; fit it without `linear_tree`")
            if "leaf_value" in node:
                rows.append((-1, -1, 0, 0.0, False, node["leaf_value"]))
                continue
            if node["decision_type"] != "<=":
                raise InputError(_CATEGORIES)
            # In a column that had no empty values, it reads one as 0.
            right = node["threshold"] < 0 if node["missing_type"] == "None" else not node["default_left"]
            rows.append((len(nodes), len(nodes) + 1, node["split_feature"], node["threshold"], right, 0.0))
            nodes += [node["left_child"], node["right_child"]]
        left, right, feature, limit, empty, values = map(np.array, zip(*rows, strict=True))
        trees.append(Tree(left, right, feature, limit, empty, only(at % outputs, outputs, values)))
    return Fitted(trees, lambda x: booster.predict(x, raw_score=True), _classes(model, outputs), single=False)


def _sklearn(model: Any) -> Fitted:
    if _is(model, "HistGradientBoostingClassifier"):
        return _histograms(model)
    members = np.ravel(np.array(getattr(model, "estimators_", [model]), object))
    if not all(hasattr(each, "tree_") for each in members):
        raise InputError("its estimators must be single trees")
    trees = [Tree.of_sklearn(each) for each in members]
    if _is(model, "GradientBoostingClassifier"):
        if model.init not in (None, "zero"):
            raise InputError("it starts from another model; fit it without `init`")
        outputs = model.estimators_.shape[1]
        values = [only(at % outputs, outputs, t.values * model.learning_rate) for at, t in enumerate(trees)]
    elif _is(model, "AdaBoostClassifier"):
        count, weights = model.n_classes_, model.estimator_weights_ / model.estimator_weights_.sum()
        votes = (np.eye(count) * count - 1) / (count - 1) if count > 2 else np.array([[-2.0], [2.0]])
        values = [votes[t.values[:, 0].argmax(1)] * weight for t, weight in zip(trees, weights, strict=False)]
    else:
        return _voting(model, trees)
    # These refuse an empty value, so they read one as a schema writes it.
    trees = [
        replace(t, values=own, empty_right=t.threshold < 0) for t, own in zip(trees, values, strict=True)
    ]
    return Fitted(trees, model.decision_function, _classes(model, 0), takes_empty=False)


def _voting(model: Any, trees: list[Tree]) -> Fitted:
    """A forest averages probabilities. Twice the difference of two is close to their logit."""
    several = np.ndim(model.classes_[0]) > 0
    if several:
        if max(map(len, model.classes_)) > 2:
            raise InputError("each of its outputs must be a yes or a no")
        mixes = [2 * signs_of(own.tolist())[:, None] for own in model.classes_]
    else:
        count = len(model.classes_)
        mixes = [2 * np.eye(count) if count > 2 else np.array([[-2.0], [2.0]])]
    # Its own `predict` gives a tie to the first class.
    ties = np.hstack([-TIE / 2 * np.linspace(0, 1, len(mix)) @ mix for mix in mixes])

    def scores(shares: Sequence[np.ndarray]) -> np.ndarray:
        return np.hstack([own[:, : len(mix)] @ mix for own, mix in zip(shares, mixes, strict=True)])

    for at, columns in enumerate(getattr(model, "estimators_features_", ())):
        trees[at] = replace(trees[at], feature=columns[trees[at].feature.clip(0)])
    return Fitted(
        [tree.giving(scores(list(tree.values.swapaxes(0, 1))) / len(trees)) for tree in trees],
        lambda x: scores(model.predict_proba(x) if several else [model.predict_proba(x)]) + ties,
        None if several else _classes(model, 0),
    )


def _histograms(model: Any) -> Fitted:
    if model.is_categorical_ is not None and model.is_categorical_.any():
        raise InputError(_CATEGORIES)
    trees = []
    for predictors in model._predictors:
        for at, nodes in enumerate(each.nodes for each in predictors):
            sides = np.where(nodes["is_leaf"], -1, nodes["left"].astype(int)), nodes["right"].astype(int)
            split = nodes["feature_idx"], nodes["num_threshold"], nodes["missing_go_to_left"] == 0
            trees.append(Tree(*sides, *split, only(at, len(predictors), nodes["value"])))
    return Fitted(trees, model.decision_function, _classes(model, 0), single=False)
