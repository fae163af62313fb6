"""`fpgaexpr compile`."""

from __future__ import annotations

import shlex
from argparse import Namespace
from typing import Any

from ..api.compile import compile
from ..api.program import Program
from ..api.settings import DATA
from ..errors import Error
from ..folder.writer import untouched_files
from ..request import OPTIONS
from .sources import open_model


def main(args: Namespace) -> None:
    untouched_files(args.output)  # refuses somebody else's folder before the long work
    program = open_model(args.model, args.trust)
    design = compile(program, **compile_options(args, program))
    design.write(args.output, force=args.force)
    print(design)
    print(f"\nWritten. Check it with: fpgaexpr verify {shlex.quote(str(args.output))}")


def compile_options(args: Namespace, program: Program) -> dict[str, Any]:
    """The arguments of `fpgaexpr.compile`, with the files still to be read."""
    options = {key: getattr(args, key) for key in (*OPTIONS, *DATA)}
    if ranges := args.input_range:
        if len(ranges) not in (1, count := len(program.ir.inputs)):
            raise Error(
                f"--input-range is given {len(ranges)} times, and the model has {count} input(s)",
                help="give it once for all inputs, or once for each",
            )
        options["input_range"] = ranges if len(ranges) > 1 else ranges[0]
    if args.lanes:
        options["lanes"] = {}
        for layer, axes in args.lanes:
            options["lanes"].setdefault(layer, {}).update(axes)
    return options
