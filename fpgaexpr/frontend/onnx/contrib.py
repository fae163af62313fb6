"""The operators on reals that onnxruntime's optimisers leave in a file, in domain com.microsoft."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np

from ..layers import activations, attention, indexing, norms, pointwise
from ..layers import movement as move
from ..layers import reductions as red
from ..tracer import Tracer
from ..values import Unsupported
from .node import OnnxNode, Operator, apply_operator
from .operators import ACTIVATIONS, OPERATORS
from .spatial import convolve

_FUSED_ACTIVATIONS = ACTIVATIONS | {name: OPERATORS[name] for name in ("Clip", "Tanh")}
_CLIP_BY_ATTRIBUTES = 10  # the last opset in which Clip's limits are attributes
_EPSILON = 1e-12  # the default of the fused layer norms
_MASK_FILTER = -10000.0  # the default of what attention adds to a hidden score
_QUICK_GELU_SLOPE = 1.702


def _activate(node: OnnxNode, y: Tracer, settings: Mapping[str, float]) -> Tracer:
    """Apply the activation that a fused node names, if any, with these attributes."""
    if not node.get("activation"):
        return y
    operator = node.choice("activation", "", _FUSED_ACTIVATIONS)
    return apply_operator(operator, OnnxNode([y], dict(settings), _CLIP_BY_ATTRIBUTES, 1))


def _fused_conv(node: OnnxNode) -> Tracer:
    """Build FusedConv: a convolution, an optional residual and an activation."""
    y = pointwise.add_bias(convolve(node, node[0], node[1], node.optional(2)), node.optional(3))
    names = ("min", "max") if node.get("activation") == "Clip" else ("alpha", "beta")
    return _activate(node, y, dict(zip(names, node.get("activation_params", []), strict=False)))


def _fused_gemm(node: OnnxNode) -> Tracer:
    given = {name: node.get(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    settings = {name: value for name, value in given.items() if value is not None}
    return _activate(node, apply_operator(OPERATORS["Gemm"], node), settings)


def _fused_matmul(node: OnnxNode) -> Tracer:
    """Build FusedMatMul, in which `transBatch` moves an operand's first axis behind its batch."""

    def operand(x: Tracer, side: str) -> Tracer:
        x = move.moveaxis(x, 0, -2) if node.get(f"transBatch{side}") else x
        return move.swapaxes(x, -1, -2) if node.get(f"trans{side}") and x.ndim > 1 else x

    product = red.matmul(operand(node[0], "A"), operand(node[1], "B"))
    return pointwise.multiply(product, node.get("alpha", 1))


def _bias_gelu(approximate: str, node: OnnxNode) -> Tracer:
    return activations.gelu(pointwise.add_bias(node[0], node.optional(1)), approximate=approximate)


def _skip_layer_norm(node: OnnxNode) -> list[Tracer]:
    """Normalise the sum of an input, a residual and a bias. Also return its statistics, and it."""
    total = pointwise.add_bias(pointwise.add(node[0], node[1]), node.optional(4))
    epsilon = node.get("epsilon", _EPSILON)
    return [*norms.layer_norm(total, [-1], epsilon, node[2], node.optional(3)), total]


def _skip_rms_norm(node: OnnxNode) -> list[Tracer]:
    """Build SkipSimplifiedLayerNormalization, which is the same around a mean of zero."""
    total = pointwise.add_bias(pointwise.add(node[0], node[1]), node.optional(3))
    inverse = norms.inverse_rms(total, [-1], node.get("epsilon", _EPSILON))
    y = pointwise.multiply(pointwise.multiply(total, inverse), node[2])
    return [y, move.full(inverse.shape, 0.0), inverse, total]


def _embed_layer_norm(node: OnnxNode) -> list[Tracer]:
    """Normalise the sum of BERT's embeddings. Also return each row's length, and that sum."""
    tokens, mask, positions = node[0], node.optional(7), node.optional(8)
    positions = Tracer.constant(np.arange(tokens.shape[1])) if positions is None else positions
    total = pointwise.add(
        indexing.gather(node[2], tokens, 0), indexing.gather(node[3], positions, 0)
    )
    if node.optional(1) is not None:
        total = pointwise.add(total, indexing.gather(node[4], node[1], 0))
    y, _, _ = norms.layer_norm(total, [-1], node.get("epsilon", _EPSILON), node[5], node[6])
    lengths = move.full([len(tokens)], 0) if mask is None else red.total(mask, [1])
    return [y, lengths, total]


