"""A file that cannot be read is refused by the name of its format, with the way out."""

import json
import pickle
import struct
import sys
from pathlib import Path
from zipfile import ZipFile

import joblib
import pytest
from product import cli, mlp, saved

import fpgaexpr as fx

HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()


def holding(data):
    return lambda path: path.write_bytes(data)


def archive(*members):
    def write(path):
        with ZipFile(path, "w") as file:
            for member in members:
                file.writestr(member, "")

    return write


def saved_model(path):
    path.mkdir()
    (path / "saved_model.pb").touch()


@pytest.mark.parametrize(
    ("name", "write", "format", "way_out"),
    [
        ("forest.pkl", holding(pickle.dumps({})), "a pickle", "fpgaexpr.trace"),
        ("forest.onnx", holding(pickle.dumps({})), "a pickle", "fpgaexpr.trace"),
        ("forest.joblib", lambda p: joblib.dump({}, p, compress=3), "joblib", "FILE.py:FUNCTION"),
        ("last.ckpt", archive("last/data.pkl"), "torch checkpoint", "load the weights"),
        ("net.zip", archive("net/data.pkl", "net/constants.pkl"), "TorchScript", "net.pt"),
        ("net.zip", archive("config.json", "model.weights.h5"), "Keras", "net.keras"),
        ("w.pt", holding(struct.pack("<Q", len(HEADER)) + HEADER), "safetensors", "build the"),
        ("export", saved_model, "SavedModel", ".tflite"),
        ("trees.json", holding(b'{"learner":{"attributes":{}}}'), "XGBoost", "XGBClassifier"),
        ("trees.txt", holding(b"tree\nversion=v4\n"), "LightGBM", "ONNX"),
        ("net.bin", holding(b"\x1c\0\0\0TFL3"), "TFLite", "net.tflite"),
        ("net.tflite", lambda path: saved(mlp(), path), "ONNX", "net.onnx"),
        ("net.h5", holding(b"version https://git-lfs.github.com/spec/v1"), "LFS", "git lfs pull"),
        ("net.py", holding(b"import torch"), "a script", "FILE.py:FUNCTION"),
        ("net.engine", holding(b"ptrt\0\0"), "no model", ".onnx, .keras"),
    ],
)
def test_a_refusal_names_the_format_and_the_way_out(tmp_path, name, write, format, way_out):
    write(tmp_path / name)
    with pytest.raises(fx.Error) as refusal:
        fx.load(tmp_path / name, trust=True)
    assert format in refusal.value.message.removeprefix(str(tmp_path / name))
    assert way_out in refusal.value.help


def test_a_missing_extra_is_named(workspace, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", None)
    Path("net.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    assert "pip install 'fpgaexpr[keras]'" in cli("inspect", "net.h5").err
