"""The memories of a ring buffer, and its read side.

The ring is interleaved over banks, so that the words of a window can all be read in one clock. The
read pointer is the position of the window's base, as a row and a phase. The phase says which bank
the base is in, in units of `banks.stride`. It decides which row each bank must read, and how the
banks' outputs are rotated to reach the taps. Where there is only one phase, that logic is left out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ...device.fpga import DEEPEST_LOGIC_ROM
from ...device.memories import split_memory
from ...hardware.schedule.edges import Edge
from ...hardware.schedule.loops import loop_steps
from ...ir.affine import row_major
from ...ir.domain import positions
from ...ir.types import bit_width
from .loops import LoopNest
from .module import Module, WritePort
from .roms import Roms, select_piece
from .signals import Expression, Operand, Signal, all_of, concat, first_match, mux, sized

Pointer = dict[str, Signal]  # has a "row", and a "phase" if there are several


class RingBuffer:
    """The builder of an edge's banks and read pointer, which follows the reader's `loops`."""

    def __init__(self, module: Module, edge: Edge, loops: LoopNest) -> None:
        self._module, self._edge, self._loops = module, edge, loops
        self._read_enable = loops.step if edge.direct else None
        self._pointer_bits = {"row": bit_width(0, edge.rows - 1)}
        if edge.banks.phases > 1:
            self._pointer_bits["phase"] = bit_width(0, edge.banks.phases - 1)

    def build(self, writes: Mapping[int, WritePort]) -> Expression:
        """Build the banks behind the given write ports, and return the taps side by side."""
        module, banks = self._module, self._edge.banks
        pointer = self._read_pointer()
        module.section("Each bank holds at most one of the words that a round reads.")
        addresses: dict[tuple[int | None, ...], Signal] = {}
        outputs = {}
        for n, copy in enumerate(banks.copies):
            for bank in banks.used(copy):
                offsets = self._row_offsets(copy, bank)
                if offsets not in addresses:
                    name = f"read_row_{len(addresses)}"
                    addresses[offsets] = self._read_address(name, pointer, offsets)
                name = f"bank_{bank}_copy_{n}" if n else f"bank_{bank}"
                outputs[n, bank] = self._bank(name, writes[bank], addresses[offsets])

        phase = pointer.get("phase")
        if phase is not None:
            module.section("Turn the banks to face the taps.")
            # The phase keeps pace with the address register and the RAM's output register.
            phase = module.delay("phase_read", module.delay("phase_addressed", phase))
        words: dict[int, Signal] = {}
        for n, copy in enumerate(banks.copies):
            for word in copy:
                shifts = range(0, banks.count, banks.stride)
                sources = [outputs[n, (word + shift) % banks.count] for shift in shifts]
                if phase is None:
                    words[word] = sources[0]
                else:
                    words[word] = module.registered_mux(f"word_{len(words)}", phase, sources)
        return self._select_taps(words)

    def _distance(self, elements: int) -> dict[str, int]:
        """Convert a distance in elements to the rows and phases that a pointer moves by."""
        banks = self._edge.banks
        rows, words = divmod(elements // banks.word, banks.count)
        return {"row": rows % self._edge.rows, "phase": words // banks.stride}

    def _read_pointer(self) -> Pointer:
        """Build the pointer that follows the window's base, moved on by any index tables."""
        module, window = self._module, self._edge.window
        module.section("The read pointer follows the window's base.")
        steps = loop_steps(window.base, window.loops)
        steps[0] += window.size  # when the loops start again, they do so on the next frame
        pointer, move = {}, {}
        for part, bits in self._pointer_bits.items():
            pointer[part] = module.register(f"base_{part}", bits, reset=0)
            move[part] = self._loops.select([self._distance(step)[part] for step in steps])
        for part, moved in self._advance("next", pointer, move).items():
            module.update(pointer[part], moved, self._loops.step)
        roms = Roms(module)
        for n in range(len(window.jumps)):
            pointer = self._add_jump(n, pointer, roms)
        return pointer

    def _add_jump(self, n: int, pointer: Pointer, roms: Roms) -> Pointer:
        """Return the pointer a clock later, moved by the current entry of index table `n`."""
        module, (jump, stride) = self._module, self._edge.window.jumps[n]
        loops = [loop for loop in self._loops.axes if loop in jump.axes]
        moves = [self._distance(int(at) * stride) for at in positions(jump, loops).flat]
        address = self._loops.follow(f"jump_{n}_at", row_major(loops), bit_width(0, len(moves) - 1))
        for clock in range(n):  # each earlier jump has delayed the pointer by a clock
            address = module.delay(f"jump_{n}_at_{clock}", address)
        columns = [np.array([move[part] for move in moves]) for part in pointer]
        widths = [signal.width for signal in pointer.values()]
        read = roms.read(f"jump_{n}", columns, widths, address, len(moves) > DEEPEST_LOGIC_ROM)
        entry = module.delay(f"jump_{n}", read)
        held = {part: module.delay(f"before_jump_{n}_{part}", pointer[part]) for part in pointer}
        move = {"row": entry[: widths[0]]}
        if "phase" in pointer:
            move["phase"] = entry[widths[0] :]
        return self._advance(f"after_jump_{n}", held, move)

    def _advance(self, name: str, pointer: Pointer, move: Mapping[str, Operand]) -> Pointer:
        """Return `pointer + move` round the ring. A phase that wraps carries into the row."""
        if "phase" not in pointer:
            return {"row": self._add_rows(f"{name}_row", pointer["row"], move["row"])}
        phases = self._edge.banks.phases
        phase, carry = self._add_modulo(f"{name}_phase", phases, pointer["phase"], move["phase"])
        row = self._add_rows(f"{name}_row", pointer["row"], move["row"], carry)
        return {"row": row, "phase": phase}

    def _add_rows(self, name: str, row: Signal, move: Operand, *carry: Expression) -> Signal:
        """Declare the row that lies `move` rows, and any carry, further round the ring."""
        total, wraps = self._add_modulo(name, self._edge.rows, row, move, *carry)
        if self._edge.rows == 1 << row.width:
            self._module.ignore(wraps)
        return total

    def _add_modulo(
        self, name: str, modulus: int, a: Signal, b: Operand, *carry: Expression
    ) -> tuple[Signal, Expression]:
        """Declare `(a + b + carry) % modulus`, and return it with the flag that the sum wrapped.

        Both terms are below the modulus, so subtracting it once is enough.
        """
        module, bits = self._module, a.width
        terms = [term.extend(bits + 1) for term in (a, sized(b, bits), *carry)]
        total = module.define(f"{name}_sum", sum(terms[1:], terms[0]))
        if modulus == 1 << bits:
            return module.define(name, total[:bits]), total[-1]
        excess = module.define(f"{name}_over", total - modulus)
        is_negative = excess[-1]
        return module.define(name, mux(is_negative, total[:bits], excess[:bits])), ~is_negative

    def _row_offsets(self, copy: Sequence[int], bank: int) -> tuple[int | None, ...]:
        """Return, for each phase, how many rows beyond the pointer a bank is read.

        `copy` lists the window's words that this set of banks supplies. The offset is None in a
        phase in which none of them is in this bank.
        """
        banks, rows = self._edge.banks, self._edge.rows
        by_bank = {word % banks.count: word for word in copy}
        offsets = []
        for shift in range(0, banks.count, banks.stride):
            word = by_bank.get((bank - shift) % banks.count)
            offsets.append(None if word is None else (word + shift) // banks.count % rows)
        return tuple(offsets)

    def _read_address(self, name: str, pointer: Pointer, offsets: Sequence[int | None]) -> Signal:
        """Build a bank's read address: the pointer's row plus the offset for the current phase."""
        row = pointer["row"]
        commonest = max((offset for offset in offsets if offset is not None), key=offsets.count)
        exceptions = [
            (pointer["phase"] == phase, offset)
            for phase, offset in enumerate(offsets)
            if offset is not None and offset != commonest
        ]
        if exceptions or commonest:
            offset = first_match(reversed(exceptions), commonest)
            move = self._module.define(f"{name}_move", offset, row.width)
            row = self._add_rows(f"{name}_next", row, move)
        return row if self._edge.direct else self._module.delay(name, row)

    def _bank(self, name: str, write: WritePort, address: Signal) -> Signal:
        """Build one bank, as one RAM or as several `pieces`, and return the word that it reads.

        A word that is read while it is written is never one that a lane uses, as `ram` requires.
        """
        module, enable = self._module, self._read_enable
        split = split_memory(self._edge.rows, write.data.width)
        if not self._edge.is_split or len(split) == 1:
            return module.ram(name, self._edge.rows, write, address, enable)
        row = module.define(f"{name}_write_row", write.address)
        outputs = []
        for n, piece in enumerate(split):
            bits = piece.address_bits
            beyond_earlier = [row[earlier.address_bits] for earlier in split[:n]]
            port = WritePort(
                all_of([write.enable, *beyond_earlier, ~row[bits]]), row[:bits], write.data
            )
            ram_name = f"{name}_from_{piece.start}"
            outputs.append(module.ram(ram_name, piece.depth, port, address[:bits], enable))
        high_bits = concat(address[piece.address_bits] for piece in split[:-1])
        beyond = module.delay(f"{name}_beyond", high_bits, enable)
        return module.define(f"{name}_read", select_piece(beyond.split(1), outputs))

    def _select_taps(self, words: Mapping[int, Signal]) -> Expression:
        """Return the elements that the lanes read, from the words by their offset in the window."""
        elements = {
            offset * self._edge.banks.word + n: element
            for offset, word in words.items()
            for n, element in enumerate(word.split(self._edge.stream.bits))
        }
        taps = concat([elements.pop(offset) for offset in self._edge.taps[0]])
        self._module.ignore(*elements.values())
        return taps
