"""Rounding weights so that their errors cancel on typical inputs."""

from __future__ import annotations

import numpy as np

from ...ir import Array
from ..analysis.weighted import WeightedSum
from ..calibrate.observed import Moments

Statistics = tuple[WeightedSum, Moments]

_DAMPING = 0.01
_FEEDBACK_BITS = 15  # wider weights gain nothing that matters


def round_weights(
    gains: Array, scale: Array, unit: Array, largest: int, statistics: Statistics | None
) -> tuple[Array, Array]:
    """`gains / scale` as whole numbers, and what the sums then lack on average. The gains are the
    weights times `unit`, the step of their inputs. All arrays are over the stage's domain."""
    whole = np.clip(np.rint(gains / scale), -largest, largest)
    if statistics is None or not statistics[0].covers(gains):
        return whole, np.zeros(())
    if gains.min() == 0:
        # A bank of filters, such as the mel matrix, adds up powers that differ by many decades.
        # The least leak from a loud one, or a bias, would drown a quiet one before its logarithm.
        return whole, np.zeros(())
    product, moments = statistics
    units = product.to_matrix(unit)[:, :1]
    if largest.bit_length() < _FEEDBACK_BITS:
        covariance = moments.covariance / units / units.swapaxes(1, 2) + np.eye(units.shape[2]) / 12
        matrix = round_with_feedback(product.to_matrix(gains / scale), covariance, largest)
        whole = product.from_matrix(matrix)
    lost = product.matrix - product.to_matrix(whole * scale) / units
    return whole, product.from_matrix((lost * moments.mean[:, None, :]).sum(2))


def round_with_feedback(weights: Array, covariance: Array, largest: int) -> Array:
    """Round `(..., outputs, terms)` a column at a time, given `(..., terms, terms)` of the inputs.

    Each column first takes up as much of the error so far as its input can express.
    """
    terms = weights.shape[-1]
    variance = np.diagonal(covariance, axis1=-2, axis2=-1)
    order = np.argsort(-variance.reshape(-1, terms).mean(0), kind="stable")
    floor = _DAMPING * (variance + 0.1 * variance.mean(-1, keepdims=True)) + 1e-30
    damped = covariance + floor[..., None] * np.eye(terms)
    backwards = order[::-1]
    factor = np.linalg.cholesky(damped[..., backwards[:, None], backwards])[..., ::-1, ::-1]
    pivots = np.diagonal(factor, axis1=-2, axis2=-1)
    feedback = np.ascontiguousarray((factor / pivots[..., None, :]).swapaxes(-1, -2))

    columns = np.ascontiguousarray(weights[..., order].swapaxes(-1, -2), np.float64)
    errors = np.zeros_like(columns)
    rounded = np.empty(weights.shape)
    for k, position in enumerate(order):
        wanted = columns[..., k, :] + (feedback[..., k : k + 1, :k] @ errors[..., :k, :])[..., 0, :]
        rounded[..., position] = np.clip(np.rint(wanted), -largest, largest)
        errors[..., k, :] = columns[..., k, :] - rounded[..., position]
    return rounded
