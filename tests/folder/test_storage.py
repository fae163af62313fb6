import io
import json
from pathlib import Path

import numpy as np
import pytest
from product import X, mlp_outputs

import fpgaexpr as fx
from fpgaexpr.folder import archive
from fpgaexpr.folder.schema import SCHEMA
from fpgaexpr.ir import Type
from fpgaexpr.ir.expr import const
from fpgaexpr.passes.stateful import run_steps
from fuzz.random_programs import random_inputs, random_program


def round_trip(value, tmp_path):
    (tmp_path / "stored.npz").write_bytes(archive.dumps(value, SCHEMA))
    return archive.load(tmp_path / "stored.npz", SCHEMA)


@pytest.mark.parametrize("seed", range(10))
def test_a_program_comes_back_the_same(tmp_path, seed):
    program = random_program(seed)
    read = round_trip(program, tmp_path)
    assert [s.value for s in read.stages()] == [s.value for s in program.stages()]
    inputs = random_inputs(program, 4)
    for ours, theirs in zip(run_steps(read, inputs)[0], run_steps(program, inputs)[0], strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_awkward_constants_and_deep_expressions_survive(tmp_path):
    constants = [const(v, Type.REAL) for v in (0.0, -0.0, np.inf, np.nan, 5e-324)]
    constants.append(const(-(1 << 100), Type.INT))
    deep = sum(range(5000), constants[0])
    assert round_trip((*constants, deep), tmp_path) == (*constants, deep)
    assert round_trip(np.array([[1 << 70]], object), tmp_path).tolist() == [[1 << 70]]


@pytest.mark.parametrize("version", range(1, SCHEMA.format + 1))
def test_a_design_of_each_format_opens(version):
    design = fx.Design.read(Path(__file__).parents[1] / "formats" / f"design{version}")
    exact = mlp_outputs(X)
    assert np.abs(design(X) - exact).max() < 0.03 * np.ptp(exact)
    assert design.retarget("c").verify().exact


def test_a_design_of_format_1_says_that_it_holds_samples_and_no_goal(tmp_path):
    design = fx.Design.read(Path(__file__).parents[1] / "formats" / "design1").retarget("c")
    design.write(tmp_path / "out")
    readme = (tmp_path / "out/README.md").read_text()
    assert "stored no goal" in readme and "some rows of the samples" in readme
    assert fx.Design.read(tmp_path / "out").verify(50 * X).clamped_inputs > 0


def test_a_design_of_format_2_keeps_its_goal():
    design = fx.Design.read(Path(__file__).parents[1] / "formats" / "design2").retarget("c")
    with pytest.raises(fx.GoalError, match="misses its goal"):
        design.verify(50 * X)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"format": 99}, "has format 99"),
        ({"format": 1, "shared": [], "root": ["record", "Popen", ["mapping"]]}, "damaged"),
    ],
)
def test_unknown_formats_and_records_are_refused(tmp_path, document, message):
    buffer = io.BytesIO()
    np.savez(buffer, document=np.frombuffer(json.dumps(document).encode(), np.uint8))
    (tmp_path / "stored.npz").write_bytes(buffer.getvalue())
    with pytest.raises(fx.Error, match=message):
        archive.load(tmp_path / "stored.npz", SCHEMA)
