"""Calibration: the ranges of a real program's values, and the inputs that its weights meet."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from ...accuracy.evaluator import Evaluator
from ...accuracy.streams import LONGEST_MEMORY, pick_rows, run_streams
from ...ir import Array, Expr, Load, Op, Program, Scan, Stage, Type
from ...ir.expr import is_reduction, load, replace_nodes, walk
from ...passes.masks import MASKED
from ..analysis.expressions import (
    constant_value,
    function_values,
    is_constant,
    ranked,
    sole_variable,
    through,
    unclamp,
)
from ..analysis.structure import Price, Structure
from ..analysis.weighted import WeightedSum
from .tails import Tails

SAFE_REACH = 6.0  # see `Tails`
_SAMPLE_WORK, _COPY_WORK = 3e10, 5e9
_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_COPIES = 48, 50_000, 4096
_FEWEST_EXTREMES = 16
_FEW_FOR_TAILS = 2000
_STREAM = 1000
_MOST_TERMS = 2048  # of a sum whose covariance is kept
_PATCHES = 1 << 13
_QUIET_CHANNEL = 0.25  # of a clamp's argument's spread, which its result always has room for
_MASK_DEPTH = 40.0  # below every other logit, so that it has no weight in a softmax


@dataclass
class Moments:
    """Of the patches of a weighted sum, `(groups, terms)` and `(groups, terms, terms)`."""

    count: int
    total: Array
    products: Array

    @property
    def mean(self) -> Array:
        return self.total / self.count

    @property
    def covariance(self) -> Array:
        """Shrunk towards its diagonal where there were few patches for its size."""
        mean, terms = self.mean, self.total.shape[1]
        found = self.products / self.count - mean[:, :, None] * mean[:, None, :]
        shrinkage = terms / (terms + 4 * self.count)
        floor = 1e-12 * np.diagonal(self.products, axis1=1, axis2=2)[..., None] / self.count
        return np.asarray(found * (1 - shrinkage * (1 - np.eye(terms))) + floor * np.eye(terms))


class Observed:
    """`widening` multiplies ranges where the rows seen may be unlike real ones."""

    def __init__(
        self, structure: Structure, evaluator: Evaluator, reach: float, widening: float
    ) -> None:
        self._structure, population = structure, evaluator.population
        self._input_limits = {n: population.limits(i) for i, n in enumerate(structure.inputs)}
        self.reach, self._widening = reach, widening
        self._names: dict[tuple[str, Expr], str] = {}
        self._tails: dict[str, Tails] = {}
        nodes = walk(*(stage.value for stage in structure.stages.values()))
        self._mask_depth = _MASK_DEPTH * any(node.op in (Op.EXP, Op.SIGMOID) for node in nodes)
        self.moments: dict[Expr, Moments] = {}
        self._sums: dict[str, list[WeightedSum]] = defaultdict(list)
        for product in (s for sums in structure.sums.values() for s in sums):
            small = product.matrix.shape[2] <= _MOST_TERMS
            if small and product.operand.reads_value and not product.trained_integers:
                self._sums[str(product.operand.load.source)].append(product)

        program = self._exposed(structure.program)
        count, steps = population.count, evaluator.steps
        if evaluator.goal.memory >= LONGEST_MEMORY:
            steps //= 3  # so that a state that keeps growing saturates while it is being judged
        elif program.states:
            steps = max(steps, min(count, _STREAM))
        wanted = min(
            count, int(np.clip(_SAMPLE_WORK / structure.work, _FEWEST_SAMPLES, _MOST_SAMPLES))
        )
        copies = int(min(_MOST_COPIES, _COPY_WORK / structure.work))
        plain, copied = (pick_rows(count, rows, steps, 2) for rows in (wanted, copies))
        self._rows = len(plain) + len(copied)
        pairs = zip(population.samples, population.copies(copied, 2), strict=True)
        run_streams(program, [np.concatenate([x[plain], y]) for x, y in pairs], steps, self._see)
        # Where copies outnumber the samples, the largest values are all copies of a few samples,
        # and lie too close together to show how long a tail is. The samples alone show it.
        self._sample_tails: dict[str, Tails] = {}
        if reach >= SAFE_REACH and len(plain) < min(len(copied), _FEW_FOR_TAILS):
            self._sample_tails = {n: Tails(t.channels, True) for n, t in self._tails.items()}
            run_streams(program, [x[plain] for x in population.samples], steps, self._see_sample)
        # Extreme rows widen the ranges, but weights are rounded to suit the typical ones.
        self._sums.clear()
        extremes = population.extremes(max(copies, _FEWEST_EXTREMES), steps, 2).values()
        if extremes:
            run_streams(
                program, [*map(np.concatenate, zip(*extremes, strict=True))], steps, self._see
            )

    def limits(
        self, name: str, channels: tuple[int, ...] | None = None, reach: float | None = None
    ) -> tuple[Array, Array]:
        """The range to cover for a value, along `channels` or else all that cost nothing."""
        if name in self._input_limits:
            return self._input_limits[name]
        if channels is None:
            free = name in self._structure.free
            channels = self._structure.channels(name, Price.FREE) if free else ()
        reach = self.reach if reach is None else reach
        if name in self._structure.follows:
            low, high = self.limits(self._structure.follows[name], (), reach)
            return np.asarray(low.min()), np.asarray(high.max())
        if name in self._structure.stages:
            stage = self._structure.stages[name]
            return self._range(stage, stage.value, channels, reach)
        low, high = self._widened(*self._tails[name].limits(reach, ()))
        for tied in (tied for tied, state in self._structure.tied.items() if state == name):
            lowest, highest = self.limits(tied, (), reach)
            low, high = np.minimum(low, lowest.min()), np.maximum(high, highest.max())
        return low, high

    def bounds(self, stage: Stage, node: Expr) -> tuple[float, float]:
        """A range that any real node of a stage will hardly ever leave."""
        low, high = self._range(stage, node, (), SAFE_REACH)
        return float(low.min()), float(high.max())

    def sizes(self, stage: Stage, node: Expr, channels: tuple[int, ...]) -> Array:
        """Return the largest magnitude of a node, over the stage's domain, with one for each
        position along `channels` where those are known apart."""
        rank = len(stage.domain)
        if node.reads_value and (source := str(node.load.source)) in self._structure.free:
            own = self._structure.channels(source, Price.MULTIPLIERS)
            low, high = self.limits(source, own, SAFE_REACH)
            shape = self._structure.values[source].shape
            size = through(
                node.load, shape, ranked(np.maximum(-low, high), len(shape)), stage.domain
            )
            size = np.maximum(size, abs(node.load.fill) * (abs(node.load.fill) < MASKED))
        else:
            low, high = self._range(stage, node, channels, SAFE_REACH)
            size = np.asarray(np.maximum(-low, high))
            size = size.reshape(
                size.shape + (1,) * (rank - size.ndim) if size.size > 1 else (1,) * rank
            )
        size = size.max(tuple(d for d in range(rank) if d not in channels), keepdims=True)
        return np.asarray(np.where(size > 0, size, size.max() or 1.0))

    def _range(
        self, stage: Stage, node: Expr, channels: tuple[int, ...], reach: float
    ) -> tuple[Array, Array]:
        if is_constant(node):
            value = constant_value(stage, node)
            value = np.where(np.abs(value) < MASKED, value, 0) if value.size > 1 else value
            return np.asarray(value.min()), np.asarray(value.max())
        if node.reads_value:
            low, high = self.limits(str(node.load.source), (), reach)
            fill = [node.load.fill] * (bool(node.load.overhangs) and abs(node.load.fill) < MASKED)
            return np.min([low.min(), *fill]), np.max([high.max(), *fill])
        inner, floor, ceiling = unclamp(node)
        if inner is not node:
            low, high = self._range(stage, inner, channels, reach)
            room = _QUIET_CHANNEL * (high - low)
            low, high = np.minimum(low, ceiling - room), np.maximum(high, floor + room)
            return np.clip(low, floor, ceiling), np.clip(high, floor, ceiling)
        if (stage.name, node) not in self._names:  # the products under a sum are never seen
            left, right = (self.bounds(stage, arg) for arg in node.args)
            return np.outer(left, right).min(), np.outer(left, right).max()
        name = self._names[stage.name, node]
        linear = node.op in (Op.ADD, Op.SUB, Op.SUM) and bool(self._structure.sums[stage.name])
        tails = self._tails[name]
        low, high = self._widened(*tails.limits(reach, channels, keep_sign=not linear))
        if name in self._sample_tails:
            lowest, highest = self._sample_tails[name].limits(reach, channels, not linear)
            low, high = np.minimum(low, lowest), np.maximum(high, highest)
        if tails.saw_masked:
            low = low - np.maximum(self._mask_depth, (high - low) / 4)
        if (variable := sole_variable(node)) is not None:
            # A curve that levels off needs no room beyond its level.
            first, last = self.bounds(stage, variable)
            possible = function_values(node, variable, np.linspace(first, last, 4097))
            if np.all(np.isfinite(possible)):
                seen = tails.limits(0, channels)
                low = np.minimum(np.maximum(low, possible.min()), np.maximum(seen[0], low))
                high = np.maximum(np.minimum(high, possible.max()), np.minimum(seen[1], high))
        return low, high

    def _widened(self, low: Array, high: Array) -> tuple[Array, Array]:
        room = (self._widening - 1) / 2 * (high - low)
        lowest = np.where(low >= 0, low / self._widening, low - room)
        return lowest, np.where(high <= 0, high / self._widening, high + room)

    def _see_sample(self, name: str, value: Array) -> None:
        if name in self._sample_tails:
            self._sample_tails[name].add(value)

    def _see(self, name: str, value: Array) -> None:
        if name in self._tails:
            self._tails[name].add(value)
        for product in self._sums.get(name, ()):
            most = max(_PATCHES * len(value) // self._rows, len(value))
            patches = np.nan_to_num(product.patches(value, most), posinf=0, neginf=0)
            found = Moments(patches.shape[1], patches.sum(1), patches.swapaxes(1, 2) @ patches)
            known = self.moments.setdefault(product.node, found)
            if known is not found:
                known.count += found.count
                known.total += found.total
                known.products += found.products

    def _exposed(self, program: Program) -> Program:
        """The same program with a stage for each real node, so that each can be observed."""
        nodes: list[Stage | Scan] = []
        self._tails.update({state.input.name: Tails(()) for state in program.states})
        for node in program.nodes:
            if isinstance(node, Scan):
                nodes.append(replace(node, step=self._exposed(node.step)))
            else:
                nodes += self._split(node)
        return replace(program, nodes=tuple(nodes))

    def _split(self, stage: Stage) -> list[Stage]:
        structure, name = self._structure, stage.name
        channels = structure.channels(name, Price.MULTIPLIERS) if name in structure.free else ()
        products = {
            n.args[0] for n in stage.reductions if n.op is Op.SUM and n.args[0].op is Op.MUL
        }
        outside = set(walk(stage.value, stop=is_reduction))
        stages: list[Stage] = []
        loads: dict[Expr, Expr] = {}

        def add(name: str, node: Expr) -> Stage:
            axes = (
                stage.axes if node in outside else tuple(a for a in stage.domain if a in node.axes)
            )
            value = replace_nodes(node, loads)
            reduced = stage.reduce_axes if any(map(is_reduction, walk(value))) else ()
            stages.append(Stage(name, axes, reduced, value, stage.layer))
            return stages[-1]

        for node in walk(stage.value):
            skipped = node in products - outside or unclamp(node)[0] is not node
            if node.type is not Type.REAL or not node.args or skipped or is_constant(node):
                continue
            own = add(name if node is stage.value else f"{name}.{len(stages)}", node)
            loads[node] = load(Load.of(own.name, own.shape, own.axes), Type.REAL)
            self._names[name, node] = own.name
            self._tails[own.name] = Tails(channels if node in outside else ())
        if stage.value not in loads:
            add(name, stage.value)
        return stages
