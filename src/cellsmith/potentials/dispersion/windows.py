"""How the sums over pairs end. A weight is 1 up to an inner radius and 0 from an outer one on:

    w = v^2 (3 - 2 v) + bulge v^2 (1 - v)^2,   where v falls from 1 to 0 linearly in r^2

In a periodic structure the bulge lets the pairs in this shell stand for all beyond it: a summand's integral
over space is the same with the weight as without. So the tail follows the matter that an atom has around it,
and not the mean density of a cell that may be mostly vacuum. A molecule has no tail, and its sums go as
far as those of the reference program.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from ase.units import Bohr

from cellsmith.core.kernels.trace import Trace, Value
from cellsmith.potentials.dispersion.formulas import STEEPNESS, Curve

Summand = Callable[[np.ndarray, float], np.ndarray]  # of distances, and of a pair's trait


class Shell(NamedTuple):
    """In A."""

    inner: float
    outer: float


class Truncation(NamedTuple):
    """Of one sum."""

    molecular: Shell
    periodic: Shell
    bulge: tuple[float, ...]  # a polynomial in a trait of the pair, from the highest power down


# Time grows with the cube of an outer radius, and the error for a slab falls with it. These give 0.03
# meV/atom on WBM crystals, and 0.35 on the worst slabs that were tried, of platinum and tungsten.
COUNTING_SHELL = Shell(8.0, 15.0)
ATTRACTING_SHELL = Shell(19.0, 26.0)
COUNTED_REACH = 40 * Bohr  # a count does not vanish far away, so this is part of the definition
MOLECULAR_REACH = 60 * Bohr
FADE = 1.0  # A, over which a molecule's sums end
BOND_RANGE = (0.8, 5.6)  # A: the sums of two covalent radii, from H to Cs
RATIO_RANGE = (0.0, 450.0)  # A^2: s8 C8 / (s6 C6), up to that of francium with the largest s8
NODES, WEIGHTS = np.polynomial.legendre.leggauss(32)


def _around(reach: float) -> Shell:
    return Shell(reach - FADE / 2, reach + FADE / 2)


def _integral(function: Callable[[np.ndarray], np.ndarray], start: float, stop: float) -> float:
    """Over the space between two radii, without the factor 4 pi. In 1 / r, so that `stop` may be infinite."""
    half = (1 / start - 1 / stop) / 2
    r = 1 / (1 / stop + half * (NODES + 1))
    return float(half * WEIGHTS @ (function(r) * r**4))


def _bulge(summand: Summand, trait: float, shell: Shell, end: float) -> float:
    """That with which the shell stands for the summand up to `end`."""

    def v(r: np.ndarray) -> np.ndarray:
        return (shell.outer**2 - r**2) / (shell.outer**2 - shell.inner**2)

    whole = _integral(lambda r: summand(r, trait), shell.inner, end)
    faded = _integral(lambda r: summand(r, trait) * v(r) ** 2 * (3 - 2 * v(r)), *shell)
    hump = _integral(lambda r: summand(r, trait) * (v(r) * (1 - v(r))) ** 2, *shell)
    return (whole - faded) / hump


def _fit(summand: Summand, traits: np.ndarray, degree: int, shell: Shell, end: float) -> tuple[float, ...]:
    """Rounded, so that every machine compiles the same kernel."""
    bulges = [_bulge(summand, trait, shell, end) for trait in traits]
    return tuple(np.polyfit(traits, bulges, degree).astype(np.float32).tolist())


@cache
def counting() -> Truncation:
    """A pair's trait is its sum of covalent radii."""

    def count(r: np.ndarray, bond: float) -> np.ndarray:
        return 1 / (1 + np.exp(STEEPNESS * (1 - bond / r)))

    bulge = _fit(count, np.linspace(*BOND_RANGE), 3, COUNTING_SHELL, COUNTED_REACH)
    return Truncation(_around(COUNTED_REACH), COUNTING_SHELL, bulge)


@cache
def attracting() -> Truncation:
    """A pair's trait is the strength of its r^-8 term over that of its r^-6 term. Damping has ended here."""

    def decay(r: np.ndarray, ratio: float) -> np.ndarray:
        return r**-6.0 + ratio * r**-8.0

    bulge = _fit(decay, np.linspace(*RATIO_RANGE), 2, ATTRACTING_SHELL, np.inf)
    return Truncation(_around(MOLECULAR_REACH), ATTRACTING_SHELL, bulge)


class Window:
    """The weight of one structure's pairs, in a kernel."""

    def __init__(self, k: Trace, truncation: Truncation, molecular: Value, dtype: torch.dtype) -> None:
        inner = k.where(molecular, truncation.molecular.inner, truncation.periodic.inner)
        outer = k.where(molecular, truncation.molecular.outer, truncation.periodic.outer)
        self.reach = outer
        self._k = k
        self._outer_square = (outer**2).to(dtype)
        self._rate = (1 / (outer**2 - inner**2)).to(dtype)
        self._coefficients = [k.where(molecular, 0.0, value).to(dtype) for value in truncation.bulge]

    def weight(self, square: Value, trait: Value) -> Curve:
        """For squares up to that of the reach, where it and its slope are zero."""
        bulge = self._coefficients[0]
        for coefficient in self._coefficients[1:]:
            bulge = bulge * trait + coefficient
        v = self._k.minimum((self._outer_square - square) * self._rate, 1.0)
        hump = v - v * v
        value = v * v + hump * (2 * v + bulge * hump)
        return Curve(value, hump * (4 * bulge * self._rate * v - (6 + 2 * bulge) * self._rate))
