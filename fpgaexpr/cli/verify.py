"""`fpgaexpr verify`."""

from __future__ import annotations

import json
import math
from argparse import Namespace

from ..api.design import Design
from ..errors import Error, GoalError, VerificationError
from ..samples import read_labels
from .sources import open_samples, reading_of


def main(args: Namespace) -> None:
    design = Design.read(args.folder)
    inputs = open_samples(args.inputs, design.compiled.model, args) if args.inputs else ()
    if args.label_column and (args.labels or not args.inputs):
        raise Error("--label-column names a column of --inputs, and takes the place of --labels")
    source = args.inputs if args.label_column else args.labels
    labels = None if source is None else read_labels(source, reading_of(args))
    try:
        result = design.verify(*inputs, labels=labels, port=args.port)
    except (VerificationError, GoalError) as error:
        if args.json:
            print(json.dumps({"exact": isinstance(error, GoalError), "error": error.message}))
        raise
    entries = {k: None if v == math.inf else v for k, v in result.as_dict().items()}
    print(json.dumps(entries) if args.json else result)
