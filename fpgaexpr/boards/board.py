"""Board files: the facts of one board, checked before any of them reaches a script."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from .. import assets
from ..errors import Error
from ..options import CPUS
from .families import FAMILIES, Chip, Device

NOUNS = {
    "lut": "LUTs",
    "ff": "flip-flops",
    "dsp": "DSPs",
    "ram_blocks": "block RAMs",
    "ram_bytes": "bytes of RAM",
    "flash_bytes": "bytes of flash",
}
PART = r"[A-Za-z0-9][\w./-]*"

_SHARES = {**dict.fromkeys(NOUNS, 0.9), "lut": 0.7, "ff": 0.65, "flash_bytes": 1.0}
_CLOCK_LEVELS = 4  # what the registers and the long wires take of every clock
_MOST_BAUD_ERROR = 0.025  # half of what a ten-bit character tolerates between two ends
_NRF51_BAUDS = (9600, 19200, 38400, 57600, 115200, 230400, 460800, 921600, 1000000)


@dataclass(frozen=True)
class Board:
    name: str
    title: str
    source: str  # of the facts
    family: str
    part: str
    clock_mhz: float
    resources: Mapping[str, int]
    pins: Mapping[str, str] = field(default_factory=dict)
    tool: Mapping[str, str] = field(default_factory=dict)
    programmer: tuple[str, ...] = ()
    baud: int = 115200
    note: str = ""
    relative_speed: float = 1  # of its logic, against the slowest parts of its family

    @property
    def kind(self) -> Device | Chip:
        return FAMILIES[self.family]

    @property
    def fabric(self) -> Device:
        assert isinstance(self.kind, Device)
        return self.kind

    @property
    def chip(self) -> Chip:
        assert isinstance(self.kind, Chip)
        return self.kind

    @property
    def cpu(self) -> str:
        return self.chip.cpu or self.tool["cpu"]

    @property
    def targets(self) -> tuple[str, ...]:
        if isinstance(self.kind, Chip):
            return ("c",)
        return ("verilog", "hls") if self.kind.flow == "vivado" else ("verilog",)

    @property
    def budget(self) -> dict[str, int]:
        """How much of each resource a design may be predicted to take."""
        return {key: int(total * _SHARES[key]) for key, total in self.resources.items()}

    @property
    def levels(self) -> float:
        """Of logic, that one clock has time for."""
        return 1000 * self.relative_speed / self.clock_mhz / self.fabric.level_ns - _CLOCK_LEVELS

    def mhz_at(self, levels: float) -> float:
        return 1000 * self.relative_speed / self.fabric.level_ns / (levels + _CLOCK_LEVELS)

    @property
    def has_serial(self) -> bool:
        return isinstance(self.kind, Chip) or "rx" in self.pins

    @property
    def clocks_per_bit(self) -> int:
        """The nearest that the UART's divider gives."""
        unit = 8 if self.family == "atmega328p" else 1
        return unit * round(self.clock_mhz * 1e6 / self.baud / unit)


def shipped() -> list[Board]:
    return [read(path) for path in sorted(assets.path("boards").glob("*.toml"))]


def find(wanted: object) -> Board:
    """By the name of a board that fpgaexpr ships, or by the path of a file."""
    if not isinstance(wanted, str | os.PathLike):
        raise Error(f"board is {wanted!r}, and must be a name or the path of a .toml file")
    files = {path.stem: path for path in assets.path("boards").glob("*.toml")}
    if wanted in files:
        return read(files[str(wanted)])
    if os.path.exists(wanted) or Path(wanted).suffix == ".toml":
        return read(Path(wanted))
    close = get_close_matches(str(wanted).lower(), files, 1)
    raise Error(
        f"there is no board {str(wanted)!r}",
        help=f"did you mean {close[0]!r}?"
        if close
        else "`fpgaexpr boards` lists them; a .toml file of your own works too, and "
        "`fpgaexpr build DIR --part PART` synthesises for a part without a board",
    )


def read(path: Path) -> Board:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise Error(f"{path} is no TOML file in UTF-8: {error}") from None
    return checked({"name": re.sub(r"[^\w.-]", "_", path.stem, flags=re.ASCII), **table}, str(path))


_Rule = tuple[Callable[[Any], object], str]


