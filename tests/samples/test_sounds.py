"""WAV files as samples. The standard library writes them, and SciPy those of floats."""

import wave

import numpy as np
import pytest
from scipy.io import wavfile

import fpgaexpr as fx
from fpgaexpr.errors import Notice
from fpgaexpr.samples import read_samples

SIGNAL = np.random.default_rng(0).integers(-128, 128, (50, 2)) / 128


def write(path, signal=SIGNAL[:, :1], width=2, rate=16000):
    stored = (signal * 2 ** (8 * width - 1) + (128 if width == 1 else 0)).astype(int)
    with wave.open(str(path), "wb") as file:
        file.setparams((signal.shape[1], width, rate, 0, "NONE", ""))
        file.writeframes(
            b"".join(int(n).to_bytes(width, "little", signed=width > 1) for n in stored.flat)
        )
    return path


def read(path, *shape, notice="16,000 Hz"):
    with pytest.warns(Notice, match=notice):
        return read_samples(path, {"x": shape})[0]


@pytest.mark.parametrize("width", [1, 2, 3, 4, "float32", "float64"])
def test_every_width_gives_the_same_rows(tmp_path, width):
    path = tmp_path / "a.WAV"
    if isinstance(width, int):
        write(path, width=width)
    else:
        wavfile.write(path, 16000, SIGNAL[:, 0].astype(width))
    np.testing.assert_array_equal(read(path, 1, 16), SIGNAL[:48, 0].reshape(3, 1, 16))


def test_channels_come_first_or_last(tmp_path):
    path, rows = write(tmp_path / "a.wav", SIGNAL), SIGNAL.reshape(5, 10, 2)
    np.testing.assert_array_equal(read(path, 10, 2), rows)
    np.testing.assert_array_equal(read(path, 2, 10), rows.swapaxes(1, 2))
    np.testing.assert_array_equal(read(path, 2), SIGNAL)


def test_a_folder_is_read_in_natural_order_and_no_row_spans_two_files(tmp_path):
    write(tmp_path / "10.wav", SIGNAL[:, 1:], rate=8000)
    write(tmp_path / "2.wav", rate=8000)
    (tmp_path / "._2.wav").write_bytes(b"a resource fork")
    np.testing.assert_array_equal(read(tmp_path, 30, notice="2 rows.* 8,000 Hz"), SIGNAL[:30].T)


@pytest.mark.parametrize(
    ("spoil", "shape", "message"),
    [
        (lambda p: write(p, rate=44100), (10,), "a.wav is at 16,000 Hz and .*b.wav is at 44,100"),
        (lambda p: write(p, SIGNAL), (10,), r"b.wav has 2 channels, and the model takes \(10,\)"),
        (lambda p: None, (2, 10), "a.wav has 1 channel,"),
        (lambda p: write(p, SIGNAL[:0, :1]), (10,), "b.wav has 0 samples"),
        (lambda p: p.write_bytes(write(p).read_bytes()[:-20]), (10,), "b.wav is damaged"),
        (lambda p: p.with_suffix(".mp3").touch(), (10,), "b.mp3 is sound in a format"),
    ],
)
def test_a_file_that_does_not_fit_is_named(tmp_path, spoil, shape, message):
    write(tmp_path / "a.wav")
    spoil(tmp_path / "b.wav")
    with pytest.raises(fx.Error, match=message):
        read_samples(tmp_path, {"x": shape})


@pytest.mark.filterwarnings("ignore::fpgaexpr.errors.Notice")
def test_a_damaged_header_is_an_error_or_harmless(tmp_path):
    data, path, refused = write(tmp_path / "a.wav").read_bytes(), tmp_path / "b.wav", 0
    cut = [data[:end] for end in range(44)]
    for damaged in cut + [data[:i] + b + data[i + 1 :] for i in range(44) for b in (b"\0", b"\7")]:
        path.write_bytes(damaged)
        try:
            assert np.abs(read_samples(path, {"x": (10,)})[0]).max() <= 1
        except fx.Error:
            refused += 1
    assert refused > len(cut)
