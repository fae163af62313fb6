"""ONNX's If, Loop and Scan, held to onnxruntime."""

import numpy as np
import onnx
import pytest
import torch
from onnx_files import assert_runs_as_onnxruntime, normal, parsed
from product import saved

import fpgaexpr as fx
from fpgaexpr.frontend.onnx import trace

pytestmark = pytest.mark.filterwarnings("ignore")

CONSTANTS = {
    "w": normal(3, 4),
    "r": normal(4, 4),
    "rest": np.zeros((1, 4)),
    "table": normal(6, 4),
    "true": np.bool_(True),
    "zero": np.int64(0),
    "one": np.int64(1),
    "three": np.int64(3),
    "five": np.int64(5),
    "six": np.int64(6),
    "many": np.int64(2**63 - 1),
    "first": np.int64([0]),
    "second": np.int64([1]),
}
CELL = "a = MatMul(xt, w)  b = MatMul(h, r)  z = Add(a, b)  new = Tanh(z)"


def keras_loop(step, limit="six", before="", again="Less(t2, six)"):
    """A Loop as tf2onnx writes it, with a counter of its own and the weights passed through."""
    return parsed(
        f"""g (float[1, 6, 3] x) => (float[1, 4] last, float[6, 1, 4] every) {{
          rows = Transpose<perm = [1, 0, 2]>(x)  {before}
          end, last, r_end, every = Loop({limit}, true, zero, rest, r_outer) <body = body
            (int64 i, bool go, int64 t, float[1, 4] h, float[4, 4] r) =>
            (bool again, int64 t2, float[1, 4] h2, float[4, 4] r2, float[1, 4] out) {{
              {step}
              t2 = Add(t, one)  again = {again}  r2 = Identity(r)  out = Identity(h2)
          }}>
        }}""",
        r_outer=CONSTANTS["r"],
        **{name: data for name, data in CONSTANTS.items() if name != "r"},
    )


ROW = "xt = Gather(rows, t)"
SCANS = {
    "a row by the counter": keras_loop(f"{ROW} {CELL} h2 = Identity(new)"),
    "a row by the count": keras_loop(f"xt = Gather<axis = 1>(x, i) {CELL} h2 = Identity(new)"),
    "only a condition": keras_loop(f"{ROW} {CELL} h2 = Identity(new)", limit="many"),
    "backwards": keras_loop(f"k = Sub(five, t) xt = Gather(rows, k) {CELL} h2 = Identity(new)"),
    "a slice": keras_loop(
        f"""s = Unsqueeze(t, first)  e = Add(s, second)  part = Slice(x, s, e, second)
        xt = Squeeze(part, second) {CELL} h2 = Identity(new)"""
    ),
    "a table of positions": keras_loop(f"{ROW} {CELL} p = Gather(table, t)  h2 = Add(new, p)"),
    "a branch on the count": keras_loop(
        f"""{ROW} {CELL} early = Less(t, three)
        h2 = If(early) <then_branch = a () => (float[1, 4] u) {{ u = Neg(new) }},
                        else_branch = b () => (float[1, 4] v) {{ v = Identity(new) }}>"""
    ),
    "a mask": keras_loop(
        f"{ROW} {CELL} valid = Gather(mask, t)  h2 = Where(valid, new, h)",
        before="top = ReduceMean<axes = [2]>(rows)  mask = Greater(top, rest)",
    ),
    "a context": keras_loop(
        f"{ROW} {CELL} h2 = Mul(new, context)",
        before="mean = ReduceMean<axes = [0], keepdims = 0>(rows)  context = MatMul(mean, w)",
    ),
    "no sequence": keras_loop(f"xt = Gather(rows, zero) {CELL} h2 = Identity(new)"),
    "no state": keras_loop(f"{ROW} a = MatMul(xt, w)  h2 = Relu(a)"),
    "a shape of the state": keras_loop(
        f"{ROW} {CELL} shape = Shape(h)  flat = Flatten<axis = 0>(new)  h2 = Reshape(flat, shape)"
    ),
}


@pytest.mark.parametrize("name", SCANS)
def test_a_loop_with_a_fixed_count_stays_a_scan(name):
    (scan,) = assert_runs_as_onnxruntime(SCANS[name]).scans
    assert scan.length == 6


@pytest.mark.parametrize("name", ["a mask", "a context", "no sequence", "a branch on the count"])
def test_a_loop_compiles_to_integers(name):
    program, rows = fx.Program(trace(SCANS[name])), normal(300, 6, 3)
    _, every = fx.compile(program, "c", number="int16", samples=rows)(rows)
    assert np.quantile(np.abs(every - program(rows)[1]), 0.99) < 0.005


def test_a_keras_loop_runs_one_step_at_a_time():
    program, rows = fx.Program(trace(SCANS["a row by the counter"])), normal(1, 6, 3)
    design = fx.compile(program, "c", number="float64", stateful=True)
    np.testing.assert_allclose(design(rows[0])[1].ravel(), program(rows)[1].ravel(), atol=1e-12)


