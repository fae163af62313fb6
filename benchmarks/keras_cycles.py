"""Cycles of int8 C on a Cortex-M4, for the same weights traced from Keras and from torch.

Run it with `python -m benchmarks.keras_cycles`.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import nn

import fpgaexpr as fx
from fpgaexpr.frontend.keras.backend import keras
from fpgaexpr.table import table

from .c import cost


class _Apply(nn.Module):
    def __init__(self, function) -> None:
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def _arrays(*tensors: torch.Tensor) -> list[np.ndarray]:
    return [tensor.detach().numpy() for tensor in tensors]


def _convolutional() -> tuple[nn.Module, keras.Model]:
    first, each, mix = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 32, 1)
    head = nn.Linear(5 * 5 * 32, 10)
    module = nn.Sequential(
        _Apply(lambda x: x.permute(0, 3, 1, 2)),
        *(first, nn.ReLU(), nn.MaxPool2d(2), each, nn.ReLU(), mix, nn.ReLU()),
        _Apply(lambda x: x.permute(0, 2, 3, 1).flatten(1)),
        head,
    )
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((16, 16, 3)),
            layers.Conv2D(16, 3, activation="relu"),
            layers.MaxPooling2D(2),
            layers.DepthwiseConv2D(3, activation="relu"),
            layers.Conv2D(32, 1, activation="relu"),
            layers.Flatten(),
            layers.Dense(10),
        ]
    )
    model.set_weights(
        _arrays(first.weight.permute(2, 3, 1, 0), first.bias)
        + _arrays(each.weight.permute(2, 3, 0, 1), each.bias)
        + _arrays(mix.weight.permute(2, 3, 1, 0), mix.bias, head.weight.T, head.bias)
    )
    return module, model


def _recurrent() -> tuple[nn.Module, keras.Model]:
    lstm, head = nn.LSTM(8, 16, batch_first=True), nn.Linear(16, 4)
    module = nn.Sequential(lstm, _Apply(lambda result: result[0][:, -1]), head)
    model = keras.Sequential([keras.Input((12, 8)), keras.layers.LSTM(16), keras.layers.Dense(4)])
    bias = lstm.bias_ih_l0 + lstm.bias_hh_l0
    weights = lstm.weight_ih_l0.T, lstm.weight_hh_l0.T, bias, head.weight.T, head.bias
    model.set_weights(_arrays(*weights))
    return module, model


def main() -> None:
    torch.manual_seed(0)
    rows = []
    for name, (module, model) in {"CNN": _convolutional(), "LSTM": _recurrent()}.items():
        x = torch.randn(300, *model.input_shape[1:]).numpy()
        programs = fx.trace(model, x[:1]), fx.trace(module.eval(), x[:1])
        np.testing.assert_allclose(programs[0](x), programs[1](x), atol=1e-5)
        designs = (fx.compile(p, "c", number="int8", cpu="cortex-m4", samples=x) for p in programs)
        rows.append([name, *(cost(design)[0] for design in designs)])
    print(table(["model", "from Keras", "from torch"], rows))


if __name__ == "__main__":
    main()
