"""A log-mel front end and sounds for it, which the tests and the benchmarks share."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

RATE = 16_000


def mel_filters(size: int, bands: int) -> np.ndarray:
    """Return triangular filters of `(bands, size // 2 + 1)`, evenly spaced on the mel scale."""
    edges = np.geomspace(700 + 20, 700 + RATE / 2, bands + 2) - 700
    frequencies = np.fft.rfftfreq(size, 1 / RATE)
    return np.array([np.interp(frequencies, edges[b : b + 3], [0, 1, 0]) for b in range(bands)])


def log_mel(size: int, bands: int, hop: int = 0, floor: float = 1e-6) -> Callable:
    """Return the log-mel spectrum of one frame, or with `hop` of every frame of a clip."""
    window, filters = np.hanning(size), mel_filters(size, bands)

    def front_end(x: np.ndarray) -> np.ndarray:
        frames = sliding_window_view(x, size)[::hop] if hop else x
        return np.log(np.abs(np.fft.rfft(frames * window)) ** 2 @ filters.T + floor)

    return front_end


def tones(count: int, length: int, seed: int, classes: int = 4) -> tuple[np.ndarray, np.ndarray]:
    """Return clips of a tone in noise, at levels over 50 dB, and the class of each tone's pitch."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    pitch = 400 * 1.5 ** (labels + rng.normal(0, 0.25, count))
    phase = 2 * np.pi * (pitch[:, None] * np.arange(length) / RATE + rng.random((count, 1)))
    noise = rng.normal(size=(count, length)) * 10 ** rng.uniform(-3, -0.5, (count, 1))
    return (np.sin(phase) + noise) * 10 ** rng.uniform(-3, -0.5, (count, 1)), labels
