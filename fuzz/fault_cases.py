"""Small PyTorch models, each modelled on a kind of fault that model converters have shipped.

``CASES[name]()`` returns ``(module, example_inputs)``: seeded, in eval mode, float32, batch 1.
Builders leave the global random state untouched, and no model modifies its inputs.
``ONNX_EXPORT`` holds the extra ``torch.onnx.export`` arguments a case needs to show its fault.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable

import torch
from torch import nn

Case = tuple[nn.Module, tuple[torch.Tensor, ...]]
CASES: dict[str, Callable[[], Case]] = {}

ONNX_EXPORT: dict[str, dict] = {
    "dynamic_batch_view": {
        "input_names": ["x"],
        "dynamic_axes": {"x": {0: "batch"}},
        "dynamo": False,
    },
    "external_weights": {"dynamo": True, "external_data": True},
    "keyword_names": {"input_names": ["input"], "output_names": ["output"]},
}


def seeded(build: Callable[[], Case]) -> Callable[[], Case]:
    """Seed a builder from its name, and randomise any normalisation layer."""

    @functools.wraps(build)
    def built() -> Case:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(zlib.crc32(build.__name__.encode()))
            model, inputs = build()
            for m in model.modules():
                if getattr(m, "running_mean", None) is not None:
                    m.running_mean.uniform_(-0.6, 0.6)
                    m.running_var.uniform_(0.3, 2.0)
                if (
                    isinstance(m, (nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm))
                    and m.weight is not None
                ):
                    m.weight.uniform_(0.5, 1.5)
                    m.weight[::2].neg_()  # negative scales do not commute with ReLU or max
                    m.bias.uniform_(-0.5, 0.5)
        return model.eval(), inputs

    return built


def case(build: Callable[[], Case]) -> Callable[[], Case]:
    CASES[build.__name__] = seeded(build)
    return build


def _x(*shape: int) -> torch.Tensor:
    return torch.randn(1, *shape)


def _scaled(layer: nn.Module, gain: float) -> nn.Module:
    layer.weight.mul_(gain)
    return layer


# ---------------------------------------------------------------- convolution


@case
def conv1d_same_even_kernel() -> Case:
    """'same' padding with an even kernel: the spare zero belongs on the right."""
    return nn.Sequential(nn.Conv1d(2, 3, 4, padding="same")), (_x(2, 9),)


@case
def conv2d_same_string() -> Case:
    """Padding given as a string on a non-square 2-D kernel."""
    return nn.Sequential(nn.Conv2d(2, 3, (3, 5), padding="same")), (_x(2, 5, 6),)


@case
def conv1d_dilated() -> Case:
    """Dilation dropped, so neighbouring taps are read instead of spaced ones."""
    return nn.Sequential(nn.Conv1d(2, 3, 3, dilation=2, padding=2)), (_x(2, 12),)


@case
def conv_depthwise() -> Case:
    """One group per channel refused, or computed as a dense convolution."""
    return nn.Sequential(nn.Conv2d(3, 3, 3, groups=3), nn.ReLU(), nn.Conv2d(3, 2, 1)), (
        _x(3, 6, 5),
    )


@case
def conv_transposed() -> Case:
    """Transposed convolution with stride and output padding refused."""
    return nn.Sequential(nn.ConvTranspose2d(2, 3, 3, stride=2, padding=1, output_padding=1)), (
        _x(2, 3, 4),
    )


# ---------------------------------------------------------------- pooling


@case
def avgpool_exclude_padding() -> Case:
    """Border windows divided by the full window size although padding is excluded."""
    return nn.Sequential(nn.AvgPool2d(3, stride=2, padding=1, count_include_pad=False)), (
        _x(2, 5, 7) + 1,
    )


@case
def avgpool_ceil_overhang() -> Case:
    """Cells past the edge under ceil_mode counted in the divisor."""
    return nn.Sequential(nn.AvgPool2d(3, stride=2, padding=1, ceil_mode=True)), (_x(2, 6, 4) + 1,)


@case
def avgpool_sum_overflow() -> Case:
    """Inputs and mean fit a narrow format but the running sum does not."""
    return nn.Sequential(nn.AvgPool2d(8), nn.Flatten()), (torch.rand(1, 3, 8, 8) * 8 + 12,)


# ---------------------------------------------------------------- layout and dense layers


@case
def flatten_after_conv() -> Case:
    """Flattening a feature map in channels-last order before a dense layer."""
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 4)), (
        _x(2, 5, 6),
    )


@case
def dynamic_batch_view() -> Case:
    """A view sized from the batch axis becomes run-time shape arithmetic."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv1d(2, 3, 3), nn.Linear(18, 2)

        def forward(self, x):
            y = self.conv(x)
            return self.head(y.view(y.size(0), -1))

    return Net(), (_x(2, 8),)


@case
def linear_no_bias() -> Case:
    """The converter reads a bias that does not exist."""
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.ReLU(), nn.Linear(8, 3, bias=False)), (
        _x(6),
    )


