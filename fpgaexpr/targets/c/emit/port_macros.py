"""The macros that tell firmware each port's shape, scale and zero point."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np

from ....ir import Array, Shape
from ....ir.names import Namer, identifier
from .ports import Port


def port_macros(design: str, port: Port, ports: Sequence[Port]) -> Iterator[str]:
    """Yield the macros under the port's name in C, and then under its name in the model."""
    macros = {"RANK": str(len(port.shape) or 1), "SHAPE": _initialiser(port.shape or (1,))}
    if port.encoding.is_integer:
        macros |= _by_element("SCALE", port.encoding.scale.astype(np.float64), port.shape)
        macros |= _by_element("ZERO_POINT", port.encoding.zero_point.astype(np.int64), port.shape)
    if port.limits is not None:
        macros |= _by_element("MIN", port.limits[0].astype(np.int64), port.shape)
        macros |= _by_element("MAX", port.limits[1].astype(np.int64), port.shape)
        if port.encoding.divides_in_float32:
            yield "/* Divide in float32, as the model does, since that decides near a tie. */"
            macros["SCALE"] = f"({port.encoding.scale.item():.8e}f)"
    own_names = _own_names(ports)
    prefix, alias = (f"{design}_{name}".upper() for name in (port.name, own_names[port]))
    if _is_taken(port, ports):
        yield f"/* The model calls another port {port.name}, so use {alias}_* for this one. */"
        yield from (f"#define {alias}_{key} {value}" for key, value in macros.items())
        yield f"#define {alias}_COUNT {port.count}"
        return
    yield from (f"#define {prefix}_{key} {value}" for key, value in macros.items())
    if alias != prefix:
        yield from (f"#define {alias}_{key} {prefix}_{key}" for key in ("COUNT", *macros))


def varying_run(values: Array, shape: Shape) -> tuple[Array, int]:
    """Compress numbers that broadcast to `shape` into the shortest table, and a stride.

    Element `i`, in row-major order, has the entry `i // stride % len(table)`.
    """
    array = np.array(values, ndmin=len(shape))
    if array.min() == array.max():
        return array.ravel()[:1], 1
    varying = [d for d, size in enumerate(array.shape) if size > 1]
    first, last = varying[0], varying[-1] + 1
    table = np.broadcast_to(array.reshape(array.shape[first:last]), shape[first:last])
    return table.ravel(), math.prod(shape[last:])


def _is_taken(port: Port, ports: Sequence[Port]) -> bool:
    """Return whether the model gives another port the name that this one has in C."""
    return any(identifier(other.label) == port.name for other in ports if other is not port)


def _own_names(ports: Sequence[Port]) -> dict[Port, str]:
    """Return the model's names for the ports, as distinct identifiers.

    If one could be mistaken for another port's name in C, as `input1` can, all start with `port_`.
    """
    namer = Namer()
    start = "port_" if any(_is_taken(port, ports) for port in ports) else ""
    return {port: namer.fresh(start + identifier(port.label)) for port in ports}


def _by_element(key: str, values: Array, shape: Shape) -> dict[str, str]:
    """Return one macro if all elements share a number, and otherwise those of a table."""
    table, stride = varying_run(values, shape)
    if len(table) == 1:
        return {key: f"({table.item()!r})"}
    listed = _initialiser(table.tolist())
    return {f"{key}S": listed, f"{key}S_LENGTH": str(len(table)), f"{key}S_STRIDE": str(stride)}


def _initialiser(numbers: Sequence[float]) -> str:
    return " \\\n    ".join(
        textwrap.wrap("{" + ", ".join(map(repr, numbers)) + "}", 88, break_on_hyphens=False)
    )
