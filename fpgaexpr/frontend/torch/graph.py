"""Walks an exported graph through the operator table."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.node import Node, map_aggregate, map_arg
from torch.utils import _pytree as pytree

from ...errors import Error
from ...ir import Array, Layer, Program
from ..boundary import STATE_HELP, TracedState, build_program, source_line, state_input, typed_input
from ..layers.complex import COMPLEX_OUTPUT_HELP, Complex
from ..layers.pointwise import cast
from ..options import LoadOptions
from ..refusals import Refusals
from ..tracer import Tracer
from ..values import Unsupported, current_layer
from .call import Call, Operator, bind_arguments
from .operators import OPERATORS
from .signals import complex_entry

_PARAMETER_MUTATION = "PARAMETER_MUTATION"  # by name, since torch 2.8 lacks it
DATA_DEPENDENT_SIZE = "has a size that depends on the data", "mask with torch.where instead"
_FAILED = object()  # in place of a value with a refusal upstream


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Return the tensors among the leaves of nested containers."""
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def array_of(tensor: torch.Tensor) -> Array:
    """Return a dense real tensor as an array. bfloat16, which NumPy lacks, becomes float32."""
    tensor = (tensor.dequantize() if tensor.is_quantized else tensor).detach().cpu().resolve_neg()
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise Unsupported(f"holds a {tensor.dtype} tensor that is not a plain array of reals")
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def dtype_of(tensor: torch.Tensor) -> np.dtype[Any]:
    """Return the NumPy type that `array_of` would give a tensor, without reading its data."""
    return array_of(torch.empty(0, dtype=tensor.dtype)).dtype


def _constant(tensor: torch.Tensor, name: str = "") -> Tracer | Complex:
    """Return a real or a complex tensor as a table of constants."""
    if tensor.is_complex():
        return Complex.from_pairs(
            Tracer.constant(array_of(torch.view_as_real(tensor.resolve_conj())), name)
        )
    return Tracer.constant(array_of(tensor), name)


def entry_for(overload: Any) -> Operator | None:
    """Return the table's entry for an overload, or else for its operator, or else None."""
    if not hasattr(overload, "_schema"):
        return None
    name = f"{overload.namespace}::{overload.__name__}".removeprefix("aten::")
    return OPERATORS.get(name) or OPERATORS.get(name.partition(".")[0])


def _layer_of(node: Node) -> Layer:
    """Return the layer that a node's stages are labelled with.

    One of torch's own layers goes by its path, and a function by its place in the module.
    """
    origin = node.meta | node.meta.get("custom", {})  # a recording keeps the model's own there
    path, kind = next(reversed(origin.get("nn_module_stack", {}).values()), ("", ""))
    line = source_line(origin.get("stack_trace") or "")
    if path and kind.startswith("torch.") and "Transformer" not in kind:
        return Layer(path, kind.rpartition(".")[2], line)
    return Layer(f"{path}.{node.name}".lstrip("."), _operator_name(node), line)


