"""ATen's Fourier transforms and medians, and its operators on complex tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils import _pytree as pytree

from ..layers import complex as cx
from ..layers import fourier
from ..layers import pointwise as pw
from ..layers.complex import Complex, Number, as_number
from ..layers.filters import order_statistic
from ..layers.movement import swapaxes
from ..layers.ranking import kth_smallest
from ..layers.reductions import matmul
from ..tracer import Tracer
from ..values import Unsupported
from .call import Call, Operator

ComplexOperator = Callable[[Call], Any]  # its results may be complex

# These are linear with real coefficients, so they apply to each part of their first argument.
_LINEAR = """
    alias cat clone cumsum detach diagonal expand flip gather index index_select lift_fresh_copy
    mean neg permute reflection_pad1d repeat replication_pad1d roll select slice split_with_sizes
    squeeze stack sum unfold unsqueeze view _unsafe_view
"""
_PART_BY_PART = "copy select_scatter slice_scatter"  # as those, but of two arguments, with `src`


def _operands(call: Call, count: int = 2) -> list[Number]:
    """Return the first arguments as real or complex tensors."""
    return [as_number(argument) for argument in list(call.arguments.values())[:count]]


def _first(call: Call) -> Complex:
    return cx.as_complex(_operands(call, 1)[0])


def _scale(call: Call, lengths: Sequence[int]) -> float:
    """Return the factor of a transform, whose `normalization` counts half powers of its size."""
    return float(math.prod(lengths) ** (-call.normalization / 2))


def _fft(call: Call) -> Complex:
    lengths = [call.self.shape[d] for d in call.dim]
    inverse, onesided = not call.get("forward", True), call.get("onesided", False)
    scale = _scale(call, lengths)
    return fourier.fftn(call.self, lengths, call.dim, scale, inverse=inverse, onesided=onesided)


def _irfft(call: Call) -> Tracer:
    lengths = [call.shape[d] for d in call.dim]
    return fourier.irfftn(call.self, lengths, call.dim, _scale(call, lengths))


def _window_and_hop(call: Call) -> tuple[Tracer, int]:
    """Return the window of `stft` or `istft`, at the length of a frame, and the hop."""
    window = call.get("window", Tracer.constant(np.ones(call.get("win_length", call.n_fft))))
    if isinstance(window, Complex):
        raise Unsupported("has a complex window", "use a real one")
    return fourier.centre_window(window, call.n_fft), call.get("hop_length", call.n_fft // 4)


def _stft(call: Call) -> Number:
    """Build `stft`. `torch.stft` has already padded the signal, if it is to be centred."""
    if call.get("align_to_window"):
        raise Unsupported("has align_to_window=True", "pad the signal yourself")
    window, hop = _window_and_hop(call)
    scale = call.n_fft**-0.5 if call.normalized else 1
    onesided = call.get("onesided", isinstance(call.self, Tracer))
    spectra = fourier.stft(call.self, call.n_fft, hop, window, scale, onesided)
    pairs = swapaxes(spectra.as_pairs(), -2, -3)
    return pairs if pairs.shape == call.shape else Complex.from_pairs(pairs)


def _istft(call: Call) -> Tracer:
    if call.return_complex:
        raise Unsupported("returns a complex signal", "leave return_complex out")
    window, hop = _window_and_hop(call)
    spectra = _first(call).map(lambda part: swapaxes(part, -1, -2))
    frames = fourier.irfft(spectra, call.n_fft, -1, call.n_fft ** (-0.5 if call.normalized else -1))
    start = call.n_fft // 2 if call.center else 0
    return fourier.istft(frames, hop, window, range(start, start + call.shape[-1]))


def _median(call: Call) -> Tracer | list[Tracer]:
    """Build `median`, which takes the lower of two middle elements."""
    if call.get("dim") is None:
        return order_statistic(call.x.reshape(-1), (call.x.size - 1) // 2, 0)
    rank = (call.x.shape[call.dim] - 1) // 2
    results = order_statistic(call.x, rank, call.dim), kth_smallest(call.x, rank, call.dim)[1]
    return [result.reshape(call.shape) for result in results]


def _with_alpha(function: Callable[[Number, Number], Complex]) -> ComplexOperator:
    """Return `add` or `sub`, which first scale their second operand."""
    return lambda c: function(_operands(c)[0], cx.multiply(_operands(c)[1], as_number(c.alpha)))


def _pad_with_zeros(call: Call, real_form: Operator) -> Any:
    if call.get("value", 0):
        raise Unsupported("pads a complex tensor with a value other than 0")
    return _on_each_part(call, real_form, ["self"])


def _on_each_part(call: Call, real_form: Operator, names: Sequence[str]) -> Any:
    """Apply a real operator to the real parts of the named arguments, and to their imaginary."""

    def apply(part: Callable[[Complex], Tracer]) -> Any:
        chosen = {name: call.arguments[name] for name in names}
        parts = pytree.tree_map(lambda x: part(cx.as_complex(x)), chosen)
        return real_form(replace(call, arguments=call.arguments | parts))

    return pytree.tree_map(Complex, apply(lambda z: z.real), apply(lambda z: z.imag))


def _convert(call: Call) -> Number:
    """Build `_to_copy`. A cast to a real type keeps the real part."""
    return _first(call) if call.get("dtype") is None or call.dtype.is_complex else _first(call).real


def _full(call: Call) -> Complex:
    value = cx.as_complex(as_number(call.get("fill_value", 0)))
    return value.map(lambda part: pw.add(np.zeros(call.shape), part))


SIGNALS: dict[str, ComplexOperator] = {
    "_fft_c2c": _fft,
    "_fft_c2r": _irfft,
    "_fft_r2c": _fft,
    "angle": lambda c: cx.angle(c.self),
    "complex": lambda c: Complex.of(c.real, c.imag),
    "istft": _istft,
    "median.default": _median,
    "median.dim": _median,
    "polar": lambda c: cx.polar(c.abs, c.angle),
    "stft.default": _stft,
    "view_as_complex": lambda c: Complex.from_pairs(c.self),
    "view_as_real": lambda c: c.self.as_pairs(),
    "_neg_view": lambda c: cx.map_parts(pw.negative, c.self),
}

# What operators do when an argument or the result is complex.
COMPLEX: dict[str, ComplexOperator] = {
    **dict.fromkeys(("_conj", "_conj_physical"), lambda c: cx.conjugate(_first(c))),
    **dict.fromkeys(("bmm", "matmul", "mm"), lambda c: cx.multiply(*_operands(c), product=matmul)),
    **dict.fromkeys(("empty", "full", "full_like"), _full),
    "_to_copy": _convert,
    "abs": lambda c: cx.magnitude(c.self),
    "add": _with_alpha(cx.add),
    "div": lambda c: cx.divide(*_operands(c)),
    "exp": lambda c: cx.exp(c.self),
    "mul": lambda c: cx.multiply(*_operands(c)),
    "pow": lambda c: cx.power(*_operands(c)),
    "sub": _with_alpha(cx.subtract),
    "where": lambda c: cx.where(c.condition, *_operands(c, 3)[1:]),
}


def complex_entry(name: str, real_form: Operator | None) -> ComplexOperator | None:
    """Return how to build an operator on complex tensors, given how it is built on real ones."""
    if name in COMPLEX or real_form is None or real_form in SIGNALS.values():
        return COMPLEX.get(name, real_form)
    if name in ("constant_pad_nd", "pad"):
        return lambda c: _pad_with_zeros(c, real_form)
    if name in _PART_BY_PART.split():
        return lambda c: _on_each_part(c, real_form, ["self", "src"])
    if name in _LINEAR.split():
        return lambda c: _on_each_part(c, real_form, list(c.arguments)[:1])
    return None
