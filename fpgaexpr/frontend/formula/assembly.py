"""Collects the stages that formulas become, names them, and remembers where each was written."""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import Error
from ...ir import Axis, Expr, Input, Layer, Load, Node, Op, Program, Shape, Stage
from ...ir.check import IllegalProgram, check
from ...ir.expr import apply, load
from ...ir.names import VALUE_NAME, Namer
from ...ir.program import Signature
from .limits import MOST_TERMS, IntegerSizes, require_size
from .source import Source

Axes = tuple[Axis, ...]


class Assembly:
    """The nodes of a program under construction, and the signature of every named value."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.values: dict[str, Signature] = {}
        self.layer: Layer | None = None
        self.sizes = IntegerSizes()
        self._namer = Namer()
        self._places: dict[str, tuple[Source, int]] = {}
        self._hint, self._place = "", (Source("", ""), 0)
        self._reduce_axes: Axes = ()
        self._hoisted: dict[tuple[Expr, Axes], Expr] = {}

    def begin(self, hint: str, source: Source, at: int) -> None:
        """Set the name that the next values are called after, and their place in the text."""
        self._hint, self._place, self._reduce_axes = hint, (source, at), ()

    def new_name(self, suffix: str = "_out") -> str:
        """Return an unused name for an input ("_in") or a stage ("_out"), based on the hint."""
        if VALUE_NAME.fullmatch(self._hint):
            stem, _, ending = self._hint.rpartition("_")
            name = self._namer.fresh(stem, f"_{ending}")
        else:
            name = (self._namer.input if suffix == "_in" else self._namer.value)(self._hint)
        self._places[name] = self._place
        return name

    def add_input(self, source: Input) -> None:
        """Record the signature and the range of an input."""
        self.values[source.name] = Signature(source.shape, source.type)
        self.sizes.add_input(source)

    def add_scan_result(self, other: str, shape: Shape) -> str:
        """Declare and name a result of a scan, with the type and range of the step's `other`."""
        name = self.new_name()
        self.values[name] = Signature(shape, self.values[other].type)
        if other in self.sizes.values:
            self.sizes.values[name] = self.sizes.values[other]
        return name

    def forget_hoisted(self) -> None:
        """Stop reusing hoisted reductions, which cannot be read across the border of a scan."""
        self._hoisted.clear()

    def reduction(self, op: Op, term: Expr, outer: Axes, axes: Axes, nested: bool) -> Expr:
        """Return an expression that reduces `term` over `axes`, inside the axes `outer`.

        A stage has one set of reduction axes. A reduction that is `nested` in another, or that
        needs different axes, is hoisted into a stage of its own, and a load of that is returned.
        """
        require_size([axis.size for axis in outer + axes], MOST_TERMS)
        node = apply(op, term)
        if not nested and self._reduce_axes in ((), axes):
            self._reduce_axes = axes
            return node
        used = tuple(axis for axis in outer if axis in term.axes)
        if (node, axes) not in self._hoisted:
            self._hoisted[node, axes] = self.element(self.add(used, node, axes), used)
        return self._hoisted[node, axes]

    def finish(self, axes: Axes, value: Expr) -> str:
        """Add the stage being built, with the reduction axes it took on, and return its name."""
        reduce_axes, self._reduce_axes = self._reduce_axes, ()
        return self.add(axes, value, reduce_axes)

    def add(self, axes: Axes, value: Expr, reduce_axes: Axes = ()) -> str:
        """Add the stage `result[axes] = value`, and return its name."""
        require_size([axis.size for axis in axes])
        stage = Stage(self.new_name(), axes, reduce_axes, value, self.layer or Layer(self._hint))
        self.sizes.add_stage(stage)
        self.nodes.append(stage)
        self.values[stage.name] = Signature(stage.shape, stage.type)
        return stage.name

    def element(self, name: str, axes: Sequence[Axis]) -> Expr:
        """Return the load of a value that is reshaped to `axes` and indexed by them."""
        return load(Load.of(name, tuple(a.size for a in axes), axes), self.values[name].type)

    def validate(self, program: Program) -> Program:
        """Return the program if it is legal, and otherwise raise an error at the faulty formula."""
        try:
            check(program)
        except IllegalProgram as illegal:
            raise self._error(str(illegal)) from illegal
        except ValueError as empty:  # the proof found no element of a table within reach
            raise self._error("a lookup runs off its table") from empty
        return program

    def _error(self, message: str) -> Error:
        """Return an error at the formula of the value whose name starts the message."""
        source, at = self._places.get(message.split()[0], self._place)
        return source.error(at, message, "clamp the integer with min and max")
