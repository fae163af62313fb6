"""An ONNX node as the operator table sees it, and ONNX's types and tensors in NumPy's terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from ...ir import Array
from ..layers.movement import concatenate, moveaxis, splice, stack, unstack
from ..layers.quantise import code_limits
from ..options import OpenShape
from ..tracer import Tracer, check_shape
from ..values import Unsupported

# Integer types that NumPy lacks, as their width and whether they are signed.
_NARROW = {"INT4": (4, True), "UINT4": (4, False), "INT2": (2, True), "UINT2": (2, False)}


@dataclass(frozen=True)
class Items:
    """An ONNX sequence, whose length is known."""

    tensors: Sequence[Tracer]
    stacked: Tracer | None = None  # all of them as one tensor, if that is how they came

    def extended(self, rows: Tracer) -> Items:
        """Return the sequence with each row of a tensor appended."""
        return Items([*self.tensors, *unstack(rows)], None if self.tensors else rows)

    def join(self, axis: int, new_axis: bool) -> Tracer:
        """Return the tensors stacked along a new axis, or concatenated along one of their own."""
        if self.stacked is None:
            return (stack if new_axis else concatenate)(self.tensors, axis)
        if new_axis:
            return moveaxis(self.stacked, 0, axis)
        first = self.tensors[0]
        axis = first.axis(axis)
        return moveaxis(self.stacked, 0, axis).reshape(splice(first.shape, axis, -1))


Operand = Tracer | Items


@dataclass(frozen=True)
class OnnxNode:
    """A node's traced inputs and decoded attributes. `node[i]` is an input that must be there."""

    inputs: Sequence[Operand | None]
    attributes: dict[str, Any]
    opset: int
    outputs: int  # how many the graph asks for

    def __getitem__(self, position: int) -> Tracer:
        tensor = self.optional(position)
        if tensor is None:
            raise ValueError(f"input {position + 1} is missing")
        return tensor

    def optional(self, position: int) -> Tracer | None:
        """Return the input at a position, or None if it was left out."""
        given = self.inputs[position] if position < len(self.inputs) else None
        if isinstance(given, Items):
            raise Unsupported("takes a sequence of tensors")
        return given

    def with_inputs(self, *inputs: Operand | None) -> OnnxNode:
        """Return the node with other inputs, to hand it to another operator."""
        return replace(self, inputs=inputs)

    @property
    def sequence(self) -> Items:
        """Return the first input, which must be a sequence."""
        if not isinstance(self.inputs[0], Items):
            raise ValueError("the first input is not a sequence")
        return self.inputs[0]

    @property
    def items(self) -> list[Tracer]:
        """Return the tensors of the sequence that is the first input."""
        return list(self.sequence.tensors)

    @property
    def tensors(self) -> list[Tracer]:
        """Return all the inputs that were given."""
        return [self[i] for i, given in enumerate(self.inputs) if given is not None]

    def get(self, name: str, default: Any = None) -> Any:
        """Return an attribute, or a default if the node lacks it."""
        return self.attributes.get(name, default)

    def need(self, name: str) -> Any:
        """Return an attribute that the node must have."""
        if name not in self.attributes:
            raise ValueError(f"the attribute {name!r} is missing")
        return self.attributes[name]

    def values(self, name: str, position: int, default: Any = None) -> Any:
        """Return the constant input at `position` as a list, or else the attribute `name`.

        Many settings are attributes in early opsets and inputs in later ones. `name` is "" for a
        setting that was never an attribute.
        """
        tensor = self.optional(position)
        return self.get(name, default) if tensor is None else np.ravel(tensor.value).tolist()

    def choice(self, name: str, default: str, known: Any) -> Any:
        """Return what `known` maps a text attribute to, and refuse a text that it lacks."""
        text = self.get(name, default)
        if text not in known:
            raise Unsupported(f"has {name}={text!r}", f"use one of {', '.join(known)}")
        return known[text]


Outputs = Operand | Sequence[Tracer]
Operator = Callable[[OnnxNode], Outputs]


def apply_operator(operator: Operator, node: OnnxNode) -> Tracer:
    """Return the first result of an operator that gives tensors."""
    result = operator(node)
    assert not isinstance(result, Items)
    return result if isinstance(result, Tracer) else result[0]


def plain(function: Callable[..., Tracer]) -> Operator:
    """Return the operator that calls a layer on the node's inputs, and reads no attribute."""
    return lambda node: function(*node.tensors)


def text_of(field: str | bytes) -> str:
    """Return a name as text. Protobuf hands back bytes for one that is not valid UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def declared_shape(info: onnx.ValueInfoProto) -> OpenShape | None:
    """Return a tensor's shape, with None for each open size, if the file gives it one."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    sizes = info.type.tensor_type.shape.dim
    return tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in sizes
    )


def dtype_of(element_type: int) -> np.dtype[Any]:
    """Return the NumPy type that stands for one of ONNX's.

    A type that NumPy lacks becomes a wider one, whose metadata holds the real name and limits.
    """
    name = TensorProto.DataType.Name(element_type)
    if name in _NARROW:
        return np.dtype(np.int8, metadata={"name": name, "limits": code_limits(*_NARROW[name])})
    if name == "BFLOAT16":
        return np.dtype(np.float32, metadata={"name": name})
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    if dtype.kind not in "biuf" or name.startswith(("FLOAT8", "FLOAT6", "FLOAT4")):
        raise Unsupported(f"holds {name} values", "use float32, float64 or integers")
    return dtype


def array_of(tensor: TensorProto) -> Array:
    """Return a stored tensor as an array whose type is the one that `dtype_of` gives."""
    check_shape(tensor.dims)
    if tensor.data_location == TensorProto.EXTERNAL:
        raise Unsupported(f"keeps {tensor.name!r} in a file that was not loaded")
    dtype = dtype_of(tensor.data_type)
    return onnx.numpy_helper.to_array(tensor).astype(dtype).view(dtype)


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    """Return an attribute as a Python value, with text decoded and tensors as arrays."""
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [text.decode() for text in value]
    if attribute.type == attribute.TENSOR:
        return array_of(value)
    return value.decode() if isinstance(value, bytes) else value
