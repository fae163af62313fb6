"""Walks a Keras model's layers through the tables."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ...ir import Array, Layer
from ..boundary import TracedState, with_failing_line
from ..layers.activations import hard_swish, mish
from ..layers.pointwise import cast
from ..refusals import Refusals
from ..tracer import Tracer
from ..values import Unsupported, current_layer
from . import hgq
from .backend import keras
from .call import Builder, LayerCall
from .operations import OPERATIONS
from .operators import LAYERS

tree = keras.tree

_WRITE_IN_OPS = "write it in keras.ops, with no branch on a tensor and no call of the backend"
# A subclass that replaces one of these no longer computes what its base's entry builds.
_COMPUTING = {"call", "convolution_op", "_merge_function", "_compute_attention", "inner_loop"}
# These two take no symbolic tensor.
_EAGER_ACTIVATIONS = {keras.activations.hard_silu: hard_swish, keras.activations.mish: mish}
_MASKING = (keras.layers.Embedding, keras.layers.Masking)  # which make a mask from their input


class Refused(Exception):
    """A value cannot be built, because of a refusal that has already been recorded."""


def array_of(tensor: Any) -> Array:
    """Return a variable, a tensor of the backend or plain numbers as an array."""
    is_plain = isinstance(tensor, np.ndarray | int | float | list | tuple)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Keras's own
        array = np.array(tensor if is_plain else keras.ops.convert_to_numpy(tensor))
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def dtype_of(tensor: Any) -> np.dtype[Any]:
    """Return the NumPy type that a symbolic tensor is traced in."""
    if tensor.dtype == "string":
        raise Unsupported("takes text", "turn it into numbers in your application")
    return np.dtype("float32" if tensor.dtype == "bfloat16" else tensor.dtype)


def graph_of(model: Any) -> Any:
    """Return the `keras.Function` behind a functional or sequential model, or else None."""
    if not type(model).call.__module__.startswith("keras.src.models."):
        return None
    return model if isinstance(model, keras.Function) else getattr(model, "_functional", None)


def nodes_of(graph: Any) -> list[Any]:
    """Return the calls in a graph, in the order in which Keras runs them.

    The order matters, since attention removes the masks from its inputs.
    """
    levels = (graph._nodes_by_depth[depth] for depth in sorted(graph._nodes_by_depth)[::-1])
    return [node for level in levels for node in level if node.operation and not node.is_input]


def _nodes_between(inputs: Sequence[Any], outputs: Sequence[Any]) -> Iterator[Any]:
    """Yield the calls that lead from symbolic inputs to outputs, in an order that can be run."""
    known = set(map(id, inputs))
    pending = [y for y in reversed(outputs) if isinstance(y, keras.KerasTensor)]
    while pending:
        if id(pending[-1]) in known:
            pending.pop()
            continue
        operation, position, _ = getattr(pending[-1], "_keras_history", (None, 0, 0))
        if operation is None or isinstance(operation, keras.layers.InputLayer):
            raise Unsupported("uses a symbolic tensor that is none of its inputs", _WRITE_IN_OPS)
        node = operation._inbound_nodes[position]
        missing = [x for x in node.input_tensors if id(x) not in known]
        pending += reversed(missing)
        if not missing:
            known.update(map(id, [pending.pop(), *node.outputs]))
            yield node


def _is_from(package: str, kind: type) -> bool:
    return kind.__module__.partition(".")[0] == package


def _builder_for(operation: Any) -> Builder | None:
    """Return the table's entry for a layer or an operation, or None if it has to be called."""
    if not isinstance(operation, keras.Layer):
        return OPERATIONS.get(type(operation).__name__)
    is_hgq = _is_from("hgq", type(operation))
    # HGQ's merging and recurrent layers end in code that only runs on the backend.
    is_merge = hasattr(operation, "_merge_function")
    wraps_keras = is_hgq and (is_merge or isinstance(operation, keras.layers.RNN))
    for kind in type(operation).__mro__:
        if _is_from("hgq", kind) and kind.__name__ in hgq.QUANTISERS:
            return hgq.QUANTISERS[kind.__name__]
        if _is_from("keras", kind) and kind.__name__ in LAYERS:
            build = LAYERS[kind.__name__]
            return hgq.with_quantisers(build) if is_hgq and is_merge else build
        if _COMPUTING & vars(kind).keys() and not wraps_keras:
            break
    return None


