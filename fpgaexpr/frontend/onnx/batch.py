"""Decides whether an axis that an ONNX file leaves open is the batch."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import onnx

from ...errors import Error
from ...ir import Array, Program
from ..traced import Reference
from .node import declared_shape, text_of
from .order import all_nodes

_BATCH = re.compile("batch", re.IGNORECASE)
_ROWS = 3  # in the trial batch
_NOISE = 1e-3  # of an output's largest value; a runtime may round a batch otherwise than one row


def _axis_names(info: onnx.ValueInfoProto) -> list[str]:
    """Return the symbolic name of each axis of an input, which is "" where it has none."""
    return [str(size.dim_param) for size in info.type.tensor_type.shape.dim]


def _batch_axis(info: onnx.ValueInfoProto) -> int | None:
    """Return the axis that is named like a batch, or else the first, unless named like time."""
    names = _axis_names(info)
    for axis, name in enumerate(names):
        if _BATCH.search(name) or name.lower() in ("n", "b"):
            return axis
    return 0 if names and not re.search("seq|time|len|step|^t$", names[0], re.IGNORECASE) else None


def open_batch_axes(inputs: Sequence[onnx.ValueInfoProto]) -> list[int | None]:
    """Return each input's batch axis if it has no fixed size, and else None.

    Beside an input with such an axis, the lone and unnamed open axis of another is the batch too,
    as in a recurrent state of `(2, ?, 128)`.
    """
    axes: list[int | None] = []
    lone: list[int | None] = []
    for info in inputs:
        open_axes = [d for d, size in enumerate(declared_shape(info) or ()) if size is None]
        axes.append(_batch_axis(info) if _batch_axis(info) in open_axes else None)
        is_lone = len(open_axes) == 1 and not _axis_names(info)[open_axes[0]]
        lone.append(open_axes[0] if is_lone else None)
    if all(axis is None for axis in axes):
        return axes
    return [other if axis is None else axis for axis, other in zip(axes, lone, strict=True)]


def require_batch_axis(
    graph: onnx.GraphProto,
    infos: Sequence[onnx.ValueInfoProto],
    axes: Sequence[int | None],
    program: Program,
    run: Reference,
) -> None:
    """Refuse an open axis that was taken for the batch, if its rows turn out to affect each other.

    Exporters give a time axis automatic names too, such as `unk__12`, so only a run can tell.
    """
    doubtful = [
        (text_of(info.name), axis)
        for info, axis in zip(infos, axes, strict=True)
        if axis is not None and not _BATCH.search(_axis_names(info)[axis])
    ]
    # A dynamic quantiser takes its scale from the whole batch, which is a batch all the same.
    if not doubtful or any(
        text_of(n.op_type).startswith("DynamicQuantize") for n in all_nodes(graph)
    ):
        return
    rng = np.random.default_rng(0)
    rows = [rng.random((_ROWS, *source.shape)) for source in program.inputs]
    rows = [x[[0] * _ROWS] if axis is None else x for x, axis in zip(rows, axes, strict=True)]
    pairs = zip(rows, axes, strict=True)
    joined = [x[0] if axis is None else np.concatenate(x, axis) for x, axis in pairs]
    try:
        together, apart = run(joined), [run([x[row] for x in rows]) for row in range(_ROWS)]
    except Exception:  # a model that cannot run on several rows at once never mixes them
        return
    if not all(map(_is_stack, together, zip(*apart, strict=True))):
        name, axis = doubtful[0]
        raise Error(
            f"axis {axis} of input {name!r} has no fixed size, and is no batch: its rows affect "
            "each other, as the steps of a sequence do",
            help=f"give its length with shapes={{{name!r}: (...)}}, or --shape {name}=...; for a "
            "recurrent model, `stateful` then runs it on sequences of any length",
        )


def _is_stack(together: Array, parts: Sequence[Array]) -> bool:
    """Return whether an output for several rows is just those for each row, side by side."""
    together, first = together.astype(np.float64), parts[0]
    candidates = [np.concatenate(parts, axis) for axis in range(first.ndim)]
    candidates += [np.stack(parts, axis) for axis in range(first.ndim + 1)]
    if all(np.array_equal(first, part, equal_nan=first.dtype.kind == "f") for part in parts):
        candidates.append(first)  # it does not depend on the input
    allowed = _NOISE * np.abs(together[np.isfinite(together)]).max(initial=0)
    return any(
        each.shape == together.shape and np.allclose(each, together, 0, allowed, equal_nan=True)
        for each in candidates
    )
