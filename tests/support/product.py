"""What the tests of the API and the command line share: small ONNX files, and a way to run it."""

import contextlib
import io
from typing import NamedTuple

import numpy as np
import onnx

from fpgaexpr.cli import main

RNG = np.random.default_rng(0)
WEIGHTS = {
    "w1": RNG.normal(size=(4, 6)),
    "b1": RNG.normal(size=6),
    "w2": RNG.normal(size=(6, 3)),
}
X = RNG.normal(size=(600, 4)).astype(np.float32)


def onnx_model(graph, names=(), **weights):
    """A graph in ONNX's text syntax, with its weights and the names of its first nodes."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> net {graph}')
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    for node, name in zip(model.graph.node, names, strict=False):
        node.name = name
    return model


def mlp(names=("hidden", "relu", "head"), **changed):
    graph = """(float[1, 4] x) => (float[1, 3] y) {
        h = Gemm(x, w1, b1)  r = Relu(h)  y = MatMul(r, w2) }"""
    return onnx_model(graph, names, **WEIGHTS | changed)


def mlp_outputs(x):
    w1, b1, w2 = (np.float64(np.float32(values)) for values in WEIGHTS.values())
    return np.maximum(x @ w1 + b1, 0) @ w2


def saved(model, path):
    onnx.save(model, path)
    return path


class Result(NamedTuple):
    status: int
    out: str
    err: str


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}
