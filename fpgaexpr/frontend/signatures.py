"""Tells what a file is from its contents, so that a refusal can name the format and the way out."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile, ZipFile

_HEAD_BYTES = 512

_FROM_PYTHON = "pass it to fpgaexpr.trace; on the command line, return it from FILE.py:FUNCTION"
_BUILD_IT = f"build the model, load the weights into it, and {_FROM_PYTHON}"
_FROM_TENSORFLOW = "convert it to .tflite with tf.lite.TFLiteConverter, or to ONNX with tf2onnx"
_FROM_LIGHTGBM = "trace the fitted estimator, or convert the file to ONNX with onnxmltools"
_FROM_THE_SOURCE = "export the original model to ONNX instead"


@dataclass(frozen=True)
class FileKind:
    """A format that people keep models in."""

    name: str  # with its article
    way_out: str = ""  # if no front end reads it
    suffix: str = ""  # under which a front end takes it


_KERAS = FileKind("a Keras model", suffix=".keras")
_CHECKPOINT = FileKind("a torch checkpoint", _BUILD_IT, ".pt")
_PICKLE = FileKind(
    "a pickle, as from joblib or torch, which can run any code when it is opened",
    f"if you trust it, load it yourself and {_FROM_PYTHON}",
    ".pt",
)
_SAFETENSORS = FileKind("a safetensors file, which holds weights and no model", _BUILD_IT)
_SAVED_MODEL = FileKind("a TensorFlow SavedModel", _FROM_TENSORFLOW)
_XGBOOST = FileKind(
    "an XGBoost model", f"load it into an XGBClassifier or XGBRegressor, and {_FROM_PYTHON}"
)
_NUMPY = FileKind("a file of NumPy arrays, and no model", "give it as the samples or the inputs")

# By a regular expression that the start of the file matches.
_BY_HEAD = {
    rb"\x89HDF\r\n": FileKind("an HDF5 file, as Keras writes", suffix=".h5"),
    rb".{4}TFL3": FileKind("a TFLite model", suffix=".tflite"),
    rb".{4}ORTM": FileKind("a model in onnxruntime's own format", "use the original .onnx file"),
    rb".{4}ET\d\d": FileKind("an ExecuTorch program", "use the .pt2 file that it was made from"),
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]": FileKind("an ONNX model", "", ".onnx"),
    rb"\x80[\x02-\x05]": _PICKLE,
    rb".{4}\0{4}\{": _SAFETENSORS,
    rb'binf|\{\s*"learner"|\{L.{8}(learner|Config)|\{\s*"Config"': _XGBOOST,
    rb"tree\r?\nversion=": FileKind("a LightGBM model", _FROM_LIGHTGBM),
    rb"CBM1": FileKind("a CatBoost model", "save it with save_model(path, format='onnx')"),
    rb"GGUF": FileKind("a GGUF file", _FROM_THE_SOURCE),
    rb"\x93NUMPY": _NUMPY,
    rb"version https://git-lfs": FileKind("only a Git LFS pointer", "fetch it with git lfs pull"),
    rb"(?i:\s*<(!doctype )?html)": FileKind("a web page", "download the raw file instead"),
}
# By a regular expression that a member of the archive or the folder matches. The first counts.
_BY_MEMBER = {
    r"saved_model\.pb(txt)?": _SAVED_MODEL,
    r"model\.weights\.h5": _KERAS,
    r"(.*/)?(archive_format|serialized_exported_program\.json)": FileKind(
        "a torch.export program", suffix=".pt2"
    ),
    r".*/constants\.pkl": FileKind("a TorchScript module", suffix=".pt"),
    r".*/data\.pkl": _CHECKPOINT,
    r"schema\.json": FileKind("a skops file", f"load it with skops, and {_FROM_PYTHON}"),
    r".*\.safetensors": FileKind("a folder of weights in safetensors files", _BUILD_IT),
}
# These have no signature, or may be compressed.
_BY_SUFFIX = {
    ".ckpt": FileKind("a checkpoint", _BUILD_IT),
    ".joblib": _PICKLE,
    ".mlmodel": FileKind("a Core ML model", _FROM_THE_SOURCE),
    ".npz": _NUMPY,
    ".pb": FileKind("a TensorFlow graph", _FROM_TENSORFLOW),
    ".pickle": _PICKLE,
    ".pkl": _PICKLE,
    ".py": FileKind("a script", "name FILE.py:FUNCTION, which returns (model, example_inputs)"),
    ".safetensors": _SAFETENSORS,
    ".ubj": _XGBOOST,
}


def _head(path: Path) -> bytes:
    """Return the start of a file. A pipe is left alone, since it can be read only once."""
    with suppress(OSError, ValueError):  # the file's own reader will say why it cannot be read
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_HEAD_BYTES)
    return b""


def is_binary(path: Path) -> bool:
    """Return whether a file is no text, not even in UTF-16."""
    head = _head(path)
    return b"\0" in head and not head.startswith((b"\xff\xfe", b"\xfe\xff"))


def identify(path: Path) -> FileKind | None:
    """Return what a file or a folder holds, or None if it is unknown or may be formulas."""
    members, head = [], _head(path)
    with suppress(OSError, BadZipFile, ValueError, NotImplementedError):
        if path.is_dir():
            members = [member.name for member in path.iterdir()]
        elif head.startswith(b"PK"):
            with ZipFile(path) as archive:
                members = archive.namelist()
    if path.is_dir() and any(member.endswith(".fx") for member in members):
        return None
    for pattern, kind in _BY_MEMBER.items():
        if any(re.fullmatch(pattern, member) for member in members):
            if kind is _KERAS and path.is_dir():
                return FileKind("an unzipped Keras model", "save it as one .keras file")
            return kind
    found = (kind for pattern, kind in _BY_HEAD.items() if re.match(pattern, head, re.DOTALL))
    return next(found, _BY_SUFFIX.get(path.suffix.lower()) if head else None)
