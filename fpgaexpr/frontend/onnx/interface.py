"""Settles an ONNX model's ports: the outputs that are kept, the constants, and the sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from ...errors import Error
from ...ir import Shape
from ..options import LoadOptions, OpenShape, OpenSizeError
from .batch import open_batch_axes
from .file import EXPORT_AGAIN
from .node import declared_shape, dtype_of, text_of
from .order import names_read, needed_nodes

_ANONYMOUS = ("", "?", "None")  # names of open sizes that do not say that two sizes are equal


@dataclass(frozen=True, eq=False)
class Interface:
    """A model with the ports that the user asked for."""

    model: onnx.ModelProto  # which onnxruntime can run, on inputs of the file's own fixed sizes
    inputs: Sequence[onnx.ValueInfoProto]
    shapes: Sequence[Shape]  # of the inputs, in the program
    batch_axes: Sequence[int | None]  # the open axis of each input that was taken for the batch


def settle_interface(model: onnx.ModelProto, options: LoadOptions, name: str) -> Interface:
    """Apply `shapes`, `constants` and `outputs` to a copy of a model."""
    source, model = model, onnx.ModelProto()
    model.CopyFrom(source)
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [info for info in graph.input if info.name not in weights]
    if not inputs:
        raise Error(f"{name} has no inputs", EXPORT_AGAIN)
    options.require_inputs([text_of(info.name) for info in inputs])
    if options.outputs:
        _replace_outputs(graph, options)
    _remove_unneeded_nodes(graph)
    if options.outputs:
        inputs = _remove_unread_inputs(graph, inputs, options)

    for info in inputs:
        if not info.type.HasField("tensor_type"):
            raise Error(f"input {text_of(info.name)!r} is not a tensor", "export it as one")
        for size in info.type.tensor_type.shape.dim:
            if info.name in options.shapes and size.HasField("dim_value") and not size.dim_value:
                size.Clear()  # some converters write an open size as 0
    batch_axes = dict(zip((info.name for info in inputs), open_batch_axes(inputs), strict=True))
    for info in inputs:
        value = options.constants.get(info.name)
        if value is not None and value.ndim == len(declared_shape(info) or ()):
            batch_axes[info.name] = None  # the value gives every open size
    shapes = _input_shapes(inputs, batch_axes, options)
    for info in inputs:
        if info.name in options.constants:
            graph.initializer.append(_constant(info, shapes[info.name], options))
    inputs = [info for info in inputs if info.name not in options.constants]
    if not inputs:
        raise Error("no input is left on which the outputs depend", "check constants and outputs")
    open_shapes = {text_of(info.name): shapes[info.name] for info in inputs}
    if any(None in shape for shape in open_shapes.values()):
        raise OpenSizeError(open_shapes)
    fixed = [tuple(size or 0 for size in shape) for shape in open_shapes.values()]
    is_given = any(batch_axes.get(name) is not None for name in options.shapes)
    axes = [None if is_given else batch_axes[info.name] for info in inputs]
    return Interface(model, inputs, fixed, axes)


def _replace_outputs(graph: onnx.GraphProto, options: LoadOptions) -> None:
    """Make the values that `outputs` names the graph's outputs, with those that feed states."""
    own = {info.name: info for info in graph.output}
    inner = [name for node in graph.node for name in node.output if name]
    options.require_outputs([*map(text_of, own)], [*map(text_of, inner)])
    tied = [name for name in options.states.values() if name in own]
    names = dict.fromkeys([*options.outputs, *tied])
    kept = [own.get(name, onnx.ValueInfoProto(name=name)) for name in names]
    graph.ClearField("output")
    graph.output.extend(kept)


def _remove_unneeded_nodes(graph: onnx.GraphProto) -> None:
    """Drop the nodes that no output needs, since onnxruntime may not know their operators."""
    nodes = needed_nodes(graph)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _remove_unread_inputs(
    graph: onnx.GraphProto, inputs: Sequence[onnx.ValueInfoProto], options: LoadOptions
) -> list[onnx.ValueInfoProto]:
    """Drop the inputs that only the dropped outputs needed, and return the others."""
    read = {name for node in graph.node for name in names_read(node)}
    read.update(info.name for info in graph.output)
    unread = {info.name for info in inputs} - read - options.states.keys()
    kept = [info for info in graph.input if info.name not in unread]
    graph.ClearField("input")
    graph.input.extend(kept)
    return [info for info in inputs if info.name not in unread]


def _input_shapes(
    inputs: Sequence[onnx.ValueInfoProto],
    batch_axes: Mapping[str, int | None],
    options: LoadOptions,
) -> dict[str, OpenShape]:
    """Return each input's shape, with None for the sizes that nothing fixes.

    A size that is given for one input also holds for the axes of the same name in the others. Open
    batch axes share one size, which is 1 unless it is given.
    """
    named: dict[str, set[int]] = defaultdict(set)
    batch = 1
    for info in inputs:
        given, declared = options.shapes.get(info.name), declared_shape(info)
        if given is None or declared is None:
            continue
        if len(given) != len(declared):
            raise Error(
                f"shapes gives {info.name!r} {len(given)} axes, and it has {len(declared)}",
                help="give every size, the batch axis too",
            )
        for size, number in zip(info.type.tensor_type.shape.dim, given, strict=True):
            named[size.dim_param].add(number)
        if (axis := batch_axes[info.name]) is not None:
            batch = given[axis]
    agreed = {name: min(n) for name, n in named.items() if len(n) == 1 and name not in _ANONYMOUS}

    def shape_of(info: onnx.ValueInfoProto) -> OpenShape:
        if info.name in options.shapes:
            return options.shapes[info.name]
        if (declared := declared_shape(info)) is None:
            if info.name in options.constants:
                return options.constants[info.name].shape
            name = text_of(info.name)
            help = f"give it with shapes={{{name!r}: (1, ...)}}, or --shape {name}=1,..."
            raise Error(f"input {name!r} has no shape", help)
        found = [agreed.get(size.dim_param) for size in info.type.tensor_type.shape.dim]
        if (axis := batch_axes[info.name]) is not None:
            found[axis] = found[axis] or batch
        return tuple(a if a is not None else b for a, b in zip(declared, found, strict=True))

    return {info.name: shape_of(info) for info in inputs}


def _constant(
    info: onnx.ValueInfoProto, shape: OpenShape, options: LoadOptions
) -> onnx.TensorProto:
    """Return the initialiser that stands for an input. The value itself may fix open sizes."""
    value, element_type = options.constants[info.name], info.type.tensor_type.elem_type
    own = (1,) * len(shape) + value.shape
    sizes = tuple(own[d - len(shape)] if size is None else size for d, size in enumerate(shape))
    typed = options.constant_for(info.name, sizes, dtype_of(element_type))
    stored = np.asarray(typed, onnx.helper.tensor_dtype_to_np_dtype(element_type))
    return onnx.numpy_helper.from_array(stored, info.name)
