"""Seeded random torch networks. Any step can be left out, which is how a failure is shrunk."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

MOST_ELEMENTS = 72

ACTIVATIONS = [
    *[torch.relu] * 6,
    *[F.relu6, F.leaky_relu, F.hardtanh, F.hardswish, F.hardsigmoid, F.softsign, torch.abs],
    *[torch.tanh, torch.sigmoid, F.elu, F.gelu, F.silu, F.softplus, torch.neg, torch.square],
    *[torch.sin, torch.cos, torch.atan, torch.erf, torch.sign],
    lambda x: torch.exp(x.clamp(max=2)),
    lambda x: torch.log(x.abs() + 0.5),
    lambda x: torch.sqrt(x.abs() + 0.1),
    lambda x: 1 / (x * x + 0.5),
    lambda x: x.clamp(-0.3, 0.8),
    lambda x: torch.round(x * 3.3) / 4,
    lambda x: torch.floor(x * 2.7 + 0.31),
]
JOINS = [
    *[torch.add] * 4,
    *[torch.sub, torch.mul, torch.maximum, torch.minimum],
    lambda a, b: a / (b.abs() + 1),
    lambda a, b: torch.where(a > 0.123, a, b),
]


class Step(NamedTuple):
    kind: str
    seed: int


class Recipe(NamedTuple):
    """`ending` is scores, class (an argmax) or both (the scores and an inner value)."""

    shapes: tuple[tuple[int, ...], ...]
    steps: tuple[Step, ...]
    ending: str = "scores"


def random_recipe(rng, most_steps):
    dice = Dice(rng)
    shapes = [dice.shape() for _ in range(dice.pick(1, 1, 1, 1, 2))]
    kinds = [dice.pick(*KINDS) for _ in range(min(dice.pick(1, 2, 3, 3, 4, 4, 5, 6), most_steps))]
    steps = [Step(kind, int(rng.integers(10_000))) for kind in kinds]
    return Recipe(tuple(shapes), tuple(steps), dice.pick(*["scores"] * 8, "class", "both", "both"))


class Network(nn.Module):
    """Steps that do not apply to their operand, or that make too much of it, are passed over."""

    def __init__(self, recipe):
        super().__init__()
        self.layers, self.calls, self.ending = nn.ModuleList(), [], recipe.ending
        values = [torch.ones(2, *shape) for shape in recipe.shapes]
        for kind, seed in recipe.steps:
            torch.manual_seed(seed)
            maker = Maker(np.random.default_rng(seed), values)
            try:
                call = getattr(maker, kind)()
                with torch.no_grad():
                    result = call(values)
            except (RuntimeError, ValueError):
                continue
            if 0 < result[0].numel() <= MOST_ELEMENTS and result.isfinite().all():
                self.layers.extend(maker.layers)
                self.calls.append(call)
                values.append(result)
        self.eval().requires_grad_(False)

    def forward(self, *inputs):
        values = list(inputs)
        for call in self.calls:
            values.append(call(values))
        last = values[-1]
        if len(inputs) > 1:  # an exporter would drop an input that nothing reads
            last = last + sum(x.flatten(1)[:, 0] for x in inputs).view(-1, *[1] * (last.ndim - 1))
        if self.ending == "class":
            return last.flatten(1).argmax(1)
        return (last, values[len(values) // 2 - 1] * 2) if self.ending == "both" else last


class Dice:
    def __init__(self, rng):
        self.rng = rng

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self):
        vector, sequence = (self.pick(1, 2, 3, 5, 8, 13),), (self.pick(1, 2, 3), self.pick(3, 4, 7))
        image = self.pick(1, 1, 2, 3), self.pick(2, 3, 4, 5), self.pick(3, 4, 5)
        return self.pick(vector, sequence, image)

    def factors(self, size, count):
        if count == 1:
            return (size,)
        last = self.pick(*(n for n in range(1, size + 1) if not size % n))
        return *self.factors(size // last, count - 1), last


class Maker(Dice):
    """Each public method makes one step: a function of all the values so far."""

    def __init__(self, rng, values):
        super().__init__(rng)
        self.values, self.layers = values, []
        self.dims = tuple(values[-1].shape[1:])
        self.dim = int(rng.integers(len(self.dims))) + 1

    def _on_last(self, function):
        dims = self.dims
        return lambda values: function(values[-1].reshape(-1, *dims))

    def _ranked(self, *ranks):
        """Views the operand with one of these numbers of axes, beside the batch's."""
        if len(self.dims) not in ranks:
            self.dims = self.factors(math.prod(self.dims), self.pick(*ranks))
        return self.dims

    def _trained(self, layer):
        """Weights as training leaves them: of any size, and at times sparse, coarse or dead."""
        style = self.pick(*["plain"] * 5, "sparse", "coarse", "dead", "uneven")
        for name, tensor in layer.state_dict().items():
            if not tensor.is_floating_point():
                continue
            if tensor.ndim == 1:
                tensor += 0.3 * (torch.rand_like if "var" in name else torch.randn_like)(tensor)
                continue
            tensor *= 2
            if style == "sparse":
                tensor *= torch.rand_like(tensor) < 0.4
            elif style == "coarse":
                tensor.copy_(torch.round(tensor * 2) / 2)
            elif style == "dead":
                tensor[0] = 0
            elif style == "uneven":
                tensor[0] *= self.pick(0.01, 8)
        self.layers.append(layer.eval())
        return layer

    def _other(self):
        """An earlier value, in the operand's shape or one that broadcasts to it."""
        at, dims = int(self.rng.integers(len(self.values))), self.dims
        size, wanted = self.values[at][0].numel(), math.prod(dims)
        if size != wanted:
            dims = tuple(self.pick(1, n) if wanted > 8 else n for n in dims)
        layer = nn.Identity()
        if size != math.prod(dims):
            layer = self._trained(nn.Linear(size, math.prod(dims)))
        return lambda values: layer(values[at].flatten(1)).reshape(-1, *dims)

    def _window(self, *sizes):
        return tuple(self.pick(*sizes) for _ in self.dims[1:])

    def linear(self):
        self._ranked(*self.pick((1,), (1, 2, 3)))
        layer = nn.Linear(self.dims[-1], self.pick(1, 2, 3, 4, 5, 9), self.pick(True, True, False))
        return self._on_last(self._trained(layer))

    def convolve(self):
        channels = self._ranked(2, 3)[0]
        groups = self.pick(1, 1, channels)
        layer = getattr(nn, f"Conv{len(self.dims) - 1}d")(
            *(channels, groups * self.pick(1, 2, 3), self._window(1, 2, 3, 3)),
            *(self._window(1, 1, 2), self._window(0, 1, 1, 2), self._window(1, 1, 1, 2), groups),
            padding_mode=self.pick(*["zeros"] * 6, "reflect", "replicate", "circular"),
        )
        return self._on_last(self._trained(layer))

    def deconvolve(self):
        channels = self._ranked(2, 3)[0]
        layer = getattr(nn, f"ConvTranspose{len(self.dims) - 1}d")(
            channels, self.pick(1, 2), self._window(2, 3), self._window(1, 2), self._window(0, 1)
        )
        return self._on_last(self._trained(layer))

    def pool(self):
        rank = len(self._ranked(2, 3)) - 1
        window = self._window(2, 2, 3), self._window(1, 2), self._window(0, 0, 1)
        ceiling = self.pick(False, True)
        return self._on_last(
            self.pick(
                getattr(nn, f"MaxPool{rank}d")(*window, ceil_mode=ceiling),
                getattr(nn, f"AvgPool{rank}d")(*window, ceiling, self.pick(False, True)),
                getattr(nn, f"AdaptiveAvgPool{rank}d")(self._window(1, 1, 2)),
            )
        )

    def normalise(self):
        batch = (nn.BatchNorm2d if len(self._ranked(1, 2, 3)) == 3 else nn.BatchNorm1d)(
            self.dims[0]
        )
        layers = [batch, batch, nn.PReLU(self.dims[0])]
        if self.dims[-1] > 2:
            layers += [nn.LayerNorm(self.dims[-1]), nn.GroupNorm(1, self.dims[0])]
        return self._on_last(self._trained(self.pick(*layers)))

    def activate(self):
        return self._on_last(self.pick(*ACTIVATIONS))

    def rescale(self):
        scale, shift = self.pick(-1.5, 0.02, 0.5, 3.0), self.pick(0, 0, -2.0, 7.5)
        return self._on_last(lambda x: x * scale + shift)

    def softmax(self):
        return self._on_last(self.pick(nn.Softmax, nn.Softmax, nn.LogSoftmax)(self.dim))

    def reduce(self):
        reduction = self.pick(torch.mean, torch.sum, torch.amax, torch.amin, torch.logsumexp)
        keep, dim = len(self.dims) == 1 or self.pick(False, True), self.dim
        return self._on_last(lambda x: reduction(x, dim, keepdim=keep))

    def join(self):
        other, function = self._other(), self.pick(*JOINS)
        return lambda values: function(values[-1], other(values))

    def concatenate(self):
        other, dim, order = self._other(), self.dim, self.pick(1, -1)
        return lambda values: torch.cat(
            [values[-1], other(values).expand_as(values[-1])][::order], dim
        )

    def move(self):
        dim, size = self.dim, self.dims[self.dim - 1]
        order = [0, *(self.rng.permutation(len(self.dims)) + 1).tolist()]
        part = (slice(None),) * dim + (slice(self.pick(0, 1), None, self.pick(1, 2)),)
        chosen = self.rng.integers(size, size=self.pick(1, 2, 4)).tolist()
        shape = self.factors(math.prod(self.dims), self.pick(1, 2, 3))
        return self._on_last(
            self.pick(
                lambda x: x.permute(order),
                lambda x: x[part],
                lambda x: x.flip(dim),
                lambda x: x.roll(1, dim),
                lambda x: x.cumsum(dim),
                lambda x: x.index_select(dim, torch.tensor(chosen)),
                lambda x: x.reshape(-1, *shape),
            )
        )

    def enlarge(self):
        rank = len(self._ranked(2, 3)) - 1
        margins = [self.pick(0, 1, 2) for _ in range(2 * rank)]
        mode, fill = self.pick("reflect", "replicate"), self.pick(0.0, -1.25)
        return self._on_last(
            self.pick(
                lambda x: F.pad(x, margins, mode),
                lambda x: F.pad(x, margins, value=fill),
                nn.Upsample(
                    scale_factor=2, mode=self.pick("nearest", "bi" * (rank - 1) + "linear")
                ),
            )
        )

    def recur(self):
        length, features = self._ranked(2)
        if length > 8:
            raise ValueError("too long to be quick")
        cell, both = self.pick(nn.RNN, nn.GRU, nn.LSTM), self.pick(False, False, True)
        layer = self._trained(
            cell(features, self.pick(1, 2, 3), batch_first=True, bidirectional=both)
        )
        kept = self.pick(slice(None), -1)
        return self._on_last(lambda x: layer(x)[0][:, kept])

    def attend(self):
        layer = self._trained(nn.Linear(self._ranked(2)[1], self.dims[1]))
        mixes = self.pick(False, True)

        def attention(x):
            scores = layer(x) @ x.transpose(1, 2)
            return torch.softmax(scores * 0.5, -1) @ x if mixes else scores

        return self._on_last(attention)


KINDS = (
    *["linear"] * 6,
    *["convolve", "activate"] * 5,
    *["pool", "join", "move", "normalise"] * 2,
    *["deconvolve", "rescale", "softmax", "reduce", "concatenate", "enlarge", "recur", "attend"],
)
