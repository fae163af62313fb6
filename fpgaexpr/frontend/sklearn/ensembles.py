"""The table of estimators that are made of trees: scikit-learn's, XGBoost's and LightGBM's."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...ir import Array
from ..layers import pointwise as pw
from ..layers.trees import TreeNodes, real_thresholds, sum_trees
from ..tracer import Tracer
from ..values import Unsupported
from .predictors import ACTIVATIONS, require_one_label, undo_link
from .step import Classified, EstimatorStep, Result, Rule

# What turns the sum of the trees into a prediction, by objective: an activation, or "logits".
_XGBOOST_OBJECTIVES = {
    **dict.fromkeys(["binary:logistic", "multi:softprob", "multi:softmax"], "logits"),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie"], "exp"),
    **dict.fromkeys(["reg:squarederror", "reg:squaredlogerror", "reg:absoluteerror"], "identity"),
    **dict.fromkeys(["reg:pseudohubererror", "reg:quantileerror"], "identity"),
    "reg:logistic": "logistic",
}
_LIGHTGBM_OBJECTIVES = {
    **dict.fromkeys(["binary", "multiclass"], "logits"),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], "exp"),
    **dict.fromkeys(
        ["regression", "regression_l1", "huber", "fair", "quantile", "mape"], "identity"
    ),
    "cross_entropy": "logistic",
}


def _one_tree(children: ArrayLike, *others: ArrayLike) -> TreeNodes:
    """Return a tree whose root is node 0, from its left and right children and the other arrays."""
    arrays = (np.asarray(each) for each in others)
    return TreeNodes(np.zeros(1, np.int64), np.array(children, np.int64).T, *arrays)  # type: ignore[arg-type]


def _in_column(values: ArrayLike, column: int, count: int) -> Array:
    """Return the values of a tree that adds to only one of `count` columns."""
    return np.where(np.arange(count) == column, np.reshape(values, (-1, 1)), 0.0)


def _refuse_categories(has_any: object) -> None:
    if has_any:
        help = "train it on numbers, with a OneHotEncoder for the categories"
        raise Unsupported("splits on categorical features", help)


def _cart(tree: Any, values: Array) -> TreeNodes:
    """Return one of scikit-learn's classic trees, which cast their features to float32."""
    return _one_tree(
        [tree.children_left, tree.children_right],
        tree.feature,
        real_thresholds(tree.threshold, np.float32),
        tree.missing_go_to_left,
        values,
        tree.weighted_n_node_samples,
    )


def _average(model: Any, step: EstimatorStep) -> Tracer:
    """Return the mean of a forest's leaves, or the leaf of a lone tree.

    The sum comes before the division, so that votes are counted exactly.
    """
    trees = [each.tree_ for each in getattr(model, "estimators_", [model])]
    nodes = TreeNodes.join([_cart(tree, tree.value.reshape(tree.node_count, -1)) for tree in trees])
    return pw.divide(sum_trees(step.x, nodes), float(len(trees)))


def _vote(model: Any, step: EstimatorStep) -> Classified:
    require_one_label(model.n_outputs_ > 1)
    return Classified.by_probabilities(_average(model, step))


def _gradient_boosting(model: Any, step: EstimatorStep) -> Tracer:
    if model.init not in (None, "zero"):
        raise Unsupported("starts from another estimator", "leave out `init`")
    count = model.estimators_.shape[1]
    trees = [
        _cart(each.tree_, _in_column(model.learning_rate * each.tree_.value, column, count))
        for (_, column), each in np.ndenumerate(model.estimators_)
    ]
    start = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))
    return pw.add(sum_trees(step.x, TreeNodes.join(trees)), start[0])


def _gradient_boosting_classifier(model: Any, step: EstimatorStep) -> Classified:
    scores = _gradient_boosting(model, step)
    logits = pw.multiply(scores, 2.0) if model.loss == "exponential" else scores
    found = Classified.by_logits(logits)
    position = pw.greater_equal(scores.reshape(1), 0.0) if scores.size == 1 else found.position
    return Classified(position, found.probabilities, scores)


def _histogram_boosting(model: Any, step: EstimatorStep) -> Tracer:
    _refuse_categories(model.is_categorical_ is not None)
    trees = [
        _one_tree(
            np.where(nodes["is_leaf"], -1, np.array([nodes["left"], nodes["right"]], np.int64)),
            nodes["feature_idx"],
            real_thresholds(nodes["num_threshold"], step.dtype),
            nodes["missing_go_to_left"],
            _in_column(nodes["value"], column, len(iteration)),
            nodes["count"],
        )
        for iteration in model._predictors
        for column, nodes in enumerate(predictor.nodes for predictor in iteration)
    ]
    return pw.add(sum_trees(step.x, TreeNodes.join(trees)), model._baseline_prediction.ravel())


def _activation_for(objective: str, known: Mapping[str, str]) -> str:
    if objective not in known:
        raise Unsupported(f"has the objective {objective!r}", f"use one of {', '.join(known)}")
    return known[objective]


