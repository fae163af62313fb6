"""Counts the multipliers and memories of the C++ as it is written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ...device.dsp import Product
from ...device.memories import Memory
from ...hardware.schedule.loops import Schedule
from ...ir import Expr, Op, Table, Type
from ...ir.expr import is_reduction, walk
from .regions import Region
from .roms import RomShape, table_words
from .stages import StageTask

# The DSPs in the vendor's float cores, as Vitis HLS configures them by default.
_FLOAT_DSPS = {
    Type.FLOAT32: {Op.ADD: 2, Op.SUB: 2, Op.SUM: 2, Op.MUL: 3},
    Type.FLOAT64: {Op.ADD: 3, Op.SUB: 3, Op.SUM: 3, Op.MUL: 11},
}


def products(region: Region) -> list[Product]:
    """Return the multipliers. Each DSP of a float core is given as one that fills a DSP."""
    found, full_dsp = [], Product(region.planning.dsp, sum(region.planning.dsp))
    for task in _stage_tasks(region):
        paired = {node.args[0]: pairing for node, pairing in task.pairings.items()}
        for node, _, lanes in _operations(task.plan):
            if node.type is not Type.INT:
                cores = -(-lanes // task.pace)  # a slow loop shares them
                found += [full_dsp] * cores * _FLOAT_DSPS[node.type].get(node.op, 0)
            elif pairing := paired.get(node):
                factors = pairing.packed_range(task.ranges), task.ranges[pairing.shared]
                found += [Product.of(*factors)] * pairing.multipliers(task.plan)
            elif node.op is Op.MUL and not any(map(_is_shift, node.args)):
                found += [Product.of(*(task.ranges[arg] for arg in node.args))] * lanes
    return found


def memories(region: Region) -> Iterator[Memory]:
    """Yield the streams' FIFOs, and each stage's rings, accumulators and tables."""
    for each in region.with_inner():
        for channel in each.channels:
            for count in channel.streams.values():
                yield Memory(channel.depth, count * channel.element.bits, True)
    for task in _stage_tasks(region):
        for ring in (tap.ring for tap in task.taps.values() if tap.ring.distance):
            bank = Memory(ring.rows, ring.banks.word * ring.bits, True)
            yield from [bank] * (ring.stored_bits // (bank.depth * bank.width))
        readers: Counter[Table] = Counter()
        for node, plan, lanes in _operations(task.plan):
            if is_reduction(node) and plan.slots > 1:
                bits = region.unit.element(task.partials.get(node, node.type)).bits
                yield from [Memory(plan.slots, bits, True)] * plan.results
            elif node.op is Op.LOOKUP:
                readers[node.table] += lanes
            elif node.op is Op.LOAD and isinstance(table := node.load.source, Table):
                words = table_words(node, table, plan)
                yield from RomShape.of(words, node.type, region.unit.splits_memories).memories
        for table, count in readers.items():
            bits = 8 * RomShape.of(table.data.reshape(-1, 1), table.type, False).scalar.size
            yield Memory(table.data.size, bits, False, count)


def _stage_tasks(region: Region) -> list[StageTask]:
    return [t for each in region.with_inner() for t in each.tasks if isinstance(t, StageTask)]


def _operations(plan: Schedule) -> Iterator[tuple[Expr, Schedule, int]]:
    """Yield each node with the schedule that it runs on, and the number of its copies."""
    stage, epilogue = plan.stage, plan.epilogue if plan.beat < plan.results else plan
    for node in walk(*stage.reductions):
        yield node, plan, plan.all_lanes if is_reduction(node) else _copies(node, plan)
    for node in walk(stage.value, stop=is_reduction):
        if not is_reduction(node):
            yield node, epilogue, min(_copies(node, epilogue), epilogue.results)


def _copies(node: Expr, plan: Schedule) -> int:
    """Lanes that compute the same value share it."""
    return plan.width([axis for axis in plan.stage.domain if axis in node.axes])


def _is_shift(factor: Expr) -> bool:
    return factor.op is Op.CONST and int(abs(factor.number)).bit_count() <= 1
