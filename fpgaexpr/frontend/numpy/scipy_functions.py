"""SciPy's signal processing functions, as a table onto the layers.

Each private function here has the signature of the SciPy function of the same name.
"""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from ..layers import complex as cx
from ..layers import filters, fourier, movement
from ..layers import pointwise as pw
from ..layers import reductions as red
from ..layers.complex import Complex, Number
from ..tracer import Tracer, as_tracer
from ..values import Unsupported
from .functions import FUNCTIONS
from .signals import TRANSFORMS, Function

_SCIPY_PADDING = {"zeros": "constant", "constant": "edge", "even": "reflect"}
_NDIMAGE_PADDING = {
    "constant": "constant",
    "mirror": "reflect",
    "nearest": "edge",
    "reflect": "symmetric",
    "wrap": "wrap",
}


def _cosine_transform(
    module: str,
    name: str,
    x: Tracer,
    type: int = 2,
    n: Any = None,
    axis: int = -1,
    norm: Any = None,
) -> Tracer:
    """Trace `dct`, `dst` or an inverse. SciPy supplies the matrix, and with it every convention."""
    length = x.shape[axis] if n is None else n
    original = getattr(import_module(module), name)
    matrix = original(np.eye(length), type, norm=norm)
    x = movement.take_range(movement.moveaxis(x, axis, -1), -1, range(length))
    return movement.moveaxis(fourier.dct(x, matrix, (name, type) == ("dct", 2)), -1, axis)


def _lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    signal = movement.moveaxis(pw.as_real(x), axis, -1)
    initial = None if zi is None else movement.moveaxis(as_tracer(zi), axis, -1)
    y, final = (movement.moveaxis(r, -1, axis) for r in filters.lfilter(b, a, signal, initial))
    return y if zi is None else (y, final)


