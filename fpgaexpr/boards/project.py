"""The files that go round generated code: interfaces for any Verilog core, and a board's own."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from ..targets.c.emit.rendering import code_templates
from ..targets.c.plan.types import BY_DTYPE
from ..targets.emitted import Emitted
from ..targets.verilog.streams import Fields, Packing
from ..toolchain import compilers
from . import firmware, hls
from .bitstream import FLOWS
from .board import Board
from .families import Chip
from .protocol import Payloads

HARDWARE = "board"


@dataclass(frozen=True)
class StreamCore:
    """A module with `clk`, `rst` and two streams."""

    module: str
    inputs: Packing
    outputs: Packing
    frame_error: bool = False


@cache
def _templates() -> jinja2.Environment:
    environment = code_templates(Path(__file__).with_name("templates"))
    environment.filters |= {"product": math.prod, "walked": _walked}
    return environment


def _walked(fields: Fields) -> list[tuple[int, int]]:
    """The size and the stride of each axis as a stream walks them, fastest first."""
    shape = fields.shape
    return [(shape[axis], math.prod(shape[axis + 1 :])) for axis in fields.axes[::-1]] or [(1, 0)]


def render(template: str, /, **values: Any) -> str:
    return _templates().get_template(f"{template}.j2").render(values)


def surrounded(emitted: Emitted, manifest: Mapping[str, Any], board: Board | None) -> Emitted:
    """`manifest` is that of the code alone."""
    entries: dict[str, Any] = {"identity": _identity(emitted, manifest)}
    if board is not None:
        entries |= {"board": board.name, "clock_mhz": board.clock_mhz}
    if manifest["target"] == "hls":
        entries |= {"s_axis": hls.packing(manifest, "inputs").to_json()}
        entries |= {"m_axis": hls.packing(manifest, "outputs").to_json()}
    manifest = {**manifest, **entries}
    name, values = manifest["name"], {**manifest, "board": board, "payloads": Payloads(manifest)}
    templates: dict[str, str] = {}
    if "s_axis" in manifest:
        values["core"] = _core(manifest)
        values["memories"] = manifest.get("data", [])
    if manifest["target"] == "hls":
        values["received"] = list(hls.streams(manifest, "inputs"))
        values["sent"] = list(hls.streams(manifest, "outputs"))
    if manifest["target"] == "verilog":
        templates = {
            f"axi_lite/{name}_axi_lite.v": "axi_lite.v",
            f"axi_lite/{name}_driver.h": "driver.h",
            f"axi_lite/{name}_driver.c": "driver.c",
            f"{name}.core": "fusesoc.core",
        }
    if board is not None:
        chip = isinstance(board.kind, Chip)
        templates |= _firmware(board) if chip else _hardware(name, manifest["target"], board)
        values["ports"] = [(key.replace("clock", "clk"), pin) for key, pin in board.pins.items()]
    if board is not None and board.kind.flow == "firmware":
        values["gcc"] = compilers.gcc(board.cpu)
        values["firmware_sources"] = firmware.sources(manifest, board)
        values["firmware_options"] = firmware.options(board)
    values["types"] = {d: f"{d}_t" for d in BY_DTYPE} | {"float32": "float", "float64": "double"}
    values["wrappers"] = [p for p in templates if p.startswith(HARDWARE) and p.endswith(".v")]
    files = {path: render(template, **values) for path, template in templates.items()}
    return replace(
        emitted,
        files={**emitted.files, **files},
        manifest={**emitted.manifest, **entries},
        usage=f"{emitted.usage.strip()}\n{render('usage.md', **values)}",
    )


def _core(manifest: Mapping[str, Any]) -> StreamCore:
    streams = (Packing.from_json(manifest[side]) for side in ("s_axis", "m_axis"))
    if manifest["target"] == "hls":
        return StreamCore(f"{manifest['name']}_hls", next(streams), next(streams))
    flagged = any(port["name"] == "frame_error" for port in manifest["ports"])
    return StreamCore(manifest["top"], next(streams), next(streams), flagged)


def _identity(emitted: Emitted, manifest: Mapping[str, Any]) -> str:
    """Changes with the code, the weights and the meaning of the ports."""
    digest = hashlib.sha256(json.dumps([manifest["inputs"], manifest["outputs"]]).encode())
    headers = [path for path in emitted.files if path.endswith(".h")]
    for path in [*emitted.sources, *headers, *manifest.get("data", [])]:
        content = emitted.files[path]
        digest.update(content.encode() if isinstance(content, str) else content)
    return digest.hexdigest()[:8]


def _firmware(board: Board) -> dict[str, str]:
    own = {"serve.c": "serve.c", "board.h": "board.h"}
    if board.kind.flow == "platformio":
        own["main.cpp"] = "arduino.cpp"
        return {"platformio.ini": "platformio.ini"} | _inside(firmware.FOLDER, own)
    own |= {"board.c": f"{board.family}.c", "Makefile": "firmware.mk"}
    if board.cpu != "avr":  # avr-libc brings both
        own |= {"start.c": "start.c", "link.ld": "link.ld"}
    return _inside(firmware.FOLDER, own)


def _hardware(name: str, target: str, board: Board) -> dict[str, str]:
    own = {f"{name}_uart.v": "uart.v", f"{name}_top.v": "top.v"}
    if not board.has_serial:
        own = {f"{name}_top.v": "dma_top.v", f"{name}_pynq.py": "pynq.py"}
    if target == "hls":
        own |= {f"{name}_hls.v": "hls.v", f"{name}_queue.v": "queue.v", "export.tcl": "export.tcl"}
    if board.kind.flow == "nextpnr":
        constraints = FLOWS[board.family].constraints
        own[constraints] = constraints
    elif board.kind.flow == "quartus":
        own |= {"build.tcl": "quartus.tcl", "clock.sdc": "clock.sdc"}
    elif board.has_serial:
        own |= {"build.tcl": "vivado.tcl", "pins.xdc": "pins.xdc"}
    else:
        own["build.tcl"] = "zynq.tcl"
    return _inside(HARDWARE, own)


def _inside(folder: str, templates: Mapping[str, str]) -> dict[str, str]:
    return {f"{folder}/{path}": template for path, template in templates.items()}
