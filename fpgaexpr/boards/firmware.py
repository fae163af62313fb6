"""Builds a microcontroller's whole program."""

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
_AVR_RAM_AT = 0x800000  # as its linker numbers the addresses


def sources(manifest: CManifest, board: Board) -> list[str]:
    """From the firmware's folder."""
    own = ["board.c", "serve.c", *["start.c"] * (board.cpu != "avr")]
    return [*own, *(f"../{path}" for path in manifest.sources)]


def options(board: Board) -> list[str]:
    common = ["-O2", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]
    if board.cpu == "avr":
        return [*common, f"-mmcu={board.family}"]
    return [*common, "-ffreestanding", "-Wl,-T,link.ld", "-Wl,-e,start"]


def obstacle(board: Board) -> str | None:
    """What to install before firmware can be built."""
    if compilers.cross(board.cpu) is not None:
        return None
    extra = "" if board.cpu == "avr" else ", or fpgaexpr's `mcu` extra"
    return f"install {compilers.gcc(board.cpu)[0]}{extra}"


def make(folder: Path, work: Path, manifest: CManifest, board: Board) -> dict[str, Any]:
    """Leaves image.elf and image.bin in `work`, and returns the figures."""
    if (compiler := compilers.cross(board.cpu)) is None:
        raise Error(f"firmware for {board.name} needs a cross compiler", help=obstacle(board))
    bare = () if board.cpu == "avr" else compiler.bare
    command = [*compiler.command, *sources(manifest, board), *options(board), *bare]
    with step(f"Building the firmware for {board.name}"):
        process.run(
            [*command, "-o", str(work.absolute() / IMAGE)],
            cwd=folder / FOLDER,
            timeout=_BUILD_SECONDS,
            what="building the firmware",
        )
    ram_at = _AVR_RAM_AT if board.cpu == "avr" else board.chip.ram_at
    flash, static = _contents(work / IMAGE, board.chip.flash_at, ram_at)
    (work / "image.bin").write_bytes(flash)
    return {"image": IMAGE, "flash_bytes": len(flash), "ram_bytes": static + _stack(manifest)}


def _stack(manifest: CManifest) -> int:
    """What the C back end allows for it."""
    ports = Payloads(manifest).size("inputs") + Payloads(manifest).size("outputs")
    return manifest.ram_bytes - manifest.arena_bytes - ports


def _contents(image: Path, flash_at: int, ram_at: int) -> tuple[bytes, int]:
    """The bytes of the flash, and how much of the RAM is static."""
    from elftools.elf.elffile import ELFFile

    flash, static = bytearray(), 0
    with image.open("rb") as file:
        for segment in ELFFile(file).iter_segments("PT_LOAD"):
            if data := segment.data():
                flash = flash.ljust(at := segment["p_paddr"] - flash_at, b"\xff")
                flash[at : at + len(data)] = data
            if segment["p_vaddr"] >= ram_at:
                static += segment["p_memsz"]
    return bytes(flash), static
