"""Builds a whole program as one pipeline that takes an inference every clock."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...ir import Array, Expr, Op, Program, Scan, Stage, Table
from ...ir.domain import gather, positions
from ...ir.expr import walk
from ...ir.intervals import Intervals
from ..netlist.encodings import to_encodings, wire_intervals
from ..netlist.graph import Moment, Netlist, Technology, Timing
from ..netlist.operators import Expansion
from ..netlist.pipeline import schedule_asap

_PERIOD = 5.4  # the logic depth of four short adders
_BISECTIONS = 4  # of the logic depth, which leave it within a few per cent of the least


@dataclass(frozen=True, eq=False)
class UnrolledStage:
    """The netlist of one stage, or of one step of a stage in a scan."""

    stage: Stage
    name: str
    net: Netlist
    results: dict[Expr, Expr]  # each outgoing signal, and the node that drives it
    timing: Timing = field(default_factory=lambda: Timing({}, {}))


@dataclass(frozen=True, eq=False)
class Unrolled:
    """An unrolled design: a netlist for each stage, joined by named signals."""

    program: Program
    wiring: Netlist  # has a port for each signal between stages, and so knows its range
    values: dict[str, Array]  # the signal or constant for each element of each value
    blocks: tuple[UnrolledStage, ...]
    ready: dict[Expr, Moment]  # of each signal that an output depends on
    latency: int


def unroll(program: Program, technology: Technology) -> Unrolled:
    """Build and pipeline a program with a lane for every point of every stage."""
    builder = _Builder(wire_intervals(program), Netlist(technology))
    sources = []
    for source in program.inputs:
        limits = builder.proved.values[source.name]
        lows, highs = (np.broadcast_to(x, source.shape).flat for x in (limits.lows, limits.highs))
        ranges = [(int(low), int(high)) for low, high in zip(lows, highs, strict=True)]
        ports = [builder.wiring.port(f"{source.name}_{i}", r) for i, r in enumerate(ranges)]
        sources.append(np.array(ports, object))
    values = builder.add_program(program, sources, "")
    outputs = [signal for output in program.outputs for signal in values[output.source]]
    blocks = list(_prune_stages(builder.blocks, set(outputs)))[::-1]

    def pipeline(period: float) -> Unrolled:
        ready: dict[Expr, Moment] = {signal: (0, 0.0) for source in sources for signal in source}
        placed = []
        for block in blocks:
            timing = schedule_asap(block.net, block.results.values(), period, ready)
            ready.update({signal: timing.ready[root] for signal, root in block.results.items()})
            placed.append(replace(block, timing=timing))
        latency = Timing({}, ready).registered_clock(ready.keys() & outputs)
        return Unrolled(program, builder.wiring, values, tuple(placed), ready, max(latency, 1))

    # Find the least logic depth that takes no more clocks, so that the clocks are evenly filled.
    long_enough = technology.period(_PERIOD)
    best, too_short = pipeline(long_enough), long_enough / 2
    for _ in range(_BISECTIONS):
        period = (too_short + long_enough) / 2
        if (attempt := pipeline(period)).latency <= best.latency:
            best, long_enough = attempt, period
        else:
            too_short = period
    return best


def _prune_stages(blocks: Sequence[UnrolledStage], wanted: set[Expr]) -> Iterator[UnrolledStage]:
    """Yield the stages, last first, with only the results that the `wanted` signals need."""
    for block in reversed(blocks):
        results = {signal: root for signal, root in block.results.items() if signal in wanted}
        if results:
            wanted.update(node for node in walk(*results.values()) if not node.args)
            yield replace(block, results=results)


@dataclass
class _Builder:
    """Evaluates a program on signals instead of numbers, and collects each stage's netlist."""

    proved: Intervals
    wiring: Netlist
    blocks: list[UnrolledStage] = field(default_factory=list)

    def add_program(
        self, program: Program, sources: Sequence[Array], suffix: str
    ) -> dict[str, Array]:
        """Return the signals of each value. `suffix` tells the steps of a scan apart in names."""
        values = {s.name: signals for s, signals in zip(program.sources, sources, strict=True)}
        for node in program.nodes:
            if isinstance(node, Stage):
                values[node.name] = self._add_stage(node, values, node.name + suffix)
            else:
                values.update(zip(node.writes, self._add_scan(node, values, suffix), strict=True))
        return values

    def _add_scan(self, scan: Scan, values: dict[str, Array], suffix: str) -> list[Array]:
        """Add a copy of the step for each time, and return the results and the final states."""
        states = [values[name] for name in scan.initial]
        steps: list[list[Array]] = [[]] * scan.length
        for t in range(scan.length)[:: -1 if scan.reverse else 1]:
            given = [values[name].reshape(scan.length, -1)[t] for name in scan.sequences]
            inner = self.add_program(scan.step, given + states, f"{suffix}_t{t}")
            steps[t] = [inner[output.source] for output in scan.step.outputs]
            states = [inner[state.next] for state in scan.step.states]
        return [*(np.concatenate(result) for result in zip(*steps, strict=True)), *states]

    def _add_stage(self, stage: Stage, values: dict[str, Array], name: str) -> Array:
        """Add a stage's netlist, and return a signal or a constant for each of its elements."""
        net = Netlist(self.wiring.technology)
        for source in stage.reads:
            for signal in values[source]:
                if signal.op is not Op.CONST:
                    net.port(str(signal.load.source), self.wiring.range(signal))

        def given(node: Expr) -> Array | None:
            if node.op is Op.INDEX:
                return positions(node.affine, stage.domain).astype(object)
            if node.op is not Op.LOAD:
                return None
            source = node.load.source
            data = (
                to_encodings(source.data, node.type)
                if isinstance(source, Table)
                else values[source]
            )
            read = replace(node.load, fill=int(to_encodings(node.load.fill, node.type)))
            return gather(read, data[None], stage.domain)[0, ...].astype(object)

        sizes = [axis.size for axis in stage.reduce_axes]
        expansion = Expansion(net, self.proved.nodes[stage.name], sizes, given)
        (lanes,) = expansion.lanes(stage.value)
        roots = np.broadcast_to(lanes, stage.shape + (1,) * len(sizes)).ravel()
        signals: dict[Expr, Expr] = {}
        for i, root in enumerate(roots):
            if root.args and root not in signals:
                signals[root] = self.wiring.port(f"{name}_{i}", net.range(root))
        results = {signal: root for root, signal in signals.items() if signal.op is not Op.CONST}
        self.blocks.append(UnrolledStage(stage, name, net, results))
        return np.array([signals.get(root, root) for root in roots], object)
