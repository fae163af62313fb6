"""NumPy's Fourier transforms and medians, and its functions of complex arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..layers import complex as cx
from ..layers import filters, fourier, movement
from ..layers import pointwise as pw
from ..layers.complex import Complex, Number
from ..tracer import Tracer

Function = Callable[..., Any]

_NORM_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}  # of a forward transform


def transform(
    a: Number, s: Any = None, axes: Any = None, norm: Any = None, *, inverse: bool, is_real: bool
) -> Number:
    """Trace `np.fft.fftn`, or `ifftn` if `inverse`. With `is_real`, `rfftn` or `irfftn`."""
    axes = list(range(-len(a.shape if s is None else s), 0) if axes is None else axes)
    lengths = [a.shape[axis] for axis in axes]
    if inverse and is_real:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if s is not None:
        lengths = [int(n if given is None else given) for n, given in zip(lengths, s, strict=True)]
    scale = math.prod(lengths) ** -(1 - _NORM_POWERS[norm] if inverse else _NORM_POWERS[norm])
    if inverse and is_real:
        return fourier.irfftn(a, lengths, axes, scale)
    return fourier.fftn(a, lengths, axes, scale, inverse=inverse, onesided=is_real)


def _transforms(stem: str, inverse: bool, is_real: bool) -> dict[str, Function]:
    """Return the table's rows for one kind of transform, along one, two and any number of axes."""
    nd = partial(transform, inverse=inverse, is_real=is_real)
    return {
        stem: lambda a, n=None, axis=-1, norm=None: nd(a, [n], [axis], norm),
        f"{stem}2": lambda a, s=None, axes=(-2, -1), norm=None: nd(a, s, axes, norm),
        f"{stem}n": lambda a, s=None, axes=None, norm=None: nd(a, s, axes, norm),
    }


def _shift(x: Tracer, axes: Any = None, *, sign: int) -> Tracer:
    """Trace `fftshift`, or with a `sign` of -1 `ifftshift`."""
    axes = list(range(x.ndim)) if axes is None else np.atleast_1d(axes).tolist()
    return movement.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)


def _median(a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    chosen = list(range(a.ndim)) if axis is None else [a.axis(d) for d in np.atleast_1d(axis)]
    others = [d for d in range(a.ndim) if d not in chosen]
    result = filters.median(
        a.transpose(others + chosen).reshape([a.shape[d] for d in others], -1), -1
    )
    return movement.unsqueeze(result, chosen) if keepdims else result


def _angle(z: Number, deg: bool = False) -> Tracer:
    return pw.multiply(cx.angle(z), 180 / math.pi if deg else 1)


TRANSFORMS: dict[str, Function] = {
    **_transforms("fft", inverse=False, is_real=False),
    **_transforms("ifft", inverse=True, is_real=False),
    **_transforms("rfft", inverse=False, is_real=True),
    **_transforms("irfft", inverse=True, is_real=True),
}

# These take real and complex arrays alike.
SPECTRAL: dict[str, Function] = {
    **TRANSFORMS,
    "angle": _angle,
    "conjugate": lambda z: cx.conjugate(z) if isinstance(z, Complex) else z,
    "imag": lambda val: cx.as_complex(val).imag,
    "iscomplexobj": lambda x: isinstance(x, Complex),
    "isrealobj": lambda x: not isinstance(x, Complex),
    "real": lambda val: val.real if isinstance(val, Complex) else val,
}

SIGNALS: dict[str, Function] = {
    **SPECTRAL,
    "fftshift": partial(_shift, sign=1),
    "ifftshift": partial(_shift, sign=-1),
    "median": _median,
}

# What elementwise functions do when an operand is complex.
COMPLEX: dict[str, Function] = {
    "absolute": cx.magnitude,
    "add": cx.add,
    "divide": cx.divide,
    "exp": cx.exp,
    "multiply": cx.multiply,
    "power": cx.power,
    "square": lambda z: cx.multiply(z, z),
    "subtract": cx.subtract,
    "where": cx.where,
}

# These are linear with real coefficients, as every view is, so they apply to each part alone.
LINEAR = """
    add.reduce append array_split column_stack concatenate copy cumsum diff empty_like fftshift
    hstack ifftshift mean negative pad positive repeat roll split stack sum take tile vstack
    zeros_like
""".split()  # noqa: SIM905
BILINEAR = ("convolve", "dot", "inner", "matmul", "outer")
