"""Rewrites the configuration that Keras 2 saved, so that Keras 3 computes the same from it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...errors import Error
from ..values import Unsupported
from .backend import keras

# Settings that Keras 2 saved for layers which ignored them, and that Keras 3 refuses.
_IGNORED = {
    "DepthwiseConv": ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint"),
    "SeparableConv": ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint"),
    "Transpose": ("groups",),
    "MultiHeadAttention": ("query_shape", "key_shape", "value_shape"),
    "Embedding": ("input_length",),
    "BatchNormalization": ("fused", "renorm", "renorm_clipping", "renorm_momentum"),
    "SpatialDropout": ("trainable", "noise_shape"),
    "InputLayer": ("ragged",),
}
_CONVERT_IT = "convert the model to .tflite with TensorFlow, or to ONNX with tf2onnx"
_MODELS = ("Functional", "Model")
_RECURRENT = ("Bidirectional", "GRU", "LSTM", "RNN", "SimpleRNN")
_MERGING = (
    *("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract"),
    *("MultiHeadAttention", "TFOpLambda"),
)

# TensorFlow's functions that a model applied to its tensors directly, such as `x + y`.
_FUNCTIONS = {
    "__operators__.add": "add",
    "math.truediv": "divide",
    "concat": "concatenate",
    "math.reduce_max": "max",
    "math.reduce_mean": "mean",
    "math.reduce_min": "min",
    "math.reduce_sum": "sum",
    **{name: name for name in ("expand_dims", "squeeze", "stack")},
    **{f"nn.{name}": name for name in ("relu", "relu6", "softmax")},
    **{f"math.{name}": name for name in ("abs", "exp", "log", "sigmoid", "sqrt", "square", "tanh")},
    **{f"math.{n}": n for n in ("add", "subtract", "multiply", "divide", "maximum", "minimum")},
}


class TFOpLambda(keras.Layer):  # type: ignore[misc]
    """Keras 2's layer for a call of one of TensorFlow's functions, in terms of `keras.ops`."""

    def __init__(self, function: str, **settings: Any) -> None:
        super().__init__(**settings)
        self._allow_non_tensor_positional_args = True  # as in `2 - x`
        self._function = getattr(keras.ops, _FUNCTIONS[function])

    def call(self, x: Any, y: Any = None, axis: Any = None, keepdims: Any = None) -> Any:
        settings = {"axis": axis, "keepdims": keepdims}
        operands = [x] if y is None else [x, y]
        return self._function(*operands, **{k: v for k, v in settings.items() if v is not None})


def keras2_hard_sigmoid(x: Any) -> Any:
    """Return Keras 2's hard sigmoid. That of Keras 3 has the slope 1/6, under the same name."""
    return keras.ops.clip(x * 0.2 + 0.5, 0, 1)


OBJECTS = {"TFOpLambda": TFOpLambda, "keras2_hard_sigmoid": keras2_hard_sigmoid}


def upgrade(item: dict[str, Any]) -> dict[str, Any]:
    """Return the description of one object as Keras 3 would have written it."""
    kind, config = item["class_name"], item.get("config")
    if kind == "Sequential" and isinstance(config, list):
        config = {"name": "sequential", "layers": config}
    if not isinstance(config, dict):
        return item
    ignored = [key for part, keys in _IGNORED.items() if part in kind for key in keys]
    config = {key: value for key, value in config.items() if key not in ignored}
    if config.pop("time_major", False):
        raise Error(f"layer {config['name']!r} is time-major, which Keras 3 has dropped")
    if kind == "TFOpLambda" and config["function"] not in _FUNCTIONS:
        raise Error(
            f"layer {config['name']!r} calls tf.{config['function']}, which is not supported",
            help=_CONVERT_IT,
        )
    for key in ("activation", "recurrent_activation"):
        if config.get(key) == "hard_sigmoid":
            config[key] = {"class_name": "function", "config": "keras2_hard_sigmoid"}
    if isinstance(config.get("dtype"), dict):  # a policy of mixed precision
        config["dtype"] = "float32"
    if kind in ("GRU", "GRUCell"):
        config.setdefault("reset_after", False)
    if kind == "BatchNormalization" and isinstance(config["axis"], list):
        (config["axis"],) = config["axis"]
    if (shape := config.pop("batch_input_shape", None)) and kind == "InputLayer":
        config["batch_shape"] = shape
    if kind == "Sequential":
        built_for = (item.get("build_config") or {}).get(
            "input_shape", config.get("build_input_shape")
        )
        config |= _with_input_layer(config["layers"], built_for)
    if kind in _MODELS:
        kinds = {layer["name"]: layer["class_name"] for layer in config["layers"]}
        nested = {name for name in kinds if kinds[name] in (*_MODELS, "Sequential")}
        config["layers"] = [_upgrade_calls(layer, nested) for layer in config["layers"]]
        # Among the outputs alone, Keras 3 still counts the calls of a functional model from 1.
        sequential = {name for name in nested if kinds[name] == "Sequential"}
        config["output_layers"] = _renumber(config["output_layers"], sequential)
    item = {**item, "config": config, "build_config": None}  # a layer is built when it is called
    if kind in (*_MODELS, "Sequential", "TFOpLambda"):  # whose modules have moved
        item = {key: item[key] for key in item if key not in ("module", "registered_name")}
    return item


