"""Print a pipelined netlist into a module, clock by clock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from ...device.memories import pieces
from ...hardware.netlist.graph import (
    Accumulator,
    Chain,
    Column,
    ExternalSignal,
    FullAdders,
    LowBits,
    Netlist,
    Operator,
    OperatorCall,
    Timing,
    Wire,
)
from ...hardware.netlist.pipeline import is_registered, is_wiring
from ...ir import Expr, Op
from ...ir.names import identifier
from ...ir.types import bit_width
from .bits import ZERO, Bit, Number, Signal, text
from .module import Module, first_clear, literal, vector
from .operators import (
    adder,
    compared,
    expression,
    full_adders,
    full_adders_function,
    product,
    wiring,
)
from .roms import Roms

_LONGEST_PLAIN_DELAY = 8  # clocks; a longer one is written as one shift register
_ROLES = {Op.ADD: "sum", Op.SUB: "difference", Op.MUL: "product", Op.SELECT: "choice"}


class NetlistPrinter:
    """Ports are signals that the module has already. Call `close` after taking the results."""

    def __init__(
        self,
        module: Module,
        net: Netlist,
        timing: Timing,
        prefix: str = "",
        enable: str | None = None,
        ports: Mapping[str, str] | None = None,
    ) -> None:
        self._module, self._net, self._timing = module, net, timing
        self._prefix, self._enable, self._ports = prefix, enable, ports or {}
        self._roms = Roms(module, prefix)
        self._numbers: dict[Expr, Number] = {}
        self._signals: list[Signal] = []
        self._calls = False
        self._words: dict[tuple[Expr | FullAdders, int], tuple[Bit, ...]] = {}
        self._row_widths: set[int] = set()
        self._copies: dict[Signal, dict[int, Signal]] = {}
        self._logic: dict[int, list[str]] = defaultdict(list)
        self._registers: dict[int, list[tuple[Signal, str]]] = defaultdict(list)
        self._updates: dict[int, list[str]] = defaultdict(list)
        self._columns: dict[tuple[Expr, int, int], list[Expr]] = defaultdict(list)
        for node in timing.reads:
            if isinstance(net.cells.get(node), Column):
                self._columns[self._rom_of(node)].append(node)
        for node in timing.reads:
            if node not in self._numbers:
                self._print(node)

    @property
    def is_clocked(self) -> bool:
        return self._calls or bool(self._registers)

    def at(self, node: Expr, clock: int) -> Number:
        """The node's value, held in registers until `clock`."""
        if node.op is Op.CONST:
            return Number.constant(int(node.number))
        value = self._numbers[node]
        sources = dict.fromkeys(bit.signal for bit in value.bits)
        held = {signal: signal and self._held(signal, clock) for signal in sources}
        bits = tuple(Bit(held[signal], index, inverted) for signal, index, inverted in value.bits)
        return Number(bits, value.signed)

    def close(self) -> None:
        module = self._module
        if self._row_widths:
            module.section("Rows of full adders, as {carries, sums}. They join the adders' LUTs.")
        for width in sorted(self._row_widths):
            module.add(full_adders_function(width))
        for clock in sorted({*self._logic, *self._registers, *self._updates}):
            module.section(f"Clock {clock}")
            for signal, _ in self._registers[clock]:
                module.reg(signal.name, signal.width)
            for line in self._logic[clock]:
                module.add(line)
            loads = [
                f"{signal.name} <= {value};" for signal, value in self._registers[clock] if value
            ]
            module.clocked(loads + self._updates[clock], self._enable)
        self._registers = {clock: found for clock, found in self._registers.items() if found}
        for signal in self._signals:
            module.ignore(*signal.unread())

    def _held(self, signal: Signal, clock: int) -> Signal:
        if clock <= signal.clock:
            return signal
        copies, width = self._copies.setdefault(signal, {signal.clock: signal}), signal.width
        stem, latest = (
            signal.name.removeprefix(self._prefix),
            copies[max(c for c in copies if c <= clock)],
        )
        if (wait := clock - latest.clock) > _LONGEST_PLAIN_DELAY:
            line = self._signal(f"{stem}__line_{clock}", width * wait, clock)
            self._registers[latest.clock].append(
                (line, text((latest.bits() + line.bits())[: line.width]))
            )
            copies[clock] = self._define(stem, width, clock, text(line.bits()[-width:]), False)
        while clock not in copies:
            later = self._signal(f"{stem}__{latest.clock + 1}", width, latest.clock + 1)
            self._registers[latest.clock].append((later, text(latest.bits())))
            latest = copies[later.clock] = later
        return copies[clock]

    def _call(self, operator: Operator, args: Sequence[Number], clock: int) -> Signal:
        name = f"{operator.name}_n{len(self._signals)}"
        result = self._signal(name, bit_width(*operator.range), clock + operator.latency)
        ports = {"clk": "clk", "advance": self._enable or "1'b1", "result": result.name}
        for port, arg, width in zip("ab", args, operator.widths, strict=False):
            ports[port] = text(arg.low(width))
        child = operator_module(operator, self._module.design)
        self._logic[clock].append(f"wire {vector(result.width)}{result.name};")
        self._logic[clock].append(self._module.instance_text(child, f"{result.name}_unit", ports))
        self._calls = True
        return result

    def _signal(self, name: str, width: int, clock: int) -> Signal:
        self._signals.append(Signal(self._prefix + name, width, clock))
        return self._signals[-1]

    def _define(self, role: str, width: int, clock: int, value: str, registered: bool) -> Signal:
        signal = self._signal(f"{role}_n{len(self._signals)}", width, clock + registered)
        if registered:
            self._registers[clock].append((signal, value))
        else:
            self._logic[clock].append(f"wire {vector(width)}{signal.name} = {value};")
        return signal

    def _print(self, node: Expr) -> None:
        if node.op is Op.CONST:
            return
        net, clock, cell = self._net, self._timing.reads[node], self._net.cells.get(node)
        width = net.bits(node)
        if isinstance(cell, Column):
            return self._print_rom(node)
        # Wiring takes its operands as they come, so that only the signals behind it are delayed.
        args = [self.at(arg, -1 if is_wiring(net, node) else clock) for arg in node.args]
        if isinstance(cell, ExternalSignal):
            name = str(node.load.source)
            self._signals.append(Signal(self._ports.get(name, name), width, clock))
            bits = self._signals[-1].bits()
        elif isinstance(cell, LowBits):
            bits = args[0].low(width)
        elif isinstance(cell, Chain):
            bits = self._chain(cell, width, clock)
        elif isinstance(cell, OperatorCall):
            bits = self._call(cell.operator, args, clock).bits()
        elif isinstance(cell, Accumulator) and cell.operator:
            bits = self._accumulate_floats(node, cell, cell.operator).bits()
        elif isinstance(cell, Accumulator):
            bits = self._accumulate(node, cell, args).bits()
        elif is_wiring(net, node):
            bits = wiring(node, args, width)
        else:
            zeros = 0
            if node.op in (Op.ADD, Op.SUB, Op.NEG):
                while zeros < width - 1 and all(arg.low(width)[zeros] == ZERO for arg in args):
                    zeros += 1
                args = [Number(arg.low(width)[zeros:], arg.signed) for arg in args]
            elif node.op is Op.SHR:
                width = max(width, len(args[0].bits))
            value = expression(node, args, width - zeros)
            role = _ROLES.get(node.op, node.op.value)
            signal = self._define(role, width - zeros, clock, value, is_registered(net, node))
            bits = (ZERO,) * zeros + signal.bits()
        self._numbers[node] = Number.holding(net.range(node), bits)

    def _chain(self, chain: Chain, width: int, clock: int) -> tuple[Bit, ...]:
        plain, other = (
            Number(self._gathered(row, clock), False).low(width)
            for row in (chain.plain, chain.other)
        )
        if (start := chain.start) is None:
            return plain
        # On both sides of one more place, a carry in takes neither a LUT nor a second adder.
        carry = tuple(bit for bit in self._gathered([chain.carry], clock) if bit != ZERO)
        value = adder(Op.ADD, carry + plain[start:], carry + other[start:])
        total = self._define("sum", len(carry) + width - start, clock, value, registered=False)
        return plain[:start] + total.bits()[len(carry) :]

    def _gathered(self, wires: Sequence[Wire], clock: int) -> tuple[Bit, ...]:
        def bit(wire: Wire) -> Bit:
            source = wire.source
            if source is None:
                return ZERO
            if (source, clock) not in self._words:
                self._words[source, clock] = self._word(source, clock)
            word = self._words[source, clock]
            place = wire.place + wire.is_carry * len(word) // 2
            return word[place] if place < len(word) else ZERO  # since proved to be narrower

        return tuple(~bit(wire) if wire.inverted else bit(wire) for wire in wires)

    def _word(self, source: Expr | FullAdders, clock: int) -> tuple[Bit, ...]:
        if isinstance(source, Expr):
            return self.at(source, clock).bits
        rows, width = [self._gathered(row, clock) for row in source.rows], len(source.rows[0])
        self._row_widths.add(width)
        return self._define("added", 2 * width, clock, full_adders(rows), registered=False).bits()

    def _rom_of(self, node: Expr) -> tuple[Expr, int, int]:
        cell = self._net.cells[node]
        assert isinstance(cell, Column)
        return node.args[0], self._timing.reads[node], len(cell.values)

    def _print_rom(self, first: Expr) -> None:
        net = self._net
        address, clock, length = self._rom_of(first)
        nodes = self._columns[address, clock, length]
        cells = [cell for node in nodes if isinstance(cell := net.cells[node], Column)]
        widths = [net.bits(node) for node in nodes]
        label, registered = identifier(cells[0].label), is_registered(net, first)
        where = self.at(address, clock).low(max((length - 1).bit_length(), 1))
        columns, split = [cell.values for cell in cells], pieces(length, sum(widths))
        if net.technology.splits_memories and len(split) > 1:
            reads = [
                self._roms.read_piece(label, columns, widths, text(where[: p.address_bits]), p)
                for p in split
            ]
            held = [self._define(label, sum(widths), clock, read, True) for read in reads]
            high = [text([where[piece.address_bits]]) for piece in split[:-1]]
            flags = [self._define("beyond", 1, clock, bit, True) for bit in high]
            value = first_clear(*([text(s.bits()) for s in signals] for signals in (flags, held)))
            bits = self._define(label, sum(widths), clock + 1, value, registered=False).bits()
        else:
            value = self._roms.read(label, columns, widths, text(where), registered)
            bits = self._define(label, sum(widths), clock, value, registered).bits()
        for node, width in zip(nodes, widths, strict=True):
            self._numbers[node], bits = Number.holding(net.range(node), bits), bits[width:]

    def _accumulate(self, node: Expr, cell: Accumulator, args: list[Number]) -> Signal:
        limits, clock = self._net.range(node), self._timing.reads[node]
        width, (term, enable, first) = self._net.bits(node), args[:3]
        total = before = self._define("total", width, clock, "", registered=True)
        targets = [total.name]
        if cell.slots > 1:
            self._logic[clock].append(f"reg {vector(width)}{total.name}_all [0:{cell.slots - 1}];")
            targets.append(f"{total.name}_all[{text(args[3].bits)}]")
            before = self._define("before", width, clock, targets[1], registered=False)
        old, new = Number.holding(limits, before.bits()), Number.holding(limits, term.low(width))
        if cell.op is Op.ADD:
            kept = f"{text(first.bits)} ? {width}'d0 : {text(old.bits)}"
            value = adder(Op.ADD, new.bits, self._define("kept", width, clock, kept, False).bits())
        elif cell.op is Op.MUL:
            both = self._define("product", width, clock, product(old, new, width), False)
            value = f"{text(first.bits)} ? {text(new.bits)} : {text(both.bits())}"
        else:
            better = compared(Op.LT, *((old, new) if cell.op is Op.MAX else (new, old)))
            value = f"{text(first.bits)} || {better} ? {text(new.bits)} : {text(old.bits)}"
        result = text(self._define("next", width, clock, value, registered=False).bits())
        self._updates[clock] += [f"if ({text(enable.bits)}) {to} <= {result};" for to in targets]
        return total

    def _accumulate_floats(self, node: Expr, cell: Accumulator, operator: Operator) -> Signal:
        """The schedule sees to it that no slot is read again before its sum is back."""
        (term, enable, first, *slot), clock = node.args, self._timing.reads[node]
        width, memory = operator.widths[0], f"{self._prefix}totals_n{len(self._signals)}"
        self._logic[clock].append(f"reg {vector(width)}{memory} [0:{cell.slots - 1}];")

        def total(when: int) -> str:
            return f"{memory}[{text(self.at(slot[0], when).bits) if slot else 0}]"

        start = (
            text(self.at(term, clock).low(width))
            if cell.initial is None
            else literal(cell.initial, width)
        )
        choice = f"{text(self.at(first, clock).bits)} ? {start} : {total(clock)}"
        before = Number(self._define("before", width, clock, choice, registered=True).bits(), True)
        result = self._call(operator, [before, self.at(term, clock + 1)], clock + 1)
        due = text(self.at(enable, result.clock).bits)
        self._updates[result.clock].append(
            f"if ({due}) {total(result.clock)} <= {text(result.bits())};"
        )
        return result


@cache
def operator_module(operator: Operator, design: str) -> Module:
    comment = f"IEEE {operator.name.replace('_', ' ')}, with a latency of {operator.latency}."
    module = Module(design, f"{operator.name}_unit", comment)
    module.input("clk")
    module.input("advance")
    for port, width in zip("ab", operator.widths, strict=False):
        module.input(port, width)
    printer, width = (
        NetlistPrinter(module, operator.net, operator.timing, enable="advance"),
        bit_width(*operator.range),
    )
    result = text(printer.at(operator.result, operator.latency).low(width))
    printer.close()
    module.assign(module.output("result", width), result)
    return module
