"""The control that every stage and both ports of a folded design share.

Actors hand over on credit. An actor steps when each of its buffers has the elements that the step
reads, and each reader of its results has space for them. It claims that space as it steps, so the
pipeline behind the step never has to stall. A stream `s` has these signals:

- `s_claim`, from the writer: how many elements it reserves in this clock.
- `s_valid` and `s_data`, from the writer: one beat. `s_short` marks a beat that is not full.
- `s_fits`, from each reader: another claim would fit. The writer gets their AND as `s_space`.
"""

from __future__ import annotations

from ...hardware.schedule.edges import Edge, Stream
from ...hardware.schedule.rates import Actor
from .buffer import buffer_module, stream_widths
from .loops import LoopNest
from .module import Module
from .signals import Expression, Signal, all_of, concat, mux


class ActorControl:
    """The stream ports, loop counters and input buffers of an actor, built into its module.

    The caller drives `loops.step`, which may be 1 only while `can_step` is. `taps` has the elements
    that each buffer delivers, side by side.
    """

    def __init__(self, module: Module, actor: Actor) -> None:
        self._module = module
        module.clock_and_reset()
        sources = dict.fromkeys(edge.stream for edge in actor.reads)
        for stream in sources:
            module.output(f"{stream.name}_fits")
            if stream not in actor.writes:
                for role, width in stream_widths(stream).items():
                    module.input(f"{stream.name}_{role}", width)
        has_space = {}
        for stream in actor.writes:
            has_space[stream] = module.input(f"{stream.name}_space")
            for role, width in stream_widths(stream).items():
                module.output(f"{stream.name}_{role}", width)

        self.loops = LoopNest.count(module, actor.loops, module.wire("step"))
        buffers = {edge: self._add_buffer(edge) for edge in actor.reads}
        self.taps = {edge: ports["taps"] for edge, ports in buffers.items()}
        for stream in sources:
            fits = (ports["has_space"] for edge, ports in buffers.items() if edge.stream is stream)
            module.assign(module[f"{stream.name}_fits"], all_of(fits))

        conditions: list[Expression] = [ports["has_data"] for ports in buffers.values()]
        for stream, space in has_space.items():
            writing = self._write_conditions(stream)
            conditions.append(space | ~all_of(writing) if writing else space)
        self.can_step = all_of(conditions)

    def claim(self, stream: Stream) -> Signal:
        """Drive the stream's claim, and return the flag that marks the steps which make one."""
        conditions = [self.loops.step, *self._write_conditions(stream)]
        claims = self._module.define(f"{stream.name}_due", all_of(conditions))
        count: Expression | int = stream.claim
        if stream.short:
            loop, fewer = stream.short
            count = mux(self.loops.last[loop], fewer, count)
        self._module.assign(self._module[f"{stream.name}_claim"], mux(claims, count, 0))
        return claims

    def send(self, stream: Stream, valid: Expression, data: Expression) -> None:
        """Drive the beats of a stream that this actor writes."""
        self._module.assign(self._module[f"{stream.name}_valid"], valid)
        self._module.assign(self._module[f"{stream.name}_data"], data)

    def in_first_beats(self, beats: int | None) -> list[Expression]:
        """Return the conditions for being in a frame's first `beats`: none if that is always so."""
        indices = self.loops.index.items()
        return [index < beats for loop, index in indices if beats and beats < loop.size]

    def _write_conditions(self, stream: Stream) -> list[Expression]:
        """Return the conditions under which a step yields elements of the stream."""
        ends = [self.loops.last[loop] for loop in stream.completing]
        return [*ends, *self.in_first_beats(stream.rounds)]

    def _add_buffer(self, edge: Edge) -> dict[str, Signal]:
        """Instantiate the buffer of one load, and return the wires on its ports, by port name."""
        module, stream, stem = self._module, edge.stream, edge.name.removesuffix("_tap")
        module.section(f"The window on {stream.name}.")
        buffer = buffer_module(module.design, f"{module.role}_{stem}_buffer", edge)
        ports = {f"write_{role}": module[f"{stream.name}_{role}"] for role in stream_widths(stream)}
        for flag in ("has_space", "has_data"):
            ports[flag] = module.wire(f"{edge.name}_{flag}")
        ports["taps"] = module.wire(f"{edge.name}_all", buffer["taps"].width)
        module.instance(buffer, f"{stem}_buffer", ports)
        return ports


def delay_flag(module: Module, name: str, flag: Expression, clocks: int) -> Expression:
    """Return a flag as it was `clocks` ago, through a shift register that the reset clears."""
    history = module.register(name, clocks, reset=0)
    module.update(history, concat([flag, history[: clocks - 1]]) if clocks > 1 else flag)
    return history[-1]
