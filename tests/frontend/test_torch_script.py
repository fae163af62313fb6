"""TorchScript, in memory and in files, held to the module that it was made from."""

import pytest
import torch
from oracle import assert_close, assert_matches
from torch import nn

import fpgaexpr as fx

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

X = torch.randn(1, 3, 4, generator=torch.Generator().manual_seed(0))


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 5, batch_first=True)
        self.heads = nn.ModuleList([nn.Linear(5, 5), nn.Linear(5, 5)])

    def forward(self, x):
        y, _ = self.gru(x)
        result = torch.empty(x.size(0), 2, 5)
        for i, head in enumerate(self.heads):
            if x.dim() == 3:
                y = head(y).relu_()
            result[:, i] = y[:, -1]
        return result.unsqueeze_(1).view(x.size(0), -1) * torch.tensor([2.0])


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 2)

    def forward(self, tokens, gain):
        return self.table(tokens) * gain


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Listing(nn.Module):
    def forward(self, x):
        values: list[float] = x.flatten().tolist()
        return x * values[0]


def convolution():
    return nn.Sequential(nn.Conv1d(3, 2, 2), nn.BatchNorm1d(2), nn.ELU())


def encoder():
    return nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, norm_first=True)


@pytest.mark.parametrize(
    ("build", "convert"),
    [
        (Looped, torch.jit.script),
        (encoder, torch.jit.script),
        (convolution, lambda model: torch.jit.freeze(torch.jit.trace(model, X))),
    ],
)
def test_a_module_matches_the_one_that_it_was_made_from(build, convert):
    torch.manual_seed(0)
    model = build().eval()
    program = fx.trace(convert(model), X)
    assert_close(program(-2 * X), model(-2 * X).detach().numpy())


def test_a_function_is_traced():
    def squash(x):
        return x.tanh() * 2

    assert_matches(fx.trace(torch.jit.script(squash), X).traced)


@pytest.mark.parametrize(
    ("model", "words"),
    [(Branching, r"test_torch_script.py:\d+\) branches on"), (Listing, "out of torch")],
)
def test_reading_an_input_is_refused(model, words):
    with pytest.raises(fx.Error, match=words):
        fx.trace(torch.jit.script(model().eval()), X)


def test_a_file_needs_trust_and_shapes_and_its_input_types_are_found(tmp_path):
    model, path = Tokens().eval(), tmp_path / "net.pt"
    torch.jit.script(model).save(path)
    with pytest.raises(fx.Error, match="--trust"):
        fx.load(path)
    with pytest.raises(fx.Error, match="--shape gain="):
        fx.compile(fx.load(path, trust=True, shapes={"tokens": (1, 3)}), "c")
    program = fx.load(path, trust=True, shapes={"tokens": (1, 3), "gain": (1, 1, 2)})
    inputs = torch.tensor([[4, 0, 2]]), torch.tensor([[[0.5, -1.5]]])
    assert_close(program(*inputs), model(*inputs).detach().numpy())


def test_a_file_without_a_model_is_refused(tmp_path):
    torch.save(Tokens().state_dict(), tmp_path / "weights.pth")
    with pytest.raises(fx.Error, match="holds weights"):
        fx.load(tmp_path / "weights.pth", trust=True)
    (tmp_path / "damaged.pt").write_bytes((tmp_path / "weights.pth").read_bytes()[:200])
    with pytest.raises(fx.Error, match="torch cannot read") as refusal:
        fx.load(tmp_path / "damaged.pt", trust=True)
    assert "the whole file was copied" in refusal.value.help
