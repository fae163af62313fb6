"""The values of indices and loads at every point of a stage's domain, as arrays.

Such an array has one dimension for each axis, of length 1 where it does not depend on that axis.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .affine import Affine, Axis
from .load import Index, Indirect, Load
from .types import Array


def positions(index: Index, axes: Sequence[Axis]) -> Array:
    """Return the value of an index at every point of `axes`."""
    if isinstance(index, Indirect):
        return np.asarray(index.table.data[positions(index.position, axes)])
    result = np.full((1,) * len(axes), index.offset, np.int64)
    for axis, step in index.terms:
        shape = [axis.size if other == axis else 1 for other in axes]
        result = result + step * np.arange(axis.size).reshape(shape)
    return np.asarray(result)


def gather(load: Load, source: Array, axes: Sequence[Axis]) -> Array:
    """Return what a load reads at every point of `axes`, for each row of the batch `source`.

    The result has the shape `(rows, *axes)`. An affine load gives a strided view of the padded
    source, so a convolution's windows take no memory.
    """
    source = source.reshape(len(source), *load.view)
    margins = [
        (max(-index.low, 0), max(index.high + 1 - size, 0))
        for index, size in zip(load.index, load.view, strict=True)
    ]
    inside = [slice(b, b + size) for (b, _), size in zip(margins, load.view, strict=True)]
    if load.padded_dimensions:
        shape = [part.stop + after for part, (_, after) in zip(inside, margins, strict=True)]
        padded = np.full((len(source), *shape), load.fill, source.dtype)
        padded[:, *inside] = source
        source = padded
    affine = [index for index in load.index if isinstance(index, Affine)]
    if len(affine) < len(load.index) or source.dtype == object:
        at = [positions(i, axes) + part.start for i, part in zip(load.index, inside, strict=True)]
        return source[(slice(None), *at)] if at else source.reshape(-1, *[1] * len(axes))  # type: ignore[arg-type]
    corner = [slice(i.offset + part.start, None) for i, part in zip(affine, inside, strict=True)]
    steps = [
        sum(i.step(axis) * stride for i, stride in zip(affine, source.strides[1:], strict=True))
        for axis in axes
    ]
    used = load.axes
    shape = [axis.size if axis in used else 1 for axis in axes]
    return as_strided(
        source[:, *corner], (len(source), *shape), (source.strides[0], *steps), writeable=False
    )
