"""Elementwise arithmetic, comparisons and casts, with NumPy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, wraps

import numpy as np
from numpy.typing import DTypeLike

from ...ir import Expr, Op, Type
from ...ir.expr import Operand, apply, const, select, to_float, to_int
from ..tracer import Tracer, TracerLike, as_tracer, axes_for, compute

Scalar = Callable[..., Expr]  # a function of single elements
Pointwise = Callable[..., Tracer]  # the same function, lifted to tensors

_RUNTIME_INTEGERS = np.iinfo(np.int32)  # the widest that a cast gives, whatever the model asks for
_MAX_PRODUCT_POWER = 64  # larger exponents are left to `pow`, not written as products


def real(x: Expr) -> Expr:
    """Convert a scalar expression to a real."""
    return to_float(x, Type.REAL)


def elementwise(
    function: Scalar, *operands: TracerLike, dtype: DTypeLike | None = None, role: str = ""
) -> Tracer:
    """Record one stage that applies a scalar function to broadcast operands.

    The result keeps an operand's subclass, so a layer that a user calls on a `Tensor` gives one.
    """
    tensors = [as_tracer(operand) for operand in operands]
    axes = axes_for(np.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    value = function(*(tensor.broadcast_at(axes) for tensor in tensors))
    kind = next((type(x) for x in tensors if type(x) is not Tracer), Tracer)
    return kind.copy_of(compute(axes, value, dtype=dtype, role=role))


def promote(*operands: TracerLike) -> list[Tracer]:
    """Return the operands as tracers of one type: integers if all are, and else reals."""
    tensors = [as_tracer(operand) for operand in operands]
    if all(tensor.type is Type.INT for tensor in tensors):
        return tensors
    return [as_real(tensor) for tensor in tensors]


def as_real(operand: TracerLike) -> Tracer:
    """Return an operand as a tracer of reals, converting it if it holds integers."""
    x = as_tracer(operand)
    if x.type is Type.REAL:
        return x
    return Tracer.constant(np.asarray(x.value, float)) if x.is_constant else elementwise(real, x)


def cast(x: Tracer, dtype: DTypeLike) -> Tracer:
    """Convert to a NumPy type.

    Reals keep their full precision, and integers saturate where the source model would wrap.
    """
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return as_real(x)
    if dtype == x.dtype:
        return x
    if dtype.kind == "b":
        return not_equal(x, 0)
    if x.is_constant:
        return Tracer.constant(np.asarray(x.value).astype(dtype))
    low, high = integer_range(dtype)
    if x.type is Type.REAL:
        return elementwise(lambda v: to_int(v, low, high), x, dtype=dtype)
    if dtype.itemsize < 4 and not np.can_cast(x.dtype, dtype):
        x = clip(x, low, high)
    return Tracer(x.source, x.shape, dtype)


def integer_range(dtype: DTypeLike) -> tuple[int, int]:
    """Return the least and the greatest value that is computed in an integer or boolean type."""
    if np.dtype(dtype).kind == "b":
        return 0, 1
    limits = np.iinfo(np.dtype(dtype).name)
    return max(limits.min, _RUNTIME_INTEGERS.min), min(limits.max, _RUNTIME_INTEGERS.max)


def on_reals(function: Scalar) -> Pointwise:
    """Lift a function of real scalars to tensors. Keyword arguments reach it unchanged."""

    @wraps(function)
    def lifted(*operands: TracerLike, **options: object) -> Tracer:
        return elementwise(partial(function, **options), *map(as_real, operands))

    return lifted


def on_numbers(function: Scalar, dtype: DTypeLike | None = None) -> Pointwise:
    """Lift a scalar function to tensors, which reach it as all reals or as all integers."""
    return lambda *operands: elementwise(function, *promote(*operands), dtype=dtype)


def _on_booleans(function: Scalar) -> Pointwise:
    """Lift a function of scalars that are 0 or 1 to tensors, which are first cast to bool."""
    return lambda *operands: elementwise(
        function, *(cast(as_tracer(operand), bool) for operand in operands), dtype=bool
    )


def below(a: Operand, b: Operand) -> Expr:
    """Return the scalar comparison `a < b`."""
    return apply(Op.LT, a, b)


def size(x: Expr) -> Expr:
    """Return the absolute value of a scalar."""
    return apply(Op.ABS, x)


def _signum(x: Expr) -> Expr:
    return to_float(below(0, x) - below(x, 0), x.type)


def _with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    """Return `magnitude`, negated where `x` is negative."""
    return select(below(x, 0), -magnitude, magnitude)


def _truncate(x: Expr) -> Expr:
    """Round a scalar towards zero."""
    return _with_sign_of(x, apply(Op.FLOOR, size(x)))


def _integer_power(x: Expr, exponent: int) -> Expr:
    """Raise a scalar to a non-negative integer power, by repeated squaring."""
    if exponent < 2:
        return x if exponent else const(1, x.type)
    root = _integer_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _atan2(y: Expr, x: Expr) -> Expr:
    """Return the angle of the point (x, y).

    The arctangent is taken of the shorter side over the longer, which lies in [0, 1] and so suits
    fixed point. Three reflections then move the angle into its octant.
    """
    long, short = (apply(op, size(x), size(y)) for op in (Op.MAX, Op.MIN))
    angle = apply(Op.ATAN, short / select(below(0, long), long, 1))
    angle = select(below(size(x), size(y)), math.pi / 2 - angle, angle)
    return _with_sign_of(y, select(below(x, 0), math.pi - angle, angle))


def _sqrt(x: Expr) -> Expr:
    return apply(Op.SQRT, x)


def _asinh(x: Expr) -> Expr:
    """Return log(x + sqrt(1 + x^2)), in a form that does not cancel for small or negative x."""
    return _with_sign_of(x, apply(Op.LOG1P, size(x) + x * x / (1 + _sqrt(1 + x * x))))


def _logaddexp(a: Expr, b: Expr) -> Expr:
    """Return log(exp(a) + exp(b)), with the larger factored out so that nothing overflows."""
    return apply(Op.MAX, a, b) + apply(Op.LOG1P, apply(Op.EXP, -size(a - b)))


def _rounding(function: Callable[[Expr], Expr]) -> Pointwise:
    """Lift a scalar rounding function to tensors. Integers pass through unchanged."""
    return on_numbers(lambda x: x if x.type is Type.INT else function(x))


add = on_numbers(partial(apply, Op.ADD))
subtract = on_numbers(partial(apply, Op.SUB))
multiply = on_numbers(partial(apply, Op.MUL))
negative = on_numbers(partial(apply, Op.NEG))
absolute = on_numbers(size)
minimum = on_numbers(partial(apply, Op.MIN))
maximum = on_numbers(partial(apply, Op.MAX))
sign = on_numbers(_signum)
square = on_numbers(lambda x: x * x)
floor = _rounding(partial(apply, Op.FLOOR))
ceil = _rounding(lambda x: -apply(Op.FLOOR, -x))
rint = _rounding(partial(apply, Op.ROUND))
trunc = _rounding(_truncate)

less = on_numbers(below, bool)
less_equal = on_numbers(partial(apply, Op.LE), bool)
greater = on_numbers(lambda a, b: below(b, a), bool)
greater_equal = on_numbers(lambda a, b: apply(Op.LE, b, a), bool)
equal = on_numbers(partial(apply, Op.EQ), bool)
not_equal = on_numbers(partial(apply, Op.NE), bool)
isnan = on_numbers(lambda x: apply(Op.NE, x, x), bool)
logical_and = _on_booleans(partial(apply, Op.AND))
logical_or = _on_booleans(partial(apply, Op.OR))
logical_xor = _on_booleans(partial(apply, Op.XOR))
logical_not = _on_booleans(lambda x: 1 - x)

divide = on_reals(partial(apply, Op.DIV))
reciprocal = on_reals(lambda x: 1 / x)
sqrt = on_reals(_sqrt)
rsqrt = on_reals(lambda x: 1 / _sqrt(x))
hypot = on_reals(lambda a, b: _sqrt(a * a + b * b))
exp = on_reals(partial(apply, Op.EXP))
exp2 = on_reals(lambda x: apply(Op.EXP, x * math.log(2)))
expm1 = on_reals(partial(apply, Op.EXPM1))
log = on_reals(partial(apply, Op.LOG))
log2 = on_reals(lambda x: apply(Op.LOG, x) / math.log(2))
log10 = on_reals(lambda x: apply(Op.LOG, x) / math.log(10))
log1p = on_reals(partial(apply, Op.LOG1P))
logaddexp = on_reals(_logaddexp)
erf = on_reals(partial(apply, Op.ERF))
erfc = on_reals(lambda x: 1 - apply(Op.ERF, x))
sin = on_reals(partial(apply, Op.SIN))
cos = on_reals(partial(apply, Op.COS))
tan = on_reals(partial(apply, Op.TAN))
asin = on_reals(lambda x: _atan2(x, _sqrt((1 - x) * (1 + x))))
acos = on_reals(lambda x: _atan2(_sqrt((1 - x) * (1 + x)), x))
atan = on_reals(partial(apply, Op.ATAN))
atan2 = on_reals(_atan2)
sinh = on_reals(lambda x: (apply(Op.EXPM1, x) - apply(Op.EXPM1, -x)) * 0.5)
cosh = on_reals(lambda x: (apply(Op.EXP, x) + apply(Op.EXP, -x)) * 0.5)
tanh = on_reals(partial(apply, Op.TANH))
asinh = on_reals(_asinh)
acosh = on_reals(lambda x: apply(Op.LOG, x + _sqrt((x - 1) * (x + 1))))
atanh = on_reals(lambda x: (apply(Op.LOG1P, x) - apply(Op.LOG1P, -x)) * 0.5)


def isinf(x: Tracer) -> Tracer:
    return equal(absolute(x), math.inf)


def round_to(x: Tracer, decimals: int) -> Tracer:
    """Round to a number of decimal places, with ties to even."""
    return divide(rint(multiply(x, 10.0**decimals)), 10.0**decimals) if decimals else rint(x)


def where(condition: TracerLike, a: TracerLike, b: TracerLike) -> Tracer:
    """Return `a` where the condition is true, and `b` elsewhere."""
    a, b = promote(a, b)
    dtype = a.dtype if a.dtype == b.dtype else None
    return elementwise(select, cast(as_tracer(condition), bool), a, b, dtype=dtype)


def clip(x: Tracer, low: TracerLike | None = None, high: TracerLike | None = None) -> Tracer:
    """Clamp `x` to a lower and an upper limit, of which either may be missing."""
    for bound, limit, sign in ((maximum, low, -1), (minimum, high, 1)):
        if limit is not None and not _is_unbounded(as_tracer(limit), sign):
            x = bound(x, limit)
    return x


def _is_unbounded(limit: Tracer, sign: int) -> bool:
    """Return whether a lower (`sign` -1) or upper (1) limit only stands for a missing one.

    Exporters write a missing limit as infinity or as the largest float32.
    """
    largest = float(np.finfo(np.float32).max)
    return limit.is_constant and limit.size == 1 and sign * float(limit) >= largest


def power(base: TracerLike, exponent: TracerLike) -> Tracer:
    """Return `base ** exponent`, avoiding a general `pow` where either is constant.

    A small multiple of one half becomes products and a square root. A positive constant base
    becomes an exponential.
    """
    base, exponent = promote(base, exponent)
    if exponent.is_constant and exponent.size == 1 and abs(float(exponent)) <= _MAX_PRODUCT_POWER:
        integer, fraction = divmod(abs(float(exponent)), 1)
        if fraction in (0, 0.5):

            def by_products(x: Expr, _: Expr) -> Expr:
                result = _integer_power(x, int(integer))
                return result * _sqrt(x) if fraction else result

            result = elementwise(by_products, base, exponent)
            return result if float(exponent) >= 0 else reciprocal(result)
    if base.is_constant and np.all(base.value > 0) and not exponent.is_constant:
        return exp(multiply(exponent, log(base)))
    return on_reals(partial(apply, Op.POW))(base, exponent)


def _divide_and_round(rounding: Pointwise, a: TracerLike, b: TracerLike) -> Tracer:
    """Return `a / b`, rounded by `floor` or `trunc`. It is an integer if both operands are."""
    a, b = promote(a, b)
    quotient = rounding(divide(a, b))
    return cast(quotient, np.int64) if a.type is Type.INT else quotient


def _remainder(quotient: Pointwise, a: TracerLike, b: TracerLike) -> Tracer:
    """Return what is left of `a` after a rounding division by `b`."""
    return subtract(a, multiply(quotient(a, b), b))


def _bitwise(op: Op, a: TracerLike, b: TracerLike) -> Tracer:
    """Apply AND, OR or XOR to the bits of integers or booleans."""
    a, b = promote(a, b)
    return elementwise(partial(apply, op), a, b, dtype=np.promote_types(a.dtype, b.dtype))


floor_divide, trunc_divide = partial(_divide_and_round, floor), partial(_divide_and_round, trunc)
remainder, fmod = partial(_remainder, floor_divide), partial(_remainder, trunc_divide)
bitwise_and, bitwise_or, bitwise_xor = (partial(_bitwise, op) for op in (Op.AND, Op.OR, Op.XOR))


def add_bias(x: Tracer, bias: Tracer | None) -> Tracer:
    """Return `x + bias`, or `x` if there is no bias."""
    return x if bias is None else add(x, bias)


def invert(x: Tracer) -> Tracer:
    """Return Python's `~x`, as `x` subtracted from the value whose bits are all ones."""
    ones = {"b": 1, "u": (1 << 8 * x.dtype.itemsize) - 1, "i": -1}[x.dtype.kind]
    return elementwise(lambda v: ones - v, x, dtype=x.dtype)
