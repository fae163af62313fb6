"""The step and the range of every value: its error at the outputs against the LUTs of its bits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ...ir import Array
from ...ir.expr import FUNCTIONS, walk
from ...ir.types import bit_width
from ..allocate.problem import Problem
from ..analysis.expressions import compact
from ..analysis.structure import Price, Structure
from ..choices import FixedFormat
from .network import Grid, Network

_SHARES = (1.15, 1.0, 0.9, 0.8, 0.7, 0.6, 0.5)  # of a channel's range, before it saturates
_MOST_BITS = 20
_UNBOUNDED = 2.0**40


class TunedValue:
    """A value whose grid is one of the general formats, with a width to choose."""

    def __init__(self, problem: Problem, name: str, format: FixedFormat) -> None:
        self.name, self._problem = name, problem
        self.shape = problem.structure.values[name].shape
        self._format = format
        self.grid = self._grid(format)
        self._bits = bit_width(0, int((format.high - format.low).max()))
        # A table doubles with every bit of its index. The tuning does not price that, so it may not
        # widen such a value beyond what the search for widths chose.
        is_index = _sizes_a_table(problem.structure, name)
        self._most_bits = self._bits if is_index else max(self._bits, _MOST_BITS)

    def choose(self, exact: Array, weights: Array, prices: Array, settled: bool) -> None:
        """The grid with the least `weights * error**2 + prices * bits`. Once the weights around
        it are `settled`, a step can change only by a power of two."""
        if settled:
            return
        widths = range(max(self._bits - 2, 3), min(self._bits + 2, self._most_bits) + 1)
        formats = {bits: self._problem.formats.choose(self.name, bits) for bits in widths}
        costs = {
            bits: _cost(self._grid(f), exact, weights, prices).sum() for bits, f in formats.items()
        }
        self._bits = min(costs, key=costs.__getitem__, default=self._bits)
        self._format = formats.get(self._bits, self._format)
        self.grid = self._grid(self._format)

    def format(self, used: Array) -> FixedFormat:
        """`used` says which elements anything depends on."""
        return self._format

    def _grid(self, format: FixedFormat) -> Grid:
        parts = format.step, format.low - format.zero, format.high - format.zero
        return Grid(*(np.broadcast_to(x, self.shape).reshape(-1, 1).astype(float) for x in parts))


class GridChoice(TunedValue):
    """A plain sum that only leaves the design. Its bits are wires, and it need not saturate."""

    def choose(self, exact: Array, weights: Array, prices: Array, settled: bool) -> None:
        if not settled:
            step = np.sqrt(12 * prices.mean() / 16 / max(weights.mean(), 1e-30))
            step = max(min(step, np.ptp(exact) / 64), np.abs(exact).max() * 2.0**-_MOST_BITS)
            self._format = FixedFormat.of(max(step, 1e-30), 0, -_UNBOUNDED, _UNBOUNDED)
            self.grid = self._grid(self._format)


class Channels(TunedValue):
    """A value that only weights read, so that each channel can have any step of its own."""

    def __init__(self, problem: Problem, name: str, format: FixedFormat) -> None:
        super().__init__(problem, name, format)
        kept = problem.structure.channels(name, Price.FREE)
        self._others = tuple(d for d in range(len(self.shape)) if d not in kept)
        source = problem.inputs.sources.get(name)
        self._spacing = source and source.grid
        # Padding needs one zero point for all channels.
        self._padded = bool(problem.structure.fills(name))

    def choose(self, exact: Array, weights: Array, prices: Array, settled: bool) -> None:
        grids = list(self._doubled() if settled else self._fresh(exact, weights, prices))
        best = np.argmin([self._over(np.sum, _cost(g, exact, weights, prices)) for g in grids], 0)
        parts = zip(*((g.step, g.low, g.high) for g in grids), strict=True)
        self.grid = Grid(*(np.take_along_axis(np.array(part), best[None], 0)[0] for part in parts))

    def format(self, used: Array) -> FixedFormat:
        grid = self.grid
        zero = 0 * grid.low if self._padded else -grid.low
        low = grid.low + zero
        live = self._over(np.max, used[:, None])
        # A channel that nothing reads holds zero, at a step that callers can safely divide by.
        step = np.where(live, grid.step, grid.step.max())
        zero, low, high = zero * live, low * live, (grid.high + zero) * live
        step, *whole = (compact(x.reshape(self.shape)) for x in (step, zero, low, high))
        return FixedFormat.of(step, *(x.astype(np.int64) for x in whole))

    def _over(self, reduce: Callable[..., Array], figures: Array) -> Array:
        """Reduce one figure an element over each channel, and give each element its channel's."""
        reduced = reduce(figures.reshape(self.shape), self._others, keepdims=True)
        return np.broadcast_to(reduced, self.shape).reshape(-1, 1)

    def _fresh(self, exact: Array, weights: Array, prices: Array) -> Iterator[Grid]:
        least, most = self._over(np.min, exact.min(1)), self._over(np.max, exact.max(1))
        least, most = least.astype(float), most.astype(float)
        if self._padded:
            least, most = np.minimum(least, 0), np.maximum(most, 0)
        # Values that pile up at their least, as after a ReLU, keep it exactly.
        above = exact > least
        piled = self._over(np.mean, above.mean(1)) < 0.9
        anchor = np.where(
            piled | self._padded & (least == 0), least, self._over(np.mean, exact.mean(1))
        )
        weight = self._over(np.sum, (weights * above).mean(1)) + 1e-30
        wanted = np.sqrt(12 / np.log(4) * self._over(np.sum, prices) / weight)
        for share in _SHARES:
            low = anchor + (least - anchor) * share
            span = np.maximum((most - least) * share, 1e-6 * np.abs(most) + 1e-20)
            for more in (0, 1):
                top = 2 ** np.clip(np.floor(np.log2(span / wanted + 1)) + more, 1, _MOST_BITS) - 1
                step = span / top
                first = np.rint(low / step)
                step = np.where(piled & (np.abs(first) > 3), low / np.where(first, first, 1), step)
                if self._padded:
                    first = np.where(first < 0, -(top + 1) / 2, 0)
                    step = np.where(
                        first < 0, np.maximum(-least, most) * share / -np.minimum(first, -1), step
                    )
                yield Grid(step, first, first + top)
        if self._spacing and not (self._padded and least.min() < 0):
            first = np.rint(least / self._spacing)
            for whole in (np.floor, np.ceil):
                bits = whole(np.log2((most - least) / self._spacing + 1.001)).clip(1, _MOST_BITS)
                yield Grid(np.full(first.shape, self._spacing), first, first + 2**bits - 1)

    def _doubled(self) -> Iterator[Grid]:
        grid = self.grid
        for finer in (1, 0.5, 2):
            for wider in (1, 0.5, 2):
                levels = np.clip((grid.high - grid.low + 1) * finer * wider, 2, 2**_MOST_BITS)
                low = np.where(
                    self._padded & (grid.low < 0), -levels / 2, np.rint(grid.low * finer)
                )
                yield Grid(grid.step / finer, low, low + levels - 1)


