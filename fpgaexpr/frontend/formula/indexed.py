"""Translates an indexed formula, such as `y[i < 4] = sum(j < 8: w[i, j]*x[j])`, into a stage."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...ir import Axis, Expr, Indirect, Load, Op, Shape, Table, Type
from ...ir.expr import index, load, lookup
from ...ir.load import Index
from .assembly import Assembly, Axes
from .limits import MOST_TERMS, require_padded_size, require_size
from .operations import CONSTANTS, Arithmetic, as_affine, as_integer
from .source import Fault, Source, locating_faults
from .syntax import Recursion, Term, trampoline

_REDUCTIONS = {"sum": Op.SUM, "product": Op.PRODUCT, "max": Op.LARGEST, "min": Op.SMALLEST}
_MOST_SCOPES = 64  # in which one shared part is expanded


def build_lookup(table: object, position: Expr) -> Expr:
    """Return the lookup of an integer in a table with one axis, and refuse other operands."""
    if not isinstance(table, Table) or len(table.shape) != 1 or position.type is not Type.INT:
        raise Fault("'lookup' takes a table with one axis, and an integer")
    return lookup(table, position)


@dataclass
class IndexedBuilder:
    """Builds the stage of one formula. A `scope` is the axes that are defined around a term."""

    source: Source
    arithmetic: Arithmetic
    assembly: Assembly
    arrays: Mapping[str, str | Table]  # by the names in the text
    parts: Mapping[str, Term] = field(default_factory=dict)  # the formula's `where` clauses
    _outer: Axes = ()  # the axes of the result
    # Each part's expression in each scope. None marks one under construction, to detect cycles.
    _built: dict[str, dict[Axes, Expr | None]] = field(default_factory=dict)

    def stage(self, ranges: Sequence[Term], value: Term) -> str:
        """Add the stage that computes `value` over the axes in `ranges`, and return its name."""
        self._outer = self._axes(ranges, ())
        return self.assembly.finish(self._outer, trampoline(self._build(value, self._outer)))

    def number(self, term: Term) -> int | float:
        """Return the value of a term that must be a literal, perhaps negated."""
        negated = term.kind == "call" and term.text == "neg" and len(term.args) == 1
        digits = term.args[0] if negated else term
        with locating_faults(self.source, term.at):
            if digits.args:
                raise Fault("expected a number")
            return self.arithmetic.parse_number(f"-{digits.text}" if negated else digits.text)

    def shape(self, sizes: Sequence[Term]) -> Shape:
        """Return the shape that a list of integer literals gives."""
        shape: Shape = ()
        for term in sizes:
            with locating_faults(self.source, term.at):
                shape += (as_integer(self.arithmetic.constant(self.number(term))),)
                require_size(shape, MOST_TERMS)
        return shape

    def _axes(self, ranges: Sequence[Term], scope: Axes) -> Axes:
        """Return the new axes that ranges such as `i < 10` define."""
        axes: Axes = ()
        for term in ranges:
            if term.text != "<" or term.args[0].kind != "name":
                raise self.source.error(term.at, "expected an axis and its size, such as 'i < 10'")
            name, size = term.args
            if name.text in self.parts or any(axis.name == name.text for axis in scope + axes):
                raise self.source.error(name.at, f"{name.text!r} is already defined")
            axes += (Axis(name.text, *self.shape([size])),)
            with locating_faults(self.source, term.at):
                require_size([axis.size for axis in scope + axes], MOST_TERMS)
        return axes

    def _build(self, term: Term, scope: Axes) -> Recursion[Expr]:
        """Return the expression for a term."""
        with locating_faults(self.source, term.at):
            if term.kind == "number":
                return self.arithmetic.constant(self.arithmetic.parse_number(term.text))
            if term.kind == "call" and term.text == "lookup" and len(term.args) == 2:
                table = None if term.args[0].args else self.arrays.get(term.args[0].text)
                return build_lookup(table, (yield self._build(term.args[1], scope)))
            if term.kind == "call":
                args = []
                for arg in term.args:
                    args.append((yield self._build(arg, scope)))
                return self.arithmetic.call(term.text, args)
            rule = {"name": self._name, "index": self._element, "reduction": self._reduction}
            return (yield from rule[term.kind](term, scope))

    def _name(self, term: Term, scope: Axes) -> Recursion[Expr]:
        """Return the expression for a bare name: an axis, a part, a constant or a single number."""
        name = term.text
        if axis := next((axis for axis in scope if axis.name == name), None):
            return index(axis)
        if name in self.parts:
            built = self._built.setdefault(name, {})
            if scope not in built:
                if None in built.values() or len(built) == _MOST_SCOPES:
                    raise Fault(f"{name!r} is defined through itself, or under too many sums")
                built[scope] = None
                built[scope] = yield self._build(self.parts[name], scope)
            if (value := built[scope]) is None:
                raise Fault(f"{name!r} is defined through itself")
            return value
        if name in CONSTANTS and name not in self.arrays:
            return self.arithmetic.constant(self.arithmetic.parse_number(name))
        return (yield from self._element(Term("index", name, term.at, (term,)), scope))

    def _reduction(self, term: Term, scope: Axes) -> Recursion[Expr]:
        """Return the expression for a reduction such as `sum(j < 8: body)`."""
        if term.text not in _REDUCTIONS:
            raise Fault(f"{term.text!r} takes no axes", f"these do: {', '.join(_REDUCTIONS)}")
        axes = self._axes(term.args[:-1], scope)
        body = yield self._build(term.args[-1], scope + axes)
        nested = scope != self._outer
        return self.assembly.reduction(_REDUCTIONS[term.text], body, scope, axes, nested)

    def _element(self, term: Term, scope: Axes) -> Recursion[Expr]:
        """Return the load for `array[indices]`, which may leave out the axes of length 1.

        An index may run outside the array only if `else` gives the value that is read there.
        """
        array, *terms = term.args
        outside = terms.pop() if terms and terms[-1].text == "else" and terms[-1].args else None
        source, view, type = self._array(array)
        if len(terms) != len(view):
            shape, view = view, tuple(size for size in view if size > 1)
            if len(terms) != len(view):
                raise Fault(f"{array.text!r} has the shape {list(shape)}, not {len(terms)} axes")
        indices = []
        for position in terms:
            value = yield self._build(position, scope)
            with locating_faults(self.source, position.at):
                indices.append(_as_index(value))
        fill = self.arithmetic.constant(self.number(outside.args[0]) if outside else 0)
        number = as_integer(fill) if type is Type.INT else self.arithmetic.to_float(fill).number
        read = Load.of(source, view, indices, number)
        require_padded_size(read)
        if read.padded_dimensions and not outside:
            stray, size = read.index[read.padded_dimensions[0]], view[read.padded_dimensions[0]]
            raise self.source.error(
                terms[read.padded_dimensions[0]].at,
                f"this index runs from {stray.low} to {stray.high}, outside 0 to {size - 1}",
                "indices count from 0; to pad, end them with 'else 0'",
            )
        if type is Type.INT and not -(1 << 63) <= number < 1 << 63:
            raise Fault("the value after 'else' does not fit 64 bits")
        return load(read, type)

    def _array(self, term: Term) -> tuple[str | Table, Shape, Type]:
        """Return the source, shape and type of an array's name, or of `reshape(name, sizes)`."""
        reshapes = term.kind == "call" and term.text == "reshape"
        name = term.args[0] if reshapes else term
        if name.kind != "name" or name.text not in self.arrays:
            help = "declare it with 'input' or 'table', or define it further up"
            raise self.source.error(name.at, f"{name.text!r} is not defined", help)
        source = self.arrays[name.text]
        known = source if isinstance(source, Table) else self.assembly.values[source]
        view = self.shape(term.args[1:]) if reshapes else known.shape
        if math.prod(view) != math.prod(known.shape):
            raise Fault(f"the shape {list(known.shape)} cannot become {list(view)}")
        return source, view, known.type


def _as_index(value: Expr) -> Index:
    """Return an expression as an index: an affine one, or one read from a table of integers."""
    if affine := as_affine(value):
        return affine
    if value.op is Op.LOAD and value.type is Type.INT:
        read = value.load
        if isinstance(read.source, Table) and read.is_affine and not read.padded_dimensions:
            flat = Table(read.source.name, read.source.data.ravel(), Type.INT)
            return Indirect(flat, read.address).substitute({})
    raise Fault(
        "an index is a sum of whole multiples of axes, or an element of a table of integers",
        "for a position that is computed, use lookup(table, position)",
    )
