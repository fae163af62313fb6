"""What an entry of the operator table is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from ...ir import Array
from ..layers.quantise import limits
from ..tensor import Tensor, checked
from ..values import Unsupported

# Integer types that NumPy lacks, as their width and whether they are signed.
_NARROW = {"INT4": (4, True), "UINT4": (4, False), "INT2": (2, True), "UINT2": (2, False)}


@dataclass(frozen=True)
class Items:
    """An ONNX sequence, whose length is known."""

    tensors: Sequence[Tensor]


@dataclass(frozen=True)
class OnnxNode:
    inputs: Sequence[Tensor | Items | None]
    attributes: dict[str, Any]
    opset: int
    outputs: int

    def __getitem__(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise ValueError(f"input {position + 1} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        given = self.inputs[position] if position < len(self.inputs) else None
        if isinstance(given, Items):
            raise Unsupported("takes a sequence of tensors")
        return given

    @property
    def items(self) -> list[Tensor]:
        """The sequence that is the first input."""
        if not isinstance(self.inputs[0], Items):
            raise ValueError("the first input is not a sequence")
        return list(self.inputs[0].tensors)

    @property
    def tensors(self) -> list[Tensor]:
        return [self[i] for i, given in enumerate(self.inputs) if given is not None]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def need(self, name: str) -> Any:
        if name not in self.attributes:
            raise ValueError(f"the attribute {name!r} is missing")
        return self.attributes[name]

    def listed(self, name: str, position: int, default: Any = None) -> Any:
        """A list that is an attribute in early opsets and a constant input in later ones."""
        tensor = self.optional(position)
        return self.get(name, default) if tensor is None else np.ravel(tensor.value).tolist()

    def choice(self, name: str, default: str, known: Any) -> Any:
        """What a mapping gives for a text attribute."""
        text = self.get(name, default)
        if text not in known:
            raise Unsupported(f"has {name}={text!r}", f"use one of {', '.join(known)}")
        return known[text]


Operator = Callable[[OnnxNode], Tensor | Items | Sequence[Tensor]]


def plain(function: Callable[..., Tensor]) -> Operator:
    """An operator that is a function of its inputs alone."""
    return lambda node: function(*node.tensors)


def dtype_of(element_type: int) -> np.dtype[Any]:
    """The NumPy type that stands for one of ONNX's. If it is not the same, it has metadata."""
    name = TensorProto.DataType.Name(element_type)
    if name in _NARROW:
        return np.dtype(np.int8, metadata={"name": name, "limits": limits(*_NARROW[name])})
    if name == "BFLOAT16":
        return np.dtype(np.float32, metadata={"name": name})
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    if dtype.kind not in "biuf" or name.startswith(("FLOAT8", "FLOAT6", "FLOAT4")):
        raise Unsupported(f"holds {name} values", "use float32, float64 or integers")
    return dtype


def array_of(tensor: TensorProto) -> Array:
    checked(tensor.dims)
    if tensor.data_location == TensorProto.EXTERNAL:
        raise Unsupported(f"keeps {tensor.name!r} in a file that was not loaded")
    dtype = dtype_of(tensor.data_type)
    return onnx.numpy_helper.to_array(tensor).astype(dtype).view(dtype)


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [text.decode() for text in value]
    if attribute.type == attribute.TENSOR:
        return array_of(value)
    return value.decode() if isinstance(value, bytes) else value
