"""Calibration: the ranges of a real program's values, and the inputs that its weights meet."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from ...accuracy.evaluator import Evaluator
from ...accuracy.streams import pick_rows, run_streams
from ...ir import Array, Expr, Load, Op, Program, Scan, Stage, Type
from ...ir.expr import is_reduction, load, replace_nodes, walk
from ...ir.match import is_static, sum_of_products
from ...passes.masks import MASKED
from ..analysis.expressions import (
    constant_value,
    evaluate_unary,
    through_load,
    unary_argument,
    unclamp,
    with_rank,
)
from ..analysis.structure import ScaleCost, Structure
from ..analysis.weighted import WeightedSum
from .declared import observe_declared_ranges
from .forests import sample_features
from .tails import TailEstimator

SAFE_MARGIN = 6.0  # a range margin that makes overflow e**6, or 400, times rarer; see `tails`
_SAMPLE_WORK, _COPY_WORK = 3e10, 5e9  # multiply-accumulates, on samples and on noisy copies
_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_COPIES, _FEWEST_EXTREMES = 48, 50_000, 4096, 16
_MOST_DECLARED = 256  # rows of random codes, for a file that declares their ranges
_FEW_FOR_TAILS = 2000  # with fewer samples, their tails are also estimated without the copies
_STREAM = 1000  # the steps for which a stateful model is run, given enough samples
_MOST_TERMS = 2048  # in a sum whose covariance is kept
_PATCHES = 1 << 13  # that the covariance of one sum is estimated from
_QUIET_CHANNEL = 0.25  # a clamp's result gets at least this share of its argument's spread
_MASK_DEPTH = 40.0  # a masked logit lies this far below the others, so a softmax ignores it


@dataclass
class PatchMoments:
    """Running first and second moments of the vectors that a weighted sum multiplies."""

    product: WeightedSum
    count: int
    total: Array  # the sum of the vectors, (groups, terms)
    products: Array  # the sum of their outer products, (groups, terms, terms)

    @property
    def mean(self) -> Array:
        return self.total / self.count

    @property
    def covariance(self) -> Array:
        """The covariance, shrunk towards its diagonal where there were few patches for its size."""
        mean, terms = self.mean, self.total.shape[1]
        found = self.products / self.count - mean[:, :, None] * mean[:, None, :]
        shrinkage = terms / (terms + 4 * self.count)
        floor = 1e-12 * np.diagonal(self.products, axis1=1, axis2=2)[..., None] / self.count
        return np.asarray(found * (1 - shrinkage * (1 - np.eye(terms))) + floor * np.eye(terms))


class CalibrationStatistics:
    """The range of every real node of a program, and the input moments of its weighted sums.

    They are measured by running the program on samples, noisy copies of them, and extreme rows.
    `margin` is the default range margin. `widening` multiplies every range, for when the rows are
    synthetic and so may be unlike real ones.
    """

    def __init__(
        self, structure: Structure, evaluator: Evaluator, margin: float, widening: float
    ) -> None:
        self._structure, population = structure, evaluator.population
        self._input_limits = {n: population.limits(i) for i, n in enumerate(structure.inputs)}
        self.margin, self._widening = margin, widening
        self._names: dict[tuple[str, Expr], str] = {}  # of the stage that exposes each node
        self._tails: dict[str, TailEstimator] = {}
        nodes = walk(*(stage.value for stage in structure.stages.values()))
        has_softmax = any(node.op in (Op.EXP, Op.SIGMOID) for node in nodes)
        self._mask_depth = _MASK_DEPTH if has_softmax else 0.0
        self.moments: dict[Expr, PatchMoments] = {}
        self._sums: dict[str, list[WeightedSum]] = defaultdict(list)
        for product in (s for sums in structure.sums.values() for s in sums):
            small = product.matrix.shape[2] <= _MOST_TERMS
            if small and product.operand.reads_value and not product.has_integer_weights:
                self._sums[str(product.operand.load.source)].append(product)

        self._sample_tails: dict[str, TailEstimator] = {}  # without the noisy copies
        self._measure(evaluator)
        self.features = sample_features(structure.program, evaluator)  # of each forest

    def _measure(self, evaluator: Evaluator) -> None:
        """Run the program on as many rows of each kind as is affordable, and observe each node."""
        work, population = self._structure.work, evaluator.population
        program = self._expose_nodes(self._structure.program)
        count, steps = population.count, evaluator.steps
        if evaluator.never_forgets:
            steps //= 3  # so that a state that keeps growing saturates while it is being judged
        elif program.states:
            steps = max(steps, min(count, _STREAM))
        wanted = min(count, int(np.clip(_SAMPLE_WORK / work, _FEWEST_SAMPLES, _MOST_SAMPLES)))
        copies = int(min(_MOST_COPIES, _COPY_WORK / work))
        plain, copied = (pick_rows(count, rows, steps, 2) for rows in (wanted, copies))
        self._rows = len(plain) + len(copied)
        pairs = zip(population.samples, population.copies(copied, 2), strict=True)
        rows = [np.concatenate([x[plain], y]) for x, y in pairs]
        run_streams(program, rows, steps, self._observe)
        # Where copies outnumber the samples, the largest values are all copies of a few samples,
        # and lie too close together to show how long a tail is. The samples alone show it.
        if self.margin >= SAFE_MARGIN and len(plain) < min(len(copied), _FEW_FOR_TAILS):
            for name, tails in self._tails.items():
                self._sample_tails[name] = TailEstimator(tails.channels, may_be_heavy=True)
            rows = [x[plain] for x in population.samples]
            run_streams(program, rows, steps, self._observe_sample)
        # Extreme rows widen the ranges, but weights are rounded to suit the typical ones.
        self._sums.clear()
        extremes = population.extremes(max(copies, _FEWEST_EXTREMES), steps, 2).values()
        if extremes:
            rows = [np.concatenate(parts) for parts in zip(*extremes, strict=True)]
            run_streams(program, rows, steps, self._observe)
        is_unsampled = self._structure.is_quantised and evaluator.is_synthetic
        if self._structure.declares_ranges or is_unsampled:
            given = dict(zip(self._structure.inputs, population.samples, strict=True))
            drawn = int(np.clip(copies, _FEWEST_EXTREMES, _MOST_DECLARED))
            observe_declared_ranges(program, given, drawn, self._observe)

    def limits(
        self, name: str, channels: tuple[int, ...] | None = None, margin: float | None = None
    ) -> tuple[Array, Array]:
        """Return the low and high limits that a value's format must cover.

        They vary along `channels`, which by default are the dimensions where separate scales are
        free. `margin` overrides the default range margin.
        """
        if name in self._input_limits:
            return self._input_limits[name]
        if channels is None:
            free = name in self._structure.free
            channels = self._structure.channels(name, ScaleCost.FREE) if free else ()
        margin = self.margin if margin is None else margin
        if name in self._structure.format_origins:
            low, high = self.limits(self._structure.format_origins[name], (), margin)
            return np.asarray(low.min()), np.asarray(high.max())
        if name in self._structure.stages:
            stage = self._structure.stages[name]
            return self._range(stage, stage.value, channels, margin)
        low, high = self._widen(*self._tails[name].limits(margin, ()))
        for writer, state in self._structure.state_writers.items():
            if state == name:
                lowest, highest = self.limits(writer, (), margin)
                low, high = np.minimum(low, lowest.min()), np.maximum(high, highest.max())
        return low, high

    def bounds(self, stage: Stage, node: Expr) -> tuple[float, float]:
        """Return a range that a real node of a stage will hardly ever leave."""
        low, high = self._range(stage, node, (), SAFE_MARGIN)
        return float(low.min()), float(high.max())

    def magnitudes(self, stage: Stage, node: Expr, channels: tuple[int, ...]) -> Array:
        """Return a node's largest magnitude, as a positive array over the stage's domain.

        It varies along `channels` where those were measured apart.
        """
        rank = len(stage.domain)
        if node.reads_value and (source := str(node.load.source)) in self._structure.free:
            own = self._structure.channels(source, ScaleCost.MULTIPLIERS)
            low, high = self.limits(source, own, SAFE_MARGIN)
            shape = self._structure.values[source].shape
            size = with_rank(np.maximum(-low, high), len(shape))
            size = through_load(node.load, shape, size, stage.domain)
            if abs(node.load.fill) < MASKED:
                size = np.maximum(size, abs(node.load.fill))
        else:
            low, high = self._range(stage, node, channels, SAFE_MARGIN)
            size = np.asarray(np.maximum(-low, high))
            size = size.reshape(size.shape + (1,) * (rank - size.ndim))
        size = size.max(tuple(d for d in range(rank) if d not in channels), keepdims=True)
        return np.asarray(np.where(size > 0, size, size.max() or 1.0))

    def _range(
        self, stage: Stage, node: Expr, channels: tuple[int, ...], margin: float
    ) -> tuple[Array, Array]:
        """Return a node's low and high limits, with the given range margin, along `channels`.

        Constants, loads and clamps get theirs from what they hold or read. Other nodes get theirs
        from their measured tails.
        """
        if is_static(node):
            value = constant_value(stage, node)
            value = np.where(np.abs(value) < MASKED, value, 0) if value.size > 1 else value
            return np.asarray(value.min()), np.asarray(value.max())
        if node.reads_value:
            low, high = self.limits(str(node.load.source), (), margin)
            is_padded = node.load.padded_dimensions and abs(node.load.fill) < MASKED
            fill = [node.load.fill] if is_padded else []
            return np.min([low.min(), *fill]), np.max([high.max(), *fill])
        inner, floor, ceiling = unclamp(node)
        if inner is not node:
            low, high = self._range(stage, inner, channels, margin)
            # A channel that was nearly always clamped, as behind a ReLU, may yet come alive.
            extra = _QUIET_CHANNEL * (high - low)
            low, high = np.minimum(low, ceiling - extra), np.maximum(high, floor + extra)
            return np.clip(low, floor, ceiling), np.clip(high, floor, ceiling)
        if (stage.name, node) not in self._names:  # the products under a sum are never seen
            left, right = (self.bounds(stage, arg) for arg in node.args)
            return np.outer(left, right).min(), np.outer(left, right).max()
        name = self._names[stage.name, node]
        # A weighted sum can change sign on an unseen row, even if it never did here.
        linear = node.op in (Op.ADD, Op.SUB, Op.SUM) and bool(self._structure.sums[stage.name])
        tails = self._tails[name]
        low, high = self._widen(*tails.limits(margin, channels, keep_sign=not linear))
        if name in self._sample_tails:
            lowest, highest = self._sample_tails[name].limits(margin, channels, not linear)
            low, high = np.minimum(low, lowest), np.maximum(high, highest)
        if tails.saw_masked:
            low = low - np.maximum(self._mask_depth, (high - low) / 4)
        if (variable := unary_argument(node)) is not None:
            # A function that levels off, such as tanh, needs no margin beyond its asymptote.
            first, last = self.bounds(stage, variable)
            possible = evaluate_unary(node, variable, np.linspace(first, last, 4097))
            if np.all(np.isfinite(possible)):
                seen = tails.limits(0, channels)
                low = np.minimum(np.maximum(low, possible.min()), np.maximum(seen[0], low))
                high = np.maximum(np.minimum(high, possible.max()), np.minimum(seen[1], high))
        return low, high

    def _widen(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Return the range stretched by the widening factor, without letting it cross zero."""
        extra = (self._widening - 1) / 2 * (high - low)
        lowest = np.where(low >= 0, low / self._widening, low - extra)
        return lowest, np.where(high <= 0, high / self._widening, high + extra)

    def _observe_sample(self, name: str, value: Array) -> None:
        if name in self._sample_tails:
            self._sample_tails[name].add(value)

    def _observe(self, name: str, value: Array) -> None:
        """Add a batch of one value to its tails, and to the moments of the sums that read it."""
        if name in self._tails:
            self._tails[name].add(value)
        for product in self._sums.get(name, ()):
            most = max(_PATCHES * len(value) // self._rows, len(value))
            patches = np.nan_to_num(product.patches(value, most), posinf=0, neginf=0)
            count, total = patches.shape[1], patches.sum(1)
            products = patches.swapaxes(1, 2) @ patches
            if known := self.moments.get(product.node):
                known.count += count
                known.total += total
                known.products += products
            else:
                self.moments[product.node] = PatchMoments(product, count, total, products)

    def _expose_nodes(self, program: Program) -> Program:
        """Return the program with a stage for each real node, so that each can be observed."""
        nodes: list[Stage | Scan] = []
        lines = self._structure.delay_lines  # which take their ranges from what they hold
        self._tails |= {
            s.input.name: TailEstimator(()) for s in program.states if s.next not in lines
        }
        for node in program.nodes:
            if isinstance(node, Scan):
                nodes.append(replace(node, step=self._expose_nodes(node.step)))
            else:
                nodes += [node] if node.name in lines else self._split(node)
        return replace(program, nodes=tuple(nodes))

    def _split(self, stage: Stage) -> list[Stage]:
        """Return stages that compute the stage one real node at a time, and start their tails.

        Clamps need no measuring. The products under a sum are left inside it, since storing them
        would take too much memory.
        """
        structure, name = self._structure, stage.name
        channels = structure.channels(name, ScaleCost.MULTIPLIERS) if name in structure.free else ()
        products = {node.args[0] for node in stage.reductions if sum_of_products(node)}
        outside = set(walk(stage.value, stop=is_reduction))
        stages: list[Stage] = []
        loads: dict[Expr, Expr] = {}

        def add(name: str, node: Expr) -> Stage:
            used = tuple(axis for axis in stage.domain if axis in node.axes)
            axes = stage.axes if node in outside else used
            value = replace_nodes(node, loads)
            reduced = stage.reduce_axes if any(map(is_reduction, walk(value))) else ()
            stages.append(Stage(name, axes, reduced, value, stage.layer))
            return stages[-1]

        for node in walk(stage.value):
            skipped = node in products - outside or unclamp(node)[0] is not node
            if node.type is not Type.REAL or not node.args or skipped or is_static(node):
                continue
            own = add(name if node is stage.value else f"{name}.{len(stages)}", node)
            loads[node] = load(Load.of(own.name, own.shape, own.axes), Type.REAL)
            self._names[name, node] = own.name
            self._tails[own.name] = TailEstimator(channels if node in outside else ())
        if stage.value not in loads:
            add(name, stage.value)
        return stages