def _predict(model: Any, activation: str, raw: Tracer) -> Result:
    """Return the prediction of an XGBoost or LightGBM estimator, from the sum of its trees."""
    if not hasattr(model, "classes_"):
        return ACTIVATIONS["logistic" if activation == "logits" else activation](raw)
    if activation not in ("logits", "logistic"):
        raise Unsupported("is a classifier with an objective for regression", "use its default")
    return Classified.by_logits(raw)


def _xgboost(model: Any, step: EstimatorStep) -> Result:
    """Trace an XGBoost estimator, whose trees send a float32 feature left if it is below."""
    booster = model.get_booster()
    if model.booster not in (None, "gbtree") or not np.isnan(model.missing):
        raise Unsupported("sets `booster` or `missing`", "leave both at their defaults")
    if (best := booster.attr("best_iteration")) is not None:  # after early stopping
        booster = booster[: int(best) + 1]
    learner = json.loads(booster.save_raw("json"))["learner"]
    objective, sizes = learner["objective"]["name"], learner["learner_model_param"]
    activation = _activation_for(objective, _XGBOOST_OBJECTIVES)
    count, stored = (
        max(int(sizes["num_class"]), int(sizes["num_target"])),
        learner["gradient_booster"],
    )
    require_one_label(hasattr(model, "classes_") and int(sizes["num_target"]) > 1)
    trees = []
    for tree, column in zip(stored["model"]["trees"], stored["model"]["tree_info"], strict=True):
        _refuse_categories(any(tree["split_type"]))
        if int(tree["tree_param"]["size_leaf_vector"]) > 1:
            raise Unsupported("has vectors for leaves", 'use multi_strategy="one_output_per_tree"')
        numbers = np.array(tree["split_conditions"], np.float32)  # at a leaf, its value
        trees.append(
            _one_tree(
                [tree["left_children"], tree["right_children"]],
                tree["split_indices"],
                real_thresholds(numbers, np.float32, strict=True),
                tree["default_left"],
                _in_column(numbers, column, count),
                tree["sum_hessian"],
            )
        )
    start = np.array(sizes["base_score"].strip("[]").split(","), np.float64)  # as a prediction
    if objective.endswith("logistic"):
        start = start / (1 - start)
    if objective.endswith("logistic") or activation == "exp":
        start = np.log(start)
    return _predict(model, activation, pw.add(sum_trees(step.x, TreeNodes.join(trees)), start))


def _lightgbm(model: Any, step: EstimatorStep) -> Result:
    stored = model.booster_.dump_model()  # up to the best iteration, as `predict` takes it
    objective, *settings = stored.get("objective", "custom").split()
    activation = _activation_for(objective, _LIGHTGBM_OBJECTIVES)
    if "sqrt" in settings:
        raise Unsupported("fits the square root of its target", "leave out `reg_sqrt`")
    count = stored["num_tree_per_iteration"]
    trees = [
        _lightgbm_tree(tree["tree_structure"], number % count, count, step)
        for number, tree in enumerate(stored["tree_info"])
    ]
    gain = float(dict(each.split(":") for each in settings).get("sigmoid", 1))
    gain /= len(trees) // count if stored["average_output"] else 1
    return _predict(model, activation, pw.multiply(sum_trees(step.x, TreeNodes.join(trees)), gain))


def _lightgbm_tree(root: dict[str, Any], column: int, count: int, step: EstimatorStep) -> TreeNodes:
    """Flatten one of LightGBM's nested trees, which compare in float64."""
    nodes, rows = [root], []
    for node in nodes:
        if "leaf_coeff" in node:
            raise Unsupported("has linear models for leaves", "leave out `linear_tree`")
        if "left_child" not in node:
            rows.append((-1, -1, 0, 0.0, False, node["leaf_value"], node.get("leaf_count", 1)))
            continue
        _refuse_categories(node["decision_type"] != "<=")
        if node["missing_type"] == "Zero":
            raise Unsupported("takes zeros for missing values", "leave out `zero_as_missing`")
        threshold = node["threshold"]
        # A feature that was never missing in training takes a NaN for 0.
        nan_left = node["default_left"] if node["missing_type"] == "NaN" else threshold >= 0
        split = node["split_feature"], threshold, nan_left, 0.0, node["internal_count"]
        rows.append((len(nodes), len(nodes) + 1, *split))
        nodes += [node["left_child"], node["right_child"]]
    left, right, features, thresholds, missing_left, values, weights = zip(*rows, strict=True)
    limits, leaves = real_thresholds(thresholds, step.dtype), _in_column(values, column, count)
    return _one_tree([left, right], features, limits, missing_left, leaves, weights)


ENSEMBLES: dict[str, Rule] = {
    "DecisionTreeClassifier": _vote,
    "DecisionTreeRegressor": _average,
    "ForestClassifier": _vote,
    "ForestRegressor": _average,
    "GradientBoostingClassifier": _gradient_boosting_classifier,
    "GradientBoostingRegressor": _gradient_boosting,
    "HistGradientBoostingClassifier": lambda m, step: Classified.by_logits(
        _histogram_boosting(m, step)
    ),
    "HistGradientBoostingRegressor": lambda m, step: undo_link(
        m._loss, _histogram_boosting(m, step)
    ),
    "XGBModel": _xgboost,
    "LGBMModel": _lightgbm,
}