def restore_masking(layers: Iterable[Any]) -> None:
    """Make a loaded model pass masks on as it did in Keras 2, or refuse where it cannot."""

    def refuse_mask(inputs: Any, mask: Any = None) -> None:
        if any(part is not None for part in keras.tree.flatten(mask)):
            raise Unsupported(
                "gets a padding mask, which Keras 2 and Keras 3 treat differently there",
                _CONVERT_IT,
            )

    for layer in layers:
        kind = type(layer).__name__
        if kind in (*_RECURRENT, *_MERGING, "TimeDistributed"):
            layer.supports_masking = True
        if kind in _MERGING:
            layer.compute_mask = refuse_mask


def _with_input_layer(layers: list[Any], built_for: Any) -> dict[str, Any]:
    """Return a sequential model's settings, with the input that older versions left implicit."""
    first = layers[0]["config"]
    shape = first.get("batch_input_shape", built_for)
    if shape and layers[0]["class_name"] != "InputLayer":
        config = {"name": f"{first['name']}_input", "batch_input_shape": shape, "dtype": "float32"}
        layers = [{"class_name": "InputLayer", "config": config}, *layers]
    return {"layers": layers, "build_input_shape": shape}


def _is_reference(item: Any) -> bool:
    """Return whether a list is `[layer, call, output]`, by which Keras 2 names a tensor."""
    return isinstance(item, list) and [*map(type, item[:3])] == [str, int, int]


def _renumber(item: Any, nested: set[str]) -> Any:
    """Return references to tensors, with the calls of the `nested` models counted from 0.

    Keras 2 counted a nested model's own graph as its first call.
    """
    if _is_reference(item):
        return [item[0], max(item[1] - 1, 0) if item[0] in nested else item[1], item[2]]
    if isinstance(item, dict):
        return {key: _renumber(part, nested) for key, part in item.items()}
    return [_renumber(part, nested) for part in item]


def _upgrade_calls(layer: dict[str, Any], nested: set[str]) -> dict[str, Any]:
    """Rewrite a layer's calls, since Keras 3 finds no tensors among Keras 2's keyword arguments."""

    def argument(item: Any) -> Any:
        if not _is_reference(item):
            return list(map(argument, item)) if isinstance(item, list) else item
        if item[0] == "_CONSTANT_VALUE":
            return item[2]
        history = _renumber(item, nested)
        config = {"shape": [], "dtype": "float32", "keras_history": history}
        return {"class_name": "__keras_tensor__", "config": config}

    calls = []
    for node in layer["inbound_nodes"]:
        tensors = [node] if isinstance(node[0], str) else node
        operands = [x[2] if x[0] == "_CONSTANT_VALUE" else argument(x) for x in tensors]
        keywords = tensors[0][3] if len(tensors[0]) > 3 else {}
        kwargs = {key: argument(value) for key, value in keywords.items() if key != "name"}
        if len(operands) > 1 and layer["class_name"] in _RECURRENT:
            kwargs["initial_state"], operands = operands[1:], operands[:1]
        calls.append({"args": [operands[0] if len(operands) == 1 else operands], "kwargs": kwargs})
    return {**layer, "inbound_nodes": calls}
