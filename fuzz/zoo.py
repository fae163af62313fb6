"""One small torch model for each operator and each of its awkward settings."""

import math
import zlib

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

from .fault_cases import seeded
from .networks import Net

ROW, SIGNAL, IMAGE, VOLUME, TOKENS = (1, 6), (1, 4, 9), (1, 4, 6, 7), (1, 2, 4, 5, 3), (1, 5, 8)
ZOO = {}


def entry(name, build, *shapes):
    """A shape stands for a normally distributed example; a function makes its own."""

    def case():
        return build(), tuple(s() if callable(s) else 2 * torch.randn(s) for s in shapes)

    case.__name__ = name
    assert name not in ZOO
    ZOO[name] = seeded(case)


def layers(shape, **builds):
    for name, build in builds.items():
        entry(name, lambda build=build: nn.Sequential(build()), shape)


def functions(*shapes, **named):
    for name, function in named.items():
        entry(name, lambda f=function: Net(lambda _, *xs: f(*xs)), *shapes)


def around(name, forward, *shapes, **parts):
    entry(name, lambda: Net(forward, **{key: make() for key, make in parts.items()}), *shapes)


def fixed(*shape):
    return torch.sin(torch.arange(math.prod(shape)) * 1.7 + zlib.crc32(bytes(shape)) % 7).view(
        shape
    )


for activation in """CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid
Mish PReLU ReLU ReLU6 RReLU SELU SiLU Sigmoid Softmax2d Softplus Softshrink Softsign Tanh
Tanhshrink Dropout Dropout2d AlphaDropout Identity""".split():  # noqa: SIM905
    layers(IMAGE, **{activation: getattr(nn, activation)})

layers(
    SIGNAL,
    celu_alpha=lambda: nn.CELU(0.4),
    gelu_tanh=lambda: nn.GELU("tanh"),
    glu=lambda: nn.GLU(1),
    log_softmax=lambda: nn.LogSoftmax(-1),
    prelu_channels=lambda: nn.PReLU(4, -0.3),
    softmax_middle=lambda: nn.Softmax(1),
    softmin=lambda: nn.Softmin(2),
    softplus_beta=lambda: nn.Softplus(2, 3),
    threshold=lambda: nn.Threshold(0.5, -2),
    conv_circular=lambda: nn.Conv1d(4, 2, 3, padding=2, padding_mode="circular"),
    conv_same_dilated=lambda: nn.Conv1d(4, 2, 4, padding="same", dilation=3),
    conv_stride_past_kernel=lambda: nn.Conv1d(4, 3, 2, stride=3),
    transposed_dilated=lambda: nn.ConvTranspose1d(4, 2, 3, 2, 3, 1, dilation=3),
    transposed_sparse=lambda: nn.ConvTranspose1d(4, 2, 2, 3, output_padding=2),
    transposed_unit_stride=lambda: nn.ConvTranspose1d(4, 3, 3, padding=1, dilation=2),
    max_pool_ceil=lambda: nn.MaxPool1d(2, ceil_mode=True),
    avg_pool_1d=lambda: nn.AvgPool1d(4, 3, 2, ceil_mode=True, count_include_pad=False),
    adaptive_avg_1d=lambda: nn.AdaptiveAvgPool1d(4),
    adaptive_avg_growing=lambda: nn.AdaptiveAvgPool1d(14),
    adaptive_max_1d=lambda: nn.AdaptiveMaxPool1d(3),
    lp_pool=lambda: nn.LPPool1d(2, 3),
    linear_resize_1d=lambda: nn.Upsample(scale_factor=3, mode="linear"),
    batch_norm_plain=lambda: nn.BatchNorm1d(4, affine=False),
    batch_norm_no_statistics=lambda: nn.BatchNorm1d(4, track_running_stats=False),
    instance_norm_1d=lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    layer_norm_two_axes=lambda: nn.LayerNorm((4, 9)),
    rms_norm=lambda: nn.RMSNorm(9),
    linear_on_rows=lambda: nn.Linear(9, 3),
    weight_norm=lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 3, 2)),
)

