"""Plain NumPy functions and the recording number, held to NumPy itself."""

import math

import numpy as np
import pytest
from oracle import assert_matches
from scipy import special

import fpgaexpr as fx
from fpgaexpr.frontend.layers.pointwise import on_reals, size
from fpgaexpr.frontend.numpy import trace

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((4, 6))
W, TAPS = RANDOM.standard_normal((6, 3)), RANDOM.standard_normal(4)


def write_through_views(x):
    y = x * 2
    row, flat = y[1], y.reshape(-1)
    row += 1
    y.T[2, ::2] = -5
    flat[-1] = row[0]
    kept = y.copy()
    y[y < 0] = 0
    return y, row, flat, kept


def change_the_argument(x):
    x -= x.mean(axis=0)
    x[:, [0, 3]] *= 2
    return x


def low_pass(x):
    y = np.zeros_like(x)
    total = np.zeros(6)
    for step in range(len(x)):
        y[step] = 0.8 * y[step - 1] + 0.2 * x[step]
        total += x[step]
    return y, total


def scalars_are_not_shared(x):
    first = x[0, 0]
    second = first
    second += 1
    return first, second


FUNCTIONS = {
    "network": lambda x: np.tanh(np.maximum((x - 0.5) / 3 @ W + 1, 0)).dot(W.T),
    "softmax": lambda x: (e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True),
    "filters": lambda x: [
        f(a, b, mode)
        for f in (np.convolve, np.correlate)
        for mode in ("full", "same", "valid")
        for a, b in ((x[0], TAPS), (TAPS, x[0]), (x[0], TAPS[:3]), (x[0], W[:, 0]))
    ],
    "statistics": lambda x: [x.std(0), np.var(x, 1, ddof=1), np.ptp(x), np.linalg.norm(x, axis=0)],
    "average": lambda x: np.average(x, 0, np.abs(TAPS)),
    "positions": lambda x: [x.argmax(), np.argmin(x, 0), np.count_nonzero(x > 0, axis=1)],
    "truths": lambda x: [(x > 0) + (x > 1), ~(x > 0) & (x > -1), (x > 2).any(1), (x > 0) * x],
    "subscripts": lambda x: [x[..., None, ::-2], x[[3, 0], 1:], x[:, TAPS.argsort()], x[1, [0, 2]]],
    "constant_mask": lambda x: x[TAPS > 0],
    "joins": lambda x: [
        np.hstack([x, x]),
        np.vstack([x, W.T]),
        np.stack([x, -x], -1),
        np.append(x, 1),
    ],
    "splits": lambda x: [*np.split(x, 2), *np.array_split(x, [1, 4], axis=1)],
    "moves": lambda x: [
        np.roll(x, 2, 1),
        np.flip(x),
        np.repeat(x, 2, 0),
        np.tile(x, 2),
        x.T.ravel(),
    ],
    "pads": lambda x: [np.pad(x, (1, 2), m) for m in ("constant", "edge", "reflect", "wrap")],
    "products": lambda x: [np.outer(x[0], TAPS), np.einsum("ij,kj", x, x), np.tensordot(x, W, 1)],
    "sequences": lambda x: [np.diff(x, 2), np.cumsum(x), x.cumsum(0), np.polyval(TAPS, x)],
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x, (2, 3)).mean((2, 3)),
    "curves": lambda x: np.interp(x, [-1, 0, 0.5, 1], TAPS) + special.expit(x) + special.erf(x),
    "roundings": lambda x: (
        np.round(x, 1) + x.astype(int) + x // 0.3 + x % 0.7 + np.clip(x, -1, None)
    ),
    "angles": lambda x: np.arctan2(x, x[::-1]) + np.arccos(x / 9) + np.rad2deg(x),
    **{f.__name__: f for f in (write_through_views, change_the_argument, low_pass)},
    "scalars_are_not_shared": scalars_are_not_shared,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_matches_numpy(name):
    assert_matches(trace(FUNCTIONS[name], [X]), share=1e-12)


def test_a_whole_example_does_not_make_the_input_an_integer():
    assert fx.trace(lambda x: x * 2, np.array([1, 2]))(np.array([0.25, 0.5])).tolist() == [0.5, 1]


def fill_a_plain_array(x):
    y = np.zeros(2)
    y[0] = x[0, 0]
    return y


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, "branches on a traced value"),
        (lambda x: max(x[0, 0], 0), "branches on a traced value"),
        (lambda x: math.tan(x[0, 0]), "into a plain number"),
        (fill_a_plain_array, "into a plain number"),
        (lambda x: np.ascontiguousarray(x) + 1, "into a plain array"),
        (lambda x: np.sort(x), "calls sort"),
        (lambda x: x.sum(where=W.T[0] > 0), "calls sum in a form"),
        (lambda x: x[x > 0], "known only when the model runs"),
        (lambda x: x @ W.T, "cannot multiply shapes"),
    ],
)
def test_a_refusal_names_the_line(function, words):
    with pytest.raises(fx.Error, match=rf"test_front_numpy.py:\d+\).*{words}"):
        fx.trace(function, X)


def test_the_recording_number():
    a, b = fx.Tensor(3.4, "a"), fx.Tensor(1.2, "b")
    c = a + b
    y = np.tan(c * c + 42)
    assert y.value == pytest.approx(math.tan(4.6 * 4.6 + 42), rel=1e-12)
    assert fx.formula(y) == "tan((a + b)*(a + b) + 42.0)"
    assert fx.recorded(y)(1.0, 2.0) == pytest.approx(math.tan(51))


def test_a_formula_that_would_explode_names_its_parts():
    y = fx.Tensor(0.5)
    for _ in range(40):
        y = y * y + y
    assert len(fx.formula(y)) < 4000


def test_a_recorded_array_gives_indexed_formulas():
    y = fx.Tensor(X[0], "x") @ W
    np.testing.assert_allclose(y.value, X[0] @ W)
    assert "sum" in fx.formula(y)


def test_a_layer_that_a_user_writes_works_in_their_function():
    softsign = on_reals(lambda x: x / (1 + size(x)))
    program = fx.trace(lambda x: 2 * softsign(x)[1], X)
    np.testing.assert_allclose(program(X), 2 * X[1] / (1 + abs(X[1])))
