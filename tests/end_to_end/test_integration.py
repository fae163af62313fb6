"""The output folder in the hands of whoever integrates it: its names, its header and its README."""

import os
import re
import shutil
import subprocess
from collections import OrderedDict

import numpy as np
import onnxruntime
import pytest
import torch
from board_bench import own_board, written
from c_programs import STRICT
from product import X, mlp, onnx_model, saved
from torch import nn

import fpgaexpr as fx
from fpgaexpr.toolchain import tools

pytestmark = pytest.mark.filterwarnings("ignore::fpgaexpr.Notice")


def sh(*command, cwd, **options):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_c(folder, source, need):
    (folder / "main.c").write_text('#include <stdio.h>\n#include "model_scale.h"\n' + source)
    sh(need("cc"), *STRICT, "main.c", "model.c", cwd=folder)
    return sh("./a.out", cwd=folder)


def with_named_ports(tmp_path, first, second, result):
    graph = f"""(float[1, 3] {first}, float[1, 2, 2] {second}) => (float[1, 3] {result}) {{
        mean = ReduceMean({second}) sum = Add({first}, mean) axes = Constant<value_ints = [0]>()
        {result} = Squeeze(sum, axes) }}"""
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(300, 3)) * [1, 30, 900], rng.normal(size=(300, 2, 2))
    return fx.load(saved(onnx_model(graph), tmp_path / "net.onnx")), samples


def test_the_header_has_each_ports_figures_under_the_models_names(tmp_path, need):
    program, samples = with_named_ports(tmp_path, "sensors", "extra", "scores")
    design = fx.compile(program, "c", number="int8", samples=samples)
    design.write(tmp_path / "out")
    source = """int main(void) {
        const double scales[] = MODEL_SENSORS_SCALES;
        const int shape[MODEL_EXTRA_RANK] = MODEL_EXTRA_SHAPE;
        for (int i = 0; i < MODEL_SENSORS_COUNT; i++)
            printf("%.17g ", scales[i / MODEL_SENSORS_SCALES_STRIDE % MODEL_SENSORS_SCALES_LENGTH]);
        printf("%.17g %d %d", MODEL_SCORES_SCALE, MODEL_SCORES_ZERO_POINT, shape[2]);
        return 0;
    }"""
    (sensors, _), (scores,) = design.manifest["inputs"], design.manifest["outputs"]
    expected = [*np.ravel(sensors["scale"]), scores["scale"], scores["zero_point"], 2]
    assert list(map(float, run_c(tmp_path / "out", source, need).split())) == expected


def test_ports_that_are_numbered_from_one_cannot_be_mixed_up(tmp_path, need):
    program, samples = with_named_ports(tmp_path, "input1", "input2", "y")
    design = fx.compile(program, "c", number="int8", samples=samples)
    design.write(tmp_path / "out")
    source = """
        #ifdef MODEL_INPUT1_SCALE
        #error "this could be either port"
        #endif
        int main(void) {
            printf("%d %d ", MODEL_PORT_INPUT1_COUNT, MODEL_PORT_INPUT2_COUNT);
            printf("%d", MODEL_PORT_INPUT2_MAX);
            return 0;
        }"""
    assert run_c(tmp_path / "out", source, need) == f"3 4 {design.manifest['inputs'][1]['max']}"


@pytest.mark.parametrize("interval", [1, 6])
def test_the_readme_tables_match_the_core_whatever_its_inputs_are_called(tmp_path, need, interval):
    program, samples = with_named_ports(tmp_path, "frame_error_rate", "tlast", "y")
    design = fx.compile(program, "verilog", samples=samples, interval=interval, keep_weights=True)
    design.write(folder := tmp_path / "out")
    sources = [*design.manifest["sources"], "axi_lite/model_axi_lite.v"]
    sh(need("iverilog"), "-s", "model_axi_lite", *sources, cwd=folder)

    readme, top = ((folder / name).read_text() for name in ("README.md", "rtl/model_core.v"))
    declared = re.findall(r"(?m)^  (input|output) +wire (?:\[(\d+):0\] )?(\w+)", top)
    assert len(declared) >= 10
    for direction, high, name in declared:
        assert f"| `{name}` | {direction} | {int(high or 0) + 1} |" in readme
    fields = re.findall(r"\| `frame_error_rate` \| `s_axis_tdata\[(\d+):(\d+)\]`", readme)
    bits = design.manifest["s_axis"]["tensors"][0]["bits"]
    assert sum(int(high) - int(low) + 1 for high, low in fields) == sum(bits)


@pytest.mark.parametrize(
    ("target", "board", "goal"),
    [
        ("c", None, "test"),
        ("c", "microbit", "-Cfirmware"),
        ("hls", None, "test"),
        ("verilog", None, "lint"),
    ],
)
def test_a_design_may_be_called_makefile(tmp_path, need, target, board, goal):
    board and need("arm-none-eabi-gcc")
    folder = tmp_path / "out"
    written(folder, board, target=target, name="Makefile")
    for path in folder.glob("Makefile.*"):  # make rebuilds a makefile from a newer source
        os.utime(path, (2**31, 2**31))
    before = (folder / "Makefile").read_bytes()
    environment = tools.find("verilator").env if target == "verilog" else None
    sh(need("make"), goal, cwd=folder, env=environment)
    assert (folder / "Makefile").read_bytes() == before


def test_cmake_builds_a_design_that_is_called_makefile(tmp_path, need):
    written(tmp_path / "out", None, target="c", name="Makefile")
    sh(need("cmake"), "-G", "Unix Makefiles", "-S", "out", "-B", "build", cwd=tmp_path)
    sh(need("cmake"), "--build", "build", cwd=tmp_path)
    assert list((tmp_path / "build").glob("lib*.a"))


