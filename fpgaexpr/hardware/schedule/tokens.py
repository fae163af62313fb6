"""The clock-by-clock flow of tokens through a folded design: its control, without its data.

Rates never depend on data, so these times are exactly the hardware's.
"""

from __future__ import annotations

import numba
import numpy as np

from ...ir import Array

NEVER = 1 << 60

UNIT = np.dtype([(name, np.int64) for name in ("rounds", "paced")])
EDGE = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("writer", "claim", "short_loop", "short_claim", "active", "beat", "delay"),
            *("reader", "size", "least", "needed", "dead", "depth", "prefill"),
        )
    ]
)


@numba.njit(cache=True)
def flow(
    units: Array,
    sizes: Array,
    edges: Array,
    completing: Array,
    need_steps: Array,
    dead_steps: Array,
    period: int,
    frames: int,
) -> tuple[Array, Array]:
    """The clock in which each unit starts the last round of each frame, or -1 after a deadlock,
    and the most that each buffer holds. A paced unit spreads its rounds evenly over `period`."""
    levels = sizes.shape[1]
    horizon = int((edges["delay"] + edges["claim"]).max()) + 2
    counters, started = np.zeros_like(sizes), np.zeros(len(units), np.int64)
    needed, dead = edges["needed"].copy(), edges["dead"].copy()
    arrived, claimed, peak = (
        edges["prefill"].copy(),
        edges["prefill"].copy(),
        edges["prefill"].copy(),
    )
    arriving, claims = np.zeros((len(edges), horizon), np.int64), np.zeros(len(edges), np.int64)
    steps, advancing = np.zeros(len(units), np.bool_), np.zeros(len(units), np.int64)
    ends, unfinished = np.full((len(units), frames), -1), len(units) * frames

    clock = last_step = now = 0
    while unfinished and clock - last_step <= horizon + period:
        for u in range(len(units)):
            steps[u] = not units[u].paced or started[u] * period // units[u].rounds <= clock
        for e in range(len(edges)):
            edge = edges[e]
            arrived[e] += arriving[e, now]
            arriving[e, now] = 0
            if arrived[e] < min(max(needed[e], edge.least), edge.size):
                steps[edge.reader] = False
            at, last = counters[edge.writer], sizes[edge.writer]
            claims[e] = edge.claim if at[levels - 1] < edge.active else 0
            for level in range(levels):
                if completing[e, level] and at[level] != last[level] - 1:
                    claims[e] = 0
            if claims[e] and claimed[e] + edge.claim > min(max(dead[e], 0), edge.size) + edge.depth:
                steps[edge.writer] = False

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
        for u in range(len(units)):
            if steps[u]:
                level = levels
                while level and counters[u, level - 1] == sizes[u, level - 1] - 1:
                    level -= 1
                    counters[u, level] = 0
                if level:
                    counters[u, level - 1] += 1
                advancing[u], last_step = level, clock
                started[u] += 1
                if not level and not started[u] % units[u].rounds:
                    frame = started[u] // units[u].rounds
                    if frame <= frames:
                        ends[u, frame - 1] = clock
                        unfinished -= 1
        for e in range(len(edges)):
            if steps[edges[e].reader]:
                level = advancing[edges[e].reader]
                needed[e] += need_steps[e, level]
                dead[e] += dead_steps[e, level]
                if not level:
                    arrived[e] -= edges[e].size
                    claimed[e] -= edges[e].size
        clock += 1
        now = now + 1 if now + 1 < horizon else 0
    return ends, peak
