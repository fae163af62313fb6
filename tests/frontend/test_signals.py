"""Signal processing in each front end, held to NumPy, SciPy, torch and onnxruntime."""

import itertools

import numpy as np
import pytest
import scipy.fft
import scipy.fftpack
import scipy.ndimage
import torch
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from onnx import numpy_helper, parser
from oracle import assert_matches
from scipy import signal
from scipy.signal import lfilter

import fpgaexpr as fx
from fpgaexpr.frontend import numpy as from_numpy
from fpgaexpr.frontend import onnx as from_onnx
from fpgaexpr.frontend import torch as from_torch
from fuzz.networks import Net

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 60))
B, A = signal.butter(3, 0.2)
SOS = signal.butter(4, [0.1, 0.3], "band", output="sos")
PHASES = np.exp(1j * RNG.normal(size=31))


def parts(z):
    return z.real, z.imag


@pytest.mark.parametrize("n", [1, 2, 3, 7, 16, 17, 30, 64, 98, 255, 320, 400, 480, 512, 2048])
def test_transforms_of_any_length_match_numpy(n):
    def transforms(x):
        z = x[0] + 1j * x[1]
        spectra = np.fft.rfft(x[0]), np.fft.fft(x[0]), np.fft.fft(z), np.fft.ifft(z)
        return [parts(s) for s in spectra], np.fft.irfft(z[: n // 2 + 1], n)

    assert_matches(from_numpy.trace(transforms, [RNG.normal(size=(2, n))]), share=1e-12)


@pytest.mark.parametrize("n", [320, 400, 480, 1024, 4096])
def test_an_fft_takes_n_log_n_products_and_tables_that_grow_with_n(n):
    program = fx.trace(lambda x: np.abs(np.fft.rfft(x)), np.zeros(n)).ir
    assert program.multiply_accumulates < 6 * n * np.log2(n)
    assert sum(table.data.size for table in program.tables()) < 20 * n


def masked_in_place(x):
    spectrum = np.fft.rfft(x)
    spectrum[:, 20:] = 0
    spectrum[0] *= PHASES
    spectrum *= np.abs(spectrum) > 3
    spectrum.imag[1] = 0
    return np.fft.irfft(spectrum)


def strided_frames(x):
    return as_strided(x[0], (6, 16), (8 * x.strides[1], x.strides[1])) * np.hanning(16)


def plain_constructors(x):
    alias, copy = np.asarray(x), np.array(x)
    alias[0] = 0
    frames = np.array([copy[0, i : i + 16] for i in range(0, 40, 8)], dtype=float)
    spectra = np.array([np.fft.rfft(frame) for frame in frames])
    return x, np.abs(spectra), np.array([[x[1, 0], 2], [1, frames.std()]]), np.asarray(x > 0, int)


NUMPY = {
    "constructors": plain_constructors,
    "options": lambda x: [
        parts(np.fft.rfft(x, 64, norm="ortho")),
        parts(np.fft.fft(x, n=2, axis=0, norm="forward")),
        parts(np.fft.fftshift(np.fft.fft2(x))),
        np.fft.irfft2(np.fft.rfft2(x)[:, :9], norm="ortho"),
    ],
    "arithmetic": lambda x: [
        parts((z := np.fft.rfft(x))[0] * z[1].conj() / (z[2] + 1) - 2j),
        parts(z**2 @ PHASES + z.T.mean(0)),
        parts(np.concatenate([z, x], 1).reshape(-1)[::7]),
        np.angle(z[:, 1:-1]),
        np.fft.irfft(np.abs(z) ** 0.5 * np.exp(1j * np.angle(z))),
        (np.abs(z) / 7) ** 2,
        np.abs(np.where(x > 0, x.astype(complex), 1j)),
    ],
    "masks": masked_in_place,
    "strides": strided_frames,
    "cosines": lambda x: [
        scipy.fft.dct(x, norm="ortho")[:, :13],
        scipy.fft.dct(x.ravel()),
        scipy.fft.idct(x, type=1, axis=0),
        scipy.fftpack.dst(x, 4, 32),
        parts(scipy.fft.rfft(x, n=50)),
    ],
    "filters": lambda x: [
        lfilter(B, A, x),
        signal.lfilter([1, -0.97], 1, x, axis=0),
        signal.lfilter([2], [2, -1], x[0]),
        signal.sosfilt(SOS, x),
        signal.fftconvolve(x[0], B, "same"),
        parts(signal.hilbert(x)),
    ],
    "delays": lambda x: [
        signal.lfilter(B, A, x, zi=x[:, :3]),
        signal.lfilter(B, A, x[0, :1], zi=x[1, :3]),
        signal.sosfilt(SOS, x[0], zi=signal.sosfilt_zi(SOS) * x[0, 0]),
    ],
    "medians": lambda x: [
        *(np.median(sliding_window_view(x[0], n), axis=-1) for n in range(1, 12)),
        np.median(x[:, :4], keepdims=True),
        signal.medfilt(x[0], 5),
        scipy.ndimage.median_filter(x, size=(2, 3)),
    ],
    "estimates": lambda x: [
        signal.welch(x, 100, nperseg=16),
        signal.periodogram(x.T, 50, "hann", nfft=64, axis=0, scaling="spectrum"),
        signal.spectrogram(x[0], nperseg=15, mode="magnitude"),
        parts(signal.stft(x, nperseg=16, noverlap=9)[2]),
        signal.stft(x, nperseg=16, boundary=None, padded=False)[:2],
    ],
}


@pytest.mark.parametrize("name", NUMPY)
def test_a_function_matches_numpy_and_scipy(name):
    assert_matches(from_numpy.trace(NUMPY[name], [X]), share=1e-10)


@pytest.mark.parametrize("starts", [range(0, 29, 7), range(28, -1, -4), [0, 7, 15]])
def test_a_loop_over_evenly_spaced_frames_is_rolled_up(starts):
    def spectra(x):
        frames = [x[i : i + 32] * np.hanning(32) for i in starts]
        return np.stack([np.abs(np.fft.rfft(f - f.mean())) @ X[:, :17].T for f in frames], 1)

    program = assert_matches(from_numpy.trace(spectra, [X[0]]))
    assert (len(program.nodes) < 10) == isinstance(starts, range)


def test_a_loop_whose_turns_differ_is_not_rolled_up():
    def loops(x):
        running = list(itertools.accumulate(x, lambda total, row: np.tanh(total + row)))
        return (
            np.stack(running),
            np.stack([x[1] + 1 for _ in range(3)]),
            np.stack([x[i] * i for i in range(3)]),
            np.stack([x[i] * X[i] for i in range(3)]),
            np.stack([x[i, :: i + 1][:9] for i in range(3)]),
        )

    assert_matches(from_numpy.trace(loops, [X]))


def test_scipy_is_found_in_a_closure_and_is_put_back():
    from scipy.fft import dct as local

    before = local, lfilter, signal.lfilter
    assert_matches(from_numpy.trace(lambda x: local(lfilter(B, A, x)), [X]))
    with pytest.raises(fx.Error, match="detrend='linear'"):
        fx.trace(lambda x: signal.welch(local(x), detrend="linear", nperseg=8), X)
    assert (local, lfilter, signal.lfilter) == before


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.fft.rfft, "returns complex values"),
        (lambda x: np.log(np.fft.fft(x)).real, "calls log on complex values"),
        (lambda x: np.abs(np.fft.fft(x) ** 0.5), "power of a complex number"),
    ],
)
def test_what_has_no_real_form_is_refused(function, message):
    with pytest.raises(fx.Error, match=message):
        fx.trace(function, X)


