"""`shapes`, `constants` and `outputs` on ONNX files, and the refusals that name them."""

import numpy as np
import onnx
import pytest
import torch
from onnx_files import assert_runs_as_onnxruntime, normal, parsed
from product import saved
from torch import nn

import fpgaexpr as fx
from fuzz.networks import Net

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def load(tmp_path):
    return lambda model, **options: fx.load(saved(model, tmp_path / "m.onnx"), **options)


def test_a_size_that_is_given_once_holds_for_every_axis_of_its_name():
    text = """g (float[N, T, 3] x, float[N, T, 1] gain, float[2, ?, 3] state) => (float[N, 3] y) {
        a = Mul(x, gain)  b = ReduceMax<axes = [1], keepdims = 0>(a)
        c = ReduceMax<axes = [0], keepdims = 0>(state)  y = Add(b, c) }"""
    program = assert_runs_as_onnxruntime(parsed(text), shapes={"x": (2, 7, 3)})
    assert [source.shape for source in program.inputs] == [(2, 7, 3), (2, 7, 1), (2, 2, 3)]


def test_a_size_of_zero_is_open():
    model = parsed("g (float[0, 3] x) => (float[] y) { y = Relu(x) }")
    assert assert_runs_as_onnxruntime(model, shapes={"x": (2, 3)}).outputs[0].shape == (2, 3)


def test_a_constant_fixes_the_open_sizes_of_its_input():
    text = "g (float[1, 6] x, int64[K] shape) => (float[A, B] y) { y = Reshape(x, shape) }"
    program = assert_runs_as_onnxruntime(parsed(text), constants={"shape": [3, 2]})
    assert program.outputs[0].shape == (3, 2)


def attend(m, x):
    tokens = torch.cat([m.token.weight.expand(len(x), -1, -1), x], 1)
    return m.attention(tokens, tokens, tokens, need_weights=False)[0][:, 0]


BAKED = {
    "flatten": lambda: Net(
        lambda m, x: m.head(m.conv(x).view(x.size(0), -1)),
        conv=nn.Conv1d(6, 2, 3),
        head=nn.Linear(4, 4),
    ),
    "lstm": lambda: Net(lambda m, x: m.lstm(x)[0][:, -1], lstm=nn.LSTM(4, 4, batch_first=True)),
    "attention": lambda: Net(
        attend, token=nn.Linear(4, 1), attention=nn.MultiheadAttention(4, 2, batch_first=True)
    ),
    "resize": lambda: Net(lambda m, x: nn.functional.interpolate(x, size=7)),
}


# The baked size of 4 is also that of the features, which must stay.
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [*((name, *sizes) for name in BAKED for sizes in [(4, 1), (5, 2)]), ("lstm", 1, 3)],
)
def test_a_baked_batch_size_is_replaced(name, old, new, tmp_path):
    torch.manual_seed(0)
    path, example = tmp_path / "m.onnx", (torch.zeros(old, 6, 4),)
    torch.onnx.export(BAKED[name]().eval(), example, path, dynamo=False, input_names=["x"])
    program = assert_runs_as_onnxruntime(onnx.load(path), shapes={"x": (new, 6, 4)})
    assert program.outputs[0].shape[0] == new


def test_other_inputs_follow_a_replaced_batch_size():
    text = "g (float[8, 3] x, float[2, 8, 3] h) => (float[2, 8, 3] y) { y = Add(x, h) }"
    program = assert_runs_as_onnxruntime(parsed(text), shapes={"x": (1, 3)})
    assert program.inputs[1].shape == (2, 1, 3)


@pytest.mark.parametrize(
    ("body", "shape", "words"),
    [
        ("y = Softmax<axis = 0>(x)", (1, 3), "axis 0 of input 'x' is fixed at 8.*affect"),
        ("y = CumSum(x, axis)", (2, 3), "affect each other"),
        ("y = Add(x, rows)", (1, 3), "cannot become 1"),
        ("y = MatMul(x, w)", (8, 2), "axis 1 of input 'x' is fixed at 3"),
        ("y = Relu(x)", (1, 2), r"fixed at \(8, 3\)"),
        ("y = Relu(x)", (3,), "1 axes, and it has 2"),
    ],
)
def test_a_fixed_size_that_is_no_batch_stays(load, body, shape, words):
    weights = {"w": normal(3, 3), "rows": normal(8, 3), "axis": np.int64(0)}
    model = parsed(f"g (float[8, 3] x) => (float[8, 3] y) {{ {body} }}", **weights)
    with pytest.raises(fx.Error, match=words):
        load(model, shapes={"x": shape})


POLICY = """g (float[N, 6] x, float[N, 2] spread) => (float[N, 2] sampled, float[N, 2] best) {
    hidden = MatMul(x, w)  best = Tanh(hidden)
    noise = RandomNormalLike(best)  odd = my.Thing(noise, spread)  sampled = Add(best, odd) }"""


def test_kept_values_are_checked_although_the_dropped_ones_cannot_run(load):
    program = load(parsed(POLICY, w=normal(6, 2)), outputs=["best", "hidden"])
    best, hidden = program(normal(5, 6))
    np.testing.assert_allclose([hidden, np.arctanh(best)], [normal(5, 6) @ normal(6, 2)] * 2, 1e-5)
    assert "not checked" not in repr(fx.compile(program, "c", number="float32"))


DETECTOR = """g (float[1, 5, 4] x) => (int64[K, 3] y) {
    boxes = Tanh(x)  turned = Transpose<perm = [0, 2, 1]>(x)  scores = Sigmoid(turned)
    y = NonMaxSuppression(boxes, scores) }"""


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (POLICY, "draws random numbers, in RandomNormalLike(.|\n)*--keep-output best$"),
        (DETECTOR, "NonMaxSuppression(.|\n)*--keep-output boxes --keep-output scores,"),
        ("g (float[6] x) => (float y) { a = Det(x)  y = MatMul(a, w) }", "what is supported$"),
        ("g (float[6] x, int64[2] n) => (float y) { y = Reshape(x, n) }", "--constant n=VALUE"),
        ("g (float[T, 6] x) => (float y) { y = Relu(x) }", "--shape x=N,6"),
        ("g (float[] x) => (float y) { y = Relu(x) }", "no shape\n.*--shape x="),
        ("g (float[6] x) => (float y) { y = com.microsoft.nchwc.Conv(x) }", "ORT_ENABLE_EXTENDED"),
    ],
)
def test_a_refusal_names_the_way_out(load, text, words):
    with pytest.raises(fx.Error, match=words):
        load(parsed(text, w=normal(6, 2))).graph()
