"""Takes the sizes that a model leaves open from its samples."""

from __future__ import annotations

import os
from typing import Any

from ..errors import Error
from ..frontend.options import OpenShape, OpenSizeError
from ..ir import Shape
from . import holds_arrays, read_samples
from .batch import as_array
from .reading import SampleFile


def shapes_from_samples(refusal: OpenSizeError, samples: Any) -> dict[str, Shape]:
    """Return the shape of each input that has an open size, or raise if the samples cannot tell.

    `samples` are as `compile` takes them. The rows of a table are flat, and images are resized.
    """
    inputs = refusal.inputs
    if isinstance(samples, str | os.PathLike):
        if not holds_arrays(SampleFile.named(samples)):
            raise Error(f"{refusal.message}, and {samples} does not tell it", refusal.way_to_fix)
        samples = read_samples(samples, dict.fromkeys(inputs, (0,)))
    if samples is None:
        raise refusal
    several = isinstance(samples, tuple) or (isinstance(samples, list) and len(inputs) > 1)
    given = list(samples) if several else [samples]
    if len(given) != len(inputs):
        raise Error(f"the model has {len(inputs)} input(s), and {len(given)} were given")
    return {
        name: _fill(name, shape, as_array(array, f"input {name!r}").shape, refusal.way_to_fix)
        for (name, shape), array in zip(inputs.items(), given, strict=True)
        if shape is None or None in shape
    }


def _fill(name: str, shape: OpenShape | None, given: Shape, help: str) -> Shape:
    """Return an open shape with the sizes of a batch of samples, or of one sample."""
    sizes = given
    if shape is None:
        shape = (1, *[None] * max(len(given) - 1, 1))
    if len(given) == len(shape) + 1:
        sizes = given[1:]
    elif len(given) == len(shape) and shape[0] == 1:  # the rows take the place of the batch axis
        sizes = (1, *given[1:])
    fits = (wanted in (None, size) for wanted, size in zip(shape, sizes, strict=False))
    if len(sizes) != len(shape) or not all(fits) or 0 in given:
        raise Error(f"input {name!r} is given the shape {given}, and the model takes {shape}", help)
    return sizes
