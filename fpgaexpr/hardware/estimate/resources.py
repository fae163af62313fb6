"""Predicts what a scheduled design takes of one FPGA, before any synthesis.

The factors were fitted to nextpnr's counts for small networks of many kinds.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...device.board import Board
from ...device.fpga import Device
from ...device.memories import Memory, split_memory, vivado_blocks
from ...ir import Expr, Op
from ..netlist.graph import Accumulator, Netlist, Timing
from ..netlist.pipeline import LARGEST_LOGIC_ROM
from ..plan import HardwarePlan
from ..schedule.folded import Folded
from ..schedule.unrolled import Unrolled
from .cost import Cost, Rom, folded_costs, operator_cost, operators, roms, unrolled_costs

LARGEST_SHARED_LOGIC_ROM = 128  # entries, of a table that several lanes read

_ROM_BITS_PER_FLIP_FLOP = 16  # how Yosys prices a ROM in logic
_BLOCK_HANDICAP = 2  # what it adds to the price of blocks
_UNREAD_IN_FLOATS = 0.45  # of an operator's logic: bits that nothing reads, which synthesis trims
_LUTS_PER_PARTIAL_PRODUCT = 2.5  # of a multiplier that gets no DSP


@dataclass(frozen=True)
class ResourceEstimate:
    """A design's parts, whatever the family."""

    logic: float  # six-input LUTs, without the memories
    registers: int
    products: Sequence[tuple[int, int]]  # the widths of the factors, the wider first
    memories: Sequence[Memory]
    flip_flops: float  # the registers that synthesis keeps, and the others outside the memories

    @staticmethod
    def of(hardware: HardwarePlan) -> ResourceEstimate:
        design, memories = hardware.design, []
        if isinstance(design, Unrolled):
            costs, nets = unrolled_costs(design), [(b.net, b.timing) for b in design.blocks]
        else:
            costs = folded_costs(design)
            nets = [(path.net, path.timing) for unit in design.units for path in unit.paths]
            for edge in design.edges:
                bank = Memory(edge.rows, edge.banks.word * edge.stream.bits, True)
                memories += [bank] * (edge.stored_bits // (bank.depth * bank.width))
        floats = sum(operator_cost(each).luts for net in nets for each in operators(*net))
        unread = _UNREAD_IN_FLOATS * floats
        nets = [inner for each in nets for inner in _with_operators(*each)]
        memories += [memory for each in nets for memory in _memories(*each)]
        request = request_memory(_request_bytes(design))
        products = [
            (max(map(net.bits, node.args)), min(map(net.bits, node.args)))
            for net, timing in nets
            for node in timing.reads
            if node.op is Op.MUL
        ]
        cost = sum(costs.values(), Cost())
        logic = cost.luts - cost.memory_luts - unread
        registers = sum(_registers(*each) for each in nets)
        control = 200 + 0.56 * logic * isinstance(design, Folded)
        flip_flops = control + 0.82 * (registers - unread) + 0.65 * sum(map(sum, products))
        return ResourceEstimate(logic, registers, products, [*memories, request], flip_flops)

    def on(self, board: Board) -> dict[str, int]:
        """By the keys of a board's resources, with the link to the host."""
        fabric, hard = board.device, [each for each in self.products if _gets_dsp(*each, board)]
        soft = sum(map(math.prod, self.products)) - sum(map(math.prod, hard))
        placed = [_placed(memory, fabric) for memory in self.memories]
        luts = fabric.link_luts + fabric.per_lut * self.logic + fabric.per_register * self.registers
        in_logic = (m for m, (_, blocks) in zip(self.memories, placed, strict=True) if not blocks)
        flip_flops = self.flip_flops + 2.7 * sum(m.width for m in in_logic if m.writable)
        used = {
            "lut": round(luts + _LUTS_PER_PARTIAL_PRODUCT * soft + sum(n for n, _ in placed)),
            "ff": round(flip_flops),
            "dsp": sum(
                math.ceil(a / fabric.dsp[0]) * math.ceil(b / fabric.dsp[1]) for a, b in hard
            ),
            "ram_blocks": sum(blocks for _, blocks in placed),
        }
        return {key: count for key, count in used.items() if key in board.resources}


def request_memory(frame_bytes: int) -> Memory:
    """The link holds one frame of inputs, with its command and its checksum."""
    return Memory(frame_bytes + 8, 8, True, can_split=False)


def _request_bytes(design: Unrolled | Folded) -> int:
    if isinstance(design, Unrolled):
        ports = (port for each in design.program.inputs for port in design.values[each.name])
        return math.ceil(sum(map(design.wiring.bits, ports)) / 8)
    bits = sum(stream.beat * stream.bits for stream in design.source.writes)
    return design.source.rounds * math.ceil(bits / 8)


def _variety(rom: Rom) -> float:
    """The share of its runs of 16 bits that need a LUT: the others are constant, or repeats."""
    values = np.array([np.frombuffer(column, np.int64) for column in rom.columns])
    values = np.pad(values, [(0, 0), (0, -rom.depth % 16)], "edge").reshape(-1, 16)
    runs = [(values >> bit & 1) @ (1 << np.arange(16)) for bit in range(min(rom.width, 64))]
    return len(np.setdiff1d(runs, [0, 0xFFFF])) / (rom.width * math.ceil(rom.depth / 16))


def _with_operators(net: Netlist, timing: Timing) -> Iterator[tuple[Netlist, Timing]]:
    yield net, timing
    for operator in operators(net, timing):
        yield from _with_operators(operator.net, operator.timing)


def _memories(net: Netlist, timing: Timing) -> Iterator[Memory]:
    for rom, readers in Counter(roms(net, timing)).items():
        yield Memory(rom.depth, rom.width, False, readers, _variety(rom))
    for node in timing.reads:
        if isinstance(cell := net.cells.get(node), Accumulator) and cell.slots > 1:
            yield Memory(cell.slots, net.bits(node), True, can_split=False)


def _registers(net: Netlist, timing: Timing) -> int:
    """Bits that are held for a later clock, outside DSPs, memories and accumulators."""
    last: dict[Expr, int] = {}
    for node, clock in timing.reads.items():
        for arg in node.args:
            last[arg] = max(last.get(arg, 0), clock)
    return sum(
        net.bits(node) * max(clock - timing.ready[node][0], 0)
        for node, clock in last.items()
        if node.op is not Op.CONST
    )


def _gets_dsp(wide: int, narrow: int, board: Board) -> bool:
    factor, product = board.device.narrowest_product
    return board.resources["dsp"] > 0 and narrow >= factor and wide + narrow >= product


def _placed(memory: Memory, fabric: Device) -> tuple[float, int]:
    """LUTs and block RAMs, wherever synthesis finds the memory cheapest."""
    depth, width = memory.depth, memory.width

    def blocks(block_width: int) -> tuple[float, int, int]:
        stacked = math.ceil(depth / fabric.block_depths[block_width])
        count = math.ceil(stacked * width / block_width)
        if memory.writable:
            count = stacked * math.ceil(width / block_width)
        count *= math.ceil(memory.readers / (fabric.block_readers if block_width <= 18 else 1))
        return count * fabric.block_worth + width * (stacked - 1) / 2, count, stacked

    price, count, stacked = min(map(blocks, fabric.block_depths))
    rival, luts = _in_logic(memory, fabric)
    if price + _BLOCK_HANDICAP >= rival:
        return luts * memory.readers, 0
    if fabric.rounds_depth:
        depths = [p.depth for p in split_memory(depth, width)] if memory.can_split else [depth]
        copies = math.ceil(memory.readers / (fabric.block_readers if width <= 18 else 1))
        count, stacked = copies * sum(vivado_blocks(rows, width) for rows in depths), len(depths)
    return _choosing(width * memory.readers, stacked, fabric), count


def _in_logic(memory: Memory, fabric: Device) -> tuple[float, float]:
    """The price of doing without blocks (0 or infinite if there is no choice), and the LUTs."""
    depth, width = memory.depth, memory.width
    slices = math.ceil(depth / (1 << fabric.lut_inputs))
    if not memory.writable:
        price = depth * width / _ROM_BITS_PER_FLIP_FLOP * (depth > LARGEST_LOGIC_ROM)
        if memory.readers > 1:
            price = math.inf if depth > LARGEST_SHARED_LOGIC_ROM else 0
        return price, memory.variety * width * slices + _choosing(width, slices, fabric)
    if not fabric.lut_ram_luts:
        return depth * width, depth * (width + 1) + _choosing(width, depth, fabric)
    nibbles = slices * math.ceil(width / 4)
    price = nibbles * (1 << fabric.lut_inputs) / 4 + width * (slices - 1) / 2
    price = math.inf if depth > (fabric.deepest_lut_ram or depth) else price
    return price, nibbles * fabric.lut_ram_luts + _choosing(width, slices, fabric)


def _choosing(width: int, choices: int, fabric: Device) -> float:
    """The LUTs of a multiplexer."""
    return width * (choices - 1) * (0.7 if fabric.lut_inputs == 4 else 0.33)
