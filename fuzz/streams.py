"""Streams random networks along time, and holds each step to the windowed torch model.

`python -m fuzz.streams FIRST_SEED COUNT` runs it, and `--hardware` adds Verilog and HLS.
"""

import sys
import traceback
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import fpgaexpr as fx

from .trial import as_tuple

BLOCKS = (
    *["causal", "valid"] * 3,
    *["depthwise", "chomped", "concatenated", "residual", "cropped_residual", "gated"],
    *["max_pool", "average_pool", "causal_max_pool", "difference", "branches"],
)
HEADS = ("sequence", "sequence", "latest", "dense", "dense", "average", "maximum", "gru", "lstm")
WINDOW_HEADS = ("dense", "average", "maximum")
# Without stateful, these may get arithmetic that differs along time, and so cannot stream.
_MAY_SCALE_BY_POSITION = {"branches", "concatenated", "gated", "difference", "causal_max_pool"}
_MOST_HOP = 4
_STEPS = 12  # that are compared, after the warm-up


class Block(nn.Module):
    """One random layer, or a few that belong together, on `(batch, channels, time)`."""

    def __init__(self, kind, rng, channels, may_stride):
        super().__init__()
        self.kind, self.size = kind, int(rng.integers(2, 5))
        self.dilation = int(rng.choice([1, 1, 2, 3]))
        strides = kind in ("causal", "valid", "depthwise", "max_pool", "average_pool")
        self.stride = int(rng.choice([1, 1, 2])) if strides and may_stride else 1
        widens = kind in ("causal", "valid", "chomped", "concatenated", "gated", "branches")
        width = int(rng.integers(2, 7)) if widens else channels
        self.channels = 2 * width if kind == "branches" else width
        self.reach = (self.size - 1) * self.dilation
        self.conv = nn.Conv1d(
            channels,
            2 * width if kind == "gated" else width,
            self.size,
            self.stride,
            self.reach if kind == "chomped" else 0,
            self.dilation,
            channels if kind == "depthwise" else 1,
        )
        self.other = nn.Conv1d(channels, width, 1)
        self.activation = [torch.relu, torch.tanh, F.leaky_relu][rng.integers(3)]

    def forward(self, x):
        padded, reach = F.pad(x, (self.reach, 0)), self.reach
        match self.kind:
            case "causal":
                return self.activation(self.conv(padded))
            case "valid" | "depthwise":
                return self.activation(self.conv(x))
            case "chomped":
                return self.activation(self.conv(x)[..., :-reach])
            case "concatenated":
                return self.conv(
                    torch.cat([torch.zeros_like(x[..., :1]).repeat(1, 1, reach), x], 2)
                )
            case "residual":
                return x + self.other(self.activation(self.conv(padded)))
            case "cropped_residual":
                return x[..., reach:] + self.activation(self.conv(x))
            case "gated":
                return F.glu(self.conv(padded), 1)
            case "max_pool":
                return F.max_pool1d(x, self.size, self.stride, dilation=self.dilation)
            case "average_pool":
                return F.avg_pool1d(x, self.size, self.stride)
            case "causal_max_pool":
                return F.max_pool1d(F.pad(x, (self.size - 1, 0), value=-1.0), self.size, 1)
            case "difference":
                return x[..., 1:] - 0.5 * x[..., :-1]
            case _:
                return torch.cat([self.activation(self.conv(padded)), self.other(x)], 1)


