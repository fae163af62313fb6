"""Checks the options of `compile`, and fills in their defaults."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from ..boards import board as boards
from ..errors import Error
from ..options import CPUS, DEFAULT_NUMBER, NUMBERS, SYNTAXES, TARGETS, Request

ARITHMETIC = (
    *("number", "agreement", "tolerance", "max_drop", "threshold"),
    *("keep_weights", "keep_samples", "stateful"),
)
DATA = ("samples", "input_range", "labels", "columns", "label_column", "header", "pixel_range")
_HARDWARE = ("verilog", "hls")
_OF_A_BOARD = ("board", "interval", "dsp", "lut_inputs", "cpu", "ram")
_ONLY_FOR = {
    "interval": _HARDWARE,
    "lanes": _HARDWARE,
    "dsp": _HARDWARE,
    "lut_inputs": _HARDWARE,
    "board": (*_HARDWARE, "c"),
    "cpu": ("c",),
    "ram": ("c",),
    "syntax": ("formula",),
    "closed": ("formula",),
}


def split_data(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options that give data, and the others."""
    data = {key: value for key, value in options.items() if key in DATA}
    return data, {key: value for key, value in options.items() if key not in DATA}


def checked_options(target: object, given: Mapping[str, object]) -> Request:
    """An option that is None was not given."""
    if target is None:
        if given.get("board") is None:
            raise Error("a target is needed", help=f"name one of {', '.join(TARGETS)}, or a board")
        target = boards.find(given["board"]).targets[0]
    target = _one_of(TARGETS)("target", target)
    values: dict[str, Any] = {"target": target, "number": DEFAULT_NUMBER[target]}
    for key, value in given.items():
        if value is None:
            continue
        if key not in _CHECKS:
            known = ["target", *_CHECKS, *DATA]
            close = get_close_matches(key, known, 1)
            raise Error(
                f"there is no option {key!r}",
                help=f"did you mean {close[0]!r}?" if close else f"use {', '.join(known)}",
            )
        if target not in _ONLY_FOR.get(key, TARGETS):
            raise Error(
                f"{key} does not apply to the target {target}",
                help=f"leave it out, or compile for {' or '.join(_ONLY_FOR[key])}",
            )
        values[key] = _CHECKS[key](key, value)
    if values["number"] in ("float80", "float128") and target != "c":
        raise Error(f"{values['number']} is for the target c only", help="use float64")
    if values.get("closed") and values.get("syntax") not in ("scalar", "sympy"):
        raise Error("closed expressions need the syntax scalar or sympy")
    return Request(**values | (_set_by_board(values) if "board" in values else {}))


def _set_by_board(values: Mapping[str, Any]) -> dict[str, Any]:
    board: boards.Board = values["board"]
    if values["target"] not in board.targets:
        raise Error(
            f"the board {board.name} does not take the target {values['target']}",
            help=f"compile for {' or '.join(board.targets)}",
        )
    in_c = values["target"] == "c"
    key, own = ("cpu", board.cpu) if in_c else ("lut_inputs", board.fabric.lut_inputs)
    if values.get(key, own) != own:
        raise Error(f"the {key} of {board.name} is {own}", help=f"leave out {key}")
    if not in_c:
        return {"board": asdict(board), key: own, "dsp": values.get("dsp", board.fabric.dsp)}
    ram = board.budget["ram_bytes"]
    return {"board": asdict(board), "cpu": board.cpu, "ram": min(values.get("ram", ram), ram)}


def on_other_board(options: Request, board: boards.Board) -> Request:
    return replace(options, **_set_by_board({"target": options.target, "board": board}))


def carried_over(options: Request, target: object, new_board: bool) -> dict[str, object]:
    """The options that still apply under another target. A board goes, with what it chose, and a
    new one chooses those afresh."""
    dropped = _OF_A_BOARD if options.board or new_board else ()
    return {
        key: getattr(options, key)
        for key in _CHECKS
        if key not in dropped
        if target in _ONLY_FOR.get(key, TARGETS) and options.target in _ONLY_FOR.get(key, TARGETS)
    }


_Check = Callable[[str, Any], Any]


def _wrong(key: str, value: object, expected: str) -> Error:
    return Error(f"{key} is {value!r}, and must be {expected}")


def _one_of(choices: Sequence[str]) -> _Check:
    def check(key: str, value: object) -> object:
        if not isinstance(value, str) or value not in choices:
            raise _wrong(key, value, f"one of {', '.join(choices)}")
        return value

    return check


def _real(allowed: Callable[[float], bool], expected: str) -> _Check:
    def check(key: str, value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, Real) or not allowed(float(value)):
            raise _wrong(key, value, expected)
        return float(value)

    return check


def _count(key: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise _wrong(key, value, "a whole number, 1 or more")
    return int(value)


def _flag(key: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _wrong(key, value, "True or False")
    return value


def _name(key: str, value: object) -> str:
    word = r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*"
    if not isinstance(value, str) or len(value) > 48 or not re.fullmatch(word, value):
        raise _wrong(key, value, "up to 48 letters, digits and single underscores, letter first")
    return value


def _lanes(key: str, value: object) -> dict[str, dict[str, int]]:
    if not isinstance(value, Mapping) or not all(isinstance(v, Mapping) for v in value.values()):
        raise _wrong(key, value, "of the form {layer: {axis: lanes}}")
    return {
        str(layer): {str(axis): _count(f"lanes of {layer}:{axis}", n) for axis, n in axes.items()}
        for layer, axes in value.items()
    }


def _dsp(key: str, value: object) -> tuple[int, int]:
    if not isinstance(value, Sequence) or len(value) != 2:
        raise _wrong(key, value, "the widths of a multiplier's two ports, such as (27, 18)")
    narrow, wide = sorted(_count(key, width) for width in value)
    return wide, narrow


_CHECKS: dict[str, _Check] = {
    "number": _one_of(NUMBERS),
    "name": _name,
    "agreement": _real(lambda share: 0 < share <= 1, "a share above 0 and up to 1, such as 0.99"),
    "tolerance": _real(lambda error: 0 < error < math.inf, "an absolute error above 0"),
    "max_drop": _real(lambda points: 0 <= points <= 100, "percentage points, from 0 to 100"),
    "threshold": _real(math.isfinite, "a number"),
    "keep_weights": _flag,
    "keep_samples": _flag,
    "interval": _count,
    "lanes": _lanes,
    "dsp": _dsp,
    "lut_inputs": _count,
    "cpu": _one_of(CPUS),
    "ram": _count,
    "syntax": _one_of(SYNTAXES),
    "closed": _flag,
    "stateful": _flag,
    "board": lambda _, value: boards.find(value),
}
