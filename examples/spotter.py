"""Train a spotter of whistles, and run it from raw samples on an emulated board, a hop at a time.

python examples/spotter.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fpgaexpr as fx

RATE, FRAME, HOP, BANDS = 8000, 128, 64, 12
CLIP = FRAME + 11 * HOP
SOUNDS = ("noise", "rising", "falling")


def record(labels, rng):
    """Return a clip of each sound, at levels that span 40 dB."""
    time, count = np.arange(CLIP) / RATE, (len(labels), 1)
    slope = np.array([0, 8000, -8000])[labels, None]  # in Hz a second
    whistle = np.sin(2 * np.pi * (rng.uniform(1200, 2400, count) + slope * time / 2) * time)
    sound = whistle * (labels[:, None] > 0) + 0.5 * rng.normal(size=(len(labels), CLIP))
    return np.float32(sound * 10 ** rng.uniform(-2.7, -0.7, count))


class Spotter(nn.Module):
    def __init__(self):
        super().__init__()
        edges, bins = np.geomspace(4, FRAME / 2, BANDS + 2), np.arange(FRAME // 2 + 1)
        bands = np.float32([np.interp(bins, edges[b : b + 3], [0, 1, 0]) for b in range(BANDS)])
        self.register_buffer("bands", torch.tensor(bands))
        self.register_buffer("window", torch.hann_window(FRAME))
        self.features = nn.Sequential(nn.BatchNorm1d(BANDS), nn.Conv1d(BANDS, 24, 5), nn.ReLU())
        self.head = nn.Linear(24, len(SOUNDS))

    def forward(self, sound):
        bins = torch.stft(sound, FRAME, HOP, window=self.window, center=False, return_complex=True)
        return self.head(self.features(torch.log(self.bands @ bins.abs() ** 2 + 1e-6)).mean(2))


def train(clips, labels):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # more only wait for each other on a network this small
    model, clips, labels = Spotter(), torch.tensor(clips), torch.tensor(labels)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in torch.randint(len(clips), (600, 64)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(clips[batch]), labels[batch]).backward()
        optimiser.step()
    return model.eval()


def main(out):
    rng = np.random.default_rng(0)
    labels, truth = rng.integers(len(SOUNDS), size=2000), rng.integers(len(SOUNDS), size=100)
    clips, unseen = record(labels, rng), record(truth, rng)
    print(f"Training on {len(clips):,} synthetic clips", flush=True)
    program = fx.trace(train(clips, labels), torch.tensor(clips[:1]))

    design = fx.compile(
        program, number="int8", samples=clips[:500], stateful=True, board="microbit", name="spotter"
    )
    design.write(out)
    print(f"\n{design}\n")

    # The clips follow each other with no gap. The last hop of each gives the decision on that clip.
    hops = unseen.reshape(-1, HOP)
    heard = design(hops).reshape(len(unseen), -1, len(SOUNDS))[:, -1].argmax(1)
    expected = program(unseen).reshape(len(unseen), -1).argmax(1)
    print(f"Of {len(unseen)} unseen clips, the float model gets {np.sum(expected == truth)} right,")
    print(f"and the int8 stream {np.sum(heard == truth)}.\n")
    print(fx.Design.read(out).verify(hops[:200]))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/spotter"))
