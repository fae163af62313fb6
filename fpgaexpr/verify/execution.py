"""The two ways to run a design on stored inputs: in NumPy, and as its generated code."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ..ir import Array
from ..lowered import Lowered
from ..passes.stateful import run_steps
from ..targets.manifest import Manifest
from ..targets.target import Run, find_target


def expected_outputs(lowered: Lowered, inputs: Sequence[Array]) -> tuple[Array, ...]:
    """Return the stored outputs that every target must give, after a reset."""
    outputs, _ = run_steps(lowered.program, inputs)
    pairs = zip(outputs, lowered.outputs, strict=True)
    return tuple(y.astype(encoding.dtype) if encoding.is_integer else y for y, encoding in pairs)


def run_folder(
    folder: Path, manifest: Manifest, inputs: Sequence[Array], probe: bool = False
) -> Run:
    """Build and run the files as they are on disk."""
    return find_target(manifest.target).run(folder, manifest, inputs, probe)
