"""The inputs and outputs of a design, as its header, its bench and its vectors need them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ....ir import Array, Program, Shape, Type, wide
from ....lowered import Encoding, Lowered
from ...target import Vectors
from ..plan.types import BY_DTYPE, FLOATS, Scalar

INPUT_VECTORS, OUTPUT_VECTORS = "test/inputs.bin", "test/outputs.bin"

_WIDE = {FLOATS[type].dtype: type for type in (Type.FLOAT80, Type.FLOAT128)}


@dataclass(frozen=True, eq=False)
class Port:
    """An input or an output of the generated function."""

    name: str  # its name in C: input, or input0 and input1
    value: str  # its name in the program
    label: str  # its name in the model
    shape: Shape
    encoding: Encoding
    limits: tuple[Array, Array] | None = None  # the lowest and highest stored inputs

    @property
    def scalar(self) -> Scalar:
        return BY_DTYPE[self.encoding.dtype]

    @property
    def count(self) -> int:
        return math.prod(self.shape)


def ports(lowered: Lowered, planned: Program) -> tuple[list[Port], list[Port]]:
    """Return the inputs and the outputs.

    `planned` is the program after scheduling, which may take its outputs from copies.
    """
    program, inputs, outputs = lowered.program, [], []
    for i, (source, encoding) in enumerate(zip(program.inputs, lowered.inputs, strict=True)):
        limits = None if source.low is None or source.high is None else (source.low, source.high)
        name = f"input{i}" if len(program.inputs) > 1 else "input"
        inputs.append(Port(name, source.name, source.title, source.shape, encoding, limits))
    for i, (output, encoding) in enumerate(zip(program.outputs, lowered.outputs, strict=True)):
        name = f"output{i}" if len(program.outputs) > 1 else "output"
        value, label = planned.outputs[i].source, output.title
        outputs.append(Port(name, value, label, output.shape, encoding))
    return inputs, outputs


def vector_files(lowered: Lowered, vectors: Vectors) -> dict[str, bytes]:
    """Return the files of inputs and expected outputs that the bench replays, by path."""
    return {
        INPUT_VECTORS: to_records(vectors.inputs, [e.dtype for e in lowered.inputs]),
        OUTPUT_VECTORS: to_records(vectors.outputs, [e.dtype for e in lowered.outputs]),
    }


def to_records(arrays: Sequence[Array], dtypes: Sequence[str]) -> bytes:
    """Serialise arrays as a record for each row, with that row of each as C lays it out."""
    columns = []
    for array, dtype in zip(arrays, dtypes, strict=True):
        if dtype in _WIDE:
            raw = wide.to_bytes(array, _WIDE[dtype])
        else:
            with np.errstate(over="ignore"):
                raw = array.astype(dtype).tobytes()
        width = math.prod(array.shape[1:]) * BY_DTYPE[dtype].size
        columns.append(np.frombuffer(raw, np.uint8).reshape(len(array), width))
    return np.hstack(columns).tobytes()


def from_records(raw: bytes, shapes: Sequence[Shape], dtypes: Sequence[str]) -> tuple[Array, ...]:
    """Invert `to_records`. Raise ValueError if the last record is incomplete."""
    widths = [math.prod(s) * BY_DTYPE[d].size for s, d in zip(shapes, dtypes, strict=True)]
    records = np.frombuffer(raw, np.uint8).reshape(-1, sum(widths))
    parts = np.split(records, np.cumsum(widths)[:-1], axis=1)
    return tuple(
        _from_bytes(part.tobytes(), dtype).reshape(len(records), *shape)
        for part, shape, dtype in zip(parts, shapes, dtypes, strict=True)
    )


def _from_bytes(raw: bytes, dtype: str) -> Array:
    """Decode a flat array, including the types that NumPy lacks."""
    if dtype in _WIDE:
        return wide.from_bytes(raw, _WIDE[dtype])
    if dtype == "int128":
        halves = np.frombuffer(raw, "u8, i8")
        return np.asarray(halves["f0"].astype(object) + (halves["f1"].astype(object) << 64))
    return np.frombuffer(raw, dtype).copy()
