"""Writes docs/operators.md from the front ends' own tables."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .keras import operators as keras
from .keras.operations import OPERATIONS
from .numpy.functions import FUNCTIONS, VIEWS
from .numpy.scipy_functions import UNDISPATCHED
from .onnx import operators as onnx
from .onnx.domains import OTHER_FAMILIES
from .tflite import operators as tflite
from .tflite.graph import CONTROL_FLOW, VARIABLES
from .torch import operators as torch

_PAGE = """\
# Operators

This page is generated: `python -m fpgaexpr.frontend.catalogue > docs/operators.md`.
[Importing](importing.md) gives the settings that are refused. Every operator works on every target.

## ONNX

Every opset is read, and local functions are inlined.

{onnx}

## TFLite

These include all the builtin operators of TFLite Micro. Custom operators are refused.
[Coming from TFLite Micro](from-tflite-micro.md) has the types and the limits.

{tflite}

## PyTorch

These are ATen's names. `torch.export` breaks most other functions and layers down into them, among
them the encoder layer, multi-head attention, recurrent cells and in-place writes. Any operator at
all may be applied to constants.

{torch}

## Keras

These are the names of the layers' classes. Any other layer, a Lambda and a subclassed model are
traced through the operations of `keras.ops` that they call. So are HGQ's layers.

{keras}

## NumPy

Python's operators, subscripts and assignment to subscripts, and these functions, with the methods
of the same names. `erf`, `erfc` and `expit` are SciPy's.

{numpy}

These are traced too.

{scipy}
"""


def _format_names(names: Iterable[str]) -> str:
    """Return operators' names as a sorted Markdown list, without ATen's overload suffixes."""
    operators = {
        re.sub(r"\.(default|dim|input|padding|self|src|value|vec|Tensor)$", "", n) for n in names
    }
    return ", ".join(f"`{name}`" for name in sorted(operators, key=lambda n: (n.lower(), n)))


def _format_table(families: Iterable[tuple[str, Iterable[str]]]) -> str:
    """Return a Markdown table with a row for each family of operators."""
    rows = [f"| {family} | {_format_names(names)} |" for family, names in families]
    return "\n".join(["| Family | Operators |", "|---|---|", *rows])


def page() -> str:
    """Return the text of docs/operators.md."""
    return _PAGE.format(
        onnx=_format_table([*onnx.FAMILIES.items(), *OTHER_FAMILIES.items()]),
        tflite=_format_table(
            [*tflite.FAMILIES.items(), ("Control flow", CONTROL_FLOW), ("Variables", VARIABLES)]
        ),
        torch=_format_table(torch.FAMILIES.items()),
        keras=_format_table([*keras.FAMILIES.items(), ("`keras.ops`", OPERATIONS)]),
        numpy=_format_names([*FUNCTIONS, *VIEWS]),
        scipy=_format_table((f"`{module}`", names) for module, names in UNDISPATCHED.items()),
    )


if __name__ == "__main__":
    print(page(), end="")