def _operator_name(node: Node) -> str:
    """Return the name of the operator that a node calls, without its overload."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def translate_graph(
    exported: ExportedProgram, examples: Sequence[torch.Tensor], options: LoadOptions
) -> Program:
    """Build the program for an exported graph, or raise one error that lists all its refusals."""
    signature, refusals = exported.graph_signature, Refusals()
    stored = {**exported.state_dict, **exported.constants}
    specs = {spec.arg.name: spec for spec in signature.input_specs}
    values: dict[Node, Any] = {}
    inputs: list[Tracer] = []
    pending = iter(examples)
    *nodes, last = exported.graph.nodes
    used = _ancestors(last)
    updated = {o.target for o in signature.output_specs if o.kind is OutputKind.BUFFER_MUTATION}
    kept: dict[str, Tracer] = {}  # the buffers that `forward` updates, as a call finds them
    for node in nodes:
        values[node] = _FAILED
        spec = specs.get(node.name) if node.op == "placeholder" else None
        if spec and spec.kind is InputKind.USER_INPUT:
            values[node] = node.meta.get("val")
            if isinstance(values[node], torch.Tensor):
                example, values[node] = next(pending), _FAILED
                with refusals.building(Layer(node.name), "the input"):
                    given, values[node] = typed_input(node.name, example.shape, dtype_of(example))
                    inputs.append(given)
                    if node.name in options.constants:  # so that an index costs no comparisons
                        fixed = options.constant_for(node.name, given.shape, dtype_of(example))
                        values[node] = Tracer.constant(fixed, node.name)
        elif spec and node in used:
            name = spec.target or node.name
            with refusals.building(Layer(name.rpartition(".")[0] or name), "its weights"):
                if name in updated:
                    buffer = stored[name]
                    values[node] = kept[name] = state_input(name, buffer.shape, dtype_of(buffer))
                else:
                    values[node] = _constant(stored[name], name)
        elif node.op == "call_function" and node in used:
            with refusals.building(_layer_of(node), _operator_name(node)):
                values[node] = _apply(node, values, refusals)

    outputs, states = [], []
    for output, result in zip(signature.output_specs, last.args[0], strict=True):
        if output.kind is OutputKind.BUFFER_MUTATION:
            if (name := str(output.target)) in kept:  # or else it is only ever written
                states.append(TracedState(kept[name], values[result], array_of(stored[name])))
        elif output.kind.name == _PARAMETER_MUTATION:
            refusals.add(Layer(str(output.target)), "changes from one call to the next", STATE_HELP)
        elif output.kind is OutputKind.USER_OUTPUT and isinstance(result, Node):
            outputs.append(values[result])
            if isinstance(values[result], Complex):
                refusals.add(_layer_of(result), "returns complex values", COMPLEX_OUTPUT_HELP)
    refusals.raise_if_any()
    if not inputs:
        raise Error("the example holds no tensor", "pass a tensor or an array for each input")
    return build_program(inputs, [x for x in outputs if isinstance(x, Tracer)], states=states)


def _ancestors(last: Node) -> set[Node]:
    """Return a node and every node that it depends on."""
    found = {last}
    for node in reversed(last.graph.nodes):
        if node in found:
            found.update(node.all_input_nodes)
    return found


def _apply(node: Node, values: dict[Node, Any], refusals: Refusals) -> Any:
    """Build one call from the values of the nodes before it, and return its result or `_FAILED`.

    Results are checked against the shapes that torch inferred, and cast to its types.
    """
    target: Any = node.target
    reads = [values[read] for read in node.all_input_nodes]
    entry, failed = entry_for(target), any(read is _FAILED for read in reads)
    involved = tensors_in([n.meta.get("val") for n in (node, *node.all_input_nodes)])
    if is_complex := any(tensor.is_complex() for tensor in involved):
        entry = complex_entry(_operator_name(node), entry)
    args: Any
    args, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
    if isinstance(size := node.meta.get("val"), torch.SymInt) and size.node.hint is not None:
        return size.node.hint  # of an axis that was exported as dynamic
    if target is operator.getitem:
        return _FAILED if failed else target(*args)
    if entry is None:
        if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
            raise Unsupported(
                "draws random numbers", "pass training=self.training, or pass noise in"
            )
        if hasattr(target, "_schema") and all(getattr(r, "is_constant", False) for r in reads):
            return _fold_constants(node, values)
        # Arithmetic on sizes, and the like, is only a consequence of the refusal before it.
        if not failed or tensors_in(node.meta.get("val")):
            on_complex = " of complex values" if is_complex else ""
            refusals.add_operator(current_layer(), _operator_name(node) + on_complex)
        return _FAILED
    if failed:
        return _FAILED

    arguments = bind_arguments(target, args, keywords)
    expected = tensors_in(node.meta["val"])
    if is_complex:
        return entry(Call(arguments, _shape(expected[0]), dtype_of(expected[0].real)))
    result = entry(Call(arguments, _shape(expected[0]), dtype_of(expected[0])))
    results = [result] if isinstance(result, Tracer) else result
    for got, wanted in zip(results, expected, strict=False):
        if got.shape != _shape(wanted):
            raise Unsupported(f"gives shape {_shape(wanted)} where {got.shape} was expected")
    typed = [cast(got, dtype_of(wanted)) for got, wanted in zip(results, expected, strict=False)]
    return typed[0] if isinstance(node.meta["val"], torch.Tensor) else typed


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return a tensor's shape.

    A size that was exported as dynamic takes its value in the example.
    """
    sizes = [size if isinstance(size, int) else size.node.hint for size in tensor.shape]
    if None in sizes:
        raise Unsupported(*DATA_DEPENDENT_SIZE)
    return tuple(sizes)


def _fold_constants(node: Node, values: dict[Node, Any]) -> Any:
    """Have torch evaluate a call whose inputs are all constant, which works for any operator."""

    def given(read: Node) -> torch.Tensor:
        return torch.tensor(np.array(values[read].value)).to(read.meta["val"].dtype)

    def taken(result: Any) -> Any:
        return _constant(result) if isinstance(result, torch.Tensor) else result

    args, keywords = map_arg((node.args, node.kwargs), given)
    return map_aggregate(node.target(*args, **keywords), taken)  # type: ignore[operator]