class LayerWalker:
    """Builds each call in a model, and collects the refusals of those that fail."""

    def __init__(self) -> None:
        self.refusals = Refusals()
        self.masks: dict[Tracer, Tracer] = {}
        self.states: list[TracedState] = []
        self.ran_user_code = False
        self._hgq_layers: set[Layer] = set()

    array = staticmethod(array_of)

    def run(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Trace a layer, an operation, or a function that is written in `keras.ops`."""
        if function in _EAGER_ACTIVATIONS:
            return _EAGER_ACTIVATIONS[function](*args)
        if not isinstance(function, keras.Operation):
            return self._expand(function, args, kwargs)
        kind, outer = type(function).__name__, current_layer()
        # An operation inside a layer is part of that layer.
        is_part = not isinstance(function, keras.Layer) and outer.kind not in ("", "Model")
        label = Layer(function.name, "Model" if isinstance(function, keras.Model) else kind)
        with self.refusals.building(outer if is_part else label, kind):
            args, kwargs = tree.map_structure(self._as_operand, (list(args), kwargs))
            return self._apply(function, args, kwargs)
        raise Refused

    def walk(self, graph: Any, values: Sequence[Tracer]) -> list[Tracer]:
        """Build a `keras.Function` on one value for each of its inputs."""
        found = {}
        for symbol, x in zip(graph.inputs, values, strict=True):
            typed = found[id(symbol)] = cast(x, dtype_of(symbol))
            if x in self.masks:
                self.masks[typed] = self.masks[x]
        return list(self._build_nodes(nodes_of(graph), found, list(graph.outputs)))

    def _build_nodes(self, nodes: Iterable[Any], found: dict[int, Tracer], outputs: Any) -> Any:
        """Build calls in order, from the values `found` by the identity of their symbols."""

        def value_of(leaf: Any) -> Any:
            if not isinstance(leaf, keras.KerasTensor):
                return leaf
            if id(leaf) not in found:
                raise Refused
            return found[id(leaf)]

        for node in nodes:
            with suppress(Refused):  # the other branches may hold more refusals to report
                given = node.arguments.args, node.arguments.kwargs
                args, kwargs = tree.map_structure(value_of, given)
                results = tree.flatten(self.run(node.operation, *args, **kwargs))
                found.update(zip(map(id, node.outputs), results, strict=True))
        return tree.map_structure(lambda y: self._as_operand(value_of(y)), outputs)

    def _as_operand(self, leaf: Any) -> Any:
        """Return a variable, a tensor or an array as a constant, and anything else as it is."""
        if isinstance(leaf, keras.Variable):
            return Tracer.constant(array_of(leaf), f"{current_layer().name}.{leaf.name}")
        if isinstance(leaf, np.ndarray) or keras.ops.is_tensor(leaf):
            constant = Tracer.constant(array_of(leaf))
            # HGQ quantises its weights on the backend, so they arrive as plain tensors.
            return hgq.as_codes(constant) if current_layer() in self._hgq_layers else constant
        return leaf

    def _apply(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Build one call, and pass on the masks as Keras does."""
        build = _builder_for(operation)
        signature = inspect.signature(operation.call)
        if not isinstance(operation, keras.Layer):
            if build is None:
                raise Unsupported("uses an operation that is not supported")
            return build(LayerCall(operation, signature.bind(*args, **kwargs).arguments, self))

        # Keras records a default of True, as augmentation has, and overrides it when predicting.
        default = getattr(signature.parameters.get("training"), "default", None)
        if kwargs.pop("training", None) and default is not True:
            raise Unsupported("is called with training=True", "leave that argument out")
        if getattr(operation, "quantization_mode", None):
            help = "compile the float model with number='int8' instead"
            raise Unsupported("was quantised by Keras, whose scales change with the input", help)
        if not operation.built:
            raise Unsupported("has no weights yet", "call the model once before tracing it")
        given = signature.bind(*args, **kwargs).arguments
        first = next(iter(given.values()))
        kwargs |= self._implicit_masks(signature, given)
        mask = kwargs["mask"] if _holds_tracer(kwargs.get("mask")) else self._mask_of(first)
        if build is not None:
            result = build(LayerCall(operation, signature.bind(*args, **kwargs).arguments, self))
        else:
            result = self._call_layer(operation, args, kwargs)
        return self._with_masks(operation, first, mask, result)

    def _call_layer(self, layer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Build a layer that no table lists, from its graph or by calling it."""
        if (graph := graph_of(layer)) is not None:
            results = self.walk(graph, tree.flatten(args[0]))
            return results[0] if len(results) == 1 else results
        self.ran_user_code = True
        if _is_from("hgq", type(layer)):
            self._hgq_layers.add(current_layer())
        if "training" in inspect.signature(layer.call).parameters:
            kwargs = {**kwargs, "training": False}
        return self._expand(layer.call, args, kwargs)

    def _expand(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a function on symbolic tensors, and build the graph that this records."""
        symbols: dict[Tracer, Any] = {}

        def as_symbol(leaf: Any) -> Any:
            if isinstance(leaf, Tracer) and leaf not in symbols:
                dtype = "float32" if leaf.dtype.kind == "f" else leaf.dtype.name
                symbols[leaf] = keras.KerasTensor(leaf.shape, dtype)
            return symbols[leaf] if isinstance(leaf, Tracer) else leaf

        args, kwargs = tree.map_structure(as_symbol, (list(args), kwargs))
        try:
            outputs = function(*args, **kwargs)
        except Unsupported:
            raise
        except Exception as error:  # this runs the user's own code, which can raise anything
            what = with_failing_line("cannot be traced", error)
            raise Unsupported(f"{what}: {first_sentence(error)}", _WRITE_IN_OPS) from None
        nodes = _nodes_between(list(symbols.values()), tree.flatten(outputs))
        return self._build_nodes(nodes, {id(s): x for x, s in symbols.items()}, outputs)

    def _mask_of(self, values: Any) -> Any:
        """Return the masks of nested values in the same nesting, or None if none has a mask."""
        masks = tree.map_structure(
            lambda x: self.masks.get(x) if isinstance(x, Tracer) else None, values
        )
        return masks if _holds_tracer(masks) else None

    def _implicit_masks(
        self, signature: inspect.Signature, given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the mask arguments that Keras fills in: `mask`, or else `query_mask` and so on."""
        tensors = [name for name in given if _holds_tracer(given[name]) and "mask" not in name]
        sources = {f"{name}_mask": name for name in tensors}
        if len(tensors) == 1:
            sources = {"mask": tensors[0]}
        return {
            name: self._mask_of(given[source])
            for name, source in sources.items()
            if name in signature.parameters and not _holds_tracer(given.get(name))
        }

    def _with_masks(self, layer: Any, inputs: Any, mask: Any, result: Any) -> Any:
        """Return a layer's result as new tracers, each with the mask that Keras would give it."""
        outputs = tree.flatten(result)
        masks = [self.masks.get(y) for y in outputs]
        makes_mask = type(layer).compute_mask is not keras.Layer.compute_mask and (
            _builder_for(layer) is None or isinstance(layer, _MASKING)
        )
        if layer.supports_masking and (mask is not None or makes_mask):
            computed = tree.flatten(self._expand(layer.compute_mask, (inputs, mask), {}))
            masks[: len(computed)] = (
                new if own is None else own for own, new in zip(masks, computed, strict=False)
            )
        copies = [Tracer.copy_of(y) if isinstance(y, Tracer) else y for y in outputs]
        self.masks.update((y, m) for y, m in zip(copies, masks, strict=True) if m is not None)
        return tree.pack_sequence_as(result, copies)


def _holds_tracer(values: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in tree.flatten(values))


def first_sentence(error: BaseException) -> str:
    """Return the cause of one of Keras's errors, without the call's arguments and its advice."""
    while error.__context__ is not None and "Exception encountered" in str(error):
        error = error.__context__
    text = " ".join(str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").split())
    return text.partition(". ")[0].rstrip(".")[:300] or type(error).__name__
