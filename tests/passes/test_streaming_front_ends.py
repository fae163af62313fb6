"""Pre-emphasis, statistics of a window and running totals, as steps."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import lfilter

import fpgaexpr as fx

LENGTH = 16
SIGNAL = np.random.default_rng(0).normal(1, 1, 320)
WINDOWS = sliding_window_view(SIGNAL, LENGTH)


def emphasise(x):
    return np.append(x[0], x[1:] - 0.97 * x[:-1])


def smooth(x):
    return np.convolve(x, [0.5, 0.3, 0.2], "valid")


def energies(x):
    return (sliding_window_view(x, 4)[::2] ** 2).sum(1)


def moments(x):
    y = smooth(x)
    return np.array([y.std(), np.mean((y - y.mean()) ** 4) / y.var() ** 2])


def stream(function, **options):
    return fx.compile(fx.trace(function, SIGNAL[:LENGTH]), "c", stateful=True, **options)


def as_steps(design):
    hop = design.manifest["hop"]
    return SIGNAL.reshape(-1, hop) if hop > 1 else SIGNAL


def play(design):
    """Return the C's results on the signal, from the end of the warm-up."""
    return design.simulate(as_steps(design))[design.manifest["warm_up"] - 1 :]


@pytest.mark.parametrize(
    "function",
    [
        emphasise,
        lambda x: energies(emphasise(x)),
        lambda x: emphasise(smooth(x))[::2],
        lambda x: smooth(emphasise(x[::2])),
    ],
)
def test_pre_emphasis_keeps_the_first_sample_of_the_stream(function):
    design, expected = stream(function), function(SIGNAL)
    steps = design.simulate(as_steps(design)).ravel()
    np.testing.assert_allclose(steps[-len(expected) :], expected, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [lambda x: energies(emphasise(x)) @ np.arange(7.0), moments, lambda x: np.cumsum(x).max()],
)
def test_a_window_is_the_models(function):
    design = stream(function)
    expected = [function(x) for x in WINDOWS[:: design.manifest["hop"]]]
    np.testing.assert_allclose(play(design), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("function", [lambda x: emphasise(x) @ SIGNAL[:LENGTH], moments])
def test_a_window_keeps_its_bits(function):
    options = {"number": "int16", "samples": WINDOWS}
    whole = fx.compile(fx.trace(function, WINDOWS[0]), "c", **options)
    np.testing.assert_array_equal(play(stream(function, **options)), whole(WINDOWS))


@pytest.mark.parametrize(
    ("function", "message", "way_out"),
    [
        (np.cumsum, "accumulates from the start", "states"),
        (lambda x: np.cumsum(x)[5:] - np.cumsum(x)[:-5], "accumulates", "sliding window"),
        (lambda x: smooth(np.cumsum(x[::2]))[-1], "accumulates", "states"),
        (lambda x: np.cumprod(smooth(x))[::2], "accumulates", "states"),
        (lambda x: np.tanh(smooth(x) - x.mean()), "needs the end", "leave stateful out"),
        (lambda x: smooth(smooth(x) - x.mean()).max(), "needs the end", "leave stateful out"),
        (lambda x: smooth(np.pad(x, 3, "reflect")), "reads other steps", "center=False"),
        (lambda x: lfilter([1], [1, -0.5], x).mean(), "an IIR filter", "FIR filter"),
        (np.tanh, "needs a recurrent layer", "--state"),
    ],
)
def test_a_refusal_names_the_way_out(function, message, way_out):
    with pytest.raises(fx.Error, match=message) as caught:
        stream(function)
    assert way_out in caught.value.help


def test_pre_emphasis_in_torch_streams_each_channel():
    class Emphasis(torch.nn.Module):
        def forward(self, x):
            return torch.cat([x[..., :1], x[..., 1:] - 0.97 * x[..., :-1]], -1)

    model, x = Emphasis().eval(), torch.tensor(SIGNAL).float().reshape(1, 2, -1)
    design = fx.compile(fx.trace(model, x[..., :LENGTH]), "c", stateful=True)
    np.testing.assert_allclose(design.simulate(x[0].T), model(x)[0].T, atol=1e-5)


def test_a_moving_average_is_no_running_total():
    def average(x):
        return np.convolve(x, np.ones(5) / 5)[: len(x)]

    np.testing.assert_allclose(play(stream(average)), average(SIGNAL), atol=1e-5)
