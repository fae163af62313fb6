"""The options of `load` and `trace` that every front end shares."""

import re

import numpy as np
import pytest
from product import WEIGHTS, X, cli, mlp, onnx_model, saved

import fpgaexpr as fx


def two_ports(x, gain):
    return x * gain, x.sum() + gain[0]


EXAMPLE = np.zeros(3), np.ones(3)
ROWS = np.random.default_rng(0).normal(size=(50, 3))


@pytest.mark.parametrize("gain", [2, [1.5, 2, 3]])
def test_a_constant_input_leaves_the_ports(gain):
    program = fx.trace(two_ports, *EXAMPLE, constants={"gain": gain}, outputs=["y1", "y0"])
    design = fx.compile(program, "c", number="float64", samples=ROWS)
    total, scaled = design(ROWS)
    np.testing.assert_allclose(scaled, ROWS * gain)
    np.testing.assert_allclose(total, ROWS.sum(1) + np.ravel(gain)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constants": {"gian": 1}}, "did you mean 'gain'?"),
        ({"constants": {"gain": [1, 2]}}, "has shape (2,), and the input takes (3,)"),
        ({"constants": {"gain": "loud"}}, "must be a number"),
        ({"constants": {"gain": np.nan}}, "must be a number"),
        ({"constants": {"gain": 1, "x": 1}}, "no input"),
        ({"constants": [1]}, "must be a dict"),
        ({"outputs": ["action"]}, "use one of 'y0', 'y1', "),
        ({"outputs": ["y0", "y0"]}, "twice"),
        ({"outputs": []}, "must be a list of names"),
        ({"constants": {"x": 1}, "states": {"x": "y0"}}, "in both"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(fx.Error, match=re.escape(message)):
        fx.trace(two_ports, *EXAMPLE, **options)


def test_an_inner_stage_of_a_formula_file_can_be_kept(tmp_path):
    fx.compile(fx.load(saved(mlp(), tmp_path / "net.onnx")), "formula").write(tmp_path / "text")
    (file,) = (tmp_path / "text").glob("*.fx")
    hidden = fx.load(file, outputs=["hidden_out"])(X)
    np.testing.assert_allclose(hidden, np.maximum(X @ WEIGHTS["w1"] + WEIGHTS["b1"], 0), atol=1e-5)


@pytest.fixture
def open_length(workspace):
    graph = "(float[N, T, 3] x, float[1] gain) => (float y) { y = Mul(x, gain) }"
    np.save("rows.npy", ROWS.reshape(10, 5, 3))
    return saved(onnx_model(graph), workspace / "open.onnx")


def test_an_open_size_comes_from_the_samples_or_the_inputs(open_length):
    program, rows = fx.load(open_length, constants={"gain": 2}), np.load("rows.npy")
    np.testing.assert_allclose(program(rows[:, :2]), rows[:, :2] * 2)
    design = fx.compile(program, "formula", samples="rows.npy")
    np.testing.assert_allclose(design(rows), rows * 2)
    with pytest.raises(fx.Error, match=r"shapes=\{'x': \(1, N, 3\)\}"):
        fx.compile(program, "formula")
    with pytest.raises(fx.Error, match=r"given the shape \(50, 3\).*\n.*--shape x=1,N,3"):
        fx.compile(program, "formula", samples=ROWS)


def test_the_flags_give_a_folder_that_needs_no_model_file(open_length):
    flags = "--constant gain=-2 --keep-output y --target c --number float64 --samples rows.npy"
    assert cli("compile", open_length, *flags.split(), "-o", "out").status == 0
    assert "x: (1, 7, 3)" in cli("inspect", open_length, "--shape", "x=1,7,3").out
    open_length.unlink()
    assert cli("run", "out", "--inputs", "rows.npy", "-o", "y.npy").status == 0
    np.testing.assert_allclose(np.load("y.npy"), np.load("rows.npy") * -2)
    assert "compiled folder" in cli("inspect", "out", "--shape", "x=1,7,3").err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--shape x=1,N,3"),
        ("--shape 1,7,3", "write --shape x=1,10,3"),
        ("--shape x=1,0,3", "1 or more"),
        ("--shape x=1,7,3 --shape x=1,8,3", "twice"),
        ("--shape xx=1,7,3", "did you mean 'x'"),
        ("--constant gain=loud", "cannot read --constant"),
        ("--inputs rows.csv", "rows.csv does not tell it"),
    ],
)
def test_a_bad_flag_is_refused(open_length, flags, message):
    result = cli("inspect", open_length, *flags.split())
    assert result.status == 2 and message in result.err
