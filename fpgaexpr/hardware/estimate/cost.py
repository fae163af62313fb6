"""The resources of a scheduled design, before any synthesis. LUT counts are estimates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache

import numpy as np

from ...ir import Expr, Op, Program, Type
from ...ir.expr import COMPARISONS
from ...ir.types import bit_width
from ..netlist.graph import Accumulator, Chain, Column, Netlist, Operator, OperatorCall, Timing
from ..netlist.pipeline import is_wiring, trailing_zeros
from ..schedule.edges import Edge
from ..schedule.folded import Folded
from ..schedule.rates import Actor
from ..schedule.unrolled import Unrolled

_LUT_BITS, _BLOCK_RAM_FROM, _BLOCK_RAM_WIDTH = 64, 8192, 36


@dataclass(frozen=True)
class Cost:
    multipliers: int = 0  # multiply-accumulate lanes, however they are built
    other_multipliers: int = 0
    dsps: int = 0  # products that are left to synthesis; a packed pair is one
    buffer_bits: int = 0
    rom_bits: int = 0
    luts: float = 0.0
    memory_luts: float = 0.0  # those among them that are, or choose between, small memories

    def __add__(self, other: Cost) -> Cost:
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def unrolled_costs(design: Unrolled) -> dict[str, Cost]:
    """Return the cost of each stage, by its name."""
    costs: dict[str, Cost] = {}
    for block in design.blocks:
        own = Cost(block.stage.multiply_accumulates) + _netlist(block.net, block.timing)
        costs[block.stage.name] = costs.get(block.stage.name, Cost()) + own
    signals = [s for output in design.program.outputs for s in design.values[output.source]]
    return {
        **_counted_once(costs, design.program),
        "ports": Cost(luts=sum(map(design.wiring.bits, signals)) + 4),
    }


def folded_costs(design: Folded) -> dict[str, Cost]:
    costs = {}
    for unit in design.units:
        stage = unit.task.stage
        cost = Cost(unit.plan.multipliers) + _control(unit.actor)
        for path in unit.paths:
            counts = sum(bit_width(value.low, value.high) for value in path.counts)
            cost += _netlist(path.net, path.timing) + Cost(luts=counts / 2 + len(path.plan.loops))
        costs[stage.name] = cost
    return {
        **_counted_once(costs, design.flow.program),
        "ports": _control(design.source) + _control(design.sink),
    }


def _counted_once(costs: dict[str, Cost], program: Program) -> dict[str, Cost]:
    """A float lane's multiplier is an operator like any other, and was counted with those too."""
    floats = {s.name for s in program.stages() if any(n.type is not Type.INT for n in s.reductions)}
    return {
        name: replace(cost, other_multipliers=max(cost.other_multipliers - cost.multipliers, 0))
        if name in floats
        else cost
        for name, cost in costs.items()
    }


def _control(actor: Actor) -> Cost:
    return sum(map(_buffer, actor.reads), Cost(luts=3 + 2 * len(actor.loops)))


