"""Scaled dot-product attention."""

from __future__ import annotations

import math

import numpy as np

from ..tracer import Tracer
from .movement import swapaxes, take
from .pointwise import add, multiply, where
from .reductions import matmul
from .softmax import softmax


def attention_scores(query: Tracer, key: Tracer, scale: float | None) -> Tracer:
    """Return the scaled dot product of each query with each key.

    Operands are `(..., heads, positions, features)`. The default scale is 1 / sqrt(features).
    """
    products = matmul(query, swapaxes(_repeat_heads(key, query), -1, -2), "scores")
    return multiply(products, 1 / math.sqrt(query.shape[-1]) if scale is None else scale)


def apply_mask(scores: Tracer, mask: Tracer | None) -> Tracer:
    """Hide the scores where a boolean mask is false. Any other mask is added to the scores."""
    if mask is None:
        return scores
    return where(mask, scores, -math.inf) if mask.dtype == bool else add(scores, mask)


def attend(scores: Tracer, value: Tracer) -> Tracer:
    """Return the values, averaged with the softmax of the scores as weights."""
    return matmul(softmax(scores, -1), _repeat_heads(value, scores), "mixed")


def _repeat_heads(x: Tracer, like: Tracer) -> Tracer:
    """Repeat the heads of keys or values to match those of `like`, for grouped-query attention."""
    if min(x.ndim, like.ndim) < 3 or x.shape[-3] == 1 or x.shape[-3] >= like.shape[-3]:
        return x
    return take(x, np.arange(like.shape[-3]) // (like.shape[-3] // x.shape[-3]), -3)
