"""Groups scalar formulas of the same form into one stage, with tables of what differs.

A formula is split into its leaves, which are its numbers and names, and the skeleton between them.
Only the first formula with each skeleton is parsed, so the cost of the rest is that of a regular
expression.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...ir import Layer, Table
from .assembly import Assembly
from .leaves import Leaves
from .operations import Arithmetic
from .pattern import Pattern
from .source import Fault, Source, locating_faults
from .syntax import NAME, NUMBER, Parser, Term

# A minus belongs to its number where it can only be a sign, so that signs leave skeletons alone.
_LEAF = re.compile(
    rf"""( (?<![\w.]) (?: {NUMBER} | (?!m(?:in|ax)\b) {NAME} (?!\s*+\() )
         | - (?: (?<=[(+*/,]-) | (?<=[(+*/,]\ -) | (?<=^-) | (?<=^\ -) )
           {NUMBER} (?!\s*+(?:\^|\*\*))
         )""",
    re.VERBOSE | re.ASCII,
)
_COMMENT = re.compile("#.*")


@dataclass
class _Group:
    """Formulas that differ only in their leaves."""

    first: Source
    members: list[int] = field(default_factory=list)  # the leaf that stands for each one's result
    leaves: array[int] = field(default_factory=lambda: array("i"))  # of all members, row by row


class Gatherer:
    """Takes scalar formulas one at a time, and then builds a stage for each group of them."""

    def __init__(self, arithmetic: Arithmetic, assembly: Assembly, exact: bool) -> None:
        """Start with no formulas. If `exact`, every sum will keep its order of rounding."""
        self.assembly, self.exact = assembly, exact
        self.leaves = Leaves(arithmetic, assembly)
        self._given: dict[str, list[int]] = {}
        self._groups: dict[tuple[int, str, Layer | None, str], _Group] = {}

    def add_value(self, names: Sequence[str], value: str) -> None:
        """Give a scalar name to each element of an existing value."""
        self._given[value] = [self.leaves.add(self._require_new(name), None) for name in names]

    def add_table(self, name: str, table: Table) -> None:
        """Make a table available to `lookup` under this name."""
        self.leaves.add(self._require_new(name), table)

    def add(self, name: str, family: str, formula: Source) -> None:
        """Put the formula `name = formula` in its group.

        Formulas share a group if they have the same skeleton, family (the stem of their names),
        layer and depth. Equal depth means that no member of a group depends on another.
        """
        if "#" in formula.text:
            blanked = _COMMENT.sub(lambda comment: " " * len(comment[0]), formula.text)
            formula = formula.excerpt(0, blanked)
        parts = _LEAF.split(formula.text)
        try:
            leaves = list(map(self.leaves.__getitem__, parts[1::2]))
        except Fault:  # go over it again slowly, to report the first fault at its place
            _parse(formula)
            for leaf in _LEAF.finditer(formula.text):
                with locating_faults(formula, leaf.start()):
                    self.leaves[leaf[0]]
            raise
        skeleton = "#".join(parts[::2]).replace("+ ", "+").strip(" \n")
        if skeleton == "#":  # just another name for a leaf
            self.leaves[self._require_new(name)] = leaves[0]
            return
        depth = 1 + max(map(self.leaves.depths.__getitem__, leaves), default=0)
        key = depth, family, self.assembly.layer, skeleton
        group = self._groups.get(key) or self._groups.setdefault(key, _Group(formula))
        group.members.append(self.leaves.add(self._require_new(name), None, depth))
        group.leaves.extend(leaves)

    def build(self) -> None:
        """Add a stage for each group, in order of depth. Call this once, after the last formula."""
        self.leaves.freeze()
        for value, elements in self._given.items():
            self.leaves.place(elements, value)
        for key in sorted(self._groups, key=lambda key: key[0]):
            group = self._groups.pop(key)
            self.assembly.layer = key[2]
            self.assembly.begin(key[1], group.first, 0)
            starts = [leaf.start() for leaf in _LEAF.finditer(group.first.text)]
            leaves = np.array(group.leaves).reshape(len(group.members), len(starts))
            pattern = Pattern(self.leaves, group.first, self.exact)
            with locating_faults(group.first, 0):
                self.leaves.place(group.members, pattern.stage(_parse(group.first), starts, leaves))

    def collect(self, names: Sequence[str]) -> str:
        """Return the name of a value that holds these scalars in order. Call `build` first."""
        if missing := next((name for name in names if name not in self.leaves), None):
            raise Fault(f"{missing!r} is not defined")
        return self.leaves.collect([self.leaves[name] for name in names])

    def _require_new(self, name: str) -> str:
        """Return a name, and refuse it if it is already defined."""
        if name in self.leaves:
            raise Fault(f"{name!r} is already defined")
        return name


def _parse(formula: Source) -> Term:
    """Parse a source that holds exactly one expression, which may span lines."""
    parser = Parser(formula.excerpt(0, formula.text.rstrip(" \n")), depth=1)
    tree = parser.expression()
    parser.expect_kind("end", "an operator")
    return tree
