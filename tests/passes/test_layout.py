import numpy as np
import pytest

from fpgaexpr.ir import Stage
from fpgaexpr.ir.check import check
from fpgaexpr.ir.expr import is_reduction, walk
from fpgaexpr.passes.layout import channels_last
from fpgaexpr.passes.merge import merge_reduction_axes
from fpgaexpr.passes.split import isolate_reductions
from fpgaexpr.passes.stateful import run_steps
from fuzz.random_programs import random_inputs, random_program


@pytest.mark.parametrize("seed", range(60))
def test_streaming_rewrites_keep_every_output(seed):
    program = random_program(seed)
    inputs = random_inputs(program, 3)
    layout = channels_last(isolate_reductions(program))
    rewritten = merge_reduction_axes(layout.program)
    check(rewritten)
    moved = [layout.orders[s.name].apply(x) for s, x in zip(program.inputs, inputs, strict=True)]
    results = zip(run_steps(rewritten, moved)[0], run_steps(program, inputs)[0], strict=True)
    for output, (got, expected) in zip(program.outputs, results, strict=True):
        np.testing.assert_array_equal(
            layout.orders[output.source].undo(got), expected.reshape(3, -1)
        )
    for stage in rewritten.nodes:
        if isinstance(stage, Stage) and stage.reductions:
            assert not any(node.reads_value for node in walk(stage.value, stop=is_reduction))
