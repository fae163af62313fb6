"""The passes for spectra: powers, banded matrices and butterflies."""

import numpy as np
import pytest

import fpgaexpr as fx
from fpgaexpr.ir import Op
from fpgaexpr.ir.check import check
from fpgaexpr.ir.evaluate import evaluate
from fpgaexpr.ir.expr import walk
from fpgaexpr.passes.butterflies import use_butterflies
from fuzz.signals import log_mel, mel_filters

RNG = np.random.default_rng(0)


def operations(program):
    return [node.op for node in walk(*(stage.value for stage in program.stages()))]


@pytest.mark.parametrize(
    "power",
    [
        lambda z: np.abs(z) ** 2,
        lambda z: np.square(np.abs(z) / 64),
        lambda z: z.real**2 + z.imag**2,
        lambda z: (z * z.conj()).real,
    ],
)
def test_a_power_spectrum_is_one_stage_with_no_root(power):
    x = RNG.normal(size=64)
    program = fx.trace(lambda x: power(np.fft.rfft(x)), x)
    assert len(program.ir.nodes) == 3  # with the two passes
    assert not {Op.SQRT, Op.NEG} & {*operations(program.ir)}
    np.testing.assert_allclose(program(x), power(np.fft.rfft(x)))


def test_the_square_of_a_root_that_may_be_undefined_stays_undefined():
    assert np.isnan(fx.trace(lambda x: np.sqrt(x) ** 2, np.ones(1))(-np.ones(1)))


@pytest.mark.parametrize(("size", "bands"), [(256, 20), (400, 80), (512, 128), (1024, 40)])
def test_a_mel_matrix_costs_little_more_than_its_weights(size, bands):
    weights, x = mel_filters(size, bands), RNG.random((3, size // 2 + 1))
    program = fx.trace(lambda x: np.log(x @ weights.T + 1), x)
    check(program.ir)
    np.testing.assert_allclose(program(x), np.log(x @ weights.T + 1))
    assert program.ir.multiply_accumulates < 2 * len(x) * np.count_nonzero(weights)


@pytest.mark.parametrize("seed", range(20))
def test_any_band_gives_the_product(seed):
    rng = np.random.default_rng(seed)
    starts = np.sort(rng.integers(-6, 70, 24))[:: rng.choice([1, -1]), None]
    inside = (np.arange(64) >= starts) & (np.arange(64) < starts + rng.integers(0, 9, (24, 1)))
    weights, x = inside * rng.normal(size=(24, 64)), rng.normal(size=(64, 2))
    program = fx.trace(lambda x: weights @ x, x)
    check(program.ir)
    np.testing.assert_allclose(program(x), weights @ x, atol=1e-12)


@pytest.mark.parametrize("n", [2, 9, 14, 15, 16, 48, 98, 400, 480, 512])
def test_butterflies_replace_every_pass_and_give_its_values(n):
    def transforms(x):
        spectrum = np.fft.rfft(x * np.hamming(n), norm="ortho")
        return np.abs(spectrum), np.fft.ifft(x + 1j * x[::-1]).imag

    x = RNG.normal(size=n)
    program = use_butterflies(fx.trace(transforms, x).ir)
    check(program)
    assert Op.SUM not in operations(program)
    for got, wanted in zip(evaluate(program, [x[None]]), transforms(x), strict=True):
        np.testing.assert_allclose(got[0], wanted, atol=1e-12)


def test_a_small_dense_layer_is_no_butterfly():
    program = fx.trace(lambda x, w=RNG.normal(size=(4, 4)): w @ x, np.zeros(4)).ir  # noqa: B008
    assert use_butterflies(program) is program


def test_float_c_computes_each_butterfly_once_and_is_exact(tmp_path):
    rows = RNG.normal(size=(20, 400))
    front_end = log_mel(160, 10, hop=80)
    design = fx.compile(fx.trace(front_end, rows[0]), "c", number="float32", name="model")
    np.testing.assert_allclose(design.simulate(rows), [*map(front_end, rows)], atol=1e-4)
    assert design.verify(rows).exact
    design.write(tmp_path)
    assert (tmp_path / "model.c").read_text().count("?") < 30  # the selects of the logarithm
