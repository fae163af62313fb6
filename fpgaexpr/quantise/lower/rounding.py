"""Rounds weights so that their errors cancel on typical inputs: GPTQ and bias correction."""

from __future__ import annotations

import numpy as np

from ...ir import Array
from ..calibrate.statistics import PatchMoments

_DAMPING = 0.01  # the share of each variance that is added to it, to keep the Hessian definite
_FEEDBACK_BITS = 15  # weights this wide gain nothing that matters from GPTQ


def round_weights(
    gains: Array, scale: Array, unit: Array, largest: int, moments: PatchMoments | None
) -> tuple[Array, Array]:
    """Round `gains / scale` to integers up to `largest`, and return them with a bias correction.

    The gains are the weights times `unit`, the scale of their inputs. The correction is what each
    sum then lacks on average. All arrays are over the stage's domain. Without the inputs'
    `moments`, this is plain rounding to nearest.
    """
    integers = np.clip(np.rint(gains / scale), -largest, largest)
    # Weights whose least is 0 are a bank of filters, such as the mel matrix, which adds up
    # powers that differ by many decades. The least leak from a loud one, or a bias, would drown a
    # quiet one before its logarithm.
    if moments is None or not moments.product.covers(gains) or gains.min() == 0:
        return integers, np.zeros(())
    product = moments.product
    units = product.to_matrix(unit)[:, :1]
    if largest.bit_length() < _FEEDBACK_BITS:
        # This is the covariance of the stored inputs, whose own rounding has a variance of 1/12.
        covariance = moments.covariance / units / units.swapaxes(1, 2) + np.eye(units.shape[2]) / 12
        matrix = round_by_gptq(product.to_matrix(gains / scale), covariance, largest)
        integers = product.from_matrix(matrix)
    lost = product.matrix - product.to_matrix(integers * scale) / units
    return integers, product.from_matrix((lost * moments.mean[:, None, :]).sum(2))


def round_by_gptq(weights: Array, covariance: Array, largest: int) -> Array:
    """Round weights to integers up to `largest`, so that the sums' error has little variance.

    `weights` has the shape `(..., outputs, terms)`, and the inputs' `covariance` `(..., terms,
    terms)`. This is GPTQ (optimal brain quantisation in a fixed order), in its LDL form. Columns
    are rounded in order of falling input variance, and each first absorbs as much of the earlier
    columns' error as its input can express.
    """
    terms = weights.shape[-1]
    variance = np.diagonal(covariance, axis1=-2, axis2=-1)
    order = np.argsort(-variance.reshape(-1, terms).mean(0), kind="stable")
    floor = _DAMPING * (variance + 0.1 * variance.mean(-1, keepdims=True)) + 1e-30
    damped = covariance + floor[..., None] * np.eye(terms)
    # Factor the Hessian as U D U', with U unit upper triangular. Column k of U then says how much
    # of each earlier column's error is fed into column k.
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
