"""State that a model keeps from one call to the next."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from torch import nn

import fpgaexpr as fx
from fpgaexpr.frontend.boundary import TracedState, build_program, state_input, typed_input
from fpgaexpr.frontend.layers.pointwise import cast
from fpgaexpr.frontend.numpy.tensor import Tensor
from fpgaexpr.frontend.traced import TracedModel
from fpgaexpr.ir.delay import find_delay_lines

CALLS = np.random.default_rng(0).normal(size=(400, 2))


def echo_step(x, level, codes):
    """A leaky average, plus the input of two calls ago, which is kept as 8-bit codes."""
    level = 0.5 * level + x
    return level + codes[:1] / 16, level, np.concatenate([codes[1:], np.rint(16 * x)])


class Echo:
    """The same model, as a runtime that keeps its own state."""

    def reset(self):
        self.level, self.codes = np.ones((1, 2)), np.full((2, 2), -3)

    def __call__(self, inputs):
        y, self.level, self.codes = echo_step(inputs[0].reshape(1, 2), self.level, self.codes)
        return [y]


def declared_echo(first_level=1.0):
    given, x = typed_input("x", (1, 2), np.float32)
    level, codes = state_input("level", (1, 2)), state_input("codes", (2, 2), np.int8)
    y, new_level, new_codes = echo_step(*map(Tensor.copy_of, (x, level, codes)))
    states = [TracedState(level, new_level, first_level), TracedState(codes, new_codes, -3)]
    runtime = Echo()
    program = build_program([given], [cast(y, np.float32)], states=states)
    return fx.Program(TracedModel(program, runtime, reset_reference=runtime.reset))


def echoes():
    runtime = Echo()
    runtime.reset()
    return np.concatenate([runtime([x])[0] for x in CALLS])


def test_the_rows_of_a_batch_are_consecutive_calls():
    np.testing.assert_allclose(declared_echo()(CALLS), echoes(), atol=1e-12)


@pytest.mark.parametrize(
    ("target", "number"), [("c", "float32"), ("c", "int16"), ("formula", "float64")]
)
def test_declared_state_compiles_as_stateful(target, number):
    design = fx.compile(declared_echo(), target, number=number, samples=CALLS)
    assert design.manifest["stateful"] and design.manifest["inputs"][0]["shape"] == [1, 2]
    assert np.abs(design.simulate(CALLS) - echoes()).mean() < 0.002


def test_the_trace_is_checked_on_consecutive_calls():
    with pytest.raises(fx.VerificationError, match="differs from the source model"):
        fx.compile(declared_echo(first_level=1000.0), "c")


class Cached(nn.Module):
    """A causal convolution that keeps its past in a buffer, and a level that leaks."""

    def __init__(self, assigns):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.assigns = nn.Conv1d(2, 3, 4), assigns
        self.register_buffer("past", torch.zeros(1, 2, 3))
        self.register_buffer("level", torch.full((1, 3), 0.5))
        self.eval()

    def forward(self, x):
        window = torch.cat([self.past, x[..., None]], 2)
        if self.assigns:
            self.past = window[:, :, 1:]
            self.level = 0.5 * self.level + self.conv(window)[..., 0]
        else:
            self.past.copy_(window[:, :, 1:])
            self.level.mul_(0.5).add_(self.conv(window)[..., 0])
        return self.level * 2


@pytest.mark.parametrize("assigns", [False, True])
def test_buffers_that_forward_updates_are_state(assigns):
    model, calls = Cached(assigns), torch.tensor(CALLS[:20], dtype=torch.float32)
    design = fx.compile(fx.trace(model, calls[:1]), "c")
    assert not model.past.any() and torch.all(model.level == 0.5)
    with torch.no_grad():
        expected = torch.cat([model(x[None]) for x in calls])
    np.testing.assert_allclose(design(calls), expected, atol=1e-5)


def leaky(level, x):
    level = 0.9 * level + 0.1 * x
    return np.tanh(level), level


def leaked():
    return np.tanh(lfilter([0.1], [1, -0.9], CALLS, axis=0))


@pytest.mark.parametrize("states", [{0: 1}, {"level": "y1"}, {0: -1}])
def test_an_output_is_tied_to_an_input(states):
    program = fx.trace(leaky, CALLS[0], CALLS[0], states=states)
    np.testing.assert_allclose(program(CALLS), leaked(), atol=1e-12)


def test_tied_state_is_quantised_in_closed_loop():
    program = fx.trace(leaky, CALLS[0], CALLS[0], states={0: 1})
    design = fx.compile(program, "c", number="fixed", tolerance=0.01, samples=CALLS)
    assert [port["name"] for port in design.manifest["inputs"]] == ["x"]
    assert np.quantile(np.abs(design.simulate(CALLS) - leaked()), 0.99) < 0.01


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ({2: 0}, "the model has 2 input"),
        ({"lever": 1}, "no input of the model"),
        ({0: 1, "level": 0}, "one input twice"),
        ({0: 0, 1: 1}, "no input"),
    ],
)
def test_a_wrong_tie_is_refused(states, message):
    with pytest.raises(fx.Error, match=message):
        fx.trace(leaky, CALLS[0], CALLS[0], states=states)


def test_ports_of_different_shapes_cannot_be_tied():
    with pytest.raises(fx.Error, match=r"ties the input 'h', real \(2,\), to the output"):
        fx.trace(lambda x, h: (x + h, h.sum()), CALLS[0], CALLS[0], states={1: 1})


def test_values_that_share_a_state_get_a_format_each():
    def packed(x, state):
        slow, fast = 0.9 * state[:, 0] + 1000 * x, 0.5 * state[:, 1] + x
        return slow, fast, np.stack([slow, fast], 1)

    program = fx.trace(packed, CALLS[0], np.zeros((2, 2)), states={1: 2})
    assert [state.input.shape for state in program.ir.states] == [(2,), (2,)]
    _, fast = fx.compile(program, "c", number="int16", samples=CALLS)(CALLS)
    np.testing.assert_allclose(fast, lfilter([1], [1, -0.5], CALLS, axis=0), atol=0.005)


@pytest.mark.parametrize(("hop", "kept"), [(1, 1), (1, 6), (2, 4)])
def test_a_cache_of_the_past_becomes_a_delay_line(hop, kept):
    def cached(x, past):
        window = np.concatenate([past, np.abs(x)], 1)
        return window[:, 0] - 2 * window[:, -1] + window.sum(1), window[:, hop:]

    calls, past, expected = CALLS.reshape(-1, 2, hop), np.zeros((2, kept)), []
    program = fx.trace(cached, calls[0], past, states={1: 1})
    for x in calls:
        y, past = cached(x, past)
        expected.append(y)
    assert [line.frames for line in find_delay_lines(program.ir).values()] == [kept // hop + 1]
    design = fx.compile(program, "c", number="int16", samples=calls)
    np.testing.assert_allclose(design.simulate(calls), expected, atol=0.01)
    assert design.retarget("verilog", interval=1).manifest["interval"] == 1
