"""`fpgaexpr diff`."""

from __future__ import annotations

from argparse import Namespace

from ..api.diff import compare, model_of
from ..errors import Error, VerificationError
from .sources import open_batch, open_models_or_designs


def main(args: Namespace) -> None:
    a, b = open_models_or_designs([args.model, args.other], args)
    try:
        batch = open_batch(model_of(a), args)
    except Error:  # a paceval folder has one flat input, so the file may fit only the other side
        batch = open_batch(model_of(b), args)
    difference = compare(a, b, batch.arrays, args.tolerance)
    print(difference)
    if not difference.same:
        raise VerificationError(f"{args.model} and {args.other} differ")
