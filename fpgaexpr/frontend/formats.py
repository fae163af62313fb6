"""The table of model file formats, each with the front end that reads it."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ..errors import Error
from .options import LoadOptions
from .signatures import identify, is_binary
from .ties import tie_states
from .traced import TracedModel


@dataclass(frozen=True)
class ModelFormat:
    """A kind of model file, and how to read it."""

    name: str
    suffixes: tuple[str, ...]
    load: Callable[[Path, LoadOptions], TracedModel]
    applies: tuple[str, ...] = ()  # the options that `load` applies; `ports` applies the others
    extra: str = ""  # the optional dependency that it needs, which is also the module's name
    runs_code: bool = False  # whether opening a file can run any code, so that it needs `trust`


# Each front end is imported on first use, since its framework may be slow to start, or missing.


def _load_formulas(path: Path, options: LoadOptions) -> TracedModel:
    from . import formula

    return formula.load(path)


def _load_onnx(path: Path, options: LoadOptions) -> TracedModel:
    from . import onnx

    return onnx.load(path, options)


def _load_keras(path: Path, options: LoadOptions) -> TracedModel:
    from .keras.file import load

    return load(path, options)


def _load_tflite(path: Path, options: LoadOptions) -> TracedModel:
    from . import tflite

    return tflite.load(path, options)


def _load_exported(path: Path, options: LoadOptions) -> TracedModel:
    from . import torch

    return torch.load_exported(path, options)


def _load_saved_by_torch(path: Path, options: LoadOptions) -> TracedModel:
    from . import torch

    return torch.load_saved(path, options)


FORMULAS = ModelFormat("formula", (".fx",), _load_formulas)
FORMATS = (
    FORMULAS,
    ModelFormat("ONNX", (".onnx",), _load_onnx, ("shapes", "constants", "outputs")),
    ModelFormat("Keras", (".keras", ".h5", ".hdf5"), _load_keras, ("shapes",), "keras"),
    ModelFormat("TFLite", (".tflite",), _load_tflite, ("shapes", "constants", "outputs", "states")),
    ModelFormat("torch.export", (".pt2",), _load_exported, extra="torch", runs_code=True),
    ModelFormat(
        "TorchScript or torch.save",
        (".pt", ".pth", ".ts", ".jit", ".torchscript"),
        _load_saved_by_torch,
        extra="torch",
        runs_code=True,
    ),
)


def _format_for(suffix: str) -> ModelFormat:
    return next((format for format in FORMATS if suffix.lower() in format.suffixes), FORMULAS)


def _require_readable(path: Path, format: ModelFormat) -> None:
    """Refuse a file that, by its contents, is not in the format that its suffix calls for."""
    kind = identify(path)
    if kind is None:
        if format is FORMULAS and path.suffix.lower() not in format.suffixes and is_binary(path):
            suffixes = ", ".join(format.suffixes[0] for format in FORMATS)
            raise Error(f"{path} is no model that fpgaexpr reads", f"it reads {suffixes}")
    elif not kind.suffix or _format_for(kind.suffix) is not format:
        rename = f"its suffix is wrong: name it {path.stem}{kind.suffix}"
        raise Error(f"{path} is {kind.name}", kind.way_out or rename)


def load_model(path: Path, options: LoadOptions, trust: bool) -> tuple[TracedModel, LoadOptions]:
    """Read a model with the front end for its suffix. Return it, and the options left to apply."""
    format = _format_for(path.suffix)
    _require_readable(path, format)
    if format.runs_code and not trust:
        raise Error(
            f"{path} is a {format.name} file, which can run any code when it is opened",
            help="add --trust, or trust=True, if you know where it comes from; "
            "or use ONNX, or FILE.py:FUNCTION",
        )
    if not os.path.exists(path):
        raise Error(f"{path} does not exist")
    if format.extra and find_spec(format.extra) is None:
        raise Error(
            f"{path} is a {format.name} file, and {format.extra} is not installed",
            help=f"pip install 'fpgaexpr[{format.extra}]'",
        )
    traced, left = format.load(path, options), options.without(format.applies)
    if left.states and "outputs" in format.applies:  # `outputs` may keep a tied output as a port
        return tie_states(traced, options), left.without(["states"])
    return traced, left
