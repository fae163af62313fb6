"""`fpgaexpr run`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence

import numpy as np

from ..api.design import Design
from ..api.diff import model_of
from ..errors import Error
from ..ir import Array, Type, wide
from ..ir.names import Namer
from ..lowered import Encoding
from ..passes.stateful import run_steps
from ..samples.reading import SampleFile
from ..samples.results import check_destination, is_text, write_results
from ..verify.promise import Saturation
from .sources import open_batch, open_models_or_designs


def main(args: Namespace) -> None:
    (subject,) = open_models_or_designs([args.model], args)
    if args.port and not isinstance(subject, Design):
        raise Error("--port needs a compiled folder", help="compile the model with --board")
    model = model_of(subject)
    check_destination(args.output, len(model.outputs))
    batch = open_batch(model, args)
    if args.output.exists() and args.output.samefile(SampleFile.named(args.inputs).path):
        raise Error(f"{args.output} holds the inputs", help="write the outputs to another file")

    if isinstance(subject, Design):
        stored = subject.run_stored(batch.arrays, args.port)
        outputs = subject.compiled.decode(stored)
        _report_saturation(subject, batch.arrays)
        if is_text(args.output):
            outputs = tuple(map(_all_digits, subject.compiled.lowered.outputs, stored, outputs))
    else:
        outputs, _ = run_steps(model, batch.arrays)
    namer = Namer(["file", "allow_pickle"])  # numpy.savez takes these for itself
    names = [namer.fresh(output.title) for output in model.outputs]
    results = dict(zip(names, batch.shape_outputs(outputs), strict=True))
    write_results(args.output, results, len(batch.arrays[0]))


def _report_saturation(design: Design, inputs: Sequence[Array]) -> None:
    """Tell the user how many rows met the limits of an integer design's ports."""
    compiled = design.compiled
    if any(encoding.is_integer for encoding in compiled.lowered.inputs):
        expected, _ = run_steps(compiled.model, inputs)
        print(Saturation.of(compiled, inputs, expected), file=sys.stderr)


def _all_digits(encoding: Encoding, stored: Array, real: Array) -> Array:
    """Return a float80 or float128 output as decimal text, which holds what float64 cannot."""
    type = {"longdouble": Type.FLOAT80, "binary128": Type.FLOAT128}.get(encoding.dtype)
    return (
        real if type is None else np.vectorize(lambda value: wide.to_decimal(value, type))(stored)
    )
