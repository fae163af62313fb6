"""What a real program's shape alone says about the formats of its values."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import IntEnum
from functools import cached_property

import numpy as np

from ...ir import Array, Expr, Input, Layer, Op, Program, Scan, Stage, Type
from ...ir.affine import extent
from ...ir.expr import COMPARISONS, walk
from ...ir.names import stem
from ...passes.masks import MASKED
from .expressions import is_curved, moves_only, peel, reshaped, through, unclamp, varying
from .weighted import WeightedSum, weighted_sums

_MOST_CHANNELS = 1 << 13


class Price(IntEnum):
    """What it takes to give a value a different step at each position along an axis."""

    FREE = 0  # the steps fold into weights
    MULTIPLIERS = 1
    BARRED = 2


def programs(program: Program) -> Iterator[Program]:
    """The program, and the step of every scan in it."""
    yield program
    for node in program.nodes:
        if isinstance(node, Scan):
            yield from programs(node.step)


class Structure:
    """`own_scales` gives, for an output's value, the dimensions along which its step may vary."""

    def __init__(
        self, program: Program, own_scales: Mapping[str, tuple[int, ...]] | None = None
    ) -> None:
        self.program, self._own_scales = program, own_scales or {}
        parts = list(programs(program))
        self.values = {name: value for part in parts for name, value in part.values.items()}
        self.stages = {stage.name: stage for stage in program.stages()}
        self.inputs = {source.name: source for source in program.inputs}
        self.scans = [node for part in parts for node in part.nodes if isinstance(node, Scan)]
        self.sums = {name: tuple(weighted_sums(stage)) for name, stage in self.stages.items()}
        self.readers: dict[str, list[tuple[Stage, Expr]]] = defaultdict(list)
        for stage in self.stages.values():
            for node in stage.loads:
                self.readers[str(node.load.source)].append((stage, node))
        self.states = [state for part in parts for state in part.states]

        # Each value that has the format of another, and that other.
        self.follows = {
            name: stage.reads[0]
            for name, stage in self.stages.items()
            if stage.type is Type.REAL and moves_only(stage.value)
        }
        for scan in self.scans:
            step = scan.step
            self.follows.update(zip((s.name for s in step.inputs), scan.sequences, strict=True))
            self.follows.update(zip(scan.results, (o.source for o in step.outputs), strict=True))
            self.follows.update(zip(scan.finals, (s.input.name for s in step.states), strict=True))
        handed = [(state.next, state.input) for state in self.states]
        for scan in self.scans:
            handed += zip(scan.initial, (state.input for state in scan.step.states), strict=True)
        # Each stage that is computed straight into the format of a state, and that state.
        self.tied = {
            name: source.name
            for name, source in handed
            if name in self.stages and name not in self.follows and not self.dequantises(name)
        }

    @cached_property
    def free(self) -> tuple[str, ...]:
        """The real values whose formats are open to choice."""
        taken = self.follows.keys() | self.tied.keys()
        real = [name for name, value in self.values.items() if value.type is Type.REAL]
        return tuple(name for name in real if name not in taken and not self.dequantises(name))

    @cached_property
    def weighted(self) -> dict[str, WeightedSum]:
        """The stages that are one product of real weights and a value, and what follows it."""
        return {
            name: sums[0]
            for name, sums in self.sums.items()
            if len(sums) == len(self.stages[name].reductions) == 1
            and sums[0].operand.reads_value
            and not sums[0].trained_integers
        }

    @cached_property
    def is_quantised(self) -> bool:
        """Whether the model came with integer weights of its own."""
        return any(s.trained_integers for sums in self.sums.values() for s in sums) or any(
            node.op is Op.SUM and node.type is Type.INT and node.args[0].op is Op.MUL
            for stage in self.stages.values()
            for node in stage.reductions
        )

    @cached_property
    def work(self) -> int:
        """Roughly the time to evaluate one row, in multiply-accumulates."""
        return evaluation_work(self.program)

    def dequantises(self, name: str) -> bool:
        """Whether a stage only gives an integer value its scale and zero point."""
        if name not in self.stages:
            return False
        inner, gain, offset = peel(self.stages[name], self.stages[name].value)
        tables = any(node.reads_table for node in walk(inner))
        if inner.op is not Op.TO_FLOAT or tables or gain.size > 1 or offset.size > 1:
            return False
        gain, offset = gain.item(), offset.item()
        return bool(gain > 0 and abs(offset / gain - np.rint(offset / gain)) < 1e-6)

    def family(self, name: str) -> list[str]:
        """The value, and all that share its format."""
        heirs = [heir for heir, origin in (self.follows | self.tied).items() if origin == name]
        return [name, *(member for heir in heirs for member in self.family(heir))]

    def reads(self, name: str) -> list[tuple[Stage, Expr]]:
        """Every load of the family, but for those that only move it."""
        found = [read for member in self.family(name) for read in self.readers[member]]
        return [(stage, node) for stage, node in found if stage.name not in self.follows]

    def sums_over(self, name: str) -> list[WeightedSum]:
        reads = self.reads(name)
        return [s for stage, node in reads for s in self.sums[stage.name] if s.operand is node]

    def is_discretised(self, name: str) -> bool:
        """Return whether the family is cast to an integer, or compared with a constant, as a
        category is. Whole numbers must then be stored exactly, or 3 could be taken for 2."""
        for stage, read in self.reads(name):
            for node in (node for node in walk(stage.value) if read in node.args):
                levels = [arg.number for arg in node.args if arg.op is Op.CONST]
                if node.op in (Op.TO_INT, Op.FLOOR) or (node.op in COMPARISONS and any(levels)):
                    return True
        return False

    def fills(self, name: str) -> list[float]:
        """The finite values that the family is padded with."""
        return [fill for fill in self._padding(name) if abs(fill) < MASKED]

    def _padding(self, name: str) -> list[float]:
        loads = [node.load for member in self.family(name) for _, node in self.readers[member]]
        return [load.fill for load in loads if load.overhangs]

    def is_output(self, name: str) -> bool:
        return any(output.source in self.family(name) for output in self.program.outputs)

    def layer(self, name: str) -> Layer:
        if name in self.stages:
            return self.stages[name].layer
        if name in self.inputs:
            return Layer(self.inputs[name].label or stem(name), "input")
        owners = (scan for scan in self.scans if name in scan.step.values)
        return next((scan.layer for scan in owners), Layer(name))

    def channels(self, name: str, price: Price) -> tuple[int, ...]:
        """The dimensions along which a value's step can vary at no more than this price."""
        shape = self.values[name].shape
        prices = self._prices[name]
        kept = tuple(d for d in range(len(shape)) if prices[d] <= price)
        if math.prod(shape[d] for d in kept) <= _MOST_CHANNELS:
            return kept
        return self.channels(name, Price.FREE) if price > Price.FREE else ()

    @cached_property
    def _prices(self) -> dict[str, list[Price]]:
        prices = {}
        for name in self.free:
            shape = self.values[name].shape
            probes = [
                np.arange(size).reshape([size if e == d else 1 for e in range(len(shape))])
                for d, size in enumerate(shape)
            ]
            prices[name] = [
                max(self._to_write(name, d), self._to_read(name, probe))
                for d, probe in enumerate(probes)
            ]
        return prices

    def _to_write(self, name: str, dimension: int) -> Price:
        if name not in self.stages:
            return Price.FREE if name in self.inputs else Price.BARRED
        price = self._to_compute(self.stages[name], dimension)
        # An output in mixed units has no other way, so for it every stage pays what it takes.
        is_last = self.is_output(name) and not self.reads(name)
        return min(price, Price.MULTIPLIERS) if is_last else price

    def _to_compute(self, stage: Stage, dimension: int) -> Price:
        name = stage.name
        if name in self.weighted:
            product = self.weighted[name]
            if stage.axes[dimension] not in product.weight.axes:
                return Price.BARRED
            if peel(stage, unclamp(stage.value)[0])[0] is product.node:
                return Price.FREE
        elif stage.reductions:
            return Price.BARRED
        return Price.BARRED if any(map(is_curved, walk(stage.value))) else Price.MULTIPLIERS

    def _to_read(self, name: str, steps: Array) -> Price:
        if steps.size == 1:
            return Price.FREE
        shape = self.values[name].shape
        handed = [initial for scan in self.scans for initial in scan.initial]
        sinks = [sink for part in programs(self.program) for sink in part.sinks]
        may_vary = sinks.count(name) == 1 and {*varying(steps)} <= {*self._own_scales.get(name, ())}
        if name in handed or (name in sinks and not may_vary) or any(self.fills(name)):
            return Price.BARRED
        prices = [Price.MULTIPLIERS if name in sinks else Price.FREE]
        for stage, node in self.readers[name]:
            read = through(node.load, shape, steps, stage.domain)
            sums = [s for s in self.sums[stage.name] if s.operand is node]
            if stage.name in self.follows:
                if len(stage.loads) > 1 or any(d >= len(stage.axes) for d in varying(read)):
                    return Price.BARRED
                prices.append(
                    self._to_read(stage.name, read.reshape(read.shape[: len(stage.axes)]))
                )
            elif any(s.trained_integers or not s.covers(read) for s in sums):
                return Price.BARRED
            elif not sums:
                prices.append(Price.MULTIPLIERS)
        for scan, source in self._sequences(name):
            each = reshaped(steps, shape, (scan.length, *source.shape))
            prices.append(Price.BARRED if len(each) > 1 else self._to_read(source.name, each[0]))
        # Infinite padding is stored as the end of the range, which must be the same for all.
        masked = len(self._padding(name)) > len(self.fills(name))
        return Price.BARRED if masked and max(prices) > Price.FREE else max(prices)

    def _sequences(self, name: str) -> Iterator[tuple[Scan, Input]]:
        for scan in self.scans:
            pairs = zip(scan.sequences, scan.step.inputs, strict=True)
            yield from ((scan, source) for sequence, source in pairs if sequence == name)


def evaluation_work(program: Program) -> int:
    """Return roughly the time that NumPy takes for one row, in multiply-accumulates."""
    total = sum(150 * math.prod(source.shape) for source in program.sources)
    for node in program.nodes:
        if isinstance(node, Scan):
            total += node.length * evaluation_work(node.step)
            continue
        points = extent(node.domain)
        read = sum(extent(load.axes) for load in node.loads)
        operations = 4 + sum(3 for inner in walk(node.value) if is_curved(inner))
        total += points + 20 * read + 40 * operations * math.prod(node.shape)
    return total
