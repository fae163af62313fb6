"""Train a digit classifier, compile it for all four targets, and verify each.

python examples/digits.py [FOLDER]
"""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import fpgaexpr as fx
from fpgaexpr.accuracy.wording import format_share
from fpgaexpr.cli.display import show_step
from fpgaexpr.progress import shown_by
from fpgaexpr.table import table


def train(images, labels):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # more only wait for each other on a network this small
    model = nn.Sequential(nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 10))
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1)
    for _ in range(300):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(torch.tensor(images)), torch.tensor(labels)).backward()
        optimiser.step()
    return model.eval()


def cost(manifest):
    if "interval" in manifest:
        return f"interval {manifest['interval']}, latency {manifest['latency']} clocks"
    if "ram_bytes" in manifest:
        return f"{manifest['flash_bytes']:,} B flash, {manifest['ram_bytes']:,} B RAM"
    return None


def main(out):
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    seen, unseen, seen_labels, unseen_labels = train_test_split(images, labels, random_state=0)

    print(f"Training on {len(seen):,} images of handwritten digits", flush=True)
    program = fx.trace(train(seen, seen_labels), torch.tensor(seen[:1]))

    print("Compiling", flush=True)
    hardware = fx.compile(
        program, "verilog", samples=seen, labels=seen_labels, agreement=0.99, name="digits"
    )
    print(f"\n{hardware}\n")
    designs = {
        "formula": fx.compile(program, "formula", samples=seen, name="digits"),
        "c": hardware.retarget("c"),
        "hls": hardware.retarget("hls"),
        "verilog": hardware,
    }

    rows = []
    for target, design in designs.items():
        print(f"Verifying {out / target}", flush=True)
        design.write(out / target)
        result = fx.Design.read(out / target).verify(unseen, labels=unseen_labels)
        correct = (design(unseen).argmax(axis=1) == unseen_labels).sum()
        rows.append(
            (
                target,
                design.manifest["number"],
                "yes" if result.exact else "NO",
                format_share(result.agreement * len(unseen), len(unseen)),
                format_share(correct, len(unseen)),
                cost(design.manifest),
            )
        )
    print(f"\nOn {len(unseen)} unseen images, against the float model:\n")
    print(table(("target", "number", "exact", "agreement", "accuracy", "cost"), rows))
    print(f"\nC, HLS and Verilog give the same bits. Open {out / 'verilog' / 'report.html'}")


if __name__ == "__main__":
    with shown_by(show_step):
        main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/demo"))
