"""The files of a formula design."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

import numpy as np

from ...ir import Program, Type
from ...lowered import Lowered
from ...request import Request
from ..manifest import FormulaManifest, common_fields
from ..target import Emitted, Vectors
from .latex import latex_document
from .notation import numerals
from .paceval import LISTS, flat_rows, paceval_files
from .plain import plain_text
from .scalar import scalar_text
from .symbolic import sympy_module

_MOST_VECTOR_NUMBERS = 100_000
_COMMENTS = {".tex": "%.*", ".py": "#.*"}  # the pattern of a comment, by a file's suffix
_BENCH = "test/bench.py"
_TEST = f"PYTHON ?= python3\n\n.PHONY: test\ntest:\n\t$(PYTHON) {_BENCH}\n"
_TYPESET = "\n{name}.pdf: {name}.tex\n\tpdflatex -halt-on-error $<\n"
_USAGE = {
    "plain": "`{name}.fx` has one indexed formula a stage, and then the tables.",
    "scalar": "`{name}.fx` has one formula a neuron.",
    "paceval": "`formulas/` has one file a formula, and `examples/` has inputs and their outputs.",
    "latex": "`make {name}.pdf` typesets the formulas. `{name}.fx` has their tables.",
    "sympy": "`{name}.py` defines SymPy expressions. `{name}.fx` has the same formulas as text.",
}


def emit(program: Program, lowered: Lowered, request: Request, vectors: Vectors) -> Emitted:
    """Return the formulas in the requested syntax, with their vectors and their bench.

    LaTeX and SymPy are views, which cannot be read back, so an `.fx` file goes with them.
    """
    syntax, name = request.syntax, request.name
    views: dict[str, str] = {}
    if syntax == "latex":
        views[f"{name}.tex"] = latex_document(program)
    elif syntax == "sympy":
        views[f"{name}.py"] = sympy_module(program, request.closed)
    if syntax == "paceval":
        files = paceval_files(program, vectors)
        sources: tuple[str, ...] = LISTS
    else:
        ports, sources = (lowered.inputs, lowered.outputs), (*views, f"{name}.fx")
        if syntax == "scalar":
            text = scalar_text(program, *ports, request.closed)
        else:
            text = plain_text(program, *ports)
        files = {**views, f"{name}.fx": text, **_vector_files(vectors)}
    files[_BENCH] = Path(__file__).with_name("bench.py").read_text("utf-8")
    files["Makefile"] = _TEST + (_TYPESET.format(name=name) if syntax == "latex" else "")
    size = sum(len(text) for path, text in files.items() if path in sources or "formulas/" in path)
    return Emitted(
        files,
        FormulaManifest(
            **common_fields(lowered, request),
            top=name,
            sources=sources,
            syntax=syntax,
            characters=size,
            views={path: digest(path, text) for path, text in views.items()},
        ),
        f"{_USAGE[syntax].format(name=name)} `fpgaexpr` reads this folder back as a model, and "
        "`make` checks the formulas against the stored vectors with nothing but Python.",
        (("Formulas", f"{size:,} characters in the syntax {syntax}"),),
    )


def digest(path: str, text: str) -> str:
    """Hash a LaTeX or SymPy file, ignoring its comments, blank lines and line ends."""
    lines = re.sub(_COMMENTS[Path(path).suffix], "", text).splitlines()
    return hashlib.sha256("\n".join(filter(None, map(str.rstrip, lines))).encode()).hexdigest()


def _vector_files(vectors: Vectors) -> dict[str, str]:
    """Return CSV files with a line of stored values a sample, or none if one is too large."""
    ports = {"inputs": flat_rows(vectors.inputs), "outputs": flat_rows(vectors.outputs)}
    rows = _MOST_VECTOR_NUMBERS // sum(values.shape[1] for values in ports.values())
    return {
        f"vectors/{name}.csv": "".join(
            ",".join(numerals(row, Type.REAL)) + "\n" for row in np.asarray(values[:rows])
        )
        for name, values in ports.items()
        if rows
    }
