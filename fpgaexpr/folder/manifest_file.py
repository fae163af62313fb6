"""Writes and reads `manifest.json`."""

from __future__ import annotations

import json
from pathlib import Path

import msgspec

from ..errors import Error
from ..targets.manifest import FORMAT, RECORDS, Manifest
from .writer import is_half_written

MANIFEST = "manifest.json"


class _Heading(msgspec.Struct):
    """The fields that say how to read the rest."""

    format: int
    target: str = ""


def manifest_text(manifest: Manifest) -> str:
    """Return the JSON, with one line for each key and for each record in a list."""

    def text(value: object) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        return json.dumps(value)

    lines = (f'  "{key}": {text(value)}' for key, value in manifest.as_dict().items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def read_manifest(folder: Path) -> Manifest:
    """Return a folder's manifest as the record of its target."""
    path = folder / MANIFEST
    if is_half_written(folder):
        raise Error(
            f"the compile that wrote {folder} did not finish, so its files are of two designs",
            help="compile the model into it again",
        )
    try:
        document = json.loads(path.read_bytes())
        heading = msgspec.convert(document, _Heading)
        if heading.format != FORMAT:
            raise Error(
                f"{path} has format {heading.format}, and this fpgaexpr reads {FORMAT}",
                help="upgrade fpgaexpr, or compile the model again",
            )
        return msgspec.convert(document, RECORDS.get(heading.target, Manifest))
    except OSError as error:
        raise Error(
            f"cannot read {path}: {error.strerror}",
            help="name a folder that `fpgaexpr compile` wrote",
        ) from None
    except (ValueError, msgspec.ValidationError) as error:
        raise Error(f"{path} is damaged: {error}", help="compile the model again") from None
