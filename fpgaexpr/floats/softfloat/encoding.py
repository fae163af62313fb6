"""The fields of an IEEE encoding, and the one place where a result is normalised and rounded."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import Expr, Op, Type
from ...ir.expr import Operand, apply, clamp, select


@dataclass(frozen=True)
class BitFields:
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
        return self.infinity | 1 << self.fraction_bits - 1

    def encoded(
        self,
        sign: Expr,
        magnitude: Expr,
        nan: Operand = 0,
        infinite: Operand = 0,
        zero: Operand = 0,
    ) -> Expr:
        """The flags overrule the magnitude, the earlier ones first."""
        for flag, special in ((zero, 0), (infinite, self.infinity)):
            magnitude = select(flag, special, magnitude) if isinstance(flag, Expr) else magnitude
        value = sign << self.sign_position | magnitude & ones(self.sign_position)
        return select(nan, self.nan, value) if isinstance(nan, Expr) else value

    def rounded(self, digits: Expr, width: int, exponent: Expr, underflows: bool = True) -> Expr:
        """The magnitude nearest to a number of `width` digits whose first has the biased
        `exponent`. Its last digit may stand for everything below it. Zero is the caller's care."""
        room = apply(Op.MAX, exponent - 1, 0) if underflows else exponent - 1
        shift = apply(Op.MIN, leading_zeros(digits, width), room) & ones(width.bit_length())
        kept = self.precision + 2  # then a rounding bit, and a sticky bit
        digits = (digits << shift) & ones(width)
        digits = shifted_out(digits, width - kept) if width > kept else digits << kept - width
        if underflows:
            digits = shifted_right(digits, clamp(1 - exponent, 0, ones(kept.bit_length())), kept)
        up = bit(digits, 1) & (bit(digits, 0) | bit(digits, 2))
        # The hidden bit, and any carry out of the fraction, go into the exponent field.
        field = (room - shift) + (digits >> kept - 1)
        magnitude = (field << self.fraction_bits | digits >> 2 & ones(self.fraction_bits)) + up
        overflows = apply(Op.LE, ones(self.exponent_bits), field)
        return select(overflows, self.infinity, magnitude & ones(self.sign_position))


@dataclass(frozen=True)
class Float:
    layout: BitFields
    bits: Expr

    @property
    def sign(self) -> Expr:
        return bit(self.bits, self.layout.sign_position)

    @property
    def magnitude(self) -> Expr:
        return self.bits & ones(self.layout.sign_position)

    @property
    def field(self) -> Expr:
        return self.magnitude >> self.layout.fraction_bits

    @property
    def exponent(self) -> Expr:
        """Biased, and 1 for a subnormal."""
        return self.field | is_zero(self.field)

    @property
    def significand(self) -> Expr:
        width = self.layout.fraction_bits
        return no(is_zero(self.field)) << width | self.bits & ones(width)

    @property
    def is_zero(self) -> Expr:
        return is_zero(self.magnitude)

    @property
    def is_infinite(self) -> Expr:
        """Or a NaN."""
        return apply(Op.LE, self.layout.infinity, self.magnitude)

    @property
    def is_nan(self) -> Expr:
        return apply(Op.LT, self.layout.infinity, self.magnitude)

    def normalised(self) -> tuple[Expr, Expr]:
        """A significand whose first digit is 1, even for a subnormal, and its exponent."""
        shift = leading_zeros(self.significand, self.layout.precision)
        return (self.significand << shift) & ones(self.layout.precision), self.exponent - shift


def ones(count: int) -> int:
    return (1 << count) - 1


def bit(value: Expr, position: int) -> Expr:
    return value >> position & 1


def is_zero(value: Expr) -> Expr:
    return apply(Op.LT, value, 1)


def no(flag: Expr) -> Expr:
    return apply(Op.XOR, flag, 1)


def leading_zeros(value: Expr, width: int) -> Expr:
    return (width - apply(Op.BIT_LENGTH, value)) & ones(width.bit_length())


def shifted_out(value: Expr, count: int) -> Expr:
    """Shifted right, with the last bit set if anything was lost."""
    return value >> count + 1 << 1 | no(is_zero(value & ones(count + 1)))


def shifted_right(value: Expr, count: Expr, width: int) -> Expr:
    """As `shifted_out`, by a count of as many bits as `width` has."""
    for position in reversed(range(width.bit_length())):
        value = select(bit(count, position), shifted_out(value, 1 << position), value) & ones(width)
    return value
