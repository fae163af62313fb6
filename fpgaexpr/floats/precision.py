"""What each floating-point format costs a model in accuracy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import mpmath
import numpy as np

from ..accuracy.decisions import Decision
from ..accuracy.metrics import absolute_errors
from ..accuracy.promise import describe
from ..errors import Error
from ..ir import Array, Op, Program, Type, wide
from ..ir.arithmetic import Emulation, emulating, operate
from ..ir.evaluate import evaluate
from ..ir.expr import FUNCTIONS
from ..ir.types import FORMATS, FloatFormat
from ..ir.unroll import scalar_operations
from ..progress import step
from ..table import table
from . import lower_floats
from .lower import retyped

_REFERENCE = FloatFormat(240, 1 << 20)
_NARROW = ("bfloat16", "float16")
_FAST = (*_NARROW, "float32")  # for which float64 is reference enough
# Scalar operations: to spend with NumPy, to spend with mpmath, and the most for one row of mpmath.
_FAST_WORK, _SLOW_WORK, _SLOWEST_ROW = 300_000_000, 400_000, 4_000_000
_MADE_UP_ROWS = 200


def precision_table(program: Program, inputs: Sequence[Array] | None = None) -> str:
    """The largest error and the changed decisions of each format, on `(rows, *shape)` inputs."""
    notes = []
    if inputs is None:
        rng = np.random.default_rng(0)
        inputs = [rng.uniform(-1, 1, (_MADE_UP_ROWS, *source.shape)) for source in program.inputs]
        notes.append("The inputs are random, between -1 and 1; give your own with --inputs.")
    work = max(scalar_operations(program), 1)
    many, few = ([x[: max(most // work, 1)] for x in inputs] for most in (_FAST_WORK, _SLOW_WORK))
    with step("Evaluating the references"):
        quick = evaluate(program, many)
        exact = _emulated(program, few, _precisely) if work <= _SLOWEST_ROW else None
    rule = describe(program, many, quick).decisions[0]
    rows: list[list[object]] = []
    for name, format in FORMATS.items():
        given, reference = (many, quick) if name in _FAST else (few, exact)
        row: list[object] = [name, format.precision, None, None, None]
        try:
            if reference is not None:
                with step(f"Evaluating in {name}"):
                    row[2:] = _measure(rule, _outputs(program, given, name), reference)
        except Error as error:
            notes.append(f"{name}: {error.message}")
        rows.append(row)
    if exact is None:
        notes.append("The model is too large to evaluate in mpmath, as the wider formats need.")
    header = ["format", "bits", "rows", "largest error", "changed decisions"]
    return "\n".join([table(header, rows), *notes])


def _outputs(program: Program, inputs: Sequence[Array], name: str) -> Sequence[Array]:
    if name not in _NARROW:
        return evaluate(lower_floats(program, name).program, inputs)
    narrow = partial(_rounded, FORMATS[name])

    def operation(op: Op, *args: Array) -> Array:
        return narrow(operate(op, Type.REAL, *map(narrow, args)))

    return list(map(narrow, _emulated(program, list(map(narrow, inputs)), operation)))


def _measure(rule: Decision, outputs: Sequence[Array], reference: Sequence[Array]) -> list[object]:
    largest = 0.0
    for got, exact in zip(outputs, reference, strict=True):
        # mpmath rounds a difference only after it has taken it exactly.
        finite = np.isfinite(got.astype(float)) & np.isfinite(exact.astype(float))
        distance = absolute_errors(got, exact)
        distance[finite] = np.abs((got[finite] - exact[finite]).astype(float))
        largest = max(largest, float(distance.max()))
    ours, theirs = rule.outcomes(outputs[0]), rule.outcomes(reference[0])
    return [len(ours), largest, int(np.sum(ours != theirs))]


def _emulated(program: Program, inputs: Sequence[Array], operation: Emulation) -> Sequence[Array]:
    with emulating(operation):
        return evaluate(retyped(program, Type.FLOAT128), inputs)


def _rounded(format: FloatFormat, values: Array) -> Array:
    """To a format narrower than float64. Integers stay as they are."""
    if values.dtype.kind != "f":
        return values
    step = np.maximum(np.frexp(values)[1], 2 - format.max_exponent) - format.precision
    with np.errstate(all="ignore"):
        nearest: Array = np.ldexp(np.rint(np.ldexp(values, -step)), step)
        too_large = np.abs(nearest) >= 2.0 ** (format.max_exponent + 1)
        return np.asarray(np.where(too_large, nearest * np.inf, nearest))


def _precisely(op: Op, *args: Array) -> Array:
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
