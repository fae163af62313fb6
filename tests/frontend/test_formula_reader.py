"""Formulas that people and other tools wrote."""

import math
import shutil
import zipfile
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import fpgaexpr as fx
from fuzz.formulas import cases, try_case

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def read(tmp_path):
    def from_text(text):
        (tmp_path / "net.fx").write_bytes(text if isinstance(text, bytes) else text.encode())
        return fx.load(tmp_path / "net.fx")

    return from_text


def paceval(folder, inputs, *layers):
    (folder / "formulas").mkdir(parents=True)
    (folder / "paceval_variablesString.txt").write_text(inputs)
    lines = "\n".join(" ".join(layer) for layer in layers)
    (folder / "paceval_layerVariableNames.txt").write_text(lines)
    for layer in layers:
        for name, text in layer.items():
            (folder / "formulas" / f"{name}.txt").write_text(text + "\n")
    return folder


def test_files_of_format_1_keep_their_meaning():
    x = np.arange(6.0).reshape(1, 2, 3)
    picked, best, _ = fx.load(FORMATS / "format1_plain.fx")(x, 2.0)
    t = np.array([0 + 1 + 2 - 1.5 + 2 - 0.2, 0.25 - 0.6 + 0.1, 0.5 - 2 + 8 + 0.1])
    np.testing.assert_allclose(picked[0], 2 * t / (1 + np.exp(-t)), rtol=1e-6)
    assert best == 2

    y, n = fx.load(FORMATS / "format1_scalar.fx")(np.array([1.0, 0.0, 2.0]), 1)
    np.testing.assert_allclose(y, [2 + 2 ** math.tanh(0.6), 0.5, 0])
    assert n == -1

    design = fx.compile(fx.load(FORMATS / "format1_scan.fx"), "formula")
    assert design(np.zeros((3, 2))).tolist() == [((3 + 3 * 3 + 7) // 2 | 2) / 2] * 3


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-a^b", -8),
        ("-2^2+a", -2),
        ("(-2)^2*a", 8),
        ("a^-1", 0.5),
        ("a^b^2", 512),
        ("1/2*a", 1),
        ("a-b-1", -2),
        ("((a*b)+-0.25)", 5.75),
        ("-(a)*2.0e-1", -0.4),
        ("(a max (0-3)) + (a min b) + (-Inf max -1)", 3),
        ("(a<b)+2*(a>b)+4*(a=2)+8*(a<>2)+16*(a<=2)+32*(b>=4)", 21),
        ("ln(a)+log(b)", math.log(6)),
        ("sin(pi/a)+cos(0)+tan(0)+tanh(0)+sqrt(abs(-(a*a)))", 4),
        ("0.5", 0.5),
        ("b", 3),
    ],
)
def test_every_syntax_reads_the_authors_spelling(text, value, read, tmp_path):
    folder = paceval(tmp_path / "p", "a b", {"out_1": text})
    assert fx.load(folder)(np.array([2.0, 3.0])) == pytest.approx([value])
    for syntax in ("plain", "scalar"):
        program = read(f"syntax {syntax}\ninput a, b\ny = {text}\noutput y")
        assert program(2.0, 3.0) == pytest.approx(value)


def test_published_layouts_and_depth(tmp_path):
    weights = np.random.default_rng(0).normal(size=(3, 3000))
    nested = [
        "(" * 3000 + "0" + "".join(f"+({w!r}*in_{n}))" for n, w in enumerate(row.tolist(), 1))
        for row in weights
    ]
    hidden = {f"l1_{n}": f"(1/(1+exp(-(({sum}+-0.25)))))" for n, sum in enumerate(nested, 1)}
    inputs = " ".join(f"in_{n}" for n in range(1, 3001))
    folder = paceval(tmp_path / "p", inputs, hidden, {"out_1": "l1_3", "out_2": "(l1_1*l1_2)"})
    x = np.random.default_rng(1).normal(size=3000) / 50
    h = 1 / (1 + np.exp(0.25 - weights @ x))
    program = fx.load(folder)
    np.testing.assert_allclose(program(x), [h[2], h[0] * h[1]])
    assert program.ir.multiply_accumulates == weights.size and len(program.graph()) <= 3

    (folder / "formulas" / "hidden_layer_ids.txt").write_text("not; a formula")
    for name in ("paceval_variablesString.txt", "paceval_layerVariableNames.txt"):
        shutil.move(folder / name, folder / "formulas")
    np.testing.assert_array_equal(fx.load(folder)(x), program(x))
    with zipfile.ZipFile(folder / "formulas.zip", "w") as archive:
        for path in (folder / "formulas").iterdir():
            archive.write(path, f"formulas/{path.name}")
    shutil.rmtree(folder / "formulas")
    np.testing.assert_array_equal(fx.load(folder)(x), program(x))


@pytest.mark.parametrize("syntax", ["plain", "scalar"])
def test_nesting_has_no_limit(syntax, read):
    deep = "abs(1+" * 3000 + "(" * 20000 + "x" + ")" * 23000
    assert read(f"syntax {syntax}\ninput x\ny = {deep}\noutput y")(0.5) == 3000.5


