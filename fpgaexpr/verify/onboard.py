"""What a board adds to compiling and running: a design that fits it, and the link to it.

`boards` brings in the schedulers and two back ends, so each function imports it only if it must.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..boards import room
from ..boards.board import Board, checked
from ..errors import Error
from ..folder import project
from ..folder.compiled import STORED, Compiled
from ..ir import Array, Program
from ..lowered import Lowered
from ..options import Request
from ..progress import step
from ..targets.emitted import Emitted

if TYPE_CHECKING:
    from ..boards.build import Built

Port = str | os.PathLike[str]


def board_of(options: Request) -> Board | None:
    return checked(options.board, f"the board in {STORED}") if options.board else None


def _required_board(options: Request, action: str) -> Board:
    if (board := board_of(options)) is None:
        raise Error(
            f"{action} needs a design that was compiled for a board",
            help="compile again with --board; `fpgaexpr boards` lists them",
        )
    return board


def lower_for_board(
    model: Program, options: Request, lower: Callable[[Request], Lowered]
) -> tuple[Lowered, Request]:
    if (board := board_of(options)) is not None:
        room.check_weights(model, options.number, board)
    if board is None or not options.hardware:
        return lower(options), options
    from ..boards.fit import lowered_to_fit

    return lowered_to_fit(model, options, board, lower)


def fitted(compiled: Compiled) -> Compiled:
    """With the schedule that its board allows."""
    if (board := board_of(compiled.options)) is None or not compiled.options.hardware:
        return compiled
    from ..boards.fit import scheduled

    with step(f"Fitting the design to {board.name}"):
        options = scheduled(compiled.lowered, compiled.options, board)
    return replace(compiled, options=options)


def with_board(emitted: Emitted, compiled: Compiled) -> Emitted:
    """Without a board, Verilog still gains its interfaces."""
    lowered, options, board = compiled.lowered, compiled.options, board_of(compiled.options)
    if board is None and options.target != "verilog":
        return emitted
    from ..boards.fit import trial
    from ..boards.project import surrounded

    manifest = project.manifest(lowered, options, emitted)
    emitted = surrounded(emitted, manifest, board)
    if board is None:
        return emitted
    if options.hardware:
        used = trial(lowered, options).needs.on(board)
    else:
        used = room.firmware_needs(manifest, board)
    return replace(
        emitted,
        manifest={**emitted.manifest, "predicted": used, "available": dict(board.resources)},
        cost=(*emitted.cost, (f"On {board.name}", f"{room.usage(used, board)}, by estimate")),
    )


def build(folder: Path, options: Request, part: str | None, clock_mhz: float | None) -> Built:
    from ..boards import build as builds
    from ..report.pages import fit_page

    manifest = project.read_manifest(folder)
    if part is not None:
        return builds.build_part(folder, manifest, part, 100 if clock_mhz is None else clock_mhz)
    if clock_mhz is not None:
        raise Error("a clock goes with a part", help="a board's clock is set in its file")
    built = builds.build(folder, manifest, _required_board(options, "a build without a part"))
    (folder / builds.BUILD / builds.PAGE).write_text(fit_page(manifest, built.figures), "utf-8")
    return built


def flash(folder: Path, options: Request, port: Port | None, trust: bool) -> str:
    from ..boards.flash import flash

    board, name = _required_board(options, "flashing"), None if port is None else os.fspath(port)
    return flash(folder, board, name, lambda: build(folder, options, None, None), trust)


def run_on_port(
    manifest: Mapping[str, Any], options: Request, port: Port, inputs: Sequence[Array]
) -> tuple[Array, ...]:
    from ..boards.link import connect

    board = _required_board(options, "a serial port")
    if not board.has_serial:
        raise Error(f"{board.name} has no serial link", help="see the folder's README")
    with connect(port, manifest, board) as link, step(f"Running {len(inputs[0]):,} rows on {port}"):
        return link.run(inputs)


def run_on_stand_in(
    folder: Path, manifest: Mapping[str, Any], options: Request, inputs: Sequence[Array]
) -> tuple[str, tuple[Array, ...]] | None:
    if (board := board_of(options)) is None:
        return None
    from ..boards import devices

    return devices.run(folder, manifest, board, inputs)
