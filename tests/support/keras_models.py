"""What the tests of the Keras front end share."""

import numpy as np

from fpgaexpr.frontend.keras.backend import keras

__all__ = ["keras", "randomised"]


def randomised(model):
    """The model with seeded weights, of which none is left at 0 or 1."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        values = rng.normal(size=weight.shape) * 0.6
        weight.assign(np.abs(values) + 0.5 if "variance" in weight.name else values)
    return model
