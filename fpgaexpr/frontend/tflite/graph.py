"""Walks TFLite's subgraphs through the operator table, and follows control flow and variables."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...ir import Layer
from ..layers.pointwise import where
from ..refusals import Refusals
from ..tracer import Tracer
from ..values import Unsupported, current_layer
from .call import KernelCall
from .file import ABSENT, CONVERT_AGAIN, FileOperator, ModelFile, Subgraph
from .operators import OPERATORS
from .tensors import dtype_of, encode, is_constant, stored_array, zero_code
from .variables import Variables

CONTROL_FLOW = ("CALL_ONCE", "IF", "WHILE")
VARIABLES = ("ASSIGN_VARIABLE", "READ_VARIABLE", "VAR_HANDLE")

_MOST_BUILT = 20_000  # operators, counting each pass through a loop, which is unrolled
_DEEPEST_CALL = 16  # of subgraphs within subgraphs
_CUT_HELP = (
    "docs/operators.md lists what is supported; `outputs` keeps the part of the model before a "
    "layer, such as outputs=[{!r}]"
)

_Values = dict[int, Tracer | None]  # stored values by tensor; None where a refusal lies upstream
_VariableKey = tuple[str, str]  # a container, and a name within it


class _RefusedInside(Exception):
    """An operator of a called subgraph was refused, and that has been recorded."""


def needed_operators(graph: Subgraph, outputs: Sequence[int]) -> list[int]:
    """Return the positions of the operators that these tensors depend on, in this call or later."""
    keys, wanted = _variable_keys(graph), set(outputs)
    needed: set[int] = set()
    read: set[_VariableKey | None] = set()
    has_calls = any(operator.kind in ("IF", "WHILE") for operator in graph.operators)
    while True:
        count = len(read)
        for position, operator in reversed(list(enumerate(graph.operators))):
            key = keys.get(operator.inputs[0]) if operator.inputs else None
            writes_state = operator.kind == "ASSIGN_VARIABLE" and (has_calls or key in read)
            if (
                writes_state
                or operator.kind in CONTROL_FLOW
                or wanted.intersection(operator.outputs)
            ):
                needed.add(position)
                wanted.update(operator.inputs)
                read.add(key)
        if len(read) == count:  # or else a later operator may write what was found to be read
            return sorted(needed)


def _variable_keys(graph: Subgraph) -> dict[int, _VariableKey]:
    """Return the variable that each of a subgraph's handles stands for."""
    return {
        handle: (str(op.options.get("Container") or ""), str(op.options.get("SharedName") or ""))
        for op in graph.operators
        if op.kind == "VAR_HANDLE"
        for handle in op.outputs
    }


def _assigned_variables(file: ModelFile) -> set[_VariableKey | None]:
    """Return the variables that are written outside an initialiser. The rest are constants."""
    operators = file.subgraphs[0].operators
    once = {op.options.get("InitSubgraphIndex") for op in operators if op.kind == "CALL_ONCE"}
    assigned: set[_VariableKey | None] = set()
    for number, graph in enumerate(file.subgraphs):
        if number not in once:
            writers = (op for op in graph.operators if op.kind == "ASSIGN_VARIABLE" and op.inputs)
            assigned.update(map(_variable_keys(graph).get, (op.inputs[0] for op in writers)))
    return assigned


