"""How the Thumb-2 code of a forest adds up its leaves, with every column's sum in a register."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ....ir.forest import Forest
from ..plan.walks import SumField
from .thumb import add, float_bits, move

_FLOAT_REGISTERS, _UNSAVED_FLOAT_REGISTERS = 32, 16
_LOADED_TOGETHER = 4  # leaves' values; each load after the first takes one cycle and not two
_WORTH_A_REGISTER = 1.0  # additions of one constant in an inference

LeafCode = dict[int, list[str]]  # the instructions of each leaf of a tree, by its branch


class PackedSums:
    """Integer sums, as bit fields of core registers, which it takes from the end of `free`."""

    pushed_bytes = 0

    def __init__(self, forest: Forest, fields: Sequence[SumField], free: list[str]) -> None:
        self._forest, self._fields = forest, fields
        self.registers = [free.pop() for _ in range(fields[-1].register + 1)]
        self._lows = forest.leaf_limits[0].sum(0).tolist()
        self._start = [-word for word in self._pack(self._lows)]  # so that no field is negative
        self.leaves = [self._leaf_code(tree) for tree in range(forest.tree_count)]

    def begin(self) -> Iterator[str]:
        """Yield the instructions that give the sums their first values."""
        for register, value in zip(self.registers, self._start, strict=True):
            yield from move(register, value)

    def store(self) -> Iterator[str]:
        """Yield the instructions that store each column's total in the array at r1."""
        for column, (field, low) in enumerate(zip(self._fields, self._lows, strict=True)):
            yield f"ubfx r0, {self.registers[field.register]}, #{field.shift}, #{field.bits}"
            yield from [*add("r0", low), f"str r0, [r1, #{4 * column}]"]

    def _leaf_code(self, tree: int) -> LeafCode:
        """Return the additions of each leaf, beyond a constant that goes into the first values.

        The constant is what the likeliest leaf adds, where this leaves fewer instructions.
        """
        forest, words = self._forest, dict[int, list[int]]()
        shares = forest.left_shares.data

        def leaf(row: int) -> int:
            words[~row] = self._pack(forest.leaves.data[row].tolist())
            return ~row

        likeliest = forest.fold_tree(tree, leaf, lambda n, a, b: a if shares[n] >= 0.5 else b)
        code: LeafCode = {branch: [] for branch in words}
        for number, (register, own) in enumerate(
            zip(self.registers, words[likeliest], strict=True)
        ):
            lengths = [sum(len(add("", w[number] - b)) for w in words.values()) for b in (0, own)]
            bias = own if lengths[1] < lengths[0] else 0
            self._start[number] += bias
            for branch, packed in words.items():
                code[branch] += add(register, packed[number] - bias)
        return code

    def _pack(self, columns: list[int]) -> list[int]:
        """Return what adding these values to their columns adds to each register."""
        words = [0] * len(self.registers)
        for field, value in zip(self._fields, columns, strict=True):
            words[field.register] += value << field.shift
        return words


class FloatSums:
    """Float32 sums, from s0 on. A leaf skips its zeros, which change no sum since none is -0."""

    registers = ()  # of the core

    def __init__(self, forest: Forest) -> None:
        self._columns = columns = forest.leaves.shape[1]
        terms = [
            [(column, float_bits(value)) for column, value in enumerate(row) if value]
            for row in forest.leaves.data.tolist()
        ]
        shares, children = forest.left_shares.data, forest.children.data
        arrivals = forest.visits[:, None] * np.stack([shares, 1 - shares], 1)
        uses = defaultdict[int, float](float)
        for row, share in enumerate(np.bincount(~children[children < 0], arrivals[children < 0])):
            for _, bits in terms[row]:
                uses[bits] += share
        first = columns + _LOADED_TOGETHER
        busiest = sorted((b for b in uses if uses[b] >= _WORTH_A_REGISTER), key=lambda b: -uses[b])
        self._kept = dict(zip(busiest, range(first, _FLOAT_REGISTERS), strict=False))
        last = first + len(self._kept) - 1
        saved = range(_UNSAVED_FLOAT_REGISTERS, last + 1)
        self._saved, self.pushed_bytes = _register_list(saved) if saved else "", 4 * len(saved)
        code = [list(self._additions(each)) for each in terms]
        self.leaves: list[LeafCode] = [
            forest.fold_tree(tree, lambda row: {~row: code[row]}, lambda _, a, b: a | b)
            for tree in range(forest.tree_count)
        ]

    def begin(self) -> Iterator[str]:
        """Yield the instructions that clear the sums and load the constants. They overwrite r1."""
        if self._saved:
            yield f"vpush {self._saved}"
        yield from (f"vldr s{number}, ={bits}" for bits, number in self._kept.items())
        yield "movs r1, #0"
        yield from (f"vmov s{column}, r1" for column in range(self._columns))

    def store(self) -> Iterator[str]:
        """Yield the instructions that store each column's total in the array at r1."""
        yield f"vstm r1, {_register_list(range(self._columns))}"
        if self._saved:
            yield f"vpop {self._saved}"

    def _additions(self, terms: Sequence[tuple[int, int]]) -> Iterator[str]:
        """Yield the code of a leaf, given each column that it adds to and the bits that it adds."""
        for first in range(0, len(terms), _LOADED_TOGETHER):
            batch, held = terms[first : first + _LOADED_TOGETHER], dict(self._kept)
            for spare, (_, bits) in enumerate(batch, self._columns):
                if bits not in held:
                    held[bits] = spare
                    yield f"vldr s{spare}, ={bits}"
            yield from (f"vadd.f32 s{column}, s{column}, s{held[bits]}" for column, bits in batch)


def _register_list(numbers: range) -> str:
    return "{" + ", ".join(f"s{number}" for number in numbers) + "}"
