"""Keras's recurrent and attention layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from ...ir import Layer
from ..boundary import TracedState, state_input
from ..layers import attention, movement, recurrent, reductions
from ..layers import pointwise as pw
from ..layers.softmax import softmax
from ..tracer import Tracer
from ..values import Unsupported, current_layer, in_layer
from .call import Builder, LayerCall, each_of

# The gates of each of Keras's own cells, in the order in which its kernels stack them.
GATES = {
    "SimpleRNNCell": ("hidden",),
    "GRUCell": ("update", "reset", "new"),
    "LSTMCell": ("input", "forget", "cell", "output"),
}
_HIDING = -1e9  # a masked score, with which a row that is all masked attends evenly


def _standard_cell(call: LayerCall, cell: Any) -> recurrent.Cell:
    """Return the step of one of Keras's own cells."""
    kind, bias = type(cell).__name__, call.optional(cell.bias)
    # A GRU that resets after its product has a second row of biases, for the hidden state.
    biases = movement.unstack(bias) if bias is not None and bias.ndim == 2 else [bias, None]
    weights = [call.weight(kernel, order=(1, 0)) for kernel in (cell.kernel, cell.recurrent_kernel)]
    gates = recurrent.split_gates(GATES[kind], *weights, *biases)
    activation = partial(call.interpreter.run, cell.activation)
    if kind == "SimpleRNNCell":
        return recurrent.rnn_cell(gates["hidden"], activation)
    gating = partial(call.interpreter.run, cell.recurrent_activation)
    if kind == "GRUCell":
        return recurrent.gru_cell(gates, (gating, activation), cell.reset_after)
    return recurrent.lstm_cell(gates, (gating, activation, activation))


def _cell(call: LayerCall, cell: Any) -> recurrent.Cell:
    """Return the step of a cell. One that is not Keras's own is traced through its `call`."""
    if type(cell).__name__ in GATES and type(cell).__module__.startswith("keras."):
        return _standard_cell(call, cell)

    def step(x: Tracer, states: Sequence[Tracer]) -> Sequence[Tracer]:
        output, following = call.interpreter.run(cell, x, list(states))
        following = list(following) if isinstance(following, list | tuple) else [following]
        if output.source is not following[0].source:
            raise Unsupported("has a cell whose output is not its first state")
        return following

    return step


def _skipping_masked_steps(step: recurrent.Cell) -> recurrent.Cell:
    """Return a cell that keeps its states wherever the last feature of its input is zero."""

    def masked(joined: Tracer, states: Sequence[Tracer]) -> list[Tracer]:
        x, mask = movement.split(joined, [joined.shape[-1] - 1, 1], -1)
        pairs = zip(step(x, states), states, strict=True)
        return [pw.where(pw.greater(mask, 0.5), new, old) for new, old in pairs]

    return masked


def _initial_states(call: LayerCall) -> list[Tracer]:
    """Return the states before the first step: those given, those of the last call, or zeros."""
    layer, given = call.layer, call.get("initial_state")
    sizes = layer.state_size
    if not all(isinstance(size, int) for size in sizes) or len(sizes) > 2:
        help = "use a layer for each cell, with at most two states"
        raise Unsupported("has stacked cells, or a cell with more than two states", help)
    if given is not None:
        if layer.stateful:
            raise Unsupported("is stateful, and is also given its initial state")
        return list(given) if isinstance(given, list | tuple) else [given]
    shapes = [(len(call.x), size) for size in sizes]
    if layer.stateful:
        return [state_input(f"{layer.name} {n}", s) for n, s in zip("hc", shapes, strict=False)]
    starts = layer.get_initial_state(len(call.x))
    return [Tracer.constant(call.interpreter.array(start)) for start in starts]


def _recurrent(call: LayerCall) -> Any:
    """Build a recurrent layer as a scan."""
    layer, x, mask = call.layer, pw.as_real(call.x), call.get("mask")
    initial, step = _initial_states(call), _cell(call, layer.cell)
    if mask is not None:
        mask = mask.reshape(*x.shape[:2], 1)
        x, step = movement.concatenate([x, mask], -1), _skipping_masked_steps(step)
    steps, finals = recurrent.scan(step, movement.swapaxes(x, 0, 1), initial, layer.go_backwards)
    if layer.stateful:
        call.interpreter.states += map(TracedState, initial, finals)
    y = movement.swapaxes(steps, 0, 1)
    # A masked step repeats the last output. That is the first state, unless no step has run yet.
    starts_at_zero = initial[0].is_constant and not np.any(initial[0].value)
    is_state = mask is None or (starts_at_zero and not layer.zero_output_for_mask)
    if not is_state:
        if not layer.zero_output_for_mask:
            mask = pw.greater(reductions.cumsum(pw.as_real(mask), 1, layer.go_backwards), 0.5)
        y = pw.where(mask, y, 0)
    y = movement.flip(y, [1]) if layer.go_backwards else y
    if not layer.return_sequences:
        y = finals[0] if is_state else movement.take(y, y.shape[1] - 1, 1)
    return (y, *finals) if layer.return_state else y


_MERGES: dict[str | None, Callable[[Tracer, Tracer], list[Tracer]]] = {
    "concat": lambda a, b: [movement.concatenate([a, b], -1)],
    "sum": lambda a, b: [pw.add(a, b)],
    "ave": lambda a, b: [pw.divide(pw.add(a, b), 2)],
    "mul": lambda a, b: [pw.multiply(a, b)],
    None: lambda a, b: [a, b],
}


