"""Rows that resemble the samples and are none of them, for the files that a design ships."""

from __future__ import annotations

import numpy as np

from ..ir import Array

_FEWEST_FOR_ELEMENTS = 32  # with fewer samples, each element's mean would give them away
_MOST_MIXED = 2048
_CORRELATED = 0.9  # the share of the variance that follows the samples' covariance


def synthetic_rows(samples: Array, count: int, seed: int) -> Array:
    """Draw from a normal distribution with the samples' mean and variance, within their range.

    Only where there are many samples for each element are the elements correlated as theirs are.
    Otherwise a mixture of samples could be taken apart again.
    """
    rng, shape = np.random.default_rng(seed), samples.shape[1:]
    flat = samples[:: -(-len(samples) // _MOST_MIXED)].reshape(-1, samples[0].size)
    axis = 0 if len(flat) >= _FEWEST_FOR_ELEMENTS else None
    mean, deviation = flat.mean(axis), flat.std(axis)
    noise = deviation * rng.standard_normal((count, flat.shape[1]))
    if len(flat) >= max(2 * flat.shape[1], 100):
        mixed = rng.standard_normal((count, len(flat))) @ (flat - mean) / len(flat) ** 0.5
        noise = _CORRELATED**0.5 * mixed + (1 - _CORRELATED) ** 0.5 * noise
    rows = np.clip(mean + noise, flat.min(axis), flat.max(axis))
    is_integer = np.all(flat == np.rint(flat), axis)  # such as flags, categories and tokens
    return np.asarray(np.where(is_integer, np.rint(rows), rows)).reshape(count, *shape)
