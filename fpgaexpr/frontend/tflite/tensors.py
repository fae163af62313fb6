"""Converts between what a tensor stores, which may be codes, and the values that it stands for."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...ir import Array, PortFormat, Type
from ..layers import pointwise
from ..layers.quantise import dequantise, quantise
from ..tracer import Tracer
from ..values import Unsupported
from .file import FileTensor

_INTEGERS = ("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32")
_DTYPES = {
    name: np.dtype(name.lower()).newbyteorder("<")
    for name in (*_INTEGERS, "BOOL", "FLOAT16", "FLOAT32", "FLOAT64")
} | {"INT4": np.dtype(np.int8)}


def dtype_of(tensor: FileTensor) -> np.dtype[Any]:
    """Return NumPy's type for a tensor's elements, or refuse a tensor that has none."""
    if tensor.obstacle:
        help = "convert the model with dense weights, quantised for each tensor or each channel"
        raise Unsupported(f"has the tensor {tensor.name!r}, which is {tensor.obstacle}", help)
    if tensor.type not in _DTYPES:
        help = "convert the model with float, int8 or int16 tensors"
        raise Unsupported(f"has the tensor {tensor.name!r}, which holds {tensor.type}", help)
    return _DTYPES[tensor.type]


def is_constant(tensor: FileTensor) -> bool:
    """Return whether the file holds a tensor's elements. One without elements needs no buffer."""
    return bool(tensor.data.size) or 0 in tensor.shape


def stored_array(tensor: FileTensor) -> Array:
    """Return the elements of a constant. Those of INT4 come two to a byte, the low half first."""
    dtype, count, is_packed = dtype_of(tensor), math.prod(tensor.shape), tensor.type == "INT4"
    needed = (count + 1) // 2 if is_packed else count * dtype.itemsize
    if tensor.data.size < needed:
        raise ValueError(f"tensor {tensor.name!r} has {tensor.data.size} bytes, and needs {needed}")
    data = tensor.data[:needed]
    if is_packed:
        data = (np.stack([data << 4, data], 1).view(np.int8) >> 4).ravel()[:count]
    return np.array(data != 0 if dtype.kind == "b" else data.view(dtype)).reshape(tensor.shape)


def zero_code(tensor: FileTensor) -> int:
    """Return what a tensor stores for the value 0."""
    return tensor.quantisation.zero_point.item() if tensor.quantisation else 0


def scale_of(tensor: FileTensor) -> Array:
    """Return the scales of a tensor that its operator needs to be quantised."""
    if tensor.quantisation is None:
        raise ValueError(f"tensor {tensor.name!r} has no scale")
    return tensor.quantisation.scale


def port_format(tensor: FileTensor) -> PortFormat | None:
    """Return the format that a design keeps for a port that holds this tensor, if it is integer."""
    dtype = dtype_of(tensor)
    if dtype.kind not in "iu":
        return None
    if tensor.quantisation is None:
        return PortFormat(dtype.name)
    if tensor.quantisation.scale.size > 1:
        raise Unsupported("has a scale for each channel", "quantise the ports with one scale each")
    return PortFormat(dtype.name, tensor.quantisation.scale.item(), zero_code(tensor))


def decode(stored: Tracer, tensor: FileTensor) -> Tracer:
    """Return the values that a tensor's stored elements stand for."""
    if tensor.quantisation is None:
        return stored
    parameters = tensor.quantisation.scale, tensor.quantisation.zero_point
    return dequantise(stored, *map(Tracer.constant, parameters))


def encode(result: Tracer, tensor: FileTensor) -> Tracer:
    """Return what a tensor stores for an operator's result.

    A real result is quantised. An integer one is taken to hold the tensor's codes already.
    """
    dtype = dtype_of(tensor)
    if tensor.quantisation is None:
        return pointwise.cast(result, dtype)
    if result.type is Type.REAL:
        low, high = pointwise.integer_range(dtype)
        scale, zero_point = tensor.quantisation.scale, tensor.quantisation.zero_point
        if np.any((zero_point < low) | (zero_point > high)):
            raise ValueError(f"the zero point of tensor {tensor.name!r} is no {dtype.name}")
        result = quantise(result, Tracer.constant(scale), Tracer.constant(zero_point), low, high)
    elif result.dtype != dtype:
        raise ValueError(f"tensor {tensor.name!r} holds {dtype}, and is given {result.dtype}")
    return Tracer(result.source, result.shape, dtype)
