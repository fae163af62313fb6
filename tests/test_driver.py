from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from product import X, cli

import fpgaexpr as fx


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("verilog", {"board": "ulx3s-25f"}),
        ("verilog", {"board": "tang-nano-20k", "number": "float32"}),
        ("verilog", {"board": "icebreaker", "interval": 30}),
        ("hls", {"board": "pynq-z2", "interval": 40}),
    ],
)
def test_a_compile_for_a_board_schedules_its_final_design_once(
    workspace, monkeypatch, target, options
):
    module, plans, printed = import_module(f"fpgaexpr.targets.{target}.target"), [], []
    steps = module.TARGET

    def schedule(lowered, request, mode):
        plans.append((lowered, mode.interval, steps.schedule(lowered, request, mode)))
        return plans[-1][-1]

    def emit(plan, *rest):
        printed.append(plan)
        return steps.emit(plan, *rest)

    monkeypatch.setattr(module, "TARGET", replace(steps, schedule=schedule, emit=emit))
    design = fx.compile(fx.load("net.onnx"), target, samples=X, keep_weights=True, **options)
    design.write("out")
    final = design.compiled.lowered, design.compiled.fitted_interval
    assert len(printed) == 1
    assert [plan for *made_for, plan in plans if tuple(made_for) == final] == printed
    assert design.compiled.request.interval == options.get("interval")  # never a result

    fx.Design.read("out").write("again")
    for name in (*design.manifest["sources"], "manifest.json"):
        assert Path("again", name).read_text() == Path("out", name).read_text()


def test_a_dump_has_the_program_after_each_phase(workspace):
    command = "compile net.onnx --target c --number int8 --samples x.npy -o out --dump phases"
    assert cli(*command.split()).status == 0
    dumps = sorted(Path("phases").glob("*.txt"))
    phases = [path.stem.split("_", 1)[1] for path in dumps]
    assert phases[0] == "traced"
    assert phases.index("fuse") < phases.index("quantised") < phases.index("channels_last")
    assert ": real[" in dumps[0].read_text()
    assert ": real[" not in dumps[-1].read_text()


def test_a_dump_is_written_when_the_compile_fails_and_never_over_other_files(workspace):
    command = "compile net.onnx --target c --ram 1 -o out --dump"
    assert cli(*command.split(), "phases").status == 1
    assert list(Path("phases").glob("*_traced.txt"))
    assert "did not write it" in cli(*command.split(), ".").err
    assert "the same folder" in cli(*command.split(), "out").err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"interval": True}, "interval is True, and must be a whole number, 1 or more"),
        ({"agreement": float("nan")}, "agreement is nan, and must be a share above 0"),
        ({"tolerance": float("inf")}, "must be an absolute error above 0"),
        ({"name": "net\n"}, "must be up to 48 letters"),
        ({"dsp": (18,)}, "the widths of a multiplier's two ports"),
        ({"lanes": {"fc": {"i": 0}}}, "of the form {layer: {axis: lanes}}"),
        ({"number": "int7"}, "one of fixed, int8"),
        ({"keep_weights": 1}, "True or False"),
    ],
)
def test_a_wrong_option_says_what_it_must_be(workspace, options, message):
    with pytest.raises(fx.Error) as refusal:
        fx.compile(fx.load("net.onnx"), "verilog", samples=X, **options)
    assert message in refusal.value.message


def test_options_may_be_numpy_numbers(workspace):
    options = {"interval": np.int64(20), "dsp": [np.int32(18), 25], "tolerance": np.float32(0.5)}
    request = fx.compile(fx.load("net.onnx"), "verilog", samples=X, **options).compiled.request
    assert (request.interval, request.dsp, request.tolerance) == (20, (25, 18), 0.5)
