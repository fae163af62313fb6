"""Records on disk: a NumPy archive of arrays and one JSON document. Reading it runs no code."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import Error
from ..ir.expr import Expr, Op, walk
from ..ir.load import Table
from ..ir.types import Array, Type

# For each earlier format, by a record's stored name: a function that updates its fields in place
# to those of the next format.
Migrations = Mapping[int, Mapping[str, Callable[[dict[str, Any]], None]]]


class StoredRecord(NamedTuple):
    """How one dataclass is stored."""

    kind: type
    attributes: Mapping[str, str]  # by the name under which each is stored
    build: Callable[..., object]  # takes the attributes as keywords


class Schema(NamedTuple):
    """The current format of an archive, and the way to it from each earlier one."""

    format: int
    records: Mapping[str, StoredRecord]  # by stored name
    migrations: Migrations

    def build(self, name: str, stored: dict[str, Any], format: int) -> object:
        """Return the record whose fields were stored in this format or an earlier one."""
        for earlier in range(format, self.format):
            if migrate := self.migrations[earlier].get(name):
                migrate(stored)
        record = self.records[name]
        return record.build(**{record.attributes[key]: value for key, value in stored.items()})


def dumps(value: object, schema: Schema) -> bytes:
    """Return the archive of any nest of tuples, mappings, arrays, expressions and records."""
    writer = _Writer(schema)
    root = writer.encode(value)
    document = {"format": schema.format, "shared": writer.shared, "root": root}
    text = np.frombuffer(json.dumps(document, separators=(",", ":")).encode(), np.uint8)
    buffer = io.BytesIO()
    np.savez_compressed(buffer, *writer.arrays, document=text)
    return buffer.getvalue()


def load(path: Path, schema: Schema) -> Any:
    """Return what `dumps` stored, in the schema's format or an earlier one."""
    try:
        with np.load(path) as archive:
            document = json.loads(archive["document"].tobytes())
            if document["format"] not in range(1, schema.format + 1):
                raise Error(
                    f"{path} has format {document['format']}, and the latest is {schema.format}",
                    help="upgrade fpgaexpr, or compile the model again",
                )
            reader = _Reader(archive, partial(schema.build, format=document["format"]))
            for entry in document["shared"]:
                reader.shared.append(reader.decode(entry))
            return reader.decode(document["root"])
    except Error:
        raise
    except Exception as error:  # a damaged archive can fail in any of the layers above
        raise Error(f"{path} is damaged: {error}", help="compile the model again") from None


class _Writer:
    """Encodes values as JSON. Everything but a plain value becomes a list that starts with its
    kind."""

    def __init__(self, schema: Schema) -> None:
        self._records = {r.kind: (name, r.attributes) for name, r in schema.records.items()}
        self.arrays: list[Array] = []
        self.shared: list[Any] = []  # tables and expressions, each after those that it uses
        self._places: dict[Expr | Table, int] = {}

    def encode(self, value: Any) -> Any:
        """Return the JSON form of a value. Arrays, tables and expressions become references."""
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
        name, attributes = self._records[type(value)]
        fields = {key: getattr(value, attribute) for key, attribute in attributes.items()}
        return ["record", name, self.encode(fields)]

    def _share_nodes(self, root: Expr) -> None:
        for node in walk(root, stop=self._places.__contains__):
            if node not in self._places:
                self._share(node, "expr", node.op.value, node.type, node.args, node.detail)

    def _share(self, value: Expr | Table, kind: str, *parts: object) -> None:
        entry = [kind, *map(self.encode, parts)]
        self._places[value] = len(self.shared)
        self.shared.append(entry)


class _Reader:
    """Decodes what `_Writer` encoded."""

    def __init__(
        self, archive: Mapping[str, Array], build: Callable[[str, dict[str, Any]], object]
    ) -> None:
        self.shared: list[Any] = []
        self._archive = archive
        self._build = build

    def decode(self, entry: Any) -> Any:
        """Return the value that a JSON entry stands for."""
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
                return self._build(name, fields)
        raise ValueError(f"unknown entry {entry[0]!r}")
