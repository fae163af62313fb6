"""Writes a forest as Thumb-2 code, in which each split is a comparison and a conditional branch.

The likeliest path through each tree falls through into the next tree, and the other paths lie out
of line. The features that are tested most stay in registers, and so do the sums of all columns.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..plan.walks import Walk

# r0 points at the features, and r1 holds the one under test. Low registers have 16-bit encodings.
_LOW, _HIGH = ("r2", "r3", "r4", "r5", "r6", "r7"), ("r8", "r9", "r10", "r11", "r12", "lr")
_SAVED = ("r4", "r5", "r6", "r7", "r8", "r9", "r10", "r11")
_WORD = 1 << 32
_SHORT_REACH = 32  # the elements that a 16-bit load reaches from one pointer
_MOST_POINTERS = 3
_WORTH_A_POINTER = 64  # splits, whose loads then each take two bytes fewer
_WORTH_A_REGISTER = 1.5  # tests of one feature in an inference
_WORTH_A_COPY = 0.02  # the share of inputs at a leaf, from which its code is repeated in place
_OUT_OF_LINE_BYTES = 1500  # that are gathered in one place; a 16-bit jump reaches 2 kB


class _Path(NamedTuple):
    """A branch of a tree whose code is still to be written."""

    branch: int
    share: float  # of the inputs, that come this way
    held: int | None  # the feature that is in r1


class TreeAssembler:
    """Writes the body of `void walk(const X *x, S *totals)`. `size` then estimates its bytes."""

    def __init__(self, walk: Walk, symbol: str) -> None:
        assert walk.fields is not None
        self._walk, self._fields, self._symbol = walk, walk.fields, symbol
        self._forest = forest = walk.node.forest
        self.size = 0
        self._features, self._children = (
            forest.features.data.tolist(),
            forest.children.data.tolist(),
        )
        self._thresholds, self._shares = (
            table.data.tolist() for table in (forest.thresholds, forest.left_shares)
        )
        free = [*_LOW, *_HIGH]
        self._sums = [free.pop() for _ in range(walk.fields[-1].register + 1)]
        is_short = all(abs(threshold) < 256 for threshold in self._thresholds)
        self._constant = "" if is_short else free.pop()
        self._pointers = {0: "r0"}  # by block of `_SHORT_REACH` elements
        uses = np.bincount(walk.places[forest.features.data] // _SHORT_REACH)
        if not walk.feature.signed or walk.feature.size == 4:  # other loads have no short form
            blocks = [b for b in np.argsort(-uses).tolist() if b and uses[b] >= _WORTH_A_POINTER]
            self._pointers |= {block: free.pop(0) for block in blocks[: _MOST_POINTERS - 1] if free}
        tests = np.bincount(forest.features.data, forest.visits)
        busiest = [f for f in np.argsort(-tests).tolist() if tests[f] >= _WORTH_A_REGISTER]
        self._kept = dict(zip(busiest, free, strict=False))
        used = {*self._sums, self._constant, *self._pointers.values(), *self._kept.values()}
        self._saved = [register for register in _SAVED if register in used]

    def function(self) -> list[str]:
        """Return the lines of assembly, each a split, a leaf or a single instruction."""
        forest, lows = self._forest, self._forest.leaf_limits[0].sum(0).tolist()
        start = [-word for word in self._pack(lows)]  # so that each field ends up unsigned
        code: list[str] = []
        out_of_line: list[str] = []
        gathered = 0
        for tree in range(forest.tree_count):
            bias, in_line, others = self._tree(tree)
            start = [a + b for a, b in zip(start, bias, strict=True)]
            code += [f"@ tree {tree}", *in_line]
            out_of_line += others
            if self.size - gathered >= _OUT_OF_LINE_BYTES and tree < forest.tree_count - 1:
                past = self._label("past", tree)
                code += [self._line(f"b {past}"), *out_of_line, f"{past}:"]
                out_of_line, gathered = [], self.size
        return [*self._prologue(start), *code, *self._epilogue(lows), *out_of_line]

    def _prologue(self, start: list[int]) -> Iterator[str]:
        yield self._line(f"push {{{', '.join(['r1', *self._saved, 'lr'])}}}")
        for block, pointer in list(self._pointers.items())[1:]:
            yield self._line(f"addw {pointer}, r0, #{self._offset(block * _SHORT_REACH)}")
        yield from (self._line(self._load(register, f)) for f, register in self._kept.items())
        yield from (self._line(*_move(*each)) for each in zip(self._sums, start, strict=True))

    def _epilogue(self, lows: list[int]) -> Iterator[str]:
        """Yield the code that unpacks and stores each column's total, and returns."""
        yield self._line("pop {r1}")
        for column, (field, low) in enumerate(zip(self._fields, lows, strict=True)):
            unpack = f"ubfx r0, {self._sums[field.register]}, #{field.shift}, #{field.bits}"
            yield self._line(unpack, *_add("r0", low), f"str r0, [r1, #{4 * column}]")
        yield self._line(f"pop {{{', '.join([*self._saved, 'pc'])}}}")

    def _tree(self, tree: int) -> tuple[list[int], list[str], list[str]]:
        """Return what a tree always adds to each sum, its likeliest path, and its other paths."""
        bias, additions = self._leaf_code(tree)
        end, written = self._label("end", tree), set[int]()
        pending = [_Path(int(self._forest.roots.data[tree]), 1.0, None)]
        paths: list[list[str]] = []

        def label(branch: int) -> str:
            if branch >= 0:
                return self._label("split", branch)
            return self._label(f"leaf{tree}_", ~branch) if additions[branch] else end

        def is_only_a_jump(path: _Path) -> bool:
            """Return whether an out-of-line path has reached a leaf whose code lies elsewhere."""
            if path.branch >= 0 or len(paths) == 1:
                return False
            is_rare = path.branch in written and path.share < _WORTH_A_COPY
            return is_rare or not additions[path.branch]

        while pending:
            path, lines = pending.pop(), list[str]()
            paths.append(lines)
            if path.branch >= 0 and len(paths) > 1:
                lines.append(f"{label(path.branch)}:")
            while path.branch >= 0:
                test, left, right = self._split(path)
                likelier, other = (left, right) if left.share >= right.share else (right, left)
                path, taken = (other, likelier) if is_only_a_jump(likelier) else (likelier, other)
                jump = f"b{self._condition(taken is left)} {label(taken.branch)}"
                lines.append(self._line(*test, jump))
                if taken.branch >= 0:
                    pending.append(taken)
            if is_only_a_jump(path):
                lines.append(self._line(f"b {label(path.branch)}"))
                continue
            if path.branch not in written and additions[path.branch]:
                lines.append(f"{label(path.branch)}:")
            written.add(path.branch)
            leaving = [f"b {end}"] if len(paths) > 1 else []
            if code := additions[path.branch] + leaving:
                lines.append(self._line(*code))
        others = [line for lines in paths[1:] for line in lines]
        for leaf, code in additions.items():
            if code and leaf not in written:
                others += [f"{label(leaf)}:", self._line(*code, f"b {end}")]
        return bias, [*paths[0], f"{end}:"], others

    def _leaf_code(self, tree: int) -> tuple[list[int], dict[int, list[str]]]:
        """Return what a tree always adds to each sum, and the additions of each leaf beyond that.

        The constant part is that of the likeliest leaf, where this leaves fewer instructions.
        """
        forest, words = self._forest, dict[int, list[int]]()

        def leaf(row: int) -> int:
            words[~row] = self._pack(forest.leaves.data[row].tolist())
            return ~row

        likeliest = forest.fold_tree(tree, leaf, lambda n, a, b: a if self._shares[n] >= 0.5 else b)
        bias = []
        for number, own in enumerate(words[likeliest]):
            lengths = [sum(len(_add("", w[number] - b)) for w in words.values()) for b in (0, own)]
            bias.append(own if lengths[1] < lengths[0] else 0)
        return bias, {
            branch: [
                instruction
                for register, word, constant in zip(self._sums, packed, bias, strict=True)
                for instruction in _add(register, word - constant)
            ]
            for branch, packed in words.items()
        }

    def _split(self, path: _Path) -> tuple[list[str], _Path, _Path]:
        """Return the instructions that set the flags for a split, and the paths that leave it."""
        feature, threshold = self._features[path.branch], self._thresholds[path.branch]
        register, held, code = self._kept.get(feature, "r1"), path.held, []
        if register == "r1" and held != feature:
            code, held = [self._load("r1", feature)], feature
        compare = "cmn" if threshold < 0 else "cmp"
        if _is_immediate(abs(threshold)):
            code.append(f"{compare} {register}, #{abs(threshold)}")
        else:
            code += _move(self._constant, abs(threshold))
            code.append(f"{compare} {register}, {self._constant}")
        (left, right), share = self._children[path.branch], self._shares[path.branch]
        return (
            code,
            _Path(left, path.share * share, held),
            _Path(right, path.share * (1 - share), held),
        )

    def _condition(self, goes_left: bool) -> str:
        if self._walk.feature.signed:
            return "le" if goes_left else "gt"
        return "ls" if goes_left else "hi"

    def _load(self, register: str, feature: int) -> str:
        scalar, place = self._walk.feature, int(self._walk.places[feature])
        block = place // _SHORT_REACH if place // _SHORT_REACH in self._pointers else 0
        width = {1: "b", 2: "h", 4: ""}[scalar.size]
        sign = "s" if scalar.signed and width else ""
        offset = self._offset(place - block * _SHORT_REACH)
        return f"ldr{sign}{width} {register}, [{self._pointers[block]}, #{offset}]"

    def _offset(self, elements: int) -> int:
        return elements * self._walk.feature.size

    def _pack(self, columns: list[int]) -> list[int]:
        """Return what adding these values to their columns adds to each register."""
        words = [0] * len(self._sums)
        for field, value in zip(self._fields, columns, strict=True):
            words[field.register] += value << field.shift
        return words

    def _label(self, kind: str, number: int) -> str:
        return f".L{self._symbol}_{kind}{number}"

    def _line(self, *instructions: str) -> str:
        """Join instructions into one line, and count their bytes."""
        for instruction in instructions:
            self.size += 4 if instruction.startswith(("mov", "add", "sub", "ldrs", "cmn")) else 2
        self.size += 1  # about every other line has a long branch or a high register
        return "; ".join(instructions)


def _is_immediate(value: int) -> bool:
    """Return whether a number is eight bits at some shift, which any instruction can hold."""
    return value < 256 * (value & -value) or not value


def _move(register: str, value: int) -> list[str]:
    high, low = divmod(value % _WORD, 1 << 16)
    return [f"movw {register}, #{low}", *([f"movt {register}, #{high}"] if high else [])]


def _add(register: str, value: int) -> list[str]:
    """Return the fewest additions or subtractions of constants that add `value`, modulo a word."""
    ways = []
    for name, rest in ("add", value % _WORD), ("sub", -value % _WORD):
        code = []
        while rest:
            # An instruction takes the lowest twelve bits, or eight from the lowest that is set.
            part = max(rest & 0xFFF, rest & 0xFF * (rest & -rest))
            code.append(
                f"{name}{'' if _is_immediate(part) else 'w'} {register}, {register}, #{part}"
            )
            rest -= part
        ways.append(code)
    return min(ways, key=len)
