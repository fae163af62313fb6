"""The dot product for RV32IM, whose 31 registers hold a large tile."""

from __future__ import annotations

from collections.abc import Sequence

from ...plan.nest import Dot
from .assembler import Batching, Cursor

# a0 and a1 are the cursors, and a2 is scratch. The caller's registers come last.
_FREE = [*(f"a{n}" for n in range(3, 8)), *(f"t{n}" for n in range(7))]
_SAVED = ["ra", *(f"s{n}" for n in range(12))]
_BRANCH_REACH = 900  # instructions, within the 4 kB of a conditional branch


class Rv32(Batching):
    """The integer kernel for RV32IM, which takes one product at a time."""

    products_in_a_loop = 160

    def __init__(self, dot: Dot) -> None:
        super().__init__(dot)
        offsets = range(-2048, 2048)
        self.x, self.w = Cursor("a0", offsets), Cursor("a1", offsets)
        count = dot.pixels * dot.lanes
        used = [*_FREE, *_SAVED][: count + dot.pixels + 1]
        self.accumulators, self.spare = used[:count], used[count:]
        self.weight_bytes = dot.kernel.weight.size
        self._saved = {r: self.frame + 4 * i for i, r in enumerate(used[len(_FREE) :])}
        self.frame = -(-(self.frame + 4 * len(self._saved)) // 16) * 16  # as the ABI asks

    def enter(self) -> None:
        self.emit(f"addi sp, sp, -{self.frame}", "sw a2, 0(sp)")
        self.emit(*(f"sw {register}, {slot}(sp)" for register, slot in self._saved.items()))

    def leave(self) -> None:
        self.emit(*(f"lw {register}, {slot}(sp)" for register, slot in self._saved.items()))
        self.emit(f"addi sp, sp, {self.frame}", "ret")

    def add(self, register: str, amount: int) -> None:
        if amount in self.x.offsets:
            self.emit(f"addi {register}, {register}, {amount}")
        else:
            self.emit(f"li a2, {amount}", f"add {register}, {register}, a2")

    def set_counter(self, slot: int, count: int) -> None:
        self.emit(f"li a2, {count}", f"sw a2, {slot}(sp)")

    def repeat(self, slot: int, label: str, instructions: int) -> None:
        self.emit(f"lw a2, {slot}(sp)", "addi a2, a2, -1", f"sw a2, {slot}(sp)")
        near = instructions < _BRANCH_REACH
        self.emit(*([f"bnez a2, {label}"] if near else ["beqz a2, 0f", f"j {label}", "0:"]))

    def clear(self) -> None:
        self.emit(*(f"li {total}, 0" for total in self.accumulators))

    def load(self, register: str, cursor: Cursor, position: int) -> None:
        scalar = self.dot.operand if cursor is self.x else self.dot.kernel.weight
        name = f"l{'b' if scalar.size == 1 else 'h'}{'' if scalar.signed else 'u'}"
        self.emit(f"{name} {register}, {self.offset(cursor, position)}({cursor.register})")

    def multiply(self, word: int, weight: str, inputs: Sequence[str], fresh: bool) -> None:
        for x, total in zip(inputs, self.accumulators[word * len(inputs) :], strict=False):
            if fresh:
                self.emit(f"mul {total}, {weight}, {x}")
            else:
                self.emit(f"mul a2, {weight}, {x}", f"add {total}, {total}, a2")

    def store(self) -> None:
        self.emit("lw a2, 0(sp)")
        self.emit(*(f"sw {total}, {4 * i}(a2)" for i, total in enumerate(self.accumulators)))
        self.emit(f"addi a2, a2, {4 * len(self.accumulators)}", "sw a2, 0(sp)")
