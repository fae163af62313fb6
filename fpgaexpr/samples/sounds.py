"""Samples as a WAV file, or a folder of them."""

from __future__ import annotations

import math
import struct
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..errors import Error, Notice
from ..ir import Array, Shape
from .images import find_files, find_images

_SUFFIXES = {".wav", ".wave"}
_OTHER_SUFFIXES = {".aif", ".aiff", ".flac", ".m4a", ".mp3", ".ogg", ".opus"}
_CONVERT = "save it as a PCM or a float WAV file"


def holds_sounds(path: Path) -> bool:
    """Return whether a path is a file of sound, or a folder that has some and no images."""
    if path.is_dir():
        return bool(find_files(path, _SUFFIXES | _OTHER_SUFFIXES)) and not find_images(path)
    return path.suffix.lower() in _SUFFIXES | _OTHER_SUFFIXES


def read_sounds(path: Path, inputs: Mapping[str, Shape]) -> Array:
    """Cut each recording into consecutive rows of the input's shape, with full scale as 1.

    What is left at the end of a recording is dropped. A model does not say what sample rate it was
    trained for, so a notice shows the one that was read.
    """
    if len(inputs) > 1:
        raise Error(
            f"{path} holds sound, and the model has {len(inputs)} inputs",
            help="save an .npz file with one array for each input",
        )
    (shape,) = inputs.values()
    files = find_files(path, _SUFFIXES | _OTHER_SUFFIXES) if path.is_dir() else [path]
    first_at: dict[int, Path] = {}  # for each sample rate
    parts, length = [], 0
    for file in files:
        rate, signal = _read_wav(file)
        first_at.setdefault(rate, file)
        if len(first_at) > 1:
            found = " and ".join(f"{name} is at {hertz:,} Hz" for hertz, name in first_at.items())
            raise Error(found, help="resample every file to the rate that the model was trained on")
        parts.append(_cut_into_rows(file, signal, shape))
        length += len(signal)
    rows = np.concatenate(parts)
    warnings.warn(
        f"{path} is read as {len(rows):,} rows from {length / rate:,.1f} s at {rate:,} Hz, "
        "with full scale as 1; the model must have been trained at that rate and scale",
        Notice,
        stacklevel=2,
    )
    return rows


def _read_wav(path: Path) -> tuple[int, Array]:
    """Return a file's sample rate, and its signal as `(samples, channels)` from -1 to 1."""
    from scipy.io import wavfile

    if path.suffix.lower() not in _SUFFIXES:
        raise Error(f"{path} is sound in a format that cannot be read", _CONVERT)
    try:
        with warnings.catch_warnings(action="ignore"):  # about chunks of metadata
            warnings.filterwarnings("error", "Reached EOF prematurely")
            rate, stored = wavfile.read(path)
    except (ValueError, ArithmeticError, NameError, TypeError, struct.error, Warning) as error:
        raise Error(f"{path} is damaged, or is no plain WAV file: {error}", _CONVERT) from None
    if rate < 1:
        raise Error(f"{path} is damaged: its sample rate is {rate}", _CONVERT)
    # Any width is left-justified in its type, and only 8 bits or fewer are unsigned.
    full_scale = 1.0 if stored.dtype.kind == "f" else 2.0 ** (8 * stored.itemsize - 1)
    signal = stored / full_scale - (1 if stored.dtype.kind == "u" else 0)
    return rate, signal[:, None] if signal.ndim == 1 else signal


def _cut_into_rows(path: Path, signal: Array, shape: Shape) -> Array:
    """Return a signal as rows of this shape, whose channels may come first or last."""
    channels, sizes = signal.shape[1], [n for n in shape if n > 1]
    length = math.prod(shape) // channels
    layouts = [[n for n in pair if n > 1] for pair in ((length, channels), (channels, length))]
    if sizes not in layouts or not length:
        raise Error(
            f"{path} has {channels} channel{'s' if channels > 1 else ''}, "
            f"and the model takes {shape}",
            help="mix or split the channels as you did for training, or save the rows as .npy",
        )
    if length == channels > 1:
        raise Error(
            f"either axis of {shape} could be the {channels} channels of {path}",
            help="save the rows as .npy",
        )
    if len(signal) < length:
        raise Error(
            f"{path} has {len(signal):,} samples, and the model takes {length:,} at a time",
            help="pad short recordings as you did for training, or leave them out",
        )
    rows = signal[: len(signal) // length * length].reshape(-1, length, channels)
    return (rows if sizes == layouts[0] else rows.swapaxes(1, 2)).reshape(-1, *shape)
