"""`fpgaexpr boards`."""

from __future__ import annotations

from argparse import Namespace

from .. import assets
from ..device.board import NOUNS, shipped_boards
from ..device.families import Chip
from ..table import table


def main(args: Namespace) -> None:
    rows = [
        (
            board.name,
            board.part,
            board.clock_mhz,
            " ".join(board.targets),
            board.kind.flow,
            ", ".join(f"{count:,} {NOUNS[key]}" for key, count in board.resources.items()),
        )
        for board in sorted(
            shipped_boards(), key=lambda board: (isinstance(board.kind, Chip), board.kind.flow)
        )
    ]
    print(table(("board", "part", "MHz", "targets", "flow", "resources"), rows))
    print(f"\nFor another board, copy a file from {assets.path('boards')} and pass it to --board.")
