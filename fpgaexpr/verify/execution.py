"""The two ways to run a design on stored inputs: in NumPy, and as its generated code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from ..ir import Array
from ..lowered import Lowered
from ..passes.stateful import run_steps
from ..targets.run import Run

_RUNNERS = {
    "formula": "formula.run",
    "c": "c.run.native",
    "hls": "c.run.native",
    "verilog": "verilog.verilator",
}


def expected_outputs(lowered: Lowered, inputs: Sequence[Array]) -> tuple[Array, ...]:
    """The stored outputs that every target must give, after a reset."""
    outputs, _ = run_steps(lowered.program, inputs)
    pairs = zip(outputs, lowered.outputs, strict=True)
    return tuple(y.astype(encoding.dtype) if encoding.is_integer else y for y, encoding in pairs)


def run_folder(
    folder: Path, manifest: Mapping[str, Any], inputs: Sequence[Array], probe: bool = False
) -> Run:
    """Build and run the files as they are on disk."""
    runner = import_module(f"..targets.{_RUNNERS[manifest['target']]}", __package__)
    result: Run = runner.run(folder, manifest, inputs, probe)
    return result
