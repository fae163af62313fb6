"""The table of scikit-learn's classifiers and regressors, apart from those made of trees."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from ..layers import pointwise as pw
from ..layers.activations import relu, sigmoid
from ..layers.classifiers import (
    COUPLING_TOLERANCE,
    SupportVectors,
    as_shares,
    both_signs,
    count_votes,
    couple_pairs,
    dense,
    pair_coefficients,
    pair_signs,
)
from ..layers.movement import concatenate, take
from ..layers.reductions import argmax, total
from ..layers.softmax import softmax
from ..tracer import Tracer
from ..values import Unsupported
from .step import Classified, EstimatorStep, Result, Rule, to_dense

# The activations of an MLP, and the inverses of the link functions of other models.
ACTIVATIONS: dict[str, Callable[[Tracer], Tracer]] = {
    "identity": lambda x: x,
    "relu": relu,
    "tanh": pw.tanh,
    "logistic": sigmoid,
    "exp": pw.exp,
}
_LINKS = {"IdentityLink": "identity", "LogLink": "exp", "LogitLink": "logistic"}


def undo_link(loss: Any, raw: Tracer) -> Tracer:
    """Return the prediction for a regressor's raw value, given its fitted loss."""
    return ACTIVATIONS[_LINKS[type(loss.link).__name__]](raw)


def require_one_label(has_several: bool) -> None:
    if has_several:
        raise Unsupported("predicts several labels for a row", "fit a classifier for each label")


def _linear(model: Any, step: EstimatorStep) -> Tracer:
    return dense(step.x, np.atleast_2d(to_dense(model.coef_)), model.intercept_)


def _linear_classifier(model: Any, step: EstimatorStep) -> Classified:
    binariser = getattr(model, "_label_binarizer", None)
    require_one_label(binariser is not None and binariser.y_type_.startswith("multilabel"))
    return Classified.by_scores(_linear(model, step))


def _one_against_rest(scores: Tracer) -> Classified:
    """Predict by scores whose sigmoids, scaled to add up to 1, are the probabilities."""
    if scores.shape[1] == 1:
        return Classified.by_logits(scores)
    return Classified.by_scores(scores, as_shares(sigmoid(scores)))


def _logistic(model: Any, step: EstimatorStep) -> Classified:
    scores, scheme = _linear(model, step), getattr(model, "multi_class", None)
    if scheme == "multinomial" and scores.shape[1] == 1:  # until scikit-learn 1.8
        return Classified.by_scores(scores, softmax(both_signs(scores), 1))
    if scheme == "ovr" or model.solver == "liblinear":
        return _one_against_rest(scores)
    return Classified.by_logits(scores)


def _sgd_classifier(model: Any, step: EstimatorStep) -> Classified:
    scores = _linear(model, step)
    if model.loss != "modified_huber":
        return (_one_against_rest if model.loss == "log_loss" else Classified.by_scores)(scores)
    each = both_signs(scores) if scores.shape[1] == 1 else scores
    shares = pw.add(pw.clip(each, -1.0, 1.0), 1.0)
    is_undecided = pw.equal(total(shares, 1, True), 0.0)
    return Classified.by_scores(scores, as_shares(pw.where(is_undecided, 1.0, shares)))


def _mlp(model: Any, step: EstimatorStep) -> Tracer:
    """Return the last layer of a multi-layer perceptron, before its activation."""
    x = step.x
    for layer, (weight, bias) in enumerate(zip(model.coefs_, model.intercepts_, strict=True)):
        x = dense(ACTIVATIONS[model.activation](x) if layer else x, weight.T, bias, f"layer{layer}")
    return x


def _mlp_classifier(model: Any, step: EstimatorStep) -> Classified:
    require_one_label(model.out_activation_ != "softmax" and model.n_outputs_ > 1)
    found = Classified.by_logits(_mlp(model, step))
    return Classified(found.position, found.probabilities)  # it has no `decision_function`


def _support_vectors(model: Any) -> SupportVectors:
    if model.kernel not in ("linear", "poly", "rbf", "sigmoid"):
        raise Unsupported("has a kernel of its own", "use linear, poly, rbf or sigmoid")
    vectors = to_dense(model.support_vectors_)
    return SupportVectors(vectors, model.kernel, model._gamma, model.coef0, model.degree)


def _svr(model: Any, step: EstimatorStep) -> Tracer:
    return _support_vectors(model).scores(step.x, to_dense(model.dual_coef_), model.intercept_)


