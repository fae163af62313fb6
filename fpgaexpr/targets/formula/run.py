"""Runs a folder of formulas, by reading its files back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ... import progress
from ...errors import Error, VerificationError
from ...floats import expand_functions
from ...floats.lower import retype
from ...frontend.formula.document import read_document
from ...frontend.formula.paceval import read_paceval
from ...frontend.formula.source import Source
from ...ir import Array, Program, Type
from ...passes.stateful import run_steps
from ..manifest import FormulaManifest, PortEntry
from ..target import Run
from .project import digest


def run(
    folder: Path, manifest: FormulaManifest, inputs: Sequence[Array], probe: bool = False
) -> Run:
    """Read a folder's formulas and evaluate them on stored inputs. `probe` adds inner values."""
    try:
        with progress.step("Reading the formulas"):
            program = _read(folder, manifest)
    except Error as error:
        raise VerificationError(error.message, error.help) from error
    rows, shapes = len(inputs[0]), [port.shape for port in manifest.outputs]
    given = [x.reshape(rows, math.prod(x.shape[1:])) for x in inputs]
    sizes = [math.prod(shape) for shape in shapes]
    flat = manifest.syntax == "paceval"  # which has one input vector and one output vector
    if flat:
        given = [np.hstack(given)]
    expected = [x.shape[1] for x in given], [sum(sizes)] if flat else sizes
    found = tuple([math.prod(p.shape) for p in side] for side in (program.inputs, program.outputs))
    if found != expected:
        raise VerificationError(
            f"the formulas have inputs and outputs of sizes {found}, and the design has {expected}"
        )

    probes: dict[str, list[Array]] = {}
    # Scalar formulas are gathered into stages of their own, which the design does not have.
    stages = {node.name for node in program.nodes if manifest.keeps_stages}

    def observe(name: str, value: Array) -> None:
        if probe and name in stages:
            probes.setdefault(name, []).append(value.reshape(len(value), -1))

    with progress.step("Evaluating the formulas"):
        outputs, _ = run_steps(program, given, observe=observe)
    if flat:
        parts = np.split(outputs[0], np.cumsum(sizes)[:-1], axis=1)
        outputs = tuple(map(_as_port, parts, manifest.outputs))
    return Run(
        tuple(x.reshape(rows, *shape) for x, shape in zip(outputs, shapes, strict=True)),
        {name: np.concatenate(parts) for name, parts in probes.items()},
    )


def _as_port(values: Array, port: PortEntry) -> Array:
    """Turn -0 into 0 for an integer port, since paceval computes everything in floats."""
    return values + 0.0 if "int" in port.dtype else values


def _read(folder: Path, manifest: FormulaManifest) -> Program:
    """Return the program that the files now hold. Refuse a LaTeX or SymPy view that was edited."""
    for path, expected in manifest.views.items():
        if digest(path, Source.read(folder / path).text) != expected:
            message = f"{folder / path} no longer matches the formulas that it was written from"
            raise Error(message, "edit the .fx file, and compile that")
    if manifest.syntax == "paceval":
        number = manifest.number
        program = read_paceval(folder, Type(number if "float" in number else "float64"))
    else:
        program = read_document(Source.read(folder / manifest.sources[-1]), stored=True)
    return retype(program, Type.FLOAT64, expand_functions)
