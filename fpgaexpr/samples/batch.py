"""Between the user's arrays and batches of shape `(rows, *shape)`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import Error
from ..ir import Array, Input, Op, Program, Shape, Type
from ..ir.expr import walk


@dataclass(frozen=True, eq=False)
class Batch:
    arrays: tuple[Array, ...]  # one for each input
    single: bool  # given as one sample, in the traced shapes

    @staticmethod
    def of(inputs: Sequence[Input], given: Sequence[object], what: str = "input") -> Batch:
        """One sample of each input, or the same number of rows of each."""
        if len(given) != len(inputs):
            raise Error(
                f"the model has {len(inputs)} input(s), and {len(given)} were given",
                help=f"give one array for each of {', '.join(repr(label(i)) for i in inputs)}",
            )
        arrays = [as_array(x, f"{what} {label(i)!r}") for i, x in zip(inputs, given, strict=True)]
        pairs = list(zip(inputs, arrays, strict=True))
        batches = tuple(_rows(source, array, what) for source, array in pairs)
        if len({len(batch) for batch in batches}) > 1:
            counts = ", ".join(str(len(batch)) for batch in batches)
            raise Error(f"the inputs have different numbers of rows: {counts}")
        return Batch(batches, all(array.shape == source.shape for source, array in pairs))

    @staticmethod
    def checked(program: Program, given: Sequence[object], what: str = "input") -> Batch:
        """As `of`, and refuse the integers that the program could only cut short."""
        batch = Batch.of(program.inputs, given, what)
        for source, rows in zip(program.inputs, batch.arrays, strict=True):
            require_integer_room(program, source, rows, f"{what} {label(source)!r}")
        return batch

    @staticmethod
    def for_program(program: Program, given: Sequence[object]) -> Batch:
        """As `checked`, and ready to run: see `on_quantiser_levels`."""
        batch = Batch.checked(program, given)
        return Batch(on_quantiser_levels(program, batch.arrays), batch.single)

    def shaped(self, outputs: Sequence[Array]) -> tuple[Array, ...]:
        """Outputs in the form that the inputs came in."""
        return tuple(y[0, ...] if self.single else stacked(y) for y in outputs)

    def result(self, outputs: Sequence[Array]) -> Any:
        """What a call returns: an array, or a tuple of several."""
        shaped = self.shaped(outputs)
        return shaped[0] if len(shaped) == 1 else shaped


def on_quantiser_levels(program: Program, arrays: Sequence[Array]) -> tuple[Array, ...]:
    """Settle the ties of the model's own input quantisers as its runtime does. This may copy."""
    if not any(stage.value.op is Op.TO_INT for stage in program.stages()):
        return tuple(arrays)
    from ..quantise.calibrate.inputs import on_own_levels  # which only quantised models need

    pairs = zip(program.inputs, arrays, strict=True)
    return tuple(on_own_levels(program, source.name, rows) for source, rows in pairs)


def integer_limits(program: Program, source: Input) -> tuple[Array, Array] | None:
    """Return the limits of an input that has an integer type in the source model."""
    if source.low is not None and source.high is not None:
        return source.low, source.high
    for node in walk(*(stage.value for stage in program.stages() if source.name in stage.reads)):
        if node.op is Op.TO_INT and node.args[0].op is Op.ROUND:
            operand = node.args[0].args[0]
            if operand.reads_value and operand.load.source == source.name:
                return np.array(node.limits[0]), np.array(node.limits[1])
    return None


def require_integer_room(program: Program, source: Input, values: Array, what: str) -> None:
    """Integers are computed in 32 bits, whatever type the source model gives them."""
    word = np.iinfo(np.int32)
    if source.type is Type.INT or not (values.min() < word.min or values.max() > word.max):
        return
    if (limits := integer_limits(program, source)) is not None and limits[1] == word.max:
        help = "subtract an offset before the model, or give the model a float64 input"
        beyond = np.atleast_1d((values < word.min) | (values > word.max))
        refuse(beyond, what, "beyond the 32 bits in which integers are computed", help)


def label(source: Input) -> str:
    return source.label or source.name


def shapes(program: Program) -> dict[str, Shape]:
    """The inputs, by the user's names for them."""
    return {label(source): source.shape for source in program.inputs}


def as_steps(
    inputs: Sequence[Input], given: Sequence[object], several_sequences: bool = False
) -> tuple[object, ...]:
    """For a stateful design, a step or a sequence may keep the model's other axes of length 1."""

    def steps(source: Input, value: object) -> object:
        array = as_array(value, f"input {label(source)!r}")
        sizes, step = array.squeeze().shape, tuple(n for n in source.shape if n > 1)
        leading = len(sizes) - len(step)
        if sizes[leading:] != step or not 0 <= leading <= 1 + several_sequences:
            return array
        return array.reshape(-1, *source.shape) if leading else array.reshape(source.shape)

    return tuple(map(steps, inputs, given)) if len(given) == len(inputs) else tuple(given)


def stacked(batch: Array) -> Array:
    """A batch as the user sees it: a leading axis of length 1 grows."""
    return batch.reshape(len(batch), *_row_shape(batch.shape[1:]))


def as_array(value: Any, what: str) -> Array:
    """Real numbers from an array, a tensor or nested lists."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:  # NumPy has no bfloat16
            value = value.float()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Error(f"{what} is no array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise Error(f"{what} is no array of real numbers: it holds {array.dtype.name}")
    return array


def refuse(faulty: Array, what: str, fault: str, help: str | None = None, first: int = 0) -> None:
    """Name the first element of a batch that is marked as faulty. Its rows count from `first`."""
    if faulty.any():
        row, column = np.argwhere(faulty.reshape(len(faulty), -1))[0]
        raise Error(
            f"{what} is {fault} at row {first + row}, element {column} (counted from 0)", help
        )


def _row_shape(shape: Shape) -> Shape:
    return shape[1:] if shape[:1] == (1,) else shape


def _rows(source: Input, array: Array, what: str) -> Array:
    shape, row, what = source.shape, _row_shape(source.shape), f"{what} {label(source)!r}"
    flattens = array.ndim > 2 and shape == (math.prod(array.shape[1:]),)  # paceval has no shapes
    if not (array.shape == shape or flattens or (array.ndim and array.shape[1:] in (row, shape))):
        batch = ", ".join(["N", *map(str, row)])
        raise Error(
            f"{what} has shape {array.shape}, and the model takes {shape}",
            help=f"give one sample of shape {shape}, or N of them as ({batch})",
        )
    if array.size == 0:
        raise Error(f"{what} has no rows")
    rows = array.reshape(-1, *shape)
    if source.type is Type.INT and rows.dtype.kind == "f":
        refuse(~np.isfinite(rows) | (rows != np.rint(rows)), what, "not a whole number")
    return rows


def affordable_rows(program: Program, most: int, elements: int) -> int:
    """How many rows of inputs and outputs stay within a number of elements; at least 2."""
    shapes = [source.shape for source in program.inputs] + [o.shape for o in program.outputs]
    return max(2, min(most, elements // sum(map(math.prod, shapes))))
