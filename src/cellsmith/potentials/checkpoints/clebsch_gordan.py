"""Clebsch-Gordan coefficients for real harmonics, with the signs of e3nn 0.5 and later.

Racah's sum gives <l1 m1 l2 m2 | l3 m3> for complex harmonics. Each index is then turned to the real basis,
whose phase (-i)^l makes the result real.
"""

from fractions import Fraction
from functools import cache
from itertools import product
from math import factorial, prod, sqrt

import numpy as np
import torch


def _racah(l1: int, m1: int, l2: int, m2: int, l3: int) -> float:
    """Up to a positive factor that depends on the degrees only."""
    m3 = m1 + m2
    falling = (l1 + l2 - l3, l1 - m1, l2 + m2)
    rising = (0, l3 - l2 + m1, l3 - l1 - m2)
    total = Fraction(0)
    for k in range(-min(rising), min(falling) + 1):
        below = prod(factorial(n - k) for n in falling) * prod(factorial(n + k) for n in rising)
        total += Fraction((-1) ** k, below)
    return total * sqrt(prod(factorial(l + m) * factorial(l - m) for l, m in ((l1, m1), (l2, m2), (l3, m3))))


def _real_basis(l: int) -> np.ndarray:
    """[complex m, real m]. A real harmonic is a cosine for m > 0, and a sine for m < 0."""
    basis = np.zeros((2 * l + 1, 2 * l + 1), complex)
    basis[l, l] = 1
    for m in range(1, l + 1):
        basis[[l - m, l + m], l + m] = np.array([1, (-1) ** m]) / sqrt(2)
        basis[[l - m, l + m], l - m] = np.array([-1j, 1j * (-1) ** m]) / sqrt(2)
    return (-1j) ** l * basis


@cache
def clebsch_gordan(l1: int, l2: int, l3: int) -> torch.Tensor:
    """[2 l1 + 1, 2 l2 + 1, 2 l3 + 1], of unit norm."""
    table = np.zeros((2 * l1 + 1, 2 * l2 + 1, 2 * l3 + 1))
    for m1, m2 in product(range(-l1, l1 + 1), range(-l2, l2 + 1)):
        if abs(m1 + m2) <= l3:
            table[l1 + m1, l2 + m2, l3 + m1 + m2] = _racah(l1, m1, l2, m2, l3)
    bases = (_real_basis(l1), _real_basis(l2), _real_basis(l3).conj())
    real = np.einsum("abc,ai,bj,ck->ijk", table, *bases, optimize=True).real
    return torch.from_numpy(real / np.linalg.norm(real))
