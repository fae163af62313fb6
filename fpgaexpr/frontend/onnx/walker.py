"""Builds the nodes of an ONNX graph through the operator tables."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import onnx

from ...ir import Layer
from ..boundary import source_line
from ..refusals import Refusals
from ..tracer import Tracer
from ..values import Unsupported, current_layer
from .advice import USUAL_HELP, advise_constant, advise_on_operator
from .file import STANDARD_DOMAINS
from .node import Items, OnnxNode, Operand, Operator, array_of, attribute_value, text_of
from .order import needed_nodes

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")  # whose inputs 1 and 2 are weight and bias

Results = Operand | Sequence[Operand] | None  # None if a refusal lies inside a subgraph
Control = Callable[["Walker", OnnxNode], Results]  # an operator that builds subgraphs
# Is given each node, its operands, and the function that would build it from them.
Interceptor = Callable[[onnx.NodeProto, OnnxNode, Callable[[OnnxNode], Results]], Results]


@dataclass(frozen=True, eq=False)
class Walker:
    """The values that a graph can see, and the refusals of the nodes that could not be built.

    A value is None where a refusal lies upstream. An initialiser is decoded when it is first read.
    """

    tables: Mapping[str, Mapping[str, Operator]]  # by domain
    controls: Mapping[str, Control]
    opset: int
    intercept: Interceptor | None = None
    refusals: Refusals = field(default_factory=lambda: Refusals(USUAL_HELP))
    values: ChainMap[str, Operand | onnx.TensorProto | None] = field(default_factory=ChainMap)

    def enter(self, values: Mapping[str, Operand | None]) -> Walker:
        """Return a walker for a subgraph, which sees these values and all of the present ones."""
        return replace(self, values=self.values.new_child(dict(values)))

    def run(self, graph: onnx.GraphProto, is_main: bool = False) -> list[Operand] | None:
        """Build a graph. Return its outputs, or None if any was refused."""
        for tensor in graph.initializer:
            self.values.maps[0].setdefault(tensor.name, tensor)
        ports = [info.name for info in graph.output if is_main]
        for node in needed_nodes(graph):
            self.build(node, ports)
        outputs = []
        for info in graph.output:
            with self.refusals.building(Layer(text_of(info.name), "Output"), "the output"):
                outputs.append(self.value(info.name))
        found = [output for output in outputs if output is not None]
        return found if len(found) == len(graph.output) else None

    def build(self, node: onnx.NodeProto, ports: Sequence[str] = ()) -> None:
        """Build one node, or record why it is refused. `ports` names the program's outputs."""
        layer, built = _layer_of(node), {}
        with self.refusals.building(layer, layer.kind):
            results = self._apply(node)
            results = [results] if isinstance(results, Tracer | Items) else results
            if results is not None and any(node.output[len(results) :]):
                raise Unsupported(f"asks for output {len(results) + 1}")
            for name, result in zip(node.output, results or (), strict=False):
                if name in ports and (isinstance(result, Items) or not result.size):
                    raise Unsupported("gives an output that is empty, or is not one tensor")
            built = dict(zip(node.output, results or (), strict=False))
        self.values.update({name: built.get(name) for name in node.output})

    def value(self, name: str, role: str = "") -> Operand | None:
        """Return the value with this name. `role` names an initialiser that has no good name."""
        scope = next((scope for scope in self.values.maps if name in scope), None)
        if scope is None:
            raise ValueError(f"nothing computes {name!r}")
        found = scope[name]
        if isinstance(found, onnx.TensorProto):
            label = f"{current_layer().name}.{role}" if role and "." not in name else text_of(name)
            found = scope[name] = Tracer.constant(array_of(found), label)
        return found

    def operands(self, node: onnx.NodeProto) -> OnnxNode | None:
        """Return a node's inputs and attributes, or None if one of the inputs was refused."""
        roles = {1: "weight", 2: "bias"} if node.op_type in WEIGHTED else {}
        inputs = [self.value(n, roles.get(i, "")) if n else None for i, n in enumerate(node.input)]
        if any(name and tensor is None for name, tensor in zip(node.input, inputs, strict=True)):
            return None
        attributes = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
        return OnnxNode(inputs, attributes, self.opset, len(node.output))

    def knows(self, node: onnx.NodeProto) -> bool:
        """Return whether a node's operator is supported."""
        return self._operator(node) is not None

    def _operator(self, node: onnx.NodeProto) -> Callable[[OnnxNode], Results] | None:
        if node.domain in STANDARD_DOMAINS and node.op_type in self.controls:
            return partial(self.controls[node.op_type], self)
        return self.tables.get(node.domain, {}).get(node.op_type)

    def _apply(self, node: onnx.NodeProto) -> Results:
        """Return the results of one node, or None if it or one of its inputs was refused."""
        operator = self._operator(node)
        if operator is None:
            self.refusals.add(current_layer(), *advise_on_operator(node))
            return None
        call = self.operands(node)
        if call is None:
            return None
        try:
            return self.intercept(node, call, operator) if self.intercept else operator(call)
        except Unsupported as error:
            raise advise_constant(error, call) from None


def _layer_of(node: onnx.NodeProto) -> Layer:
    """Return the layer that a node's stages are labelled with.

    torch's exporter notes the module and the source line. Failing that, the layer is named after
    the node, its weights, its output or its operator.
    """
    notes = {entry.key: text_of(entry.value) for entry in node.metadata_props}
    scopes = re.findall("'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))
    weights = [n.removesuffix(".weight") for n in map(text_of, node.input) if n.endswith(".weight")]
    names = [*scopes[-2:-1], node.name, *weights, *node.output, node.op_type]
    line = source_line(notes.get("pkg.torch.onnx.stack_trace", ""))
    return Layer(text_of(next(filter(None, names), "node")), text_of(node.op_type), line)
