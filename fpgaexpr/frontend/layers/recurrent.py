"""Recurrent layers: a cell for each kind, run along the sequence by a Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...ir import Input, Type
from ..tracer import Tracer
from ..values import Loop, Sink, Value, current_layer
from .activations import sigmoid
from .pointwise import add, as_real, elementwise, multiply, real, subtract, tanh
from .reductions import linear

Activation = Callable[[Tracer], Tracer]
# From one position's input and the states to the next states. The first state is the output.
Cell = Callable[[Tracer, Sequence[Tracer]], Sequence[Tracer]]


@dataclass(frozen=True)
class Gate:
    """One gate's weights and biases for the input and for the hidden state."""

    name: str
    input_weight: Tracer
    hidden_weight: Tracer
    input_bias: Tracer
    hidden_bias: Tracer

    def from_input(self, x: Tracer) -> Tracer:
        """Return the input's share of the gate's pre-activation."""
        return linear(x, self.input_weight, self.input_bias, f"{self.name} x")

    def from_hidden(self, h: Tracer) -> Tracer:
        """Return the hidden state's share of the gate's pre-activation."""
        return linear(h, self.hidden_weight, self.hidden_bias, f"{self.name} h")

    def __call__(self, x: Tracer, h: Tracer) -> Tracer:
        """Return the gate's pre-activation for an input and a hidden state."""
        return add(self.from_input(x), self.from_hidden(h))


def split_gates(names: Sequence[str], *stacked: Tracer | None) -> dict[str, Gate]:
    """Return gates by name, from a `Gate`'s four arrays with all the gates stacked in each.

    `names` gives the order of stacking. A missing bias is zero.
    """

    def piece(name: str, part: str, array: Tracer | None) -> Tracer:
        data = 0.0 if array is None else np.split(array.value, len(names))[names.index(name)]
        return Tracer.constant(data, f"{current_layer().name}.{name}.{part}")

    parts = ("input_weight", "hidden_weight", "input_bias", "hidden_bias")
    return {name: Gate(name, *map(partial(piece, name), parts, stacked)) for name in names}


def rnn_cell(gate: Gate, activation: Activation = tanh) -> Cell:
    """Return the cell of a simple (Elman) recurrent layer."""
    return lambda x, states: [activation(gate(x, states[0]))]


def gru_cell(
    gate: dict[str, Gate],
    activations: Sequence[Activation] = (sigmoid, tanh),
    reset_after_product: bool = True,
) -> Cell:
    """Return the cell of a gated recurrent unit, whose gates are "reset", "update" and "new".

    The activations are those of the gates and of the candidate state. The reset gate scales the
    hidden state either after its matrix product, as in torch, or before it.
    """
    gating, candidate = activations

    def cell(x: Tracer, states: Sequence[Tracer]) -> list[Tracer]:
        (h,) = states
        reset, update = gating(gate["reset"](x, h)), gating(gate["update"](x, h))
        fresh = gate["new"].from_input(x)
        if reset_after_product:
            recalled = multiply(reset, gate["new"].from_hidden(h))
        else:
            recalled = gate["new"].from_hidden(multiply(reset, h))
        new = candidate(add(fresh, recalled))
        return [elementwise(lambda n, z, old: n + z * (old - n), new, update, h, role="h")]

    return cell


def lstm_cell(
    gate: dict[str, Gate],
    activations: Sequence[Activation] = (sigmoid, tanh, tanh),
    peepholes: dict[str, Tracer] | None = None,
    projection: Tracer | None = None,
    coupled: bool = False,
) -> Cell:
    """Return the cell of an LSTM, whose gates are "input", "forget", "cell" and "output".

    The activations are those of the gates, of the candidate and of the memory on its way out.
    Peepholes let each gate see the memory, and a projection is a matrix applied to the output. If
    `coupled`, the forget gate is 1 minus the input gate.
    """
    gating, candidate, readout = activations

    def cell(x: Tracer, states: Sequence[Tracer]) -> list[Tracer]:
        h, c = states

        def open_gate(name: str, memory: Tracer) -> Tracer:
            drive = gate[name](x, h)
            if peepholes:
                drive = add(drive, multiply(peepholes[name], memory))
            return gating(drive)

        admit = open_gate("input", c)
        keep = subtract(1, admit) if coupled else open_gate("forget", c)
        new = candidate(gate["cell"](x, h))
        c = elementwise(lambda f, old, i, g: f * old + i * g, keep, c, admit, new, role="c")
        result = multiply(open_gate("output", c), readout(c))
        return [result if projection is None else linear(result, projection, role="h"), c]

    return cell


