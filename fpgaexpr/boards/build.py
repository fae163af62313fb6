"""Turns a folder into the image that its board takes."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..device.board import NOUNS, Board
from ..errors import Error, GoalError, VerificationError
from ..targets.manifest import CManifest, Manifest
from . import bitstream, firmware, vendor
from .wrappers import HARDWARE

BUILD, PAGE = vendor.BUILD, "fit.html"
_RECORD = "build.json"
_IMAGES = ("bin", "bit", "elf", "fs", "hwh", "sof")


@dataclass(frozen=True)
class Built:
    """What a build gave. Only one that fits and meets its clock has an image."""

    image: str | None  # relative to the design's folder
    fits: bool
    figures: Mapping[str, Any]
    faults: tuple[str, ...] = ()
    totals: Mapping[str, int] = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        """What `build --json` prints."""
        return {"image": self.image, "fits": self.fits, **self.figures}

    def __str__(self) -> str:
        lines = [
            f"{used:,}{f' of {self.totals[key]:,}' if key in self.totals else ''} {NOUNS[key]}"
            for key, used in self.figures.items()
            if key in NOUNS
        ]
        if "fmax_mhz" in self.figures:
            lines.append("{fmax_mhz:.1f} MHz, for a clock of {clock_mhz:g}".format(**self.figures))
        lines += [self.figures.get("note", ""), f"image: {self.image}" if self.image else ""]
        return "\n".join(filter(None, lines))


class BuildError(GoalError):
    """The tools ran, and the result is too large or too slow."""

    def __init__(self, built: Built, place: str) -> None:
        super().__init__(
            f"on {place}, {' and '.join(built.faults)}",
            help="use a slower clock, or lower `relative_speed` in the board's file and compile "
            "again, for a deeper pipeline"
            if built.fits
            else "compile with a longer --interval or a looser goal, or choose another board",
        )
        self.built = built


def build(folder: Path, manifest: Manifest, board: Board) -> Built:
    """Make the board's image in `build/`, from the folder's files as they are now."""
    _refuse_links(folder, manifest)
    out, digest = folder / BUILD, _digest(folder)
    with _earlier_results_aside(out):
        built = _judge_figures(_make(folder, manifest, board), board)
    if built.faults:
        for path in _results(out):
            path.unlink()
        raise BuildError(built, board.name)
    (out / _RECORD).write_text(json.dumps({**built.as_dict(), "sources": digest}, indent=2) + "\n")
    return built


def build_part(folder: Path, manifest: Manifest, part: str, clock_mhz: float) -> Built:
    """Synthesise the core alone for a part, out of context. This gives figures, and no image."""
    _refuse_links(folder, manifest)
    figures = {
        **vendor.synthesise_out_of_context(folder, manifest, part, clock_mhz),
        "clock_mhz": clock_mhz,
    }
    built = Built(None, True, figures, _too_slow(figures))
    if built.faults:
        raise BuildError(built, part)
    return built


def _refuse_links(folder: Path, manifest: Manifest) -> None:
    """Refuse links in the tools' working folders, since the tools replace and delete what is there,
    wherever a link leads."""
    for root in (folder / BUILD, folder / ".pio", vendor.hls_project(folder, manifest)):
        inside = folder.resolve() / root.name
        for path in [root] if root.is_symlink() else filter(Path.is_symlink, root.rglob("*")):
            if path == root or not Path(os.path.realpath(path)).is_relative_to(inside):
                raise Error(
                    f"{path} is a link, and a build would overwrite or delete what it leads to",
                    help="remove the link",
                )


def verilog_files(folder: Path, manifest: Manifest) -> tuple[list[Path], list[Path]]:
    """Return the sources of the board's top level, and their memory files."""
    sources = [folder / path for path in manifest.sources]
    sources += [folder / HARDWARE / f"{manifest.name}_{role}.v" for role in ("uart", "top")]
    for path in sources:
        if not re.fullmatch(r"\w+\.v", path.name, re.ASCII) or not path.is_file():
            raise VerificationError(f"{path} is missing, or is no plain Verilog source")
    return sources, sorted(folder.glob("rtl/*.hex"))


