"""Evaluates the formulas of the folder above this file, and compares them with its stored vectors.

It needs only Python, and shares no code with fpgaexpr. Integers must be equal. Floats may differ
by rounding, because functions such as `exp` come from this machine's library.
"""

from __future__ import annotations

import json
import math
import operator
import re
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

Number = Any  # an int or a float

SLACK = {"float32": 1e-4, "float64": 1e-9}  # of a row's largest output
TOKEN = re.compile(
    r"""\#.*|"(?:[^"\\]|\\.)*"|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\w+|\*\*|<<|>>|<>|[<>=!]=|\S|\n"""
)
# The binary operators by precedence, the loosest first. The empty level is that of a sign.
LEVELS = ["min max", "< <= > >= = == <> !=", "<< >> & |", "+ -", "* /", "", "^ **"]
BINDING = {symbol: level for level, symbols in enumerate(LEVELS) for symbol in symbols.split()}
SIGN = LEVELS.index("")
CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan, "Inf": math.inf, "NaN": math.nan}
REDUCTIONS = {"sum": "+", "product": "*", "max": "max", "min": "min"}


def ieee(function: Callable[..., float], pole: float | None = None) -> Callable[..., float]:
    """Wrap a function of `math` so that it gives an infinity or NaN where Python would raise.

    `pole` is the argument at which it is infinite, as 0 is for the logarithm.
    """

    def total(x: float, *others: float) -> float:
        try:
            return float(function(x, *others))
        except OverflowError:
            return -math.inf if x < 0 and (not others or others[0] % 2 == 1) else math.inf
        except ValueError:
            return math.nan if x != pole else math.inf if others else -math.inf

    return total


def operations(number: str) -> dict[str, Callable[..., Number]]:
    """Return each operator and function by its spelling. In float32, each rounds its result."""
    exp, codes = ieee(math.exp), "fI" if number == "float32" else "dQ"

    def recast(x: Number, old: str, new: str) -> Number:
        return struct.unpack(new, struct.pack(old, x))[0]

    narrow = ieee(lambda x: recast(x, "<f", "<f"))

    def rounded(function: Callable[..., Number]) -> Callable[..., Number]:
        return lambda *args: narrow(y) if isinstance(y := function(*args), float) else y

    named = {
        "add": "+", "sub": "-", "mul": "*", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
        "eq": "= ==", "ne": "<> !=", "lshift": "<<", "rshift": ">>", "and_": "&", "or_": "|",
        "xor": "xor", "neg": "neg", "pos": "pos", "abs": "abs",
    }  # fmt: skip
    library = ("exp", "expm1", "sqrt", "sin", "cos", "tan", "atan", "tanh", "erf")
    table: dict[str, Callable[..., Number]] = {
        **{s: getattr(operator, name) for name, symbols in named.items() for s in symbols.split()},
        **{name: ieee(getattr(math, name)) for name in library},
        **dict.fromkeys(["log", "ln"], ieee(math.log, 0)),
        **dict.fromkeys(["^", "**"], ieee(math.pow, 0)),
        "/": lambda a, b: a / b if b else a * math.copysign(math.inf, b),
        "log1p": ieee(math.log1p, -1),
        "sigmoid": lambda x: 1 / (1 + exp(-x)),
        "floor": ieee(math.floor),
        "round": ieee(round),
        "min": lambda *xs: reduce(lambda a, b: b if b < a or b != b else a, xs),
        "max": lambda *xs: reduce(lambda a, b: b if a < b or b != b else a, xs),
        "if": lambda condition, a, b: a if condition else b,
        "int": lambda x, low, high: int(min(x, high)) if x > low else low,
        "float": float,
        "bit_length": int.bit_length,
        "to_bits": lambda x: recast(x, codes[0], codes[1]),
        "from_bits": lambda n: recast(n % 256 ** struct.calcsize(codes[1]), codes[1], codes[0]),
    }
    return {k: rounded(f) for k, f in table.items()} if number == "float32" else table


class _Array(NamedTuple):
    """A value or a table, with its elements in row-major order."""

    shape: Sequence[int]
    data: list[Number]

    def at(self, indices: Sequence[int], outside: Number = None) -> Number:
        """Return an element, or `outside` if out of bounds. Sizes of 1 need no index."""
        shape = self.shape if len(indices) == len(self.shape) else [n for n in self.shape if n > 1]
        position = 0
        for index, size in zip(indices, shape, strict=True):
            if not 0 <= index < size:
                return outside
            position = position * size + index
        return self.data[position]


