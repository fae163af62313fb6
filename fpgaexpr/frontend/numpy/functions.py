"""NumPy's functions, by name, as a table onto the layers.

Each private function here gives a layer the signature of the NumPy function of the same name.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ..layers import activations, indexing, movement, windows
from ..layers import pointwise as pw
from ..layers import reductions as red
from ..tracer import Tracer, as_tracer
from ..values import Unsupported
from .signals import SIGNALS, Function


def _as_list(axis: int | Sequence[int] | None) -> list[int] | None:
    """Return an argument that is one number or several as a list. None stays None."""
    return None if axis is None else np.atleast_1d(axis).tolist()


def _array_and_axis(x: Any, axis: int | None) -> tuple[Tracer, int]:
    """Return the array and the axis to work along. With no axis, the array is flattened."""
    return (as_tracer(x).reshape(-1), 0) if axis is None else (as_tracer(x), axis)


def _ufunc(function: Function) -> Function:
    """Wrap a layer so that its operands may be plain numbers or arrays."""
    return lambda *operands: function(*map(as_tracer, operands))


def _reducing(function: Function, default: int | None = None) -> Function:
    """Give a reduction NumPy's signature, with `default` as the default axis."""
    return lambda a, axis=default, *, keepdims=False: function(a, axis, keepdims)


