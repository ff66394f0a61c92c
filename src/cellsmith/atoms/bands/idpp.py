"""The first path: the image-dependent pair potential of Smidstrup et al. (2014), on nearby pairs only.

An image a share f along the way wants each pair at the distance d0 = (1 - f) d_start + f d_end. It minimizes
the sum of (d - d0)^2 / d^4, and stays in its plane across the straight path, which keeps the images apart.

That path is bowed a little. A straight one often lies in a mirror plane, which no force leads out of: the
band then ends on a ridge between two passes, 0.29 eV too high for an oxygen vacancy in ZnO.
"""

import itertools
from typing import NamedTuple

import numpy as np
from ase import Atoms
from scipy.optimize import Bounds, minimize
from scipy.spatial import KDTree

from cellsmith.potentials.neighbours import search_lattice

REACH = 4.0  # A. A pair beyond it has a fortieth of the weight of a bond of 1.6 A
TETHER = 0.003  # A^-4, to the straight path. It stands for the pairs beyond the reach
TOLERANCE = 1e-3  # A^-3, of the gradient
MOST_ITERATIONS = 100
FARTHEST_MOVE = 1.5  # A, along an axis. Atoms that meet head-on would fly onto others beyond the reach
BOW = 0.02  # A, in the middle of the path, for the atom that goes furthest


class NearPairs(NamedTuple):
    """Each pair stands once. Its vector is r[second] - r[first] + offset."""

    first: np.ndarray
    second: np.ndarray
    offsets: np.ndarray

    def vectors(self, positions: np.ndarray) -> np.ndarray:
        return positions[self.second] - positions[self.first] + self.offsets

    def distances(self, positions: np.ndarray) -> np.ndarray:
        return np.linalg.norm(self.vectors(positions), axis=1)


def near_pairs(positions: np.ndarray, lattice: np.ndarray) -> NearPairs:
    """`lattice` is from `search_lattice`. An atom's own images are left out."""
    inverse = np.linalg.inv(lattice)
    margins = REACH * np.linalg.norm(inverse, axis=0)
    fractions = positions @ inverse
    cells = fractions.round()
    counts = np.ceil(margins).astype(int)
    shifts = np.array(list(itertools.product(*(range(-count, count + 1) for count in counts))))
    copies = fractions - cells + shifts[:, None]
    shift, atom = np.nonzero((np.abs(copies) <= 0.5 + margins).all(axis=2))
    inside = KDTree((fractions - cells) @ lattice)
    found = inside.sparse_distance_matrix(KDTree(copies[shift, atom] @ lattice), REACH, output_type="ndarray")
    found = found[found["i"] < atom[found["j"]]]
    first = found["i"]
    second = atom[found["j"]]
    return NearPairs(first, second, (shifts[shift[found["j"]]] - cells[second] + cells[first]) @ lattice)


def _bow(way: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Each atom's step aside: at right angles to its way and in proportion to it, in a seeded direction."""
    lengths = np.linalg.norm(way, axis=1, keepdims=True)
    aside = np.cross(way, np.random.default_rng(0).normal(size=way.shape))
    aside /= np.linalg.norm(aside, axis=1, keepdims=True) + np.finfo(float).tiny
    return np.einsum("aij,aj->ai", free, BOW * lengths / lengths.max() * aside)


class _PairMisfit:
    """Of all images at once, as a function of their moves from the straight path."""

    def __init__(self, start: Atoms, way: np.ndarray, shares: np.ndarray, free: np.ndarray) -> None:
        self._free = free
        self._direction = way / np.linalg.norm(way)
        along = shares[:, None, None]
        self.straight = start.positions + along * way + np.sin(np.pi * along) ** 2 * _bow(way, free)
        lattice = search_lattice(start.cell.array, start.pbc)
        lists = []
        targets = []
        for image, share in enumerate(shares):
            pairs = near_pairs(self.straight[image], lattice)
            before = pairs.distances(start.positions)
            targets.append(before + share * (pairs.distances(start.positions + way) - before))
            row = image * len(start)
            lists.append((pairs.first + row, pairs.second + row, pairs.offsets))
        self._pairs = NearPairs(*map(np.concatenate, zip(*lists, strict=True)))
        self._targets = np.concatenate(targets)

    def allowed(self, moves: np.ndarray) -> np.ndarray:
        moves = np.einsum("aij,naj->nai", self._free, moves.reshape(self.straight.shape))
        return moves - np.tensordot(moves, self._direction)[:, None, None] * self._direction

    def __call__(self, flat: np.ndarray) -> tuple[float, np.ndarray]:
        moves = self.allowed(flat)
        positions = (self.straight + moves).reshape(-1, 3)
        vectors = self._pairs.vectors(positions)
        squares = np.einsum("pi,pi->p", vectors, vectors) + np.finfo(np.float32).eps
        distances = np.sqrt(squares)
        misfits = (distances - self._targets) / squares
        slopes = 2 * misfits * (1 / distances - 2 * misfits) / squares
        gradient = 2 * TETHER * moves.reshape(-1, 3)
        for axis, pulls in enumerate(slopes * vectors.T):
            gradient[:, axis] += np.bincount(self._pairs.second, pulls, len(positions))
            gradient[:, axis] -= np.bincount(self._pairs.first, pulls, len(positions))
        return misfits @ misfits + TETHER * np.vdot(moves, moves), self.allowed(gradient).ravel()


def interpolate(start: Atoms, way: np.ndarray, images: int, free: np.ndarray) -> np.ndarray:
    """The inner images' positions. `way` leads to the end, and `free` projects each atom's moves."""
    potential = _PairMisfit(start, way, np.linspace(0, 1, images + 2)[1:-1], free)
    options = {"gtol": TOLERANCE, "maxiter": MOST_ITERATIONS}
    unmoved = np.zeros(potential.straight.size)
    for bounds in (None, Bounds(-FARTHEST_MOVE, FARTHEST_MOVE)):
        found = minimize(potential, unmoved, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        if np.abs(found.x).max() <= FARTHEST_MOVE:
            break
    return potential.straight + potential.allowed(found.x)
