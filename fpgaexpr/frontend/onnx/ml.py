"""The table of ONNX-ML's operators, in which scikit-learn and boosted trees are exported.

Where the standard is silent, as on a binary classifier with one score, this follows onnxruntime.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper

from ...ir import Array
from ..layers import classifiers, trees
from ..layers import pointwise as pw
from ..layers.activations import sigmoid
from ..layers.movement import take, unsqueeze
from ..layers.reductions import any_true, argmax, largest, norm, total
from ..layers.softmax import softmax
from ..tracer import Tracer
from ..values import Unsupported
from .ml_trees import FLOAT_TYPE, listed_trees, numbered_trees, numbers
from .node import OnnxNode, Operator

ML_DOMAIN = "ai.onnx.ml"

_POST_TRANSFORMS: dict[str, Callable[[Tracer], Tracer]] = {
    "NONE": lambda x: x,
    "SOFTMAX": lambda x: softmax(x, 1),
    "LOGISTIC": sigmoid,
}
_NORMS: dict[str, Callable[[Tracer], Tracer]] = {
    "MAX": lambda x: largest(x, -1, True),
    "L1": lambda x: norm(x, -1, True, 1),
    "L2": lambda x: norm(x, -1, True),
}
_KERNELS = {name.upper(): name for name in ("linear", "poly", "rbf", "sigmoid")}
# The settings that opset 5 gives by number.
_NUMBERED = {
    "aggregate_function": ("SUM", ["AVERAGE", "SUM", "MIN", "MAX"]),
    "post_transform": ("NONE", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]),
}


def ml_operators(model: onnx.ModelProto) -> dict[str, Operator]:
    """Return the table, with each node told in which floats the model takes its inputs."""
    types = {info.type.tensor_type.elem_type for info in model.graph.input}
    setting = {FLOAT_TYPE: np.float64 if TensorProto.DOUBLE in types else np.float32}

    def informed(operator: Operator) -> Operator:
        return lambda node: operator(replace(node, attributes=node.attributes | setting))

    return {name: informed(operator) for name, operator in ML.items()}


def number_classes(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a classifier rewritten so that all its outputs are tensors of numbers.

    A ZipMap's output becomes the tensor of scores that it was to label, and a class that is a text
    becomes its position among the classes. onnxruntime then gives the same outputs as a design.
    """
    if all(node.domain != ML_DOMAIN for node in model.graph.node):
        return model
    model = deepcopy(model)
    graph, is_numbered = model.graph, False
    maps: set[str] = set()
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in (node for node in graph.node if node.domain == ML_DOMAIN):
        if node.op_type == "ZipMap":
            maps.update(node.output)
            node.op_type = "Scaler"  # which is in the same domain, and here changes nothing
            del node.attribute[:]
            node.attribute.extend(map(helper.make_attribute, ["offset", "scale"], [[0.0], [1.0]]))
        for labels in (a for a in node.attribute if a.name == "classlabels_strings" and a.strings):
            name = "classlabels_int64s" if node.op_type.startswith("Tree") else "classlabels_ints"
            labels.CopyFrom(helper.make_attribute(name, range(len(labels.strings))))
            is_numbered = True
        classes = tensors.get(next(iter(node.input), ""))
        if node.op_type == "ArrayFeatureExtractor" and classes and classes.string_data:
            positions = np.arange(len(classes.string_data))
            classes.CopyFrom(onnx.numpy_helper.from_array(positions, classes.name))
            is_numbered = True
    for node in graph.node:
        if node.op_type == "Identity" and maps.intersection(node.input):
            maps.update(node.output)
        for to in (a for a in node.attribute if is_numbered and a.name == "to"):
            to.i = TensorProto.INT64 if to.i == TensorProto.STRING else to.i
    for info in (*graph.output, *graph.value_info):
        if info.name in maps:
            info.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
        elif is_numbered and info.type.tensor_type.elem_type == TensorProto.STRING:
            info.type.tensor_type.elem_type = TensorProto.INT64
    return model


def runtime_tolerance(model: onnx.ModelProto) -> float:
    """Return how far onnxruntime's probabilities may lie from those that the model defines."""
    settings = (a for node in model.graph.node if node.domain == ML_DOMAIN for a in node.attribute)
    is_coupled = any(each.name == "prob_a" and each.floats for each in settings)
    return classifiers.COUPLING_TOLERANCE if is_coupled else 0.0


def _rows(node: OnnxNode) -> Tracer:
    """Return the node's features as a matrix of reals. A vector is one row."""
    x = node[0]
    return pw.as_real(x if x.ndim == 2 else x.reshape(1, *x.shape))


