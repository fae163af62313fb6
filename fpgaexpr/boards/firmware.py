"""Builds a microcontroller's firmware: the design, its serial server and the start-up code."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..device.board import Board
from ..errors import Error
from ..progress import step
from ..targets.manifest import CManifest
from ..toolchain import compilers, process
from .protocol import Payloads

FOLDER, IMAGE = "firmware", "image.elf"

_BUILD_SECONDS = 900


def sources(manifest: CManifest, board: Board) -> list[str]:
    """Return the C files of the firmware, as paths from the firmware's folder."""
    start_up = [] if board.chip.libc_starts_up else ["start.c"]
    return ["board.c", "serve.c", *start_up, *(f"../{path}" for path in manifest.sources)]


def options(board: Board) -> list[str]:
    """Return the options that compile and link the firmware, beyond those for its processor."""
    common = ["-O2", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]
    if board.chip.libc_starts_up:
        return [*common, f"-mmcu={board.family}"]
    return [*common, "-ffreestanding", "-Wl,-T,link.ld", "-Wl,-e,start"]


def missing_tools(board: Board) -> str | None:
    """Return what to install before the firmware can be built, or None if nothing is missing."""
    if compilers.cross(board.cpu) is not None:
        return None
    extra = ", or fpgaexpr's `mcu` extra" if board.chip.processor.zig_options else ""
    return f"install {compilers.gcc(board.cpu)[0]}{extra}"


def make(folder: Path, work: Path, manifest: CManifest, board: Board) -> dict[str, Any]:
    """Build image.elf and image.bin in `work`, and return the flash and RAM that they take."""
    if (compiler := compilers.cross(board.cpu)) is None:
        raise Error(f"firmware for {board.name} needs a cross compiler", help=missing_tools(board))
    bare = () if board.chip.libc_starts_up else compiler.bare
    command = [*compiler.command, *sources(manifest, board), *options(board), *bare]
    with step(f"Building the firmware for {board.name}"):
        process.run(
            [*command, "-o", str(work.absolute() / IMAGE)],
            cwd=folder / FOLDER,
            timeout=_BUILD_SECONDS,
            what="building the firmware",
        )
    flash, static = _read_image(work / IMAGE, board.chip.flash_at, board.chip.ram_at)
    (work / "image.bin").write_bytes(flash)
    return {
        "image": IMAGE,
        "flash_bytes": len(flash),
        "ram_bytes": static + _stack_allowance(manifest),
    }


def _stack_allowance(manifest: CManifest) -> int:
    """Return the bytes of stack that the C target's RAM figure includes."""
    ports = Payloads(manifest).size("inputs") + Payloads(manifest).size("outputs")
    return manifest.ram_bytes - manifest.arena_bytes - ports


def _read_image(image: Path, flash_at: int, ram_at: int) -> tuple[bytes, int]:
    """Return the contents of the flash, and the bytes of static RAM, of an ELF file."""
    from elftools.elf.elffile import ELFFile

    flash, static = bytearray(), 0
    with image.open("rb") as file:
        for segment in ELFFile(file).iter_segments("PT_LOAD"):
            if data := segment.data():
                at = segment["p_paddr"] - flash_at
                flash = flash.ljust(at, b"\xff")  # gaps read as erased flash
                flash[at : at + len(data)] = data
            if segment["p_vaddr"] >= ram_at:
                static += segment["p_memsz"]
    return bytes(flash), static
