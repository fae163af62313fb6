"""The fused LSTM and SVDF, which keep their state in tensors of their own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir import Shape, Type
from ..boundary import state_input
from ..layers import activations, movement, norms, pointwise, recurrent, reductions
from ..tracer import Tracer, check_shape
from ..values import Unsupported, current_layer
from .call import Kernel, KernelCall, activation_limits
from .tensors import decode, dtype_of, encode, zero_code

# The positions of an LSTM's inputs. Those of a gate are counted from the input gate's.
_GATES = ("input", "forget", "cell", "output")
_INPUT_WEIGHTS, _HIDDEN_WEIGHTS, _BIASES, _NORM_WEIGHTS = 1, 5, 12, 20
_PEEPHOLES = {"input": 9, "forget": 10, "output": 11}
_PROJECTION, _PROJECTION_BIAS, _HIDDEN, _MEMORY = 16, 17, 18, 19
_UNPROJECTED = 4  # the intermediate tensor that has the format of the output before its projection
_NORM_EPSILON = 1e-8

_SVDF_STATE = 4


def _zeros(call: KernelCall, position: int, shape: Shape) -> Tracer:
    """Return what a state tensor stores after a reset."""
    tensor = call.input(position)
    return Tracer.constant(np.full(check_shape(shape), zero_code(tensor), dtype_of(tensor)))


def _read_state(call: KernelCall, position: int, role: str, shape: Shape) -> Tracer:
    """Return what the previous call left in a state tensor."""
    name = f"{current_layer().name} {role}"
    return call.variables.read(call.input(position), name, _zeros(call, position, shape))


def _activation(call: KernelCall) -> recurrent.Activation:
    """Return an operator's activation, which for these may also be a tanh."""
    if call.activation == "TANH":
        return pointwise.tanh
    limits = activation_limits(call.activation)
    return lambda x: pointwise.clip(x, *limits)


def _clip(x: Tracer, limit: float) -> Tracer:
    """Clamp to `-limit..limit`. A limit of 0 stands for none."""
    return pointwise.clip(x, -limit, limit) if limit > 0 else x


class _LstmCell:
    """One step of an LSTM, from and to stored values. Its states are the output and the memory.

    An integer LSTM's states are rounded as the file says. Its gates, which the kernels hold in 16
    bits, are left as reals.
    """

    def __init__(self, call: KernelCall) -> None:
        self._call, self._activation = call, _activation(call)
        self._is_integer = call.input(_HIDDEN).quantisation is not None
        if call.option("DiagonalRecurrentTensors"):
            raise Unsupported("has diagonal recurrent weights")
        if self._is_integer and call.has(_NORM_WEIGHTS + 1):
            raise Unsupported("normalises its gates in integers", "leave this layer in float")
        if self._is_integer:  # those kernels ignore the option
            self._activation = pointwise.tanh

    def __call__(self, x: Tracer, states: Sequence[Tracer]) -> list[Tracer]:
        call = self._call
        x = decode(x, call.input(0))
        h, c = decode(states[0], call.input(_HIDDEN)), decode(states[1], call.input(_MEMORY))
        keep = activations.sigmoid(self._drive("forget", x, h, c))
        if call.has(_INPUT_WEIGHTS):
            admit = activations.sigmoid(self._drive("input", x, h, c))
        else:  # the two gates are coupled
            admit = pointwise.subtract(1, keep)
        new = self._activation(self._drive("cell", x, h, c))
        c = pointwise.elementwise(
            lambda f, old, i, g: f * old + i * g, keep, c, admit, new, role="c"
        )
        memory = encode(_clip(c, call.option("CellClip")), call.input(_MEMORY))
        c = decode(memory, call.input(_MEMORY))
        h = pointwise.multiply(
            activations.sigmoid(self._drive("output", x, h, c)), self._activation(c)
        )
        return [encode(self._project(h), call.input(_HIDDEN)), memory]

    def _drive(self, gate: str, x: Tracer, h: Tracer, c: Tracer) -> Tracer:
        """Return a gate's pre-activation."""
        call, offset = self._call, _GATES.index(gate)

        def product(operand: Tracer, position: int, side: str) -> Tracer:
            weight = call.weights(position + offset, np.transpose, f"{gate}.{side}_weight")
            return reductions.matmul(operand, weight, f"{gate} {side}")

        drive = pointwise.add(
            product(x, _INPUT_WEIGHTS, "input"), product(h, _HIDDEN_WEIGHTS, "hidden")
        )
        if gate in _PEEPHOLES and call.has(_PEEPHOLES[gate]):
            drive = pointwise.add(drive, pointwise.multiply(call[_PEEPHOLES[gate]], c))
        if call.has(_NORM_WEIGHTS + offset):
            drive = norms.layer_norm(
                drive, [-1], _NORM_EPSILON, call[_NORM_WEIGHTS + offset], None
            )[0]
        bias = call.bias(_BIASES + offset, call.input(0), _INPUT_WEIGHTS + offset, f"{gate}.bias")
        return pointwise.add_bias(drive, bias)

    def _project(self, h: Tracer) -> Tracer:
        """Apply the optional projection to the output."""
        call = self._call
        if not call.has(_PROJECTION):
            return h
        tensor = call.output
        if self._is_integer:
            tensor = call.graph.tensors[call.operator.intermediates[_UNPROJECTED]]
            h = decode(encode(h, tensor), tensor)
        h = reductions.matmul(h, call.weights(_PROJECTION, np.transpose, "projection_weight"), "h")
        bias = call.bias(_PROJECTION_BIAS, tensor, _PROJECTION, "projection_bias")
        return _clip(pointwise.add_bias(h, bias), call.option("ProjClip"))


