"""Indented C, line by line."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

WIDTH = 100


class Text:
    """Lines of C, indented by the blocks that are open. Preprocessor lines are not indented."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def line(self, text: str) -> None:
        self._lines.append(text if not text or text[0] == "#" else "    " * self._depth + text)

    def lines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.line(line)

    def invoke(self, function: str, arguments: Iterable[str]) -> None:
        """Print a call as a statement."""
        *lines, last = call(function, arguments)
        self.lines([*lines, f"{last};"])

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        """Put braces around the lines printed in this context, after `opening`."""
        self.line(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loops(self, counts: Iterable[tuple[str, int]], hint: str = "") -> Iterator[None]:
        """Open a loop for each variable whose count exceeds 1, with `hint` before the innermost."""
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
    """Return the lines of a call or a declaration, with one argument to a line if it is long."""
    listed = list(arguments)
    joined = f"{function}({', '.join(listed)})"
    if len(joined) <= WIDTH - 8:
        return [joined]
    return [f"{function}(", *(f"    {a}," for a in listed[:-1]), f"    {listed[-1]})"]


def plus(pointer: str, offset: object) -> str:
    """Return C for a pointer plus an offset. A sum is bracketed, so no step leaves the array."""
    text = str(offset)
    if text == "0":
        return pointer
    return f"{pointer} + ({text})" if " " in text or text[0] == "-" else f"{pointer} + {text}"
