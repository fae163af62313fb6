"""ONNX's gathers and scatters at computed positions, as a mixture of experts routes by them."""

import numpy as np
import pytest
from onnx_files import assert_runs_as_onnxruntime, normal, parsed

CONSTANTS = {
    "two": np.int64([2]),
    "five": np.int64(5),
    "rows": np.int64([[[2], [0]], [[1], [1]], [[-1], [0]]]),
    "lengths": np.int64([2, 5, 3]),
    "base": normal(3, 5),
    "cube": normal(5, 5, 2),
}


@pytest.mark.parametrize(
    "body",
    [
        "y = GatherElements<axis = 1>(x, best)",
        "y = GatherND(cube, best)",
        "y = GatherND<batch_dims = 1>(x, listed)",
        "from_end = Sub(listed, five)  y = GatherND<batch_dims = 1>(x, from_end)",
        "y = ScatterElements<axis = 1>(base, best, top)",
        'y = ScatterElements<axis = -1, reduction = "max">(base, best, top)',
        'y = ScatterND<reduction = "add">(cube, best, top)',
        'p = Concat<axis = 2>(rows, listed)  y = ScatterND<reduction = "mul">(x, p, top)',
        "y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, lengths)",
    ],
)
def test_positions_from_top_k(body):
    text = f"""g (float[3, 5] x) => (float[] y) {{
        top, best = TopK(x, two)  listed = Unsqueeze(best, two)  {body} }}"""
    assert_runs_as_onnxruntime(parsed(text, 18, **CONSTANTS))
