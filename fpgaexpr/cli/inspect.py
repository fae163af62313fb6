"""`fpgaexpr inspect`."""

from __future__ import annotations

from argparse import Namespace

from ..api.diff import model_of
from ..report.overview import overview
from .sources import open_batch, open_model_or_design


def main(args: Namespace) -> None:
    program = model_of(open_model_or_design(args.model, args.trust))
    inputs = open_batch(program, args).arrays if args.inputs else None
    print(overview(program))
    if args.precision:
        from ..floats.precision import precision_table

        print(f"\n{precision_table(program, inputs)}")
