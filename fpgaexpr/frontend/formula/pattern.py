"""Builds one stage from a group of scalar formulas, of which only the first was parsed.

The group's leaves come as a matrix of ids, with a row for each formula and a column for each leaf.
The rows become the stage's axes, and a run of like terms in a sum becomes a reduction.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ...ir import Array, Axis, Expr, Op
from .assembly import Axes
from .indexed import build_lookup
from .leaves import Leaves
from .limits import MOST_AXES
from .source import Fault, Source, locating_faults
from .syntax import Recursion, Term, trampoline

_REDUCTIONS = {"+": Op.SUM, "max": Op.LARGEST, "min": Op.SMALLEST}
_ZEROS = ("0", "0.0")
_LONG_RUN = 16  # this many like terms of a sum become a reduction, if its rounding may change
_SHORTEST_EXTREME = 4  # and this many of a min or a max


class _Span(NamedTuple):
    """A term's form, and the `width` columns from `first` that hold its leaves.

    Terms with equal `shape` differ only in their leaves.
    """

    shape: int
    first: int
    width: int


class Pattern:
    """Translates the syntax tree of a group's first formula, for the whole group at once."""

    def __init__(self, leaves: Leaves, source: Source, exact: bool) -> None:
        self.leaves, self.source, self.exact = leaves, source, exact
        self.arithmetic, self.assembly = leaves.arithmetic, leaves.assembly
        self._spans: dict[Term, _Span] = {}
        self._shapes: dict[tuple[object, ...], int] = {}
        self._columns: dict[int, tuple[int, int]] = {}  # column and class, by offset in the text
        self._outer: Axes = ()

    def stage(self, tree: Term, starts: Sequence[int], leaves: Array) -> str:
        """Add the stage for a group of formulas, and return its name.

        `leaves` has a row for each formula, and a column for each offset in `starts`, at which the
        first formula has a leaf.
        """
        self._columns = dict(zip(starts, enumerate(self.leaves.kinds(leaves)), strict=True))
        trampoline(self._measure(tree))
        sizes = _stage_shape(leaves)
        self._outer = tuple(Axis(name, size) for name, size in zip("ij", sizes, strict=False))
        value = trampoline(self._build(tree, leaves.reshape(*sizes, -1), self._outer))
        return self.assembly.finish(self._outer, value)

    def _measure(self, term: Term) -> Recursion[_Span]:
        """Record the span of a term and of each term inside it, and return the term's own."""
        key: tuple[object, ...]
        if term.at in self._columns and term.kind != "index":
            first, kind = self._columns[term.at]
            key, count = (kind,), 1
        elif term.kind == "call":
            args = []
            for arg in term.args:
                args.append((yield self._measure(arg)))
            key = (term.text, *(arg.shape for arg in args))
            if term.text in ("int", "lookup"):  # their limits and tables cannot vary in a run
                key += (term.at,)
            first, count = args[0].first, sum(arg.width for arg in args)
        else:
            message = "a scalar formula has only numbers, names, operators and functions"
            raise self.source.error(term.at, message)
        shape = self._shapes.setdefault(key, len(self._shapes))
        self._spans[term] = _Span(shape, first, count)
        return self._spans[term]

    def _columns_of(self, leaves: Array, parent: Term, part: Term, repeats: int = 1) -> Array:
        """From a parent's columns, return those of a part, or of `repeats` like parts in a row."""
        start = self._spans[part].first - self._spans[parent].first
        return leaves[..., start : start + repeats * self._spans[part].width]

    def _build(self, term: Term, leaves: Array, axes: Axes) -> Recursion[Expr]:
        """Return the expression for a term, given the ids of its leaves over `axes`."""
        with locating_faults(self.source, term.at):
            if term.at in self._columns:
                return self.leaves.read(leaves[..., 0], axes)
            if term.text in _REDUCTIONS and len(term.args) > 1:
                return (yield from self._chain(term, leaves, axes))
            if term.text == "lookup" and len(term.args) == 2:
                table, position = (self._columns_of(leaves, term, arg) for arg in term.args)
                if term.args[0].args:
                    raise Fault("'lookup' takes a table with one axis, and an integer")
                value = yield self._build(term.args[1], position, axes)
                return build_lookup(self.leaves.constant(table), value)
            args = []
            for arg in term.args:
                args.append((yield self._build(arg, self._columns_of(leaves, term, arg), axes)))
            return self.arithmetic.call(term.text, args)

    def _chain(self, term: Term, leaves: Array, axes: Axes) -> Recursion[Expr]:
        """Return the expression for a chain of +, min or max, reducing runs of like operands."""
        operands = list(_operands(term))[::-1]
        from_zero = term.text == "+" and self._is_zero(operands[0], term, leaves)
        rest = operands[1:] if from_zero else operands
        runs = [list(run) for _, run in groupby(rest, lambda part: self._spans[part].shape)]
        if from_zero and len(runs[0]) == 1:
            from_zero, runs = False, [operands[:1], *runs]
        total: Expr | None = None
        for run in runs:
            if self._reduces(term.text, len(run), from_zero and total is None, axes):
                axis = Axis(f"r{len(axes)}", len(run))
                terms = self._columns_of(leaves, term, run[0], len(run))
                terms = terms.reshape(*terms.shape[:-1], len(run), -1)
                body = yield self._build(run[0], terms, (*axes, axis))
                op, nested = _REDUCTIONS[term.text], axes != self._outer
                values = [self.assembly.reduction(op, body, axes, (axis,), nested)]
            else:
                values = []
                for part in run:
                    columns = self._columns_of(leaves, term, part)
                    values.append((yield self._build(part, columns, axes)))
            for value in values:
                total = value if total is None else self.arithmetic.call(term.text, (total, value))
        assert total is not None
        return total

    def _reduces(self, operator: str, count: int, from_zero: bool, axes: Axes) -> bool:
        """Return whether a run of `count` like operands should become a reduction."""
        if len(axes) == MOST_AXES:
            return False
        if operator != "+":
            return count >= _SHORTEST_EXTREME
        # Only a sum that starts at zero rounds exactly as a reduction does.
        return from_zero or (count >= _LONG_RUN and not self.exact)

    def _is_zero(self, operand: Term, term: Term, leaves: Array) -> bool:
        """Return whether an operand of `term` is a literal zero in every formula of the group."""
        leaf = self.leaves.constant(self._columns_of(leaves, term, operand))
        return operand.at in self._columns and isinstance(leaf, int | float) and str(leaf) in _ZEROS


def _operands(term: Term) -> Iterator[Term]:
    """Yield the operands of a left-nested chain of one operator, from the last to the first."""
    operator = term.text
    while term.text == operator and len(term.args) > 1:
        yield from reversed(term.args[1:])
        term = term.args[0]
    yield term


def _stage_shape(leaves: Array) -> tuple[int, ...]:
    """Return a shape for the rows of a group: `(blocks, rows in a block)`, or else `(rows,)`.

    The outputs of a convolution's channel share its weights. If at least a quarter of the columns
    first change at the same row, that row is taken as the size of a block, so that those columns
    need one entry for each block.
    """
    changes = np.argmax(leaves != leaves[0], axis=0)
    counts = np.bincount(changes[changes > 1])
    block = int(counts.argmax()) if counts.size else 0
    if block and not len(leaves) % block and 4 * counts[block] >= leaves.shape[1]:
        return len(leaves) // block, block
    return (len(leaves),)
