"""The program that `runtime` starts, to run a model on LiteRT's reference kernels.

It reads pickled requests from its input, and answers each on its output. The first describes the
model, and each later one is a call. It runs by its path, and so imports nothing of fpgaexpr.
"""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

_CODE, _TYPE = schema.BuiltinOperator, schema.TensorType
# The operators whose kernels quantise a float input as they run, if their weights are quantised.
_HYBRID = {
    _CODE.BATCH_MATMUL,
    _CODE.CONV_2D,
    _CODE.DEPTHWISE_CONV_2D,
    _CODE.FULLY_CONNECTED,
    _CODE.SVDF,
    _CODE.TRANSPOSE_CONV,
    _CODE.UNIDIRECTIONAL_SEQUENCE_LSTM,
}


def _kind(model: Any, operator: Any) -> int:
    code = model.operatorCodes[operator.opcodeIndex]
    return int(max(code.builtinCode, code.deprecatedBuiltinCode))


def _dequantise_hybrid_weights(model: Any, graph: Any) -> None:
    """Put LiteRT's DEQUANTIZE before each hybrid operator's weights, so that it runs in float.

    That is what fpgaexpr computes, and leaves no rounding noise to hide a mistake in.
    """
    operators = []
    for operator in graph.operators or ():
        if (
            _kind(model, operator) in _HYBRID
            and graph.tensors[operator.outputs[0]].type == _TYPE.FLOAT32
        ):
            operator.inputs = list(operator.inputs)
            for position, index in enumerate(operator.inputs):
                if index >= 0 and graph.tensors[index].type in (_TYPE.INT8, _TYPE.INT4):
                    operator.inputs[position] = decoded = len(graph.tensors)
                    graph.tensors.append(schema.TensorT(shape=graph.tensors[index].shape))
                    operators.append(schema.OperatorT(len(model.operatorCodes), [index], [decoded]))
        operators.append(operator)
    graph.operators = operators


def _traced_part(content: bytes, operators: Sequence[int], outputs: Sequence[int]) -> bytes:
    """Return the file of a model that has only these operators and outputs in its main graph."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    main = model.subgraphs[0]
    main.operators, main.outputs = [main.operators[p] for p in operators], list(outputs)
    model.signatureDefs = model.metadata = None
    for buffer in model.buffers or ():
        if buffer.offset > 1:  # its data lies after the FlatBuffer, and would be left behind
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    for graph in model.subgraphs:
        _dequantise_hybrid_weights(model, graph)
    # LiteRT looks for a kernel for every listed code, so those that nothing uses must go.
    dequantise = schema.OperatorCodeT(_CODE.DEQUANTIZE, builtinCode=_CODE.DEQUANTIZE)
    used = {operator.opcodeIndex for graph in model.subgraphs for operator in graph.operators}
    codes = enumerate([*(model.operatorCodes or ()), dequantise])
    model.operatorCodes = [code if index in used else dequantise for index, code in codes]
    builder = flatbuffers.Builder(len(content))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class _Session:
    """One model in an interpreter. `cleared` has the code that each of some tensors restarts at."""

    def __init__(
        self,
        content: bytes,
        operators: Sequence[int],
        shapes: Mapping[int, Sequence[int]],
        outputs: Sequence[int],
        cleared: Mapping[int, int],
    ) -> None:
        self._interpreter = interpreter = Interpreter(
            model_content=_traced_part(content, operators, outputs),
            experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        )
        for index, shape in shapes.items():
            interpreter.resize_tensor_input(index, shape)
        interpreter.allocate_tensors()
        self._outputs = outputs
        self._cleared = {
            index: np.full_like(interpreter.get_tensor(index), code)
            for index, code in cleared.items()
        }

    def run(self, feed: Mapping[int, Any]) -> list[Any]:
        """Call the model on the stored values of its inputs, and return those of its outputs."""
        for index, value in {**self._cleared, **feed}.items():
            self._interpreter.set_tensor(index, value)
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index) for index in self._outputs]


def _serve() -> None:
    """Answer requests until the input closes. A failure is answered with its reason, as text."""
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # whatever a kernel prints must stay out of the answers
        try:
            session = _Session(*pickle.load(sys.stdin.buffer))
            answer: object = None
            while True:
                pickle.dump(answer, answers)
                answers.flush()
                answer = session.run(pickle.load(sys.stdin.buffer))
        except Exception as error:  # LiteRT raises several kinds, and all mean the same here
            pickle.dump(" ".join(str(error).split()).strip(" ."), answers)


if __name__ == "__main__":
    _serve()
