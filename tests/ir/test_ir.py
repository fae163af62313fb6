import numpy as np
import pytest
import torch

from fpgaexpr.ir import (
    Affine,
    Axis,
    Indirect,
    Input,
    Layer,
    Load,
    Op,
    Output,
    Program,
    Stage,
    Table,
    Type,
)
from fpgaexpr.ir.arithmetic import operate
from fpgaexpr.ir.check import IllegalProgram, check, check_lowered
from fpgaexpr.ir.evaluate import evaluate
from fpgaexpr.ir.expr import apply, const, element, load, lookup, select
from fpgaexpr.ir.intervals import prove_intervals

RNG = np.random.default_rng(0)


def single(source, axes, reduce_axes, value):
    stage = Stage("y_out", axes, reduce_axes, value, Layer("y"))
    return Program((source,), (stage,), (Output("y_out", stage.shape),))


def bounded(shape, low, high):
    return Input("x_in", shape, Type.INT, np.array(low), np.array(high))


def convolution(weights, source):
    o, y, x = Axis("o", 4), Axis("y", 4), Axis("x", 3)
    c, v, u = Axis("c", 2), Axis("v", 3), Axis("u", 3)
    at = [c, Affine.of(y) * 2 + v - 1, Affine.of(x) * 2 + u - 1]
    pixel = load(Load.of("x_in", source.shape, at), source.type)
    weight = element(Table("w", weights, source.type), o, c, v, u)
    return single(source, (o, y, x), (c, v, u), apply(Op.SUM, weight * pixel))


@pytest.mark.parametrize("type", [Type.REAL, Type.INT, Type.FLOAT32])
def test_padded_strided_convolution_matches_torch(type):
    weights, x = RNG.integers(-9, 9, (4, 2, 3, 3)), RNG.integers(-9, 9, (5, 2, 7, 6))
    source = bounded((2, 7, 6), -9, 9) if type is Type.INT else Input("x_in", (2, 7, 6), type)
    program = convolution(weights, source)
    check(program)
    expected = torch.conv2d(torch.tensor(x), torch.tensor(weights), stride=2, padding=1)
    np.testing.assert_array_equal(evaluate(program, [x])[0], expected)


def test_accumulator_interval_comes_from_the_weights():
    weights = RNG.integers(-9, 9, (4, 2, 3, 3))
    found = prove_intervals(convolution(weights, bounded((2, 7, 6), 0, 15))).values["y_out"]
    assert found.highs.ravel().tolist() == (15 * weights.clip(0).sum((1, 2, 3))).tolist()
    assert found.lows.ravel().tolist() == (15 * weights.clip(None, 0).sum((1, 2, 3))).tolist()


def test_float_sums_keep_their_order():
    r = Axis("r", 3)
    term = load(Load.of("x_in", (3,), [r]), Type.FLOAT32)
    program = single(Input("x_in", (3,), Type.FLOAT32), (), (r,), apply(Op.SUM, term))
    assert evaluate(program, [np.array([[1e8, 1, -1e8], [1e8, -1e8, 1]])])[0].tolist() == [0, 1]


def test_integers_do_not_wrap_at_64_bits():
    r = Axis("r", 2)
    x = load(Load.of("x_in", (2,), [r]), Type.INT)
    program = single(bounded((2,), 0, 2**62), (), (r,), apply(Op.SUM, x * x) << 3)
    assert evaluate(program, [np.array([[2**62, 3]])])[0][0] == (2**124 + 9) * 8
    assert prove_intervals(program).values["y_out"].high == 2**128


def test_index_tables_gather():
    i = Axis("i", 4)
    at = Indirect(Table("at", [2, 0, 3, 1], Type.INT), Affine.of(i))
    value = load(Load.of("x_in", (3,), [at], fill=-1), Type.REAL)
    (result,) = evaluate(single(Input("x_in", (3,)), (i,), (), value), [np.array([[5, 6, 7]])])
    assert result.tolist() == [[7, 5, -1, 6]]


