"""The builder: a symbolic array, and `compute`, which records a stage instead of running it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..ir import Affine, Array, Axis, Expr, Indirect, Load, Shape, Table, Type
from ..ir.expr import load
from ..ir.program import Input, Program, Stage
from .values import (
    RunTimeValue,
    Sink,
    Unsupported,
    Value,
    ancestors,
    assemble,
    current_layer,
    evaluate_now,
)

MOST_ELEMENTS = 1 << 28  # in one tensor: thirty times a full-HD colour image, and more

_AXIS_NAMES = {0: "", 1: "i", 2: "ni", 3: "nij", 4: "ncyx", 5: "nczyx"}

# A function that only rearranges elements, such as a reshape or a slice.
Move = Callable[["Tracer"], "Tracer"]


class Tracer:
    """A symbolic array: a shape and a type over a recorded value or a table of constants.

    The layers take and return these. They have no operators; the NumPy front end's `Tensor` adds
    those. `dtype` is the source model's type. All reals are computed alike, as are all integers.
    """

    def __init__(self, source: Value | Table, shape: Iterable[int], dtype: DTypeLike) -> None:
        self.source, self.shape = source, check_shape(shape)
        self.dtype: np.dtype[Any] = np.dtype(dtype)

    @classmethod
    def copy_of(cls, other: Tracer) -> Self:
        """Return an array of this class with the elements of `other`, which is no view of it."""
        copy = object.__new__(cls)
        Tracer.__init__(copy, other.source, other.shape, other.dtype)
        return copy

    @staticmethod
    def input(name: str, shape: Iterable[int]) -> Tracer:
        """Return a new real-valued input of the program."""
        value = Value(name)
        value.origin = Input(value, check_shape(shape), label=name)
        if 0 in value.origin.shape:
            raise Unsupported(f"has no elements: its shape is {value.origin.shape}", "give it some")
        return Tracer(value, value.origin.shape, np.float64)

    @staticmethod
    def constant(data: ArrayLike, name: str = "") -> Tracer:
        """Return a table of constants. It may hold no NaN, and a weight may hold no infinity."""
        array = np.asarray(data)
        if array.dtype.kind not in "biuf":
            raise Unsupported(f"holds {array.dtype} values", "use real numbers")
        flawed = ~np.isfinite(array) if name.endswith("weight") else np.isnan(array)
        if flawed.any():  # infinity is sound elsewhere, as in a mask or a bound
            where = np.argwhere(flawed)[0].tolist()
            what = "a NaN" if np.isnan(array[*where]) else "an infinity"
            raise Unsupported(
                f"has {what} in {name or 'a constant'}" + (f" at {where}" if where else ""),
                "training may have diverged; export a checkpoint whose weights are finite",
            )
        type = Type.REAL if array.dtype.kind == "f" else Type.INT
        table = Table(name or f"{current_layer().name}.constant", array, type)
        return Tracer(table, array.shape, array.dtype)

    @property
    def type(self) -> Type:
        """Return the type that the IR computes the elements in. Booleans are integers."""
        return Type.REAL if self.dtype.kind == "f" else Type.INT

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        """Return whether the array depends on no input."""
        return isinstance(self.source, Table) or self.source.constant

    @property
    def value(self) -> Any:
        """Return the numbers, which must follow from constants and recording numbers alone."""
        data = self.source.data if isinstance(self.source, Table) else evaluate_now(self.source)
        return data.reshape(self.shape)[()]

    @property
    def program(self) -> Program:
        """Return the program that computes this array. Its inputs are in order of creation."""
        result = self.as_value()
        inputs = [value for value in ancestors([result]) if isinstance(value.origin, Input)]
        return assemble(inputs, [Sink(result, self.shape, "y")])

    def at(self, *index: Affine | Axis | Indirect | int, fill: float = 0) -> Expr:
        """Return the expression that loads one element, or gives `fill` outside the array."""
        return load(Load.of(self.source, self.shape, index, fill), self.type)

    def broadcast_at(self, index: Sequence[Affine | Axis]) -> Expr:
        """Return the element that broadcasting places at an index of a larger shape."""
        pairs = zip(index[len(index) - self.ndim :], self.shape, strict=True)
        return self.at(*(0 if size == 1 else position for position, size in pairs))

    def as_value(self) -> Value:
        """Return the graph value behind this array. A table is first copied into a stage."""
        if isinstance(self.source, Value):
            return self.source
        axes = axes_for(self.shape)
        return compute(axes, self.at(*axes)).as_value()

    def reshape(self, *shape: int | Iterable[int]) -> Self:
        """Return the elements in a new shape, whose sizes may be given singly or in groups."""
        sizes = [int(size) for part in shape for size in np.atleast_1d(np.asarray(part))]
        rest = math.prod(size for size in sizes if size != -1)
        if sizes.count(-1) == 1 and rest:
            sizes[sizes.index(-1)] = self.size // rest
        if math.prod(sizes) != self.size or min(sizes, default=0) < 0:
            raise ValueError(f"cannot reshape {self.shape} to {tuple(sizes)}")
        return self.view_by(lambda x: Tracer(x.source, sizes, x.dtype))

    def transpose(self, *order: int | Iterable[int]) -> Self:
        """Return the array with its axes in the given order, or reversed if none is given."""
        dimensions = [int(d) for part in order for d in np.atleast_1d(np.asarray(part))]
        dimensions = [self.axis(d) for d in dimensions] or list(range(self.ndim))[::-1]
        if sorted(dimensions) != list(range(self.ndim)):
            raise ValueError(f"{tuple(dimensions)} does not reorder {self.ndim} axes")
        axes = axes_for(self.shape)
        moved = [axes[d] for d in dimensions]
        return self.view_by(lambda x: compute(moved, x.at(*axes), dtype=x.dtype))

    def view_by(self, move: Move) -> Self:
        """Return `move(self)`. A subclass that allows assignment overrides this to track views."""
        return self.copy_of(move(self))

    def axis(self, dimension: int) -> int:
        """Check an axis number, which may count from the end, and count it from the start."""
        if not -self.ndim <= dimension < self.ndim:
            raise ValueError(f"shape {self.shape} has no axis {dimension}")
        return int(dimension) % self.ndim

    # Only a constant converts to plain data. Anything else would silently leave the trace.

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if not self.is_constant:
            raise Unsupported(
                "turns a traced value into a plain array",
                "call only functions that docs/operators.md lists, and join traced values with "
                "np.stack or np.concatenate",
            )
        return np.array(self.value, dtype)

    def _as_scalar(self, use: str, help: str) -> Any:
        """Return a constant as a Python number. Refuse anything else, saying how it is used."""
        if not self.is_constant:  # even for a recording number: its formula would lose the link
            raise RunTimeValue(use, help)
        return self.value.item()

    def __bool__(self) -> bool:
        help = "compute both sides and choose with np.where, np.maximum or np.clip"
        return bool(self._as_scalar("branches on a traced value", help))

    def __float__(self) -> float:
        help = "use np.tan for math.tan and so on, and fill np.zeros_like(x) rather than np.zeros"
        return float(self._as_scalar("turns a traced value into a plain number", help))

    def __int__(self) -> int:
        help = "sizes and positions must not depend on the input"
        return int(self._as_scalar("turns a traced value into a plain integer", help))

    __index__ = __int__

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a single number")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype})"

    T = property(transpose)


TracerLike = Tracer | ArrayLike


def as_tracer(operand: TracerLike) -> Tracer:
    """Return a tracer as it is, and anything else as a constant."""
    return operand if isinstance(operand, Tracer) else Tracer.constant(operand)


def check_shape(shape: Iterable[int]) -> Shape:
    """Return a shape as a tuple, and refuse one that is negative or too large to allocate."""
    sizes = tuple(map(int, shape))
    if min(sizes, default=0) < 0:
        raise ValueError(f"a tensor cannot have shape {sizes}")
    if math.prod(sizes) > MOST_ELEMENTS:
        raise Unsupported(
            f"has a tensor of shape {sizes}, past the limit of {MOST_ELEMENTS:,} elements",
            "use a smaller input, or split the model",
        )
    return sizes


def axes_for(shape: Iterable[int]) -> list[Axis]:
    """Return axes of these sizes, with the usual names: batch, channel, then time or space."""
    sizes = list(shape)
    names = _AXIS_NAMES.get(len(sizes), [f"d{d}" for d in range(len(sizes))])
    return [Axis(name, int(size)) for name, size in zip(names, sizes, strict=True)]


def compute(
    axes: Sequence[Axis],
    value: Expr,
    over: Sequence[Axis] = (),
    *,
    dtype: DTypeLike | None = None,
    role: str = "",
) -> Tracer:
    """Record the stage `result[axes] = value`, and return its result.

    Reductions inside `value` run over the further axes `over`. `role` is added to the layer's name
    to name the result.
    """
    shape = check_shape(axis.size for axis in axes)
    dtype = value.type.dtype if dtype is None else dtype
    if 0 in shape:
        return Tracer.constant(np.zeros(shape, dtype))
    if any(axis.size < 1 for axis in over):
        raise Unsupported("reduces over no elements")
    result = Value(role)
    result.origin = Stage(result, tuple(axes), tuple(over), value, current_layer())
    result.constant = all(read.constant for read in result.reads)
    return Tracer(result, shape, dtype)