@pytest.mark.parametrize(
    ("lines", "place", "cause"),
    [
        ("y = (x[0] + * 2)", "2:13", "expected a number"),
        ("y = x[0] 2", "2:10", "expected an operator"),
        ("y = x[0] + z", "2:12", "'z' is not defined"),
        ("y = sinh(x[0])", "2:5", "no function 'sinh'"),
        ("y = __import__('os')", "2:16", "expected a number"),
        ("y[i < 3] = x[i + 1]", "2:16", "from 1 to 3, outside 0 to 2"),
        ("y[i < 3] = x[i*i]", "2:15", "an index is"),
        ("y = x", "2:5", "has the shape [3]"),
        ("y = x[0] + 1 max 2", "2:14", "unclear"),
        ("y = 0 < x[0] < 1", "2:14", "unclear"),
        ("y = x[0]*1e999", "2:10", "too large"),
        ("y = x[0] \u2212 1", "2:10", "u2212"),
        ("y = t\n where t = t + 1", "3:12", "through itself"),
        ("y = 1\ny = 2", "3:1", "already defined"),
        ("y = 1 << 99999999999", "2:1", "limit"),
        ("y[i < 99999999999] = 1", "2:7", "limit"),
        ("y = lookup(t, int(x[0], 0, 2))\ntable t[2] { 1 2 }", "2:1", "runs off a table"),
        ("y = t[0]\ntable t[2] { 0,5 1,5 }", "3:7", "has 4 numbers"),
        ("y = t[0]\ntable t[2] {\n 1 two }", "4:4", "'two' is not a number"),
    ],
)
def test_an_error_gives_file_line_and_column(lines, place, cause, read):
    with pytest.raises(fx.Error) as caught:
        read(f"input x[3]\n{lines}\noutput y\n")
    assert f"net.fx:{place}: " in str(caught.value) and cause in str(caught.value)


@pytest.mark.parametrize(
    ("formula", "error"),
    [
        ("x_1 - 2*x_3", "4:15: 'x_3' is not defined"),
        ("x_1 - (2*x_2", "4:19: expected '\\)'"),
        ("0 + 2*x_1 [3]*x_2 - 3*x_1", "4:13: a scalar formula has only"),  # found by fuzzing
    ],
)
def test_errors_in_scalar_formulas(formula, error, read):
    with pytest.raises(fx.Error, match=f"net.fx:{error}"):
        read(f"syntax scalar\ninput x[2]\ny_1 = x_1\ny_2 = {formula}\noutput y[2]")


def test_errors_in_paceval_folders(tmp_path):
    folder = paceval(tmp_path / "p", "in_1", {"l1_1": "(in_1+1)", "l1_2": "(in_1+\n1)+)"})
    with pytest.raises(fx.Error, match=r"l1_2\.txt:2:4: expected a number"):
        fx.load(folder)
    (folder / "formulas" / "l1_2.txt").unlink()
    with pytest.raises(fx.Error, match=r"cannot read .*l1_2\.txt"):
        fx.load(folder)
    (folder / "paceval_layerVariableNames.txt").write_text("l1_1 ../other")
    with pytest.raises(fx.Error, match=r"Names\.txt:1:6: '\.\./other' is not a name"):
        fx.load(folder)


def test_files_as_editors_save_them(read):
    text = "input x\n\ty = 2*x +  \n 1\noutput y"
    assert read(text.replace("\n", "\r\n").encode("utf-8-sig"))(1.0) == 3
    with pytest.raises(fx.Error, match="save it as UTF-8"):
        read(text.encode("utf-16"))
    with pytest.raises(fx.Error, match="upgrade"):
        read(f"format 2\n{text}")


@pytest.mark.parametrize("target", ["c", "hls", "verilog"])
def test_a_written_formula_becomes_code(target, read, need):
    need("verilator" if target == "verilog" else "cc")
    program = read("input x[2]\ny = tanh(0.5*x[0] - x[1]) + abs(x[1])/4\noutput y")
    x = np.random.default_rng(0).uniform(-1, 1, (50, 2))
    design = fx.compile(program, target, input_range=(-1, 1))
    expected = np.tanh(0.5 * x[:, 0] - x[:, 1]) + np.abs(x[:, 1]) / 4
    np.testing.assert_allclose(design.simulate(x), expected, atol=0.03)


def test_mutated_files_give_a_program_or_an_error_with_a_place():
    assert {try_case(*case) for case in islice(cases(0), 1500)} == {"accepted", "refused"}


def test_the_manual_s_files_read(read):
    manual = (FORMATS.parent.parent / "docs" / "formulas.md").read_text(encoding="utf-8")
    blocks = [block.split("```")[0] for block in manual.split("```text\n")[1:]]
    conv, totals, scalar = (read(block) for block in blocks if '"{"' not in block)
    assert conv(np.zeros((2, 8)))[0] == pytest.approx(0.1 / (1 + math.exp(-0.1)))
    np.testing.assert_array_equal(totals(np.ones(20))[0], np.arange(1, 21))
    assert scalar(np.zeros(2)) == pytest.approx([math.tanh(0.1) * math.tanh(-0.3)])