def _post_transform(node: OnnxNode, scores: Tracer) -> Tracer:
    transformed: Tracer = node.choice("post_transform", "NONE", _POST_TRANSFORMS)(scores)
    return transformed


def _regression(node: OnnxNode, values: Tracer) -> Tracer:
    """Finish a regressor. Runtimes disagree on whether one that has a lone target transforms it."""
    if values.shape[1] == 1:
        node.choice("post_transform", "NONE", {"NONE": None})
    return _post_transform(node, values)


def _classes(node: OnnxNode) -> Array:
    return np.array(node.get("classlabels_ints") or node.need("classlabels_int64s"), np.int64)


def _classify(node: OnnxNode, scores: Tracer) -> list[Tracer]:
    """Return the label of the largest score, and the transformed scores."""
    return [classifiers.label_at(_classes(node), argmax(scores, 1)), _post_transform(node, scores)]


def _for_both_classes(node: OnnxNode, score: Tracer, is_probability: bool) -> Tracer:
    """Return the two columns that a binary classifier's lone score stands for."""
    columns = classifiers.both_signs(score)
    if node.get("post_transform") == "LOGISTIC":
        return sigmoid(columns)
    node.choice("post_transform", "NONE", _POST_TRANSFORMS)  # a softmax is left out
    return pw.add(columns, np.array([1.0, 0.0])) if is_probability else columns


def _scaler(node: OnnxNode) -> Tracer:
    x, offset, scale = pw.as_real(node[0]), numbers(node, "offset"), numbers(node, "scale")
    if not offset.any() and np.all(scale == 1):
        return x
    scaled = pw.multiply(pw.subtract(x, offset), scale)
    if x.ndim != 2 or np.any(scale <= 0):
        return scaled

    def transform(rows: Array) -> Array:
        return np.asarray((rows - offset.astype(rows.dtype)) * scale.astype(rows.dtype), np.float32)

    return trees.mark_rescaled(scaled, x, transform, node.need(FLOAT_TYPE))


def _normalizer(node: OnnxNode) -> Tracer:
    x = pw.as_real(node[0])
    return classifiers.normalise(x, node.choice("norm", "MAX", _NORMS)(x))


def _imputer(node: OnnxNode) -> Tracer:
    x = node[0]
    if node.get("imputed_value_int64s"):
        marker, fills = node.get("replaced_value_int64", 0), node.get("imputed_value_int64s")
    else:
        marker, fills = node.get("replaced_value_float", 0.0), node.need("imputed_value_floats")
    return pw.where(pw.isnan(x) if np.isnan(marker) else pw.equal(x, marker), np.array(fills), x)


def _extract_features(node: OnnxNode) -> Tracer:
    x, positions = node[0], node[1].reshape(-1)
    if positions.is_constant and x.ndim == 2:
        return trees.pick_columns(x, positions.value)
    if positions.is_constant:
        picked = take(x, positions.value, x.ndim - 1)
    elif x.is_constant and x.ndim == 1:
        picked = classifiers.label_at(x.value, positions)
    else:
        raise Unsupported("picks computed values at computed positions", "use Gather")
    return picked.reshape(1, -1) if x.ndim == 1 else picked


def _one_hot(node: OnnxNode) -> Tracer:
    x = pw.cast(node[0], np.int64)
    return pw.as_real(pw.equal(unsqueeze(x, [x.ndim]), np.array(node.need("cats_int64s"))))


def _label_encoder(node: OnnxNode) -> Tracer:
    def listed(stem: str, suffixes: tuple[str, ...]) -> Array | None:
        found = (node.get(f"{stem}_{suffix}") for suffix in (*suffixes, "tensor"))
        return next((np.asarray(each) for each in found if each is not None), None)

    keys, values = (listed(stem, ("int64s", "floats")) for stem in ("keys", "values"))
    if keys is None or values is None:
        raise Unsupported("encodes text", "number the categories before the model")
    is_real = values.dtype.kind == "f"
    default = listed("default", ("float" if is_real else "int64",))
    x = unsqueeze(node[0], [node[0].ndim])
    matches = pw.equal(x, keys)
    otherwise = (-0.0 if is_real else -1) if default is None else default.item()
    return pw.where(any_true(matches, -1), total(pw.multiply(matches, values), -1), otherwise)


def _linear(node: OnnxNode) -> Tracer:
    x = _rows(node)
    weight = numbers(node, "coefficients").reshape(-1, x.shape[1])
    return classifiers.dense(x, weight, node.get("intercepts") or None)


def _linear_classifier(node: OnnxNode) -> list[Tracer]:
    scores = _linear(node)
    if scores.shape[1] > 1:
        return _classify(node, scores)
    label = classifiers.label_at(_classes(node), pw.greater(scores.reshape(-1), 0.0))
    return [label, _for_both_classes(node, scores, is_probability=True)]


