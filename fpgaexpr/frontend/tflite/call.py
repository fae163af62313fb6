"""One operator of a TFLite file, as the functions of the operator table see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tflite

from ...ir import Array
from ..layers import pointwise
from ..tracer import Tracer
from ..values import Unsupported, current_layer
from .file import ABSENT, FileOperator, FileTensor, Quantisation, Subgraph, enum_names
from .tensors import decode, scale_of, zero_code
from .variables import Variables

# The limits of the activations that kernels fuse.
_CLAMPS: dict[str, tuple[float | None, float | None]] = {
    "NONE": (None, None),
    "RELU": (0, None),
    "RELU_N1_TO_1": (-1, 1),
    "RELU6": (0, 6),
}


@dataclass(frozen=True, eq=False)
class KernelCall:
    """An operator with its operands. `call[i]` is the values of input `i`, with codes decoded."""

    operator: FileOperator
    graph: Subgraph
    operands: Sequence[Tracer | None]  # as they are stored; None where one is left out
    variables: Variables
    batch: tuple[int, int] | None = None  # the file's batch size and the new one, if it changed

    def __getitem__(self, position: int) -> Tracer:
        return decode(self.stored(position), self.input(position))

    def __len__(self) -> int:
        return len(self.operands)

    def has(self, position: int) -> bool:
        """Return whether an optional input is given."""
        return position < len(self) and self.operator.inputs[position] != ABSENT

    def stored(self, position: int) -> Tracer:
        """Return an input as it is stored, which for a quantised tensor is its codes."""
        operand = self.operands[position] if self.has(position) else None
        if operand is None:
            raise ValueError(f"input {position} is missing")
        return operand

    def input(self, position: int) -> FileTensor:
        """Return the declaration of an input."""
        return self.graph.tensors[self.operator.inputs[position]]

    @property
    def output(self) -> FileTensor:
        """The declaration of the first output."""
        return self.graph.tensors[self.operator.outputs[0]]

    @property
    def is_quantised(self) -> bool:
        """Whether the result is stored as codes."""
        return self.output.quantisation is not None

    def array(self, position: int) -> Array:
        """Return an input that must be known when compiling, such as a shape."""
        return np.asarray(self.stored(position).value)

    def integers(self, position: int) -> list[int]:
        """Return an input that must be known when compiling, as a flat list."""
        return [int(number) for number in self.array(position).flat]

    def option(self, name: str) -> Any:
        """Return an option by the schema's name for it. Kernels take a missing one as 0."""
        return self.operator.options.get(name, 0)

    def weights(
        self, position: int, arrange: Callable[[Any], Any] = lambda w: w, role: str = "weight"
    ) -> Tracer:
        """Return the values of an input that holds weights, with their axes moved by `arrange`.

        Constant codes are moved before they are decoded, so that they reach their sum as integers.
        """
        stored, tensor = self.stored(position), self.input(position)
        if tensor.type == "UINT8" and not self.is_quantised:  # its bytes were meant as int8
            help = "convert the model with a current converter"
            raise Unsupported("has hybrid weights in an obsolete format", help)
        if not stored.is_constant:
            result: Tracer = arrange(self[position])
            return result
        name = f"{current_layer().name}.{role}"
        moved = Tracer.constant(arrange(self.array(position)), name)
        if tensor.quantisation is None:
            return moved

        def follow(parameter: Array) -> Array:
            padded = parameter.reshape((1,) * (stored.ndim - parameter.ndim) + parameter.shape)
            return np.asarray(arrange(padded)) if parameter.size > 1 else parameter

        scale, zero_point = tensor.quantisation.scale, tensor.quantisation.zero_point
        arranged = Quantisation(follow(scale), follow(zero_point))
        return decode(moved, replace(tensor, quantisation=arranged))

    def sum_scale(self, operand: FileTensor, weights: int) -> Array:
        """Return the scale of a sum of the products of a tensor and weights, for each channel."""
        return np.asarray(scale_of(operand) * scale_of(self.input(weights)).squeeze())

    def bias(
        self, position: int, operand: FileTensor, weights: int, role: str = "bias"
    ) -> Tracer | None:
        """Return the values of an optional bias.

        Kernels add an integer bias straight to their sum, whatever scale the file notes for it.
        """
        if not self.has(position):
            return None
        bias = self.stored(position)
        if bias.dtype.kind != "f":
            bias = pointwise.multiply(bias, self.sum_scale(operand, weights))
        name = f"{current_layer().name}.{role}"
        return Tracer.constant(bias.value, name) if bias.is_constant else bias

    @property
    def activation(self) -> str:
        """The schema's name for the operator's fused activation."""
        number = self.option("FusedActivationFunction")
        return enum_names(tflite.ActivationFunctionType).get(number, f"number {number}")

    def activate(self, y: Tracer) -> Tracer:
        """Apply the fused activation to real values, leaving out what the quantiser does anyway."""
        low, high = activation_limits(self.activation)
        if self.is_quantised:
            least, most = pointwise.integer_range(self.output.type.lower())
            scale, zero_point = scale_of(self.output).item(), zero_code(self.output)
            if low is not None and round(low / scale) + zero_point <= least:
                low = None
            if high is not None and round(high / scale) + zero_point >= most:
                high = None
        return pointwise.clip(y, low, high)


def activation_limits(activation: str) -> tuple[float | None, float | None]:
    """Return the lower and upper limit of a fused activation, or refuse one that is no clamp."""
    if activation not in _CLAMPS:
        help = "convert the model again; LiteRT's own kernels disagree on this activation"
        raise Unsupported(f"fuses the activation {activation}", help)
    return _CLAMPS[activation]


# A real result is quantised to its output's format. An integer result is stored as it is.
Kernel = Callable[[KernelCall], Tracer | Sequence[Tracer]]
