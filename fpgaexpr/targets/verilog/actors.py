"""The control that every stage and both ports of a folded design share."""

from __future__ import annotations

from ...hardware.schedule.edges import Stream
from ...hardware.schedule.rates import Actor
from .buffer import buffer, claim_bits
from .loops import Loops
from .module import Module, all_of, literal


def stream_signals(stream: Stream) -> dict[str, int | None]:
    """What the writer drives, with the widths."""
    return {
        f"{stream.name}_claim": claim_bits(stream),
        f"{stream.name}_valid": None,
        f"{stream.name}_data": stream.beat * stream.bits,
        **({f"{stream.name}_short": None} if stream.short_beat else {}),
    }


def open_actor(module: Module, actor: Actor) -> Loops:
    """Declare the ports of its streams and its loops, and make its buffers."""
    module.input("clk")
    module.input("rst")
    for stream in dict.fromkeys(edge.stream for edge in actor.reads):
        module.output(f"{stream.name}_fits")
        if stream not in actor.writes:
            for signal, width in stream_signals(stream).items():
                module.input(signal, width)
    for stream in actor.writes:
        module.input(f"{stream.name}_room")
        for signal, width in stream_signals(stream).items():
            module.output(signal, width)

    loops = Loops(module, actor.loops)
    module.wire(loops.step)
    loops.declare()
    loops.drive()
    for edge in actor.reads:
        stream = edge.stream
        module.section(f"The window on {stream.name}.")
        wiring = {
            "write" + signal.removeprefix(stream.name): signal for signal in stream_signals(stream)
        }
        for port in ("has_room", "has_data"):
            wiring[port] = module.wire(f"{edge.name}_{port}")
        wiring["taps"] = module.wire(f"{edge.name}_all", len(edge.taps[0]) * stream.bits)
        stem = edge.name.removesuffix("_tap")
        module.instance(
            buffer(module.design, f"{module.role}_{stem}_buffer", edge), f"{stem}_buffer", wiring
        )
    for stream in dict.fromkeys(edge.stream for edge in actor.reads):
        rooms = (f"{edge.name}_has_room" for edge in actor.reads if edge.stream is stream)
        module.assign(f"{stream.name}_fits", all_of(rooms))
    return loops


def can_step(actor: Actor, loops: Loops) -> list[str]:
    conditions = [f"{edge.name}_has_data" for edge in actor.reads]
    for stream in actor.writes:
        writing, room = writes(stream, loops), f"{stream.name}_room"
        conditions.append(f"({room} || !({all_of(writing)}))" if writing else room)
    return conditions


def writes(stream: Stream, loops: Loops) -> list[str]:
    """The conditions under which a step yields elements of the stream."""
    return [*map(loops.last, stream.completing), *is_within(loops, stream.rounds)]


def is_within(loops: Loops, beats: int | None) -> list[str]:
    """Whether a port is in the first so many beats of its frame, unless it always is."""
    return [loops.before(loop, beats) for loop in loops.axes if beats and beats < loop.size]


def drive_claim(module: Module, stream: Stream, loops: Loops) -> str:
    """Returns the signal that marks the steps which claim."""
    bits = claim_bits(stream)
    claims = module.wire(f"{stream.name}_due", value=all_of([loops.step, *writes(stream, loops)]))
    count = literal(stream.claim, bits)
    if stream.short:
        count = f"({loops.last(stream.short[0])} ? {literal(stream.short[1], bits)} : {count})"
    module.assign(f"{stream.name}_claim", f"{claims} ? {count} : {literal(0, bits)}")
    return claims


def delayed(module: Module, name: str, flag: str, clocks: int) -> str:
    """A flag some clocks later, through registers that the reset clears."""
    earlier = [f"{name}[{clocks - 2}:0]"] * (clocks > 1)
    module.update(
        module.reg(name, clocks), literal(0, clocks), f"{{{', '.join([*earlier, flag])}}}"
    )
    return f"{name}[{clocks - 1}]"
