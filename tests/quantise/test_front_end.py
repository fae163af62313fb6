"""Mixed arithmetic: a wide spectral front end before a narrow network."""

import numpy as np
import pytest

import fpgaexpr as fx
from fpgaexpr.quantise.analysis.structure import Structure
from fuzz.signals import log_mel, tones

CLIPS, LABELS = tones(700, 128, seed=0)
SEEN, UNSEEN = CLIPS[:400], CLIPS[400:]
FRAME = log_mel(128, 8)


def test_int8_keeps_the_network_narrow_and_the_classes_of_quiet_clips():
    features = np.array([[*FRAME(x), 1] for x in SEEN])
    weights = np.linalg.lstsq(features, np.eye(4)[LABELS[:400]])[0]
    program = fx.trace(lambda x: FRAME(x) @ weights[:-1] + weights[-1], SEEN[0])
    design = fx.compile(program, "c", number="int8", samples=SEEN)
    assert np.mean(design.simulate(UNSEEN).argmax(1) == program(UNSEEN).argmax(1)) > 0.97
    lowered = design.compiled.lowered
    *_, logarithm, network = lowered.program.nodes
    assert lowered.values[logarithm.name].dtype == "uint8"
    (table,) = (t for t in lowered.program.tables() if t.data.shape in ((8, 4), (4, 8)))
    assert network.reductions and np.abs(table.data).max() < 128
    assert not any(stage.reductions for stage in lowered.program.nodes if "pass" in stage.name)
    assert design.verify(UNSEEN[:20]).exact


@pytest.mark.parametrize(("gain", "floor"), [(32768, 1), (1, 1e-10)])
def test_the_logarithm_is_right_from_silence_to_full_scale(gain, floor):
    rows = CLIPS * gain * (np.arange(len(CLIPS)) % 9 > 0)[:, None]
    program = fx.trace(log_mel(128, 8, floor=floor), rows[1])
    design = fx.compile(program, "c", number="int16", samples=rows[:400])
    assert np.quantile(np.abs(design.simulate(rows[400:]) - program(rows[400:])), 0.99) < 0.05


def test_a_clip_far_quieter_than_the_samples_keeps_its_spectrum():
    level = np.abs(CLIPS).max(1)
    loud, program = CLIPS[level > 0.03], fx.trace(log_mel(128, 8, floor=1e-10), CLIPS[0])
    design = fx.compile(program, "c", number="int8", samples=np.vstack([loud, 0 * loud[:9]]))
    quiet = CLIPS[(level > 0.003) & (level < 0.03)]
    assert np.mean(np.abs(design.simulate(quiet) - program(quiet))) < 0.2


def test_verilog_is_folded_and_exact_and_meets_a_tolerance(need):
    need("verilator")
    program = fx.trace(log_mel(32, 4), SEEN[0, :32])
    design = fx.compile(program, "verilog", samples=SEEN[:, :32], tolerance=0.25)
    assert design.manifest["interval"] > 1
    assert design.verify(UNSEEN[:, :32]).exact


def test_a_network_with_a_variance_and_a_log_softmax_has_no_front_end():
    weights = np.random.default_rng(0).normal(size=(6, 6))

    def network(x):
        hidden = weights @ x
        scores = weights @ np.maximum(hidden / np.sqrt(hidden.var() + 1e-5), 0)
        return scores - np.log(np.exp(scores).sum())

    found = Structure(fx.trace(network, np.ones(6)).ir).front_end
    assert not found.signals | found.powers | found.features
