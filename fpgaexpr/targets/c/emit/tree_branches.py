"""Writes a forest as Thumb-2 code, in which each split is a comparison and a conditional branch.

The likeliest path through each tree falls through into the next tree, and the other paths lie out
of line. The features that are tested most stay in registers, and so do the sums of all columns.
"""

from __future__ import annotations

from typing import NamedTuple

from ..plan.walks import Walk
from .thumb import place_literals
from .tree_splits import Operand, Splits, Test
from .tree_sums import FloatSums, PackedSums

# r0 points at the features, and r1 holds the one under test. Low registers have 16-bit encodings.
_LOW, _HIGH = ("r2", "r3", "r4", "r5", "r6", "r7"), ("r8", "r9", "r10", "r11", "r12", "lr")
_SAVED = ("r4", "r5", "r6", "r7", "r8", "r9", "r10", "r11")
_WIDE = ("mov", "add", "sub", "ldrs", "cmn", "v")  # the instructions that take four bytes
_POOLED_BYTES = 3  # for each literal, of which some are shared
_WORTH_A_COPY = 0.02  # the share of inputs at a leaf, from which its code is repeated in place
_OUT_OF_LINE_BYTES = 1500  # that are gathered in one place; a 16-bit jump reaches 2 kB


class _Path(NamedTuple):
    """A branch of a tree whose code is still to be written."""

    branch: int
    share: float  # of the inputs, that come this way
    held: Operand | None  # what is in r1


class TreeAssembler:
    """Writes the body of `void walk(const X *x, S *totals)`. `size` then estimates its bytes.

    With float features, a third argument points at room for two copies of them.
    """

    def __init__(self, walk: Walk, symbol: str) -> None:
        self._forest = forest = walk.node.forest
        self._symbol, self.size = symbol, 0
        self._children = forest.children.data.tolist()
        self._shares = forest.left_shares.data.tolist()
        free = [*_LOW, *_HIGH]
        self._sums = PackedSums(forest, walk.fields, free) if walk.fields else FloatSums(forest)
        self._splits = Splits(walk, free)
        used = {*self._sums.registers, *self._splits.registers}
        self._saved = [register for register in _SAVED if register in used]

    def function(self) -> list[str]:
        """Return the lines of assembly, each a split, a leaf or a few instructions."""
        labels, count = (self._label("copying", 0), self._label("ready", 0)), self._forest.tree_count
        saved = ["r1", *self._saved]
        begin = [f"push {{{', '.join([*saved, 'lr'])}}}", *self._splits.begin(*labels)]
        code = list(map(self._line, [*begin, *self._sums.begin()]))
        out_of_line = list(map(self._line, self._splits.copy_features(*labels)))
        gathered = 0
        for tree in range(count):
            in_line, others = self._tree(tree)
            code += [f"@ tree {tree}", *in_line]
            out_of_line += others
            if self.size - gathered >= _OUT_OF_LINE_BYTES and tree < count - 1:
                past = self._label("past", tree)
                code += [self._line(f"b {past}"), *out_of_line, f"{past}:"]
                out_of_line, gathered = [], self.size
        end = [f"ldr r1, [sp, #{self._sums.pushed_bytes}]", *self._sums.store()]
        code += map(self._line, [*end, f"pop {{{', '.join([*saved, 'pc'])}}}"])
        return list(place_literals([*code, *out_of_line]))

    def _tree(self, tree: int) -> tuple[list[str], list[str]]:
        """Return the code of a tree's likeliest path, and that of its other paths."""
        additions = self._sums.leaves[tree]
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
                jump = f"b{test.left if taken is left else test.right} {label(taken.branch)}"
                lines.append(self._line(*test.code, jump))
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
        return [*paths[0], f"{end}:"], others

    def _split(self, path: _Path) -> tuple[Test, _Path, _Path]:
        """Return the test of a split, and the paths that leave it."""
        test = self._splits.test(path.branch, path.held)
        (left, right), share = self._children[path.branch], self._shares[path.branch]
        return (
            test,
            _Path(left, path.share * share, test.held),
            _Path(right, path.share * (1 - share), test.held),
        )

    def _label(self, kind: str, number: int) -> str:
        return f".L{self._symbol}_{kind}{number}"

    def _line(self, *instructions: str) -> str:
        """Join instructions into one line, and count their bytes."""
        for instruction in instructions:
            self.size += 4 if instruction.startswith(_WIDE) else 2
            self.size += _POOLED_BYTES * ("=" in instruction)
        self.size += 1  # about every other line has a long branch or a high register
        return "; ".join(instructions)
