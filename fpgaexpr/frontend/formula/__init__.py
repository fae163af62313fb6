"""The formula front end, which reads `.fx` files and paceval folders into programs.

`syntax` and `statements` parse the text, `operations` gives it meaning, and `assembly` collects the
stages. An indexed formula is one stage as it stands (`indexed`). Scalar formulas, of which a
network has thousands, are grouped into a few stages (`gather`, `pattern` and `leaves`).
"""

from __future__ import annotations

from pathlib import Path

from ... import progress
from ...errors import Error
from ..traced import TracedModel
from .document import read_document
from .paceval import is_paceval, read_paceval
from .source import Source


def load(path: Path | str) -> TracedModel:
    """Read an `.fx` file, a folder that holds exactly one, or a paceval folder."""
    path = Path(path)
    with progress.step(f"Reading {path.name}"):
        if path.is_dir():
            if is_paceval(path):
                return TracedModel(read_paceval(path))
            files = sorted(path.glob("*.fx"))
            if len(files) != 1:
                raise Error(f"{path} holds {len(files)} .fx files", "name the file to read")
            (path,) = files
        return TracedModel(read_document(Source.read(path), stored=False))
