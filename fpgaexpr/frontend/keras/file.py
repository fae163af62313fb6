"""Opens a `.keras` or `.h5` file without running any of its code.

Keras is given only the weights, and a configuration that `config` has checked. That leaves behind
the assets and the pickles that an archive may carry.
"""

from __future__ import annotations

import json
import shutil
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

import h5py

from ...containers import (
    hdf5_datasets,
    open_zip,
    reporting_damage,
    require_unpacked_size,
    require_written,
)
from ...errors import Error
from ..options import LoadOptions
from ..traced import TracedModel
from . import version2
from .backend import keras
from .config import ConfigChecker
from .graph import first_sentence
from .model import layers_of, trace_saved

_SAVE_AGAIN = "save the model again, as a .keras file, and check that the whole file was copied"
_WEIGHTS = "model.weights.h5"


def load(path: Path, options: LoadOptions) -> TracedModel:
    """Read a saved Keras model and trace it."""
    with TemporaryDirectory(prefix="fpgaexpr-") as folder:
        with reporting_damage(path, "a Keras model", _SAVE_AGAIN):
            # Before version 2.13, Keras wrote HDF5 whatever the suffix.
            read = _read_hdf5 if h5py.is_hdf5(path) else _read_archive
            checker, build = read(path, Path(folder))
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                keras.saving.custom_object_scope(checker.objects),
            ):
                model = build()
        except Exception as error:  # Keras wraps errors, even those of `checker`, in many types
            checker.require_stored_weights()
            raise Error(f"Keras cannot load {path}: {first_sentence(error)}", _SAVE_AGAIN) from None
    if checker.major_version == 2:
        version2.restore_masking(layers_of(model))
    return trace_saved(model, options)


def _count_weights(path: Path, file: Any) -> int:
    """Return how many numbers an HDF5 file of weights holds, or refuse it."""
    datasets = hdf5_datasets(path, file)
    require_unpacked_size(path, sum(data.nbytes for data in datasets.values()), _SAVE_AGAIN)
    for data in datasets.values():
        require_written(path, data, _SAVE_AGAIN)
    return sum(data.size or 0 for data in datasets.values())


def _read_archive(path: Path, folder: Path) -> tuple[ConfigChecker, Callable[[], Any]]:
    """Check a `.keras` archive. Return the checker, and a function that builds the model."""
    copy = folder / "model.keras"
    with open_zip(path, _SAVE_AGAIN) as archive:
        version = json.loads(archive.read("metadata.json"))["keras_version"]
        config, weights = json.loads(archive.read("config.json")), archive.extract(_WEIGHTS, folder)
    with h5py.File(weights) as file:
        checker = ConfigChecker(path, version, _count_weights(path, file))
    with ZipFile(copy, "w") as archive:
        archive.writestr("config.json", json.dumps(checker.clean(config)))
        archive.write(weights, _WEIGHTS)
    return checker, partial(keras.saving.load_model, copy, compile=False)


def _read_hdf5(path: Path, folder: Path) -> tuple[ConfigChecker, Callable[[], Any]]:
    """Check a file in the older format, which is all HDF5, and return as `_read_archive` does."""
    with h5py.File(path, locking=False) as file:
        count, notes = _count_weights(path, file), file.attrs
        if "model_config" not in notes:
            raise Error(
                f"{path} is an HDF5 file that holds no model, as model.save_weights writes",
                help="build the model, load the weights into it, and pass it to fpgaexpr.trace",
            )
        if _text(notes.get("backend", "")) == "theano":
            help = "convert its kernels for TensorFlow, and save it again"
            raise Error(f"{path} was trained on Theano, which flips convolution kernels", help)
        checker = ConfigChecker(path, _text(notes["keras_version"]), count)
        config = checker.clean(json.loads(notes["model_config"]))

    def build() -> Any:
        # Keras's own reader of this format takes any text, such as "dot", for a function's name.
        model = keras.saving.deserialize_keras_object(config)
        model.load_weights(shutil.copyfile(path, folder / "model.h5"))  # it goes by the suffix
        return model

    return checker, build


def _text(attribute: str | bytes) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else attribute