def _variance(a: Tracer, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tracer:
    return red.variance(a, axis, keepdims, ddof)


def _norm(x: Tracer, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tracer:
    """Trace `np.linalg.norm`. Of the matrix norms, only Frobenius's is supported."""
    if ord not in (None, "fro") and len(_as_list(axis) or x.shape) > 1:
        raise Unsupported(f"takes the matrix norm of order {ord}")
    return red.norm(x, axis, keepdims, 2 if ord in (None, "fro") else ord)


def _average(a: Any, axis: int | None = None, weights: Any = None) -> Tracer:
    if weights is None:
        return red.mean(a, axis)
    a, weights = as_tracer(a), as_tracer(weights)
    if axis is not None and weights.shape != a.shape:
        weights = movement.broadcast_to(movement.align(weights, axis, a.ndim), a.shape)
    return pw.divide(red.total(pw.multiply(weights, a), axis), red.total(weights, axis))


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Tracer:
    """Trace `np.tensordot`, by giving each pair of summed axes one label."""
    a, b = as_tracer(a), as_tracer(b)
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.atleast_1d, axes)
    left, right = [f"i{d}" for d in range(a.ndim)], [f"o{d}" for d in range(b.ndim)]
    for mine, theirs in zip(*pairs, strict=True):
        right[theirs] = left[mine]
    kept = [name for name in left + right if (name in left) != (name in right)]
    return red.contract([a, b], [left, right], kept)


def _dot(a: Any, b: Any) -> Tracer:
    a, b = as_tracer(a), as_tracer(b)
    if not a.ndim or not b.ndim:
        return pw.multiply(a, b)
    return red.matmul(a, b) if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


def _correlate(a: Any, v: Any, mode: str = "valid") -> Tracer:
    """Trace `np.correlate`, as a convolution layer with one channel."""
    a, v = as_tracer(a).reshape(-1), as_tracer(v).reshape(-1)
    if v.size > a.size:
        return movement.flip(_correlate(v, a, mode), [0])
    padding = {"valid": 0, "same": v.size - 1, "full": 2 * (v.size - 1)}[mode]
    slide = windows.Slide(v.size).with_padding(padding, odd_at_end=False)
    return windows.convolve(a.reshape(1, 1, -1), v.reshape(1, 1, -1), None, [slide]).reshape(-1)


def _convolve(a: Any, v: Any, mode: str = "full") -> Tracer:
    """Trace `np.convolve`, as a correlation with the shorter operand reversed."""
    short, long = sorted(map(as_tracer, (v, a)), key=len)
    return _correlate(long, movement.flip(short, [0]), mode)


def _diff(a: Tracer, n: int = 1, axis: int = -1) -> Tracer:
    for _ in range(n):
        later = movement.take_slice(a, axis, slice(1, None))
        a = pw.subtract(later, movement.take_slice(a, axis, slice(-1)))
    return a


def _polyval(p: Any, x: Any) -> Tracer:
    """Evaluate a polynomial by Horner's rule, with its coefficients from the highest power down."""
    result, *rest = movement.unstack(as_tracer(p))
    for coefficient in rest:
        result = pw.add(pw.multiply(result, x), coefficient)
    return movement.broadcast_to(result, np.shape(x))


def _interp(x: Tracer, xp: Any, fp: Any) -> Tracer:
    """Return a piecewise linear function of `x`, as a sum of one clipped ramp for each piece."""
    knots, heights = np.asarray(xp, float), np.asarray(fp, float)
    if np.any(np.diff(knots) <= 0):
        raise ValueError("the knots of np.interp must increase")
    ramps = pw.clip(pw.subtract(movement.unsqueeze(x, [-1]), knots[:-1]), 0, np.diff(knots))
    slopes = Tracer.constant(np.diff(heights) / np.diff(knots))
    return pw.add(red.matmul(ramps, slopes), heights[0])


def _clip(a: Tracer, a_min: Any = None, a_max: Any = None, min: Any = None, max: Any = None) -> Any:
    return pw.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


def _concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Tracer:
    return movement.concatenate([_array_and_axis(array, axis)[0] for array in arrays], axis or 0)


def _at_least(rank: int, x: Any) -> Tracer:
    """Give an array leading axes of length 1 until it has at least this rank."""
    return as_tracer(x).reshape([1] * (rank - np.ndim(x)), np.shape(x))


def _hstack(tup: Sequence[Any]) -> Tracer:
    return movement.concatenate([_at_least(1, x) for x in tup], int(np.ndim(tup[0]) > 1))


def _vstack(tup: Sequence[Any]) -> Tracer:
    if all(np.ndim(x) == 1 for x in tup):
        return movement.stack(tup, 0)
    return movement.concatenate([_at_least(2, x) for x in tup], 0)


def _splitting(split: Function) -> Function:
    """Return the traced form of `np.split` or `np.array_split`, whose parts are views."""

    def function(ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
        parts = split(np.arange(ary.shape[axis]), indices_or_sections)
        return [ary.view_by(partial(movement.take, positions=part, axis=axis)) for part in parts]

    return function


def _repeat(a: Tracer, repeats: Any, axis: int | None = None) -> Tracer:
    x, axis = _array_and_axis(a, axis)
    return movement.take(x, np.repeat(np.arange(x.shape[axis]), repeats), axis)


def _take(a: Any, indices: Any, axis: int | None = None) -> Tracer:
    x, axis = _array_and_axis(a, axis)
    return indexing.gather(x, as_tracer(indices), axis)


def _pad(array: Tracer, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Tracer:
    margins = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    return movement.pad(array, dict(enumerate(margins)), mode, float(constant_values))


def _sliding_window_view(x: Tracer, window_shape: Any, axis: Any = None) -> Tracer:
    axes = [x.axis(one) for one in _as_list(axis) or range(x.ndim)]
    for size, one in zip(np.atleast_1d(window_shape), axes, strict=True):
        x = movement.unfold(x, one, size, 1)
    return x


def _full_like(a: Tracer, fill_value: Any, shape: Any = None) -> Tracer:
    return movement.full(_as_list(shape) or a.shape, pw.cast(as_tracer(fill_value), a.dtype))


# The functions that have the same name in NumPy and in `layers.pointwise`.
_SAME_NAME = """
    absolute bitwise_and bitwise_or bitwise_xor ceil cos cosh divide equal erf erfc exp exp2 expm1
    floor floor_divide fmod greater greater_equal hypot invert isinf isnan less less_equal log log10
    log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum minimum multiply
    negative not_equal power reciprocal remainder rint sign sin sinh sqrt square subtract tan tanh
    trunc where
"""
_INVERTED = ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")  # NumPy's arcsin is asin here

_ELEMENTWISE: dict[str, Function] = {
    **{name: getattr(pw, name) for name in _SAME_NAME.split()},
    **{f"arc{name}": getattr(pw, f"a{name}") for name in _INVERTED},
    **dict.fromkeys(("deg2rad", "radians"), lambda x: pw.multiply(x, math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: pw.multiply(x, 180 / math.pi)),
    **dict.fromkeys(("positive", "copy"), lambda x: x),
    "add": lambda a, b: (pw.logical_or if a.dtype == b.dtype == bool else pw.add)(a, b),
    "expit": activations.sigmoid,
    "fabs": pw.absolute,
    "float_power": pw.power,
    "heaviside": lambda x, middle: pw.where(pw.equal(x, 0), middle, pw.as_real(pw.greater(x, 0))),
    "matmul": red.matmul,
}

FUNCTIONS: dict[str, Function] = {
    **{name: _ufunc(function) for name, function in _ELEMENTWISE.items()},
    **dict.fromkeys(("round", "around"), lambda a, decimals=0: pw.round_to(a, decimals)),
    **dict.fromkeys(("max", "amax"), _reducing(red.largest)),
    **dict.fromkeys(("min", "amin"), _reducing(red.smallest)),
    **dict.fromkeys(("zeros_like", "empty_like"), partial(_full_like, fill_value=0)),
    **SIGNALS,
    "add.reduce": _reducing(red.total, 0),
    "all": _reducing(red.all_true),
    "any": _reducing(red.any_true),
    "append": lambda arr, values, axis=None: _concatenate([arr, values], axis),
    "argmax": _reducing(red.argmax),
    "argmin": _reducing(red.argmin),
    "array_split": _splitting(np.array_split),
    "astype": pw.cast,
    "average": _average,
    "clip": _clip,
    "column_stack": lambda tup: _concatenate([as_tracer(x).reshape(len(x), -1) for x in tup], 1),
    "concatenate": _concatenate,
    "convolve": _convolve,
    "correlate": _correlate,
    "count_nonzero": _reducing(lambda a, *rest: red.total(pw.not_equal(a, 0), *rest)),
    "cumprod": lambda a, axis=None: red.cumprod(*_array_and_axis(a, axis)),
    "cumsum": lambda a, axis=None: red.cumsum(*_array_and_axis(a, axis)),
    "diff": _diff,
    "dot": _dot,
    "einsum": lambda equation, *xs, optimize=False: red.einsum(equation, [*map(as_tracer, xs)]),
    "full_like": _full_like,
    "hstack": _hstack,
    "inner": lambda a, b: _tensordot(a, b, (-1, -1)),
    "interp": _interp,
    "linalg.norm": _norm,
    "maximum.reduce": _reducing(red.largest, 0),
    "mean": _reducing(red.mean),
    "minimum.reduce": _reducing(red.smallest, 0),
    "ndim": lambda a: a.ndim,
    "ones_like": partial(_full_like, fill_value=1),
    "outer": lambda a, b: pw.multiply(as_tracer(a).reshape(-1, 1), as_tracer(b).reshape(-1)),
    "pad": _pad,
    "polyval": _polyval,
    "prod": _reducing(red.product),
    "ptp": _reducing(lambda *args: pw.subtract(red.largest(*args), red.smallest(*args))),
    "repeat": _repeat,
    "roll": lambda a, shift, axis=None: movement.roll(a, shift, _as_list(axis)),
    "shape": lambda a: a.shape,
    "size": lambda a, axis=None: a.size if axis is None else a.shape[axis],
    "split": _splitting(np.split),
    "stack": lambda arrays, axis=0: movement.stack(arrays, axis),
    "std": lambda *args, **options: pw.sqrt(_variance(*args, **options)),
    "sum": _reducing(red.total),
    "take": _take,
    "tensordot": _tensordot,
    "tile": lambda a, reps: movement.tile(a, np.atleast_1d(reps).tolist()),
    "tril": lambda m, k=0: movement.triangle(m, k, upper=False),
    "triu": lambda m, k=0: movement.triangle(m, k, upper=True),
    "var": _variance,
    "vstack": _vstack,
}

# These give a view of their first argument, through which it can be written.
VIEWS: dict[str, Function] = {
    "atleast_1d": partial(_at_least, 1),
    "atleast_2d": partial(_at_least, 2),
    "broadcast_to": lambda x, shape: movement.broadcast_to(x, np.atleast_1d(shape)),
    "diagonal": indexing.diagonal,
    "expand_dims": lambda x, axis: movement.unsqueeze(x, np.atleast_1d(axis)),
    "flip": lambda x, axis=None: movement.flip(x, _as_list(axis) or range(x.ndim)),
    "moveaxis": movement.moveaxis,
    "ravel": lambda x: x.reshape(-1),
    "reshape": lambda x, shape: x.reshape(shape),
    "sliding_window_view": _sliding_window_view,
    "squeeze": lambda x, axis=None: movement.squeeze(x, _as_list(axis)),
    "swapaxes": movement.swapaxes,
    "transpose": lambda x, axes=None: x.transpose(axes or []),
}