def _bidirectional(call: LayerCall) -> Any:
    layer, given = call.layer, call.get("initial_state") or ()
    starts = given[: len(given) // 2] or None, given[len(given) // 2 :] or None
    halves = [
        call.interpreter.run(half, call.x, initial_state=start, mask=call.get("mask"))
        for half, start in zip((layer.forward_layer, layer.backward_layer), starts, strict=True)
    ]
    (forward, *ahead), (backward, *behind) = (y if layer.return_state else [y] for y in halves)
    backward = movement.flip(backward, [1]) if layer.return_sequences else backward
    results = [*_MERGES[layer.merge_mode](forward, backward), *ahead, *behind]
    return results[0] if len(results) == 1 else tuple(results)


def _time_distributed(call: LayerCall) -> Any:
    """Apply the inner layer to all the steps at once, as if they were a batch."""
    leading, mask = call.x.shape[:2], call.get("mask")
    x = call.x.reshape(-1, call.x.shape[2:])
    if mask is not None and mask.ndim > 2:
        call.interpreter.masks[x] = mask.reshape(-1, mask.shape[2:])
    y = call.interpreter.run(call.layer.layer, x)
    return y.reshape(leading, y.shape[1:])


def _visible(call: LayerCall, scores: Tracer, masks: Sequence[Tracer | None]) -> Tracer | None:
    """Return which scores count, given some masks and the layer's causal mask and window."""
    queries, keys = np.ogrid[: scores.shape[-2], : scores.shape[-1]]
    found = [mask for mask in masks if mask is not None]
    if call.get("use_causal_mask"):
        found.append(Tracer.constant(queries >= keys))
    if window := call.layer.get_config().get("sliding_window"):
        found.append(Tracer.constant(abs(queries - keys) < window))
    return pw.cast(reduce(pw.logical_and, found), bool) if found else None


def _expand(mask: Tracer | None, *axes: int) -> Tracer | None:
    return None if mask is None else movement.unsqueeze(mask, axes)


def _multi_head_attention(call: LayerCall) -> Any:
    """Build multi-head or grouped-query attention over one axis of positions."""
    layer, query, value = call.layer, call.get("query"), call.get("value")
    key = value if call.get("key") is None else call.get("key")
    if query.ndim != 3:
        raise Unsupported("attends over several axes", "reshape them into one axis of positions")

    def project(part: str, x: Tracer) -> Tracer:
        dense = getattr(layer, f"_{part}_dense")
        with in_layer(Layer(f"{current_layer().name}.{part}", current_layer().kind)):
            return einsum_dense(LayerCall(dense, {"inputs": x}, call.interpreter))

    parts = {"query": query, "key": key, "value": value}
    q, k, v = (movement.swapaxes(project(part, x), 1, 2) for part, x in parts.items())
    scores = attention.attention_scores(q, k, None)
    given = call.get("attention_mask")
    masks = [
        _expand(call.get("query_mask"), 1, 3),
        *(_expand(call.get(name), 1, 2) for name in ("key_mask", "value_mask")),
        _expand(given, 1) if given is not None and given.ndim == 3 else given,
    ]
    wants_scores = call.get("return_attention_scores")
    if (visible := _visible(call, scores, masks)) is not None:
        # Keras's fused kernel gives a query that sees no key an even mix, and its other path zero.
        is_fused = not (layer.dropout or wants_scores)
        scores = pw.where(visible, scores, _HIDING if is_fused else -math.inf)
    mixed = movement.swapaxes(attention.attend(scores, v), 1, 2)
    if getattr(layer, "_gate_dense", None) is not None:
        mixed = pw.multiply(mixed, project("gate", query))
    y = project("output", mixed)
    if type(layer).__name__ == "MultiHeadAttention":  # later layers find its inputs unmasked
        for x in parts.values():
            call.interpreter.masks.pop(x, None)
    return (y, softmax(scores, -1)) if wants_scores else y


def einsum_dense(call: LayerCall) -> Tracer:
    """Build an EinsumDense layer, whose bias is already shaped to broadcast."""
    layer = call.layer
    y = reductions.einsum(layer.equation, [call.x, call.weight(layer.kernel)])
    return call.activate(pw.add_bias(y, call.optional(layer.bias)))


def _single_head_attention(call: LayerCall, additive: bool) -> Any:
    """Build Luong's attention, or Bahdanau's `additive` one, on `[query, value, key]`."""
    layer, (query, value, *rest) = call.layer, call.x
    key, scale = rest[0] if rest else value, call.optional(layer.scale, "scale")
    gain = 1.0 if scale is None else scale
    if additive or layer.score_mode == "concat":
        pairs = pw.add(movement.unsqueeze(query, [-2]), movement.unsqueeze(key, [-3]))
        if additive:
            scores = reductions.total(pw.multiply(gain, pw.tanh(pairs)), -1)
        else:
            summed = reductions.total(pw.tanh(pw.multiply(gain, pairs)), -1)
            scores = pw.multiply(call.weight(layer.concat_score_weight), summed)
    else:
        scores = pw.multiply(attention.attention_scores(query, key, 1), gain)
    query_mask, value_mask = (call.get("mask") or (None, None))[:2]
    scores = attention.apply_mask(scores, _visible(call, scores, [_expand(value_mask, -2)]))
    weights = softmax(scores, -1)
    y = reductions.matmul(weights, value, "mixed")
    if query_mask is not None:
        y = pw.where(movement.unsqueeze(query_mask, [-1]), y, 0)
    return (y, weights) if call.get("return_attention_scores") else y


SEQUENCES: dict[str, Builder] = {
    **each_of("RNN SimpleRNN GRU LSTM", _recurrent),
    **each_of("MultiHeadAttention GroupedQueryAttention", _multi_head_attention),
    "AdditiveAttention": partial(_single_head_attention, additive=True),
    "Attention": partial(_single_head_attention, additive=False),
    "Bidirectional": _bidirectional,
    "TimeDistributed": _time_distributed,
}
