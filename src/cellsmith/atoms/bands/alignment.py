"""The same end can be written in many ways: shifted, turned, wrapped, or with like atoms in another order.

A band to the wrong one of them converges too, over the barrier of a change that nobody meant.
"""

from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.geometry import find_mic
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from cellsmith.atoms.bands.idpp import near_pairs
from cellsmith.atoms.space.vacuum import BOND, NARROW_VACUUM, NONMETALS
from cellsmith.potentials.neighbours import search_lattice

ROUNDING = 1e-3  # A. Files keep more digits than this, so cells and fixed atoms that differ by less are equal
STAYING = 0.5  # A. An atom that moves less keeps its site
LEAST_SHIFT = 0.1  # A. Most atoms may move by less as they give way to one that hops
GIVEN_SHARE = 0.8  # of a squared way, as the cost of the given order. So an exchange at a right angle stays
COST_STEPS = 1000  # in an A^2. The matching is sure to end only with whole numbers


class Alignment(NamedTuple):
    way: np.ndarray  # of each atom of the start
    order: np.ndarray  # the atom of the given end that each becomes


def nearest(way: np.ndarray, atoms: Atoms) -> np.ndarray:
    """Where two periodic images are equally near, the one that was given stays."""
    if not atoms.pbc.any():
        return way
    search_lattice(atoms.cell.array, atoms.pbc)  # refuses a flat cell
    shortest, lengths = find_mic(way, atoms.cell, atoms.pbc)
    return np.where((lengths < np.linalg.norm(way, axis=1) - ROUNDING)[:, None], shortest, way)


def _turned(positions: np.ndarray, onto: np.ndarray) -> np.ndarray:
    """Moved as a rigid body to where they are nearest to `onto` (Kabsch)."""
    centred = positions - positions.mean(axis=0)
    left, _, right = np.linalg.svd(centred.T @ (onto - onto.mean(axis=0)))
    left[:, 2] *= np.sign(np.linalg.det(left @ right))
    return centred @ left @ right + onto.mean(axis=0)


def _as_molecule(atoms: Atoms, positions: np.ndarray) -> np.ndarray | None:
    """Its positions in one piece, if it has vacuum along every periodic direction."""
    cell = atoms.cell.complete().array
    for axis in np.flatnonzero(atoms.pbc):
        normal = np.linalg.inv(cell)[:, axis]
        depths = positions @ normal
        layers = np.sort(depths % 1)
        gaps = np.diff(layers, append=layers[0] + 1)
        if gaps.max() < NARROW_VACUUM * np.linalg.norm(normal):
            return None
        cut = layers[gaps.argmax()] + gaps.max() / 2
        positions = positions - np.outer(np.floor(depths - cut), cell[axis])
    return positions


def _common_shift(way: np.ndarray, atoms: Atoms) -> np.ndarray:
    """The move that most atoms share, or none."""
    typical = way[np.linalg.norm(way, axis=1).argsort()[len(way) // 2]]
    others = nearest(way - typical, atoms)
    shift = typical + np.median(others, axis=0)
    is_shared = np.median(np.linalg.norm(others, axis=1)) < STAYING / 2
    return shift if is_shared and np.linalg.norm(shift) > LEAST_SHIFT else np.zeros(3)


def _rigid_way(start: Atoms, way: np.ndarray) -> np.ndarray:
    """Each atom's way, once a molecule's end is turned onto its start, or a crystal's is shifted."""
    before = _as_molecule(start, start.positions)
    after = _as_molecule(start, start.positions + way)
    if before is not None and after is not None:
        return _turned(after, before) - before
    return nearest(way - _common_shift(way, start), start)


def _covalent_bonds(atoms: Atoms, positions: np.ndarray) -> set[tuple[int, int]]:
    chosen = np.flatnonzero(NONMETALS[atoms.numbers])
    pairs = near_pairs(positions[chosen], search_lattice(atoms.cell.array, atoms.pbc))
    radii = covalent_radii[atoms.numbers[chosen]]
    is_bond = pairs.distances(positions[chosen]) < radii[pairs.first] + radii[pairs.second] + BOND
    return set(zip(chosen[pairs.first[is_bond]], chosen[pairs.second[is_bond]], strict=True))


def _keeps_its_bonds(start: Atoms, way: np.ndarray) -> np.ndarray:
    """Such an atom moves with its molecule, even into the place of another."""
    before = _covalent_bonds(start, start.positions)
    after = _covalent_bonds(start, start.positions + way)
    atoms = np.arange(len(start))
    return np.isin(atoms, list(before)) & ~np.isin(atoms, list(before ^ after))


def _cheapest_order(movers: Atoms, way: np.ndarray) -> np.ndarray:
    """For the least sum of squared ways. An atom takes a like atom's end nearby, or keeps its own."""
    count = len(movers)
    both = np.concatenate([movers.positions, movers.positions + way])
    pairs = near_pairs(both, search_lattice(movers.cell.array, movers.pbc))
    numbers = np.tile(movers.numbers, 2)
    is_way = (pairs.first < count) & (pairs.second >= count) & (numbers[pairs.first] == numbers[pairs.second])
    starts = np.append(pairs.first[is_way], np.arange(count))
    ends = np.append(pairs.second[is_way] - count, np.arange(count))
    costs = np.append(pairs.distances(both)[is_way] ** 2, GIVEN_SHARE * (way * way).sum(axis=1))
    rising = costs.argsort()
    cheapest = rising[np.unique((starts * count + ends)[rising], return_index=True)[1]]
    weights = 1 + np.rint(COST_STEPS * costs[cheapest])
    return min_weight_full_bipartite_matching(csr_array((weights, (starts[cheapest], ends[cheapest]))))[1]


def _renumbered(start: Atoms, way: np.ndarray, is_free: np.ndarray) -> Alignment:
    """Where atoms only trade places, that is what was meant."""
    given = Alignment(way, np.arange(len(start)))
    moves = is_free & (np.linalg.norm(way, axis=1) > STAYING)
    if moves.sum() > 1:
        moves &= ~_keeps_its_bonds(start, way)
    if moves.sum() <= 1:
        return given
    movers = Atoms(start.numbers[moves], start.positions[moves], cell=start.cell, pbc=start.pbc)
    order = given.order.copy()
    order[moves] = given.order[moves][_cheapest_order(movers, way[moves])]
    shorter = nearest(way[order] + (start.positions[order] - start.positions), start)
    return Alignment(shorter, order) if np.linalg.norm(shorter, axis=1).max() > STAYING else given


def aligned(start: Atoms, way: np.ndarray, is_free: np.ndarray) -> Alignment:
    """A wrong order misleads the rigid move, and that the renumbering. So each is tried first."""
    renumbered = _renumbered(start, way, is_free)
    if len(start) == 1 or not is_free.all():
        return renumbered
    moved_first = _renumbered(start, _rigid_way(start, way), is_free)
    moved_last = Alignment(_rigid_way(start, renumbered.way), renumbered.order)
    is_shorter = (moved_last.way**2).sum() < GIVEN_SHARE * (moved_first.way**2).sum()
    return moved_last if is_shorter else moved_first
