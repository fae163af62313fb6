"""Constant tables: short ones as logic, long ones as memories that synthesis puts in block RAM."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...device.memories import Piece
from ...ir import Array
from ...ir.names import Namer, shortened
from ..packing import hex_lines, packed_bits
from .module import Module, vector


class Roms:
    """The ROMs of one module. Equal ones are written once."""

    def __init__(self, module: Module, prefix: str = "") -> None:
        self._module, self._prefix = module, prefix
        self._namer = Namer()
        self._names: dict[tuple[str, int, bool], str] = {}

    def read(
        self,
        label: str,
        columns: Sequence[Array],
        widths: Sequence[int],
        address: str,
        memory: bool,
    ) -> str:
        """An expression for all the columns side by side. A memory is read into a register."""
        key = hex_lines(packed_bits(columns, widths)), sum(widths), memory
        if key not in self._names:
            name = self._names[key] = self._namer.fresh(self._prefix + label, "_rom")
            (self._memory if memory else self._function)(name, *key[:2])
        return f"{self._names[key]}[{address}]" if memory else f"{self._names[key]}({address})"

    def read_piece(
        self,
        label: str,
        columns: Sequence[Array],
        widths: Sequence[int],
        address: str,
        piece: Piece,
    ) -> str:
        """Like `read`, for one piece of a memory. The last piece is filled up with its last row."""
        rows = np.minimum(piece.start + np.arange(piece.depth), len(columns[0]) - 1)
        own = [np.asarray(column)[rows] for column in columns]
        return self.read(f"{label}_from_{piece.start}", own, widths, address, memory=True)

    def _memory(self, name: str, words: str, width: int) -> None:
        file = f"{self._module.name}_{shortened(name)}.hex"
        self._module.data_files[file] = words
        self._module.add(f"reg {vector(width)}{name} [0:{len(words.split()) - 1}];")
        self._module.add(f'initial $readmemh("{file}", {name});')

    def _function(self, name: str, words: str, width: int) -> None:
        *listed, last = words.split()
        bits = max(len(listed).bit_length(), 1)
        lines = [
            f"function {vector(width)}{name}(input {vector(bits)}address);",
            "  case (address)",
        ]
        lines += [f"    {bits}'d{n}: {name} = {width}'h{word};" for n, word in enumerate(listed)]
        lines += [f"    default: {name} = {width}'h{last};", "  endcase", "endfunction"]
        self._module.add("\n".join(lines))
