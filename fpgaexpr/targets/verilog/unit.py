"""The module of one folded stage: buffers, loops, lanes, accumulators and finish."""

from __future__ import annotations

from ...hardware.netlist.graph import ExternalSignal
from ...hardware.schedule.datapath import Datapath
from ...hardware.schedule.folded import FoldedStage
from ...ir import Affine
from ...ir.types import bit_width
from .actors import can_step, delayed, drive_claim, open_actor
from .bits import text
from .datapath import NetlistPrinter
from .loops import Loops
from .module import Module, all_of, joined, literal, part
from .shell import Layers


def unit_module(unit: FoldedStage, layers: Layers) -> Module:
    stage, stream, (path, *finish) = unit.task.stage, unit.stream, unit.paths
    module = layers.module(stage, stage.name, f"Schedule: {unit.plan}")
    loops = open_actor(module, unit.actor)
    module.section("A round starts when its operands are there and its results will have room.")
    module.assign(loops.step, all_of(can_step(unit.actor, loops)))
    valid = delayed(module, "under_way", drive_claim(module, stream, loops), path.latency)
    _operands(module, unit, loops)
    printer = _printer(path, loops, {"step": "stepping"})
    if finish:
        sums = [printer.at(node, path.latency) for node in path.results]
        path, wanted = finish[0], _ports(finish[0])
        widths = {n: wanted[f"sum_{n}"] for n in range(len(sums)) if f"sum_{n}" in wanted}
        values = {f"sum_{n}": (bits, text(sums[n].low(bits))) for n, bits in widths.items()}
        printer.close()
        loops = _hand_over(module, unit, valid, values)
        valid = delayed(module, "finishing", loops.step, path.latency)
        printer = _printer(path, loops, {})
    if stream.short_beat:
        ends = _ends_row(unit, loops)
        module.assign(f"{stream.name}_short", delayed(module, "ending_row", ends, path.latency))
    results = [printer.at(node, path.latency) for node in path.results]
    data = joined(text(result.low(stream.bits)) for result in results)
    printer.close()
    module.section("Results")
    module.assign(f"{stream.name}_valid", valid)
    module.assign(f"{stream.name}_data", data)
    return module


def _ports(path: Datapath) -> dict[str, int]:
    leaves = (n for n in path.timing.reads if isinstance(path.net.cells.get(n), ExternalSignal))
    return {str(node.load.source): path.net.bits(node) for node in leaves}


def _operands(module: Module, unit: FoldedStage, loops: Loops) -> None:
    wanted = _ports(unit.paths[0])
    for edge in unit.actor.reads:
        bits = edge.stream.bits
        for n in range(len(edge.taps[0])):
            tap = part(f"{edge.name}_all", n * bits, bits)
            if f"{edge.name}_{n}" in wanted:
                module.wire(f"{edge.name}_{n}", bits, tap)
            else:
                module.ignore(tap)
    if "first" in wanted:
        module.wire("stepping", 1, all_of([loops.step, *map(loops.last, unit.plan.waiting)]))
        module.wire("first", 1, loops.all_first(unit.plan.reduce_loops))
    if "fresh" in wanted:
        module.update(module.reg("fresh", 1), "1'b1", "1'b0", f"step && {loops.all_last()}")


def _printer(path: Datapath, loops: Loops, ports: dict[str, str]) -> NetlistPrinter:
    counters = {Affine.of(loop): loops.counter(loop) for loop in loops.axes}
    for value, name in path.counts.items():
        width = bit_width(value.low, value.high)
        ports[name] = counters.get(value) or loops.follow(loops.prefix + name, value, width)
    return NetlistPrinter(loops.module, path.net, path.timing, loops.prefix, ports=ports)


def _ends_row(unit: FoldedStage, finish: Loops) -> str:
    """Whether the finish is at the end of the ragged output axis."""
    axes = unit.task.stage.axes
    return finish.all_last(unit.plan.finish.loops_of(axes[axes.index(unit.plan.ragged_output) :]))


def _hand_over(
    module: Module, unit: FoldedStage, done: str, sums: dict[str, tuple[int, str]]
) -> Loops:
    """Pass finished sums to the finish, in several turns if it has fewer lanes."""
    plan, finish = unit.plan, unit.paths[1].plan
    loops, turns = Loops(module, finish.loops, "finish_"), plan.results // plan.beat
    module.section(f"The finish takes {plan.beat} of the {plan.results} results a clock.")
    loops.declare()
    if turns == 1:
        module.wire(loops.step, value=done)
        for name, (bits, value) in sums.items():
            module.wire(name, bits, value)
    else:
        loads = [f"{module.reg(name, bits)} <= {value};" for name, (bits, value) in sums.items()]
        module.clocked(loads, done)
        bits = bit_width(0, turns - 1)
        ends = f"{module.reg('turn', bits)} == {literal(turns - 1, bits)}"
        if plan.ragged_output:
            ends += f" || ({_ends_row(unit, loops)})"
        module.wire("last_turn", value=ends)
        module.update(module.reg(loops.step), "1'b0", f"{done} || ({loops.step} && !last_turn)")
        following = f"last_turn ? {literal(0, bits)} : turn + {literal(1, bits)}"
        module.update("turn", literal(0, bits), following, loops.step)
    loops.drive()
    return loops
