"""A long sum as a heap of bits, reduced by carry chains with full adders folded into their LUTs.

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

Heap = list[list[Wire]]  # the bits of each place


def compressed(net: Netlist, summands: Sequence[Summand], constant: int, limits: Range) -> Expr:
    """`constant` plus the summands, which lies within `limits`; so higher places never count."""
    width = bit_width(*limits)
    arrivals: dict[int, Heap] = {0: [[] for _ in range(width)]}
    for node, shift, sign, depth in summands:
        bits = net.bits(node)
        constant -= (sign < 0) * ((1 << bits) - 1 << shift)  # -x = ~x - mask
        heap = arrivals.setdefault(depth, [[] for _ in range(width)])
        for place, column in enumerate(heap[shift : shift + bits]):
            column.append(Wire(node, place, sign < 0))
    heap = [[HIGH] * (constant >> place & 1) for place in range(width)]
    for depth in range(max(arrivals) + 1):
        heap = _reduced(net, heap, len(summands)) if depth else heap
        for column, late in zip(heap, arrivals.get(depth, []), strict=False):
            column += late
    while (last := _last_chain(heap)) is None:
        heap = _reduced(net, heap, _next_height(max(map(len, heap))))
    return _cell(net, last, limits)


def _next_height(height: int) -> int:
    """The least that one level must get down to, so that the fewest levels follow."""
    reachable = [2, 4, 9, 22]
    while reachable[-1] < height:
        reachable.append(reachable[-1] * 5 // 2)
    return max((x for x in reachable if x < height), default=2)


def _last_chain(heap: Heap) -> Chain | None:
    """One adder for all that is left, if that can be done."""
    first = next((place for place, column in enumerate(heap) if len(column) > 1), 0)
    if any(len(column) > 2 + (place == first) for place, column in enumerate(heap)):
        return None
    columns = [[*sorted(column, key=_needs_inverter), LOW, LOW, LOW] for column in heap]
    plain, other, *_ = zip(*columns, strict=False)
    return Chain(plain, other, columns[first][2])


def _cell(net: Netlist, chain: Chain, limits: Range) -> Expr:
    return net.cell("chain", chain, limits, *dict.fromkeys(_operands(chain.wires)))


def _operands(wires: Iterable[Wire]) -> Iterator[Expr]:
    for source in dict.fromkeys(wire.source for wire in wires):
        if isinstance(source, FullAdders):
            yield from _operands(wire for row in source.rows for wire in row)
        elif source is not None:
            yield source


def _needs_inverter(wire: Wire) -> bool:
    """As a chain's plain bit. Any other input is inverted within its LUT."""
    return wire.inverted and wire.source is not None


def _newest(rows: Sequence[FullAdders]) -> tuple[list[Wire], list[Wire]]:
    """The sums and the carries of the full adders that were last added to these rows."""
    sums = [Wire(row, len(row.rows[0]) - 1) for row in rows]
    return sums, [wire._replace(is_carry=True) for wire in sums]


@dataclass
class _Adder:
    start: int
    plain: list[Wire] = field(default_factory=list)
    other: list[Wire] = field(default_factory=list)
    carry: list[Wire] = field(default_factory=list)


def _reduced(net: Netlist, heap: Heap, height: int) -> Heap:
    """One level. Bits that no full adder takes wait for the next, as far as `height` allows."""
    tallest = max(map(len, heap))
    firsts, seconds = ([FullAdders() for _ in range(tallest)] for _ in range(2))
    adders: list[_Adder] = []
    running: list[_Adder] = []
    early: list[Wire] = []  # functions of three bits, which a second full adder can take
    late: list[Wire] = []
    result: Heap = []
    for place, column in enumerate(heap):
        room = len(heap[place + 1]) if place + 1 < len(heap) else tallest
        first, second, pairs = _plan(len(column), len(early), len(late), len(running), room, height)
        count = first + len(early) + len(late) + pairs
        fresh = [_Adder(place) for _ in range(count - len(running))]
        adders, running = adders + fresh, running[:count] + fresh

        bits = Counter(column)
        _deal(bits, [adder.plain for adder in running])
        inputs = [row for x in firsts[:first] for row in x.rows]
        inputs += [row for x in seconds[:second] for row in x.rows[1:]]
        paired = [adder.other for adder in running[count - pairs :]]
        spare = bits.total() - len(inputs) - pairs
        _deal(bits, [adder.carry for adder in fresh[:spare]])
        _deal(bits, inputs + paired)

        sums, carries = _newest(firsts[:first])
        logic, early = Counter(early + sums), carries
        _deal(logic, [x.rows[0] for x in seconds[:second]])
        sums, carries = _newest(seconds[:second])
        logic, late = logic + Counter(late + sums), carries
        _deal(logic, [adder.other for adder in running[: count - pairs]])
        result.append(list(bits.elements()))

    for adder in adders:
        columns = result[adder.start : adder.start + len(adder.plain) + 1]
        chain = Chain(tuple(adder.plain), tuple(adder.other), *adder.carry)
        node = _cell(net, chain, (0, (1 << len(columns)) - 1))
        for place, column in enumerate(columns):
            column.append(Wire(node, place))
    return result


def _plan(
    bits: int, early: int, late: int, running: int, room: int, height: int
) -> tuple[int, int, int]:
    """How many first and second full adders a place gets, and how many plain pairs.

    Every function needs a plain bit beside it, so at most `room` carries may go to the next place.
    """

    def left(first: int, second: int, pairs: int) -> int:
        """After each chain that starts here has taken a bit as its carry in."""
        chains = first + early + late + pairs
        return bits - 3 * first - 2 * second - pairs - chains - max(chains - running, 0)

    options = [(0, 0)]
    for first in range(min(bits // 4, room) + 1):
        second = min(first + early, room - first, left(first, 0, 0) // 2)
        options += [(first, second)] * (second >= 0)
    first, second = max(options, key=sum)
    pairs = 0
    while (rest := left(first, second, pairs)) > 1 and (
        rest + max(first + early + late + pairs, running) > height
    ):
        pairs += 1
    return first, second, pairs


def _deal(bits: Counter[Wire], rows: list[list[Wire]]) -> None:
    """Move one bit to each row: the next of the word that it holds if possible, so that the Verilog
    has slices and not single bits."""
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
