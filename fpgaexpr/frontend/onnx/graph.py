"""Walks an ONNX graph through the operator table."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import DTypeLike

from ...errors import Error
from ...ir import Layer
from ..boundary import program_of, source_line, typed_input
from ..refusals import Refusals
from ..tensor import Tensor
from ..traced import Traced
from ..values import Unsupported, current_layer
from . import file
from .batch import batch_axis, require_batch_axis
from .node import Items, OnnxNode, array_of, attribute_value, dtype_of
from .operators import OPERATORS
from .quantised import QONNX, QONNX_DOMAINS

OLDEST_OPSET = 7  # before it, broadcasting meant something else

_STANDARD_DOMAINS = ("", "ai.onnx")
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def load(path: str | Path) -> Traced:
    return trace(file.read(Path(path)), str(path))


def trace(model: onnx.ModelProto, name: str = "the model") -> Traced:
    opset = max((o.version for o in model.opset_import if o.domain in _STANDARD_DOMAINS), default=0)
    if opset < OLDEST_OPSET:
        raise Error(f"{name} uses opset {opset}", f"export it with opset {OLDEST_OPSET} or later")
    graph = (_inlined(model, name) if model.functions else model).graph
    weights = {tensor.name for tensor in graph.initializer}
    infos = [info for info in graph.input if info.name not in weights]
    if not infos:
        raise Error(f"{name} has no inputs", file.EXPORT_AGAIN)

    walker = _Walker(opset)
    inputs = []
    for info in infos:
        walker.values[_text(info.name)] = None
        readers = [_text(node.op_type) for node in graph.node if info.name in node.input]
        place = " of ".join(["the input", *readers[:1]])
        with walker.refusals.building(Layer(_text(info.name), "Input"), place):
            given, typed = typed_input(_text(info.name), _shape(info), _dtype(info))
            inputs.append(given)
            walker.values[info.name] = typed
    outputs = walker.run(graph)
    walker.refusals.raise_if_any()
    labels = [_text(info.name) for info in graph.output]
    program, runtime = program_of(inputs, outputs or [], labels), file.Runtime(model, infos, name)
    require_batch_axis(graph, infos, program, runtime)
    is_double = any(
        info.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE for info in graph.output
    )
    return Traced(
        program, runtime, epsilon=float(np.finfo(np.float64 if is_double else np.float32).eps)
    )


def _text(field: str | bytes) -> str:
    """Protobuf hands back bytes for a name that is not valid UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def _inlined(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
    from onnx.inliner import inline_local_functions

    try:
        return inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise Error(f"{name} has a damaged function: {error}", file.EXPORT_AGAIN) from None


def _dtype(info: onnx.ValueInfoProto) -> DTypeLike:
    if not info.type.HasField("tensor_type"):
        raise Unsupported("is not a tensor")
    return dtype_of(info.type.tensor_type.elem_type)


def _shape(info: onnx.ValueInfoProto) -> list[int]:
    """An input's shape. A dynamic batch axis means 1; no other size is guessed."""
    help = "export the model with a fixed input shape; only the batch axis may be dynamic"
    if info.type.HasField("tensor_type") and not info.type.tensor_type.HasField("shape"):
        raise Unsupported("has no shape", help)
    shape = []
    for axis, size in enumerate(info.type.tensor_type.shape.dim):
        fixed = size.HasField("dim_value") and size.dim_value >= 0
        if not fixed and axis != batch_axis(info):
            label = _text(size.dim_param) or "unnamed"
            raise Unsupported(f"has a dynamic size ({label}) on axis {axis}", help)
        shape.append(size.dim_value if fixed else 1)
    return shape


def _layer(node: onnx.NodeProto) -> Layer:
    """torch's exporter notes the module and the source line. Otherwise the names must do."""
    notes = {entry.key: _text(entry.value) for entry in node.metadata_props}
    scopes = re.findall("'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))
    weights = [n.removesuffix(".weight") for n in map(_text, node.input) if n.endswith(".weight")]
    names = [*scopes[-2:-1], node.name, *weights, *node.output, node.op_type]
    line = source_line(notes.get("pkg.torch.onnx.stack_trace", ""))
    return Layer(_text(next(filter(None, names), "node")), _text(node.op_type), line)


def _needed(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, each after those that it reads."""
    writer = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    ordered, seen = [], set()
    stack = [(writer[info.name], False) for info in graph.output if info.name in writer]
    reads = {}
    while stack:
        i, expanded = stack.pop()
        if expanded:
            ordered.append(i)
        elif i not in seen:
            seen.add(i)
            reads[i] = [writer[name] for name in _reads(graph.node[i]) if name in writer]
            stack += [(i, True), *((j, False) for j in reads[i])]
    in_order = all(j < i for i in reads for j in reads[i])  # as the standard asks
    return [graph.node[i] for i in (sorted(ordered) if in_order else ordered)]


def _reads(node: onnx.NodeProto) -> list[str]:
    inner = [n for attribute in node.attribute for n in attribute.g.node]
    return [*node.input, *(name for n in inner for name in _reads(n))]


class _Walker:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.refusals = Refusals()
        self.values: dict[str, Tensor | Items | None] = {}  # None where a refusal lies upstream
        self._weights: dict[str, onnx.TensorProto] = {}

    def run(self, graph: onnx.GraphProto) -> list[Tensor] | None:
        self._weights.update((tensor.name, tensor) for tensor in graph.initializer)
        wanted = {info.name for info in graph.output}
        for node in _needed(graph):
            layer, results = _layer(node), None
            with self.refusals.building(layer, layer.kind):
                results = self._apply(node)
                if results is not None and any(node.output[len(results) :]):
                    raise Unsupported(f"asks for output {len(results) + 1}")
                for name, result in zip(node.output, results or (), strict=False):
                    if name in wanted and (isinstance(result, Items) or not result.size):
                        raise Unsupported("gives an output that is empty, or is not one tensor")
            self.values.update(dict.fromkeys(node.output))
            self.values.update(zip(node.output, results or (), strict=False))
        outputs = []
        for info in graph.output:
            with self.refusals.building(Layer(_text(info.name), "Output"), "the output"):
                outputs.append(self._value(info.name))
        found = [tensor for tensor in outputs if isinstance(tensor, Tensor)]
        return found if len(found) == len(graph.output) else None

    def _value(self, name: str, role: str = "") -> Tensor | Items | None:
        if name not in self.values:
            if name not in self._weights:
                raise ValueError(f"nothing computes {name!r}")
            label = f"{current_layer().name}.{role}" if role and "." not in name else _text(name)
            self.values[name] = Tensor.constant(array_of(self._weights[name]), label)
        return self.values[name]

    def _apply(self, node: onnx.NodeProto) -> Sequence[Tensor | Items] | None:
        standard = node.domain in _STANDARD_DOMAINS
        table = OPERATORS if standard else QONNX if node.domain in QONNX_DOMAINS else {}
        branches = standard and node.op_type == "If"
        if node.op_type not in table and not branches:
            name = _text(node.op_type) if standard else f"{node.domain!s}.{node.op_type!s}"
            self.refusals.add_operator(current_layer(), name)
            return None
        roles = {1: "weight", 2: "bias"} if node.op_type in _WEIGHTED else {}
        inputs = [self._value(n, roles.get(i, "")) if n else None for i, n in enumerate(node.input)]
        if any(name and tensor is None for name, tensor in zip(node.input, inputs, strict=True)):
            return None
        attributes = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
        call = OnnxNode(inputs, attributes, self.opset, len(node.output))
        if branches:
            return self.run(call.need("then_branch" if call[0] else "else_branch"))
        result = table[node.op_type](call)
        return [result] if isinstance(result, Tensor | Items) else result
