"""Operands that find the faults of floating-point arithmetic: random bits, and every boundary."""

import numpy as np

from fpgaexpr.ir import Axis, Expr, Input, Layer, Load, Op, Output, Program, Stage, Type
from fpgaexpr.ir.expr import apply, load, to_float, to_int

BINARY = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MIN, Op.MAX, Op.LT, Op.LE, Op.EQ, Op.NE)
UNARY = (Op.SQRT, Op.FLOOR, Op.ROUND)


def operands(dtype, count, seed):
    """Two arrays. The pairs are often close, far apart by about the precision, or ties."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    unsigned, top = np.dtype(f"u{info.bits // 8}"), 2**info.nexp - 1

    def choose(*options):
        return np.choose(rng.integers(len(options), size=count), np.broadcast_arrays(*options))

    def near(centre, reach):
        return centre + rng.integers(-reach, reach + 1, count)

    def fraction():
        bits, cut = rng.integers(0, 2**info.nmant, count), rng.integers(0, info.nmant + 1, count)
        return choose(
            bits, bits, bits >> cut << cut, bits >> cut, bits | (1 << cut) - 1, 0, 2**info.nmant - 1
        )

    def encoded(exponent, fraction):
        magnitude = exponent.clip(0, top) << info.nmant | fraction.clip(0, 2**info.nmant - 1)
        sign = rng.integers(0, 2, count).astype(unsigned) << unsigned.type(info.bits - 1)
        return (magnitude.astype(unsigned) | sign).view(dtype)

    bias, reach = top // 2, info.nmant + 4
    anywhere = [rng.integers(0, top + 1, count) for _ in range(2)]
    exponent, first = (
        choose(anywhere[0], near(bias, reach), near(bias, 3), near(0, 2), near(top, 2)),
        fraction(),
    )
    partners = [near(exponent, 1), near(exponent, reach), near(bias, 2), near(0, 1), near(top, 1)]
    partners += [
        near(bias - exponent, reach),
        near(bias + exponent, reach),
        near(top + bias - exponent, 1),
    ]
    second = encoded(choose(anywhere[1], *partners), choose(fraction(), fraction(), near(first, 2)))
    return encoded(exponent, first), second


def operations(type):
    """For each name, an expression of two floats and what NumPy makes of the same."""
    a, b = (load(Load.of(name, (1,), [0]), type) for name in ("a_in", "b_in"))
    other = Type.FLOAT32 if type is Type.FLOAT64 else Type.FLOAT64
    numpy = {
        Op.ADD: np.add, Op.SUB: np.subtract, Op.MUL: np.multiply, Op.DIV: np.divide,
        Op.MIN: lambda x, y: np.where(x == y, x, np.minimum(x, y)),
        Op.MAX: lambda x, y: np.where(x == y, x, np.maximum(x, y)),
        Op.LT: np.less, Op.LE: np.less_equal, Op.EQ: np.equal, Op.NE: np.not_equal,
    }  # fmt: skip
    found = {op.value: (apply(op, a, b), numpy[op]) for op in BINARY}
    for op, function in zip(UNARY, (np.sqrt, np.floor, np.rint), strict=True):
        found[op.value] = apply(op, a), lambda x, _, function=function: function(x)
    low, high = -(2**31), 2**31 - 1

    def integer(x, _):
        return np.nan_to_num(x.astype(np.float64), nan=low).clip(low, high).astype(np.int64)

    def scrambled(x, _):
        return (x.view(f"u{x.itemsize}") & high).astype(np.int64) - 2**30

    bits = (Expr(Op.TO_BITS, Type.INT, (a,)) & high) - 2**30
    found["to_int"] = to_int(a, low, high), integer
    found["from_int"] = to_float(bits, type), lambda x, y: scrambled(x, y).astype(x.dtype)
    found["convert"] = to_float(a, other), lambda x, _: x.astype(other.dtype)
    return found


def operator_program(type, expressions):
    stages = [Stage(f"{n}_out", (Axis("i", 1),), (), e, Layer(n)) for n, e in expressions.items()]
    inputs = tuple(Input(name, (1,), type) for name in ("a_in", "b_in"))
    return Program(inputs, tuple(stages), tuple(Output(stage.name, (1,)) for stage in stages))
