"""Builds a long sum as a compressor tree of carry chains, with full adders in their LUTs.

The operands become a bit heap: for each binary place, a column of the bits of that weight. Each
level of the tree lowers the columns, until one adder can finish the sum.

Each place of a carry chain takes one LUT and removes one bit from the heap. It adds a plain bit to
any function of five others, so up to two full adders fit in front of it, and each of those removes
a further bit for nothing. Eleven rows of bits then become four in four LUTs a place, and not seven.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ...ir import Expr
from ...ir.types import bit_width
from ...passes.adders import Summand
from .graph import HIGH, LOW, Chain, FullAdders, Netlist, Range, Wire

Heap = list[list[Wire]]  # the bits of each place, the lowest place first

# The tallest heaps that 0, 1, 2 and 3 levels bring down to two rows. Beyond these, each level
# divides the height by about 5/2.
_LEVEL_HEIGHTS = (2, 4, 9, 22)


def build_compressor_tree(
    net: Netlist, summands: Sequence[Summand], constant: int, limits: Range
) -> Expr:
    """Return a node for `constant` plus the summands, built as a compressor tree.

    The sum must lie within `limits`, so that carries beyond its width can be dropped. A summand
    that is itself `depth` adders deep joins the heap after that many levels.
    """
    width = bit_width(*limits)
    arrivals: dict[int, Heap] = {0: [[] for _ in range(width)]}
    for node, shift, sign, depth in summands:
        bits = net.bits(node)
        if sign < 0:
            constant -= ((1 << bits) - 1) << shift  # -x = ~x - mask
        heap = arrivals.setdefault(depth, [[] for _ in range(width)])
        for place, column in enumerate(heap[shift : shift + bits]):
            column.append(Wire(node, place, sign < 0))
    heap = [[HIGH] if constant >> place & 1 else [] for place in range(width)]
    for depth in range(max(arrivals) + 1):
        heap = _compress_level(net, heap, len(summands)) if depth else heap
        for column, late in zip(heap, arrivals.get(depth, []), strict=False):
            column += late
    while (last := _last_chain(heap)) is None:
        heap = _compress_level(net, heap, _next_height(max(map(len, heap))))
    return _chain_cell(net, last, limits)


def _next_height(height: int) -> int:
    """Return the height that one level must reach, so that the fewest levels follow.

    As in Dadda's reduction, a level compresses no further than that.
    """
    reachable = list(_LEVEL_HEIGHTS)
    while reachable[-1] < height:
        reachable.append(reachable[-1] * 5 // 2)
    return max((x for x in reachable if x < height), default=2)


def _last_chain(heap: Heap) -> Chain | None:
    """Return one carry chain that adds the whole heap, or None if the heap is too tall.

    A chain takes two bits in each place, and a third as the carry into the first place with two.
    """
    first = next((place for place, column in enumerate(heap) if len(column) > 1), 0)
    if any(len(column) > (3 if place == first else 2) for place, column in enumerate(heap)):
        return None
    columns = [[*sorted(column, key=_needs_inverter), LOW, LOW, LOW] for column in heap]
    plain, other, *_ = zip(*columns, strict=False)
    return Chain(plain, other, columns[first][2])


def _chain_cell(net: Netlist, chain: Chain, limits: Range) -> Expr:
    return net.cell("chain", chain, limits, *dict.fromkeys(_operands(chain.wires)))


def _operands(wires: Iterable[Wire]) -> Iterator[Expr]:
    """Yield the nodes whose bits these wires read, looking through any full adders."""
    for source in dict.fromkeys(wire.source for wire in wires):
        if isinstance(source, FullAdders):
            yield from _operands(wire for row in source.rows for wire in row)
        elif source is not None:
            yield source


def _needs_inverter(wire: Wire) -> bool:
    """Return whether the wire would cost an inverter as a chain's plain bit.

    Any other input is inverted within its LUT.
    """
    return wire.inverted and wire.source is not None


def _newest_outputs(rows: Sequence[FullAdders]) -> tuple[list[Wire], list[Wire]]:
    """Return the sums and the carries of the full adders last added to these rows."""
    sums = [Wire(row, len(row.rows[0]) - 1) for row in rows]
    return sums, [wire._replace(is_carry=True) for wire in sums]


@dataclass
class _GrowingChain:
    """A carry chain that starts at place `start`, and gains one place at a time."""

    start: int
    plain: list[Wire] = field(default_factory=list)
    other: list[Wire] = field(default_factory=list)
    carry: list[Wire] = field(default_factory=list)


def _compress_level(net: Netlist, heap: Heap, height: int) -> Heap:
    """Add one level of carry chains to the netlist, and return the heap that is left.

    The places are visited from the lowest up. A first full adder takes three bits of the heap. A
    second takes two, and one output of a first. Every output that remains enters a chain beside a
    plain bit. Bits that nothing takes wait for the next level, as far as `height` allows.
    """
    tallest = max(map(len, heap))
    firsts, seconds = ([FullAdders() for _ in range(tallest)] for _ in range(2))
    adders: list[_GrowingChain] = []
    running: list[_GrowingChain] = []
    early: list[Wire] = []  # functions of three bits, which a second full adder can take
    late: list[Wire] = []  # functions of five bits, which can only enter a chain
    result: Heap = []
    for place, column in enumerate(heap):
        most_carries = len(heap[place + 1]) if place + 1 < len(heap) else tallest
        first, second, pairs = _count_adders(
            len(column), len(early), len(late), len(running), most_carries, height
        )
        count = first + len(early) + len(late) + pairs
        fresh = [_GrowingChain(place) for _ in range(count - len(running))]
        adders, running = adders + fresh, running[:count] + fresh

        # The column's own bits go to the chains' plain inputs, carries in, and full adders.
        bits = Counter(column)
        _deal_bits(bits, [adder.plain for adder in running])
        inputs = [row for x in firsts[:first] for row in x.rows]
        inputs += [row for x in seconds[:second] for row in x.rows[1:]]
        paired = [adder.other for adder in running[count - pairs :]]
        spare = bits.total() - len(inputs) - pairs
        _deal_bits(bits, [adder.carry for adder in fresh[:spare]])
        _deal_bits(bits, inputs + paired)

        # A full adder's sum stays in this place, and its carry waits for the next.
        sums, carries = _newest_outputs(firsts[:first])
        logic, early = Counter(early + sums), carries
        _deal_bits(logic, [x.rows[0] for x in seconds[:second]])
        sums, carries = _newest_outputs(seconds[:second])
        logic, late = logic + Counter(late + sums), carries
        _deal_bits(logic, [adder.other for adder in running[: count - pairs]])
        result.append(list(bits.elements()))

    for adder in adders:
        columns = result[adder.start : adder.start + len(adder.plain) + 1]
        chain = Chain(tuple(adder.plain), tuple(adder.other), *adder.carry)
        node = _chain_cell(net, chain, (0, (1 << len(columns)) - 1))
        for place, column in enumerate(columns):
            column.append(Wire(node, place))
    return result


def _count_adders(
    bits: int, early: int, late: int, running: int, most_carries: int, height: int
) -> tuple[int, int, int]:
    """Return how many first full adders, second full adders and plain pairs a place gets.

    The place has `bits` bits of its own. From the place below come `early` carries of first full
    adders, `late` carries of second ones, and `running` chains. Each carry sent on needs a plain
    bit beside it in the next place, hence `most_carries`. Full adders are free, so this takes as
    many as fit, and then adds pairs of plain bits until the column is no taller than `height`.
    """

    def left(first: int, second: int, pairs: int) -> int:
        """Return the bits left over once each chain that starts here has taken a carry in."""
        chains = first + early + late + pairs
        return bits - 3 * first - 2 * second - pairs - chains - max(chains - running, 0)

    options = [(0, 0)]
    for first in range(min(bits // 4, most_carries) + 1):
        second = min(first + early, most_carries - first, left(first, 0, 0) // 2)
        if second >= 0:
            options.append((first, second))
    first, second = max(options, key=sum)
    pairs = 0
    while left(first, second, pairs) > max(height - max(first + early + late + pairs, running), 1):
        pairs += 1
    return first, second, pairs


def _deal_bits(bits: Counter[Wire], rows: list[list[Wire]]) -> None:
    """Move one bit from `bits` to the end of each row.

    Where it can, a row gets the next bit of the word that it already holds, so that the Verilog has
    slices and not single bits.
    """
    waiting = []
    for row in rows:
        if row and bits[wire := row[-1]._replace(place=row[-1].place + 1)]:
            bits[wire] -= 1
            row.append(wire)
        else:
            waiting.append(row)
    for row, wire in zip(waiting, sorted(bits.elements(), key=_needs_inverter), strict=False):
        bits[wire] -= 1
        row.append(wire)
