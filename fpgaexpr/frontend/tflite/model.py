"""Traces a TFLite file: its ports, what the load options make of them, and its reference."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...errors import Error, Notice
from ...ir import Array, Layer, PortFormat, Shape
from ..boundary import build_program, typed_input
from ..options import LoadOptions, OpenSizeError, require_name
from ..ports import apply_options
from ..traced import TracedModel
from ..tracer import Tracer
from .file import CONVERT_AGAIN, FileTensor, ModelFile, Subgraph, read
from .graph import GraphWalker, needed_operators
from .operators import WEIGHTED
from .runtime import LiteRt, RunPlan
from .tensors import decode, dtype_of, encode, port_format
from .variables import Variables


def load(path: Path, options: LoadOptions) -> TracedModel:
    """Read a TFLite file and trace it, with all of the options applied."""
    file = read(path)
    graph, labels = file.subgraphs[0], _labels(file)
    options, kept_layers = _with_labels(options, graph, labels)
    names, outputs = _chosen_outputs(graph, labels, options)
    positions = needed_operators(graph, outputs)
    used = {*outputs, *(index for p in positions for index in graph.operators[p].inputs)}
    used.update(index for index in graph.inputs if labels[index] in options.states)
    ports = [index for index in graph.inputs if index in used or not options.outputs]
    inputs = [index for index in ports if labels[index] not in options.constants]
    if not inputs:
        raise Error(f"{path} is a TFLite file that is left with no input", CONVERT_AGAIN)
    shapes = _input_shapes(graph, labels, options, ports)
    batch = _changed_batch(graph, shapes)

    variables = Variables(kept_layers)
    walker, given, stored = GraphWalker(file, variables, batch), [], {}
    constants: dict[int, Array] = {}
    formats: dict[int, PortFormat | None] = {}
    for index in ports:
        tensor, label = graph.tensors[index], labels[index]
        with walker.refusals.building(Layer(label, "Input"), "the input"):
            if index in inputs:
                formats[index] = port_format(_behind_conversion(graph, index, "QUANTIZE"))
                port, stored[index] = _declare_input(label, shapes[index], tensor)
                given.append(port)
            else:
                dtype = np.dtype(float) if tensor.quantisation else dtype_of(tensor)
                constants[index] = options.constant_for(label, shapes[index], dtype)
                stored[index] = encode(Tracer.constant(constants[index], label), tensor)
    walker.refusals.raise_if_any()
    values, results = walker.run(graph, stored, positions), []
    for index in outputs:
        with walker.refusals.building(Layer(labels[index], "Output"), "the output"):
            formats[index] = port_format(_behind_conversion(graph, index, "DEQUANTIZE"))
            if (result := walker.value(graph, index, values)) is not None:
                results.append(decode(result, graph.tensors[index]))
    walker.refusals.raise_if_any()
    _report_cleared_layers(variables, path)

    program = build_program(given, results, names, variables.states)
    program = program.with_formats(map(formats.get, inputs), map(formats.get, outputs))
    cleared = [index for tensors in variables.cleared.values() for index in tensors]
    plan = RunPlan(positions, shapes, constants, outputs, cleared)
    is_baked = batch and not any(0 in graph.tensors[index].open_axes for index in inputs)
    runtime = LiteRt(file, replace(plan, baked_batch=batch) if is_baked else plan)
    traced = TracedModel(
        program,
        runtime,
        epsilon=float(np.finfo(np.float32).eps),
        reset_reference=runtime.reset,
        is_quantised=_is_quantised(graph, positions, inputs),
        rounds_its_own_way=any(graph.tensors[index].quantisation for index in values),
    )
    return apply_options(traced, options.without(["shapes", "constants"]))


def _labels(file: ModelFile) -> dict[int, str]:
    """Return a name of its own for each tensor of the main graph. A signature's is preferred."""
    graph = file.subgraphs[0]
    labels: dict[int, str] = {}
    taken: set[str] = set()
    for index in dict.fromkeys([*graph.inputs, *graph.outputs, *range(len(graph.tensors))]):
        names = file.signature_names.get(index), graph.tensors[index].name
        labels[index] = next((n for n in names if n and n not in taken), f"tensor_{index}")
        taken.add(labels[index])
    return labels


def _indices_by_name(graph: Subgraph, labels: Mapping[int, str]) -> dict[str, int]:
    """Return the tensor that each name stands for, whether it is a label or the tensor's own."""
    own = {graph.tensors[index].name: index for index in reversed(list(labels))}
    return own | {label: index for index, label in labels.items()}


