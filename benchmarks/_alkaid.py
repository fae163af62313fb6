"""A chain of dense and convolution layers through alkaid, with its widths tuned per layer.

The comparison leans its way: ranges and widths are chosen on the test rows, each value gets its
own number of integer bits, and nothing saturates.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fpgaexpr.ir import Array, Program
from fpgaexpr.quantise.analysis.expressions import unclamp
from fpgaexpr.quantise.analysis.structure import Structure
from fpgaexpr.quantise.retune.layers import Dense

LATENCY_CUTOFF = 5  # in alkaid's own delay model, as in its documentation


def write(program: Program, rows: Array, misses: Callable[[Array], float], folder: Path) -> int:
    """Write Verilog and a manifest, for at most 1% of misses, and return the latency."""
    from alkaid.codegen import RTLModel
    from alkaid.trace import FVArrayInput, HWConfig, trace

    structure = Structure(program)
    layers = [Dense(structure.weighted[stage.name], structure, 0) for stage in program.stages()]
    rows = rows.reshape(len(rows), -1).astype(np.float64)
    fractions = _tuned(layers, rows, misses)
    outputs, formats = _simulate(layers, rows, fractions)

    value = source = FVArrayInput(rows.shape[1], HWConfig(1, -1, -1))
    for layer, (weights, bias), format in zip(
        layers, _rounded(layers, fractions), formats, strict=True
    ):
        value = value.quantize(*format)
        sums = (value[layer.reads[0].T] @ weights.T + bias).transpose(1, 0).ravel()
        value = sums[np.argsort(layer.writes.ravel())]
        value = value.relu() if _rectifies(layer) else value
    logic = trace(source, value)
    few = slice(200)
    given = np.floor(rows[few] * 2.0 ** fractions[0] + 0.5) / 2.0 ** fractions[0]
    assert np.array_equal(logic.predict(given), outputs[few]), (
        "the widths were tuned on another model"
    )

    project = folder / "project"
    RTLModel(logic, project, "peer", latency_cutoff=LATENCY_CUTOFF, ternary_fuse=False).write()
    (folder / "rtl").mkdir()
    sources = [
        f"rtl/{Path(shutil.copy(path, folder / 'rtl')).name}"
        for path in sorted((project / "src").rglob("*.*v"))
        if "wrapper" not in path.name
    ]
    latency = json.loads((project / "metadata.json").read_text())["latency"]
    manifest = {"format": 1, "top": "peer", "sources": sources, "latency": latency}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return int(latency)


def _tuned(layers: list[Dense], rows: Array, misses: Callable[[Array], float]) -> Array:
    """Fraction bits of each layer's inputs and weights, by turns. Narrow whichever saves the most
    for the misses that it adds, as long as the goal holds."""

    def judged(fractions: Array) -> tuple[float, float]:
        outputs, formats = _simulate(layers, rows, fractions)
        cost = 0.0
        for layer, (weights, _), (signs, integers, fraction), places in zip(
            layers, _rounded(layers, fractions), formats, fractions[1::2], strict=True
        ):
            whole = np.abs(weights * 2.0**places).astype(np.int64)
            digits = np.bitwise_count(3 * whole ^ whole).sum(0)
            cost += digits @ (signs + integers + fraction + 1)[layer.reads[0]].sum(1)
        return misses(outputs), cost

    fractions = np.full(2 * len(layers), 11)
    missed, cost = judged(fractions)
    while True:
        steps = np.eye(len(fractions), dtype=int)
        trials = [(trial, *judged(trial)) for trial in fractions - steps]
        passing = [trial for trial in trials if trial[1] <= 0.01 and trial[2] < cost]
        if not passing:
            return fractions
        fractions, missed, cost = max(
            passing, key=lambda t: (cost - t[2]) / (max(t[1] - missed, 0) + 2e-4)
        )


def _rounded(layers: list[Dense], fractions: Array) -> list[tuple[Array, Array]]:
    """Weights and biases. A bias holds the half that makes the next truncation round."""
    found = []
    for layer, values, places, after in zip(
        layers, fractions[::2], fractions[1::2], [*fractions[2::2], 60], strict=True
    ):
        unit = 2.0 ** -(values + places)
        bias = np.rint((layer.product.bias[0] + 2.0 ** -(after + 1)) / unit) * unit
        found.append((np.rint(layer.product.matrix[0] * 2.0**places) / 2.0**places, bias))
    return found


def _simulate(layers: list[Dense], rows: Array, fractions: Array) -> tuple[Array, list[Any]]:
    """The outputs, and the sign, integer and fraction bits of each layer's inputs."""
    value, formats = rows + 2.0 ** -(fractions[0] + 1), []
    for layer, (weights, bias), fraction in zip(
        layers, _rounded(layers, fractions), fractions[::2], strict=True
    ):
        levels = np.floor(value * 2.0**fraction)
        bits = np.ceil(np.log2(np.maximum(levels.max(0) + 1, -levels.min(0)))).astype(int)
        formats.append(((levels.min(0) < 0).astype(int), bits - fraction, int(fraction)))
        patches = (levels / 2.0**fraction)[:, layer.reads[0].T]
        sums = (patches.reshape(-1, patches.shape[2]) @ weights.T + bias).reshape(
            len(rows), layer.positions, -1
        )
        value = sums.swapaxes(1, 2).reshape(len(rows), -1)[:, np.argsort(layer.writes.ravel())]
        value = np.maximum(value, 0) if _rectifies(layer) else value
    return value, formats


def _rectifies(layer: Dense) -> bool:
    assert layer.is_plain and layer.reads.min() >= 0 and layer.shape[0] == 1
    return unclamp(layer.stage.value)[1] == 0