def test_a_loop_that_reads_a_growing_prefix_is_unrolled():
    step = f"""n = Add(t, one)  e = Unsqueeze(n, first)  past = Slice(rows, first, e)
        xt = ReduceMax<axes = [0], keepdims = 0>(past) {CELL} h2 = Identity(new)"""
    assert not assert_runs_as_onnxruntime(keras_loop(step)).scans


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(7, 4)


class Appends(Scripted):
    def forward(self, x):
        h, found = torch.zeros(x.size(0), 4), []
        for t in range(x.size(1)):
            h = self.cell(torch.cat([x[:, t], h], 1)).tanh()
            found.append(h)
        return torch.stack(found, 1), torch.cat(found, 1)


class Overwrites(Scripted):
    def forward(self, x):
        h, found = torch.zeros(1, 4), torch.zeros(x.size(1), 1, 4)
        for t in range(x.size(1)):
            h = self.cell(torch.cat([x[:, t], h], 1)).tanh()
            found[t] = h
        return found


class Nests(Scripted):
    def forward(self, x):
        h = torch.zeros(1, 4)
        for t in range(x.size(1)):
            for _ in range(3):
                h = self.cell(torch.cat([x[:, t], h], 1)).tanh()
        return h


@pytest.mark.parametrize(("kind", "scans"), [(Appends, 1), (Overwrites, 0), (Nests, 1)])
def test_a_loop_of_torchscript(kind, scans, tmp_path):
    torch.manual_seed(0)
    path, example = tmp_path / "m.onnx", (torch.zeros(1, 5, 3),)
    names = {"input_names": ["x"], "dynamic_axes": {"x": {1: "time"}}}
    torch.onnx.export(torch.jit.script(kind()), example, path, dynamo=False, **names)
    program = assert_runs_as_onnxruntime(onnx.load(path), shapes={"x": (1, 8, 3)})
    assert len(program.scans) == scans


@pytest.mark.parametrize(("reads", "writes"), [(0, 0), (1, 0), (1, 1)])
def test_scan_along_any_axis_in_either_direction(reads, writes):
    text = f"""g (float[1, 6, 3] x) => (float[1, 4] last, float[1, 4, 6] every) {{
        last, every = Scan(rest, x) <num_scan_inputs = 1, scan_input_axes = [1],
          scan_output_axes = [-1], scan_input_directions = [{reads}],
          scan_output_directions = [{writes}],
          body = body (float[1, 4] h, float[1, 3] xt) => (float[1, 4] new, float[1, 4] out)
            {{ {CELL}  out = Neg(new) }}>
    }}"""
    assert assert_runs_as_onnxruntime(parsed(text, **CONSTANTS)).scans


@pytest.mark.parametrize(
    ("again", "words"),
    [
        ("Less(size, limit)", "stops on a condition that depends on the input"),
        ("Identity(go)", "has more than 20 iterations"),
    ],
)
def test_a_loop_without_a_fixed_count_is_refused(again, words, monkeypatch):
    monkeypatch.setattr("fpgaexpr.frontend.onnx.loops.MOST_ITERATIONS", 20)
    step = f"""xt = Gather(rows, zero) {CELL} h2 = Identity(new)
        size = ReduceL2<keepdims = 0>(new)  limit = Constant<value_float = 0.5>()"""
    with pytest.raises(fx.Error, match=f"{words}, in Loop"):
        trace(keras_loop(step, limit="many", again=again))


BY_RATE = """g (float[1, 4] x, int64 rate) => (float[] y) {
    fast = Equal(rate, six)
    y = If(fast) <
      then_branch = a () => (float[] u) {
        size = Size(x)  small = Less(size, five)
        u = If(small) <then_branch = c () => (float[1, 4] p) { p = MatMul(x, r) },
                       else_branch = d () => (float[] q) { q = Det(r) }> },
      else_branch = b () => (float[1, 1] v) { v = ReduceSum(x) }>
}"""


@pytest.mark.parametrize(("rate", "shape"), [(6, (1, 4)), (5, (1, 1))])
def test_if_takes_the_branch_that_a_constant_or_a_shape_chooses(rate, shape):
    program = assert_runs_as_onnxruntime(parsed(BY_RATE, **CONSTANTS), constants={"rate": rate})
    assert (len(program.inputs), program.outputs[0].shape) == (1, shape)


def test_if_on_an_input_names_the_constant_to_give(tmp_path):
    with pytest.raises(fx.Error, match=r"branches on an input.*\n.*--constant rate=VALUE"):
        fx.load(saved(parsed(BY_RATE, **CONSTANTS), tmp_path / "m.onnx"))


@pytest.mark.parametrize("level", [-1, 1])
def test_if_on_data_selects_between_branches_of_one_shape(level):
    text = """g (float[1, 4] x) => (float[1, 4] y) {
        mean = ReduceMean<keepdims = 0>(x)  up = Greater(mean, none)
        y = If(up) <then_branch = a () => (float[1, 4] u) { u = Sqrt(x) },
                    else_branch = b () => (float[1, 4] v) { v = MatMul(x, r) }> }"""
    x = np.abs(normal(1, 4)) * level
    assert_runs_as_onnxruntime(parsed(text, none=0, **CONSTANTS), [x])
