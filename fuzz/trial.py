"""Takes a torch model through the public API, and measures the result against torch."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import fpgaexpr as fx

from . import promise


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


class Trial:
    def __init__(self, build):
        self.model, self.examples = build()
        self.program = fx.trace(self.model, *self.examples)

    def inputs(self, rows, seed):
        """Normal rows; uniform ones over the example's range if it is of counts or readings."""
        random, drawn = np.random.default_rng(seed), []
        for x in (example.numpy() for example in self.examples):
            shape = (rows, *x.shape[x.shape[0] == 1 :])
            if x.dtype.kind != "f":
                drawn.append(random.integers(x.min(), x.max(), shape, endpoint=True))
            elif x.min() >= 0 and x.max() > 10:
                drawn.append(np.float32(random.uniform(x.min(), x.max(), shape)))
            else:
                drawn.append(np.float32(random.standard_normal(shape) * max(x.std(), 1)))
        return tuple(drawn)

    def float_error(self):
        """The largest error of the generated float32 C, as a share of the output's spread."""
        inputs = self.inputs(16, 1)
        design = fx.compile(self.program, target="c", samples=inputs)
        with torch.no_grad():
            rows = [
                tree_leaves(self.model(*map(self._like, row, self.examples)))
                for row in zip(*inputs, strict=True)
            ]
        expected = [np.array(column, float).ravel() for column in zip(*rows, strict=True)]
        pairs = zip(as_tuple(design.simulate(*inputs)), expected, strict=True)
        return max(np.abs(got.ravel() - y).max() / (np.ptp(y) or 1) for got, y in pairs)

    def fixed(self, **options):
        return fx.compile(self.program, target="verilog", samples=self.inputs(2000, 2), **options)

    def share_within_goal(self, design):
        """Of unseen rows, those with every column within 1% of its spread over the samples."""
        unseen, columns = self.inputs(2000, 3), design.compiled.goal.columns
        results = design(*unseen), self.program(*unseen), self.program(*self.inputs(2000, 2))
        misses = [
            promise.Output(got, exact, seen, each.layout).misses()
            for got, exact, seen, each in zip(*map(as_tuple, results), columns, strict=False)
        ]
        return float(1 - np.any(misses, axis=0).mean())

    def is_exact(self, design):
        inputs = self.inputs(30, 4)
        pairs = zip(as_tuple(design.simulate(*inputs)), as_tuple(design(*inputs)), strict=True)
        return all(np.array_equal(got, expected) for got, expected in pairs)

    @staticmethod
    def _like(row, example):
        return torch.as_tensor(row).to(example.dtype).reshape(example.shape)
