"""Turns the statements of an `.fx` file into a program."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

import numpy as np

from ...ir import Array, Expr, Input, Layer, Node, Op, Shape, Table, Type
from ...ir.affine import numbered_axes
from ...ir.expr import apply, broadcast_constant, clamp, const, to_float, to_int
from ...ir.program import Output, Program, Scan, State
from .assembly import Assembly, Axes
from .gather import Gatherer
from .indexed import IndexedBuilder
from .limits import require_size
from .operations import Arithmetic
from .source import Fault, Source, locating_faults
from .statements import Declaration, Formula, ScalarFormula, Statement, Statements
from .syntax import Term

_ITEM = re.compile(r"#.*|([^\s,#{}]+)")  # a comment, or one number of a table
_MOST_SCALARS = 1 << 24  # of one port of a scalar file
_DEEPEST_SCAN = 16


@dataclass
class _Block:
    """What has been declared so far in the whole file, or in the step of one scan."""

    heading: Declaration | None  # the `scan` line, or None for the file
    arrays: dict[str, str | Table]  # each name in the text, to its value's name or its table
    outer_nodes: list[Node] = field(default_factory=list)  # set aside until the scan ends
    layer: Layer | None = None  # the one that was current when the scan began
    inputs: list[tuple[Declaration, Input]] = field(default_factory=list)
    states: list[tuple[Declaration, Input]] = field(default_factory=list)
    outputs: list[Declaration] = field(default_factory=list)


def read_document(source: Source, stored: bool) -> Program:
    """Return the program of an `.fx` file.

    With `stored`, the program computes in the file's own number format, and its ports carry the
    stored integers. Otherwise it is real-valued, and ports with a scale are converted.
    """
    statements = Statements(source)
    number = Type(statements.header["number"])
    arithmetic = Arithmetic(number, number if stored else Type.REAL)
    reader = _ScalarReader if statements.header["syntax"] == "scalar" else _Reader
    return reader(source, arithmetic, stored).read(statements.found)


class _Reader:
    """Reads the statements of a file in the plain syntax, whose formulas are indexed."""

    def __init__(self, source: Source, arithmetic: Arithmetic, stored: bool) -> None:
        self.source, self.arithmetic, self.stored = source, arithmetic, stored
        self.assembly = Assembly()
        self.tables: dict[str, Table] = {}
        self.blocks = [_Block(None, {})]
        # Settings describe real values, so the file's float format does not round them.
        self.settings = IndexedBuilder(source, Arithmetic(Type.REAL, Type.REAL), self.assembly, {})

    def read(self, statements: list[Statement]) -> Program:
        """Return the program for the statements.

        Tables are read first, so they may stand anywhere.
        """
        for statement in statements:
            if isinstance(statement, Declaration) and statement.keyword == "table":
                with locating_faults(self.source, statement.name.at):
                    self.add_table(statement)
        for statement in statements:
            self.assembly.begin(statement.name.text, self.source, statement.name.at)
            with locating_faults(self.source, statement.name.at):
                if isinstance(statement, Declaration):
                    self.declare(statement)
                else:
                    self.add_formula(statement)
        if heading := self.blocks[-1].heading:
            raise self.source.error(heading.name.at, "this scan has no 'end'")
        (file,) = self.blocks
        for keyword, found in [("input", file.inputs), ("output", file.outputs)]:
            if not found:
                message, help = f"there is no {keyword}", f"add a line such as '{keyword} NAME'"
                raise self.source.error(len(self.source.text), message, help)
        return self.assembly.validate(self.build_program())

    def define(self, name: Term, value: str | Table) -> None:
        """Bind a name in the text to a value or a table, within the current block."""
        if name.text in self.blocks[-1].arrays:
            raise self.source.error(name.at, f"{name.text!r} is already defined")
        self.blocks[-1].arrays[name.text] = value

    def value(self, name: Term, shape: Shape | None) -> str:
        """Return the value that a name stands for, which must have as many elements as `shape`."""
        found = self.blocks[-1].arrays.get(name.text)
        if name.kind != "name" or not isinstance(found, str):
            raise self.source.error(name.at, f"{name.text!r} is not an input or a formula")
        size = self.assembly.values[found].size
        if shape is not None and size != math.prod(shape):
            message = f"{name.text!r} has {size} elements, and {math.prod(shape)} are needed"
            raise self.source.error(name.at, message)
        return found

    def add_formula(self, formula: Formula | ScalarFormula) -> None:
        """Add the stage for a formula, and define its name."""
        assert isinstance(formula, Formula)
        arrays = self.blocks[-1].arrays
        scope = IndexedBuilder(self.source, self.arithmetic, self.assembly, arrays, formula.parts)
        self.define(formula.name, scope.stage(formula.ranges, formula.value))

    def add_table(self, declared: Declaration) -> None:
        """Parse the numbers of a `table` declaration, and define its name."""
        shape, data = self.shape(declared), declared.settings["data"]
        arithmetic, numbers = self.arithmetic, []
        for item in _ITEM.finditer(data.text):
            try:
                if item[1]:
                    numbers.append(arithmetic.parse_number(item[1]))
            except Fault as fault:
                raise self.source.error(data.at + item.start(), *fault.args) from None
        if len(numbers) != (size := math.prod(shape)):
            raise Fault(f"this table has {len(numbers)} numbers, and its shape needs {size}")
        name = declared.name.text
        self.tables[name] = arithmetic.table(name, np.array(numbers, object).reshape(shape))
        self.define(declared.name, self.tables[name])

    def shape(self, declared: Declaration) -> Shape:
        """Return the shape in a declaration's brackets."""
        shape = self.settings.shape(declared.sizes)
        require_size(shape)
        return shape

    def declare(self, declared: Declaration) -> None:
        """Act on a declaration, by its keyword."""
        keyword, block = declared.keyword, self.blocks[-1]
        misplaced = {"scale", "zero", "initial"} if block.heading else {"of", "into"}
        for key in sorted(misplaced & declared.settings.keys()):
            where = "inside" if block.heading else "outside"
            raise self.source.error(declared.settings[key].at, f"{key!r} has no use {where} a scan")
        if keyword == "layer":
            kind, line = _text(declared, "kind"), _text(declared, "line")
            self.assembly.layer = Layer(declared.name.text, kind, line)
        elif keyword in ("input", "state"):
            self.add_port(declared)
        elif keyword == "output":
            block.outputs.append(declared)
        elif keyword == "scan":
            self.begin_scan(declared)
        elif keyword == "end":
            self.end_scan()

    def required(self, declared: Declaration, key: str) -> Term:
        """Return a setting that a declaration must have."""
        if key not in declared.settings:
            raise self.source.error(declared.name.at, f"this {declared.keyword} needs '{key}='")
        return declared.settings[key]

    def read_setting(self, declared: Declaration, key: str, shape: Shape, type: Type) -> Array:
        """Return a setting that is a number or a table, and must broadcast to `shape`."""
        term = self.required(declared, key)
        with locating_faults(self.source, term.at):
            table = self.tables.get(term.text) if term.kind == "name" else None
            if table is None:
                number = np.array(self.settings.number(term), object)
                table = self.settings.arithmetic.table(key, number)
            pairs = zip(reversed(table.shape), reversed(shape), strict=False)
            if len(table.shape) > len(shape) or any(own not in (1, size) for own, size in pairs):
                raise Fault(f"the shape {list(table.shape)} does not fit {list(shape)}")
            if type is Type.INT and table.type is not Type.INT:
                raise Fault(f"{key!r} must be whole, and written without a point")
            if key == "scale" and not np.all(np.isfinite(table.data) & (table.data != 0)):
                raise Fault("a scale must be finite, and not zero")
        return table.data

    def add_port(self, declared: Declaration) -> None:
        """Declare an input or a state, which holds integers if it has `low` and `high`.

        When the program is real-valued, a scaled integer port is real, and a stage quantises it.
        """
        block, shape, settings = self.blocks[-1], self.shape(declared), declared.settings
        label = _text(declared, "label")
        name = self.assembly.new_name("_in")
        label = label or ("" if name == declared.name.text else declared.name.text)
        source = Input(name, shape, self.arithmetic.type, label=label)
        if settings.keys() & {"low", "high", "scale", "zero"}:
            low, high = (
                self.read_setting(declared, key, shape, Type.INT) for key in ("low", "high")
            )
            if np.any(low > high):
                raise Fault("'low' is above 'high'")
            if self.stored or not settings.keys() & {"scale", "zero"}:
                source = Input(name, shape, Type.INT, low, high, label)
        self.assembly.add_input(source)
        if source.type is not Type.INT and "low" in settings:
            axes = numbered_axes(shape)
            scale, zero = self.scaling(declared, axes)
            codes = apply(Op.ROUND, self.assembly.element(name, axes) / scale) + zero
            codes = to_int(codes, int(low.min()), int(high.max()))
            if low.size > 1 or high.size > 1:
                codes = clamp(
                    codes, *(broadcast_constant("port", end, axes, Type.INT) for end in (low, high))
                )
            name = self.assembly.add(axes, codes)
        (block.inputs if declared.keyword == "input" else block.states).append((declared, source))
        self.define(declared.name, name)

    def scaling(self, declared: Declaration, axes: Axes) -> tuple[Expr, Expr]:
        """Return a port's scale and zero point as expressions over its axes, by default 1 and 0."""
        shape = tuple(axis.size for axis in axes)
        scale, zero = (
            broadcast_constant(
                "port", self.read_setting(declared, key, shape, type), axes, Type.REAL
            )
            if key in declared.settings
            else const(default, Type.REAL)
            for key, type, default in [("scale", Type.REAL, 1), ("zero", Type.INT, 0)]
        )
        return scale, zero

    def build_output(self, declared: Declaration) -> Output:
        """Return the output for a declaration. A real-valued program dequantises a scaled one."""
        self.assembly.begin(declared.name.text, self.source, declared.name.at)
        with locating_faults(self.source, declared.name.at):
            given = self.shape(declared) if declared.sizes else None
            name = self.value(declared.name, given)
            value = self.assembly.values[name]
            # Without brackets a value keeps its shape, unless it is one number.
            shape = given or (value.shape if value.size > 1 else ())
            if declared.settings.keys() & {"scale", "zero"} and not self.stored:
                axes = numbered_axes(shape)
                scale, zero = self.scaling(declared, axes)
                real = to_float(self.assembly.element(name, axes), Type.REAL)
                name = self.assembly.add(axes, (real - zero) * scale)
        return Output(name, shape, _text(declared, "label"))

    def build_state(self, declared: Declaration, source: Input) -> State:
        """Return a declared state, with its next value and, outside a scan, its initial one."""
        self.assembly.begin(declared.name.text, self.source, declared.name.at)
        with locating_faults(self.source, declared.name.at):
            following = self.value(self.required(declared, "next"), source.shape)
        if self.blocks[-1].heading:
            return State(source, following)
        initial = np.zeros(source.shape, source.type.dtype)
        if "initial" in declared.settings:
            initial[...] = self.read_setting(declared, "initial", source.shape, source.type)
        return State(source, following, initial)

    def build_program(self) -> Program:
        """Return the program of the current block, once all its statements have been read."""
        block = self.blocks[-1]
        outputs = tuple(map(self.build_output, block.outputs))
        states = tuple(self.build_state(*state) for state in block.states)
        inputs = tuple(source for _, source in block.inputs)
        return Program(inputs, tuple(self.assembly.nodes), outputs, states)

    def begin_scan(self, declared: Declaration) -> None:
        """Open the block of a scan's step, which sees the file's tables and none of its values."""
        if len(self.shape(declared)) != 1:
            raise Fault("a scan needs its number of steps, as in 'scan steps[20]'")
        if _text(declared, "order") not in ("", "forward", "backward"):
            raise Fault("the order of a scan is forward or backward")
        if len(self.blocks) > _DEEPEST_SCAN:
            raise Fault(f"scans nest deeper than the limit of {_DEEPEST_SCAN}")
        nodes, self.assembly.nodes = self.assembly.nodes, []
        self.blocks.append(_Block(declared, dict(self.tables), nodes, self.assembly.layer))
        self.assembly.forget_hoisted()

    def end_scan(self) -> None:
        """Close the current block, and add it as a `Scan` to the block around it."""
        block = self.blocks[-1]
        if not (heading := block.heading):
            raise Fault("there is no scan to end")
        if not block.inputs + block.states:
            raise Fault("this scan has no input and no state")
        step, (length,) = self.build_program(), self.shape(heading)
        self.blocks.pop()
        self.assembly.nodes, self.assembly.layer = block.outer_nodes, block.layer
        self.assembly.forget_hoisted()
        sequences, initial = (
            tuple(self.value(self.required(d, "of"), (n, *source.shape)) for d, source in ports)
            for n, ports in [(length, block.inputs), (1, block.states)]
        )
        results = tuple(
            self.add_result(declared, output.source, (length, *output.shape))
            for declared, output in zip(block.outputs, step.outputs, strict=True)
        )
        finals = tuple(self.add_result(d, source.name, source.shape) for d, source in block.states)
        self.assembly.begin(heading.name.text, self.source, heading.name.at)
        backward = _text(heading, "order") == "backward"
        name, layer = self.assembly.new_name(), block.layer or Layer(heading.name.text)
        scan = Scan(name, step, length, backward, sequences, initial, results, finals, layer)
        self.assembly.nodes.append(scan)

    def add_result(self, declared: Declaration, like: str, shape: Shape) -> str:
        """Define a scan's result under the name in `into`, typed as the step's value `like`."""
        into = self.required(declared, "into")
        if into.kind != "name":
            raise self.source.error(into.at, "expected a name")
        require_size(shape)
        self.assembly.begin(into.text, self.source, into.at)
        name = self.assembly.add_scan_result(like, shape)
        self.define(into, name)
        return name


