"""The table of scikit-learn's transformers, and of the estimators that hold others."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from ...ir import Array
from ..layers import pointwise as pw
from ..layers.classifiers import dense, normalise
from ..layers.movement import concatenate, take
from ..layers.reductions import norm
from ..layers.trees import join_columns, mark_rescaled, pick_columns
from ..numpy.tensor import Tensor
from ..tracer import Tracer, as_tracer
from ..values import Unsupported
from .step import EstimatorStep, Result, Rule, to_dense

_NORM_ORDERS = {"l1": 1, "l2": 2, "max": np.inf}


def _pipeline(model: Any, step: EstimatorStep) -> Result:
    *transformers, (last_name, last) = model.steps
    x = step.x
    for name, part in transformers:
        x = step.transform(part, x, name)
    return step.trace(last, x, last_name, step.is_final)


def _column_transformer(model: Any, step: EstimatorStep) -> Tracer:
    parts, positions = [], model._transformer_to_input_indices  # whichever way they were named
    for name, part, _ in model.transformers_:
        if part != "drop" and len(positions[name]):
            features = step.transform(part, pick_columns(step.x, positions[name]), name)
            parts.append(_weighted(model, name, features))
    return join_columns(parts)


def _feature_union(model: Any, step: EstimatorStep) -> Tracer:
    parts = [(name, part) for name, part in model.transformer_list if part != "drop"]
    return join_columns([_weighted(model, n, step.transform(p, step.x, n)) for n, p in parts])


def _weighted(model: Any, name: str, features: Tracer) -> Tracer:
    weight = (model.transformer_weights or {}).get(name)
    return features if weight is None else pw.multiply(features, float(weight))


def _scaler(formula: Callable[[Any, Tracer], Tracer]) -> Rule:
    """Return the rule for a scaler, which trees after it will fold into their thresholds."""

    def rule(model: Any, step: EstimatorStep) -> Tracer:
        def transform(rows: Array) -> Array:
            with warnings.catch_warnings(action="ignore"):  # of the columns' missing names
                return np.asarray(model.transform(rows.copy()))

        return mark_rescaled(formula(model, step.x), step.x, transform, step.dtype)

    return rule


def _standardise(x: Tracer, centre: Array | None, scale: Array | None) -> Tracer:
    x = x if centre is None else pw.subtract(x, centre)
    return x if scale is None else pw.divide(x, scale)


def _min_max(model: Any, x: Tracer) -> Tracer:
    x = pw.add(pw.multiply(x, model.scale_), model.min_)
    return pw.clip(x, *map(float, model.feature_range)) if model.clip else x


def _max_abs(model: Any, x: Tracer) -> Tracer:
    x = pw.divide(x, model.scale_)
    return pw.clip(x, -1.0, 1.0) if getattr(model, "clip", False) else x


def _power_transform(model: Any, x: Tracer) -> Tracer:
    def box_cox(logarithm: Tracer, powers: Array) -> Tracer:
        is_log = np.abs(powers) < np.spacing(1.0)
        raised = pw.divide(pw.expm1(pw.multiply(logarithm, powers)), np.where(is_log, 1, powers))
        return pw.where(is_log, logarithm, raised) if is_log.any() else raised

    if model.method == "box-cox":
        x = box_cox(pw.log(x), model.lambdas_)
    else:
        above = box_cox(pw.log1p(pw.maximum(x, 0.0)), model.lambdas_)
        below = box_cox(pw.log1p(pw.maximum(pw.negative(x), 0.0)), 2 - model.lambdas_)
        x = pw.subtract(above, below)
    return _standardise(x, model._scaler.mean_, model._scaler.scale_) if model.standardize else x


def _pca(model: Any, step: EstimatorStep) -> Tracer:
    weight = model.components_
    if model.whiten:
        deviations = np.sqrt(model.explained_variance_)
        weight = weight / np.maximum(deviations, np.finfo(deviations.dtype).eps)[:, None]
    return dense(pw.subtract(step.x, model.mean_), weight)


def _impute(model: Any, step: EstimatorStep) -> Tracer:
    marker, fills = model.missing_values, to_dense(model.statistics_)
    is_number = isinstance(marker, int | float | np.number) and not np.isnan(marker)

    def is_missing(x: Tracer) -> Tracer:
        return pw.equal(x, float(marker)) if is_number else pw.isnan(x)

    kept = np.flatnonzero(~np.isnan(fills))  # a column with no value in training is dropped
    x = pick_columns(step.x, kept)
    parts = [pw.where(is_missing(x), fills[kept], x)]
    if model.add_indicator and len(model.indicator_.features_):
        parts.append(pw.as_real(is_missing(take(step.x, model.indicator_.features_, 1))))
    return join_columns(parts)


def _polynomial(model: Any, step: EstimatorStep) -> Tracer:
    """Multiply the factors of all terms at once. A term of lower degree is padded with ones."""
    count, powers = step.x.shape[1], model.powers_
    factors = np.full((len(powers), max(powers.sum(1).max(), 1)), count)
    for term, each in zip(factors, powers, strict=True):
        term[: each.sum()] = np.arange(count).repeat(each)
    padded = concatenate([step.x, np.ones((1, 1))], 1)
    return reduce(pw.multiply, (take(padded, columns, 1) for columns in factors.T))


def _one_hot(model: Any, step: EstimatorStep) -> Tracer:
    if any(each is not None for each in getattr(model, "infrequent_categories_", ())):
        raise Unsupported("groups rare categories", "leave out min_frequency and max_categories")
    columns, values = [], []
    for column, categories in enumerate(model.categories_):
        if categories.dtype.kind not in "biuf" or np.isnan(categories).any():
            help = "number the categories, and impute any that are missing, before this step"
            raise Unsupported("has categories that are not numbers", help)
        dropped = None if model.drop_idx_ is None else model.drop_idx_[column]
        kept = categories if dropped is None else np.delete(categories, dropped)
        columns += [column] * len(kept)
        values += kept.tolist()
    return pw.as_real(pw.equal(take(step.x, columns, 1), np.array(values, np.float64)))


def _function(model: Any, step: EstimatorStep) -> Tracer:
    """Trace the user's function as `fpgaexpr.trace` does any NumPy function."""
    if model.func is None:
        return step.x
    return Tracer.copy_of(as_tracer(model.func(Tensor.copy_of(step.x), **(model.kw_args or {}))))