def gather_sources(folder: Path, work: Path, manifest: Manifest, board: Board) -> list[str]:
    """Copy what the open tools read into one folder, and return the names of the sources."""
    sources, memories = verilog_files(folder, manifest)
    for path in (
        *sources,
        *memories,
        folder / HARDWARE / bitstream.FLOWS[board.family].constraints,
    ):
        shutil.copy(path, work)
    return [path.name for path in sources]


def _make(folder: Path, manifest: Manifest, board: Board) -> dict[str, Any]:
    """Run the board's tools and return their figures. The image and the logs are left in
    `build/`."""
    if board.kind.flow not in ("nextpnr", "firmware"):
        return vendor.make(folder, manifest, board)
    with tempfile.TemporaryDirectory(prefix="fpgaexpr-") as scratch:
        work = Path(scratch)
        try:
            if isinstance(manifest, CManifest):
                figures = firmware.make(folder, work, manifest, board)
            else:
                sources = gather_sources(folder, work, manifest, board)
                figures = bitstream.make(work, sources, f"{manifest.name}_top", board)
            for image in work.glob("image.*") if _judge_figures(dict(figures), board).image else ():
                shutil.copy(image, folder / BUILD)
        finally:
            for log in work.glob("*.log"):
                shutil.copy(log, folder / BUILD)
    return figures


def _judge_figures(figures: dict[str, Any], board: Board) -> Built:
    """Hold the tools' figures to the board's resources and clock."""
    image = figures.pop("image", None)
    if "lut" in board.resources:
        figures["clock_mhz"] = board.clock_mhz
    short = tuple(
        f"the design takes {figures[key]:,} {NOUNS[key]} of {total:,}"
        for key, total in board.resources.items()
        if figures.get(key, 0) > total
    )
    if figures.pop("crowded", False):
        short += ("nextpnr finds no place for some cells, since the part is too full",)
    faults = short + _too_slow(figures)
    return Built(
        None if faults else f"{BUILD}/{image}", not short, figures, faults, board.resources
    )


def _too_slow(figures: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the fault to report if the design misses its clock."""
    if "fmax_mhz" not in figures or figures["fmax_mhz"] >= figures["clock_mhz"]:
        return ()
    return ("timing fails: it reaches {fmax_mhz:.1f} MHz of {clock_mhz:g}".format(**figures),)


def _digest(folder: Path) -> str:
    """Hash every file that a build reads."""
    digest = hashlib.sha256()
    for place in ("*", "rtl/*", f"{HARDWARE}/*", f"{firmware.FOLDER}/*"):
        for path in sorted(filter(Path.is_file, folder.glob(place))):
            digest.update(path.name.encode(errors="replace") + path.read_bytes())
    return digest.hexdigest()


def _record(out: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((out / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def current_image(folder: Path) -> str | None:
    """Return the last build's image, if it was made from the files as they are now."""
    record = _record(folder / BUILD)
    image = str(record.get("image"))
    # The programmer is handed this name, so it must be one that a build gives.
    is_own = re.fullmatch(rf"{BUILD}(/\w+)+\.\w+", image, re.ASCII)
    is_fresh = is_own and record.get("sources") == _digest(folder) and (folder / image).is_file()
    return image if is_fresh else None


def _results(out: Path) -> list[Path]:
    paths = out / _RECORD, out / PAGE, *(out / f"image.{suffix}" for suffix in _IMAGES)
    return list(filter(os.path.lexists, paths))


@contextmanager
def _earlier_results_aside(out: Path) -> Iterator[None]:
    """Move the last build's results away, so that no old image outlives a failed build. They come
    back if a tool is missing, or on Ctrl-C."""
    out.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".earlier-", dir=out) as aside:
        moved = [path.rename(Path(aside, path.name)) for path in _results(out)]
        try:
            yield
        except BaseException as error:
            for path in () if isinstance(error, GoalError | VerificationError) else moved:
                path.replace(out / path.name)
            raise
