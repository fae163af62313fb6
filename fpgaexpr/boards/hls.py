"""Joins the many streams of the IP from Vitis HLS into the two streams of a Verilog core."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..ir import Type
from ..passes.layout import Order
from ..targets.c.plan.types import BY_DTYPE
from ..targets.hls.widths import WIDEST_BEAT
from ..targets.manifest import HlsManifest, Side
from ..targets.packing import Packing


@dataclass(frozen=True)
class IpStream:
    """A port of the IP, and the part of the core's frame that it carries."""

    port: str
    offset: int
    bits: int
    beats: int


def packing(manifest: HlsManifest, side: Side) -> Packing:
    """Return where each tensor lies in the joined stream of one side."""
    tensors = []
    for tensor, stream in zip(manifest.tensors(side), manifest.streams[side], strict=True):
        scalar = BY_DTYPE[tensor.dtype]
        fields = [scalar.limits or (0, 0)] * stream.elements_per_beat
        order = Order(stream.shape, stream.axes)
        tensors.append((order, fields, Type.INT if scalar.limits else Type(scalar.dtype)))
    return Packing.of(tensors)


def streams(manifest: HlsManifest, side: Side) -> Iterator[IpStream]:
    """Yield each of the IP's ports on one side, with its place in the joined stream."""
    tensors = packing(manifest, side).tensors
    for fields, stream in zip(tensors, manifest.streams[side], strict=True):
        for n, port in enumerate(stream.ports):
            bits = min(WIDEST_BEAT, sum(fields.bits) - n * WIDEST_BEAT)
            yield IpStream(port, fields.offsets[0] + n * WIDEST_BEAT, bits, fields.beats)
