import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from product import X, mlp, mlp_outputs, onnx_model, saved
from torch import nn

import fpgaexpr as fx
from fpgaexpr.frontend.traced import ReferenceUnavailable

pytestmark = pytest.mark.usefixtures("workspace")


def test_a_leading_axis_of_length_one_grows():
    program = fx.load("net.onnx")
    np.testing.assert_allclose(program(X), mlp_outputs(X), rtol=1e-12)
    assert program(X[:1]).shape == (1, 3)
    assert program(torch.tensor(X[:5], requires_grad=True)).shape == (5, 3)


def test_a_leading_axis_is_added_where_there_is_none():
    program = fx.trace(lambda x: (2 * x, x.sum()), X[0])
    assert [y.shape for y in program(X[0])] == [(4,), ()]
    assert [y.shape for y in program(X[:4])] == [(4, 4), (4,)]


def test_several_inputs_and_outputs_keep_their_order_and_integers():
    class Net(nn.Module):
        def forward(self, a, b):
            return a - 2 * b, (a * b).argmax(1)

    a, b = torch.tensor(X[:300]), torch.tensor(X[300:])
    design = fx.compile(fx.trace(Net().eval(), a[:1], b[:1]), "c", samples=(a, b))
    for difference, index in (design(a, b), design.simulate(a, b)):
        np.testing.assert_array_equal(difference, a - 2 * b)
        np.testing.assert_array_equal(index, (a * b).argmax(1).numpy(), strict=True)
    with pytest.raises(fx.Error, match="different numbers of rows"):
        design(a, b[:7])
    with pytest.raises(fx.Error, match="has 2 input"):
        design(a)


def test_integer_inputs_round_and_clamp_as_the_manifest_says():
    design = fx.compile(fx.load("net.onnx"), "c", number="int8", input_range=(-3, 3))
    (port,) = design.manifest["inputs"]
    x = np.concatenate([X[:20], 50 * X[:20], np.full((1, 4), np.inf)])
    stored = np.clip(np.rint(x / port["scale"]) + port["zero_point"], port["min"], port["max"])
    np.testing.assert_array_equal(design(x), design((stored - port["zero_point"]) * port["scale"]))
    with pytest.raises(fx.Error, match="NaN at row 0, element 1"):
        design([[0, np.nan, 0, 0]])


def test_floats_carry_nan_and_infinity_through():
    design = fx.compile(fx.load("net.onnx"), "c")
    x = np.array([[np.nan, 0, 0, 0], [np.inf, 0, 0, 0], [1e-42, -0.0, 1e39, 0]])
    assert np.isnan(design(x)[0]).all()
    assert design.verify(x).exact


def test_a_design_that_was_read_computes_and_writes_the_same(workspace):
    design = fx.compile(fx.load("net.onnx"), "c", number="int16", samples="x.npy", name="net")
    design.write("a")
    read = fx.Design.read("a")
    np.testing.assert_array_equal(read(X), design(X))
    read.write("b")
    assert (workspace / "a/net.c").read_text() == (workspace / "b/net.c").read_text()
    assert json.loads((workspace / "b/manifest.json").read_text())["top"] == "net_run"


def test_retarget_keeps_the_arithmetic_and_takes_the_targets_options():
    design = fx.compile(fx.load("net.onnx"), "c", number="int8", samples=X, cpu="cortex-m0")
    folded = design.retarget("verilog", interval=12)
    assert 1 < folded.manifest["interval"] <= 12
    np.testing.assert_array_equal(folded(X), design(X))
    assert design.retarget("c", name="other").manifest["cpu"] == "cortex-m0"
    with pytest.raises(fx.Error, match="keeps the arithmetic"):
        design.retarget("c", number="float32")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "a target is needed"),
        ({"target": "c", "tolerence": 1}, "did you mean 'tolerance'"),
        ({"target": "c", "ram": 1.5}, "a whole number"),
        ({"target": "c", "input_range": 3}, "low, high"),
        ({"target": "c", "input_range": ([0] * 3, 1)}, "does not broadcast"),
        ({"target": "c", "samples": [[1, 2], [3]]}, "no array of numbers"),
    ],
)
def test_options_are_checked(options, message):
    with pytest.raises(fx.Error, match=message):
        fx.compile(fx.load("net.onnx"), **options)


def test_a_trace_that_differs_from_its_source_is_refused():
    wrong = fx.load(saved(mlp(b1=np.zeros(6)), "other.onnx")).traced
    program = fx.Program(replace(wrong, reference=fx.load("net.onnx").traced.reference))
    with pytest.raises(fx.VerificationError, match="differs from the source model"):
        fx.compile(program, "c")


def test_a_source_that_cannot_run_is_reported_as_unchecked():
    def reference(inputs):
        raise ReferenceUnavailable("no runtime")

    program = fx.Program(replace(fx.load("net.onnx").traced, reference=reference))
    assert "Warning: The trace was not checked against the source model: no runtime" in repr(
        fx.compile(program, "c")
    )


def test_parallel_branches_share_a_level():
    graph = """(float[1, 4] x) => (float[1, 4] y, float[1, 4] z) {
        y = MatMul(x, a)  z = MatMul(x, b) }"""
    program = fx.load(saved(onnx_model(graph, a=X[:4], b=X[4:8]), "fork.onnx"))
    assert (len(program.graph()), program.graph().number_of_edges()) == (2, 0)
    assert "2 stages in 1 levels, 32 multiply-accumulates" in repr(program)