def _support_vectors(node: OnnxNode, x: Tracer) -> classifiers.SupportVectors:
    vectors = numbers(node, "support_vectors").reshape(-1, x.shape[1])
    kernel = node.choice("kernel_type", "LINEAR", _KERNELS)
    return classifiers.SupportVectors(vectors, kernel, *(node.get("kernel_params") or [0.0] * 3))


def _svm_regressor(node: OnnxNode) -> Tracer:
    x, weight, rho = _rows(node), numbers(node, "coefficients")[None], numbers(node, "rho")
    if node.get("n_supports"):
        score = _support_vectors(node, x).scores(x, weight, rho)
    else:
        score = classifiers.dense(x, weight, rho)
    score = _regression(node, score)
    return pw.where(pw.greater(score, 0.0), 1.0, -1.0) if node.get("one_class") else score


def _svm_classifier(node: OnnxNode) -> list[Tracer]:
    x, classes, counts = _rows(node), _classes(node), node.get("vectors_per_class")
    if not counts:
        raise Unsupported("has no support vectors", "export it as a LinearClassifier")
    dual = numbers(node, "coefficients").reshape(len(classes) - 1, sum(counts))
    coefficients = classifiers.pair_coefficients(dual, counts)
    scores = _support_vectors(node, x).scores(x, coefficients, numbers(node, "rho"))
    label = classifiers.label_at(classes, argmax(classifiers.count_votes(scores, len(classes)), 1))
    if node.get("prob_a"):
        platt = numbers(node, "prob_a"), numbers(node, "prob_b")
        scores = classifiers.couple_pairs(scores, *platt, len(classes))
    elif len(classes) == 2:
        scores = classifiers.both_signs(_regression(node, scores))
    return [label, _post_transform(node, scores)]


def _aggregate(node: OnnxNode, nodes: trees.TreeNodes) -> Tracer:
    """Return the sum or the mean of the trees, plus any base values."""
    divisors = {"SUM": 1.0, "AVERAGE": float(len(nodes.roots))}
    divisor = node.choice("aggregate_function", "SUM", divisors)
    values, base = (
        pw.divide(trees.sum_trees(_rows(node), nodes), divisor),
        numbers(node, "base_values", ()),
    )
    return pw.add(values, base) if base.size else values


def _tree_regressor(node: OnnxNode) -> Tracer:
    return _regression(node, _aggregate(node, listed_trees(node, "target", node.need("n_targets"))))


def _tree_ensemble(node: OnnxNode) -> Tracer:
    named = {
        key: names[node.get(key)] if key in node.attributes else default
        for key, (default, names) in _NUMBERED.items()
    }
    node = replace(node, attributes=node.attributes | named)
    return _regression(node, _aggregate(node, numbered_trees(node)))


def _tree_classifier(node: OnnxNode) -> list[Tracer]:
    classes = _classes(node)
    if len(classes) != 2 or len(set(node.need("class_ids"))) > 1:
        return _classify(node, _aggregate(node, listed_trees(node, "class", len(classes))))
    # One score stands for both classes: a probability if no leaf is negative, and else a logit.
    if any(node.need("class_ids")) or numbers(node, "base_values", ()).size > 1:
        raise Unsupported("has a lone score that runtimes read differently", "give it to class 0")
    nodes = listed_trees(node, "class", 1)
    score, is_probability = _aggregate(node, nodes), nodes.values.min() >= 0
    position = pw.greater(score.reshape(-1), 0.5 if is_probability else 0.0)
    return [classifiers.label_at(classes, position), _for_both_classes(node, score, is_probability)]


ML: dict[str, Operator] = {
    "ArrayFeatureExtractor": _extract_features,
    "Binarizer": lambda node: pw.as_real(pw.greater(node[0], node.get("threshold", 0.0))),
    "FeatureVectorizer": lambda node: trees.join_columns(
        [pw.as_real(x.reshape(len(x), -1)) for x in node.tensors]
    ),
    "Imputer": _imputer,
    "LabelEncoder": _label_encoder,
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": lambda node: _regression(node, _linear(node)),
    "Normalizer": _normalizer,
    "OneHotEncoder": _one_hot,
    "SVMClassifier": _svm_classifier,
    "SVMRegressor": _svm_regressor,
    "Scaler": _scaler,
    "TreeEnsemble": _tree_ensemble,
    "TreeEnsembleClassifier": _tree_classifier,
    "TreeEnsembleRegressor": _tree_regressor,
    "ZipMap": lambda node: node[0],  # where `number_classes` has not replaced it: in a subgraph
}
