"""Deals the words of a stream out to the banks of a ring, in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...hardware.schedule.edges import Edge
from ...ir.types import bit_width
from .module import Module, literal, part


class Write(NamedTuple):
    """The expressions at a bank's write port."""

    enable: str
    row: str
    word: str


def bank_writes(module: Module, edge: Edge) -> list[Write]:
    banks, size = edge.banks, edge.banks.word * edge.stream.bits
    together, row_bits = edge.stream.beat // banks.word, bit_width(0, edge.rows - 1)
    row, start = divmod(edge.window.size * edge.prefilled // banks.word, banks.count)
    words = [part("word", n * size, size) for n in range(together)]
    module.section("The write pointer.")
    module.reg("write_row", row_bits)
    following = f"write_row + {literal(1, row_bits)}"
    if edge.rows < 1 << row_bits:
        wraps = f"write_row == {literal(edge.rows - 1, row_bits)}"
        following = f"{wraps} ? {literal(0, row_bits)} : {following}"
    module.wire("next_write_row", row_bits, following)
    if edge.stream.short_beat:
        ends_row, writes = _unaligned(module, edge, words, start)
    else:
        ends_row, writes = _aligned(module, edge, words, start // together)
    module.update("write_row", literal(row % edge.rows, row_bits), "next_write_row", ends_row)
    return writes


def _aligned(
    module: Module, edge: Edge, words: Sequence[str], start: int
) -> tuple[str, list[Write]]:
    turns = edge.banks.count // len(words)
    enables = ["write"]
    if turns > 1:
        bits = bit_width(0, turns - 1)
        here = [f"write_turn == {literal(n, bits)}" for n in range(turns)]
        following = f"{here[-1]} ? {literal(0, bits)} : write_turn + {literal(1, bits)}"
        module.update(module.reg("write_turn", bits), literal(start, bits), following, "write")
        enables = [f"write && {condition}" for condition in here]
    stored = {b % len(words) for copy in edge.banks.copies for b in edge.banks.used(copy)}
    module.ignore(*(word for n, word in enumerate(words) if n not in stored))
    return enables[-1], [Write(on, "write_row", word) for on in enables for word in words]


def _unaligned(
    module: Module, edge: Edge, words: Sequence[str], start: int
) -> tuple[str, list[Write]]:
    """After a short beat the next starts in mid-row, and overwrites what was not filled."""
    banks = edge.banks
    bits, size = bit_width(0, banks.count - 1), banks.word * edge.stream.bits
    short = edge.stream.short_beat // banks.word
    module.reg("write_bank", bits)
    module.wire("bank_now", bits + 1, "{1'b0, write_bank}")
    moves = [literal(n, bits + 1) for n in (short, len(words), banks.count)]
    module.wire("bank_after", bits + 1, f"bank_now + (is_short ? {moves[0]} : {moves[1]})")
    module.wire("ends_row", value=f"bank_after >= {moves[2]}")
    back = f"(ends_row ? {literal(banks.count, bits)} : {literal(0, bits)})"
    module.update(
        "write_bank", literal(start, bits), f"{part('bank_after', 0, bits)} - {back}", "write"
    )
    used, writes = {bank for copy in banks.copies for bank in banks.used(copy)}, []
    for lane in sorted({bank % len(words) for bank in used}):
        turned = words[lane]
        for turn in range(1, len(words)):
            starts = list(range(turn, banks.count, len(words)))
            there = " || ".join(f"write_bank == {literal(n, bits)}" for n in starts)
            turned = f"{there} ? {words[(lane - turn) % len(words)]} : {turned}"
        module.wire(f"turned_{lane}", size, turned)
    for bank in range(banks.count):
        starts = sorted((bank - n) % banks.count for n in range(len(words)))
        there = " || ".join(f"write_bank == {literal(n, bits)}" for n in starts)
        row = "write_row"
        if bank < len(words) - 1:
            row = f"write_bank > {literal(bank, bits)} ? next_write_row : write_row"
        writes.append(Write(f"write && ({there})", row, f"turned_{bank % len(words)}"))
    return "write && ends_row", writes
