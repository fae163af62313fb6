"""Programs on disk: a NumPy archive of arrays and one JSON document. Reading runs no code."""

from __future__ import annotations

import dataclasses
import io
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error
from .affine import Affine, Axis
from .expr import Expr, Op, walk
from .load import Indirect, Load, Table
from .program import Input, Layer, Output, Program, Scan, Stage, State
from .types import Array, Type

FORMAT = 2

_RECORDS = (Affine, Axis, Indirect, Input, Layer, Load, Output, Program, Scan, Stage, State)


def dumps(value: object) -> bytes:
    """Any nest of tuples, mappings, arrays and dataclasses around parts of the IR."""
    writer = _Writer()
    root = writer.encode(value)
    document = {"format": FORMAT, "shared": writer.shared, "root": root}
    text = np.frombuffer(json.dumps(document, separators=(",", ":")).encode(), np.uint8)
    buffer = io.BytesIO()
    np.savez_compressed(buffer, *writer.arrays, document=text)
    return buffer.getvalue()


def load(
    path: Path,
    records: Iterable[type] = (),
    migrations: Mapping[int, Mapping[str, Callable[..., object]]] | None = None,
) -> Any:
    """Return what `dumps` stored. `records` are the dataclasses that it may hold, beside the IR's.
    `migrations` has, for an earlier format, the functions that build records from their fields."""
    builders = {record.__name__: record for record in (*_RECORDS, *records)}
    try:
        with np.load(path) as archive:
            document = json.loads(archive["document"].tobytes())
            if document["format"] not in range(1, FORMAT + 1):
                raise Error(
                    f"{path} has format {document['format']}, and the latest known is {FORMAT}",
                    help="upgrade fpgaexpr, or compile the model again",
                )
            reader = _Reader(
                archive, {**builders, **(migrations or {}).get(document["format"], {})}
            )
            for entry in document["shared"]:
                reader.shared.append(reader.decode(entry))
            return reader.decode(document["root"])
    except Error:
        raise
    except Exception as error:  # a damaged archive can fail in any of the layers above
        raise Error(f"{path} is damaged: {error}", help="compile the model again") from None


class _Writer:
    """Everything but a plain value becomes a list that starts with its kind."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.shared: list[Any] = []  # tables and expressions, each after those that it uses
        self._places: dict[Expr | Table, int] = {}

    def encode(self, value: Any) -> Any:
        match value:
            case np.generic():
                return value.item()
            case None | int() | float() | str():
                return value
            case Type():
                return ["type", value.value]
            case Table():
                if value not in self._places:
                    self._share(value, "table", value.name, value.data, value.type)
                return ["shared", self._places[value]]
            case Expr():
                if value not in self._places:
                    self._share_nodes(value)
                return ["shared", self._places[value]]
            case np.ndarray() if value.dtype.hasobject:
                return ["integers", self.encode(value.shape), *map(int, value.flat)]
            case np.ndarray():
                self.arrays.append(value)
                return ["array", len(self.arrays) - 1]
            case tuple() | list():
                return ["tuple", *map(self.encode, value)]
            case Mapping():
                return ["mapping", *map(self.encode, value.items())]
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return ["record", type(value).__name__, self.encode(fields)]

    def _share_nodes(self, root: Expr) -> None:
        for node in walk(root, stop=self._places.__contains__):
            if node not in self._places:
                self._share(node, "expr", node.op.value, node.type, node.args, node.detail)

    def _share(self, value: Expr | Table, kind: str, *parts: object) -> None:
        entry = [kind, *map(self.encode, parts)]
        self._places[value] = len(self.shared)
        self.shared.append(entry)


class _Reader:
    def __init__(
        self, archive: Mapping[str, Array], records: Mapping[str, Callable[..., object]]
    ) -> None:
        self.shared: list[Any] = []
        self._archive = archive
        self._records = records

    def decode(self, entry: Any) -> Any:
        if not isinstance(entry, list):
            return entry
        match entry[0], [self.decode(part) for part in entry[1:]]:
            case "shared", [place]:
                return self.shared[place]
            case "tuple", items:
                return tuple(items)
            case "type", [name]:
                return Type(name)
            case "expr", [op, type, args, detail]:
                return Expr(Op(op), type, args, detail)
            case "table", [name, data, type]:
                return Table(name, data, type)
            case "integers", [shape, *items]:
                return np.array(items, object).reshape(shape)
            case "array", [place]:
                return self._archive[f"arr_{place}"]
            case "mapping", items:
                return dict(items)
            case "record", [name, fields]:
                return self._records[name](**fields)
        raise ValueError(f"unknown entry {entry[0]!r}")
