"""Checks the configuration in a Keras file, before Keras builds anything from it.

A configuration names classes and functions, which Keras imports and calls. Only these may appear:
those that the tables list, Keras's activations, HGQ's, and those that the user's own program has
registered. What only training needs is dropped, whatever it names.
"""

from __future__ import annotations

import inspect
import math
import re
from importlib import import_module
from pathlib import Path
from typing import Any

from ...errors import Error
from ..tracer import MOST_ELEMENTS
from . import version2
from .backend import keras
from .operations import OPERATIONS
from .operators import LAYERS
from .sequences import GATES

_MODELS = {"Functional", "Model", "Sequential"}
_VALUES = {
    f"__{kind}__" for kind in ("ellipsis", "keras_tensor", "numpy", "slice", "tensor", "tuple")
}
_POLICIES = {"DTypePolicy", "FloatDTypePolicy"}
_KNOWN = {*LAYERS, *GATES, *OPERATIONS, *_MODELS, *_POLICIES, "InputLayer", "Constant"}
_KNOWN.add("GroupQueryAttention")  # as files spell the class GroupedQueryAttention
_KERAS_MODULE = re.compile(r"keras(\.\w+)*")
_FOR_TRAINING = re.compile(r".*_(regularizer|constraint)|compile_config|lora_rank")
_PLACEHOLDER = "PlaceholderInitializer"
_SPARE_WEIGHTS = 1 << 16  # that a model may declare beyond twice those that its file holds

_LOAD_IT_YOURSELF = (
    "if you trust the file, open it with keras.saving.load_model and pass the model to "
    "fpgaexpr.trace; on the command line, return it from FILE.py:FUNCTION"
)
_FROM_QKERAS = "convert a QKeras model to QONNX, as docs/from-hls4ml.md shows"


def _module_of(kind: str) -> str:
    """Return the module of one of Keras's classes, which HDF5 files leave out."""
    if kind == "Functional":
        return "keras.src.models.functional"
    return "keras.layers" if hasattr(keras.layers, kind) else "keras"


class ConfigChecker:
    """Makes the configuration of one file safe to load."""

    def __init__(self, path: Path, version: str, stored_weights: int) -> None:
        self._path, self.major_version = path, int(version.partition(".")[0])
        if self.major_version < 2:
            raise Error(f"{path} is from Keras {version}", "load and save it with Keras 2")
        self._stored, self._declared = stored_weights, 0
        self.objects = {_PLACEHOLDER: self._placeholder_class(), **version2.OBJECTS}

    def require_stored_weights(self) -> None:
        """Refuse a model that has asked for far more weights than its file holds."""
        if self._declared > 2 * self._stored + _SPARE_WEIGHTS:
            raise Error(
                f"{self._path} is damaged: its layers need at least {self._declared:,} weights, "
                f"and it holds {self._stored:,}",
                help="save the model again",
            )

    def _placeholder_class(self) -> type:
        """Return an initialiser of zeros, which counts the weights before it allocates them."""

        def allocate(_: Any, shape: Any, dtype: Any = None) -> Any:
            self._declared += math.prod(shape)
            self.require_stored_weights()
            return keras.ops.zeros(shape, dtype)

        methods = {"__call__": allocate, "get_config": lambda _: {}}
        return type(_PLACEHOLDER, (keras.initializers.Initializer,), methods)

    def clean(self, item: Any, layer: str = "") -> Any:
        """Return a copy of part of a configuration that is safe to load, or refuse it."""
        if isinstance(item, list):
            return [self.clean(part, layer) for part in item]
        if not isinstance(item, dict):
            return item
        item = {key: None if _FOR_TRAINING.fullmatch(key) else part for key, part in item.items()}
        if item.get("class_name") == "__tuple__" and "items" in item:  # as HDF5 files have it
            return self.clean(item["items"], layer)
        if "class_name" in item:
            if isinstance(item.get("config"), dict):
                layer = str(item["config"].get("name", layer))
            item = version2.upgrade(item) if self.major_version == 2 else item
            self._require_known(item, layer)
            item.setdefault("module", _module_of(item["class_name"]))
            if item["class_name"] == "Sequential" and not item.get("build_config"):
                shape = item["config"].get("build_input_shape")  # where HDF5 files keep it
                item["build_config"] = shape and {"input_shape": shape}
        for key in item.keys() & {"batch_shape", "input_shape"}:
            self._require_shape(item[key], layer)
        initialisers = self._initialisers_of(item)
        if initialisers:
            item["config"] = {k: v for k, v in item["config"].items() if k not in initialisers}
        cleaned = {key: self.clean(part, layer) for key, part in item.items()}
        for name in initialisers:
            cleaned["config"][name] = {"class_name": _PLACEHOLDER, "config": {}, "module": "keras"}
        return cleaned

    def _initialisers_of(self, item: dict[str, Any]) -> list[str]:
        """Return the names of the settings that give a layer's weights their first values."""
        if "class_name" not in item or not isinstance(item.get("config"), dict):
            return []
        names = list(item["config"])
        if item["class_name"] in LAYERS and hasattr(keras.layers, item["class_name"]):
            names += inspect.signature(getattr(keras.layers, item["class_name"])).parameters
        return [name for name in names if name.endswith("_initializer")]

    def _require_shape(self, shape: Any, layer: str) -> None:
        """Refuse an enormous input, for which some layers would allocate statistics or states."""
        sizes = [n for n in shape if isinstance(n, int)] if isinstance(shape, list) else []
        if math.prod(sizes) > MOST_ELEMENTS:
            raise Error(
                f"{self._path}: layer {layer!r} takes the shape {shape}, past the limit of "
                f"{MOST_ELEMENTS:,} elements"
            )

    def _require_known(self, item: dict[str, Any], layer: str) -> None:
        """Refuse a class or a function that is not known to be safe."""
        kind, module = item["class_name"], item.get("module")
        name = item["config"] if kind == "function" else item.get("registered_name") or kind
        place = f"{self._path}: layer {layer!r}"
        if kind in ("Lambda", "__lambda__"):
            raise Error(f"{place} holds Python code, which loading would run", _LOAD_IT_YOURSELF)
        if str(name).startswith("hgq>"):
            try:
                import_module("hgq")  # which registers its classes
            except ImportError as error:
                help = "pip install hgq2, with the version of Keras that it was made for"
                raise Error(f"{place} is from HGQ, which cannot start: {error}", help) from None
        # Keras looks among these first, and then imports nothing.
        if name in self.objects or keras.saving.get_registered_object(name) is not None:
            return
        if kind == "function":
            is_known = name in vars(keras.activations) and name not in ("deserialize", "get")
            is_known = is_known and module in ("builtins", "keras.activations")
        else:
            is_keras = module is None or _KERAS_MODULE.fullmatch(module)
            is_known = kind in _VALUES or bool(kind in _KNOWN and is_keras)
        if not is_known:
            used = f"{module}.{name}" if module and module != "builtins" else name
            is_qkeras = "qkeras" in str(used).lower() or re.match("Q[A-Z]", kind)
            raise Error(
                f"{place} uses {used!r}, which is not supported in a file",
                _FROM_QKERAS if is_qkeras else _LOAD_IT_YOURSELF,
            )