def values(
    problem: Problem, network: Network, formats: Mapping[str, FixedFormat], roomy: bool
) -> dict[str, TunedValue]:
    """Every value that has a format, as the freest kind that its writer and readers allow.
    With `roomy`, they all keep the general formats' room beyond what was seen."""
    structure, found = problem.structure, {}
    for name, format in formats.items():
        layer, reads = network.layers.get(name), structure.reads(name)
        weighed = all(
            stage.name in network.layers and network.layers[stage.name].product.operand is node
            for stage, node in reads
        )
        weighed &= not structure.is_output(name) and not any(structure.fills(name))
        # Channels would narrow an input's range to what the samples use of it.
        weighed &= name not in structure.inputs or not problem.inputs.sources[name].is_bounded
        kind = TunedValue
        if layer and layer.is_plain and not reads and len(structure.family(name)) == 1:
            kind = GridChoice
        elif weighed and not roomy and (name in structure.inputs or (layer and layer.is_plain)):
            kind = Channels
        found[name] = kind(problem, name, format)
    return found


def _sizes_a_table(structure: Structure, name: str) -> bool:
    """Return whether a value is a layer's curved activation, or the argument of a lone function."""
    stages = [stage for stage, _ in structure.reads(name) if not stage.multiply_accumulates]
    if name in structure.stages and structure.stages[name].multiply_accumulates:
        stages.append(structure.stages[name])
    return any(node.op in FUNCTIONS for node in walk(*(stage.value for stage in stages)))


def _cost(grid: Grid, exact: Array, weights: Array, prices: Array) -> Array:
    errors = grid.round(exact) - exact
    harm = np.einsum("er,er->e", errors * errors, weights)[:, None] / exact.shape[1]
    return np.asarray(harm + prices * grid.bits)
