"""What each floating-point format costs a model in accuracy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import mpmath
import numpy as np

from ..accuracy.decisions import Decision
from ..accuracy.metrics import absolute_errors
from ..accuracy.promise import describe_outputs
from ..errors import Error
from ..ir import Array, Op, Program, Type, wide
from ..ir.arithmetic import operate
from ..ir.evaluate import evaluate
from ..ir.expr import FUNCTIONS
from ..ir.types import FORMATS, FloatFormat
from ..ir.unroll import count_scalar_operations
from ..progress import step
from ..table import table
from .lower import lower_floats

_REFERENCE = FloatFormat(240, 1 << 20)  # over twice the precision of float128
_NARROW = ("bfloat16", "float16")
_FAST = (*_NARROW, "float32")  # for which float64 is reference enough
# Scalar operations: to spend with NumPy, to spend with mpmath, and the most for one row of mpmath.
_NUMPY_OPERATIONS, _MPMATH_OPERATIONS, _LARGEST_MPMATH_ROW = 300_000_000, 400_000, 4_000_000
_SYNTHETIC_ROWS = 200


def precision_table(program: Program, inputs: Sequence[Array] | None = None) -> str:
    """Return a text table of the largest error and the changed decisions in each float format.

    `inputs` are batches of the shape `(rows, *shape)`. Without them, random ones are used.
    """
    notes = []
    if inputs is None:
        rng = np.random.default_rng(0)
        inputs = [rng.uniform(-1, 1, (_SYNTHETIC_ROWS, *source.shape)) for source in program.inputs]
        notes.append("The inputs are random, between -1 and 1; give your own with --inputs.")
    work = max(count_scalar_operations(program), 1)
    many = [x[: max(_NUMPY_OPERATIONS // work, 1)] for x in inputs]
    few = [x[: max(_MPMATH_OPERATIONS // work, 1)] for x in inputs]
    with step("Evaluating the references"):
        quick = evaluate(program, many)
        is_small = work <= _LARGEST_MPMATH_ROW
        exact = evaluate(program, few, emulation=_reference_operation) if is_small else None
    rule = describe_outputs(program, many, quick).decisions[0]
    rows: list[list[object]] = []
    for name, format in FORMATS.items():
        given, reference = (many, quick) if name in _FAST else (few, exact)
        row: list[object] = [name, format.precision, None, None, None]
        try:
            if reference is not None:
                with step(f"Evaluating in {name}"):
                    row[2:] = _measure(rule, _evaluate_in_format(program, given, name), reference)
        except Error as error:
            notes.append(f"{name}: {error.message}")
        rows.append(row)
    if exact is None:
        notes.append("The model is too large to evaluate in mpmath, as the wider formats need.")
    header = ["format", "bits", "rows", "largest error", "changed decisions"]
    return "\n".join([table(header, rows), *notes])


def _evaluate_in_format(program: Program, inputs: Sequence[Array], name: str) -> Sequence[Array]:
    """Return the outputs in the named format, emulating one that no target has."""
    if name not in _NARROW:
        return evaluate(lower_floats(program, name).program, inputs)
    narrow = partial(_round_to_format, FORMATS[name])

    def operation(op: Op, *args: Array) -> Array:
        return narrow(operate(op, Type.REAL, *map(narrow, args)))

    return list(map(narrow, evaluate(program, list(map(narrow, inputs)), emulation=operation)))


def _measure(rule: Decision, outputs: Sequence[Array], reference: Sequence[Array]) -> list[object]:
    """Return the number of rows, the largest error, and how many decisions have changed."""
    largest = 0.0
    for got, exact in zip(outputs, reference, strict=True):
        # mpmath rounds a difference only after it has taken it exactly.
        finite = np.isfinite(got.astype(float)) & np.isfinite(exact.astype(float))
        distance = absolute_errors(got, exact)
        distance[finite] = np.abs((got[finite] - exact[finite]).astype(float))
        largest = max(largest, float(distance.max()))
    ours, theirs = rule.outcomes(outputs[0]), rule.outcomes(reference[0])
    return [len(ours), largest, int(np.sum(ours != theirs))]


def _round_to_format(format: FloatFormat, values: Array) -> Array:
    """Round floats to nearest even in a format narrower than float64. Integers stay as they are."""
    if values.dtype.kind != "f":
        return values
    step = np.maximum(np.frexp(values)[1], 2 - format.max_exponent) - format.precision
    with np.errstate(all="ignore"):
        nearest: Array = np.ldexp(np.rint(np.ldexp(values, -step)), step)
        too_large = np.abs(nearest) >= 2.0 ** (format.max_exponent + 1)
        return np.asarray(np.where(too_large, nearest * np.inf, nearest))


def _reference_operation(op: Op, *args: Array) -> Array:
    """Apply one operation in the reference format, with mpmath.

    Where float64 gives a function's value as zero, infinite or NaN, that value is kept.
    """
    if op in wide.OPERATIONS:
        return wide.operate(op, _REFERENCE, *args)
    rough = operate(op, Type.REAL, *(a.astype(float) if op in FUNCTIONS else a for a in args))
    if op not in FUNCTIONS:
        return rough
    function = getattr(mpmath, "power" if op is Op.POW else op.value)

    def each(estimate: float, *point: object) -> object:
        return function(*point) or estimate if 0 < abs(estimate) < np.inf else estimate

    with mpmath.workprec(_REFERENCE.precision):
        return np.asarray(np.frompyfunc(each, 1 + len(args), 1)(rough, *args), object)
