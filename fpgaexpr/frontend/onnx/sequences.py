"""ONNX's recurrent layers and attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ...ir import Array
from ..layers import activations, attention, recurrent
from ..layers.movement import concatenate, full, pad, stack, swapaxes, take, unstack
from ..layers.pointwise import add, clip, divide, multiply, tanh
from ..layers.recurrent import Activation, Cell, Gate
from ..layers.softmax import softmax
from ..tracer import Tracer
from ..values import Unsupported
from .node import OnnxNode, Operator

# Each function, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tracer], tuple[float, ...]]] = {
    "relu": (activations.relu, ()),
    "tanh": (tanh, ()),
    "sigmoid": (activations.sigmoid, ()),
    "softsign": (activations.softsign, ()),
    "softplus": (activations.softplus, ()),
    "affine": (lambda x, a, b: add(multiply(x, a), b), (1, 0)),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, a: activations.threshold(x, a, 0), (1,)),
    "scaledtanh": (lambda x, a, b: multiply(tanh(multiply(x, b)), a), (1, 1)),
    "hardsigmoid": (lambda x, a, b: activations.hard_sigmoid(x, slope=a, offset=b), (0.2, 0.5)),
    "elu": (lambda x, a: activations.elu(x, alpha=a), (1,)),
}


def _activations(node: OnnxNode, defaults: Sequence[str]) -> list[Activation]:
    """Return a recurrent node's activation functions for both directions, one after another.

    `defaults` names those of one direction. The alphas and betas are shared lists, from which each
    function that takes one consumes the next.
    """
    given = [iter(node.get(name, [])) for name in ("activation_alpha", "activation_beta")]
    limit = node.get("clip")

    def activation(position: int, name: str) -> Activation:
        function, fallbacks = _ACTIVATIONS[name.lower()]
        settings = [next(values, other) for values, other in zip(given, fallbacks, strict=False)]
        if limit is None or position % len(defaults) == 2:  # an LSTM's memory is not clipped
            return lambda x: function(x, *settings)
        return lambda x: function(clip(x, -limit, limit), *settings)

    return [activation(*pair) for pair in enumerate(node.get("activations", [*defaults] * 2))]


def _recurrent(
    names: Sequence[str], defaults: Sequence[str], make: Callable[..., Cell], node: OnnxNode
) -> list[Tracer]:
    """Build RNN, GRU or LSTM, and return the output at every step and the last states.

    `names` gives the order of the gates in the weights, and `defaults` the default activations.
    `make` returns the cell for one direction, given the node, the direction's number, its gates and
    its activations.
    """
    batch_first = bool(node.get("layout"))

    def time_first(x: Tracer) -> Tracer:
        return swapaxes(x, 0, 1) if batch_first else x

    x, bias, lengths = time_first(node[0]), node.optional(3), node.optional(4)
    if lengths is not None and np.any(lengths.value != len(x)):
        raise Unsupported("has sequences of different lengths", "pad them to one length")
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    functions = _activations(node, defaults)
    zeros = full((x.shape[1], node[2].shape[2]), 0.0)
    given = [node.optional(5 + state) for state in range(2 if "cell" in names else 1)]
    runs = []
    for d, reverse in enumerate(node.choice("direction", "forward", ways)):
        biases = [None] * 2 if bias is None else unstack(take(bias, d, 0).reshape(2, -1))
        gates = recurrent.split_gates(names, take(node[1], d, 0), take(node[2], d, 0), *biases)
        cell = make(node, d, gates, functions[d * len(defaults) :][: len(defaults)])
        initial = [zeros if state is None else take(time_first(state), d, 0) for state in given]
        steps, finals = recurrent.scan(cell, x, initial, reverse)
        runs.append([steps, *finals])
    every, *last = zip(*runs, strict=True)
    steps = stack(every, 1)
    steps = steps.transpose(2, 0, 1, 3) if batch_first else steps
    return [steps, *(time_first(stack(states, 0)) for states in last)]


def _rnn(node: OnnxNode, d: int, gates: dict[str, Gate], functions: Sequence[Activation]) -> Cell:
    return recurrent.rnn_cell(gates["gate"], functions[0])


def _gru(node: OnnxNode, d: int, gates: dict[str, Gate], functions: Sequence[Activation]) -> Cell:
    return recurrent.gru_cell(gates, functions, bool(node.get("linear_before_reset")))


def lstm_direction(
    node: OnnxNode, d: int, gates: dict[str, Gate], functions: Sequence[Activation]
) -> Cell:
    """Return the LSTM cell for direction `d`, with that direction's peepholes if there are any."""
    peepholes = None
    if node.optional(7) is not None:
        weights = unstack(take(node[7], d, 0).reshape(3, -1))
        peepholes = dict(zip(("input", "output", "forget"), weights, strict=True))
    return recurrent.lstm_cell(gates, functions, peepholes, coupled=bool(node.get("input_forget")))


def _position_mask(node: OnnxNode, queries: int, keys: int, past: int) -> Array:
    """Return which keys each query may see, by causality, the window and the valid lengths.

    `queries` and `keys` are their counts, and the first `past` keys come from the cache.
    """
    lengths = node.optional(6)
    valid = keys if lengths is None else lengths.value.reshape(-1, 1, 1, 1)
    first = past if lengths is None else valid - queries
    ahead = np.arange(keys) - (np.arange(queries)[:, None] + first)
    left, right = node.get("left_window_size", -1), node.get("right_window_size", -1)
    right = 0 if node.get("is_causal") else right
    within = ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))
    return np.asarray(within & (np.arange(keys) < valid))


def _attention(node: OnnxNode) -> list[Tracer]:
    """Build Attention. Return the result, the cached keys and values, and the chosen scores."""

    def by_head(x: Tracer, count: str) -> Tracer:
        return swapaxes(x.reshape(x.shape[:2], node.need(count), -1), 1, 2) if x.ndim == 3 else x

    query = by_head(node[0], "q_num_heads")
    key, value = (by_head(node[i], "kv_num_heads") for i in (1, 2))
    past = 0
    if node.optional(4) is not None:
        past = node[4].shape[2]
        key, value = concatenate([node[4], key], 2), concatenate([node[5], value], 2)
    raw = capped = attention.attention_scores(query, key, node.get("scale"))
    if cap := node.get("softcap"):
        capped = multiply(tanh(divide(raw, cap)), cap)
    if (mask := node.optional(3)) is not None:
        margins = {mask.ndim - 1: (0, key.shape[2] - mask.shape[-1])}
        mask = pad(mask, margins, fill=0 if mask.dtype == bool else -np.inf)
    visible = Tracer.constant(_position_mask(node, query.shape[2], key.shape[2], past))
    scores = attention.apply_mask(attention.apply_mask(capped, mask), visible)
    y = attention.attend(scores, value)
    if node[0].ndim == 3:
        y = swapaxes(y, 1, 2).reshape(node[0].shape[:2], -1)
    shown = [raw, capped, scores, softmax(scores, -1)][node.get("qk_matmul_output_mode", 0)]
    return [y, key, value, shown]


build_lstm = partial(_recurrent, ("input", "output", "forget", "cell"), ("sigmoid", "tanh", "tanh"))

SEQUENCES: dict[str, Operator] = {
    "Attention": _attention,
    "GRU": partial(_recurrent, ("update", "reset", "new"), ("sigmoid", "tanh"), _gru),
    "LSTM": partial(build_lstm, lstm_direction),
    "RNN": partial(_recurrent, ("gate",), ("tanh",), _rnn),
}