def _sosfilt(sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    finals = []
    for number, section in enumerate(np.atleast_2d(sos)):
        initial = None if zi is None else movement.take(as_tracer(zi), number, 0)
        x = _lfilter(section[:3], section[3:], x, axis, initial)
        if zi is not None:
            x, final = x
            finals.append(final)
    return x if zi is None else (x, movement.stack(finals, 0))


def _median_filter(input: Tracer, size: Any, *, mode: str = "reflect", cval: float = 0) -> Tracer:
    sizes = np.broadcast_to(size, input.ndim).tolist()
    margins = {axis: (n // 2, (n - 1) // 2) for axis, n in enumerate(sizes)}
    windows = movement.pad(input, margins, _NDIMAGE_PADDING[mode], cval)
    for axis, n in enumerate(sizes):
        windows = movement.unfold(windows, axis, n, 1)
    windows = windows.reshape(input.shape, -1)
    return filters.order_statistic(windows, windows.shape[-1] // 2, -1)


def _convolve(in1: Any, in2: Any, mode: str = "full", method: Any = None) -> Tracer:
    """Trace `scipy.signal.convolve`, whose mode "same" keeps the length of the first operand."""
    if np.ndim(in1) != 1 or np.ndim(in2) != 1:
        raise Unsupported("convolves arrays that are not vectors", "convolve one row at a time")
    result: Tracer = FUNCTIONS["convolve"](in1, in2, "full" if mode == "same" else mode)
    start = (len(in2) - 1) // 2
    kept = range(start, start + len(in1)) if mode == "same" else range(len(result))
    return movement.take_range(result, 0, kept)


def _window(window: Any, size: int | None, length: int) -> Any:
    """Return the points of a window, which by default has 256 or the signal's `length`."""
    from scipy.signal import get_window

    if isinstance(window, str | tuple):
        return get_window(window, min(size or 256, length))
    return np.asarray(window, np.float64)


def _spectra(
    x: Tracer, fs: float, window: Any, hop: int, nfft: Any, detrend: Any, scaling: str
) -> tuple[Any, Complex]:
    """Return the frequencies, and the scaled spectra of the last axis as `(..., frames, bins)`."""
    frames = movement.unfold(x, -1, len(window), hop)
    if detrend == "constant":
        frames = pw.subtract(frames, red.mean(frames, -1, True))
    elif detrend:
        raise Unsupported(f"has detrend={detrend!r}", "use 'constant' or False")
    gain = {"spectrum": window.sum(), "density": np.sqrt(fs * np.square(window).sum())}
    windowed = pw.multiply(frames, window / gain["density" if scaling == "psd" else scaling])
    length = nfft or len(window)
    return np.fft.rfftfreq(length, 1 / fs), fourier.fft(windowed, length, onesided=True)


def _spectrogram(
    x: Tracer,
    fs: float = 1.0,
    window: Any = ("tukey", 0.25),
    nperseg: Any = None,
    noverlap: Any = None,
    nfft: Any = None,
    detrend: Any = "constant",
    *,
    scaling: str = "density",
    axis: int = -1,
    mode: str = "psd",
) -> tuple[Any, Any, Number]:
    axis, window = x.axis(axis), _window(window, nperseg, x.shape[axis])
    hop = len(window) - (len(window) // 8 if noverlap is None else noverlap)
    signal = movement.moveaxis(x, axis, -1)
    frequencies, spectra = _spectra(signal, fs, window, hop, nfft, detrend, scaling)
    # The power of each bin counts twice if that bin has a mirror image.
    copies = fourier.bin_multiplicities(nfft or len(window))
    results: dict[str, Number] = {
        "complex": spectra,
        "magnitude": cx.magnitude(spectra),
        "psd": pw.multiply(cx.squared_magnitude(spectra), copies),
    }
    if mode not in results:
        raise Unsupported(f"has mode={mode!r}", f"use one of {', '.join(results)}")
    times = (len(window) / 2 + hop * np.arange(spectra.shape[-2])) / fs
    return frequencies, times, cx.map_parts(lambda y: movement.moveaxis(y, -1, axis), results[mode])


def _welch(
    x: Tracer,
    fs: float = 1.0,
    window: Any = "hann",
    nperseg: Any = None,
    noverlap: Any = None,
    nfft: Any = None,
    detrend: Any = "constant",
    *,
    scaling: str = "density",
    axis: int = -1,
) -> tuple[Any, Number]:
    window = _window(window, nperseg, x.shape[axis])
    overlap = len(window) // 2 if noverlap is None else noverlap
    found = _spectrogram(x, fs, window, None, overlap, nfft, detrend, scaling=scaling, axis=axis)
    return found[0], cx.map_parts(lambda power: red.mean(power, -1), found[2])


def _periodogram(
    x: Tracer, fs: float = 1.0, window: Any = "boxcar", *, axis: int = -1, **options: Any
) -> tuple[Any, Number]:
    length = min(x.shape[axis], options.get("nfft") or x.shape[axis])
    x = movement.take_range(x, axis, range(length))
    return _welch(x, fs, window or "boxcar", length, 0, axis=axis, **options)


def _stft(
    x: Tracer,
    fs: float = 1.0,
    window: Any = "hann",
    nperseg: int = 256,
    noverlap: Any = None,
    nfft: Any = None,
    detrend: Any = False,
    *,
    boundary: Any = "zeros",
    padded: bool = True,
    axis: int = -1,
    scaling: str = "spectrum",
) -> tuple[Any, Any, Complex]:
    axis, window = x.axis(axis), _window(window, nperseg, x.shape[axis])
    size, last = len(window), x.ndim - 1
    hop, signal = (
        size - (size // 2 if noverlap is None else noverlap),
        movement.moveaxis(x, axis, -1),
    )
    if boundary is not None:
        if boundary not in _SCIPY_PADDING:
            raise Unsupported(f"has boundary={boundary!r}", f"use {', '.join(_SCIPY_PADDING)}")
        signal = movement.pad(signal, {last: (size // 2, size // 2)}, _SCIPY_PADDING[boundary])
    if padded:
        signal = movement.pad(signal, {last: (0, -(signal.shape[-1] - size) % hop % size)})
    frequencies, spectra = _spectra(signal, fs, window, hop, nfft, detrend, scaling)
    times = ((size / 2 if boundary is None else 0) + hop * np.arange(spectra.shape[-2])) / fs
    return frequencies, times, spectra.map(lambda part: movement.moveaxis(part, -1, axis))


def _hilbert(x: Tracer, N: Any = None, axis: int = -1) -> Complex:
    """Trace the analytic signal, whose spectrum has no negative frequencies."""
    length = N or x.shape[axis]
    gains = fourier.bin_multiplicities(length) / length
    spectrum = fourier.fft(x, length, axis, onesided=True)
    doubled = cx.multiply(spectrum, movement.align(Tracer.constant(gains), axis, x.ndim))
    return fourier.fft(doubled, length, axis, inverse=True)


def _as_strided(x: Tracer, shape: Any, strides: Any, writeable: bool = True) -> Tracer:
    """Trace `as_strided`, on a tensor that lies in row-major order as its `strides` claim."""
    steps = np.asarray(strides) / x.dtype.itemsize
    positions = np.tensordot(steps, np.indices(shape), 1)
    if np.any(steps % 1) or positions.min() < 0 or positions.max() >= x.size:
        raise Unsupported("has strides that leave the array", "take them from `x.strides`")
    return movement.take(x.reshape(-1), positions, 0)


def _cosine_transforms(module: str) -> dict[str, Function]:
    names = ("dct", "dst", "idct", "idst")
    return {name: partial(_cosine_transform, module, name) for name in names}


# NumPy does not hand these over to a tensor, as it does its own functions. They are by module.
UNDISPATCHED: dict[str, dict[str, Function]] = {
    "numpy.lib.stride_tricks": {"as_strided": _as_strided},
    "scipy.fft": TRANSFORMS | _cosine_transforms("scipy.fft"),
    "scipy.fftpack": {
        **{name: TRANSFORMS[name] for name in ("fft", "ifft")},
        **_cosine_transforms("scipy.fftpack"),
    },
    "scipy.ndimage": {"median_filter": _median_filter},
    "scipy.signal": {
        **dict.fromkeys(("convolve", "fftconvolve"), _convolve),
        "hilbert": _hilbert,
        "lfilter": _lfilter,
        "medfilt": lambda volume, kernel_size=3: _median_filter(
            volume, kernel_size, mode="constant"
        ),
        "periodogram": _periodogram,
        "sosfilt": _sosfilt,
        "spectrogram": _spectrogram,
        "stft": _stft,
        "welch": _welch,
    },
}
