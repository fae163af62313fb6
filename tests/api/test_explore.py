import json
import shlex
from pathlib import Path

import pytest
import torch
from product import X, cli

import fpgaexpr as fx
from fpgaexpr.api import explore

pytestmark = pytest.mark.usefixtures("workspace")
SWEEP = {"samples": X, "number": ["int8", "int16"], "tolerance": [1, 0.005]}


def test_each_points_command_gives_its_design():
    command = "explore net.onnx --target verilog --samples x.npy --number int8 --interval 6 24"
    status, out, _ = cli(*command.split(), "-o", "sweep")
    points = json.loads(Path("sweep/points.json").read_text())["points"]
    assert (status, len(points)) == (0, 2)
    for point in points:
        assert point["command"] in out
        assert point["command"] in Path("sweep/report.html").read_text()
        assert cli(*shlex.split(point["command"])[1:]).status == 0
        manifest = json.loads(Path("DIR/manifest.json").read_text())
        assert manifest["estimated_lut"] == point["figures"]["estimated_lut"]


def test_a_point_that_another_beats_is_off_the_front():
    figures = [(100, 10), (200, 5), (200, 10), (100, 10)]
    points = [explore.Point({}, "", {"estimated_lut": a, "interval": b}) for a, b in figures]
    assert [point.best for point in explore._ranked(points)] == [True, True, False, True]


def test_an_interrupted_sweep_resumes_unless_the_data_changed(monkeypatch):
    evaluate, calls = explore._evaluate, []

    def interrupted_once(*args):
        calls.append(args)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return evaluate(*args)

    monkeypatch.setattr(explore, "_evaluate", interrupted_once)
    program = fx.load("net.onnx")
    with pytest.raises(KeyboardInterrupt):
        fx.explore(program, "c", "sweep", **SWEEP)
    points = fx.explore(program, "c", "sweep", **SWEEP)
    assert len(calls) == 3 + 2
    assert [point.refusal is None for point in points] == [True, False, True, True]
    fx.explore(program, "c", "sweep", **SWEEP | {"samples": 2 * X})
    assert len(calls) == 3 + 2 + 4


def test_a_dask_cluster_gives_the_same_points():
    from distributed import Client, LocalCluster

    program = fx.load("net.onnx")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster,
        Client(cluster) as client,
    ):
        spread = fx.explore(program, "c", "dask", executor=client.get_executor(), **SWEEP)
    assert spread == fx.explore(program, "c", "here", **SWEEP)


def test_a_microcontrollers_speed_is_emulated(need):
    need("arm-none-eabi-gcc")
    sweep = {"number": ["int8", "float32"], "cpu": "cortex-m0", "samples": "x.npy"}
    integer, soft_float = fx.explore(fx.load("net.onnx"), "c", "sweep", **sweep)
    assert 24 + 18 < integer.figures["cycles"] < soft_float.figures["cycles"] / 3
    assert "cycles (estimated)" in Path("sweep/report.html").read_text()


def test_formulas_trade_length_for_error():
    single, double = fx.explore(fx.load("net.onnx"), "formula", "sweep")
    assert single.figures["characters"] < double.figures["characters"]
    assert single.figures["max_error"] > 1000 * double.figures["max_error"]


def test_a_stateful_sweep_costs_one_step():
    torch.manual_seed(0)
    sequences = torch.randn(40, 9, 2)
    program = fx.trace(torch.nn.RNN(2, 3, batch_first=True).eval(), sequences[:1])
    sweep = {"samples": sequences, "number": "int16"}
    (step,) = fx.explore(program, "c", "step", stateful=True, **sweep)
    (whole,) = fx.explore(program, "c", "whole", **sweep)
    assert step.figures["ram_bytes"] < whole.figures["ram_bytes"]
    assert 0 < step.figures["max_error"] < 0.01
    assert "--stateful" in step.command


def test_a_board_implies_the_target():
    command = "explore net.onnx --board microbit --samples x.npy --number int8 -o sweep"
    status, out, _ = cli(*command.split())
    assert status == 0
    assert "--target c" in out
    assert "--board microbit" in out
