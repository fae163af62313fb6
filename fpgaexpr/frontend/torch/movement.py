"""ATen's operators that move elements."""

from __future__ import annotations

from collections.abc import Sequence

from ..layers import indexing
from ..layers import movement as move
from ..tracer import Tracer
from .call import Call, Operator, each, for_ranks
from .scatters import subscript_of

_PADDING = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _slice(call: Call) -> slice:
    """Return the slice that the call's `start`, `end` and `step` describe."""
    return slice(call.start, call.end, call.step)


def _axis_key(call: Call, part: object) -> tuple[object, ...]:
    """Return the subscript that applies `part` to the call's axis `dim`."""
    return (*[slice(None)] * call.x.axis(call.dim), part)


def _pad(x: Tracer, amounts: Sequence[int], mode: str, fill: float = 0) -> Tracer:
    """Pad by torch's amounts, which are pairs of before and after, from the last axis backwards."""
    pairs = zip(amounts[::2], amounts[1::2], strict=True)
    return move.pad(x, {x.ndim - d: pair for d, pair in enumerate(pairs, 1)}, _PADDING[mode], fill)


MOVEMENT: dict[str, Operator] = {
    **each("view.default _unsafe_view squeeze unsqueeze", lambda c: c.x.reshape(c.shape)),
    **each("empty empty_like empty_permuted empty_strided", lambda c: move.full(c.shape, 0)),
    **each("full full_like", lambda c: move.full(c.shape, c.fill_value)),
    **each(for_ranks("reflection_pad{}d"), lambda c: _pad(c.x, c.padding, "reflect")),
    **each(for_ranks("replication_pad{}d"), lambda c: _pad(c.x, c.padding, "replicate")),
    "cat": lambda c: move.concatenate(c.tensors, c.dim),
    "constant_pad_nd": lambda c: _pad(c.x, c.pad, "constant", c.value),
    "diagonal": lambda c: indexing.diagonal(c.x, c.offset, c.dim1, c.dim2),
    "embedding": lambda c: indexing.gather(c.weight, c.indices, 0),
    "expand": lambda c: move.broadcast_to(c.x, c.shape),
    "flip": lambda c: move.flip(c.x, c.dims),
    "gather": lambda c: indexing.gather_elements(c.x, c.index, c.dim),
    "index.Tensor": lambda c: indexing.subscript(c.x, subscript_of(c)),
    "index_select": lambda c: indexing.gather(c.x, c.index.reshape(-1), c.dim),
    "pad": lambda c: _pad(c.x, c.pad, c.mode, c.get("value", 0)),
    "permute": lambda c: c.x.transpose(c.dims),
    "pixel_shuffle": lambda c: move.depth_to_space(c.x, c.upscale_factor, True),
    "pixel_unshuffle": lambda c: move.space_to_depth(c.x, c.downscale_factor, True),
    "repeat": lambda c: move.tile(c.x, c.repeats),
    "roll": lambda c: move.roll(c.x, c.shifts, c.dims),
    "select": lambda c: move.take(c.x, c.index, c.dim),
    "select_scatter": lambda c: indexing.scatter(c.x, _axis_key(c, c.index), c.src),
    "slice": lambda c: move.take_slice(c.x, c.dim, _slice(c)),
    "slice_scatter": lambda c: indexing.scatter(c.x, _axis_key(c, _slice(c)), c.src),
    "split_with_sizes": lambda c: move.split(c.x, c.split_sizes, c.dim),
    "stack": lambda c: move.stack(c.tensors, c.dim),
    "tril": lambda c: move.triangle(c.x, c.diagonal, upper=False),
    "triu": lambda c: move.triangle(c.x, c.diagonal, upper=True),
    "unfold": lambda c: move.unfold(c.x, c.dimension, c.size, c.step),
}
