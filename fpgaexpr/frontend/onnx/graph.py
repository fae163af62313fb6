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
from ..boundary import build_program, source_line, typed_input
from ..refusals import Refusals
from ..traced import TracedModel
from ..tracer import Tracer
from ..values import Unsupported, current_layer
from .batch import batch_axis, require_batch_axis
from .file import EXPORT_AGAIN, STANDARD_DOMAINS, Runtime, read
from .node import Items, OnnxNode, array_of, attribute_value, dtype_of
from .operators import OPERATORS
from .quantised import QONNX, QONNX_DOMAINS

OLDEST_OPSET = 7  # before it, broadcasting meant something else

_TABLES = dict.fromkeys(STANDARD_DOMAINS, OPERATORS) | dict.fromkeys(QONNX_DOMAINS, QONNX)
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")  # whose inputs 1 and 2 are weight and bias


def load(path: str | Path) -> TracedModel:
    """Read an ONNX file and trace it."""
    return trace(read(Path(path)), str(path))


def trace(model: onnx.ModelProto, name: str = "the model") -> TracedModel:
    """Translate an ONNX model into a program. `name` stands for the model in errors."""
    opset = max((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), default=0)
    if opset < OLDEST_OPSET:
        raise Error(f"{name} uses opset {opset}", f"export it with opset {OLDEST_OPSET} or later")
    graph = (_inline_functions(model, name) if model.functions else model).graph
    weights = {tensor.name for tensor in graph.initializer}
    infos = [info for info in graph.input if info.name not in weights]
    if not infos:
        raise Error(f"{name} has no inputs", EXPORT_AGAIN)

    walker = _Walker(opset)
    inputs = []
    for info in infos:
        walker.values[_text(info.name)] = None
        readers = [_text(node.op_type) for node in graph.node if info.name in node.input]
        place = " of ".join(["the input", *readers[:1]])
        with walker.refusals.building(Layer(_text(info.name), "Input"), place):
            given, typed = typed_input(_text(info.name), _input_shape(info), _input_dtype(info))
            inputs.append(given)
            walker.values[info.name] = typed
    outputs = walker.run(graph)
    walker.refusals.raise_if_any()
    labels = [_text(info.name) for info in graph.output]
    program, runtime = build_program(inputs, outputs or [], labels), Runtime(model, infos, name)
    require_batch_axis(graph, infos, program, runtime)
    types = {info.type.tensor_type.elem_type for info in graph.output}
    epsilon = np.finfo(np.float64 if onnx.TensorProto.DOUBLE in types else np.float32).eps
    return TracedModel(program, runtime, epsilon=float(epsilon))


def _text(field: str | bytes) -> str:
    """Return a name as text. Protobuf hands back bytes for one that is not valid UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def _inline_functions(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
    """Return the model with each call of a local function replaced by its body."""
    from onnx.inliner import inline_local_functions

    try:
        return inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise Error(f"{name} has a damaged function: {error}", EXPORT_AGAIN) from None


def _input_dtype(info: onnx.ValueInfoProto) -> DTypeLike:
    """Return an input's element type, and refuse an input that is not a tensor."""
    if not info.type.HasField("tensor_type"):
        raise Unsupported("is not a tensor")
    return dtype_of(info.type.tensor_type.elem_type)


def _input_shape(info: onnx.ValueInfoProto) -> list[int]:
    """Return an input's shape. A dynamic batch axis is taken as 1, and no other size is guessed."""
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


def _layer_of(node: onnx.NodeProto) -> Layer:
    """Return the layer that a node's stages are labelled with.

    torch's exporter notes the module and the source line. Failing that, the layer is named after
    the node, its weights, its output or its operator.
    """
    notes = {entry.key: _text(entry.value) for entry in node.metadata_props}
    scopes = re.findall("'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))
    weights = [n.removesuffix(".weight") for n in map(_text, node.input) if n.endswith(".weight")]
    names = [*scopes[-2:-1], node.name, *weights, *node.output, node.op_type]
    line = source_line(notes.get("pkg.torch.onnx.stack_trace", ""))
    return Layer(_text(next(filter(None, names), "node")), _text(node.op_type), line)


def _needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes that the outputs depend on, in topological order.

    The file's own order is kept if it is valid. Otherwise it is that of a depth-first search.
    """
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
            reads[i] = [writer[name] for name in _names_read(graph.node[i]) if name in writer]
            stack += [(i, True), *((j, False) for j in reads[i])]
    in_order = all(j < i for i in reads for j in reads[i])  # as the standard asks
    return [graph.node[i] for i in (sorted(ordered) if in_order else ordered)]


def _names_read(node: onnx.NodeProto) -> list[str]:
    """Return the names of the values that a node reads, itself or inside its subgraphs."""
    inner = [n for attribute in node.attribute for n in attribute.g.node]
    return [*node.input, *(name for n in inner for name in _names_read(n))]


class _Walker:
    """Builds the nodes of a graph one by one, and collects the refusals of those that fail."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.refusals = Refusals()
        self.values: dict[str, Tracer | Items | None] = {}  # None where a refusal lies upstream
        self._weights: dict[str, onnx.TensorProto] = {}

    def run(self, graph: onnx.GraphProto) -> list[Tracer] | None:
        """Build a graph or a branch of one. Return its outputs, or None if any was refused."""
        self._weights.update((tensor.name, tensor) for tensor in graph.initializer)
        wanted = {info.name for info in graph.output}
        for node in _needed_nodes(graph):
            layer, results = _layer_of(node), None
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
        found = [tensor for tensor in outputs if isinstance(tensor, Tracer)]
        return found if len(found) == len(graph.output) else None

    def _value(self, name: str, role: str = "") -> Tracer | Items | None:
        """Return the value with this name. An initialiser becomes a constant when first read."""
        if name not in self.values:
            if name not in self._weights:
                raise ValueError(f"nothing computes {name!r}")
            label = f"{current_layer().name}.{role}" if role and "." not in name else _text(name)
            self.values[name] = Tracer.constant(array_of(self._weights[name]), label)
        return self.values[name]

    def _apply(self, node: onnx.NodeProto) -> Sequence[Tracer | Items] | None:
        """Build one node. Return its results, or None if it or one of its inputs was refused."""
        standard = node.domain in STANDARD_DOMAINS
        table = _TABLES.get(node.domain, {})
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
        return [result] if isinstance(result, Tracer | Items) else result
