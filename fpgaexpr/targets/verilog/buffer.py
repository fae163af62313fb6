"""The module between a stream and one load: a ring, and the counts that make both sides wait."""

from __future__ import annotations

from ...hardware.schedule.edges import Edge, Stream
from ...ir.types import bit_width
from .loops import Loops
from .module import Module, literal
from .ring import Ring


def claim_bits(stream: Stream) -> int:
    return bit_width(0, stream.claim)


def buffer(design: str, role: str, edge: Edge) -> Module:
    stream, window, banks = edge.stream, edge.window, edge.banks
    module = Module(
        design,
        role,
        f"Holds {edge.depth} elements of {stream.name}, in {banks.count} banks of "
        f"{banks.word}-element words.\nThe writer claims room before it computes, and the reader "
        f"has its taps {edge.read_latency} clocks after a step.",
    )
    loops = Loops(module, window.loops)
    module.input("clk")
    module.input("rst")
    module.output("has_room")
    module.input("write_claim", claim_bits(stream))
    written = {"valid": None, "data": stream.beat * stream.bits}
    written.update({"short": None} if stream.short_beat else {})
    for role, width in written.items():
        module.input(f"write_{role}", width)
    module.output("has_data")
    for flag in (loops.step, *map(loops.last, loops.axes)):
        module.input(flag)
    module.output("taps", len(edge.taps[0]) * stream.bits)

    for (role, width), name in zip(written.items(), ("write", "word", "is_short"), strict=False):
        signal = f"write_{role}"
        for wait in range(edge.write_delay):
            later = module.reg(f"write_{role}_{wait}", width)
            module.clocked([f"{later} <= {signal}{' && !rst' * (role == 'valid')};"])
            signal = later
        module.wire(name, width, signal)
    _flow_control(module, edge, loops)
    Ring(module, edge, loops).build()
    return module


def count_bits(edge: Edge) -> int:
    """Of the signed counts of elements."""
    window, slack = edge.window, edge.depth + edge.stream.claim
    low = min(-window.size - slack, window.needed.low, window.dead.low)
    return bit_width(low, max(window.size + slack, window.needed.high, window.dead.high))


def _flow_control(module: Module, edge: Edge, loops: Loops) -> None:
    stream, window, width = edge.stream, edge.window, count_bits(edge)

    def number(value: int) -> str:
        return literal(value, width)

    def at_least(a: str, b: str) -> str:
        return f"$signed({a}) >= $signed({b})"

    module.section("Counts of elements, from the start of the frame that is being read.")
    module.wire("frame_read", value=f"step && {loops.all_last()}" if loops.axes else "step")
    size, prefill = window.size, window.size * edge.prefilled

    def change(read: int) -> str:
        written = number(stream.beat - read)
        if stream.short_beat:
            written = f"(is_short ? {number(stream.short_beat - read)} : {written})"
        return f"(write ? {written} : {number(-read)})"

    module.wire("change", width, f"frame_read ? {change(size)} : {change(0)}")
    module.update(module.reg("arrived", width), number(prefill), "arrived + change")
    # The next claim fits once everything before this position is dead.
    claim = f"{{{width - claim_bits(stream)}'d0, write_claim}}"
    module.update(
        module.reg("in_the_way", width),
        number(prefill + stream.claim - edge.depth),
        f"in_the_way + {claim} + (frame_read ? {number(-size)} : {number(0)})",
    )

    needed, dead = window.needed, window.dead
    has_data = at_least("arrived", loops.follow("needed", needed, width))
    if needed.low < 1 and not edge.feedback:
        has_data += f" && {at_least('arrived', number(1))}"
    if needed.high > size:
        has_data = f"({has_data}) || {at_least('arrived', number(size))}"
    module.assign("has_data", has_data)

    has_room = at_least(loops.follow("dead", dead, width), "in_the_way")
    if dead.high > size:
        has_room += f" && {at_least(number(size), 'in_the_way')}"
    if dead.low < 0:
        has_room = f"({has_room}) || {at_least(number(0), 'in_the_way')}"
    module.assign("has_room", has_room)
