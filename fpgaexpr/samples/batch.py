"""Converts between the user's arrays and batches of shape `(rows, *shape)`, and checks them."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import Error
from ..ir import Array, Input, Op, PortFormat, Program, Shape, Type
from ..ir.expr import walk
from .features import match_features

# Whole numbers seem to be a port's codes if this share of them lies beyond its real range, with
# this many different values. Fewer may be real values that are meant to saturate.
_CODES_BEYOND, _FEWEST_CODES = 0.25, 8
NUMBER_CLASSES = (
    "give each class its number, counted from 0 in the model's order; "
    "for scikit-learn, that is np.searchsorted(model.classes_, labels)"
)


@dataclass(frozen=True, eq=False)
class Batch:
    """Samples for a program: for each input, an array with the same number of rows."""

    arrays: tuple[Array, ...]  # one for each input
    single: bool  # whether it was given as one sample, in the traced shapes

    @staticmethod
    def validate(program: Program, given: Sequence[object], what: str = "input") -> Batch:
        """Return a batch from one sample of each input, or from the same number of rows of each.

        Wrong shapes and types are refused, as are integers beyond 32 bits. In those errors, `what`
        comes before the input's name.
        """
        inputs = program.inputs
        if len(given) != len(inputs):
            labels = [repr(source.title) for source in inputs]
            raise Error(
                f"the model has {len(inputs)} input(s), and {len(given)} were given",
                help=f"give one array for each of {', '.join(labels)}",
            )
        names = [f"{what} {source.title!r}" for source in inputs]
        arrays = list(map(as_array, map(_select_features, inputs, given, names), names))
        batches = tuple(map(_as_rows, inputs, arrays, names))
        if len({len(batch) for batch in batches}) > 1:
            counts = ", ".join(str(len(batch)) for batch in batches)
            raise Error(f"the inputs have different numbers of rows: {counts}")
        for source, rows, name in zip(inputs, batches, names, strict=True):
            require_int32_range(program, source, rows, name)
        return Batch(batches, [x.shape for x in arrays] == [source.shape for source in inputs])

    @staticmethod
    def for_program(program: Program, given: Sequence[object]) -> Batch:
        """Return a validated batch that is ready to run, with its quantiser ties settled."""
        batch = Batch.validate(program, given)
        return Batch(settle_quantiser_ties(program, batch.arrays), batch.single)

    def shape_outputs(self, outputs: Sequence[Array]) -> tuple[Array, ...]:
        """Return outputs in the form that the inputs came in: as one sample, or as rows."""
        if self.single:
            return tuple(y[0, ...] for y in outputs)
        return tuple(y.reshape(len(y), *_row_shape(y.shape[1:])) for y in outputs)

    def result(self, outputs: Sequence[Array]) -> Any:
        """Return outputs as a call of the model would: one array, or a tuple of several."""
        shaped = self.shape_outputs(outputs)
        return shaped[0] if len(shaped) == 1 else shaped


def settle_quantiser_ties(program: Program, arrays: Sequence[Array]) -> tuple[Array, ...]:
    """Move samples that lie near a tie of the model's own input quantiser onto a level.

    The level is the one that the model's runtime picks, so every number format then agrees with it.
    Arrays are copied only where something moves.
    """
    if not any(stage.value.op is Op.TO_INT for stage in program.stages()):
        return tuple(arrays)
    from ..quantise.calibrate.inputs import on_own_levels  # which only quantised models need

    pairs = zip(program.inputs, arrays, strict=True)
    return tuple(on_own_levels(program, source.name, rows) for source, rows in pairs)


def integer_limits(program: Program, source: Input) -> tuple[Array, Array] | None:
    """Return the limits of an input that has an integer type in the source model, or None.

    Such an input either declares its limits, or is real and is rounded and cast at once.
    """
    if source.low is not None and source.high is not None:
        return source.low, source.high
    for node in walk(*(stage.value for stage in program.stages() if source.name in stage.reads)):
        if node.op is Op.TO_INT and node.args[0].op is Op.ROUND:
            operand = node.args[0].args[0]
            if operand.reads_value and operand.load.source == source.name:
                return np.array(node.limits[0]), np.array(node.limits[1])
    return None


def require_int32_range(program: Program, source: Input, values: Array, what: str) -> None:
    """Refuse values beyond 32 bits for an integer input, since integers are computed in 32."""
    word = np.iinfo(np.int32)
    if source.type is Type.INT or not (values.min() < word.min or values.max() > word.max):
        return
    if (limits := integer_limits(program, source)) is not None and limits[1] == word.max:
        help = "subtract an offset before the model, or give the model a float64 input"
        beyond = np.atleast_1d((values < word.min) | (values > word.max))
        refuse_elements(beyond, what, "beyond the 32 bits in which integers are computed", help)


def input_shapes(program: Program) -> dict[str, Shape]:
    """Return the shape of each input, by the user's name for it."""
    return {source.title: source.shape for source in program.inputs}


def input_features(program: Program) -> tuple[str, ...]:
    """Return the titles of the columns that the model was fitted on, if it recorded any."""
    return program.inputs[0].features if len(program.inputs) == 1 else ()


