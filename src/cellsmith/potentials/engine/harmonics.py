"""Real spherical harmonics of a unit vector, in e3nn's basis: y is the polar axis; sum_m Y_lm^2 = 2 l + 1.

Y_lm is a polynomial: P_l^(|m|)(y), the m-th derivative of Legendre's, times the real (m >= 0) or imaginary
part of (z + i x)^|m|. Gradients are those of this form; only their part along the sphere means anything.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numpy.polynomial import Legendre, Polynomial

from cellsmith.core.kernels.trace import Number


class Harmonics(NamedTuple):
    values: list[Number]
    gradients: list[tuple[Number, Number, Number]]


def _horner(polynomial: Polynomial, y: Number) -> Number:
    total: Number = 0.0
    for coefficient in polynomial.coef[::-1]:
        total = total * y + float(coefficient)
    return total


def _polar(l: int, n: int) -> Polynomial:
    norm = math.sqrt((2 * l + 1) * (2 if n else 1) * math.factorial(l - n) / math.factorial(l + n))
    return norm * Legendre.basis(l).convert(kind=Polynomial).deriv(n)


def harmonics(degree: int, direction: Sequence[Number]) -> Harmonics:
    """For l = 0 to `degree`, and m = -l to l."""
    x, y, z = direction
    cos: list[Number] = [1.0]
    sin: list[Number] = [0.0]
    for m in range(degree):
        cos.append(cos[m] * z - sin[m] * x)
        sin.append(sin[m] * z + cos[m] * x)
    found = Harmonics([], [])
    for l in range(degree + 1):
        for m in range(-l, l + 1):
            n = abs(m)
            polar = _polar(l, n)
            p = _horner(polar, y)
            slope = _horner(polar.deriv(), y)
            if m < 0:
                azimuthal = sin[n]
                by_x, by_z = cos[n - 1], sin[n - 1]
            else:
                azimuthal = cos[n]
                by_x, by_z = -sin[n - 1], cos[n - 1]
            found.values.append(p * azimuthal)
            found.gradients.append((n * p * by_x, slope * azimuthal, n * p * by_z))
    return found
