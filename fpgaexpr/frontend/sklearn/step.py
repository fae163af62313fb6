"""One fitted estimator as the tables see it, and what they may make of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ir import Array
from ..layers import pointwise as pw
from ..layers.activations import sigmoid
from ..layers.classifiers import both_signs
from ..layers.reductions import argmax
from ..layers.softmax import softmax
from ..tracer import Tracer


@dataclass(frozen=True, eq=False)
class Classified:
    """What a classifier gives for one row."""

    position: Tracer  # of the predicted class in `classes_`
    probabilities: Tracer | None = None  # as `predict_proba` gives them
    scores: Tracer | None = None  # as `decision_function` gives them, with one column for 2 classes
    tolerance: float = 0.0  # by which the estimator's own probabilities are approximate

    @staticmethod
    def by_probabilities(probabilities: Tracer) -> Classified:
        return Classified(argmax(probabilities, 1), probabilities)

    @staticmethod
    def by_scores(scores: Tracer, probabilities: Tracer | None = None) -> Classified:
        """Predict the class with the largest score, or with one column the second if it is > 0."""
        is_binary = scores.shape[1] == 1
        position = pw.greater(scores.reshape(1), 0.0) if is_binary else argmax(scores, 1)
        return Classified(position, probabilities, scores)

    @staticmethod
    def by_logits(logits: Tracer) -> Classified:
        """Predict by scores whose softmax, or with one column whose sigmoid, is the probability."""
        is_binary = logits.shape[1] == 1
        probabilities = sigmoid(both_signs(logits)) if is_binary else softmax(logits, 1)
        return Classified.by_scores(logits, probabilities)


Result = Tracer | Classified  # a transformer's features, or a regressor's targets, are a matrix


@dataclass(frozen=True, eq=False)
class EstimatorStep:
    """An estimator's place in the model: its input, and the means to trace its parts."""

    x: Tracer  # one row of features, as a matrix
    dtype: np.dtype[Any]  # in which the user's data reaches the estimator
    # Traces a part, given its features, its name and whether it ends the model.
    trace: Callable[[Any, Tracer, str, bool], Result]
    is_final: bool  # whether this estimator ends the model, and so predicts if it can

    def transform(self, part: Any, x: Tracer, name: str) -> Tracer:
        """Return the features that a transformer among the estimator's parts gives."""
        result = self.trace(part, x, name, False)
        assert isinstance(result, Tracer)
        return result


Rule = Callable[[Any, EstimatorStep], Result]


def to_dense(values: Any) -> Array:
    """Return a fitted attribute, which may be a sparse matrix, as an array of float64."""
    return np.asarray(values.toarray() if hasattr(values, "toarray") else values, np.float64)
