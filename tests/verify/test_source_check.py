"""The check against the source model passes sound models, and names what is wrong with others."""

import numpy as np
import onnxruntime
import pytest
import torch
from product import onnx_model, saved
from torch import nn

import fpgaexpr as fx
from fuzz.networks import Net

RNG = np.random.default_rng(0)


@pytest.fixture
def load(tmp_path):
    return lambda graph, **weights: fx.load(
        saved(onnx_model(graph, **weights), tmp_path / "m.onnx")
    )


@pytest.mark.parametrize("kind", ["uint8", "uint16", "uint32", "int8", "bool"])
def test_an_integer_input_without_samples(load, kind):
    graph = f"({kind}[1, 4] x) => (float[1, 3] y) {{ f = Cast<to = 1>(x)  y = MatMul(f, w) }}"
    assert "not checked" not in repr(fx.compile(load(graph, w=RNG.normal(size=(4, 3))), "c"))


@pytest.mark.parametrize("gain", [1, 640])
def test_a_sigmoid_that_is_saturated_on_every_row(load, gain):
    graph = """(float[1, 3] x) => (float[1, 1] y) {
        z = Gemm(x, w, b)  p = Sigmoid(z)  y = Mul(p, gain) }"""
    program = load(graph, w=[[0.3], [0.1], [0.2]], b=[-14], gain=gain)
    x = RNG.normal(size=(300, 3))
    x[200] = 50  # the rare class, which is not among the first rows
    for samples in (None, x):
        assert "not checked" not in repr(fx.compile(program, "c", samples=samples))


def test_random_rows_outside_the_domain_are_no_fault():
    model = Net(lambda _, x, allowed: (x + allowed.log().clamp(min=-3.4e38)).argmax(1)).eval()
    fx.compile(fx.trace(model, torch.randn(1, 4), torch.ones(1, 4)), "c")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "options", [{}, {"norm": nn.LayerNorm(8)}, {"enable_nested_tensor": False}]
)
def test_an_encoder_with_a_padding_mask_is_traced_as_in_inference(options):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, **options)
    model = Net(
        lambda net, x, pad: net.encoder(x, src_key_padding_mask=pad), encoder=encoder
    ).eval()
    x, pads = torch.randn(3, 4, 8), torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1]]) > 0
    program = fx.trace(model, x[:1], pads[2:])
    with torch.no_grad():
        exact = torch.cat([model(x[i : i + 1], pads[i : i + 1]) for i in range(3)])
    np.testing.assert_allclose(program(x, pads), exact, atol=1e-5)


def test_a_file_that_onnxruntime_finds_invalid_is_refused(load):
    graph = "(float[1, 4] x) => (float[1, 4] y) { c = Cast<to = 7>(x)  y = Add(x, c) }"
    with pytest.raises(fx.Error, match=r"m\.onnx is not a valid model") as refusal:
        fx.compile(load(graph), "c")
    assert refusal.value.exit_status == 2


def test_a_qonnx_file_is_not_reported_as_an_error(load):
    graph = "(float[1, 4] x) => (float[1, 4] y) { y = qonnx.custom_op.general.BipolarQuant(x, s) }"
    summary = repr(fx.compile(load(graph, s=1), "c"))
    assert "onnxruntime has no QONNX operators" in summary and "Fatal" not in summary


def test_a_64_bit_integer_is_never_cut_short(load):
    program = load("(int64[1, 2] x) => (float[1, 2] y) { y = Cast<to = 1>(x) }")
    times = np.array([[5, 1_700_000_000_000]])
    design = fx.compile(program, "c", number="float64")
    for attempt in (
        lambda: program(times),
        lambda: design(times),
        lambda: fx.compile(program, "c", samples=times),
        lambda: fx.compile(program, "c", input_range=(0, 2e12)),
    ):
        with pytest.raises(fx.Error, match="beyond the 32 bits"):
            attempt()


@pytest.mark.parametrize("output", ["float[unk, 1, 1, 4] y", "float[1, 1, 4] h"])
def test_a_time_axis_with_an_automatic_name_is_no_batch(load, output):
    graph = f"(float[unk, 1, 3] x) => ({output}) {{ y, h = GRU<hidden_size = 4>(x, w, r) }}"
    with pytest.raises(fx.Error, match="is no batch"):
        load(graph, w=RNG.normal(size=(1, 12, 3)), r=RNG.normal(size=(1, 12, 4)))


def test_a_batch_with_an_automatic_name_is_one(load, tmp_path):
    graph = "(float[unk, 3] x) => (float[unk, 2] y) { z = MatMul(x, w)  y = Softmax(z) }"
    program, x = load(graph, w=RNG.normal(size=(3, 2))), np.float32(RNG.normal(size=(9, 3)))
    (exact,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x})
    np.testing.assert_allclose(program(x), exact, atol=1e-6)