class Network(nn.Module):
    """Random blocks under a random head. Time is the last axis of its input, or the middle one."""

    def __init__(self, seed):
        super().__init__()
        rng = np.random.default_rng(seed)
        torch.manual_seed(seed)
        self.head, self.time_axis = str(rng.choice(HEADS)), int(rng.integers(1, 3))
        self.inputs = channels = int(rng.integers(1, 5))
        self.blocks, self.hop = nn.Sequential(), 1
        for kind in rng.choice(BLOCKS, rng.integers(1, 5)):
            self.blocks.append(block := Block(kind, rng, channels, self.hop < _MOST_HOP))
            channels, self.hop = block.channels, self.hop * block.stride
        self.length, least = int(rng.integers(4, 12)), int(rng.integers(2, 6))
        while (positions := self._positions()) < least:
            self.length += 1
        self.dense = nn.Linear(channels * positions, 3)
        self.recurrent = (nn.LSTM if self.head == "lstm" else nn.GRU)(channels, 3, batch_first=True)
        self.pools_last = self.head == "gru" and bool(rng.integers(2))
        self.hop *= 1 + self.pools_last
        self.length += self.hop * 2 * self.pools_last
        self.eval()

    def _positions(self):
        try:
            return self.blocks(torch.zeros(1, self.inputs, self.length)).shape[2]
        except RuntimeError:  # the window is too short for some layer
            return 0

    def signals(self, count, length, seed):
        shape = (count, length, self.inputs)
        x = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
        return np.moveaxis(x, 1, self.time_axis).copy()

    def forward(self, x):
        x = self.blocks(x.transpose(1, 2) if self.time_axis == 1 else x)
        if self.head in ("gru", "lstm"):
            x = self.recurrent(x.transpose(1, 2))[0].transpose(1, 2)
            return F.avg_pool1d(x, 2) if self.pools_last else x[..., -1]
        if self.head == "dense":
            return self.dense(x.flatten(1))
        ends = {"sequence": x, "latest": x[..., -1], "average": x.mean(2), "maximum": x.amax(2)}
        return ends[self.head]

    def expected(self, signal, end):
        """What the model gives after `end` samples: on the latest window, or on all so far."""
        start = end - self.length if self.head in WINDOW_HEADS else 0
        with torch.no_grad():
            y = self(torch.tensor(signal.take(range(start, end), self.time_axis)))
        return (y[..., -1] if y.ndim == 3 else y).numpy().ravel()


def as_steps(network, signal):
    """Cut one signal into the rows that a streamed design takes."""
    rows = np.stack(
        np.split(signal, signal.shape[network.time_axis] // network.hop, network.time_axis)
    )
    return rows.squeeze(1 + network.time_axis) if network.hop == 1 else rows


def check_network(seed, numbers=("int8", "fixed"), targets=("c",)):
    """Raise an `AssertionError` unless the network's steps are right, and exact on the targets."""
    network = Network(seed)
    program = fx.trace(network, torch.tensor(network.signals(1, network.length, 0)))
    real = fx.compile(program, "c", stateful=True)
    hop, warm_up = real.manifest["hop"], real.manifest["warm_up"]
    assert hop == network.hop, f"the hop is {hop}, not {network.hop}"
    assert warm_up <= -(-network.length // hop), f"the warm-up takes {warm_up} steps"
    count = warm_up + network.length + _STEPS
    signal = network.signals(1, count * hop, 1)
    steps = as_steps(network, signal)
    wanted = np.array([network.expected(signal, n * hop) for n in range(warm_up, count + 1)])

    def settled(outputs):
        return outputs.reshape(count, -1)[warm_up - 1 :]

    np.testing.assert_allclose(settled(real(steps)), wanted, atol=2e-5)
    np.testing.assert_array_equal(real.simulate(steps), as_tuple(_fresh(real, steps))[0])
    samples = network.signals(300, network.length, 2)
    for number in numbers:
        design = fx.compile(program, targets[0], number=number, samples=samples, stateful=True)
        error = np.sqrt(np.mean((settled(design(steps)) - wanted) ** 2))
        assert error <= 0.2 * wanted.std() + 1e-6, f"{number} is off by {error:.3g}"
        is_plain = not {block.kind for block in network.blocks} & _MAY_SCALE_BY_POSITION
        if network.head in WINDOW_HEADS and is_plain and targets[0] == "c":
            whole = fx.compile(program, "c", number=number, samples=samples)
            ends = range(warm_up * hop, (count + 1) * hop, hop)
            windows = [signal.take(range(e - network.length, e), network.time_axis) for e in ends]
            same = settled(_fresh(design, steps)) == whole(np.concatenate(windows))
            assert same.all(), f"{number} does not have the windowed design's bits"
        for target in targets:
            name, _, interval = target.partition(":")
            options = {"interval": int(interval)} if interval else {}
            if not (interval and network.head in ("gru", "lstm")):
                assert design.retarget(name, **options).verify(steps).exact, f"{target} differs"


def _fresh(design, steps):
    design.reset()
    return design(steps)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    targets = ("c", "verilog", "verilog:1", "hls", "hls:1") if "--hardware" in sys.argv else ("c",)
    warnings.simplefilter("ignore")
    failures = 0
    for seed in range(first, first + count):
        try:
            check_network(seed, ("int8",) if len(targets) > 1 else ("int8", "fixed"), targets)
        except Exception:
            failures += 1
            network = Network(seed)
            kinds = [str(block.kind) for block in network.blocks]
            print(f"seed {seed} FAILS: {kinds}, {network.head}")
            print(traceback.format_exc(-3), flush=True)
    print(f"{failures} of {count} networks failed")
    sys.exit(bool(failures))
