"""`fpgaexpr inspect`."""

from __future__ import annotations

from argparse import Namespace

from ..api.diff import model_of
from ..report.overview import overview
from .sources import open_batch, open_models_or_designs


def main(args: Namespace) -> None:
    (subject,) = open_models_or_designs([args.model], args)
    program = model_of(subject)
    inputs = open_batch(program, args).arrays if args.inputs else None
    print(overview(program))
    if args.precision:
        from ..floats.precision import precision_table

        print(f"\n{precision_table(program, inputs)}")
