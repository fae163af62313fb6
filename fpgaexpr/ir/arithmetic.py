"""What each scalar operation computes, on arrays.

Integers never wrap: where 64 bits might not hold a result, it is computed on Python's own integers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from .expr import COMPARISONS, Expr, Op
from .types import Array, Type

# Computes `op(*arguments)` in place of REAL arithmetic, as in a format that no target has.
Emulation = Callable[..., Array]

_INT64_LIMIT = 1 << 63
FLOAT64_EXACT = 1 << 53  # float64 holds every integer up to this


def magnitude(values: Array) -> int:
    """Return the largest absolute value in an array of integers, or 0 if it is empty."""
    return max(-int(values.min(initial=0)), int(values.max(initial=0)))


def integer_array(values: object) -> Array:
    """Return the values as an array of int64, or of Python integers if one does not fit."""
    try:
        return np.asarray(values, dtype=np.int64)
    except OverflowError:
        return np.asarray(values, dtype=object)


def widen_for(values: Array, largest_result: int) -> Array:
    """Return the integers as Python objects if results up to `largest_result` overflow int64."""
    return values.astype(object) if largest_result >= _INT64_LIMIT else values


def constant_array(value: int | float, type: Type) -> Array:
    """Return a number as an array of no dimensions, in the NumPy type that holds `type`."""
    return integer_array(value) if type is Type.INT else np.asarray(value, type.dtype)


def compute_all(
    nodes: Sequence[Expr], known: dict[Expr, Array], emulation: Emulation | None
) -> dict[Expr, Array]:
    """Add the values of `nodes`, which come after their arguments, to those that are known.

    Bounds on the integers are carried from node to node. While they fit 64 bits, no array is
    searched for its largest element, which would take longer than the arithmetic.
    """
    bounds: dict[Expr, int] = {}
    for node in nodes:
        args = [known[arg] for arg in node.args]
        if node.args[-1].type is Type.INT and (bound_of := _LARGEST_RESULT.get(node.op)):
            for arg, values in zip(node.args, args, strict=True):
                if arg not in bounds:
                    bounds[arg] = _INT64_LIMIT if values.dtype.hasobject else magnitude(values)
            sizes = [bounds[arg] for arg in node.args]
            bound = bound_of(*sizes)
            if max(*sizes, bound) < _INT64_LIMIT:
                bounds[node] = bound
                known[node] = np.asarray(_FAST_OPERATIONS[node.op](*args))
                continue
        known[node] = compute_node(node, args, emulation)
    return known


def compute_node(node: Expr, args: Sequence[Array], emulation: Emulation | None = None) -> Array:
    """Return the value of a node that is neither a leaf nor a reduction, given its arguments'."""
    if node.op is Op.LOOKUP:
        return np.asarray(node.table.data[args[0].astype(np.intp)])
    if node.op is Op.TO_INT:
        return _to_int(args[0], *node.limits)
    if node.op is Op.FOREST:
        return _sum_forest(node, args[0], args[1:], emulation)
    return operate(node.op, node.type, *args, emulation=emulation)


def _sum_forest(
    node: Expr, column: Array, features: Sequence[Array], emulation: Emulation | None
) -> Array:
    """Return the value of a FOREST node, by walking each tree once for each row."""
    stacked = np.stack(np.broadcast_arrays(*features), -1)
    rows, leaves = stacked.reshape(-1, len(features)), node.forest.leaves.data
    total = constant_array(0, node.type)
    if node.type is Type.INT:
        leaves = widen_for(leaves, magnitude(leaves) * node.forest.tree_count)
    for reached in node.forest.find_leaves(rows):
        term = leaves.take(reached, 0)
        if node.type is Type.INT:
            total = total + term
        else:
            total = operate(Op.ADD, node.type, total, term, emulation=emulation)
    return np.asarray(total[np.arange(len(rows)).reshape(stacked.shape[:-1]), column])


