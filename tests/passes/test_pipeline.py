from dataclasses import replace

import numpy as np
import pytest

from fpgaexpr.floats import lower_floats
from fpgaexpr.ir import Axis, Expr, Input, Layer, Load, Op, Output, Program, Stage, Table, Type
from fpgaexpr.ir.check import IllegalProgram, check, check_lowered
from fpgaexpr.ir.dump import dump_program
from fpgaexpr.ir.expr import apply, element, load
from fpgaexpr.ir.match import is_literal, sum_of_products
from fpgaexpr.passes.layout import channels_last
from fpgaexpr.passes.pipeline import observing, run_passes
from fpgaexpr.passes.simplify import simplify
from fuzz.random_programs import random_program


def dense(type=Type.INT, finish=lambda total: total):
    o, i = Axis("o", 2), Axis("i", 2)
    limits = (np.array(0), np.array(3)) if type is Type.INT else ()
    weight = element(Table("w", [[1, -2], [3, 4]], type), o, i)
    total = apply(Op.SUM, load(Load.of("x_in", (2,), [i]), type) * weight)
    stage = Stage("y_out", (o,), (i,), finish(total), Layer("y"))
    return Program((Input("x_in", (2,), type, *limits),), (stage,), (Output("y_out", (2,)),))


def test_a_broken_pass_is_named_when_checking_is_on():
    passes = [("lose_inputs", lambda program: replace(program, inputs=()))]
    with observing(check=True), observing(), pytest.raises(IllegalProgram, match="lose_inputs"):
        run_passes(dense(), passes)


def test_the_sink_sees_each_phase_inside_its_context_only():
    seen = {}
    with observing(check=True, dump=seen.__setitem__):
        simple = simplify(dense(Type.REAL, lambda total: apply(Op.TANH, total)))
        lowered = lower_floats(simple, "float32")
    lower_floats(simple, "float64")
    assert "fuse" in seen and "float64" not in seen
    assert seen["float32"] is lowered.program
    assert len(dump_program(lowered.program)) < 3000  # shared operations are written once


def test_a_dump_gives_shapes_types_and_ranges():
    assert dump_program(dense()).splitlines() == [
        "input x_in: int[2] in 0..3",
        "stage y_out: int[2] in -6..21, from layer 'y'",
        "    y_out[o<2] = sum[i<2](mul(x_in[i], w[o, i]))",
        "output y_out as [2]",
    ]


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_stay_lowered_through_layout_and_can_be_dumped(seed):
    program = channels_last(random_program(seed)).program
    check_lowered(program)
    text = dump_program(program)
    assert all(f"{name}:" in text for name in program.names())


def test_a_netlist_cell_is_no_part_of_a_program():
    with pytest.raises(IllegalProgram, match="cell"):
        check(dense(finish=lambda total: Expr(Op.CELL, Type.INT, (total,), "register")))


def test_the_matcher_puts_the_weight_first():
    total = dense().nodes[0].value
    operand, weight = total.args[0].args
    assert sum_of_products(total) == (operand, weight)
    assert sum_of_products(total, Type.INT, is_literal) == (weight, operand)
    assert sum_of_products(total, Type.REAL) is None
    assert sum_of_products(total, weight=lambda factor: False) is None
    assert sum_of_products(weight) is None
