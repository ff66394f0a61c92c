"""D3's functions of one pair. Each takes s = r^2 in A^2, and returns its value with its slope in s.

    count (coordination)   1 / (1 + exp(16 (1 - R / r))), with R from covalent radii
    rational damping (BJ)  s6 / (r^6 + R^6) + s8 Q / (r^8 + R^8), with R = a1 sqrt(Q) + a2
    zero damping           s6 f(14) / r^6 + s8 Q f(16) / r^8, f(n) = 1 / (1 + 6 (rs R / r)^n)

Q is C8 / C6. A pair's energy is -C6 times its damped decay, times a window that ends the sum.
"""

from typing import NamedTuple

from cellsmith.core.kernels.trace import Number, Trace, Value

STEEPNESS = 16.0  # of a count
ZERO_DAMPING_WEIGHT = 6.0
ZERO_DAMPING_POWER = 14  # for r^-6, and 2 more for r^-8


class Curve(NamedTuple):
    value: Value
    slope: Value

    def times(self, other: "Curve") -> "Curve":
        return Curve(self.value * other.value, self.slope * other.value + self.value * other.slope)


class Damping(NamedTuple):
    """The two lengths are a1 and a2 in A for rational damping, and rs6 and rs8 for zero damping."""

    s6: Number
    s8: Number
    first: Number
    second: Number


def count(k: Trace, square: Value, radius: Value) -> Curve:
    inverse = 1 / k.sqrt(square)
    ratio = STEEPNESS * radius * inverse
    value = 1 / (1 + k.exp(STEEPNESS - ratio))
    return Curve(value, (value * value - value) * ratio * (0.5 * inverse * inverse))


def rational_decay(square: Value, root_q: Value, damping: Damping) -> Curve:
    radius_square = (damping.first * root_q + damping.second) ** 2
    sixth = 1 / (square**3 + radius_square**3)
    eighth = 1 / (square**4 + radius_square**4)
    dipole = damping.s6 * sixth
    quadrupole = damping.s8 * root_q**2 * eighth
    return Curve(dipole + quadrupole, square**2 * (-3 * dipole * sixth - 4 * square * quadrupole * eighth))


def zero_decay(square: Value, root_q: Value, radius: Value, damping: Damping) -> Curve:
    inverse = 1 / square

    def term(strength: Number, scale: Number, power: int, steepness: int) -> Curve:
        rise = (square / (scale * radius) ** 2) ** (steepness // 2)
        share = 1 / (rise + ZERO_DAMPING_WEIGHT)
        value = strength * inverse ** (power // 2) * (rise * share)
        return Curve(value, value * inverse * (ZERO_DAMPING_WEIGHT * steepness / 2 * share - power / 2))

    dipole = term(damping.s6, damping.first, 6, ZERO_DAMPING_POWER)
    quadrupole = term(damping.s8 * root_q**2, damping.second, 8, ZERO_DAMPING_POWER + 2)
    return Curve(dipole.value + quadrupole.value, dipole.slope + quadrupole.slope)
