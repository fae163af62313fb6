"""torch's int8 and fused kernels, as the float operators that they stand for.

A recording holds a quantised tensor as its real values. So an int8 kernel is the float operator,
followed by the quantiser of its result, which is ONNX's QDQ form.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..values import Unsupported
from .quantised import DYNAMIC, DYNAMIC_HELP

aten = torch.ops.aten


@dataclass(frozen=True)
class PlannedCall:
    """A call to record in place of a kernel. Its arguments may be tensors, or further calls."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def plan(function: Callable[..., Any], *arguments: Any) -> PlannedCall:
    return PlannedCall(function, arguments)


def quantiser_of(tensor: Tensor, x: Any) -> PlannedCall:
    """Return the call that rounds `x` to the values that a quantised tensor can hold."""
    limits = torch.iinfo(tensor.dtype)
    if tensor.qscheme() == torch.per_tensor_affine:
        return _fake_quantiser(
            x, tensor.q_scale(), tensor.q_zero_point(), 0, limits.min, limits.max
        )
    scale, zero_point = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    axis = tensor.q_per_channel_axis()
    return _fake_quantiser(x, scale, zero_point, axis, limits.min, limits.max)


def _fake_quantiser(
    x: Any, scale: Any, zero_point: Any, axis: int, low: int, high: int
) -> PlannedCall:
    """Return the call that fake-quantises `x`, with one scale or with one for each channel."""
    scale, zero_point = torch.as_tensor(scale).float(), torch.as_tensor(zero_point)
    if scale.numel() == 1 and zero_point == zero_point.round():
        function = aten.fake_quantize_per_tensor_affine.default
        return plan(function, x, float(scale), int(zero_point), low, high)
    zero_point = zero_point.clone() if zero_point.is_floating_point() else zero_point.int()
    function = aten.fake_quantize_per_channel_affine.default
    return plan(function, x, scale.clone(), zero_point, axis, low, high)


def fake_quantiser(name: str, call: dict[str, Any], x: Tensor) -> PlannedCall:
    """Return the plain form of any fake quantiser that has just run, applied to `x`."""
    if not call.get("fake_quant_on", True):
        return plan(aten.clone.default, x)
    low, high, zero_point = call["quant_min"], call["quant_max"], call["zero_point"]
    if "learnable" in name:
        zero_point = zero_point.round().clamp(low, high).int()
    axis = call.get("axis", call.get("ch_axis", 0))
    return _fake_quantiser(x, call["scale"], zero_point, axis, low, high)


def _linear(x: Tensor, packed: Any, *_: Any) -> PlannedCall:
    return plan(aten.linear.default, x, *torch.ops.quantized.linear_unpack(packed))


def _convolution(name: str, x: Tensor, packed: Any, *_: Any) -> PlannedCall:
    weight, bias = getattr(torch.ops.quantized, f"{name}_unpack")(packed)
    rank = weight.ndim - 2  # a 1-D convolution is packed as a 2-D one of height 1
    settings = packed.stride(), packed.padding(), packed.dilation(), packed.output_padding()
    stride, padding, dilation, extra = (list(setting)[-rank:] for setting in settings)
    window = stride, padding, dilation, packed.transpose(), extra
    return plan(aten.convolution.default, x, weight, bias, *window, packed.groups())


def _embedding(packed: Any, indices: Tensor, *_: Any) -> PlannedCall:
    table = torch.ops.quantized.embedding_bag_unpack(packed).dequantize()
    return plan(aten.embedding.default, table, indices)


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, eps: float, *_: Any
) -> PlannedCall:
    return plan(aten.batch_norm.default, x, weight, bias, mean, var, False, 0.0, eps, False)


def _instance_norm(x: Tensor, weight: Any, bias: Any, eps: float, *_: Any) -> PlannedCall:
    return plan(aten.group_norm.default, x, x.shape[1], weight, bias, eps)


def _first(function: Callable[..., Any], count: int = 1) -> Callable[..., PlannedCall]:
    """Return the kernel that is `function` of its first arguments. The rest give the scale."""
    return lambda *arguments: plan(function, *arguments[:count])


_CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]

