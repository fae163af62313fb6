"""Mutate formula text, and demand that the readers give a program or an error with a place.

`python -m fuzz.formulas SECONDS [SEED]` runs it for longer.
"""

from __future__ import annotations

import random
import re
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fpgaexpr.errors import Error
from fpgaexpr.frontend.formula.document import read_document
from fpgaexpr.frontend.formula.paceval import read_lists
from fpgaexpr.frontend.formula.source import Source
from fpgaexpr.ir import Program, Type
from fpgaexpr.ir.evaluate import evaluate
from fpgaexpr.targets.formula.plain import plain_text

SEEDS = Path(__file__).parent.parent / "tests" / "formats"
PACEVAL = """\
in_1 in_2
l1_1 l1_2 l1_3;out_1 out_2
(1/(1+exp(-((((0+(0.5*in_1))+(-2.0e-5*in_2))+-0.25)))))
(((in_1 max (0-1)) max in_2) max in_1 max 0.0)
(((in_1<>0)*ln((1+in_2)))+((1-(in_1<>0))*-2^in_2))
(0+(0+l1_1+l1_2)*pi+(0+l1_2+0)*3)
(exp(l1_3)-1)"""
_TOKEN = re.compile(r"[\w.]+|\s+|.")
_ODD = [
    *["0", "1", "-1", "2", "7", "0.0", "1e999", "1e39", "9" * 30, "9" * 1100, str(1 << 63)],
    *["nan", "-inf", "\n", "\0", "\ufeff", "\u2212", "\u0663", "\xa0", "\x0b", '"', "\\", "#"],
    *_TOKEN.findall("()[]{},:=<>+-*/^&|min max else where end sum product lookup reshape if"),
    *["**", "<<", ">>", "<>", "int", "float", "to_bits", "from_bits", "bit_length", "xor", "neg"],
]
_KIN = [
    (r"[\d.]+", *_ODD[:11], "3", "64", "1.0", "2.5", "5000", "(1 << 62)", "(0-1)", "inf", "i", "k"),
    (r"[-+*/^<&|]", *"+-*/^<>&|=", "<<", ">>", " max ", " min "),
    (r"m(in|ax)|sum|product|xor", "min", "max", "sum", "product", "xor", "lookup", "reshape"),
    (r"abs|tanh|exp|float|sigmoid", "float", "to_bits", "from_bits", "bit_length", "round", "ln"),
]


def mutated(text: str, rng: random.Random) -> str:
    tokens = _TOKEN.findall(text)
    for _ in range(rng.choice([1, 1, 1, 2, 2, 3, 8])):
        at, other = (rng.randrange(len(tokens) + 1) for _ in range(2))
        here = "".join(tokens[at : at + 1])
        alike = [t for t in tokens if t[0].isdigit() == here[:1].isdigit() and t[0].isalnum()]
        span = rng.choice([0, 1, 1, 1, 1, 3, 12])
        if rng.random() < 0.5 and (kin := [k for k in _KIN if re.fullmatch(k[0], here)]):
            tokens[at] = rng.choice(kin[0][1:])  # stays grammatical, and so reaches further
            continue
        tokens[at : at + span] = rng.choice(
            [[], [rng.choice(_ODD)], tokens[other : other + span], [rng.choice(alike or _ODD)]]
        )
    lines = "".join(tokens).split("\n")
    if rng.random() < 0.1:
        lines.insert(rng.randrange(len(lines)), lines.pop(rng.randrange(len(lines))))
    return "\n".join(lines)


def read(text: str, paceval: bool, stored: bool) -> Program:
    if not paceval:
        return read_document(Source("case", text), stored)
    variables, layers, *formulas = (Source("case", line) for line in [*text.split("\n"), "", ""])
    files = iter(formulas)
    layers = Source("case", layers.text.replace(";", "\n"))
    type = Type.FLOAT32 if stored else Type.REAL
    return read_lists(variables, layers, lambda name: next(files, variables), type)


def try_case(text: str, paceval: bool, stored: bool) -> str:
    """Raises on a finding. What is accepted must run, and keep its values through writing."""
    try:
        program = read(text, paceval, stored)
    except Error as error:
        assert re.match(r"case:\d+:\d+: ", error.message), error.message
        return "refused"
    work = sum(np.prod([a.size for a in stage.domain], dtype=float) for stage in program.stages())
    if work + sum(value.size for value in program.values.values()) > 1e5:
        return "accepted"
    rng = np.random.default_rng(0)
    inputs = [rng.integers(-3, 4, (2, *source.shape)) for source in program.sources]
    try:
        written = plain_text(program)
    except Error:
        return "accepted"
    again = read(written, False, True)
    for ours, theirs in zip(evaluate(program, inputs), evaluate(again, inputs), strict=True):
        np.testing.assert_allclose(
            ours.astype(float).ravel(), theirs.astype(float).ravel(), 1e-6, 1e-9
        )
    return "accepted"


def cases(seed: int) -> Iterator[tuple[str, bool, bool]]:
    rng = random.Random(seed)
    texts = [path.read_text(encoding="utf-8") for path in sorted(SEEDS.glob("*.fx"))] + [PACEVAL]
    while True:
        text = rng.choice(texts)
        yield mutated(text, rng), text is PACEVAL, rng.random() < 0.5


def fuzz(seconds: float, seed: int) -> None:
    tally: Counter[str] = Counter()
    start = time.monotonic()
    for case in cases(seed):
        try:
            tally[try_case(*case)] += 1
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            finding = f"{type(error).__name__} in {place.name}"
            tally[finding] += 1
            if tally[finding] <= 3:
                print(f"finding: {finding}: {case!r}", flush=True)
        if time.monotonic() - start > seconds:
            break
    wall, cpu = time.monotonic() - start, time.process_time()
    print(f"Formula fuzzing, {wall:.0f} s, {cpu:.0f} s of CPU: {dict(tally)}", flush=True)


if __name__ == "__main__":
    fuzz(float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)