def scan(
    cell: Cell, sequence: Tracer, initial: Sequence[Tracer], reverse: bool = False
) -> tuple[Tracer, list[Tracer]]:
    """Run a cell along the first axis. Return the output at every position, and the last states.

    The cell is traced once, on placeholder inputs, and becomes the step of a `Scan`.
    """
    layer = current_layer()
    x = Tracer.input(f"{layer.name} x", sequence.shape[1:])
    entering = [Tracer.input(f"{layer.name} {'hc'[i]}", s.shape) for i, s in enumerate(initial)]
    leaving = cell(x, entering)
    if [state.shape for state in leaving] != [state.shape for state in initial]:
        raise ValueError(f"a state of shape {initial[0].shape} does not fit the weights")
    carried = list(map(Carried, initial, entering, leaving))
    (steps,), finals = record_scan(
        len(sequence), [(sequence, x)], carried, leaving[:1], reverse, ("last h", "last c")
    )
    return steps, finals


@dataclass(frozen=True, eq=False)
class Carried:
    """A state of a scan."""

    initial: Tracer  # outside the scan
    entering: Tracer  # a placeholder input of the step
    leaving: Tracer


def record_scan(
    length: int,
    sequences: Sequence[tuple[Tracer, Tracer]],
    states: Sequence[Carried],
    outputs: Sequence[Tracer],
    reverse: bool = False,
    final_roles: Sequence[str] = (),
) -> tuple[list[Tracer], list[Tracer]]:
    """Record a scan whose step is traced already. Return its outputs, stacked, and its last states.

    Each of `sequences` pairs a tensor with the placeholder input that stands for one of its rows.
    The step may read nothing but its placeholders and constants. A sequence or a state stays an
    integer if its placeholder is one.
    """
    if any(state.leaving.shape != state.initial.shape for state in states):
        raise ValueError("a state changes its shape")

    def written(x: Tracer, taken: Sequence[Value]) -> Value:
        """Return a value of the step's own for `x`: no placeholder, and none that is taken."""
        value = x.as_value()
        if isinstance(value.origin, Input) or value in taken:
            return elementwise(lambda element: element, x).as_value()
        return value

    def fed(x: Tracer, placeholder: Tracer) -> Tracer:
        return x if placeholder.type is Type.INT else as_real(x)

    def start(state: Carried) -> Value:
        convert = real if state.entering.type is Type.REAL else lambda code: code
        return elementwise(convert, state.initial, role="first state").as_value()

    nexts: list[Value] = []
    for state in states:
        nexts.append(written(fed(state.leaving, state.entering), nexts))
    emitted: list[Value] = []
    for output in outputs:
        emitted.append(written(output, emitted))
    given = [fed(sequence, row).as_value() for sequence, row in sequences]
    starts = list(map(start, states))
    roles = [*final_roles, *["last state"] * len(states)][: len(states)]
    results, finals = [Value() for _ in outputs], [Value(role) for role in roles]
    loop = Loop(
        inputs=[row.as_value() for _, row in sequences],
        outputs=[Sink(value, y.shape) for value, y in zip(emitted, outputs, strict=True)],
        states=[(s.entering.as_value(), value) for s, value in zip(states, nexts, strict=True)],
        length=length,
        reverse=reverse,
        sequences=given,
        initial=starts,
        writes=results + finals,
        layer=current_layer(),
    )
    for value in loop.writes:
        value.origin = loop
    return (
        [Tracer(v, (length, *y.shape), y.dtype) for v, y in zip(results, outputs, strict=True)],
        [Tracer(v, s.initial.shape, s.entering.dtype) for v, s in zip(finals, states, strict=True)],
    )
