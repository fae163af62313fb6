"""Inputs that test generated code where typical samples do not far."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..folder.compiled import Compiled
from ..ir import Array, Input
from ..lowered import Encoding
from ..samples.batch import affordable_rows
from ..targets.target import Vectors
from .execution import expected_outputs

_FAR = 50  # times the range of the samples
_EXTREMES = 6  # the rows of `_hard_rows` that are not drawn from inside the range


def stored_vectors(compiled: Compiled) -> Vectors:
    """Return the few vectors that a folder's own bench replays. They must fit in flash too."""
    rows = affordable_rows(compiled.model, 24, 4096)
    typical = compiled.encode([x[: (rows + 1) // 2] for x in compiled.samples])
    inputs = join_batches(typical, hard_inputs(compiled, rows // 2))
    return Vectors(inputs, expected_outputs(compiled.lowered, inputs))


def hard_inputs(compiled: Compiled, rows: int) -> tuple[Array, ...]:
    """Return stored inputs that are far out of range, at the limits, and spread between them."""
    rng, lowered = np.random.default_rng(0), compiled.lowered
    ports = zip(lowered.program.inputs, lowered.inputs, compiled.samples, strict=True)
    return tuple(_hard_rows(*port, rows, rng) for port in ports)


def join_batches(*batches: Sequence[Array]) -> tuple[Array, ...]:
    """Concatenate several sets of batches, input by input."""
    return tuple(np.concatenate(parts) for parts in zip(*batches, strict=True))


def _hard_rows(
    source: Input, encoding: Encoding, samples: Array, rows: int, rng: np.random.Generator
) -> Array:
    """Return one input's rows for `hard_inputs`, with the most extreme first."""
    shape, count = source.shape, max(rows - _EXTREMES, 0)
    inside: Array
    if source.low is not None and source.high is not None:
        dtype, low, high = np.dtype(encoding.dtype), source.low, source.high
        below, above = (np.array(n, dtype) for n in (np.iinfo(dtype).min, np.iinfo(dtype).max))
        inside = rng.integers(low, high, (count, *shape), endpoint=True)
    else:
        dtype, low, high = source.type.dtype, samples.min(axis=0), samples.max(axis=0)
        far = min(_FAR * (float(np.abs(samples).max()) or 1), float(np.finfo(dtype).max))
        below, above = np.array(-far), np.array(far)
        inside = rng.uniform(low, high, (count, *shape))

    def mixed(a: Array, b: Array) -> Array:
        return np.where(rng.random(shape) < 0.5, a, b)

    extremes = [mixed(below, above), mixed(low, high), above, below, high, low]
    every = [*(np.broadcast_to(row, shape) for row in extremes), *inside]
    return np.array([np.asarray(row).astype(dtype) for row in every[:rows]], dtype)
