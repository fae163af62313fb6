"""Top-k and sorting, held to NumPy's stable sort."""

import numpy as np
import pytest
from oracle import forms

import fpgaexpr as fx
from fpgaexpr.frontend.boundary import build_program
from fpgaexpr.frontend.layers import ranking
from fpgaexpr.frontend.traced import TracedModel
from fpgaexpr.frontend.tracer import Tracer
from fpgaexpr.ir.evaluate import evaluate


def program_of(layer, *shape):
    x = Tracer.input("x", shape)
    return build_program([x], layer(x))


def assert_takes(program, rows, positions):
    for form in forms(program):
        values, found = evaluate(form, [rows])
        np.testing.assert_array_equal(found, positions)
        np.testing.assert_array_equal(values, np.take_along_axis(rows, positions, 1))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [1, 3, 4, 13])
def test_top_k_takes_the_earlier_of_equal_elements(k, largest):
    levels = [-np.inf, -1.5, 0, 2, np.inf]
    rows = np.random.default_rng(k).choice(levels, (60, 13, 2))
    rows[:5] = np.reshape(levels, (5, 1, 1))
    order = np.argsort(-rows if largest else rows, 1, stable=True)
    assert_takes(program_of(lambda x: ranking.top_k(x, k, 0, largest), 13, 2), rows, order[:, :k])


def test_the_median_is_the_middle_of_a_stable_sort():
    rows = np.random.default_rng(0).integers(0, 4, (60, 5, 2)).astype(float)
    middle = np.argsort(rows, 1, stable=True)[:, 2:3]
    assert_takes(program_of(lambda x: ranking.kth_smallest(x, 2, 0), 5, 2), rows, middle)


@pytest.mark.parametrize("length", [6, 13])
def test_rounding_never_makes_top_k_take_an_element_twice(length):
    program = fx.Program(TracedModel(program_of(lambda x: ranking.top_k(x, 3), length)))
    rows = np.random.default_rng(0).normal(size=(600, length)) * np.linspace(1, 3, length)
    values, positions = fx.compile(program, "c", number="int8", samples=rows).simulate(rows)
    assert np.all(np.diff(np.sort(positions)) > 0)
    assert np.mean(positions == np.argsort(-rows)[:, :3]) > 0.95
    assert np.abs(values - np.sort(rows)[:, :-4:-1]).max() < 0.3