layers(
    IMAGE,
    conv_reflect=lambda: nn.Conv2d(4, 2, 3, padding=(2, 1), padding_mode="reflect"),
    conv_replicate=lambda: nn.Conv2d(4, 2, 3, padding="same", padding_mode="replicate"),
    conv_grouped=lambda: nn.Conv2d(4, 6, (2, 3), (2, 1), (1, 0), (1, 2), groups=2),
    conv_multiplier=lambda: nn.Conv2d(4, 8, 3, groups=4),
    pad_then_conv=lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(4, 2, 3, padding=1)),
    pad_value_then_conv=lambda: nn.Sequential(nn.ConstantPad2d(1, 3), nn.Conv2d(4, 2, 3, 1, 1)),
    pad_then_max_pool=lambda: nn.Sequential(nn.ZeroPad2d(1), nn.MaxPool2d(3, 2, 1)),
    crop_then_conv=lambda: nn.Sequential(nn.ZeroPad2d(-1), nn.Conv2d(4, 2, 3, padding=1)),
    norm_then_padded_conv=lambda: nn.Sequential(nn.BatchNorm2d(4), nn.Conv2d(4, 2, 3, padding=1)),
    norm_after_relu=lambda: nn.Sequential(nn.Conv2d(4, 3, 2), nn.ReLU(), nn.BatchNorm2d(3)),
    norm_after_max_pool=lambda: nn.Sequential(nn.MaxPool2d(2), nn.BatchNorm2d(4)),
    transposed_grouped=lambda: nn.ConvTranspose2d(4, 6, (4, 3), (2, 3), (1, 2), groups=2),
    transposed_then_norm=lambda: nn.Sequential(
        nn.ConvTranspose2d(4, 2, 4, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 1, 3)
    ),
    max_pool_dilated=lambda: nn.MaxPool2d((2, 3), (1, 2), 1, 2, ceil_mode=True),
    max_pool_indices=lambda: nn.MaxPool2d(3, 2, 1, return_indices=True),
    avg_pool_divisor=lambda: nn.AvgPool2d(2, divisor_override=3),
    avg_pool_padded=lambda: nn.AvgPool2d(3, 1, 1),
    adaptive_avg=lambda: nn.AdaptiveAvgPool2d((4, 3)),
    adaptive_max=lambda: nn.AdaptiveMaxPool2d((3, 4)),
    global_avg=lambda: nn.AdaptiveAvgPool2d(1),
    global_max=lambda: nn.AdaptiveMaxPool2d(1),
    nearest_double=lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(4, 2, 3, 1, 1)),
    nearest_uneven=lambda: nn.Upsample(size=(11, 5)),
    nearest_fraction=lambda: nn.Upsample(scale_factor=1.7),
    nearest_exact=lambda: nn.Upsample(size=(9, 4), mode="nearest-exact"),
    bilinear_double=lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    bilinear_half=lambda: nn.Upsample(scale_factor=0.5, mode="bilinear"),
    bilinear_corners=lambda: nn.Upsample(size=(10, 4), mode="bilinear", align_corners=True),
    bilinear_fraction=lambda: nn.Upsample(scale_factor=(1.5, 1.1), mode="bilinear"),
    bicubic=lambda: nn.Upsample(scale_factor=2, mode="bicubic"),
    area=lambda: nn.Upsample(size=(3, 3), mode="area"),
    pixel_shuffle=lambda: nn.Sequential(nn.Conv2d(4, 8, 1), nn.PixelShuffle(2), nn.ReLU()),
    pixel_unshuffle=lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 0)), nn.PixelUnshuffle(2)),
    channel_shuffle=lambda: nn.Sequential(nn.ChannelShuffle(2), nn.Conv2d(4, 2, 3, padding=1)),
    group_norm=lambda: nn.GroupNorm(2, 4),
    instance_norm=lambda: nn.InstanceNorm2d(4, affine=True),
    local_response_norm=lambda: nn.LocalResponseNorm(3, 0.3),
    unfold_patches=lambda: nn.Unfold(2, stride=2),
)

layers(
    VOLUME,
    conv_3d=lambda: nn.Conv3d(2, 3, (2, 3, 2), (1, 2, 1), 1),
    transposed_3d=lambda: nn.ConvTranspose3d(2, 2, 2, (2, 1, 2)),
    max_pool_3d=lambda: nn.MaxPool3d(2, 1),
    avg_pool_3d=lambda: nn.AvgPool3d(2, ceil_mode=True),
    adaptive_avg_3d=lambda: nn.AdaptiveAvgPool3d(2),
    trilinear=lambda: nn.Upsample(scale_factor=2, mode="trilinear"),
    batch_norm_3d=lambda: nn.BatchNorm3d(2),
)

layers((4, 6, 7), conv_unbatched=lambda: nn.Sequential(nn.Conv2d(4, 2, 3), nn.MaxPool2d(2)))
layers(
    (3, 4, 6, 7), conv_batch_of_three=lambda: nn.Sequential(nn.Conv2d(4, 2, 3), nn.GroupNorm(1, 2))
)
layers((1, 3, 1, 5), conv_one_row=lambda: nn.Conv2d(3, 1, 3, padding=1))
layers((1, 1), single_numbers=lambda: nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1)))


def _write_slices(x):
    y = x * 2
    y[:, 0] = 1
    y[:, 1:3, ::2] += x[:, 2:, :5]
    y.transpose(1, 2)[:, -1].mul_(3)
    return y