def torch_signals(_, x):
    window = torch.hann_window(12, dtype=x.dtype)
    s = torch.stft(x, 16, 4, 12, window, return_complex=True)
    plain = torch.stft(x[0], 15, center=False, normalized=True, onesided=False, return_complex=True)
    z = torch.fft.rfft(x, n=64, norm="ortho")
    return (
        s.abs().pow(2),
        torch.view_as_real(s).pow(2).sum(-1),
        torch.view_as_real(plain.T[1:]),
        torch.istft(s * torch.sigmoid(s.real), 16, 4, 12, window, length=58),
        torch.fft.irfft(torch.polar(z.abs() + 1, z.angle()) / (2 + 1j) - z.conj(), n=30),
        torch.fft.ifft(x).imag,
        torch.fft.fftshift(torch.fft.fft2(torch.complex(x, x.flip(0)))).real,
        torch.cat([z, z * torch.tensor(PHASES[:1])]).mean(0).abs(),
        *x.unfold(1, 4, 2).median(-1),
    )


@pytest.mark.filterwarnings("ignore:A window was not provided")
def test_a_module_matches_torch():
    assert_matches(from_torch.trace(Net(torch_signals).eval(), [torch.tensor(X)]), share=1e-10)


def test_a_module_that_returns_complex_values_is_refused():
    with pytest.raises(fx.Error, match="returns complex values"):
        fx.trace(Net(lambda _, x: (x + 1, torch.fft.rfft(x))).eval(), torch.tensor(X))


ONNX = {
    "w = HannWindow(n) y = STFT(x, hop, w)": (17, 1),
    "w = HammingWindow<periodic=0>(n) y = STFT<onesided=0>(x, hop, w, n)": (17, 1),
    "w = BlackmanWindow(n) s = STFT(x, hop, w) y = ReduceL2<axes=[3]>(s)": (17, 1),
    "y = STFT<onesided=0>(x, hop, , n)": (17, 2),
    "y = DFT<onesided=1>(x)": (17, 1),
    "y = DFT<inverse=1>(x, n)": (20, 2),
    "y = DFT<inverse=1, onesided=1>(x)": (20, 2),
    "y = DFT(x, , first)": (20, 2),
    "m = MelWeightMatrix(n, size, rate, low, high) y = MatMul(m, x)": (17, 2),
}


@pytest.mark.parametrize("nodes", ONNX)
def test_a_graph_matches_onnxruntime(nodes):
    opset, last = ONNX[nodes]
    size = 20 if "Mel" in nodes else 60
    header = f'<ir_version: 9, opset_import: ["" : {opset}]>'
    model = parser.parse_model(f"{header} net (float[2,{size},{last}] x) => (y) {{ {nodes} }}")
    constants = {"n": 20, "hop": 7, "first": 0, "size": 256, "rate": 16000}
    for name, value in (constants | {"low": np.float32(20), "high": np.float32(7600)}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    x = RNG.normal(size=(2, size, last)).astype(np.float32)
    assert_matches(from_onnx.trace(model), [x], share=1e-4)
