"""Runs Yosys on generated Verilog, and counts its cells."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ..errors import VerificationError
from ..folder.manifest_file import MANIFEST
from ..toolchain.yosys import run_yosys

# Maps everything but the carry chains to six-input LUTs, for the least area.
_ONLY_LUTS = """
read_verilog -lib +/xilinx/cells_sim.v
hierarchy -check -top {top}
proc; flatten; memory; opt_expr; opt_clean; opt_dff; wreduce; opt_merge; opt_clean -purge
techmap -map one_chain.map
alumacc
techmap -map +/techmap.v -D LUT_SIZE=6 -map +/xilinx/arith_map.v
opt_expr -fine; opt_merge; opt_dff -nodffe -nosdff; opt_clean -purge
abc -lut 6 -script +strash;if,-a,-K,6
opt_clean -purge
"""
_XILINX = "synth_xilinx {options} -noiopad -noclkbuf -top {top}; flatten"

# For each resource, the cells that use it and how much of it each takes.
_ONLY_LUTS_CELLS = {"lut": {r"\$lut": 1}, "ff": {r"\$_\w*DFF\w*": 1}, "carry4": {"CARRY4": 1}}
_XILINX_CELLS = {
    "lut": {r"LUT\d": 1},
    "inverter": {"INV": 1},
    "lut_ram": {
        r"SRLC?\d+E|RAM(32|64)X1S": 1,
        r"RAM(32|64)X1D|RAM128X1S": 2,
        r"RAM(32|64)M|RAM128X1D|RAM256X1S": 4,
        r"RAM32M16|RAM64M8|RAM256X1D|RAM512X1S|RAM32X16DR8|RAM64X8SW": 8,
    },
    "ff": {r"FD\w+": 1},
    "carry4": {"CARRY4": 1, "CARRY8": 2},
    "wide_mux": {r"MUXF\d": 1},
    "dsp": {r"DSP48E\d": 1},
    "bram18": {r"RAMB18E\d": 1, r"RAMB36E\d": 2},
    "uram": {"URAM288": 1},
}


class _Sources(msgspec.Struct):
    """The part of a manifest that synthesis needs, which a peer's folder can have too."""

    top: str
    sources: list[str]


def count_luts(folder: Path) -> dict[str, int]:
    """Return the `lut`, `ff` and `carry4` counts of the unrolled design in a folder.

    Multipliers and memories become six-input LUTs, and each adder gets one carry chain, so nothing
    hides in a hard block.
    """
    with _copy_of_sources(folder) as (work, sources, top):
        return _count(work, sources, _ONLY_LUTS.format(top=top), _ONLY_LUTS_CELLS)


def xilinx_cells(folder: Path, options: str = "-family xcup -flatten") -> dict[str, int]:
    """Return the LUTs, DSPs and RAMs that `synth_xilinx` makes of the design in a folder."""
    with _copy_of_sources(folder) as (work, sources, top):
        return _count(work, sources, _XILINX.format(options=options, top=top), _XILINX_CELLS)


@contextmanager
def _copy_of_sources(folder: Path) -> Iterator[tuple[Path, list[str], str]]:
    """Yield a temporary copy of a design's Verilog, its sources' names and its top module's name.

    Memory files are named relative to the sources, so Yosys must run among them.
    """
    manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=_Sources)
    names = [Path(source).name for source in manifest.sources]
    if not all(re.fullmatch(r"\w[\w.]*", name) for name in (manifest.top, *names)):
        raise VerificationError(f"the manifest in {folder} names no plain Verilog sources")
    with tempfile.TemporaryDirectory(prefix="fpgaexpr-") as scratch:
        work = shutil.copytree((folder / manifest.sources[0]).parent, Path(scratch, "work"))
        yield work, names, manifest.top


def _count(
    work: Path, sources: Sequence[str], recipe: str, resources: Mapping[str, Mapping[str, int]]
) -> dict[str, int]:
    """Run a recipe, and add up its cells by resource. A cell of no known kind is an error, so that
    none is left out of a comparison."""
    run_yosys(work, sources, f"{recipe}\ntee -q -o cells.json stat -json")
    cells = json.loads((work / "cells.json").read_text())["design"]["num_cells_by_type"]
    cells.pop("$scopeinfo", None)
    totals = dict.fromkeys(resources, 0)
    kinds = [(name, *kind) for name, patterns in resources.items() for kind in patterns.items()]
    for cell, count in cells.items():
        found = [(name, each) for name, pattern, each in kinds if re.fullmatch(pattern, cell)]
        if not found:
            raise VerificationError(f"the count of cells does not cover {cell}")
        totals[found[0][0]] += count * found[0][1]
    return totals
