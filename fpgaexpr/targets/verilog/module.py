"""The text of one Verilog module."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence

from ...ir.names import shortened


class Module:
    def __init__(self, design: str, role: str, comment: str) -> None:
        self.design, self.role, self.comment = design, role, comment
        self.name = f"{design}_{shortened(role)}"
        self.ports: dict[str, tuple[str, int | None]] = {}  # direction and width
        self.children: dict[str, Module] = {}
        self.data_files: dict[str, str] = {}
        self._lines: list[str] = []
        self._unused: list[str] = []

    def input(self, name: str, width: int | None = None) -> str:
        self.ports[name] = "input ", width
        return name

    def output(self, name: str, width: int | None = None) -> str:
        self.ports[name] = "output", width
        return name

    def wire(self, name: str, width: int | None = None, value: str | None = None) -> str:
        self.add(f"wire {vector(width)}{name}{f' = {value}' if value else ''};")
        return name

    def reg(self, name: str, width: int | None = None) -> str:
        self.add(f"reg {vector(width)}{name};")
        return name

    def assign(self, name: str, value: str) -> None:
        self.add(f"assign {name} = {value};")

    def add(self, text: str) -> None:
        self._lines += textwrap.dedent(text).strip("\n").rstrip().splitlines()

    def section(self, comment: str) -> None:
        self._lines += ["", *(f"// {line}" for line in textwrap.wrap(comment, 94))]

    def clocked(self, statements: Iterable[str], when: str | None = None) -> None:
        lines = [f"  {statement}" for statement in statements]
        if lines:
            self._lines += [
                f"always @(posedge clk) {f'if ({when}) ' if when else ''}begin",
                *lines,
                "end",
            ]

    def update(self, name: str, initial: str, value: str, when: str | None = None) -> None:
        """Drive a control register, which the reset restores."""
        condition = f"if ({when}) " if when else ""
        self._lines += [
            "always @(posedge clk)",
            f"  if (rst) {name} <= {initial};",
            f"  else {condition}{name} <= {value};",
        ]

    def instance(self, child: Module, name: str, wiring: Mapping[str, str] | None = None) -> None:
        """A port that `wiring` leaves out meets the signal of its own name."""
        self.add(self.instance_text(child, name, wiring or {}))

    def instance_text(self, child: Module, name: str, wiring: Mapping[str, str]) -> str:
        """For a caller that places the text itself."""
        self.children[child.name] = child
        connections = [f".{port}({wiring.get(port, port)})" for port in child.ports]
        return "\n".join([f"{child.name} {name} (", *_filled(connections), ");"])

    def ignore(self, *signals: str) -> None:
        """Declare bits as left unread on purpose."""
        self._unused += signals

    def files(self) -> dict[str, str]:
        """This module and all below it, those first, each in a file of its own name."""
        found: dict[str, str] = {}
        for module in self._all({}).values():
            found.update({**module.data_files, f"{module.name}.v": module.text()})
        return found

    def _all(self, seen: dict[str, Module]) -> dict[str, Module]:
        for child in self.children.values():
            if child.name not in seen:
                child._all(seen)
        seen[self.name] = self
        return seen

    def text(self) -> str:
        ports = [f"  {way} wire {vector(width)}{name}" for name, (way, width) in self.ports.items()]
        lines = self._lines
        if self._unused:
            lines = [*lines, "", "wire unused = &{", *_filled(["1'b0", *self._unused]), "};"]
        return "\n".join(
            [
                # A tool takes a comment that starts with its own name for an order.
                *(f"// | {line}".rstrip() for line in self.comment.splitlines()),
                "`default_nettype none",
                "",
                f"module {self.name} (",
                ",\n".join(ports),
                ");",
                *(f"  {line}".rstrip() for line in lines),
                "endmodule",
                "",
                "`default_nettype wire",
                "",
            ]
        )


def vector(width: int | None) -> str:
    return "" if width is None else f"[{width - 1}:0] "


def part(name: str, low: int, width: int) -> str:
    return f"{name}[{low}]" if width == 1 else f"{name}[{low + width - 1}:{low}]"


def literal(value: int, width: int) -> str:
    """Modulo the width, so that it can be added to any signal of that width."""
    if -(1 << width - 1) < value < 0:
        return f"-{width}'d{-value}"
    return f"{width}'d{value % (1 << width)}"


def joined(parts: Iterable[str]) -> str:
    """A concatenation, least significant part first."""
    listed = list(parts)[::-1]
    if len(listed) == 1:
        return listed[0]
    lines = _filled(listed)
    return f"{{{', '.join(listed)}}}" if len(lines) <= 2 else "\n".join(["{", *lines, "}"])


def first_clear(bits: Sequence[str], values: Sequence[str]) -> str:
    """The value that goes with the first bit that is 0. There is one more value than bits."""
    choices = (f"!{bit} ? {value} : " for bit, value in zip(bits, values[:-1], strict=True))
    return "".join(choices) + values[-1]


def all_of(conditions: Iterable[str]) -> str:
    return " && ".join(conditions) or "1'b1"


def _filled(items: list[str]) -> list[str]:
    lines = [""]
    for item in items:
        if lines[-1] and len(lines[-1]) + len(item) > 92:
            lines.append("")
        lines[-1] += f" {item},"
    lines[-1] = lines[-1][:-1]
    return [f" {line}" for line in lines]