# The kernels in `torch.ops.quantized`. Any of them may also have a ReLU fused on.
INT8_KERNELS: dict[str, Callable[..., PlannedCall]] = {
    **{name: partial(_convolution, name) for name in _CONVOLUTIONS},
    **{f"batch_norm{rank}": _batch_norm for rank in ("", "1d", "2d", "3d")},
    **dict.fromkeys(["add", "add_scalar"], _first(torch.add, 2)),
    **dict.fromkeys(["mul", "mul_scalar"], _first(torch.mul, 2)),
    **dict.fromkeys(["embedding_byte", "embedding_4bit"], _embedding),
    "cat": _first(aten.cat.default, 2),
    "celu": lambda x, _, __, *settings: plan(aten.celu.default, x, *settings),
    "clamp": _first(aten.clamp.default, 3),
    "conv2d_add": lambda x, y, packed, *_: plan(torch.add, _convolution("conv2d", x, packed), y),
    "dropout": _first(aten.clone.default),
    "elu": lambda x, _, __, *settings: plan(aten.elu.default, x, *settings),
    "group_norm": _first(aten.group_norm.default, 5),
    "hardswish": _first(aten.hardswish.default),
    "instance_norm": _instance_norm,
    "layer_norm": _first(aten.layer_norm.default, 5),
    "leaky_relu": _first(aten.leaky_relu.default, 2),
    "linear": _linear,
    "linear_leaky_relu": lambda *given: plan(aten.leaky_relu.default, _linear(*given), given[-1]),
    "linear_tanh": lambda *given: plan(aten.tanh.default, _linear(*given)),
    "matmul": _first(aten.matmul.default, 2),
    "max_pool1d": _first(aten.max_pool1d.default, 6),
    "max_pool2d": _first(aten.max_pool2d.default, 6),
    "prelu": _first(aten.prelu.default, 2),
    "relu6": _first(aten.relu6.default),
    "sigmoid": _first(aten.sigmoid.default),
    "softmax": _first(aten.softmax.int, 2),
    "threshold": _first(aten.threshold.default, 3),
}


def _attention(*arguments: Any) -> Any:
    """Compute `_native_multi_head_attention` with no mask, which torch cannot decompose."""
    size, heads, *weights, average = arguments[3:]
    query, key, value = (x.transpose(0, 1) for x in arguments[:3])
    output, shares = torch.nn.functional.multi_head_attention_forward(
        query, key, value, size, heads, weights[0], weights[1], None, None, False, 0.0,
        weights[2], weights[3], training=False, average_attn_weights=average,
    )  # fmt: skip
    return output.transpose(0, 1), shares


def _encoder_layer(x: Tensor, size: int, heads: int, *arguments: Any) -> Tensor:
    """Compute `_transformer_encoder_layer_fwd` with no mask, which torch cannot decompose."""
    functional = torch.nn.functional
    attention, (gelu, norm_first, eps), weights = arguments[:4], arguments[4:7], arguments[7:]
    activation = functional.gelu if gelu else functional.relu
    blocks: list[Callable[[Tensor], Tensor]] = [
        lambda y: _attention(y, y, y, size, heads, *attention, True)[0],
        lambda y: functional.linear(activation(functional.linear(y, *weights[4:6])), *weights[6:8]),
    ]
    for block, (weight, bias) in zip(blocks, (weights[:2], weights[2:4]), strict=True):
        norm = partial(functional.layer_norm, normalized_shape=[size], weight=weight, bias=bias)
        x = x + block(norm(x, eps=eps)) if norm_first else norm(x + block(x), eps=eps)
    return x


def float_form(operator: Any, call: dict[str, Any]) -> PlannedCall | None:
    """Return the float operator for a kernel, or None if it is one already.

    `call` holds every argument of the kernel by name, in order.
    """
    name, arguments = operator.overloadpacket.__name__, list(call.values())
    if re.search("dynamic|choose_qparams|^quantized_(lstm|gru|rnn)", name):
        raise Unsupported(DYNAMIC, DYNAMIC_HELP)
    if operator.namespace == "quantized":
        plain = name if name in INT8_KERNELS else name.removesuffix("_relu")
        if plain not in INT8_KERNELS:
            raise Unsupported(
                f"uses quantized::{name}, which is not supported",
                "leave that layer in float, by setting its qconfig to None",
            )
        result = INT8_KERNELS[plain](*arguments)
        return result if plain == name else plan(aten.relu.default, result)
    if name in ("quantize_per_tensor", "quantize_per_channel", "dequantize"):
        return plan(aten.clone.default, arguments[0])
    if name in ("_native_multi_head_attention", "_transformer_encoder_layer_fwd"):
        if call["mask"] is not None:
            raise Unsupported(
                "uses TorchScript's fused attention with a mask",
                "pass the original nn.Module, or an ONNX file",
            )
        if name == "_native_multi_head_attention":
            return plan(_attention, *arguments[:9], call["average_attn_weights"])
        return plan(_encoder_layer, *arguments[:-2])
    if name == "int_repr":
        x = arguments[0]
        return plan(torch.add, plan(torch.round, plan(torch.div, x, x.q_scale())), x.q_zero_point())
    if operator is aten.view.default:  # int8 kernels lay out their results unlike float ones
        return plan(aten.reshape.default, *arguments)
    return None