def _matching(pattern: str, expected: str) -> _Rule:
    return lambda v: isinstance(v, str) and re.fullmatch(pattern, v, re.ASCII), expected


def _whole(least: int) -> _Rule:
    return lambda v: type(v) is int and v >= least, f"a whole number, {least} or more"


def _positive(most: int) -> _Rule:
    return lambda v: type(v) in (int, float) and 0 < v <= most, f"a number above 0, up to {most}"


_TEXT = _matching(r"[^\x00-\x1f\x7f]*", "one line of text")
_TABLE: _Rule = lambda v: isinstance(v, Mapping), "a table"
_REQUIRED: dict[str, _Rule] = {
    "name": _matching(r"[\w.-]+", "letters, digits and . _ -"),
    "title": _TEXT,
    "source": _TEXT,
    "family": _matching("|".join(FAMILIES), f"one of {', '.join(FAMILIES)}"),
    "part": _matching(PART, "a part number"),
    "clock_mhz": _positive(2000),
    "resources": _TABLE,
}
_OPTIONAL: dict[str, _Rule] = {
    "pins": _TABLE,
    "tool": _TABLE,
    "programmer": (
        lambda v: isinstance(v, list | tuple) and all(map(_TEXT[0], v)),
        "a list of a command's words",
    ),
    "baud": _whole(300),
    "note": _TEXT,
    "relative_speed": _positive(100),
}
_RESOURCES = {
    Device: {"lut": _whole(1), "dsp": _whole(0), "ram_blocks": _whole(0)},
    Chip: {"ram_bytes": _whole(256), "flash_bytes": _whole(1024)},
}
_SETTING = _matching(r"\w[\w .:@/-]*", "letters, digits, spaces and . : @ / -, in quotes")
_CPU = _matching("|".join(CPUS[1:]), f"one of {', '.join(CPUS[1:])}")


def checked(table: Mapping[str, Any], place: str) -> Board:
    _check_table(table, _REQUIRED, f"{place}: ", _OPTIONAL)
    board = Board(**{**table, "programmer": tuple(table.get("programmer", ()))})
    kind = board.kind
    pin = r"[12]?\d|3[01]" if isinstance(kind, Chip) else r"[A-Z]{0,2}\d+"
    pins = dict.fromkeys(kind.pins, _matching(pin, "a pin of the part, in quotes"))
    settings = {key: _CPU if key == "cpu" else _SETTING for key in kind.settings}
    flip_flops = {"ff": _whole(1)} if isinstance(kind, Device) else {}
    _check_table(board.resources, _RESOURCES[type(kind)], f"{place}: resources.", flip_flops)
    _check_table(board.pins, pins, f"{place}: pins.")
    _check_table(board.tool, settings, f"{place}: tool.")
    if len(set(board.pins.values())) < len(board.pins):
        raise Error(f"{place}: two signals share a pin")
    if board.has_serial and kind.flow != "platformio" and not _reaches_baud(board):
        raise Error(
            f"{place}: a clock of {board.clock_mhz:g} MHz does not give {board.baud} baud",
            help="set `baud` to a lower standard rate",
        )
    return board


def _reaches_baud(board: Board) -> bool:
    if board.family == "nrf51":
        return board.baud in _NRF51_BAUDS
    error = board.clocks_per_bit * board.baud / (board.clock_mhz * 1e6) - 1
    return 16 <= board.clocks_per_bit <= 1 << 15 and abs(error) <= _MOST_BAUD_ERROR


def _check_table(
    table: Mapping[str, Any],
    required: Mapping[str, _Rule],
    place: str,
    optional: Mapping[str, _Rule] | None = None,
) -> None:
    rules = {**required, **(optional or {})}
    for key, value in table.items():
        if key not in rules:
            known = get_close_matches(key, rules, 1) or list(rules)
            way_out = f"use {', '.join(known)}" if known else "this family takes none"
            raise Error(f"{place}{key} is no key of a board file", help=way_out)
        if not rules[key][0](value):
            raise Error(f"{place}{key} is {value!r}, and must be {rules[key][1]}")
    for key, (_, expected) in required.items():
        if key not in table:
            raise Error(f"{place}{key} is missing", help=f"it must be {expected}")