def _svc(model: Any, step: EstimatorStep) -> Classified:
    """Trace libsvm's classifier, in which each pair of classes has a score and casts a vote."""
    classes, probabilities = len(model.classes_), None
    sign = -1.0 if classes == 2 else 1.0  # scikit-learn turns a lone score round
    coefficients = pair_coefficients(to_dense(model.dual_coef_), model.n_support_)
    pairs = _support_vectors(model).scores(step.x, coefficients, model.intercept_)
    if hasattr(model, "predict_proba"):
        probabilities = couple_pairs(pairs, sign * model._probA, model._probB, classes)
    tolerance = 0.0 if probabilities is None else COUPLING_TOLERANCE
    if classes == 2:
        return Classified(pw.greater_equal(pairs.reshape(1), 0.0), probabilities, pairs, tolerance)
    votes, scores = count_votes(pairs, classes), pairs
    if model.decision_function_shape == "ovr":
        margins = dense(pairs, pair_signs(classes), role="margins")
        tie_breaks = pw.divide(margins, pw.multiply(pw.add(pw.absolute(margins), 1.0), 3.0))
        scores = pw.add(votes, tie_breaks)
    return Classified(
        argmax(scores if model.break_ties else votes, 1), probabilities, scores, tolerance
    )


def _by_log_likelihoods(likelihoods: Tracer) -> Classified:
    return Classified(argmax(likelihoods, 1), softmax(likelihoods, 1))


def _gaussian_bayes(model: Any, step: EstimatorStep) -> Classified:
    offsets = pw.subtract(step.x.reshape(1, 1, -1), model.theta_)
    distances = total(pw.square(pw.multiply(offsets, (2 * model.var_) ** -0.5)), 2)
    constants = np.log(model.class_prior_) - np.log(2 * np.pi * model.var_).sum(1) / 2
    return _by_log_likelihoods(pw.subtract(constants, distances))


def _bernoulli_bayes(model: Any, step: EstimatorStep) -> Classified:
    x = step.x if model.binarize is None else pw.greater(step.x, float(model.binarize))
    absent = np.log1p(-np.exp(model.feature_log_prob_))
    bias = model.class_log_prior_ + absent.sum(1)
    return _by_log_likelihoods(dense(x, model.feature_log_prob_ - absent, bias))


def _quadratic_discriminant(model: Any, step: EstimatorStep) -> Classified:
    distances = []
    for mean, rotation, scaling in zip(
        model.means_, model.rotations_, model.scalings_, strict=True
    ):
        whitened = dense(pw.subtract(step.x, mean), (rotation * (2 * scaling) ** -0.5).T)
        distances.append(total(pw.square(whitened), 1, True))
    constants = np.log(model.priors_) - np.array([np.log(s).sum() for s in model.scalings_]) / 2
    scores = pw.subtract(constants, concatenate(distances, 1))
    return Classified.by_logits(dense(scores, [[-1, 1]]) if len(distances) == 2 else scores)


def _calibrated(model: Any, step: EstimatorStep) -> Classified:
    """Average the folds of a `CalibratedClassifierCV`, each a classifier and a sigmoid a class."""
    if model.method != "sigmoid":
        raise Unsupported(f"calibrates by the method {model.method!r}", 'use method="sigmoid"')
    folds = []
    for fold in model.calibrated_classifiers_:
        found = step.trace(fold.estimator, step.x, "", True)
        assert isinstance(found, Classified)
        scores = found.scores if hasattr(fold.estimator, "decision_function") else None
        if scores is None:
            assert found.probabilities is not None
            is_binary = len(model.classes_) == 2
            scores = take(found.probabilities, [1], 1) if is_binary else found.probabilities
        slopes, offsets = np.array([(each.a_, each.b_) for each in fold.calibrators]).T
        folds.append(
            _one_against_rest(pw.add(pw.multiply(scores, -slopes), -offsets)).probabilities
        )
    return Classified.by_probabilities(pw.divide(reduce(pw.add, folds), float(len(folds))))


def _several_targets(model: Any, step: EstimatorStep) -> Result:
    targets = [
        step.trace(each, step.x, f"target{n}", True) for n, each in enumerate(model.estimators_)
    ]
    return concatenate([each for each in targets if isinstance(each, Tracer)], 1)


PREDICTORS: dict[str, Rule] = {
    "LinearModel": _linear,
    "BaseSGDRegressor": _linear,
    "_GeneralizedLinearRegressor": lambda m, step: undo_link(m._base_loss, _linear(m, step)),
    "LinearClassifierMixin": _linear_classifier,
    "LogisticRegression": _logistic,
    "SGDClassifier": _sgd_classifier,
    "LinearDiscriminantAnalysis": lambda m, step: Classified.by_logits(_linear(m, step)),
    "QuadraticDiscriminantAnalysis": _quadratic_discriminant,
    "MLPClassifier": _mlp_classifier,
    "MLPRegressor": lambda m, step: ACTIVATIONS[m.out_activation_](_mlp(m, step)),
    "SVC": _svc,
    "NuSVC": _svc,
    "SVR": _svr,
    "NuSVR": _svr,
    "GaussianNB": _gaussian_bayes,
    "BernoulliNB": _bernoulli_bayes,
    "MultinomialNB": lambda m, step: _by_log_likelihoods(
        dense(step.x, m.feature_log_prob_, m.class_log_prior_)
    ),
    "ComplementNB": lambda m, step: _by_log_likelihoods(dense(step.x, m.feature_log_prob_)),
    "CalibratedClassifierCV": _calibrated,
    "MultiOutputRegressor": _several_targets,
}
