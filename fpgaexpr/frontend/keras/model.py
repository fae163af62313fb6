"""Declares a Keras model's ports, traces it, and runs it in Keras for comparison."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import Error
from ...ir import Array, Layer, Shape
from .. import boundary
from ..options import LoadOptions, OpenSizeError
from ..traced import ReferenceUnavailable, TracedModel
from ..tracer import Tracer
from .backend import keras
from .graph import LayerWalker, Refused, array_of, dtype_of, first_sentence, graph_of, nodes_of

tree = keras.tree


@dataclass(frozen=True)
class _Port:
    """An input of the model."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]


# Turns one value for each input into the positional arguments of the model.
_Packer = Callable[[Sequence[Any]], Sequence[Any]]


def trace(model: Any, examples: Sequence[Any], options: LoadOptions) -> TracedModel:
    """Trace a model, or a single layer, in the shapes of an example of each input."""
    arrays = [_example_array(leaf) for leaf in _flatten_examples(model, examples)]
    parameters = inspect.signature(model.call).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    # Keras takes several inputs as one list, unless `call` names each of them.
    nesting = [list(examples)] if len(examples) > 1 and len(required) == 1 else list(examples)

    def pack(values: Sequence[Any]) -> Sequence[Any]:
        return list(tree.pack_sequence_as(nesting, values))

    if not model.built:
        with _quietly(), _explaining_errors():
            model(*pack([keras.ops.convert_to_tensor(x) for x in arrays]))
    if (graph := graph_of(model)) is not None:
        if len(arrays) != len(graph.inputs):
            raise Error(f"the model has {len(graph.inputs)} input(s), and {len(arrays)} were given")
        shapes = {x.name: example.shape for x, example in zip(graph.inputs, arrays, strict=True)}
        return _trace_graph(model, shapes, options, tuple(arrays))
    names = required if len(required) == len(arrays) else boundary.default_names("x", len(arrays))
    ports = [_Port(name, x.shape, x.dtype) for name, x in zip(names, arrays, strict=True)]
    return _trace(model, ports, pack, (), tuple(arrays))


def trace_saved(model: Any, options: LoadOptions) -> TracedModel:
    """Trace a model from a file, in the shapes that it declares and that `shapes` fixes."""
    if (graph := graph_of(model)) is None:
        help = "load it in Keras, and pass it to fpgaexpr.trace with an example"
        raise Error("the model does not declare its inputs", help)
    options.require_inputs([x.name for x in graph.inputs])
    declared = {x.name: (x.shape[0] or 1, *x.shape[1:]) for x in graph.inputs}
    shapes: dict[str, Any] = declared | dict(options.shapes)
    if any(None in shape for shape in shapes.values()):
        taken = {*options.constants, *options.states}
        free = {name: shape for name, shape in shapes.items() if name not in taken}
        raise OpenSizeError(free if any(None in shape for shape in free.values()) else shapes)
    return _trace_graph(model, shapes, options, None)


def _flatten_examples(model: Any, examples: Sequence[Any]) -> list[Any]:
    """Return one example for each input. A dict may give them by the names of the inputs."""
    graph = graph_of(model)
    if graph is not None and len(examples) == 1 and isinstance(examples[0], Mapping):
        with suppress(KeyError):
            return [examples[0][x.name] for x in graph.inputs]
    return list(tree.flatten(examples))


def _example_array(example: Any) -> Array:
    array = array_of(example) if keras.ops.is_tensor(example) else np.asarray(example)
    if array.dtype.kind not in "biuf" or not array.size or not array.ndim:
        raise Error(
            "an example is no array of numbers", "give an array with a batch axis, as x[:1]"
        )
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def _trace_graph(
    model: Any, shapes: Mapping[str, Shape], options: LoadOptions, example: tuple[Array, ...] | None
) -> TracedModel:
    """Trace a functional or sequential model, cut down to the layers that `outputs` names."""
    ports = []
    for symbol in model.inputs:
        name, shape = symbol.name, shapes[symbol.name]
        fits = (own in (None, size) for own, size in zip(symbol.shape[1:], shape[1:], strict=False))
        if len(shape) != len(symbol.shape) or not all(fits):
            raise Error(
                f"input {name!r} is given the shape {shape}, and the model takes {symbol.shape}",
                help="give every axis, and the batch axis first, as in x[:1]",
            )
        if symbol.dtype == "string":
            raise Error(f"input {name!r} takes text", "turn it into numbers in your application")
        ports.append(_Port(name, shape, dtype_of(symbol)))

    outputs = dict(zip(_output_names(model), model.outputs, strict=True))
    if options.outputs:
        inner = _inner_values(model)
        options.require_outputs(outputs, inner)
        wanted = {name: (inner | outputs)[name] for name in options.outputs}
        outputs = outputs | wanted if options.states else wanted  # a state needs its own output
    with _quietly(), _explaining_errors():
        # This runs the same layers on flat lists, whatever nesting the model itself wants.
        function = keras.Model(list(model.inputs), list(outputs.values()))
    return _trace(model, ports, lambda values: [list(values)], list(outputs), example, function)


