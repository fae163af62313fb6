"""Reads a paceval folder as a program from one flat vector to another.

The folder holds a list of input variables, a list of formula names with a line for each layer, and
a text file for each formula.
"""

from __future__ import annotations

import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...errors import Error
from ...ir import Input, Layer, Output, Program, Type
from .assembly import Assembly
from .gather import Gatherer
from .operations import PacevalArithmetic
from .source import Fault, Source, locating_faults
from .syntax import NAME

VARIABLES, LAYERS = "paceval_variablesString.txt", "paceval_layerVariableNames.txt"

Finder = Callable[[str], Source]  # returns the file of a given name


def is_paceval(folder: Path) -> bool:
    """Return whether a folder holds any of the files that mark a paceval export."""
    places = [folder / name for name in (VARIABLES, LAYERS)]
    places += [folder / "formulas" / VARIABLES, folder / "formulas.zip"]
    return any(place.is_file() for place in places)


def read_paceval(folder: Path, type: Type = Type.REAL) -> Program:
    """Return the program of a paceval folder, which computes in the float type `type`."""
    with _open_formulas(folder) as find:
        variables, layers = (
            Source.read(folder / name) if (folder / name).exists() else find(name)
            for name in (VARIABLES, LAYERS)
        )
        return read_lists(variables, layers, find, type)


def read_lists(variables: Source, layers: Source, find: Finder, type: Type) -> Program:
    """Return the program for paceval's two lists. Its outputs are the last layer's formulas."""
    assembly = Assembly()
    gatherer = Gatherer(PacevalArithmetic(type, type), assembly, exact=type is not Type.REAL)
    names = [name for line in _names_by_line(variables) for name, _ in line]
    assembly.begin("x", variables, 0)
    source = Input(assembly.new_name("_in"), (len(names),), type)
    assembly.add_input(source)
    with locating_faults(variables, 0):
        gatherer.add_value(names, source.name)
    lines = _names_by_line(layers)
    for line in lines:
        family = line[0][0].rpartition("_")[0] or line[0][0]
        assembly.layer = Layer(family)
        for name, at in line:
            formula = find(f"{name}.txt")
            try:
                gatherer.add(name, family, formula)
            except Fault as fault:
                raise layers.error(at, *fault.args) from None
    gatherer.build()
    with locating_faults(layers, lines[-1][0][1]):
        output = Output(gatherer.collect([name for name, _ in lines[-1]]), (len(lines[-1]),))
    return assembly.validate(Program((source,), tuple(assembly.nodes), (output,)))


@contextmanager
def _open_formulas(folder: Path) -> Iterator[Finder]:
    """Yield a function that reads a file from `formulas/`, or else from `formulas.zip`."""
    loose, packed = folder / "formulas", folder / "formulas.zip"
    if loose.is_dir() or not packed.is_file():
        yield lambda name: Source.read(loose / name)
        return
    try:
        archive = zipfile.ZipFile(packed)
    except (OSError, zipfile.BadZipFile) as error:
        raise Error(f"cannot read {packed}: {error}") from error
    members = {member.rpartition("/")[2]: member for member in archive.namelist()}

    def find(name: str) -> Source:
        if name not in members:
            raise Error(f"{packed} has no {name}")
        return Source.read(zipfile.Path(archive, members[name]))

    with archive:
        yield find


def _names_by_line(source: Source) -> list[list[tuple[str, int]]]:
    """Return the names on each line that has any, each with its offset in the text."""
    lines = []
    for line in re.finditer(r"\S.*", source.text):
        words = re.finditer(r"\S+", line[0])
        lines.append([(word[0], line.start() + word.start()) for word in words])
        for name, at in lines[-1]:
            if not re.fullmatch(NAME, name, re.ASCII):
                raise source.error(at, f"{name[:20]!a} is not a name", "put spaces between names")
    if not lines:
        raise source.error(0, "there are no names here")
    return lines