def _with_labels(
    options: LoadOptions, graph: Subgraph, labels: Mapping[int, str]
) -> tuple[LoadOptions, list[str]]:
    """Return the options with ports called by their labels, and the layers tied to themselves."""
    indices = _indices_by_name(graph, labels)

    def label(name: str) -> str:
        return labels[indices[name]] if name in indices and name not in options.outputs else name

    def port(name: str | int) -> str | int:
        return label(name) if isinstance(name, str) else name

    layers = [name for name, to in options.states.items() if name == to and isinstance(name, str)]
    renamed = replace(
        options,
        shapes={label(name): shape for name, shape in options.shapes.items()},
        constants={label(name): value for name, value in options.constants.items()},
        states={port(a): port(b) for a, b in options.states.items() if a not in layers},
    )
    renamed.require_inputs([labels[index] for index in graph.inputs])
    return renamed, layers


def _chosen_outputs(
    graph: Subgraph, labels: Mapping[int, str], options: LoadOptions
) -> tuple[list[str], list[int]]:
    """Return the names and the tensors of the outputs: the model's own, or those that are named.

    An output that feeds a state is always among them.
    """
    indices = _indices_by_name(graph, labels)
    computed = {index for operator in graph.operators for index in operator.outputs}
    inner = [name for name, index in indices.items() if index in computed]
    names = [labels[index] for index in graph.outputs]
    options.require_outputs(names, inner)
    if options.outputs:
        tied = [name for name in names if name in options.states.values()]
        names = list(dict.fromkeys([*options.outputs, *tied]))
    return names, [indices[name] for name in names]


def _input_shapes(
    graph: Subgraph, labels: Mapping[int, str], options: LoadOptions, ports: Sequence[int]
) -> dict[int, Shape]:
    """Return the shape of each input. An open batch axis stays at 1, and no other is guessed."""
    found: dict[int, tuple[int | None, ...]] = {}
    for index in ports:
        tensor, label = graph.tensors[index], labels[index]
        sizes = [None if a and a in tensor.open_axes else n for a, n in enumerate(tensor.shape)]
        wanted = options.shapes.get(label)
        if wanted is None and label in options.constants and None in sizes:
            wanted = options.constants[label].shape
        if wanted is not None and (
            len(wanted) != len(sizes)
            or any(size not in (None, n) for size, n in zip(sizes[1:], wanted[1:], strict=True))
        ):
            raise Error(
                f"shapes gives {label!r} the shape {wanted}, and the TFLite file has {(*sizes,)}",
                help="change only the batch size, or the sizes that are open",
            )
        found[index] = tuple(sizes) if wanted is None else wanted
    if any(None in shape for shape in found.values()):
        free = [index for index in ports if labels[index] not in options.constants]
        raise OpenSizeError({labels[index]: found[index] for index in free})
    return {index: tuple(size or 0 for size in shape) for index, shape in found.items()}


def _changed_batch(graph: Subgraph, shapes: Mapping[int, Shape]) -> tuple[int, int] | None:
    """Return the file's batch size and the one that takes its place, or None if it stays."""
    pairs = (graph.tensors[index].shape[:1] + shape[:1] for index, shape in shapes.items())
    return next(((pair[0], pair[1]) for pair in pairs if pair and pair[0] != pair[1]), None)


def _declare_input(label: str, shape: Shape, tensor: FileTensor) -> tuple[Tracer, Tracer]:
    """Declare an input, and return it both as the program takes it and as the tensor stores it."""
    if tensor.quantisation is None:
        return typed_input(label, shape, dtype_of(tensor))
    given = Tracer.input(label, shape)
    return given, encode(given, tensor)


def _behind_conversion(graph: Subgraph, index: int, kind: str) -> FileTensor:
    """Return the tensor whose format a port keeps.

    That is the port's own, unless it is a float that only this kind of operator touches. The
    converter puts those around an integer model whose ports were left as floats.
    """
    touching = [op for op in graph.operators if index in (*op.inputs, *op.outputs)]
    if graph.tensors[index].type == "FLOAT32" and [op.kind for op in touching] == [kind]:
        others = {*touching[0].inputs, *touching[0].outputs} - {index}
        return graph.tensors[min(others, default=index)]
    return graph.tensors[index]


def _is_quantised(graph: Subgraph, positions: Sequence[int], inputs: Sequence[int]) -> bool:
    """Return whether the file gives the scale of every input, and has no float layer of weights."""
    operators = (graph.operators[position] for position in positions)
    layers = [graph.tensors[op.outputs[0]] for op in operators if op.kind in WEIGHTED]
    ports = [_behind_conversion(graph, index, "QUANTIZE") for index in inputs]
    return all(tensor.quantisation for tensor in [*ports, *layers])


def _report_cleared_layers(variables: Variables, path: Path) -> None:
    """Say which LSTMs start each call afresh, and refuse a name in `states` that is no LSTM."""
    for name in variables.kept_layers:
        require_name("states", name, "LSTM", variables.lstms)
    for name in variables.cleared:
        warnings.warn(
            f"The LSTM {name!r} of {path.name} starts each sequence from zero. TFLite Micro does "
            f"so only after Reset(); to keep its state, give states={{{name!r}: {name!r}}}.",
            Notice,
            stacklevel=2,
        )