def operate(op: Op, type: Type, *args: Array, emulation: Emulation | None = None) -> Array:
    """Apply one operation to arrays, element by element, for a result of the given type."""
    if emulation and type is Type.REAL:
        return emulation(op, *args)
    if type is Type.INT and op in _GROWING:
        bound = _GROWING[op](*map(magnitude, args))
        args = tuple(widen_for(arg, bound) for arg in args)
    if type.is_wide or (op is Op.TO_FLOAT and args[0].dtype == object and type is not Type.REAL):
        from . import wide  # it brings in mpmath

        if op in wide.OPERATIONS:
            rounded = wide.operate(op, type.format, *args)
            return rounded if type.is_wide else rounded.astype(type.dtype)
    with np.errstate(all="ignore"):
        if op is Op.TO_FLOAT:
            return args[0].astype(type.dtype)
        if op is Op.FROM_BITS:
            return args[0].astype(f"u{type.dtype.itemsize}").view(type.dtype)
        result = (_FAST_OPERATIONS if type is Type.REAL else _OPERATIONS)[op](*args)
    return integer_array(result) if type is Type.INT or op in COMPARISONS else np.asarray(result)


def _to_int(values: Array, low: int, high: int) -> Array:
    """Round floats towards zero and saturate them to `low..high`. NaN gives `low`."""
    if values.dtype == object:
        each = np.frompyfunc(lambda v: int(min(v, high)) if v > low else low, 1, 1)
        with np.errstate(invalid="ignore"):
            return integer_array(each(values))
    finite = np.nan_to_num(values.astype(np.float64), nan=-np.finfo(np.float64).max)
    if max(-low, high) <= FLOAT64_EXACT:
        return np.asarray(np.clip(finite, low, high)).astype(np.int64)
    return integer_array(np.frompyfunc(lambda v: min(max(int(v), low), high), 1, 1)(finite))


def _to_bits(values: Array) -> Array:
    """Return the IEEE encodings of floats as unsigned integers."""
    bits = values.view(f"u{values.dtype.itemsize}")
    return widen_for(bits, int(bits.max(initial=0)))


def _bit_length(values: Array) -> object:
    if magnitude(values) <= FLOAT64_EXACT:
        return np.frexp(values.astype(np.float64))[1]
    return np.frompyfunc(int.bit_length, 1, 1)(values.astype(object))


def _erf(values: Array) -> object:
    from scipy.special import erf

    return erf(values)


def _sigmoid(values: Array) -> object:
    """Return `1 / (1 + exp(-x))`, in a form whose exponential never overflows."""
    small = np.exp(-np.abs(values))
    return np.where(values < 0, small, 1) / (1 + small)


# Bounds on the magnitude of an integer result, from bounds on those of its arguments.
_GROWING: dict[Op, Callable[..., int]] = {
    Op.ADD: lambda a, b: a + b,
    Op.SUB: lambda a, b: a + b,
    Op.MUL: lambda a, b: a * b,
    Op.NEG: lambda a: a,
    Op.ABS: lambda a: a,
    Op.SHL: lambda a, count: a << min(count, 64),
}
_LARGEST_RESULT: dict[Op, Callable[..., int]] = {
    **_GROWING,
    Op.SHR: lambda a, count: a,
    Op.MIN: max,
    Op.MAX: max,
}

_OPERATIONS: dict[Op, Callable[..., object]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.MIN: lambda a, b: np.where((b < a) | (b != b), b, a),
    Op.MAX: lambda a, b: np.where((a < b) | (b != b), b, a),
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.SELECT: lambda condition, a, b: np.where(condition != 0, a, b),
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.BIT_LENGTH: _bit_length,
    Op.DIV: np.divide,
    Op.SQRT: np.sqrt,
    Op.FLOOR: np.floor,
    Op.ROUND: np.rint,
    Op.EXP: np.exp,
    Op.EXPM1: np.expm1,
    Op.LOG: np.log,
    Op.LOG1P: np.log1p,
    Op.POW: np.power,
    Op.TANH: np.tanh,
    Op.SIGMOID: _sigmoid,
    Op.ERF: _erf,
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.TAN: np.tan,
    Op.ATAN: np.arctan,
    Op.TO_BITS: _to_bits,
}

# These are several times quicker. They differ only in which of two zeros they give, which is no
# matter outside the IEEE formats.
_FAST_OPERATIONS = _OPERATIONS | {Op.MIN: np.minimum, Op.MAX: np.maximum}
