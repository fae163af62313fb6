"""The options of `load` and `trace` that every front end shares."""

import re

import numpy as np
import pytest

import fpgaexpr as fx


def two_ports(x, gain):
    return x * gain, x.sum() + gain[0]


EXAMPLE = np.zeros(3), np.ones(3)
ROWS = np.random.default_rng(0).normal(size=(50, 3))


@pytest.mark.parametrize("gain", [2, [1.5, 2, 3]])
def test_a_constant_input_leaves_the_ports(gain):
    program = fx.trace(two_ports, *EXAMPLE, constants={"gain": gain}, outputs=["y1", "y0"])
    design = fx.compile(program, "c", number="float64", samples=ROWS)
    total, scaled = design(ROWS)
    np.testing.assert_allclose(scaled, ROWS * gain)
    np.testing.assert_allclose(total, ROWS.sum(1) + np.ravel(gain)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constants": {"gian": 1}}, "did you mean 'gain'?"),
        ({"constants": {"gain": [1, 2]}}, "has shape (2,), and the input takes (3,)"),
        ({"constants": {"gain": "loud"}}, "must be a number"),
        ({"constants": {"gain": np.nan}}, "must be a number"),
        ({"constants": {"gain": 1, "x": 1}}, "no input"),
        ({"constants": [1]}, "must be a dict"),
        ({"outputs": ["action"]}, "use one of 'y0', 'y1'"),
        ({"outputs": ["y0", "y0"]}, "twice"),
        ({"outputs": []}, "must be a list of names"),
        ({"constants": {"x": 1}, "states": {"x": "y0"}}, "in both"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(fx.Error, match=re.escape(message)):
        fx.trace(two_ports, *EXAMPLE, **options)
