"""Simulates the flow of tokens through a folded design, clock by clock: control without data.

Rates never depend on data, so these times are exactly the hardware's.
"""

from __future__ import annotations

import numba
import numpy as np

from ...ir import Array

NEVER = 1 << 60

ACTOR = np.dtype([("iterations", np.int64), ("paced", np.int64)])
# The writer claims `claim` credits, or `short_claim` while its loop number `short_loop` is on its
# last, and only in the first `active` iterations of its innermost loop. The elements arrive `beat`
# a clock, from `delay` clocks later.
_WRITING = ("writer", "claim", "short_loop", "short_claim", "active", "beat", "delay")
# The reader takes frames of `size` elements, and waits for at least `least` of each. `needed` and
# `dead` are its window's bounds in the first iteration. The ring holds `prefill` after a reset.
_READING = ("reader", "size", "least", "needed", "dead", "depth", "prefill")
EDGE = np.dtype([(name, np.int64) for name in _WRITING + _READING])


@numba.njit(cache=True)
def simulate(
    actors: Array,
    sizes: Array,
    edges: Array,
    completing: Array,
    needed_steps: Array,
    dead_steps: Array,
    pace: int,
    frames: int,
) -> tuple[Array, Array]:
    """Return the clock of each actor's last iteration of each frame, and each edge's peak use.

    A frame that never ends, because of a deadlock, has the clock -1. A paced actor spreads its
    iterations evenly over `pace` clocks.

    `sizes` has each actor's loops, outermost first. For each edge, `completing` marks the writer's
    loops that must be on their last for it to write, and the two arrays of steps are the
    `loop_steps` of the window's bounds. Elements are counted from the start of the frame that is
    being read.
    """
    depth = sizes.shape[1]
    horizon = int((edges["delay"] + edges["claim"]).max()) + 2
    counters, started = np.zeros_like(sizes), np.zeros(len(actors), np.int64)
    needed, dead = edges["needed"].copy(), edges["dead"].copy()
    arrived = edges["prefill"].copy()
    claimed, peak = arrived.copy(), arrived.copy()
    # `arriving` is a timing wheel of the elements in flight, and `now` is its hand.
    arriving, claims = np.zeros((len(edges), horizon), np.int64), np.zeros(len(edges), np.int64)
    steps, advancing = np.zeros(len(actors), np.bool_), np.zeros(len(actors), np.int64)
    ends, unfinished = np.full((len(actors), frames), -1), len(actors) * frames

    clock = last_step = now = 0
    while unfinished and clock - last_step <= horizon + pace:
        # Find the actors that step: those that lack neither data nor credits.
        for a in range(len(actors)):
            steps[a] = not actors[a].paced or started[a] * pace // actors[a].iterations <= clock
        for e in range(len(edges)):
            edge = edges[e]
            arrived[e] += arriving[e, now]
            arriving[e, now] = 0
            if arrived[e] < min(max(needed[e], edge.least), edge.size):
                steps[edge.reader] = False
            at, last = counters[edge.writer], sizes[edge.writer]
            claims[e] = edge.claim if at[depth - 1] < edge.active else 0
            for level in range(depth):
                if completing[e, level] and at[level] != last[level] - 1:
                    claims[e] = 0
            if claims[e] and claimed[e] + edge.claim > min(max(dead[e], 0), edge.size) + edge.depth:
                steps[edge.writer] = False

        # Claim their credits, and send their beats on the way.
        for e in range(len(edges)):
            edge = edges[e]
            if steps[edge.writer] and claims[e]:
                peak[e] = max(peak[e], claimed[e] + edge.claim - min(max(dead[e], 0), edge.size))
                level = edge.short_loop
                if level >= 0 and counters[edge.writer, level] == sizes[edge.writer, level] - 1:
                    claims[e] = edge.short_claim
                claimed[e] += claims[e]
                for sent in range(0, claims[e], edge.beat):
                    when = (now + edge.delay + sent // edge.beat) % horizon
                    arriving[e, when] += min(edge.beat, claims[e] - sent)
        # Advance their loops. `level` is the loop that advances, from 1, or 0 if all start again.
        for a in range(len(actors)):
            if steps[a]:
                level = depth
                while level and counters[a, level - 1] == sizes[a, level - 1] - 1:
                    level -= 1
                    counters[a, level] = 0
                if level:
                    counters[a, level - 1] += 1
                advancing[a], last_step = level, clock
                started[a] += 1
                if not level and not started[a] % actors[a].iterations:
                    frame = started[a] // actors[a].iterations
                    if frame <= frames:
                        ends[a, frame - 1] = clock
                        unfinished -= 1
        # Move their windows.
        for e in range(len(edges)):
            if steps[edges[e].reader]:
                level = advancing[edges[e].reader]
                needed[e] += needed_steps[e, level]
                dead[e] += dead_steps[e, level]
                if not level:
                    arrived[e] -= edges[e].size
                    claimed[e] -= edges[e].size
        clock += 1
        now = now + 1 if now + 1 < horizon else 0
    return ends, peak
