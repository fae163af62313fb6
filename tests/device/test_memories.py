"""Deep memories, which Vivado rounds up to a power of two unless they are written in pieces."""

import re

import numpy as np
import pytest

import fpgaexpr as fx
from fpgaexpr.device.memories import split_memory, vivado_blocks

pytestmark = pytest.mark.filterwarnings("ignore::fpgaexpr.Notice")


@pytest.mark.parametrize("seed", range(20))
def test_pieces_cover_a_memory_and_waste_little(seed):
    rng = np.random.default_rng(seed)
    depth, width = int(rng.integers(2, 200_000)), int(rng.integers(1, 600))
    split = split_memory(depth, width)
    assert [p.start for p in split] == [sum(p.depth for p in split[:n]) for n in range(len(split))]
    assert split[-1].start < depth <= split[-1].start + split[-1].depth
    assert all(p.depth.bit_count() == 1 for p in split)
    taken = sum(vivado_blocks(p.depth, width) for p in split)
    assert taken <= vivado_blocks(depth, width)
    assert taken <= 1.07 * depth * width / 16384 + 4 * (1 + width / 36)


def test_deep_weights_and_buffers_are_exact_in_pieces_and_counted_so():
    rng = np.random.default_rng(0)
    weights, x = rng.normal(size=(4400, 2)), rng.normal(size=(40, 4400))
    program = fx.trace(lambda v: v[::-1] @ weights + v.max() + (v - v.mean()).min(), x[0])
    design = fx.compile(program, board="arty-a7-35", number="int8", samples=x, interval=9500)
    text = "".join(design.emitted.files[name] for name in design.manifest["sources"])
    memories = re.findall(r"reg \[(\d+):0\] (\w+) \[0:(\d+)\];", text)
    split = [name for _, name, _ in memories if "_from_" in name]
    assert any("_rom" in name for name in split) and any("bank" in name for name in split)
    deep = [(int(last) + 1, int(high) + 1) for high, _, last in memories if int(last) >= 511]
    link = vivado_blocks(4408, 8)
    assert design.manifest["predicted"]["ram_blocks"] >= sum(vivado_blocks(*m) for m in deep) + link
    np.testing.assert_array_equal(design.simulate(x[:3]), design(x[:3]))
