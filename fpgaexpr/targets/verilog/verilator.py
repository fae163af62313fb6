"""Builds a folder's Verilog with Verilator, and runs vectors and the cocotb tests through it."""

from __future__ import annotations

import hashlib
import math
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ...errors import VerificationError
from ...hardware.netlist.encodings import decoded
from ...ir import Array, Type
from ...passes.layout import Order
from ...progress import step
from ...toolchain import process, tools
from ..manifest import VerilogManifest
from ..target import Run, Vectors
from . import bench

_BUILD_SECONDS = 3600
_PROTOCOL_FRAMES = 100


def run(
    folder: Path,
    manifest: VerilogManifest,
    inputs: Sequence[Array],
    probe: bool = False,
    stall_seed: int = 0,
) -> Run:
    """With a seed, both ports stall at random, and no times are measured."""
    rows = len(inputs[0])
    model = _model(folder, manifest, probe, rows)
    with step("Building the Verilog with Verilator"):
        model.make("bulk")
    frames = np.resize(np.arange(rows), max(rows, manifest.settling_frames))
    with tempfile.TemporaryDirectory(prefix="fpgaexpr-") as scratch, step("Simulating the Verilog"):
        given, got = Path(scratch, "inputs.hex"), Path(scratch, "outputs.hex")
        given.write_text(manifest.s_axis.pack([x[frames] for x in inputs]))
        command = [model.path / "model/bulk", given, got]
        work = (len(frames) * manifest.interval + manifest.latency) * manifest.estimated_lut
        printed = process.run(
            [*command, *bench.bulk_arguments(manifest), str(stall_seed)],
            cwd=model.path / "rtl",
            env=model.tool.env,
            timeout=60 + work / 1e6,
            what="simulating the Verilog",
        )
        batches = manifest.m_axis.unpack(got.read_text())
    outputs = tuple(
        batch[:rows].reshape(rows, *port.shape)
        for batch, port in zip(batches, manifest.outputs, strict=True)
    )
    times = {k: int(v) for k, v in re.findall(r"^(latency|interval) (\d+)$", printed, re.MULTILINE)}
    return Run(
        outputs, _probed(printed, manifest, rows) if probe else {}, {} if stall_seed else times
    )


def check_protocol(folder: Path, manifest: VerilogManifest, vectors: Vectors) -> None:
    tools.require_libpython()
    model = _model(folder, manifest, probe=False)
    frames = max(min(_PROTOCOL_FRAMES, 100_000 // manifest.s_axis.beats), 1)
    with step("Testing the AXI4-Stream protocol with cocotb"):
        model.make("protocol")
        inputs, outputs = ([x[:frames] for x in side] for side in (vectors.inputs, vectors.outputs))
        (model.path / "inputs.hex").write_text(manifest.s_axis.pack(inputs))
        (model.path / "outputs.hex").write_text(manifest.m_axis.pack(outputs, one_nan=True))
        try:
            model.make("run-protocol", "INPUTS=../inputs.hex", "OUTPUTS=../outputs.hex")
        except VerificationError:
            if failures := _failures(model.path / "results.xml"):
                raise VerificationError(f"the Verilog breaks the protocol:{failures}") from None
            raise


def _failures(results: Path) -> str:
    cases = ElementTree.parse(results).iter("testcase") if results.exists() else ()
    return "".join(
        f"\n  {case.get('name')}: {(failure.get('message') or 'it hangs').splitlines()[0]}"
        for case in cases
        for failure in case.iter("failure")
    )


def _probed(printed: str, manifest: VerilogManifest, rows: int) -> dict[str, Array]:
    """Elements that the hardware never computes, because no output needs them, are masked."""
    probes = manifest.probes
    found = {name: np.zeros((2, rows * math.prod(p.shape)), np.int64) for name, p in probes.items()}
    for name, position, value in re.findall(r"^probe (\w+) (\d+) (-?\d+)$", printed, re.MULTILINE):
        if name in found and int(position) < found[name].shape[1]:
            found[name][:, int(position)] = int(value), True
    for name, probe in probes.items():
        order, type = Order(probe.shape, probe.axes), Type(probe.type)
        values, seen = (order.undo(each.reshape(rows, -1)) for each in found[name])
        values = values if type is Type.INT else decoded(values, 8 * type.dtype.itemsize)
        found[name] = np.ma.MaskedArray(values, mask=seen == 0)
    return found


@dataclass(frozen=True)
class Model:
    scratch: tempfile.TemporaryDirectory[str]
    tool: tools.Tool
    settings: tuple[str, ...]

    @property
    def path(self) -> Path:
        return Path(self.scratch.name)

    def make(self, target: str, *settings: str) -> None:
        # Verilator's runtime takes longer to compile than most designs, and never changes.
        key = hashlib.sha256(f"{self.tool.path} {self.tool.version}".encode()).hexdigest()[:16]
        kept, runtime = tools.cache_folder() / f"runtime-{key}.a", self.path / "model/runtime.a"
        if kept.exists() and not runtime.exists():
            shutil.copy(kept, runtime)
        jobs = f"-j{os.cpu_count() or 1}"
        process.run(
            ["make", "-s", jobs, "-f", "bench/simulate.mk", *self.settings, *settings, target],
            cwd=self.path,
            env=self.tool.env,
            timeout=_BUILD_SECONDS,
            what="the protocol test" if settings else "building the Verilog",
        )
        with suppress(OSError):  # a cache that cannot be written only costs time
            if not kept.exists():
                kept.parent.mkdir(parents=True, exist_ok=True)
                os.replace(shutil.copy(runtime, kept.with_suffix(f".{os.getpid()}")), kept)


def _model(folder: Path, manifest: VerilogManifest, probe: bool, rows: int = 0) -> Model:
    sources = [*manifest.sources, *["bench/probes.v"] * probe]
    names = [*sources, *(f"rtl/{file.name}" for file in sorted(folder.glob("rtl/*.hex")))]
    settings = [*bench.make_settings(manifest, rows), *["TOP=bench_probes"] * probe]
    if not all(re.fullmatch(r"(rtl/|bench/|\w+=-?)[\w.]*", word) for word in (*names, *settings)):
        raise VerificationError(f"the manifest in {folder} names no plain Verilog sources")
    try:
        files = tuple((name, (folder / name).read_bytes()) for name in names)
    except OSError as error:
        raise VerificationError(f"cannot read {error.filename}: {error.strerror}") from None
    return scratch_model(files, (*settings, f"SOURCES={' '.join(sources)}"))


@lru_cache(maxsize=2)  # by content, so an edited file is built again
def scratch_model(files: tuple[tuple[str, bytes], ...], settings: tuple[str, ...]) -> Model:
    tool = tools.find("verilator")
    model = Model(tempfile.TemporaryDirectory(prefix="fpgaexpr-"), tool, settings)
    for name in ("rtl", "bench", "model"):
        (model.path / name).mkdir()
    for name, text in bench.bench_files().items():
        (model.path / name).write_text(text, "utf-8")
    for name, content in files:
        (model.path / name).write_bytes(content)
    return model