class _ScalarReader(_Reader):
    """Reads a file in the scalar syntax, in which each formula computes one number.

    The elements of a port `x` are `x_1`, `x_2` and so on, in row-major order.
    """

    def __init__(self, source: Source, arithmetic: Arithmetic, stored: bool) -> None:
        super().__init__(source, arithmetic, stored)
        self.gatherer = Gatherer(arithmetic, self.assembly, exact=stored)

    def define(self, name: Term, value: str | Table) -> None:
        """Bind a name, and give each element of a value a scalar name of its own."""
        super().define(name, value)
        if isinstance(value, Table):
            self.gatherer.add_table(name.text, value)
            return
        shape = self.assembly.values[value].shape
        require_size(shape, _MOST_SCALARS)
        self.gatherer.add_value(_element_names(name.text, shape), value)
        if not shape:
            self.gatherer.add(name.text, "", self.source.excerpt(name.at, f"{name.text}_1"))

    def add_formula(self, formula: Formula | ScalarFormula) -> None:
        assert isinstance(formula, ScalarFormula)
        name = formula.name.text
        # With the sign moved onto its number, a subtraction is one more like term of a sum.
        text = self.source.text[formula.start : formula.end].replace(" - ", " +-")
        self.gatherer.add(name, name.rpartition("_")[0], self.source.excerpt(formula.start, text))

    def value(self, name: Term, shape: Shape | None) -> str:
        """Return a value that collects the scalar of this name, or else the port's elements."""
        require_size(shape or (), _MOST_SCALARS)
        is_scalar = not shape and name.text in self.gatherer.leaves
        names = [name.text] if is_scalar else _element_names(name.text, shape or ())
        return self.gatherer.collect(names)

    def begin_scan(self, declared: Declaration) -> None:
        raise Fault("a scalar file has no scans")

    def build_program(self) -> Program:
        self.gatherer.build()
        return super().build_program()


def _element_names(name: str, shape: Shape) -> list[str]:
    """Return the scalar names of a port's elements: `x_1`, `x_2` and so on."""
    return [f"{name}_{n}" for n in range(1, math.prod(shape) + 1)]


def _text(declared: Declaration, key: str) -> str:
    """Return the text of a setting, or "" if the declaration lacks it."""
    return declared.settings[key].text if key in declared.settings else ""
