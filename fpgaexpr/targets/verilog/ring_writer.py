"""The write side of a ring buffer, which deals a stream's words out to the banks in order.

Word `w` goes to bank `w % count`, in row `w // count` modulo the number of rows. A beat has several
words, and the number of banks is a multiple of that.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ...hardware.schedule.edges import Edge
from ...ir.types import bit_width
from .module import Module, WritePort
from .signals import Expression, Signal, any_of, first_match, mux


class Beat(NamedTuple):
    """What arrives from a stream in one clock. `is_short` is None if every beat is full."""

    valid: Signal
    data: Signal
    is_short: Signal | None


class RingWriter:
    """The write pointer of a ring buffer. `ports` has the write port of each bank that is read."""

    def __init__(self, module: Module, edge: Edge, beat: Beat) -> None:
        self._module, self._edge, self._valid = module, edge, beat.valid
        banks = edge.banks
        self._words = beat.data.split(banks.word * edge.stream.bits)
        self._used = sorted({bank for copy in banks.copies for bank in banks.used(copy)})
        prefill = edge.window.size if edge.prefilled else 0
        first_row, self._first_bank = divmod(prefill // banks.word, banks.count)
        module.section("The write pointer.")
        row = module.register("write_row", bit_width(0, edge.rows - 1), reset=first_row % edge.rows)
        following = row + 1
        if edge.rows < 1 << row.width:
            following = mux(row == edge.rows - 1, 0, following)
        self._row, self._next_row = row, module.define("next_write_row", following)
        is_short = beat.is_short
        self.ports = self._deal_aligned() if is_short is None else self._deal_unaligned(is_short)

    def _deal_aligned(self) -> dict[int, WritePort]:
        """Write each beat to the next group of banks, so that a bank always takes the same word."""
        module, words, valid = self._module, self._words, self._valid
        groups = self._edge.banks.count // len(words)
        enables: list[Expression] = [valid]
        if groups > 1:
            first_group = self._first_bank // len(words)
            group = module.register("write_turn", bit_width(0, groups - 1), reset=first_group)
            module.update(group, mux(group == groups - 1, 0, group + 1), valid)
            enables = [valid & (group == n) for n in range(groups)]
        stored = {bank % len(words) for bank in self._used}
        module.ignore(*(word for n, word in enumerate(words) if n not in stored))
        ports = [WritePort(enable, self._row, word) for enable in enables for word in words]
        module.update(self._row, self._next_row, enables[-1])
        return {bank: ports[bank] for bank in self._used}

    def _deal_unaligned(self, is_short: Signal) -> dict[int, WritePort]:
        """Write each beat from any bank onwards, because a short beat ends in mid-group.

        A short beat is stored in full, and the next one overwrites the words that it did not fill.
        """
        module, words, valid, banks = self._module, self._words, self._valid, self._edge.banks
        start = module.register("write_bank", bit_width(0, banks.count - 1), reset=self._first_bank)
        filled = mux(is_short, self._edge.stream.short_beat // banks.word, len(words))
        now = module.define("bank_now", start.extend(start.width + 1))
        after = module.define("bank_after", now + filled)
        ends_row = module.define("ends_row", after >= banks.count)
        rewind = mux(ends_row, banks.count % (1 << start.width), 0)
        module.update(start, after[: start.width] - rewind, valid)

        def starts_in(candidates: Iterable[int]) -> Expression:
            return any_of(start == bank for bank in sorted(candidates))

        # Banks that are a beat apart take the same word, so they share one rotator.
        rotated = {}
        for lane in sorted({bank % len(words) for bank in self._used}):
            cases = [
                (starts_in(range(shift, banks.count, len(words))), words[lane - shift])
                for shift in reversed(range(1, len(words)))
            ]
            rotated[lane] = module.define(f"turned_{lane}", first_match(cases, words[lane]))
        ports = {}
        for bank in self._used:
            is_covered = starts_in((bank - n) % banks.count for n in range(len(words)))
            # A beat that runs past the last bank continues in the first banks of the next row.
            row: Expression = self._row
            if bank < len(words) - 1:
                row = mux(start > bank, self._next_row, row)
            ports[bank] = WritePort(valid & is_covered, row, rotated[bank % len(words)])
        module.update(self._row, self._next_row, valid & ends_row)
        return ports
