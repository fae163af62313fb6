"""Hands an image to the board's programmer."""

from __future__ import annotations

import re
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

from ..device.board import Board, shipped_boards
from ..errors import Error
from ..progress import step
from ..toolchain import process
from .build import BUILD, Built, current_image


def flash(
    folder: Path, board: Board, port: str | None, build: Callable[[], Built], trust: bool
) -> str:
    """Call the board's programmer, and return its command. The image is built first, unless it was
    made from these very files."""
    if not board.programmer:
        way_out = "add `programmer` to its file" if board.has_serial else "see the folder's README"
        raise Error(f"{board.name} has no programmer", help=way_out)
    # The board is stored in the design's folder, which may have come from anyone.
    own = (each.programmer for each in shipped_boards())
    if not trust and list(board.programmer) not in map(list, own):
        raise Error(
            f"this design's board has a programmer of its own: {shlex.join(board.programmer)!r}",
            help="if that is a command that you want to run, add --trust",
        )
    if port is None and any("{port}" in word for word in board.programmer):
        raise Error(f"{board.name} is programmed over its serial port", help="name it with --port")
    image = current_image(folder) or build().image
    values = {"image": str(image), "binary": f"{BUILD}/image.bin", "port": port or ""}
    command = [
        re.sub(r"{(image|binary|port)}", lambda m: values[m[1]], w) for w in board.programmer
    ]
    if port and board.kind.flow == "platformio":
        command += ["--upload-port", port]
    if not shutil.which(command[0]):
        raise Error(
            f"flashing {board.name} needs {command[0]}, which is not on PATH",
            help=f"install it; the command, in {folder}, is: {shlex.join(command)}",
        )
    with step(f"Running {shlex.join(command)}"):
        process.run(command, cwd=folder, timeout=600)
    return shlex.join(command)
