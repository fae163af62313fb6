"""ATen's recurrent layers and attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..layers import attention, recurrent
from ..layers.activations import relu
from ..layers.movement import concatenate, stack, swapaxes, take
from ..layers.recurrent import Cell
from ..tracer import Tracer
from ..values import Unsupported, current_layer, in_layer
from .call import Call, Operator


def _recurrent(names: Sequence[str], make: Callable[..., Cell], call: Call) -> list[Tracer]:
    """Build a stack of recurrent layers. Return the output at every step, and the last states.

    `names` gives the order of the gates in the weights, and `make` builds a cell from the gates.
    """
    if call.train and call.dropout:
        raise Unsupported("drops values at random", "export the model in eval mode")
    x = swapaxes(call.x, 0, 1) if call.batch_first else call.x
    states = [call.hx] if isinstance(call.hx, Tracer) else call.hx
    ways = [False, True] if call.bidirectional else [False]
    per_run = len(call.params) // (call.num_layers * len(ways))
    layer, last = current_layer(), list[list[Tracer]]()
    for depth in range(call.num_layers):
        runs = []
        for reverse in ways:
            weights = call.params[len(last) * per_run :][:per_run]
            biases = weights[2:4] if call.has_biases else [None, None]
            name = f"{layer.name}.l{depth}" if call.num_layers > 1 else layer.name
            with in_layer(replace(layer, name=f"{name}.reverse" if reverse else name)):
                gates = recurrent.split_gates(names, *weights[:2], *biases)
                # An odd number of parameters ends with an LSTM's projection.
                cell = make(gates, projection=weights[-1]) if per_run % 2 else make(gates)
                initial = [take(state, len(last), 0) for state in states]
                steps, finals = recurrent.scan(cell, x, initial, reverse)
            runs.append(steps)
            last.append(finals)
        x = concatenate(runs, -1)
    x = swapaxes(x, 0, 1) if call.batch_first else x
    return [x, *(stack(finals, 0) for finals in zip(*last, strict=True))]


def _attention(call: Call) -> Tracer:
    if call.dropout_p:
        raise Unsupported("drops values at random", "pass dropout_p=0 in eval mode")
    scores = attention.attention_scores(call.query, call.key, call.scale)
    if call.is_causal:
        earlier = np.tri(scores.shape[-2], scores.shape[-1], dtype=bool)
        scores = attention.apply_mask(scores, Tracer.constant(earlier))
    return attention.attend(attention.apply_mask(scores, call.attn_mask), call.value)


SEQUENCES: dict[str, Operator] = {
    "gru.input": partial(_recurrent, ("reset", "update", "new"), recurrent.gru_cell),
    "lstm.input": partial(_recurrent, ("input", "forget", "cell", "output"), recurrent.lstm_cell),
    "rnn_relu.input": partial(_recurrent, ["gate"], lambda g: recurrent.rnn_cell(g["gate"], relu)),
    "rnn_tanh.input": partial(_recurrent, ["gate"], lambda g: recurrent.rnn_cell(g["gate"])),
    "scaled_dot_product_attention": _attention,
}
