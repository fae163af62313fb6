"""Damages TFLite files at random. Each must load, or be refused with an `Error`, at once.

`python -m fuzz.tflite_files FIRST_SEED COUNT` runs it for longer than the tests do.
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import fpgaexpr as fx

from . import tflite_models

_EDGES = (0, 1, -1, -2, 2, 3, 255, 1 << 16, 1 << 24, (1 << 31) - 1, -(1 << 31))  # as 32-bit words
_SLOW_SECONDS = 5


def sound_files():
    return [
        graph.content()
        for graph in (
            tflite_models.classifier(),
            tflite_models.classifier("float32"),
            tflite_models.streaming(),
            tflite_models.lstm("int8", extras=["projection"]),
        )
    ]


def damage(content, rng):
    """Return a file that is cut short, or in which a few bytes or words have changed."""
    way = rng.integers(8)
    if way == 0:
        return content[: rng.integers(len(content))]
    data = np.frombuffer(content, np.uint8).copy()
    words = data[: len(data) // 4 * 4].view("<i4")
    for _ in range(rng.integers(1, 4)):
        if way < 3:
            data[rng.integers(len(data))] = rng.integers(256)
        elif way < 5:
            words[rng.integers(len(words))] = rng.choice(_EDGES)
        else:  # small numbers are indices, sizes and options, so the file stays readable
            words[rng.choice(np.flatnonzero((words >= 0) & (words < 40)))] = rng.integers(-2, 40)
    return data.tobytes()


def is_refused(content, path):
    """Load a file, and return whether it was refused. Any exception but an `Error` escapes."""
    path.write_bytes(content)
    try:
        with warnings.catch_warnings(action="ignore", category=fx.Notice):
            repr(fx.load(path))
    except fx.Error:
        return True
    return False


def fuzz(seeds):
    """Yield each seed whose damaged file raised anything but an `Error`, or was slow, and why."""
    files = sound_files()
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            start, content = time.process_time(), files[seed % len(files)]
            try:
                is_refused(damage(content, np.random.default_rng(seed)), Path(folder, "a.tflite"))
            except Exception as error:
                yield seed, repr(error)
            if time.process_time() - start > _SLOW_SECONDS:
                yield seed, "slow"


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    faults = [f"seed {seed}: {why}" for seed, why in fuzz(range(first, first + count))]
    print(*faults, f"{len(faults)} of {count:,} files failed", sep="\n")
    sys.exit(bool(faults))