def _buffer(edge: Edge) -> Cost:
    banks, count_bits = edge.banks, bit_width(-1, edge.window.size + edge.depth)
    row_bits, word_bits = bit_width(0, edge.rows - 1), banks.word * edge.stream.bits
    luts = 2.2 * count_bits + 2.5 * row_bits + 3 * len(edge.window.loops)
    if banks.phases > 1:
        words = sum(map(len, banks.copies))
        luts += 2 * row_bits * banks.count + words * word_bits * -(-(banks.phases - 1) // 3)
    distributed = edge.rows > _LUT_BITS and edge.rows * word_bits < _BLOCK_RAM_FROM // 2
    choosing = edge.stored_bits / _LUT_BITS / 2 * distributed
    return Cost(buffer_bits=edge.stored_bits, luts=luts + choosing, memory_luts=choosing)


@dataclass(frozen=True)
class Rom:
    depth: int
    width: int = 0
    columns: tuple[bytes, ...] = ()


def roms(net: Netlist, timing: Timing) -> list[Rom]:
    """One for each address. Equal ones are written as one, with several readers."""
    found: dict[tuple[Expr, int], Rom] = {}
    for node in timing.reads:
        if isinstance(cell := net.cells.get(node), Column):
            rom = found.get(key := (node.args[0], len(cell.values)), Rom(len(cell.values)))
            columns = (*rom.columns, np.asarray(cell.values, np.int64).tobytes())
            found[key] = Rom(rom.depth, rom.width + net.bits(node), columns)
    return list(found.values())


def operators(net: Netlist, timing: Timing) -> list[Operator]:
    """One for each use."""
    cells = map(net.cells.get, timing.reads)
    return [c.operator for c in cells if isinstance(c, OperatorCall | Accumulator) and c.operator]


def _rom_luts(shapes: Sequence[tuple[int, int]]) -> float:
    """Synthesis leaves a ROM in logic where it would fill too little of its block RAMs."""
    luts = 0.0
    for depth, width in shapes:
        if depth * width < _BLOCK_RAM_FROM * -(-width // _BLOCK_RAM_WIDTH):
            luts += width * max(1.25 * depth / _LUT_BITS, 0.5 if depth <= 4 else 0.9)
        else:
            luts += width * (depth // 2048)  # to choose between its blocks
    return luts


def _netlist(net: Netlist, timing: Timing) -> Cost:
    products = [node for node in timing.reads if node.op is Op.MUL]
    shapes = [(rom.depth, rom.width) for rom in roms(net, timing)]
    rom_luts = _rom_luts(shapes)
    return sum(map(operator_cost, operators(net, timing)), Cost()) + Cost(
        other_multipliers=len(net.rescalers.intersection(products)),
        dsps=len(products),
        rom_bits=sum(depth * width for depth, width in shapes),
        luts=sum(_luts(net, node) for node in timing.reads) + rom_luts,
        memory_luts=rom_luts,
    )


@cache
def operator_cost(operator: Operator) -> Cost:
    cost = _netlist(operator.net, operator.timing)
    return cost if cost.dsps == 0 else replace(cost, other_multipliers=_float_products(operator))


def _float_products(operator: Operator) -> int:
    inner = operators(operator.net, operator.timing)
    return sum(operator_cost(each).other_multipliers for each in inner) if inner else 1


def _luts(net: Netlist, node: Expr) -> float:
    if is_wiring(net, node) or node.op is Op.MUL:
        return 0
    cell, bits = net.cells.get(node), net.bits(node)
    variables = [arg for arg in node.args if arg.op is not Op.CONST]
    widths = [net.bits(arg) for arg in variables]
    if isinstance(cell, Column | OperatorCall):
        return 0
    if isinstance(cell, Chain):
        return cell.luts
    if isinstance(cell, Accumulator):
        return bits * (1.1 if cell.op is Op.ADD else 1.5)
    if node.op in (Op.ADD, Op.SUB, Op.NEG):
        if len(variables) == 1:
            return bits / 2 if node.op is Op.ADD else bits
        if min(widths) == 1 and node.op is Op.ADD:
            return 1  # a carry into the chain
        signed = any(net.range(arg)[0] < 0 for arg in variables) or node.op is Op.SUB
        return max((max if signed else min)(widths) - max(map(trailing_zeros, variables)), 0)
    if node.op in COMPARISONS:
        return max(widths) / (5 if len(variables) == 1 else 2)
    if node.op in (Op.MIN, Op.MAX):
        return 1.5 * bits if len(variables) == 2 else bits * (node.op is Op.MIN) + 1
    if node.op in (Op.SHL, Op.SHR):
        return bits * (widths[-1] + 1) / 2
    if node.op is Op.SELECT:
        return bits * (0.4 if len(variables) == 3 else 0.6)
    return max(bits, *widths)
