"""Walks a fitted estimator, and the estimators inside it, through the tables."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from ...errors import Error
from ...ir import Array, Layer
from ..boundary import build_program
from ..layers.classifiers import label_at
from ..refusals import Refusals
from ..traced import ReferenceUnavailable, TracedModel
from ..tracer import Tracer
from ..values import current_layer, in_layer
from .ensembles import ENSEMBLES
from .predictors import PREDICTORS
from .step import Classified, EstimatorStep, Result, Rule, to_dense
from .transformers import TRANSFORMERS

_PACKAGES = ("sklearn", "xgboost", "lightgbm")
_LARGEST_LABEL = (1 << 31) - 1
# An estimator that both predicts and transforms, as LDA does, predicts only at the end of a model.
_INNER_RULES, _FINAL_RULES = TRANSFORMERS, TRANSFORMERS | PREDICTORS | ENSEMBLES
_SUPPORTED = "docs/scikit-learn.md lists the estimators that are supported"


def trace(model: Any, examples: Sequence[Any]) -> TracedModel:
    """Trace a fitted estimator for one row of features, in the shape and the type of an example.

    A classifier gives its label, and then its probabilities or else its scores.
    """
    try:
        check_is_fitted(model)
    except NotFittedError:
        raise Error(f"the {type(model).__name__} is not fitted", "call its `fit` first") from None
    example = _example_row(model, examples)
    x = Tracer.input("x", example.shape)
    result = _Walker(example.dtype).trace(model, x.reshape(1, -1), "")
    if isinstance(result, Tracer):
        outputs, tolerance = {"y": result}, 0.0
        methods = ["predict" if hasattr(model, "predict") else "transform"]
    else:
        with in_layer(Layer("label", "Output")):
            label = label_at(_labels(model.classes_), result.position)
        name = "scores" if result.probabilities is None else "probabilities"
        outputs, tolerance = {"label": label, name: getattr(result, name)}, result.tolerance
        methods = ["predict", "decision_function" if name == "scores" else "predict_proba"]
    shaped = [y.reshape(y.shape[1:]) if example.ndim == 1 else y for y in outputs.values()]

    def reference(inputs: Sequence[Array]) -> Sequence[Array]:
        row = _as_given(model, inputs[0].reshape(1, -1).astype(example.dtype))
        try:
            with warnings.catch_warnings(action="ignore"):
                found = [getattr(model, method)(row) for method in methods]
        except ValueError as error:  # such as a category that it does not know
            raise ReferenceUnavailable(f"the estimator refuses these inputs: {error}") from None
        if isinstance(result, Classified):
            found[0] = _labels(model.classes_)[model.classes_ == found[0][0]]
        return list(map(to_dense, found))

    program, epsilon = build_program([x], shaped, list(outputs)), np.finfo(example.dtype).eps
    features = tuple(map(str, getattr(model, "feature_names_in_", ())))
    program = replace(program, inputs=(replace(program.inputs[0], features=features),))
    if isinstance(result, Classified) and not _are_integers(model.classes_):
        named = replace(program.outputs[0], classes=tuple(map(str, model.classes_)))
        program = replace(program, outputs=(named, *program.outputs[1:]))
    return TracedModel(program, reference, (example,), float(epsilon), tolerance=tolerance)


def _example_row(model: Any, examples: Sequence[Any]) -> Array:
    """Return the example's first row, as float32 if it is that and otherwise as float64."""
    if len(examples) != 1:
        raise Error(f"an estimator has one input, and {len(examples)} examples were given")
    (given,), names = examples, getattr(model, "feature_names_in_", None)
    if names is not None and list(getattr(given, "columns", names)) != list(names):
        raise Error(
            "the example's columns are not those that the estimator was fitted on",
            help=f"give them in this order: {', '.join(names)}",
        )
    try:
        array = np.asarray(given.toarray() if hasattr(given, "toarray") else given)
        array = array.astype(np.float32 if array.dtype == np.float32 else np.float64)
    except (TypeError, ValueError) as error:
        help = "a design takes only numbers, so number any categories before training"
        raise Error(f"the example is no array of numbers: {error}", help) from None
    count = getattr(model, "n_features_in_", array.shape[-1:] and array.shape[-1])
    if array.ndim not in (1, 2) or not array.size or array.shape[-1] != count:
        raise Error(
            f"the example has shape {array.shape}, and the model takes rows of {count} features",
            help="give a row of the training data, such as X[:1]",
        )
    return np.asarray(np.nan_to_num(array[:1] if array.ndim == 2 else array))


def _as_given(model: Any, row: Array) -> Any:
    """Return a row as the estimator was fitted: as a DataFrame if its columns had names."""
    if not hasattr(model, "feature_names_in_"):
        return row
    import pandas

    return pandas.DataFrame(row, columns=model.feature_names_in_)


def _labels(classes: Array) -> Array:
    """Return the number for each class: itself if all are whole numbers, or else its position."""
    return classes.astype(np.int64) if _are_integers(classes) else np.arange(len(classes))


def _are_integers(classes: Array) -> bool:
    values = np.array(classes.tolist())
    is_numeric = values.dtype.kind in "biuf"
    return is_numeric and all(x % 1 == 0 and abs(x) <= _LARGEST_LABEL for x in values.tolist())


class _Walker:
    """Finds the rule for each estimator, and labels what it builds with the estimator's name."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype

    def trace(self, model: Any, x: Tracer, name: str, is_final: bool = True) -> Result:
        """Return what an estimator gives for the features `x`, or raise the error that names it."""
        if model is None or isinstance(model, str):  # "passthrough"
            return x
        kind, refusals = type(model).__name__, Refusals()
        # A grid search, and a frozen estimator, only pass their calls on.
        inner = (
            model.estimator
            if kind == "FrozenEstimator"
            else getattr(model, "best_estimator_", None)
        )
        if inner is not None:
            return self.trace(inner, x, name, is_final)
        with refusals.building(Layer(name or kind.lower(), kind), kind):
            rule = _find_rule(model, _FINAL_RULES if is_final else _INNER_RULES)
            if rule is None:
                refusals.add(current_layer(), f"is a {kind}, which is not supported", _SUPPORTED)
            else:
                return rule(model, EstimatorStep(x, self._dtype, self.trace, is_final))
        refusals.raise_if_any()
        raise AssertionError("a refusal was lost")


def _find_rule(model: Any, rules: Mapping[str, Rule]) -> Rule | None:
    """Return the rule for the estimator's class, or for the nearest class that it derives from."""
    for each in type(model).__mro__:
        if each.__module__.partition(".")[0] in _PACKAGES and each.__name__ in rules:
            return rules[each.__name__]
    return None
