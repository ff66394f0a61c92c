"""Real spherical harmonics of a unit vector, in e3nn's basis: y is the polar axis; sum_m Y_lm^2 = 2 l + 1.

Y_lm is a polynomial: P_l^(|m|)(y), the m-th derivative of Legendre's, times the real (m >= 0) or imaginary
part of (z + i x)^|m|. Gradients are those of this form; only their part along the sphere means anything.
"""

import math
from typing import Any

from numpy.polynomial import Legendre, Polynomial


def _horner(polynomial: Polynomial, y: Any) -> Any:
    total: Any = 0.0
    for coefficient in polynomial.coef[::-1]:
        total = total * y + float(coefficient)
    return total


def harmonics(degree: int, x: Any, y: Any, z: Any) -> tuple[list[Any], list[tuple[Any, Any, Any]]]:
    """Y and its gradient for l = 0 to `degree`, m = -l to l."""
    cos: list[Any] = [1.0]
    sin: list[Any] = [0.0]
    for m in range(degree):
        cos, sin = [*cos, cos[m] * z - sin[m] * x], [*sin, sin[m] * z + cos[m] * x]
    values, gradients = [], []
    for l in range(degree + 1):
        for m in range(-l, l + 1):
            n = abs(m)
            norm = math.sqrt((2 * l + 1) * (2 if n else 1) * math.factorial(l - n) / math.factorial(l + n))
            polar = norm * Legendre.basis(l).convert(kind=Polynomial).deriv(n)
            p, slope = _horner(polar, y), _horner(polar.deriv(), y)
            turn, by_x, by_z = (
                (sin[n], cos[n - 1], sin[n - 1]) if m < 0 else (cos[n], -sin[n - 1], cos[n - 1])
            )
            values.append(p * turn)
            gradients.append((n * p * by_x, slope * turn, n * p * by_z))
    return values, gradients
