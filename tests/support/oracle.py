"""Holds a traced model, before and after simplification, to the model's own runtime."""

import numpy as np

from fpgaexpr.ir.check import check
from fpgaexpr.ir.evaluate import evaluate
from fpgaexpr.passes.simplify import simplify


def forms(program):
    return program, simplify(program), simplify(program, exact=True)


def assert_close(got, expected, share=1e-5):
    assert got.shape == expected.shape
    expected = expected.astype(np.float64)
    finite = expected[np.isfinite(expected)]
    room = share * np.ptp(finite) + 1e-6 * np.abs(finite).max() if finite.size else 0
    np.testing.assert_allclose(got, expected, rtol=0, atol=room + 1e-12)


def assert_matches(traced, inputs=None, expected=None, share=1e-5):
    """Returns the simplified program."""
    inputs = traced.example if inputs is None else inputs
    expected = traced.reference(inputs) if expected is None else expected
    programs = forms(traced.program)
    for program in programs:
        check(program)
        outputs = evaluate(program, [np.asarray(x)[None] for x in inputs])
        for got, wanted in zip(outputs, expected, strict=True):
            assert_close(got[0, ...], np.asarray(wanted), share)
    assert all(axis.size > 1 for stage in programs[1].stages() for axis in stage.domain)
    return programs[1]
