"""One short run through each front end, target and file reader. `.ci/check-floors` runs it with
the oldest libraries that are allowed, so it needs nothing else."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from product import cli, onnx_model, saved
from torch import nn

import fpgaexpr as fx

pytestmark = pytest.mark.filterwarnings("ignore::fpgaexpr.Notice")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(6, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.gru(x[:, 0])[0][:, -1])


def convolutional():
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(12, 3))


def attention():
    return nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoderLayer(6, 2, 8, batch_first=True))


@pytest.mark.parametrize("make", [convolutional, Recurrent, attention])
def test_a_torch_model_is_traced(make):
    torch.manual_seed(0)
    model, x = make().eval(), torch.randn(20, 1, 6, 6)
    np.testing.assert_allclose(fx.trace(model, x[:1])(x), model(x).detach(), atol=1e-5)


@pytest.mark.parametrize("target", ["formula", "c", "hls", "verilog"])
def test_each_target_compiles_and_verifies(target, tmp_path):
    torch.manual_seed(0)
    x, goal = torch.randn(400, 1, 6, 6), {"agreement": 0.9} if target == "verilog" else {}
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 4), nn.ReLU(), nn.Linear(4, 3, bias=False))
    fx.compile(fx.trace(model.eval(), x[:1]), target, samples=x, **goal).write(tmp_path)
    assert cli("verify", tmp_path).status == 0


def test_bfloat16_weights_are_read(tmp_path):
    graph = "(float[1, 2] x) => (float[1, 2] y) { wide = Cast<to = 1>(w) y = Mul(x, wide) }"
    model, raw = onnx_model(graph), np.array([0x3FC0, 0xC020], "<u2").tobytes()
    weights = onnx.helper.make_tensor("w", onnx.TensorProto.BFLOAT16, [2], raw, raw=True)
    model.graph.initializer.append(weights)
    assert fx.load(saved(model, tmp_path / "net.onnx"))(np.ones((1, 2))).tolist() == [[1.5, -2.5]]


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_ceil_mode_agrees_with_onnxruntime_and_torch(pool, tmp_path):
    settings = "kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1"
    settings += ", count_include_pad = 1" * (pool == "AveragePool")
    graph = f"(float[1, 1, 6] x) => (float[1, 1, n] y) {{ y = {pool}<{settings}>(x) }}"
    model, x = onnx_model(graph), torch.arange(1.0, 7).reshape(1, 1, 6)
    model.opset_import[0].version = 19
    path = saved(model, tmp_path / "net.onnx")
    expected = (nn.MaxPool1d if pool == "MaxPool" else nn.AvgPool1d)(3, 2, 1, ceil_mode=True)(x)
    (theirs,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(theirs, expected, 1e-6)
    np.testing.assert_allclose(fx.compile(fx.load(path), "c")(x), expected, 1e-6)


def test_a_folder_of_images_calibrates_int8(tmp_path):
    torch.manual_seed(0)
    for n, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (30, 6, 6), np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"{n}.png")
    program = fx.trace(convolutional().eval(), torch.zeros(1, 1, 6, 6))
    design = fx.compile(program, "c", number="int8", samples=tmp_path)
    assert design.manifest["accuracy"]["samples"] == 30