def _write_selected(x):
    y = x.clone()
    y[y < -1] = 0.25
    y[:, [0, 2]] = x[:, [3, 1]]
    y.view(-1)[5:20:3] = 7
    return y


def _fill_in_a_loop(x):
    y = torch.zeros(1, 3, 9)
    for row in range(3):
        y[:, row] = x[:, row] - x[:, row + 1]
    return y


functions(
    SIGNAL,
    identity=lambda x: x,
    same_output_twice=lambda x: (x.relu(),) * 2,
    constant_output=lambda x: (x + 1, torch.ones(2)),
    nested_outputs=lambda x: {"low": x.amin(1), "both": [x.mean(), x.sum((0, 2))]},
    reversed_operands=lambda x: (1 - x) * (2 / (1 + x * x)) + 2**x,
    trigonometry=lambda x: x.sin() + x.cos() * x.atan() + (x / 9).tan() + (x / 9).asin(),
    hyperbolic=lambda x: (x / 2).sinh() - (x / 2).cosh() + x.asinh() + (x / 9).atanh(),
    logarithms=lambda x: (x.abs() + 1).log() + x.abs().log1p() + (x * x + 1).log10() + x.erf(),
    powers=lambda x: x**3 / 9 + x.abs() ** 0.5 + (x.abs() + 1) ** -1.3 + (x * x + 1).rsqrt(),
    roundings=lambda x: x.floor() + 2 * x.ceil() + 3 * x.round() + 4 * x.trunc() + x.sign(),
    remainders=lambda x: x % 1.5 + torch.fmod(x, -0.7) + x // 0.9,
    comparisons=lambda x: torch.where((x > 0) & ~(x >= 2) | (x < -3), x, (x <= -1).float()),
    truth_output=lambda x: x > 0.5,
    clamps=lambda x: x.clamp(min=-1) + x.clamp(max=0.5) + x.clamp(fixed(9) - 1, fixed(9) + 1),
    integer_cast=lambda x: (x.long() * 3 // 2).float() / 4,
    extremes=lambda x: (*x.max(1), *x.min(2, keepdim=True), x.max()),
    argmax=lambda x: (x.argmax(1), x.argmin(), x.relu().argmin(2)),
    statistics=lambda x: x.var(1) + x.std(1, unbiased=False) + x.logsumexp(1) + x.norm(dim=1),
    product=lambda x: (x / 2).prod(1),
    any_all=lambda x: (x > 2).any(1).float() + (x > -2).all(1),
    cumulative=lambda x: x.cumsum(2),
    normalise=lambda x: F.normalize(x, dim=1) + F.normalize(x, 1, 2),
    gram=lambda x: x @ x.transpose(1, 2),
    constant_on_the_left=lambda x: fixed(3, 4) @ x @ fixed(9),
    einsum=lambda x: torch.einsum("bct,tk,bck->bk", x, fixed(9, 2), x[..., :2]),
    slices=lambda x: x[:, 1::2, -7:-1:3] * x[:, :2, 4:6].flip(1, 2),
    chunks=lambda x: torch.cat(x.chunk(4, 2)[::-1], 2) + torch.stack(x.unbind(1)[::-1], 1),
    concat_with_constant=lambda x: torch.cat([fixed(1, 1, 9), x, x[:, :0], x.relu()], 1),
    permute_then_flatten=lambda x: x.permute(0, 2, 1).reshape(1, 6, 6) @ fixed(6, 2),
    tiles=lambda x: x.repeat(1, 2, 1) + x.repeat_interleave(2, 1) + x[:, :1].expand(1, 8, 9),
    rolls=lambda x: x.roll((1, -3), (1, 2)) + x.roll(5),
    gathers=lambda x: x[:, :, [8, 0, 3, 3, 1, 7, 2, 6, 0, 5, 1, -1, 4]] + x[:, [0], [1]],
    gather_elements=lambda x: x.gather(1, torch.tensor([[[3, 0], [1, 1]]])),
    gather_best=lambda x: x[0, :, 0][x[0].argmax(0)],
    windows=lambda x: x.unfold(2, 3, 2).mean(-1),
    triangles=lambda x: x.tril(1) - x.triu(3),
    diagonal=lambda x: x.diagonal(1, 1, 2),
    negative_pad=lambda x: F.pad(x, (-2, 3, 1, -1), value=0.5),
    write_slices=_write_slices,
    write_selected=_write_selected,
    fill_in_a_loop=_fill_in_a_loop,
    position_encoding=lambda x: x + torch.sin(torch.arange(x.shape[-1]) / x.shape[1]),
    masked_softmax=lambda x: x.masked_fill(fixed(4, 9) > 0.5, -1e9).softmax(-1),
    softmax_masked_by_input=lambda x: x.masked_fill(x[:, :, :] < -1, -1e9).softmax(1),
    large_mean=lambda x: ((x / 64 + 10) - 10) * 64,
)
functions(
    ROW,
    (1, 5, 1),
    broadcast_both_ways=lambda a, b: a - b,
    unused_input=lambda a, b: b.exp(),
    two_argument_functions=lambda a, b: torch.atan2(a, b) + torch.hypot(a, b) + a.maximum(b),
)
functions(
    *[(1, 2, 4, 3)] * 3,
    attention=F.scaled_dot_product_attention,
    attention_causal=lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.3),
)

