"""The pipelined arithmetic of one task under its schedule."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...ir import Affine, Array, Axis, Expr, Indirect, Load, Op, Stage, Table, Type
from ...ir.affine import extent, row_major
from ...ir.expr import REDUCTIONS, apply, element, index, is_reduction, select, substitute, walk
from ...ir.intervals import Interval, Intervals
from ..netlist.encodings import encoded, encodings, tabulate
from ..netlist.graph import Accumulator, Netlist, Range, Technology, Timing, number
from ..netlist.lanes import Expansion, each
from ..netlist.operators import binary
from ..netlist.pipeline import MEMORY_OUTPUT, cut
from ..netlist.products import Linear, tree
from .dataflow import FRESH
from .edges import Edge
from .loops import Schedule
from .window import separate

_PERIOD = 3.2  # two adders; a faster clock would fail first on the buffers' handshake


@dataclass(eq=False)
class Datapath:
    """A netlist fed by a nest of loops. Its ports are `step`, `first` and `fresh`, the taps of the
    buffers, and the `counts`: affine values of the loops, each kept in a register."""

    plan: Schedule
    net: Netlist
    counts: dict[Affine, str] = field(default_factory=dict)
    results: list[Expr] = field(default_factory=list)
    timing: Timing = field(default_factory=lambda: Timing({}, {}))

    @property
    def latency(self) -> int:
        return max(self.timing.settled(self.results), 1)

    def count(self, value: Affine) -> Expr:
        name = self.counts.setdefault(value, f"count_{len(self.counts)}") if value.terms else ""
        return self.net.port(name, (value.low, value.high))

    def close(self, results: Sequence[Expr]) -> Datapath:
        self.results, self.timing = list(results), cut(self.net, results, _PERIOD)
        used = {node.load.source for node in self.timing.reads if node.op is Op.LOAD}
        self.counts = {value: name for value, name in self.counts.items() if name in used}
        return self


def datapaths(
    plan: Schedule, edges: Mapping[Load, Edge], proved: Intervals, technology: Technology
) -> list[Datapath]:
    """The whole stage, or else its accumulators and then its finish, on loops of their own.

    The first one's results become the second one's ports `sum_0`, `sum_1` and so on.
    """
    stage = plan.stage
    nodes, partials = proved.nodes[stage.name], proved.partials[stage.name]
    main = _Leaves(Datapath(plan, Netlist(technology)), edges)
    if not plan.reduce_loops:
        return [main.path.close(main.expand([stage.value], nodes)[0])]

    def limits(node: Expr, known: Mapping[Expr, Interval]) -> Range:
        return (known[node].low, known[node].high) if node in known else encodings(node.type)

    net = main.path.net
    terms = [
        _masked(node, plan, partials[node]) if node.type is Type.INT else node.args[0]
        for node in stage.reductions
    ]
    controls = [net.port("step", (0, 1)), net.port("first", (0, 1))]
    controls += [main.path.count(row_major(plan.loops_of(plan.inner_axes)))] * (plan.slots > 1)
    sums = []
    for node, lanes in zip(
        stage.reductions, main.expand(terms, {**nodes, **partials}), strict=True
    ):
        cell, held = _accumulator(node, plan.slots, technology), limits(node, partials)
        sums += [net.cell("accumulator", cell, held, lane, *controls) for lane in lanes]

    finish = _Leaves(Datapath(plan.finish, Netlist(technology)), {})
    for n, node in enumerate(stage.reductions):
        names = [f"sum_{n * plan.results + lane}" for lane in range(plan.results)]
        finish.take_in_turn(node, names, limits(node, nodes))
    return [main.path.close(sums), finish.path.close(finish.expand([stage.value], nodes)[0])]


def _accumulator(reduction: Expr, slots: int, technology: Technology) -> Accumulator:
    op, type = REDUCTIONS[reduction.op], reduction.type
    if type is Type.INT:
        return Accumulator(op, slots)
    initial = {Op.ADD: 0, Op.MUL: int(encoded(1, type))}.get(op)
    return Accumulator(op, slots, binary(op, type, technology), initial)


def _masked(reduction: Expr, plan: Schedule, partial: Interval) -> Expr:
    """The reduction, with no contribution from lanes that have run off the end of an axis."""
    term = reduction.args[0]
    idle = {Op.SUM: 0, Op.PRODUCT: 1, Op.LARGEST: partial.low, Op.SMALLEST: partial.high}
    for axis in filter(plan.is_ragged, plan.stage.reduce_axes):
        inside = apply(Op.LT, index(axis), axis.size)
        if reduction.op is Op.SUM and term.op is Op.MUL:  # a zero in a ROM costs nothing
            first, other = sorted(term.args, key=lambda factor: not _is_static(factor))
            term = select(inside, first, 0) * other
        else:
            term = select(inside, term, idle[reduction.op])
    return reduction.with_args([term])


def _is_static(root: Expr) -> bool:
    """Whether a node can be tabulated, in a table no larger than one that it reads."""
    nodes = list(walk(root))
    if any(node.reads_value or is_reduction(node) for node in nodes):
        return False
    return any(node.op is Op.LOAD and node.axes == root.axes for node in nodes)


@dataclass
class _Leaves:
    path: Datapath
    edges: Mapping[Load, Edge]
    sums: dict[Expr, Array] = field(default_factory=dict)

    def expand(self, roots: Sequence[Expr], proved: Mapping[Expr, Interval]) -> list[list[Expr]]:
        plan = self.path.plan
        sizes = [axis.size for axis in plan.lane_axes]
        outputs, reduced = sizes[: len(plan.stage.axes)], sizes[len(plan.stage.axes) :]
        lanes = Expansion(self.path.net, proved, reduced, self._given).lanes(*roots)
        return [list(np.broadcast_to(x, outputs + [1] * len(reduced)).flat) for x in lanes]

    def take_in_turn(self, reduction: Expr, names: Sequence[str], limits: Range) -> None:
        """Feed many accumulators to few lanes, by the port `turn`."""
        net, plan = self.path.net, self.path.plan
        turns = np.array([net.port(name, limits) for name in names], object).reshape(
            -1, plan.results
        )
        turn = net.port("turn", (0, len(turns) - 1))
        lanes = []
        for choices in turns.T.tolist():
            for bit in range((len(turns) - 1).bit_length()):
                odd = net.make(Op.AND, net.make(Op.SHR, turn, bit), 1)
                pairs = zip(choices[::2], choices[1::2], strict=False)
                chosen = [net.make(Op.SELECT, odd, b, a) for a, b in pairs]
                choices = chosen + choices[2 * len(chosen) :]
            lanes += choices
        self.sums[reduction] = np.array(lanes, object).reshape([a.size for a in plan.lane_axes])

    def _given(self, node: Expr) -> Array | None:
        binding = self.path.plan.binding
        if node is FRESH:
            return np.array(self.path.net.port("fresh", (0, 1)), object)
        if node.reads_value:
            return self._tapped(node.load, int(encoded(node.load.fill, node.type)))
        if node.op is Op.INDEX:
            moving, offsets = self._separate(node.affine.substitute(binding))
            count = self.path.count(moving)
            return each(lambda offset: Linear.sum([count, offset]), offsets)
        if (
            node.op in (Op.LT, Op.LE)
            and node.axes
            and all(a.op in (Op.INDEX, Op.CONST) for a in node.args)
        ):
            a, b = (x.affine if x.op is Op.INDEX else Affine.of(int(x.number)) for x in node.args)
            return self._not_negative((b - a - int(node.op is Op.LT)).substitute(binding))
        if node not in self.sums and _is_static(node):
            return self._tabulated(substitute(node, binding))
        return self.sums.get(node)

    def _separate(self, value: Affine) -> tuple[Affine, Array]:
        return separate(value, self.path.plan.loops, self.path.plan.lane_axes)

    def _not_negative(self, value: Affine) -> Array:
        moving, offsets = self._separate(value)
        net = self.path.net
        unit = math.gcd(*(step for _, step in moving.terms)) or 1
        unit *= -1 if moving.low < 0 else 1
        count = self.path.count(Affine(tuple((axis, step // unit) for axis, step in moving.terms)))
        if unit < 0:
            return each(lambda offset: net.make(Op.LE, count, offset // -unit), offsets)
        return each(lambda offset: net.make(Op.LE, -(offset // unit), count), offsets)

    def _tabulated(self, value: Expr) -> Array:
        plan, net = self.path.plan, self.path.net
        loops = tuple(loop for loop in plan.loops if loop in value.axes)
        lanes = tuple(a if a in value.axes else Axis(a.name, 1) for a in plan.lane_axes)
        table = tabulate(Stage("", loops + lanes, (), value, plan.stage.layer))
        address = self.path.count(row_major(loops))
        names = [n.load.source for n in walk(value) if n.op is Op.LOAD]
        label = max(
            names, key=lambda t: t.data.size if isinstance(t, Table) else 0, default="table"
        )
        # Read late enough to meet the taps, so that it is the address that waits.
        clock = max((edge.read_latency for edge in self.edges.values()), default=1) - 1
        columns = [
            net.column(str(label), c, address, clock) for c in table.reshape(extent(loops), -1).T
        ]
        return np.array(columns, object).reshape([axis.size for axis in lanes])

    def _tapped(self, load: Load, fill: int) -> Array:
        net, edge = self.path.net, self.edges[load]
        offsets, which = edge.taps
        delay = 0.0 if edge.banks.phases > 1 else MEMORY_OUTPUT
        taps = [
            net.port(f"{edge.name}_{n}", edge.stream.limits, edge.read_latency, delay)
            for n in range(len(offsets))
        ]
        spread = load.substitute(self.path.plan.binding)
        conditions = []
        for d in spread.overhangs:
            at, size = spread.index[d], spread.view[d]
            if isinstance(at, Indirect):
                inside = (at.table.data >= 0) & (at.table.data < size)
                conditions.append(
                    self._tabulated(element(Table("inside", inside, Type.INT), at.position))
                )
            else:
                conditions += [self._not_negative(at), self._not_negative(at * -1 + (size - 1))]

        def filled(tap: int, *inside: Expr) -> Expr:
            return net.make(Op.SELECT, tree(net, Op.AND, [*inside, number(1)]), taps[tap], fill)

        return each(filled, which, *conditions)
