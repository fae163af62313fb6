"""Runs each layer of a quantised model on all that its file allows the layer to receive.

Random inputs may hardly stir a trained network: a wake word detector answers them all with "no".
But the file declares the range of every quantised tensor, so the layers between two quantisers can
be run on that range, apart from the rest.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...accuracy.rows import rows_across_range
from ...ir import Array, Input, Op, Program, Stage, Type
from ...ir.evaluate import Observer, evaluate
from .inputs import MOST_LEVELS


def observe_declared_ranges(
    program: Program, given: Mapping[str, Array], rows: int, observe: Observer
) -> None:
    """Run a program with random codes in place of each quantiser's, and observe every value.

    `given` has some rows of each real input. The step of a scan is also run by itself, if all that
    it takes is codes.
    """
    codes = {node.name: _as_input(node) for node in program.nodes if isinstance(node, Stage)}
    sources = (*program.sources, *filter(None, codes.values()))
    nodes = tuple(node for node in program.nodes if not codes.get(node.name))
    rng = np.random.default_rng(0)

    def draw(source: Input) -> Array:
        shape = (rows, *source.shape)
        if _holds_codes(source):
            assert source.low is not None and source.high is not None
            values = np.rint(rows_across_range(source.low, source.high, shape, rng))
        else:
            values = np.resize(given.get(source.name, np.zeros(1)), shape)
        return values.astype(source.type.dtype)

    evaluate(Program(sources, nodes, ()), list(map(draw, sources)), observe)
    for scan in program.scans:
        if all(map(_holds_codes, scan.step.sources)):
            observe_declared_ranges(scan.step, {}, rows, observe)


def _as_input(stage: Stage) -> Input | None:
    """Return an input with the range of a quantiser's codes, or None for any other stage."""
    if stage.value.op is not Op.TO_INT:
        return None
    low, high = map(np.array, stage.value.limits)
    source = Input(stage.name, stage.shape, Type.INT, low, high)
    return source if _holds_codes(source) else None


def _holds_codes(source: Input) -> bool:
    if source.low is None or source.high is None:
        return False
    return bool(np.all(source.high - source.low < MOST_LEVELS))
