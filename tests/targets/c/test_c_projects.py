"""The folder as a user meets it: its Makefile, its CMake library, its helpers, and damage to it."""

import re
import subprocess

import numpy as np
import pytest
import torch
from c_programs import STRICT, gathering, recurrent

import fpgaexpr as fx
from fpgaexpr.ir import Type
from fuzz import networks


def sh(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def compiled(name, **options):
    module, examples = networks.NETWORKS[name]()
    samples = tuple(networks.samples(name, 64))
    return fx.compile(fx.trace(module, *examples), samples=samples, **options)


def damage_first_table(source):
    """Set the first line of the first table to zero."""
    text = source.read_text()
    line = re.search(r"_table\[\d+\].* = \{\n(.*)\n", text)
    zeros = "0, " * line[1].count(",")
    source.write_text(text[: line.start(1)] + zeros + text[line.end(1) :])


def test_make_and_verify_pass_until_a_layer_is_damaged(need, tmp_path):
    compiled("mlp", target="c", number="int8").write(tmp_path)
    assert "PASS" in sh(need("make"), cwd=tmp_path).stdout
    damage_first_table(tmp_path / "model.c")
    assert "FAIL" in sh(need("make"), "-B", cwd=tmp_path).stderr
    design = fx.Design.read(tmp_path)
    first = design.compiled.lowered.program.nodes[0].name
    with pytest.raises(fx.VerificationError, match=f"first to diverge is .* in {first}"):
        design.verify()


def test_integer_code_has_no_floating_point(tmp_path):
    compiled("smooth", target="c", number="int8").write(tmp_path)
    text = (tmp_path / "model.c").read_text() + (tmp_path / "model.h").read_text()
    assert not re.search(r"\b(float|double|malloc)\b", text)


def test_two_designs_link_into_one_cpp_program_by_cmake(need, tmp_path):
    gathering(Type.INT).write(tmp_path / "first", name="first")
    recurrent(Type.FLOAT32, stateful=True).write(tmp_path / "second", name="second")
    (tmp_path / "main.cpp").write_text("""
        #include "first_scale.h"
        #include "second_scale.h"
        static_assert(sizeof(first_arena_t) == FIRST_ARENA_BYTES, "exact");
        int main() { return first_self_test() + second_self_test() + second_self_test() != 0; }
    """)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.13)
        project(both C CXX)
        add_compile_options({" ".join(STRICT)})
        add_subdirectory(first)
        add_subdirectory(second)
        add_executable(both main.cpp)
        target_link_libraries(both first second)
    """)

    def build_and_run():
        for arguments in ["-B", "build"], ["--build", "build"]:
            step = sh(need("cmake"), *arguments, cwd=tmp_path)
            assert step.returncode == 0, step.stdout + step.stderr
        return sh("build/both", cwd=tmp_path).returncode

    assert build_and_run() == 0
    damage_first_table(tmp_path / "second/second.c")
    assert build_and_run() == 1


def test_scale_helpers_give_the_designs_own_values(need, tmp_path):
    torch.manual_seed(0)
    samples = torch.randn(200, 6) * torch.logspace(-1, 2, 6) + 1
    program = fx.trace(torch.nn.Linear(6, 3), samples[:1])
    design = fx.compile(program, target="c", number="int8", samples=samples)
    design.write(tmp_path)
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "model_scale.h"
        int main(void) {
            float x[6], y[3];
            model_input_t input[6];
            model_output_t output[3];
            FILE *file = fopen("x.bin", "rb");
            while (fread(x, sizeof x, 1, file) == 1) {
                model_scale_input(x, input), model_run(input, output);
                model_unscale_output(output, y);
                printf("%.9g %.9g %.9g\\n", y[0], y[1], y[2]);
            }
            return 0;
        }
    """)
    scale = np.array(design.manifest["inputs"][0]["scale"])
    ties = (np.rint(samples.numpy() / scale) + 0.5) * scale
    x = np.concatenate([samples, 1e30 * samples[:5], ties], dtype=np.float32)
    x.tofile(tmp_path / "x.bin")
    build = sh(need("cc"), *STRICT, "main.c", "model.c", cwd=tmp_path)
    assert build.returncode == 0, build.stderr
    found = np.loadtxt(sh("./a.out", cwd=tmp_path).stdout.splitlines(), np.float32)
    np.testing.assert_array_equal(found, design(x).astype(np.float32))


def test_the_same_design_gives_the_same_bytes(tmp_path):
    for folder in "ab":
        gathering(Type.INT).write(tmp_path / folder, cpu="cortex-m4")
    assert (tmp_path / "a/model.c").read_text() == (tmp_path / "b/model.c").read_text()


@pytest.mark.parametrize("number", ["float80", "float128"])
def test_wide_floats_run_or_are_refused_by_a_compiler_without_them(number, need, tmp_path):
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Sigmoid(), torch.nn.Softmax(1))
    design = fx.compile(fx.trace(layers, torch.ones(1, 2)), target="c", number=number)
    assert design.verify().max_error < 1e-12
    design.write(tmp_path)
    build = sh(need("arm-none-eabi-gcc"), "-c", "model.c", cwd=tmp_path)
    assert f"This design needs {number}" in build.stderr
    with pytest.raises(fx.Error, match=f"no {number}"):
        design.retarget("c", cpu="cortex-m4")
