"""State that a model keeps from one call to the next."""

import numpy as np
import pytest

import fpgaexpr as fx
from fpgaexpr.frontend.boundary import TracedState, build_program, state_input, typed_input
from fpgaexpr.frontend.layers.pointwise import cast
from fpgaexpr.frontend.numpy.tensor import Tensor
from fpgaexpr.frontend.traced import TracedModel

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