def _scan(
    cell: _LstmCell, sequence: Tracer, initial: Sequence[Tracer]
) -> tuple[Tracer, list[Tracer]]:
    """Run a cell along the first axis, as `recurrent.scan` does, but keep codes as integers."""
    layer = current_layer().name
    x = state_input(f"{layer} x", sequence.shape[1:], sequence.dtype)
    entering = [
        state_input(f"{layer} {role}", s.shape, s.dtype)
        for role, s in zip("hc", initial, strict=True)
    ]
    leaving = cell(x, entering)
    carried = list(map(recurrent.Carried, initial, entering, leaving))
    (steps,), finals = recurrent.record_scan(len(sequence), [(sequence, x)], carried, leaving[:1])
    return steps, finals


def _lstm(call: KernelCall) -> Tracer:
    """Build UNIDIRECTIONAL_SEQUENCE_LSTM.

    The kernels always keep the state, and leave it to the application to reset it. A model that
    takes one step a call needs that. One that takes a whole sequence was nearly always trained to
    start each from zero, and does so here unless the user says otherwise.
    """
    cell, layer = _LstmCell(call), current_layer().name
    order = (0, 1, 2) if call.option("TimeMajor") else (1, 0, 2)
    sequence = call.stored(0).transpose(order)
    cells, outputs = call.stored(_HIDDEN_WEIGHTS + 1).shape
    shapes = {_HIDDEN: (sequence.shape[1], outputs), _MEMORY: (sequence.shape[1], cells)}
    call.variables.lstms.append(layer)
    is_kept = len(sequence) == 1 or layer in call.variables.kept_layers
    if is_kept:
        states = [
            _read_state(call, p, role, shapes[p]) for p, role in zip(shapes, "hc", strict=True)
        ]
    else:
        states = [_zeros(call, position, shape) for position, shape in shapes.items()]
        call.variables.cleared[layer] = [call.operator.inputs[position] for position in shapes]
    if len(sequence) == 1:
        states = cell(sequence.reshape(sequence.shape[1:]), states)
        steps = states[0].reshape(1, states[0].shape)
    else:
        steps, states = _scan(cell, sequence, states)
    if is_kept:
        call.variables.current.update(zip(map(call.input, shapes), states, strict=True))
    return steps.transpose(order)


def _svdf(call: KernelCall) -> Tracer:
    """Build SVDF: each filter projects the input to a number, and weighs its latest such numbers.

    The kernels' state also has room for the newest number. Here it holds only the earlier ones.
    """
    tensor, over_time = call.input(_SVDF_STATE), call.weights(2, role="time_weight")
    filters, length = over_time.shape
    newest = reductions.matmul(call[0], call.weights(1, np.transpose), "feature")
    history = encode(newest, tensor).reshape(-1, filters, 1)
    if length > 1:
        earlier = _read_state(call, _SVDF_STATE, "memory", (len(history), filters, length - 1))
        history = movement.concatenate([earlier, history], 2)
        call.variables.current[tensor] = movement.take_range(history, 2, range(1, length))
    grouped = (-1, call.option("Rank"), length)
    operands = over_time.reshape(grouped), decode(history, tensor).reshape(len(history), grouped)
    y = reductions.contract(operands, ["ork", "nork"], "no")
    y = pointwise.add_bias(y, call.bias(3, tensor, 2))
    # The integer kernels only saturate, whichever activation the file names.
    return y if history.type is Type.INT else _activation(call)(y)


SEQUENCES: dict[str, Kernel] = {"SVDF": _svdf, "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm}
