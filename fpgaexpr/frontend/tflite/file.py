"""Reads a TFLite file into plain records, and refuses one that is damaged or enormous.

A FlatBuffer is read in place, by following offsets that nothing has checked. So every table is
visited here, once, and the rest of the front end sees only records whose indices are in range.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tflite

from ...errors import Error
from ...ir import Array, Shape
from ..tracer import MOST_ELEMENTS

CONVERT_AGAIN = "convert the model again, and check that the whole file was copied"
ABSENT = -1  # in place of the index of an optional input

_SCHEMA_VERSION = 3
_MOST_BYTES = 1 << 30
_MOST_TABLES = 200_000  # tensors and operators together; a large vision model has a thousand
_MOST_DIMENSIONS = 16
# Offsets may point at the same data many times over, so what is copied out is limited too.
_MOST_COPIED = 1 << 25  # bytes of names, and elements of index lists and scales

# What the FlatBuffers runtime raises when an offset leads outside the file.
_BAD_OFFSET = (struct.error, TypeError, ValueError, IndexError, OverflowError)

_Item = TypeVar("_Item")


@dataclass(frozen=True, eq=False)
class Quantisation:
    """The meaning of a tensor's codes: `real = scale * (code - zero_point)`.

    Both arrays broadcast to the tensor's shape.
    """

    scale: Array
    zero_point: Array


@dataclass(frozen=True, eq=False)
class FileTensor:
    """A tensor as the file declares it."""

    name: str
    type: str  # the schema's name for it, such as "INT8"
    shape: Shape
    open_axes: tuple[int, ...]  # those whose size the converter left open, and stored as 1
    quantisation: Quantisation | None
    data: Array  # the bytes of a constant; empty for any other tensor
    is_variable: bool  # whether an operator keeps its state in it
    obstacle: str = ""  # how it is stored, if that is a way which is not supported


@dataclass(frozen=True, eq=False)
class FileOperator:
    """One call of a kernel. Its tensors are given by their index in the subgraph."""

    kind: str  # the schema's name for a builtin operator, or a phrase that names a custom one
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]  # tensors that only carry the scales inside a fused operator
    options: Mapping[str, Any]  # by the schema's names, such as "StrideW"


@dataclass(frozen=True, eq=False)
class Subgraph:
    """The model's main graph, or a body that one of its operators calls."""

    tensors: tuple[FileTensor, ...]
    operators: tuple[FileOperator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class ModelFile:
    """The contents of a TFLite file. The first subgraph is the model."""

    content: bytes
    subgraphs: tuple[Subgraph, ...]
    signature_names: Mapping[int, str]  # the converter's short names for the model's ports


def read(path: Path) -> ModelFile:
    """Read a TFLite file."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise _too_large(path, f"{_MOST_BYTES:,} bytes")
        content = path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    if not tflite.Model.ModelBufferHasIdentifier(content, 0):
        raise Error(f"{path} is damaged, or is not a TFLite file", CONVERT_AGAIN)
    try:
        return _Reader(content, path).model()
    except _Damage as damage:
        raise Error(f"{path} is a damaged TFLite file: {damage}", CONVERT_AGAIN) from None
    except _BAD_OFFSET:
        fault = "it is cut short, or an offset in it is wrong"
        raise Error(f"{path} is a damaged TFLite file: {fault}", CONVERT_AGAIN) from None


def _too_large(path: Path, limit: str) -> Error:
    return Error(
        f"{path} is a TFLite file with more than {limit}, so it is too large or it is damaged",
        help=f"use a smaller model, or {CONVERT_AGAIN}",
    )


class _Damage(Exception):
    """The file contradicts itself. The message says where."""


@cache
def enum_names(enum: type) -> dict[int, str]:
    """Return the names of one of the schema's enumerations, by their numbers."""
    return {number: name for name, number in vars(enum).items() if name[0].isupper()}


class _Reader:
    """Copies the tables of one file into records, and counts what that takes."""

    def __init__(self, content: bytes, path: Path) -> None:
        self._content, self._path = content, path
        self._root = tflite.Model.GetRootAs(content, 0)
        self._tables = self._copied = self._constant_bytes = 0

    def model(self) -> ModelFile:
        root = self._root
        if root.Version() != _SCHEMA_VERSION:
            raise _Damage(f"its schema has version {root.Version()}, and not {_SCHEMA_VERSION}")
        kinds = self._each(root, "OperatorCodes", self._operator_kind)
        subgraphs = self._each(root, "Subgraphs", lambda graph: self._subgraph(graph, kinds))
        if not subgraphs or not subgraphs[0].outputs:
            raise _Damage("it has no outputs")
        signatures = self._each(root, "SignatureDefs", self._signature_names)
        return ModelFile(self._content, subgraphs, next(filter(None, signatures), {}))

    def _each(self, table: Any, field: str, convert: Callable[[Any], _Item]) -> tuple[_Item, ...]:
        """Convert every table in a vector of them."""
        count = getattr(table, f"{field}Length")()
        self._tables += count
        if self._tables > _MOST_TABLES:
            raise _too_large(self._path, f"{_MOST_TABLES:,} tensors and operators")
        return tuple(convert(getattr(table, field)(index)) for index in range(count))

    def _count_copy(self, size: int) -> None:
        self._copied += size
        if self._copied > _MOST_COPIED:
            raise _too_large(self._path, f"{_MOST_COPIED:,} bytes of names, shapes and scales")

    def _text(self, field: bytes | None) -> str:
        self._count_copy(len(field or b""))
        return (field or b"").decode(errors="replace")

    def _numbers(self, table: Any, field: str) -> Array:
        """Return a vector of numbers, which is empty if the table leaves it out."""
        count = getattr(table, f"{field}Length")()
        numbers: Array = getattr(table, f"{field}AsNumpy")() if count else np.zeros(0, np.int32)
        self._count_copy(numbers.nbytes)
        return numbers

    def _indices(self, table: Any, field: str, count: int, lowest: int = 0) -> tuple[int, ...]:
        """Return a vector of indices into `count` tensors."""
        indices = self._numbers(table, field)
        if np.any((indices < lowest) | (indices >= count)):
            raise _Damage(f"a list of {field.lower()} names a tensor that does not exist")
        return tuple(indices.tolist())

    def _operator_kind(self, code: Any) -> str:
        number = code.BuiltinCode()
        if number == tflite.BuiltinOperator.CUSTOM:
            return f"the custom operator {self._text(code.CustomCode())!r}"
        return enum_names(tflite.BuiltinOperator).get(number, f"builtin operator {number}")

    def _signature_names(self, signature: Any) -> dict[int, str]:
        """Return the names that a signature of the main graph gives to tensors, by their index."""
        if signature.SubgraphIndex():
            return {}
        return {
            index: name
            for side in ("Inputs", "Outputs")
            for index, name in self._each(
                signature, side, lambda port: (port.TensorIndex(), self._text(port.Name()))
            )
        }

    def _subgraph(self, graph: Any, kinds: tuple[str, ...]) -> Subgraph:
        tensors = self._each(graph, "Tensors", self._tensor)
        count = len(tensors)

        def operator(table: Any) -> FileOperator:
            if table.OpcodeIndex() >= len(kinds):
                raise _Damage("an operator has a code that the file does not list")
            return FileOperator(
                kinds[table.OpcodeIndex()],
                self._indices(table, "Inputs", count, ABSENT),
                self._indices(table, "Outputs", count),
                self._indices(table, "Intermediates", count),
                self._options(table),
            )

        ports = self._indices(graph, "Inputs", count), self._indices(graph, "Outputs", count)
        return Subgraph(tensors, self._each(graph, "Operators", operator), *ports)

    def _options(self, operator: Any) -> dict[str, Any]:
        """Return every field of an operator's options, whichever table the schema has for them."""
        stored = operator.BuiltinOptions()
        name = enum_names(tflite.BuiltinOptions).get(operator.BuiltinOptionsType(), "NONE")
        if stored is None or name == "NONE":
            return {}
        table = getattr(tflite, name)()
        table.Init(stored.Bytes, stored.Pos)
        options: dict[str, Any] = {}
        for field, getter in vars(type(table)).items():
            if hasattr(table, f"{field}AsNumpy"):
                options[field] = self._numbers(table, field).tolist()
            elif _is_scalar_getter(field, getter):
                value = getter(table)
                options[field] = self._text(value) if isinstance(value, bytes) else value
        return options

    def _tensor(self, table: Any) -> FileTensor:
        name, sizes = self._text(table.Name()), self._numbers(table, "Shape")
        if len(sizes) > _MOST_DIMENSIONS or np.any(sizes < 0):
            raise _Damage(f"tensor {name!r} has an impossible shape")
        shape = tuple(sizes.tolist())
        if math.prod(filter(None, shape)) > MOST_ELEMENTS:
            raise _too_large(self._path, f"{MOST_ELEMENTS:,} elements in tensor {name!r}")
        type = enum_names(tflite.TensorType).get(table.Type(), f"type {table.Type()}")
        parameters, obstacle = table.Quantization(), ""
        if table.Sparsity() is not None:
            obstacle = "sparse"
        elif parameters is not None and parameters.DetailsType():
            obstacle = "quantised in blocks, or in a custom way"
        is_coded = parameters is not None and "INT" in type and not obstacle
        return FileTensor(
            name,
            type,
            shape,
            tuple(
                np.flatnonzero(self._numbers(table, "ShapeSignature")[: len(shape)] < 0).tolist()
            ),
            self._quantisation(parameters, name, shape) if is_coded else None,
            self._buffer(table.Buffer(), name),
            bool(table.IsVariable()),
            obstacle,
        )

    def _quantisation(self, parameters: Any, name: str, shape: Shape) -> Quantisation | None:
        """Return a tensor's scales and zero points, or None if it holds plain integers."""
        scale, zero_point = (self._numbers(parameters, field) for field in ("Scale", "ZeroPoint"))
        if not np.isfinite(scale).all() or np.any(scale < 0):
            raise _Damage(f"tensor {name!r} has a scale that is negative or not finite")
        if not scale.any():
            return None
        view: Shape = ()
        if scale.size > 1:
            # Early converters gave a depthwise bias, which has one axis, its weights' dimension.
            axis = parameters.QuantizedDimension() if len(shape) > 1 else 0
            if not 0 <= axis < len(shape) or shape[axis] != scale.size:
                raise _Damage(f"tensor {name!r} has {scale.size} scales, and shape {shape}")
            view = (scale.size, *[1] * (len(shape) - 1 - axis))
        if zero_point.size not in (1, scale.size):
            raise _Damage(f"tensor {name!r} does not have a zero point for each scale")
        is_shared = np.all(zero_point == zero_point[0])
        zero_point = zero_point[:1].reshape(()) if is_shared else zero_point.reshape(view)
        return Quantisation(scale.astype(np.float64).reshape(view), zero_point.astype(np.int64))

    def _buffer(self, index: int, name: str) -> Array:
        """Return a view of a constant's bytes, which lie in the FlatBuffer or after it."""
        if index >= max(self._root.BuffersLength(), 1):
            raise _Damage(f"tensor {name!r} names a buffer that does not exist")
        data: Array = np.zeros(0, np.uint8)
        if index:  # the first buffer is empty by convention
            buffer = self._root.Buffers(index)
            if buffer.Offset() > 1:
                data = np.frombuffer(self._content, np.uint8, buffer.Size(), buffer.Offset())
            elif buffer.DataLength():
                data = buffer.DataAsNumpy()
        self._constant_bytes += data.size
        if self._constant_bytes > _MOST_BYTES:
            raise _too_large(self._path, f"{_MOST_BYTES:,} bytes of constants")
        return data


def _is_scalar_getter(field: str, member: object) -> bool:
    """Return whether a member of a generated class reads one number or one string."""
    code = getattr(member, "__code__", None)
    is_about_vector = field.endswith(("AsNumpy", "Length", "IsNone"))
    return code is not None and code.co_argcount == 1 and not is_about_vector
