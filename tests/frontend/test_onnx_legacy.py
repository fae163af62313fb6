"""ONNX before opset 7, and the experimental operators of its early years."""

import numpy as np
import pytest
from onnx_files import assert_runs_as_onnxruntime, normal, parsed
from oracle import assert_matches

import fpgaexpr as fx
from fpgaexpr.frontend.onnx import trace

X, V, W = normal(1, 3, 3, 3), normal(3), normal(3, 27)
BY_CHANNEL = V[:, None, None]


def model_of(body, opset):
    text = f"g (float[1, 3, 3, 3] x) => (float[] y) {{ {body} }}"
    return parsed(text, opset, v=V, w=W, two=np.int64([2]), three=np.int64([3]))


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (6, "y = Sub<broadcast = 1>(x, v)", X - V),
        (6, "y = Mul<broadcast = 1, axis = 1>(x, v)", X * BY_CHANNEL),
        (6, "y = PRelu(x, v)", np.where(X < 0, X * BY_CHANNEL, X)),
        (6, "y = Gemm<broadcast = 1, transB = 1>(x, w, v)", X.reshape(1, -1) @ W.T + V),
        (3, "y = Concat(x, x)", np.hstack([X, X])),
        (3, "y = Reshape<shape = [0, -1]>(x)", X.reshape(1, -1)),
        (3, "y = Tile(x, two, three)", np.tile(X, 2)),
        (3, 'y = Cast<to = "INT32">(x)', np.trunc(X)),
        (1, "y = Pad<paddings = [0, 0, 0, 1, 0, 0, 0, 0]>(x)", np.insert(X, 0, 0, 3)),
        (1, "y = Upsample<height_scale = 2.0, width_scale = 1.0>(x)", X.repeat(2, 2)),
        (8, "c = ConstantFill<input_as_shape = 1, value = 2.0>(three)  y = Add(x, c)", X + 2),
    ],
)
def test_an_old_form_keeps_its_meaning(opset, body, expected):
    assert_matches(trace(model_of(body, opset)), [X], [expected])


@pytest.mark.parametrize(
    "body",
    [
        "y = Affine<alpha = 2.0, beta = 0.5>(x)",
        "y = Crop<border = [1, 0, 0, 1]>(x)",
        "y = Crop<border = [0, 1, 0, 0], scale = [1, 2]>(x)",
        "y = DynamicSlice(x, two, three, two)",
        "y = ImageScaler<scale = 0.5, bias = [1.0, 2.0, 3.0]>(x)",
        "y = ParametricSoftplus<alpha = 2.0, beta = 0.5>(x)",
        "y = Scale<scale = 3.0>(x)",
        "y = ScaledTanh<alpha = 2.0, beta = 0.5>(x)",
    ],
)
def test_an_experimental_operator(body):
    assert_runs_as_onnxruntime(model_of(body, 8))


def test_a_matlab_controller_is_checked_against_onnxruntime():
    text = """g (float[BatchSize, 3] x, float[3] mean, float[5, 3] w, float[5] b) =>
        (float[BatchSize, 5] y) {
        s = Sub<broadcast = 1>(x, mean)  a = Gemm<transB = 1, broadcast = 1>(s, w, b)
        y = Relu(a) }"""
    model = parsed(text, 6, mean=V, w=normal(5, 3), b=normal(5))
    assert_runs_as_onnxruntime(model)
    assert "not checked" not in repr(fx.compile(fx.Program(trace(model)), "c", number="float32"))
