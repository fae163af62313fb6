"""Builds a C or HLS folder with this machine's compiler, and runs it in a process of its own."""

from __future__ import annotations

import math
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .... import progress
from ....errors import VerificationError
from ....ir import Array
from ....passes.layout import Order
from ....toolchain import compilers, process
from ...manifest import CManifest, HlsManifest
from ...target import Run
from ..emit.ports import from_records, to_records

_BUILD_SECONDS = 900
_START_SECONDS = 15
_SLOWEST_OPERATIONS_A_SECOND = 2e7
_SLOWEST_WIDE_OPERATIONS_A_SECOND = 2e5

# Each record is a value's number and its length, and then its bytes.
_PROBE = """
#include <stdio.h>
void fpgaexpr_probe(int value, const void *bytes, unsigned long count) {
    static FILE *file;
    const long long heading[2] = {value, (long long)count};
    if (!file) file = fopen("probes.bin", "wb");
    fwrite(heading, sizeof heading, 1, file);
    fwrite(bytes, 1, count, file);
}
"""


def run(
    folder: Path,
    manifest: CManifest | HlsManifest,
    inputs: Sequence[Array],
    probe: bool = False,
    options: Sequence[str] = ("-O2",),
) -> Run:
    """Build a folder's bench with the compiler's `options`, and run it on stored inputs.

    With `probe`, also collect the inner values.
    """
    rows, folder = len(inputs[0]), folder.resolve()
    language, label = ("c++", "HLS C++") if isinstance(manifest, HlsManifest) else ("c", "C")
    compiler = compilers.host(language)
    with tempfile.TemporaryDirectory(prefix="fpgaexpr-") as temporary:
        scratch = Path(temporary)
        sources = [folder / path for path in (*manifest.sources, manifest.bench)]
        if probe:
            sources.append(scratch / f"probe{sources[0].suffix}")
            sources[-1].write_text(_PROBE)
            options = [*options, f"-D{manifest.name.upper()}_WATCH=fpgaexpr_probe"]
        with progress.step(f"Building the {label}"):
            process.run(
                [*compiler.command, *options, *sources, "-lm", "-o", "bench"],
                cwd=scratch,
                env=compiler.env,
                timeout=_BUILD_SECONDS,
                what=f"building the {label}",
            )
        dtypes = [port.dtype for port in manifest.inputs]
        (scratch / "inputs.bin").write_bytes(to_records(inputs, dtypes))
        with progress.step(f"Running the {label}"):
            process.run(
                [scratch / "bench", "inputs.bin", "-o", "outputs.bin"],
                cwd=scratch,
                env=compiler.env,
                timeout=_timeout(manifest, rows),
                what=f"the generated {label}",
            )
        outputs = read_outputs(_contents(scratch / "outputs.bin"), manifest, rows)
        probes = _read_probes(_contents(scratch / "probes.bin"), manifest, rows) if probe else {}
    return Run(outputs, probes)


def read_outputs(raw: bytes, manifest: CManifest | HlsManifest, rows: int) -> tuple[Array, ...]:
    """Decode the bench's output records, and require one for each of `rows` inferences."""
    ports = manifest.outputs
    try:
        outputs = from_records(raw, [p.shape for p in ports], [p.dtype for p in ports])
    except ValueError:
        raise VerificationError("the generated code gave results of the wrong size") from None
    if len(outputs[0]) != rows:
        raise VerificationError(f"the generated code gave {len(outputs[0])} results, not {rows}")
    return outputs


def _timeout(manifest: CManifest | HlsManifest, rows: int) -> float:
    """Return the seconds after which the code counts as hung."""
    wide = manifest.number in ("float80", "float128")
    speed = _SLOWEST_WIDE_OPERATIONS_A_SECOND if wide else _SLOWEST_OPERATIONS_A_SECOND
    return math.ceil(_START_SECONDS + rows * manifest.operations / speed)


def _contents(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _read_probes(raw: bytes, manifest: CManifest | HlsManifest, rows: int) -> dict[str, Array]:
    """Decode the inner values that were seen in full, as an edit may have removed a probe."""
    seen: dict[int, bytearray] = {}
    position = 0
    while position + 16 <= len(raw):
        number, size = struct.unpack_from("=qQ", raw, position)
        seen.setdefault(number, bytearray()).extend(raw[position + 16 : position + 16 + size])
        position += 16 + size
    found = {}
    for number, probe in enumerate(manifest.probes):
        order = Order(probe.shape, probe.axes)
        try:
            (held,) = from_records(bytes(seen[number]), [probe.extents], [probe.dtype])
        except (KeyError, ValueError):
            continue
        inside = [slice(a, a + n) for a, n in zip(probe.starts, probe.sizes, strict=True)]
        if len(held) == rows:
            found[probe.name] = value = order.undo(held[:, *inside])
            if probe.omitted:  # unrolled hardware leaves out what no output needs
                found[probe.name] = masked = np.ma.array(value)
                masked[:, list(probe.omitted)] = np.ma.masked
    return found