def _project(model: Any, step: EstimatorStep) -> Tracer:
    return dense(step.x, to_dense(model.components_))


TRANSFORMERS: dict[str, Rule] = {
    "Pipeline": _pipeline,
    "ColumnTransformer": _column_transformer,
    "FeatureUnion": _feature_union,
    "StandardScaler": _scaler(
        lambda m, x: _standardise(x, m.mean_ if m.with_mean else None, m.scale_)
    ),
    "RobustScaler": _scaler(lambda m, x: _standardise(x, m.center_, m.scale_)),
    "MinMaxScaler": _scaler(_min_max),
    "MaxAbsScaler": _scaler(_max_abs),
    "PowerTransformer": lambda m, step: _power_transform(m, step.x),
    "Normalizer": lambda m, step: normalise(step.x, norm(step.x, 1, True, _NORM_ORDERS[m.norm])),
    "Binarizer": lambda m, step: pw.as_real(pw.greater(step.x, float(m.threshold))),
    "PCA": _pca,
    "IncrementalPCA": _pca,
    "TruncatedSVD": _project,
    "BaseRandomProjection": _project,
    "LinearDiscriminantAnalysis": lambda m, step: dense(
        pw.subtract(step.x, m.xbar_) if m.solver == "svd" else step.x,
        m.scalings_.T[: m._max_components],
    ),
    "SelectorMixin": lambda m, step: pick_columns(step.x, m.get_support(indices=True)),
    "SimpleImputer": _impute,
    "PolynomialFeatures": _polynomial,
    "OneHotEncoder": _one_hot,
    "FunctionTransformer": _function,
}