class _Scope(dict[str, Number]):
    """One point of a formula: its axes, and the `where` parts that have been needed so far."""

    def __init__(self, arrays: dict[str, _Array], parts: dict[str, Term], axes: dict[str, int]):
        super().__init__(axes)
        self.arrays, self.parts, self.axes = arrays, parts, axes

    def __missing__(self, name: str) -> Number:
        if name in self.parts:
            return self.setdefault(name, self.parts[name](self))
        return self.arrays[name].data[0] if name in self.arrays else CONSTANTS[name]

    def points(self, axes: dict[str, int]) -> Iterator[_Scope]:
        """Yield a scope for each point of more axes, in row-major order."""
        for point in product(*map(range, axes.values())):
            yield _Scope(self.arrays, self.parts, self.axes | dict(zip(axes, point, strict=True)))


Term = Callable[[_Scope], Number]


class _Parser:
    """A precedence-climbing parser that turns expressions into functions of a scope.

    `integer` converts a numeral that has no point. It is `float` for paceval, which has no
    integers.
    """

    def __init__(self, path: Path, number: str, integer: Callable[[str], Number] = int) -> None:
        tokens = TOKEN.findall(path.read_text("utf-8-sig"))
        self.ahead = [token for token in reversed(tokens) if token[0] != "#"]
        self.operations, self.integer, self.depth, self.next = operations(number), integer, 0, ""
        self.take()

    def take(self, *expected: str) -> str:
        """Consume the next token, which must be among `expected` if any are given.

        A line goes on inside brackets and after an operator.
        """
        token = self.next
        if expected and token not in expected:
            raise ValueError(f"expected {expected[0]!r}, but found {token!r}")
        self.depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        while self.ahead[-1:] == ["\n"] and (self.depth or token in BINDING):
            self.ahead.pop()
        self.next = self.ahead.pop() if self.ahead else ""
        return token

    def accept(self, token: str) -> bool:
        return self.next == token and bool(self.take())

    def listed(self, item: Callable[[], Any]) -> list[Any]:
        """Parse items that are separated by commas."""
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def number(self) -> Number:
        sign, text = "neg" if self.accept("-") else "pos", self.take()
        value = self.integer(text) if text.isdigit() else CONSTANTS.get(text) or float(text)
        return self.operations[sign](value)

    def axis(self) -> tuple[str, int]:
        name, _, size = self.take(), self.take("<"), self.take()
        return name, int(size)

    def expression(self, loosest: int = 0) -> Term:
        """Parse an expression, up to the first operator of a level below `loosest`."""
        first, rest = self.operand(), []
        while (level := BINDING.get(self.next, -1)) >= loosest:
            rest.append((self.operations[self.take()], self.expression(min(level + 1, SIGN))))

        def chain(scope: _Scope) -> Number:
            value = first(scope)
            for operation, term in rest:
                value = operation(value, term(scope))
            return value

        return chain if rest else first

    def operand(self) -> Term:
        """Parse a signed or bracketed expression, a number, a call, an element or a name."""
        if self.next in ("-", "+"):
            sign = self.operations["neg" if self.take() == "-" else "pos"]
            signed = self.expression(SIGN)
            return lambda scope: sign(signed(scope))
        if self.accept("("):
            return self.closed(self.expression(), ")")
        if not self.next.isidentifier():
            value = self.number()
            return lambda _: value
        name = self.take()
        if self.accept("("):
            return self.call(name)
        return self.element(name) if self.next == "[" else lambda scope: scope[name]

    def closed(self, term: Term, bracket: str) -> Term:
        """Consume a closing bracket, and return the term that it ends."""
        self.take(bracket)
        return term

    def call(self, name: str) -> Term:
        """Parse the rest of a call: a reshape, a lookup, a reduction or a function."""
        if name == "reshape":
            array, *view = self.listed(self.take)
            self.take(")")
            return self.element(array, list(map(int, view)))
        if name == "lookup":
            table, _, at = self.take(), self.take(","), self.expression()
            return self.closed(lambda scope: scope.arrays[table].at([at(scope)]), ")")
        if name in REDUCTIONS and self.has_axes():
            axes, _, body = dict(self.listed(self.axis)), self.take(":"), self.expression()
            combine = self.operations[REDUCTIONS[name]]
            return self.closed(lambda scope: reduce(combine, map(body, scope.points(axes))), ")")
        function, args = self.operations[name], self.listed(self.expression)
        return self.closed(lambda scope: function(*[arg(scope) for arg in args]), ")")

    def has_axes(self) -> bool:
        """Look ahead to tell the reduction `max(i < 3: ...)` from the call `max(i < 3, ...)`."""
        marks = (token for token in reversed(self.ahead) if token in (":", "(", ")", "["))
        return self.next != "(" and next(marks, "") == ":"

    def element(self, name: str, view: Sequence[int] | None = None) -> Term:
        """Parse the brackets of `name[i, j else fill]`. With `view`, reshape the array first."""
        self.take("[")
        indices = [] if self.next == "]" else self.listed(self.expression)
        outside = self.number() if self.accept("else") else None

        def read(scope: _Scope) -> Number:
            array = scope.arrays[name] if view is None else _Array(view, scope.arrays[name].data)
            return array.at([index(scope) for index in indices], outside)

        return self.closed(read, "]")