def _attend(
    node: OnnxNode, operands: list[Tracer], mask: Tracer | None, bias: Tracer | None
) -> Tracer:
    """Return multi-head attention for queries, keys and values of `(batch, position, features)`.

    The mask holds each row's length, or else a 1 for each key, or pair, that may be seen.
    """
    if node.get("do_rotary") or any(x.ndim != 3 for x in operands):
        raise Unsupported("has rotary or packed operands", "use the file as it was before fusion")
    heads = [x.reshape(x.shape[:2], node.need("num_heads"), -1) for x in operands]
    query, key, value = (move.swapaxes(x, 1, 2) for x in heads)
    scores = attention.attention_scores(query, key, node.get("scale") or None)
    scores = attention.apply_mask(scores, bias)
    batch, _, queries, keys = scores.shape
    if mask is not None:
        if mask.shape == (batch,):
            mask = pointwise.less(np.arange(keys), mask.reshape(batch, 1))
        elif mask.ndim not in (2, 3):
            raise Unsupported(f"has a mask of shape {mask.shape}")
        penalty = pointwise.where(mask, 0.0, node.get("mask_filter_value", _MASK_FILTER))
        scores = attention.apply_mask(scores, penalty.reshape(batch, 1, -1, mask.shape[-1]))
    if node.get("unidirectional"):
        scores = attention.apply_mask(scores, Tracer.constant(np.tri(queries, keys, dtype=bool)))
    return move.swapaxes(attention.attend(scores, value), 1, 2).reshape(batch, queries, -1)


def refuse_cache(past: Tracer | None) -> None:
    """Refuse fused attention that continues from cached keys and values."""
    if past is not None:
        raise Unsupported("takes cached keys and values", "use the file as it was before fusion")


def self_attention(node: OnnxNode) -> Tracer:
    """Build Attention, which projects its input to queries, keys and values with one matrix."""
    refuse_cache(node.optional(4))
    projected = pointwise.add_bias(red.matmul(node[0], node[1]), node.optional(2))
    sizes = node.get("qkv_hidden_sizes") or [projected.shape[-1] // 3] * 3
    return _attend(node, move.split(projected, sizes, -1), node.optional(3), node.optional(5))


def _multi_head_attention(node: OnnxNode) -> Tracer:
    refuse_cache(node.optional(6))
    operands = [node[0], node[1], node[2]]
    if node.optional(3) is not None:
        biases = move.split(node[3], [x.shape[-1] for x in operands], 0)
        operands = list(map(pointwise.add, operands, biases))
    return _attend(node, operands, node.optional(4), node.optional(5))


def _distances(node: OnnxNode) -> Tracer:
    """Build CDist, the Euclidean distance between each pair of rows, or its square."""
    differences = pointwise.subtract(move.unsqueeze(node[0], [1]), node[1])
    squares = red.total(pointwise.square(differences), [-1])
    takes_root = node.choice("metric", "sqeuclidean", {"sqeuclidean": False, "euclidean": True})
    return pointwise.sqrt(squares) if takes_root else squares


CONTRIB: dict[str, Operator] = {
    "Attention": self_attention,
    "BiasGelu": partial(_bias_gelu, "none"),
    "CDist": _distances,
    "EmbedLayerNormalization": _embed_layer_norm,
    "FastGelu": partial(_bias_gelu, "tanh"),
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "Gelu": OPERATORS["Gelu"],
    "MultiHeadAttention": _multi_head_attention,
    "QuickGelu": lambda n: activations.swish(n[0], alpha=n.get("alpha", _QUICK_GELU_SLOPE)),
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "TransposeMatMul": _fused_matmul,
    "Trilu": OPERATORS["Trilu"],
}

# onnxruntime writes this one into ONNX's own domain, which has no such operator.
UNOFFICIAL: dict[str, Operator] = {"SimplifiedLayerNormalization": OPERATORS["RMSNormalization"]}
