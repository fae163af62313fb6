"""The tokeniser and the expression parser, which every syntax of formulas shares."""

from __future__ import annotations

import re
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, TypeVar

from ...errors import Error
from .source import Source

T = TypeVar("T")
# A recursive function written as a generator, so that nesting is limited only by memory. It yields
# each recursive call, and is sent that call's result.
Recursion = Generator[Any, Any, T]

NUMBER = r"(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?\d++)?+"
NAME = r"[A-Za-z_]\w*+"
_TOKEN = re.compile(
    rf"""(?:[ \t\r\f]++|\#.*+)*+
    (?: (?P<number>{NUMBER}) | (?P<name>{NAME}) | (?P<newline>\n) | (?P<end>\Z)
      | (?P<string>"(?:[^"\\\n]|\\.)*+") | (?P<numbers>\{{(?:[^\#{{}}]++|\#.*+)*+\}})
      | (?P<symbol>\*\*|<<|>>|<>|[<>=!]=|.) )""",
    re.VERBOSE | re.ASCII,
)

# Operator precedence, from the loosest to the tightest.
_CHOICE, _COMPARISON, _BITS, _SUM, _PRODUCT, _SIGN, _POWER = range(7)
_PRECEDENCE = {
    **dict.fromkeys(["min", "max"], _CHOICE),
    **dict.fromkeys(["<", "<=", ">", ">=", "=", "==", "<>", "!="], _COMPARISON),
    **dict.fromkeys(["<<", ">>", "&", "|"], _BITS),
    **dict.fromkeys(["+", "-"], _SUM),
    **dict.fromkeys(["*", "/"], _PRODUCT),
    **dict.fromkeys(["^", "**"], _POWER),
}


@dataclass(eq=False, repr=False, slots=True)
class Term:
    """A token or a node of the syntax tree, which starts at the offset `at` in the text.

    A node's `kind` is "number", "name", "call" (of an operator or a function), "index" or
    "reduction". An index has as `args` the array, the indices and perhaps an `else` call. A
    reduction has its ranges, which are `<` calls, and then its body.
    """

    kind: str
    text: str
    at: int
    args: tuple[Term, ...] = ()


def trampoline(recursion: Recursion[T]) -> T:
    """Run a `Recursion` on an explicit stack, and return its result."""
    stack, result = [recursion], None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as returned:
            stack.pop()
            result = returned.value
    return result  # type: ignore[return-value]


def _needs_parentheses(first: str, second: str) -> bool:
    """Return whether languages disagree on which of two adjacent operators applies first."""
    levels = {_PRECEDENCE[first], _PRECEDENCE[second]}
    return levels == {_COMPARISON} or (first != second and bool(levels & {_CHOICE, _BITS}))


class Parser:
    """A precedence-climbing parser, whose `kind`, `text` and `at` describe the next token.

    Inside brackets, newlines are skipped. `depth` is the number of brackets open at the start.
    """

    def __init__(self, source: Source, depth: int = 0) -> None:
        self.source, self._depth = source, depth
        self.kind, self.text, self.at = "", "", 0
        self.seek(0)

    def seek(self, position: int) -> None:
        """Make the first token at or after an offset the next token."""
        while True:
            match = _TOKEN.match(self.source.text, position)
            assert match and match.lastgroup
            self.kind, position = match.lastgroup, match.end()
            if self.kind != "newline" or not self._depth:
                break
        self.text, self.at = match[self.kind], match.start(self.kind)

    def take(self) -> Term:
        """Consume the next token and return it."""
        token = Term(self.kind, self.text, self.at)
        self._depth += {"(": 1, "[": 1, ")": -1, "]": -1}.get(token.text, 0)
        self.seek(self.at + len(self.text))
        return token

    def accept(self, text: str) -> bool:
        """Consume the next token if it has this text, and return whether it did."""
        return self.text == text and bool(self.take())

    def expect(self, text: str) -> None:
        """Consume the next token, which must have this text."""
        if not self.accept(text):
            raise self.unexpected(repr(text))

    def expect_kind(self, kind: str, wanted: str | None = None) -> Term:
        """Consume and return the next token, which must be of this kind.

        `wanted` words the error.
        """
        if self.kind != kind:
            raise self.unexpected(wanted or f"a {kind}")
        return self.take()

    def skip_newlines(self) -> None:
        while self.kind == "newline":
            self.take()

    def unexpected(self, wanted: str) -> Error:
        """Return the error for finding the next token where `wanted` should be."""
        ends = {"newline": "the end of the line", "end": "nothing more"}
        found = ends.get(self.kind, ascii(self.text[:20]))
        return self.source.error(self.at, f"expected {wanted}, but found {found}")

    def expression(self) -> Term:
        """Parse one expression and return its tree."""
        return trampoline(self._expression(_CHOICE))

    def _expression(self, loosest: int) -> Recursion[Term]:
        """Parse an expression, and stop at an operator that binds less tightly than `loosest`."""
        if self.text in ("-", "+"):
            sign = self.take()
            left: Term = yield self._expression(_SIGN)
            left = Term("call", "neg", sign.at, (left,)) if sign.text == "-" else left
        elif self.accept("("):
            left = yield self._expression(_CHOICE)
            self.expect(")")
        elif self.kind == "name":
            left = yield self._after_name(self.take())
        else:
            left = self.expect_kind("number", "a number, a name or '('")
        previous = None
        while (precedence := _PRECEDENCE.get(self.text, -1)) >= loosest:
            operator = self.take()
            self.skip_newlines()
            if previous and _needs_parentheses(previous, operator.text):
                message = f"it is unclear whether {previous!r} or {operator.text!r} applies first"
                raise self.source.error(operator.at, message, "add parentheses")
            tight = precedence in (_CHOICE, _BITS, _POWER)
            right = yield self._expression(_SIGN if tight else precedence + 1)
            left, previous = Term("call", operator.text, operator.at, (left, right)), operator.text
        return left

    def _after_name(self, term: Term) -> Recursion[Term]:
        """Parse what may follow a name: the arguments of a call or reduction, and then an index."""
        if self.accept("("):
            args = yield self._comma_list()
            term = Term("call", term.text, term.at, args)
            if self.accept(":"):
                body = yield self._expression(_CHOICE)
                term = Term("reduction", term.text, term.at, (*args, body))
            self.expect(")")
        if self.accept("["):
            args = () if self.text == "]" else (yield self._comma_list())
            if self.text == "else":
                word = self.take()
                args += (Term("call", "else", word.at, ((yield self._expression(_SIGN)),)),)
            self.expect("]")
            term = Term("index", term.text, term.at, (term, *args))
        return term

    def _comma_list(self) -> Recursion[tuple[Term, ...]]:
        """Parse one or more expressions with commas between them."""
        items = [(yield self._expression(_CHOICE))]
        while self.accept(","):
            items.append((yield self._expression(_CHOICE)))
        return tuple(items)