def test_constants_are_interned_by_type_and_bits():
    assert const(1, Type.REAL) is const(1.0, Type.REAL)
    assert const(1, Type.REAL) is not const(1, Type.INT)
    assert const(0.0, Type.REAL) is not const(-0.0, Type.REAL)


def test_intervals_contain_every_value_of_random_expressions():
    rng = np.random.default_rng(1)
    binary = [Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX, Op.AND, Op.OR, Op.XOR, Op.LT, Op.EQ, Op.NE]
    grid = np.array([(a, b) for a in range(-5, 7) for b in range(2, 10)])
    for _ in range(200):
        pool = [load(Load.of("x_in", (2,), [i]), Type.INT) for i in range(2)]
        for _ in range(5):
            a, b, c = (pool[i] for i in rng.integers(len(pool), size=3))
            made = [apply(op, a, b) for op in binary]
            made += [-a, apply(Op.ABS, a), a >> pool[1], a << pool[1], select(a, b, c), a - 4]
            pool.append(made[rng.integers(len(made))])
        program = single(bounded((2,), [-5, 2], [6, 9]), (), (), pool[-1])
        (values,), proved = evaluate(program, [grid]), prove_intervals(program).values["y_out"]
        assert proved.low <= values.min() and values.max() <= proved.high, pool[-1]


def test_checks_refuse_illegal_programs():
    r = Axis("r", 2)
    x = load(Load.of("x_in", (2,), [r]), Type.INT)
    source = bounded((2,), 0, 3)
    with pytest.raises(IllegalProgram, match="nests"):
        check(single(source, (), (r,), apply(Op.SUM, apply(Op.SUM, x))))
    with pytest.raises(IllegalProgram, match="runs off"):
        check(single(source, (r,), (), lookup(Table("t", [1, 2], Type.INT), x)))
    with pytest.raises(IllegalProgram, match="real"):
        check_lowered(single(source, (r,), (), const(1, Type.REAL)))


def dense_program(weights, type, **limits):
    outputs, terms = Axis("o", weights.shape[0]), Axis("i", weights.shape[1])
    source = Input("x", (terms.size,), type, **limits)
    operand = load(Load.of("x", source.shape, [terms]), type)
    total = apply(Op.SUM, element(Table("w", weights, type), outputs, terms) * operand)
    stage = Stage("y", (outputs,), (terms,), total, Layer("dense"))
    return Program((source,), (stage,), (Output("y", stage.shape),))


@pytest.mark.parametrize(("weight_bits", "input_bits"), [(7, 8), (15, 16), (24, 30), (50, 40)])
def test_integer_sums_are_exact_at_every_width(weight_bits, input_bits):
    rng, top = np.random.default_rng(0), 1 << input_bits
    weights = rng.integers(0, 1 << weight_bits, (3, 5000)) * [[1], [-1], [1]]
    x = rng.integers(0, top, (4, 5000))
    program = dense_program(weights, Type.INT, low=np.array(0), high=np.array(top))
    assert (
        evaluate(program, [x])[0].tolist() == (x.astype(object) @ weights.T.astype(object)).tolist()
    )


def test_a_large_float_sum_keeps_its_order():
    rng = np.random.default_rng(0)
    weights, x = (rng.normal(size=shape).astype("f4") for shape in [(70, 1003), (300, 1003)])
    expected = np.zeros((300, 70), "f4")
    for term in range(1003):
        expected += x[:, term, None] * weights[:, term]
    np.testing.assert_array_equal(evaluate(dense_program(weights, Type.FLOAT32), [x])[0], expected)


def test_an_emulation_computes_every_real_operation_in_order():
    def in_float16(op, *args):
        return operate(op, Type.REAL, *args).astype("f2").astype(float)

    program, x = dense_program(np.array([[1.0, 1, 1]]), Type.REAL), np.array([[2048.0, 1, 1]])
    assert evaluate(program, [x], emulation=in_float16)[0].item() == 2048
    assert evaluate(program, [x])[0].item() == 2050