around(
    "squeeze_excite",
    lambda net, x: x * net.up(net.down(x.mean((2, 3))).relu()).sigmoid()[..., None, None],
    IMAGE,
    down=lambda: nn.Linear(4, 2),
    up=lambda: nn.Linear(2, 4),
)
around("applied_twice", lambda n, x: n.fc(n.fc(x).tanh()), ROW, fc=lambda: nn.Linear(6, 6))
around(
    "tied_weights", lambda n, x: F.linear(n.fc(x), n.fc.weight.T), ROW, fc=lambda: nn.Linear(6, 3)
)
around(
    "used_before_and_after_norm",
    lambda net, x: (y := net.conv(x)) + net.norm(y),
    SIGNAL,
    conv=lambda: nn.Conv1d(4, 3, 2),
    norm=lambda: nn.BatchNorm1d(3),
)
layers(
    ROW,
    pruned=lambda: prune.l1_unstructured(nn.Linear(6, 4), "weight", 0.5),
    spectral_norm=lambda: nn.utils.spectral_norm(nn.Linear(6, 4)),
)
around("bilinear", lambda n, a, b: n.both(a, b), ROW, (1, 3), both=lambda: nn.Bilinear(6, 3, 2))
around(
    "embedding",
    lambda net, tokens: net.table(tokens).mean(1),
    lambda: torch.randint(0, 7, (1, 5)),
    table=lambda: nn.Embedding(7, 3),
)
around(
    "byte_image",
    lambda net, x: net.conv(x.float() / 255),
    lambda: torch.randint(0, 256, IMAGE, dtype=torch.uint8),
    conv=lambda: nn.Conv2d(4, 2, 3),
)

for name, make in {
    "rnn_tanh": lambda: nn.RNN(8, 3, 2, batch_first=True),
    "rnn_relu": lambda: nn.RNN(8, 3, nonlinearity="relu", bias=False, batch_first=True),
    "gru_both_ways": lambda: nn.GRU(8, 3, 2, batch_first=True, bidirectional=True, dropout=0.5),
    "gru_time_first": lambda: nn.GRU(8, 3),
    "lstm_both_ways": lambda: nn.LSTM(8, 3, 2, batch_first=True, bidirectional=True),
    "lstm_projected": lambda: nn.LSTM(8, 4, batch_first=True, proj_size=2),
}.items():
    around(name, lambda net, x: net.rnn(x), TOKENS, rnn=make)
around(
    "gru_last_of_both_ways",
    lambda net, x: net.rnn(x)[0][:, -1],
    TOKENS,
    rnn=lambda: nn.GRU(8, 3, batch_first=True, bidirectional=True),
)
around("lstm_unbatched", lambda net, x: net.rnn(x)[0], (5, 8), rnn=lambda: nn.LSTM(8, 3))
around("gru_cell", lambda net, x, h: net.cell(x, h), ROW, (1, 3), cell=lambda: nn.GRUCell(6, 3))
around("lstm_cell", lambda net, x: net.cell(x), ROW, cell=lambda: nn.LSTMCell(6, 3))
around(
    "conv_then_gru",
    lambda net, x: net.rnn(net.conv(x).relu().transpose(1, 2))[1],
    SIGNAL,
    conv=lambda: nn.Conv1d(4, 3, 3),
    rnn=lambda: nn.GRU(3, 2, batch_first=True),
)
around(
    "cross_attention",
    lambda net, q, kv: net.attend(q, kv, kv),
    TOKENS,
    (1, 3, 6),
    attend=lambda: nn.MultiheadAttention(8, 4, kdim=6, vdim=6, batch_first=True),
)
around(
    "attention_with_masks",
    lambda net, x: net.attend(x, x, x, x[..., 0] > 2.5, attn_mask=torch.eye(5, dtype=torch.bool)),
    TOKENS,
    attend=lambda: nn.MultiheadAttention(8, 2, batch_first=True),
)
around(
    "causal_encoder",
    lambda net, x: net.layer(x, nn.Transformer.generate_square_subsequent_mask(5), is_causal=True),
    TOKENS,
    layer=lambda: nn.TransformerEncoderLayer(
        8, 2, 6, 0.1, "gelu", batch_first=True, norm_first=True
    ),
)