class GraphWalker:
    """Builds operators one by one, and collects the refusals of those that fail."""

    def __init__(
        self, file: ModelFile, variables: Variables, batch: tuple[int, int] | None
    ) -> None:
        self.refusals = Refusals(malformed_help=f"the TFLite file may be damaged; {CONVERT_AGAIN}")
        self._file, self._variables, self._batch = file, variables, batch
        self._assigned = _assigned_variables(file)
        self._keys = {graph: _variable_keys(graph) for graph in file.subgraphs}
        self._initial: dict[_VariableKey, Tracer] = {}  # as an initialiser left each variable
        self._is_initialising = False
        self._layers: dict[FileOperator, Layer] = {}
        self._names: set[str] = set()
        self._built = self._depth = 0

    def run(
        self, graph: Subgraph, given: Mapping[int, Tracer], positions: Sequence[int]
    ) -> _Values:
        """Build the operators at these positions of a subgraph, and return every stored value."""
        values: _Values = dict(given)
        for position in positions:
            operator = graph.operators[position]
            results: Sequence[Tracer | None] = [None] * len(operator.outputs)
            with self.refusals.building(self._layer_of(graph, position), operator.kind):
                if all(values.get(index, True) is not None for index in operator.inputs):
                    results = self._apply(graph, operator, values) or results
            values.update(zip(operator.outputs, results, strict=True))
        return values

    def value(self, graph: Subgraph, index: int, values: _Values) -> Tracer | None:
        """Return a tensor as it is stored. A constant is read when it is first needed."""
        if index not in values:
            tensor = graph.tensors[index]
            if not is_constant(tensor):
                raise ValueError(f"nothing computes the tensor {tensor.name!r}")
            name = f"{current_layer().name}.constant"
            values[index] = Tracer.constant(stored_array(tensor), name)
        return values[index]

    def _layer_of(self, graph: Subgraph, position: int) -> Layer:
        """Return the layer that an operator's stages are labelled with.

        The converter names a result after every node that it fused, as in `net/dense/MatMul;net/
        dense/BiasAdd`. The bias comes from the user's own layer. A layer with no such name is named
        after its operator and its position.
        """
        operator = graph.operators[position]
        if operator not in self._layers:
            text = graph.tensors[operator.outputs[0]].name[:1000] if operator.outputs else ""
            paths = [part.split("/") for part in text.split(";")]
            scopes = [path[path.index("BiasAdd", 1) - 1] for path in paths if "BiasAdd" in path[1:]]
            name = next(filter(None, [*scopes, *paths[0][-2:-1]]), "")
            if not name or name in self._names:
                name = f"{name or re.sub(r'^the | .*', '', operator.kind.lower())}_{position}"
            self._names.add(name)
            self._layers[operator] = Layer(name, operator.kind)
        return self._layers[operator]

    def _apply(self, graph: Subgraph, operator: FileOperator, values: _Values) -> list[Tracer]:
        """Build one operator, and return its stored results, or none if it was refused."""
        self._built += 1
        if operator.kind in VARIABLES:
            return self._access_variable(graph, operator, values)
        control: dict[str, Callable[[KernelCall], Sequence[Tracer]]] = {
            "CALL_ONCE": self._initialise,
            "IF": self._branch,
            "WHILE": self._loop,
        }
        kernel = control.get(operator.kind) or OPERATORS.get(operator.kind)
        if kernel is None:
            names = [graph.tensors[index].name for index in operator.inputs if index in values]
            fault = f"uses {operator.kind}, which is not supported"
            self.refusals.add(current_layer(), fault, _CUT_HELP.format(names[0]) if names else None)
            return []
        operands = [
            None
            if index == ABSENT or graph.tensors[index].is_variable
            else self.value(graph, index, values)
            for index in operator.inputs
        ]
        try:
            result = kernel(KernelCall(operator, graph, operands, self._variables, self._batch))
        except _RefusedInside:
            return []
        results = [result] if isinstance(result, Tracer) else result
        if len(results) != len(operator.outputs):
            raise ValueError(f"it gives {len(results)} tensors, and has {len(operator.outputs)}")
        return [encode(y, graph.tensors[i]) for y, i in zip(results, operator.outputs, strict=True)]

    def _access_variable(
        self, graph: Subgraph, operator: FileOperator, values: _Values
    ) -> list[Tracer]:
        """Build VAR_HANDLE, READ_VARIABLE or ASSIGN_VARIABLE. A handle is known by its tensor."""
        if operator.kind == "VAR_HANDLE":
            return [Tracer.constant(0)] * len(operator.outputs)
        key = self._keys[graph].get(operator.inputs[0])
        if key is None:
            raise Unsupported("is handed a variable from another subgraph")
        if operator.kind == "ASSIGN_VARIABLE":
            value = self.value(graph, operator.inputs[1], values)
            assert value is not None
            if self._is_initialising:
                self._initial[key] = value
            else:
                self._variables.current[key] = value
            return []
        (tensor,) = (graph.tensors[index] for index in operator.outputs)
        initial = self._initial.get(key)
        if initial is None:
            initial = Tracer.constant(np.full(tensor.shape, zero_code(tensor), dtype_of(tensor)))
        if self._is_initialising or key not in self._assigned:
            return [encode(initial, tensor)]
        return [encode(self._variables.read(key, key[1], initial), tensor)]

    def _call(self, number: int, arguments: Sequence[Tracer]) -> list[Tracer]:
        """Build a whole subgraph on these arguments, and return its outputs."""
        if self._depth >= _DEEPEST_CALL or not 0 < number < len(self._file.subgraphs):
            raise ValueError(f"it calls subgraph {number}, which is missing or calls itself")
        if self._built > _MOST_BUILT:
            help = "use a shorter sequence, or a layer that the converter fuses, such as an LSTM"
            raise Unsupported(f"unrolls to more than {_MOST_BUILT:,} operators", help)
        graph = self._file.subgraphs[number]
        given = dict(zip(graph.inputs, arguments, strict=True))
        self._built += 1
        self._depth += 1
        values = self.run(graph, given, range(len(graph.operators)))
        self._depth -= 1
        if self.refusals.count:
            raise _RefusedInside
        outputs = [self.value(graph, index, values) for index in graph.outputs]
        return [output for output in outputs if output is not None]

    def _initialise(self, call: KernelCall) -> list[Tracer]:
        """Build CALL_ONCE, whose subgraph gives the variables their values after a reset."""
        self._is_initialising = True
        try:
            return self._call(call.option("InitSubgraphIndex"), [])
        finally:
            self._is_initialising = False

    def _branch(self, call: KernelCall) -> list[Tracer]:
        """Build IF. Unless its condition is constant, both branches run and one is chosen."""
        condition, *arguments = map(call.stored, range(len(call)))
        branches = call.option("ThenSubgraphIndex"), call.option("ElseSubgraphIndex")
        if condition.is_constant:
            return self._call(branches[0] if condition else branches[1], arguments)
        before = dict(self._variables.current)
        chosen, otherwise = (self._call(number, arguments) for number in branches)
        if any(before.get(key) is not value for key, value in self._variables.current.items()):
            raise Unsupported("uses state in a branch that depends on the input")
        if [y.shape for y in chosen] != [y.shape for y in otherwise]:
            raise Unsupported("gives a shape that depends on the input")
        return [where(condition.reshape(()), *pair) for pair in zip(chosen, otherwise, strict=True)]

    def _loop(self, call: KernelCall) -> list[Tracer]:
        """Build WHILE by unrolling it. Its condition must not depend on the model's input."""
        carried = list(map(call.stored, range(len(call))))
        while True:
            (goes_on,) = self._call(call.option("CondSubgraphIndex"), carried)
            if not goes_on.is_constant:
                help = "convert the model with a fixed number of steps, and with no masking"
                raise Unsupported("repeats a number of times that depends on the input", help)
            if not goes_on:
                return carried
            carried = self._call(call.option("BodySubgraphIndex"), carried)
