import json
import subprocess
import sys
from pathlib import Path

import mpmath
import numpy as np
import pytest
from product import WEIGHTS, X, cli, mlp, mlp_outputs, onnx_model, saved

pytestmark = pytest.mark.usefixtures("workspace")
ROOT = Path(__file__).parents[2]

SCRIPT = """
import torch
def build():
    print("loading weights")
    torch.manual_seed(0)
    return torch.nn.Linear(4, 2).eval(), (torch.zeros(1, 4),)
"""


def run(command):
    result = cli(*command.split())
    assert result.status == 0, result.err
    return result.out


def test_each_input_can_have_its_own_range():
    graph = "(float[1, 2] a, float[1, 2] b) => (float[1, 2] y) { y = Add(a, b) }"
    saved(onnx_model(graph), "two.onnx")
    ranges = "--input-range -1 1 --input-range 0 50"
    run(f"compile two.onnx --target c --number int16 {ranges} -o out")
    ports = json.loads(Path("out/manifest.json").read_text())["inputs"]
    limits = [(np.array([p["min"], p["max"]]) - p["zero_point"]) * p["scale"] for p in ports]
    np.testing.assert_allclose(limits, [[-1, 1], [0, 50]], atol=0.01)
    assert cli(*f"compile net.onnx --target c {ranges} -o other".split()).status == 2


def test_help_imports_nothing_slow():
    code = "import sys, fpgaexpr.cli; fpgaexpr.cli.parser(); assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_an_onnx_file_needs_no_torch(workspace):
    code = (
        "import sys, fpgaexpr as fx;"
        "fx.compile(fx.load(sys.argv[1]), 'c', number='int8', input_range=(0, 1)).report();"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, workspace / "net.onnx"], cwd=ROOT, check=True)


def test_inspect_shows_layers_and_work():
    out = run("inspect net.onnx --precision")
    assert all(word in out for word in ("hidden", "head", "42 multiply-accumulates", "bfloat16"))


def test_run_writes_one_plain_line_a_sample():
    np.savetxt("x.csv", X[:3], delimiter=",", header="a,b,c,d", comments="")
    run("run net.onnx --inputs x.csv -o y.csv")
    assert " " not in Path("y.csv").read_text()
    np.testing.assert_allclose(np.loadtxt("y.csv", delimiter=","), mlp_outputs(X[:3]), rtol=1e-12)


def test_several_inputs_and_outputs_go_by_name():
    graph = "(float[1, 4] a, float[1, 4] b) => (float[1, 4] s, float[1, 4] d) "
    saved(onnx_model(graph + "{ s = Add(a, b)  d = Sub(a, b) }"), "two.onnx")
    np.savez("x.npz", b=X[:5], a=X[5:10])
    run("compile two.onnx --target c --samples x.npz -o out")
    run("run out --inputs x.npz -o y.npz")
    with np.load("y.npz") as results:
        np.testing.assert_array_equal(results["d"], X[5:10] - X[:5])


def test_a_wide_float_writes_every_digit():
    saved(onnx_model("(float[1] x) => (float[1] y) { y = Sigmoid(x) }"), "sigmoid.onnx")
    Path("x.csv").write_text("0.5\n")
    run("compile sigmoid.onnx --target c --number float128 -o out")
    run("run out --inputs x.csv -o y.csv")
    with mpmath.workdps(50):
        assert abs(mpmath.mpf(Path("y.csv").read_text()) - mpmath.sigmoid(0.5)) < 1e-32


def test_a_script_and_an_exported_program_are_the_same_model():
    import torch

    Path("model.py").write_text(SCRIPT)
    scope = {}
    exec(SCRIPT, scope)
    torch.export.save(torch.export.export(*scope["build"]()), "model.pt2")
    assert "loading" not in run("diff model.py:build model.pt2 --trust --inputs x.npy")


def test_diff_lists_changed_decisions_and_the_layer():
    saved(mlp(w2=WEIGHTS["w2"][:, ::-1]), "other.onnx")
    status, out, _ = cli("diff", "net.onnx", "other.onnx", "--inputs", "x.npy")
    assert status == 1
    assert "first layer that differs: layer 'head'" in out


def test_lanes_and_labels_reach_the_design():
    np.savetxt("labels.csv", mlp_outputs(X).argmax(1), fmt="%d")
    out = run(
        "compile net.onnx --target verilog --samples x.npy --labels labels.csv --max-drop 2 "
        "--lanes hidden:o=3,i=2 -o out"
    )
    assert "Accuracy of the float model" in out
    stages = json.loads(Path("out/manifest.json").read_text())["stages"]
    assert stages["hidden_out"]["multipliers"] == 6


def test_microcontroller_code_is_verified_in_the_emulator(need):
    need("arm-none-eabi-gcc")
    run("compile net.onnx --target c --number int8 --cpu cortex-m4 --samples x.npy -o out")
    report = json.loads(run("verify out --json"))
    assert report["cycles"] >= report["instructions"] > 42
    assert {"hidden", "head"} <= {layer["layer"] for layer in report["layers"]}

    source = Path("out/model.c")
    only_on_arm = "\n#ifdef __arm__\n#error\n#endif\n"
    source.write_text(source.read_text() + only_on_arm)
    assert cli("verify", "out").status == 1


def test_doctor_fetches_nothing(monkeypatch, workspace):
    monkeypatch.setenv("FPGAEXPR_CACHE", "cache")
    monkeypatch.setenv("PATH", "")
    assert "missing: fetched on first need" in run("doctor")
    assert not Path("cache").exists()