@case
def gemm_bias_broadcast() -> Case:
    """A 1-D bias broadcast along the wrong axis of a wide final layer."""
    layer = nn.Linear(5, 17)
    layer.bias.copy_(torch.linspace(-2, 2, 17))
    return nn.Sequential(layer), (_x(5),)


@case
def external_weights() -> Case:
    """The ONNX exporter puts the weights in a second file that the reader ignores."""
    return nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 4)), (_x(32),)


# ---------------------------------------------------------------- normalisation


@case
def batchnorm_after_pointwise() -> Case:
    """Folding BatchNorm into a width-1 convolution keeps the unfolded weights."""
    return nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.ReLU()), (_x(3, 6),)


@case
def layernorm_attention() -> Case:
    """Self-attention followed by LayerNorm refused."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.attn, self.norm = nn.MultiheadAttention(8, 2, batch_first=True), nn.LayerNorm(8)

        def forward(self, x):
            return self.norm(x + self.attn(x, x, x, need_weights=False)[0])

    return Net(), (_x(4, 8),)


# ---------------------------------------------------------------- graph structure


@case
def inplace_residual() -> Case:
    """A residual block written with += and an in-place ReLU."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(2, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2)
            self.act = nn.ReLU(inplace=True)

        def forward(self, x):
            y = self.norm(self.conv(x))
            y += x
            return self.act(y)

    return Net(), (_x(2, 4, 5),)


@case
def inplace_write_through_view() -> Case:
    """An assignment to a slice is lost because the slice is treated as a copy."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 6)

        def forward(self, x):
            y = self.fc(x)
            y[:, 1:3] = x[:, :2]
            return y

    return Net(), (_x(4),)


@case
def shared_encoder() -> Case:
    """One layer and its BatchNorm applied to two inputs with the same weights."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.norm = nn.Linear(5, 4), nn.BatchNorm1d(4)

        def forward(self, a, b):
            return self.norm(self.fc(a)) - self.norm(self.fc(b))

    return Net(), (_x(5), _x(5))


@case
def intermediate_is_output() -> Case:
    """Several outputs, one of which also feeds a later layer, returned out of order."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.act, self.head = nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 2)

        def forward(self, x):
            hidden = self.act(self.body(x))
            return self.head(hidden), hidden

    return Net(), (_x(5),)


# ---------------------------------------------------------------- recurrent layers


@case
def gru_recurrent_bias() -> Case:
    """The GRU's second bias, which sits inside the reset gate, is dropped or merged."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(3, 4, batch_first=True)
            self.rnn.bias_hh_l0.uniform_(-1.5, 1.5)

        def forward(self, x):
            return self.rnn(x)[1]

    return Net(), (_x(5, 3),)


@case
def lstm_explicit_state() -> Case:
    """A caller-supplied initial state is ignored; distinct gate biases expose gate order."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(3, 4, batch_first=True)
            self.rnn.bias_ih_l0.copy_(torch.tensor([-1.0, 2.0, 0.5, 1.0]).repeat_interleave(4))

        def forward(self, x, h, c):
            steps, (h, c) = self.rnn(x, (h, c))
            return steps, h, c

    return Net(), (_x(2, 3), _x(1, 4), _x(1, 4))


# ---------------------------------------------------------------- activations and number range


@case
def leaky_relu_slope() -> Case:
    """The negative slope is lost and the activation passes values through."""
    return nn.Sequential(_scaled(nn.Linear(5, 8), 3), nn.LeakyReLU(0.01)), (_x(5),)


@case
def softmax_close_logits() -> Case:
    """A coarse exponential table changes which class wins."""
    layers = nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 5), nn.Softmax(dim=-1)
    return nn.Sequential(*layers), (_x(8),)


@case
def softmax_large_logits() -> Case:
    """Widely spread logits overflow the exponential table or its sum."""
    return nn.Sequential(_scaled(nn.Linear(6, 5), 14), nn.Softmax(dim=-1)), (_x(6),)


@case
def unscaled_sensor_input() -> Case:
    """Raw 10-bit readings exceed a default fixed-point range and wrap."""
    model = nn.Sequential(_scaled(nn.Linear(6, 8), 0.01), nn.ReLU(), nn.Linear(8, 2))
    return model, (torch.randint(0, 1024, (1, 6)).float(),)


# ---------------------------------------------------------------- names


@case
def keyword_names() -> Case:
    """Layer names that are reserved words in C, C++ or Verilog."""
    model = nn.Sequential()
    for name in ("input", "int", "reg", "wire", "new", "begin", "main", "output"):
        model.add_module(name, _scaled(nn.Linear(3, 3), 1.7))
        model.add_module(f"out_{name}", nn.LeakyReLU(0.5))
    return model, (_x(3),)


def _twin() -> Case:
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2)), (_x(4),)


@case
def twin_a() -> Case:
    """Linked beside twin_b, equally named weight arrays must not replace each other."""
    return _twin()


@case
def twin_b() -> Case:
    """Same layers and names as twin_a with other weights, for linking into one program."""
    return _twin()