def _output_names(model: Any) -> list[str]:
    """Return the key of each output in a dict of outputs, or else the name of its layer."""
    nested = getattr(model, "_outputs_struct", None)
    if isinstance(nested, dict) and len(nested) == len(model.outputs):
        return [str(key) for key in tree.flatten(type(nested)((key, key) for key in nested))]
    histories = [y._keras_history for y in model.outputs]
    names = [history.operation.name for history in histories]
    return [name if names.count(name) == 1 else f"{name}/{i}" for i, name in enumerate(names)]


def _inner_values(model: Any) -> dict[str, Any]:
    """Return the first output of each layer that the model calls exactly once, by its name."""
    nodes = nodes_of(graph_of(model))
    names = [node.operation.name for node in nodes]
    return {n: node.outputs[0] for n, node in zip(names, nodes, strict=True) if names.count(n) == 1}


def _trace(
    model: Any,
    ports: Sequence[_Port],
    pack: _Packer,
    labels: Sequence[str],
    example: tuple[Array, ...] | None,
    function: Any = None,
) -> TracedModel:
    """Trace the graph `function` over the model's layers, or if there is none, the model itself."""
    walker, inputs, values, result = LayerWalker(), [], [], None
    for port in ports:
        with walker.refusals.building(Layer(port.name, "Input"), "the input"):
            given, typed = boundary.typed_input(port.name, port.shape, port.dtype)
            inputs.append(given)
            values.append(typed)
    walker.refusals.raise_if_any()
    with _quietly(), _leaving_no_trace(model), suppress(Refused):
        if function is None:
            result = walker.run(model, *pack(values))
        else:
            result = walker.walk(function, values)
    walker.refusals.raise_if_any()
    outputs = [y for y in tree.flatten(result) if isinstance(y, Tracer)]
    if isinstance(result, Mapping) and len(result) == len(outputs):
        labels, outputs = [str(key) for key in result], list(result.values())
    program = boundary.build_program(inputs, outputs, labels, walker.states)

    runtime = _Runtime(model, model if function is None else function, ports, pack)
    if walker.ran_user_code and not walker.states:
        boundary.require_repeatable(runtime, example or [np.zeros(p.shape) for p in ports])
    epsilon = float(np.finfo(np.float32).eps)
    return TracedModel(program, runtime, example, epsilon, reset_reference=runtime.reset)


class _Runtime:
    """The model in Keras, with the weights that it had when it was traced.

    It runs on copies of the variables, so it neither sees nor disturbs any later training.
    """

    def __init__(self, model: Any, function: Any, ports: Sequence[_Port], pack: _Packer) -> None:
        self._model, self._function, self._ports, self._pack = model, function, ports, pack
        takes_mode = "training" in inspect.signature(function.call).parameters
        self._mode = {"training": False} if takes_mode else {}
        self._start = [(variable, array_of(variable)) for variable in model.variables]
        for layer in layers_of(model):
            if isinstance(layer, keras.layers.RNN) and layer.stateful:
                self._start += [(state, np.zeros(state.shape)) for state in layer.states]
        self.reset()

    def reset(self) -> None:
        """Put the states of recurrent layers back to zero."""
        self._values: list[tuple[Any, Any]] = list(self._start)

    def __call__(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Run the model on one array for each input, and return its outputs."""
        arrays = [boundary.cast_input(x, p.dtype) for x, p in zip(inputs, self._ports, strict=True)]
        try:
            with _quietly(), _in_float32(self._model), keras.StatelessScope(self._values) as scope:
                tensors = [keras.ops.convert_to_tensor(x) for x in arrays]
                result = self._function(*self._pack(tensors), **self._mode)
        except Exception as error:  # such as a token that is out of range
            raise ReferenceUnavailable(f"Keras cannot run it: {first_sentence(error)}") from None
        self._values = [(v, scope.get_current_value(v)) for v, _ in self._values]
        leaves = result.values() if isinstance(result, Mapping) else [result]
        return [array_of(y) for y in tree.flatten(list(leaves)) if y is not None]


def layers_of(model: Any) -> list[Any]:
    """Return a model and every layer inside it, at any depth."""
    return list(model._flatten_layers())


@contextmanager
def _leaving_no_trace(model: Any) -> Iterator[None]:
    """Undo what symbolic calls do to the user's model: Keras records each one in its layer."""
    records = [
        (nodes, len(nodes))
        for layer in layers_of(model)
        for nodes in (layer._inbound_nodes, layer._outbound_nodes)
    ]
    try:
        with _in_float32(model), keras.StatelessScope():
            yield
    finally:
        for nodes, count in records:
            del nodes[count:]


@contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    """Suspend mixed precision, whose 16-bit rounding is a means of training and no part of it."""
    policies = [(layer, layer.dtype_policy) for layer in layers_of(model)]
    mixed = [(layer, policy) for layer, policy in policies if policy.name.startswith("mixed_")]
    try:
        for layer, _ in mixed:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in mixed:
            layer.dtype_policy = policy


def _quietly() -> warnings.catch_warnings[None]:
    """Silence Keras's remarks on masks and on its own internals."""
    return warnings.catch_warnings(action="ignore")


@contextmanager
def _explaining_errors() -> Iterator[None]:
    """Turn any exception in the body into an `Error` that names the user's line."""
    try:
        yield
    except Exception as error:  # this runs the user's own code, which can raise anything
        place = boundary.with_failing_line("the model", error)
        help = "check that the model runs on the example"
        raise Error(f"{place} cannot be traced: {first_sentence(error)}", help) from error
