"""The module between a stream and one load: a ring buffer, and the flow control of both sides."""

from __future__ import annotations

from ...hardware.schedule.edges import Edge, Stream
from ...ir.types import bit_width
from .loops import LoopNest
from .module import Module
from .ring import RingBuffer
from .ring_writer import Beat, RingWriter
from .signals import Expression, Signal, mux, signed


def stream_widths(stream: Stream) -> dict[str, int]:
    """Return the width of each signal that a stream's writer drives, by the end of its name."""
    widths = {"claim": bit_width(0, stream.claim), "valid": 1, "data": stream.beat * stream.bits}
    return {**widths, "short": 1} if stream.short_beat else widths


def buffer_module(design: str, role: str, edge: Edge) -> Module:
    """Build the buffer that stores a stream and gives its reader the window of each iteration."""
    stream, banks = edge.stream, edge.banks
    module = Module(
        design,
        role,
        f"Holds {edge.depth} elements of {stream.name}, in {banks.count} banks of "
        f"{banks.word}-element words.\nThe writer claims room before it computes, and the reader "
        f"has its taps {edge.read_latency} clocks after a step.",
    )
    reset = module.clock_and_reset()
    module.output("has_space")
    for signal, width in stream_widths(stream).items():
        module.input(f"write_{signal}", width)
    module.output("has_data")
    loops = LoopNest.from_ports(module, edge.window.loops)
    taps = module.output("taps", len(edge.taps[0]) * stream.bits)

    def delay_input(name: str, port: str) -> Signal:
        signal = module[port]
        for clock in range(edge.write_delay):
            signal = module.delay(f"{port}_{clock}", signal & ~reset if name == "write" else signal)
        return module.define(name, signal)

    beat = Beat(
        delay_input("write", "write_valid"),
        delay_input("word", "write_data"),
        delay_input("is_short", "write_short") if stream.short_beat else None,
    )
    _flow_control(module, edge, loops, beat)
    writer = RingWriter(module, edge, beat)
    module.assign(taps, RingBuffer(module, edge, loops).build(writer.ports))
    return module


def _position_bits(edge: Edge) -> int:
    """Return the width of a signed number that holds any position that flow control compares."""
    window, slack = edge.window, edge.depth + edge.stream.claim
    low = min(-window.size - slack, window.needed.low, window.dead.low)
    return bit_width(low, max(window.size + slack, window.needed.high, window.dead.high))


def _flow_control(module: Module, edge: Edge, loops: LoopNest, beat: Beat) -> None:
    """Drive `has_data`, which lets the reader step, and `has_space`, which lets the writer claim.

    Both compare positions in the stream. These count elements from the start of the frame that is
    being read, so the writer's two fall by a frame's size whenever the reader finishes one.

    - `arrived`: everything before it has been written.
    - `needed`: the reader's next step reads nothing from here on.
    - `dead`: the reader will never again read anything before it.
    - `in_the_way`: the writer's next claim would overwrite everything before it. It is the end of
      that claim less the depth of the ring.
    """
    stream, window, width = edge.stream, edge.window, _position_bits(edge)
    size = window.size
    prefill = size if edge.prefilled else 0
    module.section("Counts of elements, from the start of the frame that is being read.")
    frame_read = module.define("frame_read", loops.step_ending(loops.axes))

    def written_less(dropped: int) -> Expression:
        # Choosing among precomputed differences saves an adder.
        written: Expression | int = stream.beat - dropped
        if beat.is_short is not None:
            written = mux(beat.is_short, stream.short_beat - dropped, written)
        return mux(beat.valid, written, -dropped)

    change = module.define("change", mux(frame_read, written_less(size), written_less(0)), width)
    arrived = module.register("arrived", width, reset=prefill)
    module.update(arrived, arrived + change)
    in_the_way = module.register("in_the_way", width, reset=prefill + stream.claim - edge.depth)
    claimed = module["write_claim"].extend(width)
    module.update(in_the_way, in_the_way + claimed + mux(frame_read, -size, 0))

    # Padding takes a window beyond its frame, so `needed` is in effect clamped to 1..size, and
    # `dead` to 0..size. Only a reader with feedback may start a frame before any of it is there.
    has_data = signed(arrived) >= signed(loops.follow("needed", window.needed, width))
    if window.needed.low < 1 and not edge.feedback:
        has_data &= signed(arrived) >= 1
    if window.needed.high > size:
        has_data |= signed(arrived) >= size
    module.assign(module["has_data"], has_data)

    has_space = signed(loops.follow("dead", window.dead, width)) >= signed(in_the_way)
    if window.dead.high > size:
        has_space &= signed(in_the_way) <= size
    if window.dead.low < 0:
        has_space |= signed(in_the_way) <= 0
    module.assign(module["has_space"], has_space)
