"""Writes a forest as Thumb-2 code, in which each split is a comparison and a conditional branch.

Each trace falls through from one tree into the next, and the other paths lie out of line.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..plan.tree_traces import Traces, Turn
from ..plan.walks import Walk
from .thumb import place_literals
from .tree_splits import Splits
from .tree_sums import FloatSums, PackedSums

# r0 points at the features, and r1 holds one under test. Low registers have 16-bit encodings.
_LOW, _HIGH = ("r2", "r3", "r4", "r5", "r6", "r7"), ("r8", "r9", "r10", "r11", "r12", "lr")
_SAVED = ("r4", "r5", "r6", "r7", "r8", "r9", "r10", "r11")
_WIDE = ("mov", "add", "sub", "ldrs", "cmn", "v")  # the instructions that take four bytes
_POOLED_BYTES = 3  # for each literal, of which some are shared
_WORTH_A_COPY = 0.02  # the share of inputs at a leaf, from which its code is repeated in place
_GROUP_BYTES = (
    1500  # for each trace, of the trees whose code lies together; a short jump reaches 2 kB
)


class TreeAssembler:
    """Writes the body of `void walk(const X *x, S *totals)`. `size` then estimates its bytes.

    With float features, a third argument points at room for two copies of them.
    """

    def __init__(self, walk: Walk, symbol: str) -> None:
        self._forest = forest = walk.node.forest
        self._symbol, self.size = symbol, 0
        self._children = forest.children.data.tolist()
        self._shares = forest.left_shares.data.tolist()
        self._traces = Traces(forest)
        self._order: list[int] = np.argsort(-self._traces.shares, kind="stable").tolist()
        free = [*_LOW, *_HIGH]
        self._sums = PackedSums(forest, walk.fields, free) if walk.fields else FloatSums(forest)
        self._splits = Splits(walk, free)
        used = {*self._sums.registers, *self._splits.registers}
        self._saved = ["r1", *(register for register in _SAVED if register in used)]
        self._placed: set[str] = set()  # the labels of splits and leaves that have their code

    def function(self) -> list[str]:
        """Return the lines of assembly, each a split, a leaf or a few instructions."""
        labels, count = (self._label("copying"), self._label("ready")), self._forest.tree_count
        begin = [f"push {{{', '.join([*self._saved, 'lr'])}}}", *self._splits.begin(*labels)]
        code = list(map(self._line, [*begin, *self._sums.begin()]))
        out_of_line = list(map(self._line, self._splits.copy_features(*labels)))
        in_line: dict[int, list[str]] = {trace: [] for trace in self._order}
        gathered = 0
        for tree in range(count):
            out_of_line += self._tree(tree, in_line)
            if self.size - gathered < _GROUP_BYTES * len(in_line) and tree < count - 1:
                continue
            for trace, lines in in_line.items():
                if tree == count - 1 and trace == self._order[0]:
                    code += [*lines, f"{self._start(count, trace)}:", *self._epilogue()]
                else:
                    code += [*lines, self._line(f"b {self._start(tree + 1, trace)}")]
                lines.clear()
            code += out_of_line
            out_of_line, gathered = [], self.size
        return list(place_literals(code))

    def _epilogue(self) -> Iterator[str]:
        """Yield the code that stores each column's total, and returns."""
        yield self._line(f"ldr r1, [sp, #{self._sums.pushed_bytes}]")
        yield from map(self._line, self._sums.store())
        yield self._line(f"pop {{{', '.join([*self._saved, 'pc'])}}}")

    def _tree(self, tree: int, in_line: dict[int, list[str]]) -> list[str]:
        """Extend each trace's code by its path through a tree, and return that of the other paths.

        A split that lies on several traces has a copy in each. Branches lead to the first.
        """
        paths, additions = self._traces.paths[tree], self._sums.leaves[tree]
        exits = dict.fromkeys(self._exit(step) for path in paths for step in path.steps)
        for trace, lines in in_line.items():
            (steps, leaf), run = paths[trace], list[Turn]()
            lines.append(f"{self._start(tree, trace)}:")
            for step in steps:
                if step.split in exits and (label := self._place(tree, step.split)):
                    lines += [*self._run(tree, run), *label]
                    run = []
                run.append(step)
            lines += self._run(tree, run)
            if additions[leaf]:
                lines += self._place(tree, leaf) if self._traces.of_leaf[~leaf] == trace else []
                lines.append(self._line(*additions[leaf]))
        others, pending = [], [branch for branch in exits if branch >= 0]
        while pending:
            if label := self._place(tree, pending[-1]):
                others += [*label, *self._other_path(tree, pending.pop(), pending)]
            else:
                pending.pop()
        for leaf, code in additions.items():
            if code and (label := self._place(tree, leaf)):
                others += [*label, self._line(*code, f"b {self._after(tree, leaf)}")]
        return others

    def _other_path(self, tree: int, branch: int, pending: list[int]) -> list[str]:
        """Return the code from a split to a leaf, and add the splits beside it to `pending`."""
        additions, steps = self._sums.leaves[tree], list[Turn]()

        def is_only_a_jump(branch: int, share: float) -> bool:
            """Return whether this share of the inputs reaches a leaf whose code lies elsewhere."""
            if branch >= 0:
                return False
            is_rare = self._target(tree, branch) in self._placed and share < _WORTH_A_COPY
            return is_rare or not additions[branch]

        share = 0.0
        while branch >= 0:
            left, children = self._shares[branch], self._children[branch]
            step, visits = (
                Turn(branch, left >= 0.5, max(left, 1 - left)),
                self._forest.visits[branch],
            )
            if is_only_a_jump(children[not step.goes_left], visits * step.chance):
                step = Turn(branch, not step.goes_left, 1 - step.chance)
            steps.append(step)
            branch, share = children[not step.goes_left], visits * step.chance
        pending += [other for other in map(self._exit, steps) if other >= 0]
        lines = list(self._run(tree, steps))
        if is_only_a_jump(branch, share):
            return [*lines, self._line(f"b {self._target(tree, branch)}")]
        leaf = self._line(*additions[branch], f"b {self._after(tree, branch)}")
        return [*lines, *self._place(tree, branch), leaf]

    def _run(self, tree: int, steps: Sequence[Turn]) -> Iterator[str]:
        """Yield a line for each of some consecutive splits. Only the first may be branched to."""
        tests = self._splits.tests([step.split for step in steps], [step.chance for step in steps])
        for step, test in zip(steps, tests, strict=True):
            leaves_on = test.right if step.goes_left else test.left
            yield self._line(*test.code, f"b{leaves_on} {self._target(tree, self._exit(step))}")

    def _exit(self, step: Turn) -> int:
        """Return the branch by which an input leaves a path at this step."""
        return int(self._children[step.split][step.goes_left])

    def _place(self, tree: int, branch: int) -> list[str]:
        """Return the line that labels a split or a leaf, or nothing if that is already written."""
        label = self._target(tree, branch)
        if label in self._placed:
            return []
        self._placed.add(label)
        return [f"{label}:"]

    def _target(self, tree: int, branch: int) -> str:
        """Return the label of a split or a leaf. A leaf that adds nothing has no code."""
        if branch >= 0:
            return self._label(f"split{branch}")
        has_code = self._sums.leaves[tree][branch]
        return self._label(f"leaf{tree}_{~branch}") if has_code else self._after(tree, branch)

    def _after(self, tree: int, leaf: int) -> str:
        return self._start(tree + 1, self._traces.of_leaf[~leaf])

    def _start(self, tree: int, trace: int) -> str:
        return self._label(f"tree{tree}_{trace}" if tree < self._forest.tree_count else "end")

    def _label(self, name: str) -> str:
        return f".L{self._symbol}_{name}"

    def _line(self, *instructions: str) -> str:
        """Join instructions into one line, and count their bytes."""
        for instruction in instructions:
            self.size += 4 if instruction.startswith(_WIDE) else 2
            self.size += _POOLED_BYTES * ("=" in instruction)
        self.size += 1  # about every other line has a long branch or a high register
        return "; ".join(instructions)
