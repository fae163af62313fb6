"""Small seeded torch models for the tests of every part of the compiler.

`NETWORKS[name]()` gives `(module, example_inputs)` in eval mode, `program(name)` its simplified
Program, and `samples(name, rows)` one array of `(rows, *shape)` for each input.
"""

import functools

import numpy as np
import torch
from torch import nn

from fpgaexpr.frontend.torch import trace
from fpgaexpr.passes.simplify import simplify
from fuzz.fault_cases import seeded

NETWORKS = {}


class Net(nn.Module):
    """`forward(net, *inputs)` as a module, with the keyword arguments as its parts."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def network(*shapes):
    def register(build):
        @functools.wraps(build)
        def with_examples():
            return build(), tuple(torch.randn(1, *shape) for shape in shapes)

        NETWORKS[build.__name__] = seeded(with_examples)
        return build

    return register


@functools.cache
def program(name):
    return simplify(trace(*NETWORKS[name]()).program)


def samples(name, rows, seed=0):
    random = np.random.default_rng(seed)
    return [random.standard_normal((rows, *source.shape)) for source in program(name).inputs]


@network((8,))
def mlp():
    return nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 7), nn.ReLU(), nn.Linear(7, 4))


@network((6,))
def smooth():
    layers = nn.Linear(6, 8), nn.Mish(), nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 5), nn.Sigmoid()
    return nn.Sequential(*layers, nn.Linear(5, 4), nn.Softmax(-1))


@network((2, 9, 8))
def cnn():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(45, 3)),
    )


@network((3, 16))
def conv1d():
    return nn.Sequential(
        *(nn.Conv1d(3, 5, 3, dilation=2, padding=2), nn.ReLU(), nn.AvgPool1d(2)),
        *(nn.Conv1d(5, 4, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2)),
    )


@network((4, 7, 6))
def separable():
    return nn.Sequential(
        *(nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.ReLU6(), nn.Conv2d(4, 6, 1), nn.ReLU()),
        *(nn.Conv2d(6, 4, 3, groups=2), nn.MaxPool2d(3, 2, 1)),
    )


@network((3, 8, 8))
def residual():
    def forward(net, x):
        x = net.stem(x).relu()
        x = (x + net.b(net.a(x).relu())).relu()
        x = (net.down(x) + net.skip(x)).relu()
        return net.head(x.mean((2, 3)))

    convs = {name: nn.Conv2d(4, 4, 3, padding=1) for name in "ab"}
    shrinking = {"down": nn.Conv2d(4, 6, 3, 2, 1), "skip": nn.Conv2d(4, 6, 1, 2)}
    return Net(
        forward, stem=nn.Conv2d(3, 4, 3, padding=1), head=nn.Linear(6, 3), **convs, **shrinking
    )


@network((2, 6, 6))
def unet():
    def forward(net, x):
        near = net.first(x).relu()
        far = nn.functional.interpolate(net.down(near).relu(), scale_factor=2)
        return net.last(torch.cat([near, far], 1))

    first, down = nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(3, 2, 3, 2, 1)
    return Net(forward, first=first, down=down, last=nn.ConvTranspose2d(5, 2, 2, 2))


@network((5,), (3,))
def two_ways():
    def forward(net, a, b):
        hidden = net.left(a).relu() * net.right(b).sigmoid()
        return net.head(hidden), hidden

    return Net(forward, left=nn.Linear(5, 6), right=nn.Linear(3, 6), head=nn.Linear(6, 2))


@network((6, 3))
def gru():
    rnn = nn.GRU(3, 5, batch_first=True)
    return Net(lambda net, x: net.head(net.rnn(x)[0][:, -1]), rnn=rnn, head=nn.Linear(5, 2))


@network((4, 3))
def lstm():
    rnn = nn.LSTM(3, 4, num_layers=2, batch_first=True)
    return Net(lambda net, x: net.head(net.rnn(x)[0]), rnn=rnn, head=nn.Linear(4, 2))


@network((4, 8))
def encoder():
    return nn.Sequential(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True))