def test_make_finds_the_verilator_that_was_fetched(tmp_path, need):
    written(tmp_path / "out", None, target="verilog")
    fetched = tmp_path / "my cache/tools/verilator"
    (fetched / "bin").mkdir(parents=True)
    (fetched / "bin/verilator").write_text("#!/bin/sh\necho the fetched one\n")
    (fetched / "bin/verilator").chmod(0o755)
    (fetched / "complete").touch()
    environment = os.environ | {tools.CACHE: str(tmp_path / "my cache")}
    assert "the fetched one" in sh(
        need("make"), "-s", "lint", cwd=tmp_path / "out", env=environment
    )


@pytest.mark.parametrize(
    ("target", "number"),
    [("c", "int8"), ("hls", "int8"), ("verilog", "int8"), ("verilog", "float32")],
)
def test_identifiers_stay_short(target, number):
    layers = [nn.Linear(6, 5), nn.GELU(), nn.Linear(5, 3), nn.Softmax(1)]
    named = OrderedDict((f"{'feature_extractor_' * 12}{n}", x) for n, x in enumerate(layers))
    x = torch.randn(100, 6)
    program = fx.trace(nn.Sequential(named).eval(), x[:1])
    options = {} if target == "c" else {"interval": 400}
    design = fx.compile(program, target, number=number, samples=x, **options)
    for name in design.manifest["sources"]:
        code = re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", design.emitted.files[name])
        assert max(map(len, re.findall(r"\b[A-Za-z_]\w*", code))) <= 100


def test_arms_compiler_is_told_its_own_option(tmp_path, need):
    written(tmp_path / "out", None, target="c", number="float32")
    command = [need("clang"), "-ffinite-math-only", "-D__ARMCC_VERSION=6220000", "-c", "model.c"]
    result = subprocess.run(command, cwd=tmp_path / "out", capture_output=True, text=True)
    assert "-ffp-mode=full" in result.stderr and "-fno-fast-math" not in result.stderr


@pytest.mark.parametrize("number", ["int8", "float32"])
def test_the_arduino_library_passes_its_self_test_on_an_uno(tmp_path, need, number):
    (tmp_path / "libraries").mkdir()
    written(tmp_path / "libraries/model", None, target="c", number=number, cpu="avr")
    shutil.move(tmp_path / "libraries/model.onnx", tmp_path)
    for folder in ("sketch", "build"):
        (tmp_path / folder).mkdir()
    (tmp_path / "sketch/sketch.ino").write_text("""
        #include <avr/sleep.h>
        #include <model.h>
        void setup() {
            Serial.begin(115200);
            Serial.print("wrong=");
            Serial.println(model_self_test());
            Serial.flush();
            cli();
            sleep_mode();
        }
        void loop() {}
    """)
    sh(
        need("arduino-builder"),
        *("-hardware", "/usr/share/arduino/hardware", "-hardware", "/usr/share/arduino-builder"),
        *("-tools", "/usr/bin", "-libraries", tmp_path / "libraries", "-fqbn", "arduino:avr:uno"),
        # Debian's core uses a macro that its own avr-gcc defines only for C.
        *("-prefs", "compiler.cpp.extra_flags=-DDECIMAL_DIG=__DECIMAL_DIG__"),
        *("-build-path", tmp_path / "build", "sketch/sketch.ino"),
        cwd=tmp_path,
    )
    simulate = f"{need('simavr')} -m atmega328p -f 16000000 build/sketch.ino.elf 2>&1"
    assert re.search(r"wrong=0\b", sh("sh", "-c", simulate, cwd=tmp_path, timeout=120))


def test_a_quantised_input_takes_onnxruntimes_level_at_every_pixel_value(tmp_path, need):
    graph = """(float[1, 256] x) => (float[1, 256] y) <uint8 zero = {0}> {
        q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale, zero) }"""
    path = saved(onnx_model(graph, scale=np.array(2 / 255)), tmp_path / "net.onnx")
    x = np.arange(256, dtype=np.float32)[None] / np.float32(255)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    design = fx.compile(program := fx.load(path), "c", number="int8")
    for run in (program, design, design.simulate):
        np.testing.assert_allclose(run(x), expected, atol=1e-6)
    design.write(tmp_path / "out")
    source = """int main(void) {
        float x[256], y[256];
        model_input_t input[256];
        model_output_t output[256];
        for (int i = 0; i < 256; i++) x[i] = (float)i / 255;
        model_scale_input(x, input), model_run(input, output), model_unscale_output(output, y);
        for (int i = 0; i < 256; i++) printf("%.9g ", y[i]);
        if (sizeof MODEL_X_SCALE != sizeof(float) || MODEL_X_SCALE != (float)(2.0 / 255)) return 1;
        return 0;
    }"""
    found = np.array(run_c(tmp_path / "out", source, need).split(), float)
    np.testing.assert_allclose(found, expected[0], atol=1e-6)


def test_explore_starts_again_after_its_board_file_is_edited(tmp_path):
    program = fx.load(saved(mlp(), tmp_path / "net.onnx"))

    def explored(flash_bytes):
        board = own_board(tmp_path / "mine.toml", "arduino-uno", flash_bytes=flash_bytes)
        return fx.explore(program, "c", tmp_path / "out", board=board, number="int8", samples=X)[0]

    assert explored(1100).refusal and not explored(32000).refusal
