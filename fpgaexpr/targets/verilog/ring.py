"""The memories of a buffer: a ring of banks, read at a window's taps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...device.memories import pieces
from ...hardware.netlist.pipeline import LARGEST_LOGIC_ROM
from ...hardware.schedule.edges import Edge
from ...hardware.schedule.loops import loop_steps
from ...ir.affine import row_major
from ...ir.domain import positions
from ...ir.types import bit_width
from .loops import Loops
from .module import Module, all_of, first_clear, joined, literal, part, vector
from .ring_writer import Write, bank_writes
from .roms import Roms

Pointer = tuple[str, str]  # a row, and the phase within it


@dataclass(frozen=True)
class Ring:
    """Takes `write` and `word`, and drives the port `taps`."""

    module: Module
    edge: Edge
    loops: Loops

    @property
    def _row_bits(self) -> int:
        return bit_width(0, self.edge.rows - 1)

    @property
    def _phase_bits(self) -> int:
        return bit_width(0, self.edge.banks.phases - 1)

    @property
    def _word_bits(self) -> int:
        return self.edge.banks.word * self.edge.stream.bits

    def build(self) -> None:
        module, banks = self.module, self.edge.banks
        writes = bank_writes(module, self.edge)
        row, phase = self._read_pointer()
        module.section("Each bank holds at most one of the words that a round reads.")
        addresses: dict[tuple[int | None, ...], str] = {}
        outputs: dict[tuple[int, int], str] = {}
        for n, copy in enumerate(banks.copies):
            for bank in banks.used(copy):
                moves = self._row_moves(copy, bank)
                if moves not in addresses:
                    addresses[moves] = self._address(
                        f"read_row_{len(addresses)}", row, phase, moves
                    )
                name = f"bank_{bank}" + f"_copy_{n}" * bool(n)
                outputs[n, bank] = self._bank(name, writes[bank], addresses[moves])
        if banks.phases > 1:
            module.section("Turn the banks to face the taps.")
            for later in ("phase_addressed", "phase_read"):
                module.clocked([f"{module.reg(later, self._phase_bits)} <= {phase};"])
                phase = later
        words: dict[int, str] = {}
        for n, copy in enumerate(banks.copies):
            for word in copy:
                seen = [
                    outputs[n, (word + p * banks.stride) % banks.count] for p in range(banks.phases)
                ]
                words[word] = self._rotated(f"word_{len(words)}", phase, seen)
        self._drive_taps(words)

    def _split(self, elements: int) -> tuple[int, int]:
        """A distance as rows and phases."""
        banks = self.edge.banks
        rows, words = divmod(elements // banks.word, banks.count)
        return rows % self.edge.rows, words // banks.stride

    def _read_pointer(self) -> Pointer:
        module, window = self.module, self.edge.window
        module.section("The read pointer follows the window's base.")
        steps = loop_steps(window.base, window.loops)
        steps[0] += window.size
        rows, phases = zip(*map(self._split, steps), strict=True)
        move = (
            self.loops.choice([literal(n, self._row_bits) for n in rows]),
            self.loops.choice([literal(n, self._phase_bits) for n in phases]),
        )
        pointer = self._pointer("base")
        moved = self._moved("next", pointer, move)
        for name, value, bits in zip(pointer, moved, self._widths, strict=False):
            module.update(name, literal(0, bits), value, "step")
        roms = Roms(module)
        for n in range(len(window.jumps)):
            pointer = self._jumped(n, pointer, roms)
        return pointer

    @property
    def _widths(self) -> list[int]:
        return [self._row_bits] + [self._phase_bits] * (self.edge.banks.phases > 1)

    def _pointer(self, name: str) -> Pointer:
        pointer = f"{name}_row", f"{name}_phase"
        for signal, bits in zip(pointer, self._widths, strict=False):
            self.module.reg(signal, bits)
        return pointer

    def _jumped(self, n: int, pointer: Pointer, roms: Roms) -> Pointer:
        """The pointer a clock later, moved by what an index table says."""
        module, (jump, stride) = self.module, self.edge.window.jumps[n]
        loops = [loop for loop in self.edge.window.loops if loop in jump.axes]
        moves = [self._split(int(at) * stride) for at in positions(jump, loops).flat]
        bits, columns = bit_width(0, len(moves) - 1), list(np.array(moves).T[: len(self._widths)])
        address = self.loops.follow(f"jump_{n}_at", row_major(loops), bits)
        for wait in range(n):
            module.clocked([f"{module.reg(f'jump_{n}_at_{wait}', bits)} <= {address};"])
            address = f"jump_{n}_at_{wait}"
        move = roms.read(
            f"jump_{n}", columns, self._widths, address, len(moves) > LARGEST_LOGIC_ROM
        )
        name, held = module.reg(f"jump_{n}", sum(self._widths)), self._pointer(f"before_jump_{n}")
        pairs = list(zip(held, pointer, strict=True))[: len(self._widths)]
        module.clocked([f"{name} <= {move};", *(f"{to} <= {value};" for to, value in pairs)])
        parts = part(name, 0, self._row_bits), part(name, self._row_bits, self._phase_bits)
        return self._moved(f"after_jump_{n}", held, parts)

    def _moved(self, name: str, pointer: Pointer, move: Pointer) -> Pointer:
        phases, carry = self.edge.banks.phases, None
        if phases > 1:
            carry = self._modular(f"{name}_phase", pointer[1], move[1], phases, None, carries=True)
        self._modular(f"{name}_row", pointer[0], move[0], self.edge.rows, carry)
        return f"{name}_row", f"{name}_phase"

    def _modular(
        self, name: str, a: str, b: str, modulus: int, carry: str | None, carries: bool = False
    ) -> str:
        """Declare `name` as `(a + b + carry) % modulus`, and return whether it went round."""
        module, bits = self.module, bit_width(0, modulus - 1)
        total = f"{{1'b0, {a}}} + {{1'b0, {b}}}" + (f" + {{{bits}'d0, {carry}}}" if carry else "")
        total = module.wire(f"{name}_sum", bits + 1, total)
        if modulus == 1 << bits:
            module.wire(name, bits, part(total, 0, bits))
            module.ignore(*[f"{total}[{bits}]"] * (not carries))
            return f"{total}[{bits}]"
        over = module.wire(f"{name}_over", bits + 1, f"{total} - {literal(modulus, bits + 1)}")
        module.wire(name, bits, f"{over}[{bits}] ? {part(total, 0, bits)} : {part(over, 0, bits)}")
        return f"!{over}[{bits}]"

    def _row_moves(self, copy: Sequence[int], bank: int) -> tuple[int | None, ...]:
        """For each phase, how many rows beyond the pointer the bank is read, if it is read."""
        banks = self.edge.banks
        by_bank = {word % banks.count: word for word in copy}
        shifts = range(0, banks.count, banks.stride)
        words = [(shift, by_bank.get((bank - shift) % banks.count)) for shift in shifts]
        return tuple(w if w is None else (w + s) // banks.count % self.edge.rows for s, w in words)

    def _address(self, name: str, row: str, phase: str, moves: Sequence[int | None]) -> str:
        module, bits = self.module, self._row_bits
        usual = max((move for move in moves if move is not None), key=moves.count)
        move = literal(usual, bits)
        for n, other in enumerate(moves):
            if other not in (None, usual):
                here = f"{phase} == {literal(n, self._phase_bits)}"
                move = f"{here} ? {literal(other or 0, bits)} : {move}"
        if move != literal(0, bits):
            self._modular(
                f"{name}_next", row, module.wire(f"{name}_move", bits, move), self.edge.rows, None
            )
            row = f"{name}_next"
        if self.edge.direct:
            return row
        module.clocked([f"{module.reg(name, bits)} <= {row};"])
        return name

    def _bank(self, name: str, write: Write, address: str) -> str:
        module, split = self.module, pieces(self.edge.rows, self._word_bits)
        if not self.edge.is_split or len(split) == 1:
            return self._memory(name, self.edge.rows, write, address)
        row = module.wire(f"{name}_write_row", self._row_bits, write.row)
        outputs, earlier = [], [write.enable]
        for piece in split:
            beyond = f"{row}[{piece.address_bits}]"
            low, read = (part(signal, 0, piece.address_bits) for signal in (row, address))
            own = Write(all_of([*earlier, f"!{beyond}"]), low, write.word)
            outputs.append(self._memory(f"{name}_from_{piece.start}", piece.depth, own, read))
            earlier.append(beyond)
        high = joined(f"{address}[{piece.address_bits}]" for piece in split[:-1])
        flags = module.reg(f"{name}_beyond", len(split) - 1)
        module.clocked([f"{self._when_read}{flags} <= {high};"])
        bits = [f"{flags}[{n}]" for n in range(len(split) - 1)]
        return module.wire(f"{name}_read", self._word_bits, first_clear(bits, outputs))

    @property
    def _when_read(self) -> str:
        return "if (step) " * self.edge.direct

    def _memory(self, name: str, rows: int, write: Write, address: str) -> str:
        module, bits = self.module, self._word_bits
        # A word that is read while it is written is never one that a lane uses.
        module.add(f"(* no_rw_check *) reg {vector(bits)}{name} [0:{rows - 1}];")
        output = module.reg(f"{name}_read", bits)
        stored = f"if ({write.enable}) {name}[{write.row}] <= {write.word};"
        module.clocked([stored, f"{self._when_read}{output} <= {name}[{address}];"])
        return output

    def _rotated(self, name: str, phase: str, seen: Sequence[str]) -> str:
        if len(seen) == 1:
            return seen[0]
        cases = [
            f"  {literal(n, self._phase_bits)}: {name} <= {bank};" for n, bank in enumerate(seen)
        ]
        cases[-1] = f"  default: {name} <= {seen[-1]};"
        self.module.reg(name, self._word_bits)
        self.module.clocked([f"case ({phase})", *cases, "endcase"])
        return name

    def _drive_taps(self, words: dict[int, str]) -> None:
        size, bits, offsets = self.edge.banks.word, self.edge.stream.bits, self.edge.taps[0]

        def element(offset: int) -> str:
            word = words[offset // size]
            return word if size == 1 else part(word, offset % size * bits, bits)

        self.module.assign("taps", joined(map(element, offsets)))
        read = set(offsets)
        every = (word * size + n for word in words for n in range(size))
        self.module.ignore(*(element(offset) for offset in every if offset not in read))
