"""The operators of QONNX and FINN, held to their definitions in NumPy and torch."""

import numpy as np
import pytest
import torch
from onnx_files import normal, parsed
from oracle import assert_matches
from torch.nn import functional

import fpgaexpr as fx
from fpgaexpr.frontend.onnx import trace

RNG = np.random.default_rng(0)
X = RNG.integers(0, 16, (1, 4, 4, 3)).astype(np.float32)  # NHWC
NCHW = torch.tensor(X).permute(0, 3, 1, 2)
WEIGHTS = {
    "by_channel": np.sort(RNG.integers(0, 16, (3, 5))) * 1.0,
    "by_row": np.sort(RNG.integers(0, 16, (4, 2))) * 1.0,
    "single": [[7.0]],
    "bits": RNG.integers(0, 2, (3, 5)) * 1.0,
    "kernel": normal(5, 2, 3, 3),  # OHWI
    "v": np.abs(normal(3)),
    "half": 0.5,
    "zero": 0,
    "two": 2,
    "three": 3,
    "five": 5,
}


def nhwc(y):
    return y.permute(0, 2, 3, 1).numpy()


def count(thresholds):
    return (X[..., None] >= thresholds).sum(-1)


def windows():
    padded = np.pad(X, [(0, 0), (1, 0), (0, 2), (0, 0)], constant_values=1)
    view = np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (1, 2))
    return view[:, ::2, :, :, :, ::2].transpose(0, 1, 2, 4, 5, 3).reshape(1, 2, 4, -1)


POOL = "<kernel_shape = [2, 2], strides = [2, 2], pads = [0, 0, 0, 0]>(x)"
CASES = {
    'MultiThreshold<out_dtype = "UINT3", data_layout = "NHWC">(x, by_channel)': count(
        WEIGHTS["by_channel"]
    ),
    'MultiThreshold<out_dtype = "INT2", out_scale = 0.5, out_bias = -1.25>(x, by_row)': (
        count(WEIGHTS["by_row"][:, None, None]) * 0.5 - 1.25
    ),
    'MultiThreshold<out_dtype = "BIPOLAR", out_scale = 2.0, out_bias = -1.0>(x, single)': (
        np.where(X >= 7, 1, -1)
    ),
    'Trunc<rounding_mode = "FLOOR">(x, half, zero, five, three)': np.floor(X * 2 / 4) / 2,
    'Trunc<rounding_mode = "ROUND">(x, half, two, five, three)': (np.round(X / 2 + 0.5) - 2) / 2,
    'Trunc<rounding_mode = "FLOOR", signed = 1>(x, half, zero, five, two, three)': (
        np.minimum(np.floor(X / 2), 3) * 2
    ),
    "QuantAvgPool2d<kernel = 2, stride = 2, ibits = 4, obits = 3, signed = 0, "
    'data_layout = "NHWC">(x)': nhwc(functional.avg_pool2d(NCHW, 2) * 4) // 8,
    f"MaxPoolNHWC{POOL}": nhwc(functional.max_pool2d(NCHW, 2)),
    "Im2Col<kernel_size = [2, 2], stride = [2, 1], dilations = [1, 2], pad_amount = [1, 0, 0, 2], "
    'pad_value = 1, input_shape = "(1, 4, 4, 3)">(x)': windows(),
}
CHANNELS_LAST = {
    f"MaxPool{POOL}": nhwc(functional.max_pool2d(NCHW, 2)),
    "Conv<kernel_shape = [2, 3]>(x, kernel)": nhwc(
        functional.conv2d(NCHW, torch.tensor(WEIGHTS["kernel"]).permute(0, 3, 1, 2))
    ),
    "BatchNormalization<epsilon = 0.0>(x, v, v, v, v)": (
        (X - WEIGHTS["v"]) * np.sqrt(WEIGHTS["v"]) + WEIGHTS["v"]
    ),
}
NODES = {f"qonnx.custom_op.general.{node}": y for node, y in CASES.items()}
NODES |= {f"qonnx.custom_op.channels_last.{node}": y for node, y in CHANNELS_LAST.items()}


def model_of(node):
    return parsed(f"g (float[1, 4, 4, 3] x) => (float[] y) {{ y = {node} }}", **WEIGHTS)


@pytest.mark.parametrize("node", NODES)
def test_an_operator(node):
    assert_matches(trace(model_of(node)), [X], [NODES[node]])


def test_xnor_popcount_counts_the_bits_that_agree():
    model = model_of("qonnx.custom_op.general.XnorPopcountMatMul(x, bits)")
    expected = (X[..., None] % 2 == WEIGHTS["bits"]).sum(-2)
    assert_matches(trace(model), [X % 2], [expected])


def test_a_streamlined_network_is_exact_in_integers():
    rng = np.random.default_rng(1)
    weights = {
        "t0": np.linspace(-1.5, 1.5, 7)[None],
        "w1": rng.integers(-7, 8, (24, 16)) * 1.0,
        "t1": np.sort(rng.normal(0, 40, (16, 3))),
        "w2": rng.integers(-1, 2, (16, 8)) * 1.0,
        "t2": np.sort(rng.integers(-8, 9, (8, 15))) * 1.0,
    }
    text = """g (float[1, 24] x) => (float[1, 8] y) {
        q = finn.MultiThreshold<out_bias = -4.0>(x, t0)  a = MatMul(q, w1)
        h = finn.MultiThreshold(a, t1)  b = MatMul(h, w2)  y = finn.MultiThreshold(b, t2) }"""
    model = parsed(text.replace("finn.", "finn.custom_op.general."), **weights)
    rows = rng.integers(-128, 128, (400, 24)) / 64 + 1 / 128
    expected = (rows[..., None] >= weights["t0"]).sum(-1) - 4
    for layer in "12":
        expected = ((expected @ weights[f"w{layer}"])[..., None] >= weights[f"t{layer}"]).sum(-1)
    design = fx.compile(fx.Program(trace(model)), "c", number="int8", samples=rows[:200])
    np.testing.assert_array_equal(design(rows), expected)