def _select_features(source: Input, value: Any, what: str) -> Any:
    """Return the columns of a pandas table, or of one of its rows, that the input names."""
    pandas = sys.modules.get("pandas")
    if not (source.features and pandas and isinstance(value, pandas.DataFrame | pandas.Series)):
        return value
    found = match_features(source.features, [*map(str, value.axes[-1])], what)
    return value if found is None else value.take(found, axis=value.ndim - 1)


def as_steps(
    inputs: Sequence[Input], given: Sequence[object], several_sequences: bool = False
) -> tuple[object, ...]:
    """Reshape the inputs of a stateful design to one step, or to rows of steps.

    Axes of length 1 are ignored, so a step or a sequence may keep the source model's batch axis.
    With `several_sequences`, there may be two leading axes, which are merged. An array that does
    not fit is returned as it is, for `Batch` to refuse.
    """

    def steps(source: Input, value: object) -> object:
        array = as_array(value, f"input {source.title!r}")
        sizes, step = array.squeeze().shape, tuple(n for n in source.shape if n > 1)
        leading = len(sizes) - len(step)
        if sizes[leading:] != step or not 0 <= leading <= (2 if several_sequences else 1):
            return array
        return array.reshape(-1, *source.shape) if leading else array.reshape(source.shape)

    return tuple(map(steps, inputs, given)) if len(given) == len(inputs) else tuple(given)


def as_array(value: Any, what: str, help: str | None = None) -> Array:
    """Convert an array, a torch tensor or nested lists to an array of real numbers."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:  # NumPy has no bfloat16
            value = value.float()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Error(f"{what} is no array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise Error(f"{what} is no array of real numbers: it holds {array.dtype.name}", help)
    return array


def refuse_elements(
    faulty: Array, what: str, fault: str, help: str | None = None, first: int = 0
) -> None:
    """Raise an error that names the first element marked as `faulty`, if there is one.

    It reads "`what` is `fault` at row...", with rows counted from `first`.
    """
    if faulty.any():
        row, column = np.argwhere(faulty.reshape(len(faulty), -1))[0]
        place = f"row {first + row}, element {column} (counted from 0)"
        raise Error(f"{what} is {fault} at {place}", help)


def _row_shape(shape: Shape) -> Shape:
    """Return the shape of one row of a user's batch, which leaves out a leading axis of 1."""
    return shape[1:] if shape[:1] == (1,) else shape


def _as_rows(source: Input, array: Array, what: str) -> Array:
    """Reshape one sample or a batch of them to `(rows, *source.shape)`, or refuse it.

    An array in the very type of a quantised port holds its codes, as for the file's own runtime.
    """
    shape, row = source.shape, _row_shape(source.shape)
    flattens = array.ndim > 2 and shape == (math.prod(array.shape[1:]),)  # paceval has no shapes
    if not (array.shape == shape or flattens or (array.ndim and array.shape[1:] in (row, shape))):
        batch = ", ".join(["N", *map(str, row)])
        raise Error(
            f"{what} has shape {array.shape}, and the model takes {shape}",
            help=f"give one sample of shape {shape}, or N of them as ({batch})",
        )
    if array.size == 0:
        raise Error(f"{what} has no rows")
    rows, port = array.reshape(-1, *shape), source.format
    is_coded = port is not None and (port.scale, port.zero_point) != (1, 0)
    if port and is_coded and source.type is Type.REAL:
        if rows.dtype == port.dtype:
            return port.decode(rows)
        _refuse_untyped_codes(port, rows, what)
    if source.type is Type.INT and rows.dtype.kind == "f":
        refuse_elements(~np.isfinite(rows) | (rows != np.rint(rows)), what, "not a whole number")
    return rows


def _refuse_untyped_codes(port: PortFormat, rows: Array, what: str) -> None:
    """Refuse what seem to be a port's codes in another type, as they come from a CSV file."""
    (least, most), (low, high) = port.limits, port.decode(port.limits)
    if rows.min() < least or rows.max() > most:
        return
    beyond = rows[(rows < low) | (rows > high)]
    if beyond.size < _CODES_BEYOND * rows.size or np.any(rows % 1):
        return
    if len(np.unique(beyond)) >= _FEWEST_CODES:
        raise Error(
            f"{what} looks like stored {port.dtype} values: it holds whole numbers, and "
            f"{beyond.size / rows.size:.0%} lie outside the real range, {low:.4g} to {high:.4g}",
            help=f"give stored values as an array or .npy file of type {port.dtype}; any other "
            f"type, and any table, holds real values: {port.scale:.9g} * "
            f"(stored {'+' if port.zero_point < 0 else '-'} {abs(port.zero_point)})",
        )


def affordable_rows(program: Program, most: int, elements: int) -> int:
    """Return how many rows of inputs and outputs fit in `elements`, from 2 up to `most`."""
    shapes = [source.shape for source in program.inputs] + [o.shape for o in program.outputs]
    return max(2, min(most, elements // sum(map(math.prod, shapes))))
