"""Indented C, line by line."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

WIDTH = 100


class Text:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def line(self, text: str) -> None:
        self._lines.append(text if not text or text[0] == "#" else "    " * self._depth + text)

    def lines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.line(line)

    def invoke(self, function: str, arguments: Iterable[str]) -> None:
        *lines, last = call(function, arguments)
        self.lines([*lines, f"{last};"])

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loops(self, counts: Iterable[tuple[str, int]], hint: str = "") -> Iterator[None]:
        """A loop for each variable that takes several values. `hint` goes before the innermost."""
        needed = [(variable, count) for variable, count in counts if count > 1]
        with ExitStack() as stack:
            for variable, count in needed:
                if hint and variable == needed[-1][0]:
                    self.line(hint)
                header = f"for (int {variable} = 0; {variable} < {count}; {variable}++)"
                stack.enter_context(self.block(header))
            yield

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)


def call(function: str, arguments: Iterable[str]) -> list[str]:
    """The lines of a call or a declaration, with one argument to a line if it is long."""
    listed = list(arguments)
    whole = f"{function}({', '.join(listed)})"
    if len(whole) <= WIDTH - 8:
        return [whole]
    return [f"{function}(", *(f"    {a}," for a in listed[:-1]), f"    {listed[-1]})"]


def plus(pointer: str, offset: object) -> str:
    """A pointer moved by a number or by a printed sum, which is added whole to stay in bounds."""
    text = str(offset)
    if text == "0":
        return pointer
    return f"{pointer} + ({text})" if " " in text or text[0] == "-" else f"{pointer} + {text}"
