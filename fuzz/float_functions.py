"""Measures the error of each elementary function against mpmath."""

from __future__ import annotations

import math

import mpmath
import numpy as np

from fpgaexpr.floats import lower_floats
from fpgaexpr.floats.functions import largest_angle
from fpgaexpr.ir import Array, Input, Layer, Load, Op, Output, Program, Stage, Type
from fpgaexpr.ir.evaluate import evaluate
from fpgaexpr.ir.expr import apply, load


def function_program(op: Op, number: str) -> Program:
    inputs = tuple(Input(name, ()) for name in ["x_in", "y_in"][: 1 + (op is Op.POW)])
    value = apply(op, *(load(Load.of(source.name, (), ()), Type.REAL) for source in inputs))
    stage = Stage("f_out", (), (), value, Layer("f"))
    return lower_floats(Program(inputs, (stage,), (Output("f_out", ()),)), number).program


def arguments(op: Op, type: Type, count: int) -> list[Array]:
    """Every magnitude, the ranges where most happens, and the hardest points of each function."""
    rng, limits = np.random.default_rng(0), np.finfo(type.dtype)
    share, reach = count // 5, (type.format.max_exponent + type.format.precision) * math.log(2)
    sizes = 2 ** rng.uniform(limits.minexp - limits.nmant, limits.maxexp - 0.01, share)
    parts = [sizes * rng.choice([-1, 1], share), 1 + rng.normal(size=share) ** 5 / 50]
    parts += [rng.uniform(-end, end, share) for end in (1.5, 7, reach)]
    if op in (Op.SIN, Op.COS, Op.TAN):
        most = largest_angle(type)
        parts[0] = np.fmod(parts[0], most)
        parts[1] = np.rint((most / 1.6) ** rng.random(share)) * (math.pi / 2)
        parts[4] = rng.uniform(-most, most, share)
    x = np.concatenate(parts).astype(type.dtype)
    if op is Op.POW:
        x = np.abs(x[np.abs(x) != 1])
        return [x, (rng.uniform(-reach, reach, len(x)) / np.log(x, dtype=float)).astype(x.dtype)]
    return [np.abs(x) if op is Op.LOG else np.where(x <= -1, -x, x) if op is Op.LOG1P else x]


def largest_error(op: Op, number: str, count: int) -> float:
    """In units of the last place of the true result."""
    precision, max_exponent = Type(number).format
    args = arguments(op, Type(number), count)
    (results,) = evaluate(function_program(op, number), args)
    true = getattr(mpmath, "power" if op is Op.POW else op.value)
    worst = 0.0
    with mpmath.workprec(2 * precision + 40):  # its power loses the bits of a large exponent
        overflow = mpmath.ldexp(1, max_exponent + 1)
        for result, *point in zip(results.tolist(), *(x.tolist() for x in args), strict=True):
            if op in (Op.EXP, Op.EXPM1, Op.SIGMOID, Op.TANH, Op.ERF):
                point = [min(max(point[0], -1e5), 1e5)]  # saturated, and mpmath is slow beyond
            ours, exact = (min(max(v, -overflow), overflow) for v in (result, true(*point)))
            exponent = max(mpmath.frexp(exact)[1], 2 - max_exponent)
            error = float(mpmath.ldexp(abs(ours - exact), precision - exponent))
            worst = max(worst, math.inf if math.isnan(error) else error)
    return worst
