"""The fields of an IEEE encoding, and the one place where a result is normalised and rounded."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import Expr, Op, Type
from ...ir.expr import Operand, apply, clamp, select


@dataclass(frozen=True)
class BitFields:
    """The layout of an IEEE encoding: a sign bit, a biased exponent, then the fraction."""

    precision: int  # bits, the hidden one included
    bias: int

    @staticmethod
    def of(type: Type) -> BitFields:
        return BitFields(*type.format)

    @property
    def fraction_bits(self) -> int:
        return self.precision - 1

    @property
    def exponent_bits(self) -> int:
        return self.bias.bit_length() + 1

    @property
    def sign_position(self) -> int:
        return self.exponent_bits + self.fraction_bits

    @property
    def infinity(self) -> int:
        return ones(self.exponent_bits) << self.fraction_bits

    @property
    def nan(self) -> int:
        """Return the encoding of the positive quiet NaN."""
        return self.infinity | 1 << self.fraction_bits - 1

    def encode(
        self,
        sign: Expr,
        magnitude: Expr,
        nan: Operand = 0,
        infinite: Operand = 0,
        zero: Operand = 0,
    ) -> Expr:
        """Join a sign and a magnitude into an encoding, unless a flag asks for a special value.

        `nan` overrules `infinite`, which overrules `zero`.
        """
        for flag, special in ((zero, 0), (infinite, self.infinity)):
            magnitude = select(flag, special, magnitude) if isinstance(flag, Expr) else magnitude
        value = sign << self.sign_position | magnitude & ones(self.sign_position)
        return select(nan, self.nan, value) if isinstance(nan, Expr) else value

    def round(self, digits: Expr, width: int, exponent: Expr, underflows: bool = True) -> Expr:
        """Normalise a number, round it to nearest even, and return its encoding without a sign.

        The number has `width` binary `digits`, of which the top one has the biased `exponent` and
        the last may be a sticky bit. Without `underflows`, that exponent must be at least 1. The
        caller handles a zero.
        """
        headroom = apply(Op.MAX, exponent - 1, 0) if underflows else exponent - 1
        shift = apply(Op.MIN, leading_zeros(digits, width), headroom) & ones(width.bit_length())
        kept = self.precision + 2  # then a rounding bit, and a sticky bit
        digits = (digits << shift) & ones(width)
        digits = sticky_shift(digits, width - kept) if width > kept else digits << kept - width
        if underflows:
            digits = sticky_barrel_shift(
                digits, clamp(1 - exponent, 0, ones(kept.bit_length())), kept
            )
        up = bit(digits, 1) & (bit(digits, 0) | bit(digits, 2))
        # The hidden bit, and any carry out of the fraction, go into the exponent field.
        field = (headroom - shift) + (digits >> kept - 1)
        magnitude = (field << self.fraction_bits | digits >> 2 & ones(self.fraction_bits)) + up
        overflows = apply(Op.LE, ones(self.exponent_bits), field)
        return select(overflows, self.infinity, magnitude & ones(self.sign_position))


@dataclass(frozen=True)
class Float:
    """A float whose encoding is the integer expression `bits`. Its parts are expressions too."""

    layout: BitFields
    bits: Expr

    @property
    def sign(self) -> Expr:
        return bit(self.bits, self.layout.sign_position)

    @property
    def magnitude(self) -> Expr:
        """Return the encoding without its sign, which orders floats by their absolute value."""
        return self.bits & ones(self.layout.sign_position)

    @property
    def field(self) -> Expr:
        """Return the exponent field as it is stored."""
        return self.magnitude >> self.layout.fraction_bits

    @property
    def exponent(self) -> Expr:
        """Return the biased exponent, which is 1 for a subnormal."""
        return self.field | is_zero(self.field)

    @property
    def significand(self) -> Expr:
        """Return the fraction with its hidden bit, which is 0 for a subnormal."""
        width = self.layout.fraction_bits
        return logical_not(is_zero(self.field)) << width | self.bits & ones(width)

    @property
    def is_zero(self) -> Expr:
        return is_zero(self.magnitude)

    @property
    def is_infinite(self) -> Expr:
        """Return the flag that is set for an infinity, and for a NaN too."""
        return apply(Op.LE, self.layout.infinity, self.magnitude)

    @property
    def is_nan(self) -> Expr:
        return apply(Op.LT, self.layout.infinity, self.magnitude)

    def normalise(self) -> tuple[Expr, Expr]:
        """Return a significand whose first digit is 1, even for a subnormal, and its exponent."""
        shift = leading_zeros(self.significand, self.layout.precision)
        return (self.significand << shift) & ones(self.layout.precision), self.exponent - shift


def ones(count: int) -> int:
    """Return the mask of the lowest `count` bits."""
    return (1 << count) - 1


def bit(value: Expr, position: int) -> Expr:
    return value >> position & 1


def is_zero(value: Expr) -> Expr:
    """Return the flag that is set if a value that is never negative is 0."""
    return apply(Op.LT, value, 1)


def logical_not(flag: Expr) -> Expr:
    return apply(Op.XOR, flag, 1)


def leading_zeros(value: Expr, width: int) -> Expr:
    """Count the zeros above the highest set bit of a value of `width` bits."""
    return (width - apply(Op.BIT_LENGTH, value)) & ones(width.bit_length())


def sticky_shift(value: Expr, count: int) -> Expr:
    """Shift right by a constant, and set the last bit if any set bit was lost."""
    return value >> count + 1 << 1 | logical_not(is_zero(value & ones(count + 1)))


def sticky_barrel_shift(value: Expr, count: Expr, width: int) -> Expr:
    """Shift a value of `width` bits right as `sticky_shift` does, by a count that varies.

    Only as many bits of the count are used as `width` has.
    """
    for position in reversed(range(width.bit_length())):
        value = select(bit(count, position), sticky_shift(value, 1 << position), value) & ones(
            width
        )
    return value
