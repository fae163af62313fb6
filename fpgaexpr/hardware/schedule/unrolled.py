"""A whole program as one pipeline that takes an inference every clock."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...ir import Array, Expr, Op, Program, Scan, Stage, Table
from ...ir.domain import gather, positions
from ...ir.expr import walk
from ...ir.intervals import Intervals
from ..netlist.encodings import encoded, wire_intervals
from ..netlist.graph import Moment, Netlist, Technology, Timing
from ..netlist.lanes import Expansion
from ..netlist.pipeline import cut

_PERIOD = 5.4  # four short adders


@dataclass(frozen=True, eq=False)
class UnrolledStage:
    """One stage, or one step of a stage in a scan."""

    stage: Stage
    name: str
    net: Netlist
    results: dict[Expr, Expr]  # the signal that each root drives
    timing: Timing = field(default_factory=lambda: Timing({}, {}))


@dataclass(frozen=True, eq=False)
class Unrolled:
    """`wiring` has a port for each signal between blocks. `values` has those, or constants."""

    program: Program
    wiring: Netlist
    values: dict[str, Array]
    blocks: tuple[UnrolledStage, ...]
    ready: dict[Expr, Moment]  # of each signal that an output depends on
    latency: int


def unroll(program: Program, technology: Technology) -> Unrolled:
    builder = _Builder(wire_intervals(program), Netlist(technology))
    sources = []
    for source in program.inputs:
        limits = builder.proved.values[source.name]
        lows, highs = (np.broadcast_to(x, source.shape).flat for x in (limits.lows, limits.highs))
        ranges = [(int(low), int(high)) for low, high in zip(lows, highs, strict=True)]
        ports = [builder.wiring.port(f"{source.name}_{i}", r) for i, r in enumerate(ranges)]
        sources.append(np.array(ports, object))
    values = builder.run(program, sources, "")
    outputs = [signal for output in program.outputs for signal in values[output.source]]
    blocks = list(_live(builder.blocks, set(outputs)))[::-1]

    def timed(period: float) -> Unrolled:
        ready: dict[Expr, Moment] = {signal: (0, 0.0) for source in sources for signal in source}
        placed = []
        for block in blocks:
            timing = cut(block.net, block.results.values(), period, ready)
            ready.update({signal: timing.ready[root] for signal, root in block.results.items()})
            placed.append(replace(block, timing=timing))
        latency = Timing({}, ready).settled(signal for signal in outputs if signal in ready)
        return Unrolled(program, builder.wiring, values, tuple(placed), ready, max(latency, 1))

    # Keep the number of clocks, and even them out.
    long_enough = technology.period(_PERIOD)
    best, too_short = timed(long_enough), long_enough / 2
    for _ in range(4):
        period = (too_short + long_enough) / 2
        if (attempt := timed(period)).latency <= best.latency:
            best, long_enough = attempt, period
        else:
            too_short = period
    return best


def _live(blocks: Sequence[UnrolledStage], wanted: set[Expr]) -> Iterator[UnrolledStage]:
    """The blocks, last first, without what no output depends on."""
    for block in reversed(blocks):
        results = {signal: root for signal, root in block.results.items() if signal in wanted}
        if results:
            wanted.update(node for node in walk(*results.values()) if not node.args)
            yield replace(block, results=results)


@dataclass
class _Builder:
    proved: Intervals
    wiring: Netlist
    blocks: list[UnrolledStage] = field(default_factory=list)

    def run(self, program: Program, sources: Sequence[Array], suffix: str) -> dict[str, Array]:
        values = {s.name: signals for s, signals in zip(program.sources, sources, strict=True)}
        for node in program.nodes:
            if isinstance(node, Stage):
                values[node.name] = self._stage(node, values, node.name + suffix)
            else:
                values.update(zip(node.writes, self._scan(node, values, suffix), strict=True))
        return values

    def _scan(self, scan: Scan, values: dict[str, Array], suffix: str) -> list[Array]:
        states = [values[name] for name in scan.initial]
        steps: list[list[Array]] = [[]] * scan.length
        for t in range(scan.length)[:: -1 if scan.reverse else 1]:
            given = [values[name].reshape(scan.length, -1)[t] for name in scan.sequences]
            inner = self.run(scan.step, given + states, f"{suffix}_t{t}")
            steps[t] = [inner[output.source] for output in scan.step.outputs]
            states = [inner[state.next] for state in scan.step.states]
        return [*(np.concatenate(result) for result in zip(*steps, strict=True)), *states]

    def _stage(self, stage: Stage, values: dict[str, Array], name: str) -> Array:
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
            data = encoded(source.data, node.type) if isinstance(source, Table) else values[source]
            read = replace(node.load, fill=int(encoded(node.load.fill, node.type)))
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