class _Port(NamedTuple):
    """A declaration, written `name[shape] key=value ...`."""

    name: str
    shape: list[int]
    settings: dict[str, Any]


class _Block:
    """A complete `.fx` file, or the step of a scan, parsed into steps that compute arrays."""

    def __init__(self, parser: _Parser, tables: dict[str, _Array], scalar: bool = False) -> None:
        self.parser, self.tables, self.scalar = parser, tables, scalar
        self.ports: dict[str, list[_Port]] = {"input": [], "state": [], "output": [], "layer": []}
        self.steps: list[Callable[[dict[str, _Array]], None]] = []
        parts: dict[str, Term] = {}
        while word := parser.take():
            if word == "\n":
                continue
            if parser.next in ("=", "["):
                self.formula(word, parts := {})
            elif word == "end":
                break
            elif word == "where":
                name, _ = parser.take(), parser.take("=")
                parts[name] = parser.expression()
            elif word == "table":
                self.table(self.port())
            elif word == "scan":
                self.scan(self.port())
            elif word in ("format", "syntax", "number"):
                parser.take()
            else:
                self.ports[word] += parser.listed(self.port)

    def port(self) -> _Port:
        parser = self.parser
        port = _Port(parser.take(), [], {})
        if parser.accept("["):
            port.shape.extend(parser.listed(parser.number))
            parser.take("]")
        while parser.next.isidentifier():
            key, _ = parser.take(), parser.take("=")
            is_text = parser.next.isidentifier() or parser.next[0] == '"'
            port.settings[key] = parser.take() if is_text else parser.number()
        return port

    def table(self, port: _Port) -> None:
        self.parser.take("{")
        data = []
        while not self.parser.accept("}"):
            data.append(self.parser.number())
            self.parser.accept(",")
        self.tables[port.name] = _Array(port.shape, data)

    def formula(self, name: str, parts: dict[str, Term]) -> None:
        """Parse a formula into a step. The `where` lines that follow are added to `parts`."""
        parser, axes = self.parser, {}
        if parser.accept("["):
            axes = dict(parser.listed(parser.axis))
            parser.take("]")
        _, value, _ = parser.take("="), parser.expression(), parser.take("\n", "")

        def step(arrays: dict[str, _Array]) -> None:
            points = _Scope(arrays, parts, {}).points(axes)
            arrays[name] = _Array(list(axes.values()), list(map(value, points)))

        self.steps.append(step)

    def scan(self, heading: _Port) -> None:
        """Parse a scan's block into a step that runs it at each position of its sequences."""
        body, (length,) = _Block(self.parser, self.tables), heading.shape
        order = -1 if heading.settings.get("order") == "backward" else 1

        def step(arrays: dict[str, _Array]) -> None:
            sequences, states = (
                [arrays[port.settings["of"]].data for port in body.ports[kind]]
                for kind in ("input", "state")
            )
            results = {}
            for t in range(length)[::order]:
                now = [x[t * len(x) // length : (t + 1) * len(x) // length] for x in sequences]
                results[t], states = body.run(now, states)
            for n, port in enumerate(body.ports["output"]):
                data = [x for t in range(length) for x in results[t][n]]
                arrays[port.settings["into"]] = _Array([length, *port.shape], data)
            for port, data in zip(body.ports["state"], states, strict=True):
                arrays[port.settings["into"]] = _Array(port.shape, data)

        self.steps.append(step)

    def run(self, inputs: list[list[Number]], states: list[list[Number]]) -> tuple[Any, Any]:
        """Evaluate the block once, and return its outputs and its next states."""
        arrays, sources = dict(self.tables), self.ports["input"] + self.ports["state"]
        for port, data in zip(sources, inputs + states, strict=True):
            arrays[port.name] = _Array(port.shape, data)
            if self.scalar:
                arrays.update((f"{port.name}_{n}", _Array([], [x])) for n, x in enumerate(data, 1))
        for step in self.steps:
            step(arrays)

        def value(name: str, shape: Sequence[int]) -> list[Number]:
            if name in arrays:
                return arrays[name].data
            return [arrays[f"{name}_{n + 1}"].data[0] for n in range(math.prod(shape))]

        outputs = [value(port.name, port.shape) for port in self.ports["output"]]
        return outputs, [value(port.settings["next"], port.shape) for port in self.ports["state"]]

    def setting(self, port: _Port, key: str) -> list[Number]:
        """Return a setting, which is a number or a table, broadcast to each element of the port."""
        given = port.settings.get(key, 0)
        table = self.tables.get(given) or _Array([], [CONSTANTS.get(given, given)])
        skipped = len(port.shape) - len(table.shape)
        return [
            table.at([i % size for i, size in zip(point[skipped:], table.shape, strict=True)])
            for point in product(*map(range, port.shape))
        ]


def run_file(path: Path, syntax: str, number: str, rows: list[list[float]]) -> Iterator[Any]:
    """Yield an `.fx` file's outputs for each row. With state, rows are consecutive steps."""
    block = _Block(_Parser(path, number), {}, syntax == "scalar")
    states = [block.setting(port, "initial") for port in block.ports["state"]]
    for row in map(iter, rows):
        inputs = []
        for port in block.ports["input"]:
            data: list[Number] = [next(row) for _ in range(math.prod(port.shape))]
            if "low" in port.settings:
                limits = block.setting(port, "low"), block.setting(port, "high")
                data = list(map(block.parser.operations["int"], data, *limits))
            inputs.append(list(map(block.parser.operations["pos"], data)))
        outputs, states = block.run(inputs, states)
        yield [x for output in outputs for x in output]


def run_paceval(folder: Path, number: str, rows: list[list[float]]) -> list[Any]:
    """Return a paceval folder's outputs for each row of inputs."""
    names = (folder / "paceval_variablesString.txt").read_text("utf-8-sig").split()
    layers = (folder / "paceval_layerVariableNames.txt").read_text("utf-8-sig").strip()
    scopes = [_Scope({}, {}, {}) for _ in rows]
    for scope, row in zip(scopes, rows, strict=True):
        scope.update(zip(names, row, strict=True))
    for name in layers.split():
        parser = _Parser(folder / "formulas" / f"{name}.txt", number, float)
        value, _ = parser.expression(), parser.take("\n", "")
        for scope in scopes:
            scope[name] = value(scope)
    return [[scope[name] for name in layers.splitlines()[-1].split()] for scope in scopes]


def read_rows(folder: Path, pattern: str) -> list[list[float]]:
    lines = (line for path in sorted(folder.glob(pattern)) for line in path.read_text().split())
    return [list(map(float, re.split("[,;]", line))) for line in lines]


def check(folder: Path) -> str:
    """Compare a folder's formulas with its vectors. Return the verdict, or raise ValueError."""
    manifest = json.loads((folder / "manifest.json").read_bytes())
    syntax, number = manifest["syntax"], manifest["number"]
    if syntax == "paceval":
        expected = read_rows(folder, "examples/*.expected_output")
        found = run_paceval(folder, number, read_rows(folder, "examples/*.sample"))
    else:
        expected, path = read_rows(folder, "vectors/outputs.csv"), folder / manifest["sources"][-1]
        found = list(run_file(path, syntax, number, read_rows(folder, "vectors/inputs.csv")))
    if not expected:
        raise ValueError("there are no stored vectors; very large inputs have none")
    for row, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        slack = SLACK.get(number, 0) * max(map(abs, filter(math.isfinite, theirs)), default=0)
        for x, y in zip(ours, theirs, strict=True):
            if not (x == y or abs(x - y) <= slack or (x != x and y != y)):
                raise ValueError(f"vector {row} gives {x}, where {y} is stored")
    return f"PASS: {len(expected)} vectors"


if __name__ == "__main__":
    sys.setrecursionlimit(1_000_000)
    try:
        print(check(Path(__file__).resolve().parent.parent))
    except KeyError as error:
        sys.exit(f"FAIL: {error} is not defined")
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"FAIL: {error}")
