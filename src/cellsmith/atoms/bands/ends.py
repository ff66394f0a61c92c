"""A band's two ends: whether they belong together, and the shortest way from one to the other."""

import numpy as np
from ase import Atoms
from ase.geometry import find_mic

from cellsmith.atoms.driver.results import snapshot
from cellsmith.atoms.space.constraints import read_constraints, unconstrained
from cellsmith.core.errors import InputError
from cellsmith.potentials.neighbours import FARTHEST, search_lattice

ROUNDING = 1e-3  # A. Files keep more digits than this, so cells and fixed atoms that differ by less are equal


def free_directions(atoms: Atoms) -> np.ndarray:
    """[atoms, 3, 3]: the projector on the directions in which each may move."""
    if not atoms.constraints:
        return unconstrained(len(atoms)).free
    constraints = read_constraints(atoms, projects_centre=False)
    if constraints.rotations is not None or constraints.shares.any():
        raise InputError("a band takes constraints on single atoms only; remove FixSymmetry and FixCom")
    return constraints.free


def is_held(free: np.ndarray) -> bool:
    return not np.allclose(free, np.eye(3))


def _check_atoms(start: Atoms, end: Atoms) -> None:
    if not np.array_equal(np.sort(start.numbers), np.sort(end.numbers)):
        formulas = (atoms.get_chemical_formula() or "no atom" for atoms in (start, end))
        raise InputError("the ends have other atoms: {} and {}".format(*formulas))
    if not len(start):
        raise InputError("the ends have no atoms")
    if (start.numbers != end.numbers).any():
        n = int(np.argmax(start.numbers != end.numbers))
        raise InputError(
            f"the ends list their atoms in another order: atom {n} is {start[n].symbol} at the start "
            f"and {end[n].symbol} at the end"
        )
    for atoms in (start, end):
        if not (np.abs(atoms.positions).max() < FARTHEST and np.abs(atoms.cell.array).max() < FARTHEST):
            raise InputError(f"an end's positions or cell are not finite, or pass {FARTHEST:,.0f} A")


def _check_cells(start: Atoms, end: Atoms) -> None:
    if (start.pbc != end.pbc).any():
        raise InputError("the ends have other cells: they are not periodic in the same directions")
    difference = np.abs(start.cell.array - end.cell.array)[start.pbc].max(initial=0)
    if difference > ROUNDING:
        raise InputError(
            f"the ends have other cells, which differ by {difference:.3g} A; a band keeps its cell, "
            "so give both the same"
        )


def _nearest(way: np.ndarray, atoms: Atoms) -> np.ndarray:
    """Where two periodic images are equally near, the one that was given stays."""
    if not atoms.pbc.any():
        return way
    search_lattice(atoms.cell.array, atoms.pbc)  # refuses a flat cell
    nearest, lengths = find_mic(way, atoms.cell, atoms.pbc)
    return np.where((lengths < np.linalg.norm(way, axis=1) - ROUNDING)[:, None], nearest, way)


def _turned(positions: np.ndarray, onto: np.ndarray) -> np.ndarray:
    """Moved as a rigid body to where they are nearest to `onto` (Kabsch)."""
    centred = positions - positions.mean(axis=0)
    left, _, right = np.linalg.svd(centred.T @ (onto - onto.mean(axis=0)))
    left[:, 2] *= np.sign(np.linalg.det(left @ right))
    return centred @ left @ right + onto.mean(axis=0)


def matched_end(start: Atoms, end: Atoms, may_turn: bool) -> Atoms:
    """The end in the start's cell, with each atom at its nearest image. A free molecule is turned, too."""
    _check_atoms(start, end)
    _check_cells(start, end)
    free = free_directions(start)
    others = np.abs(free - free_directions(end)).max(axis=(1, 2)) > ROUNDING
    if others.any():
        raise InputError(f"the ends have other constraints, first on atom {others.argmax()}")
    way = _nearest(end.positions - start.positions, start)
    allowed = np.einsum("aij,aj->ai", free, way)
    forbidden = np.linalg.norm(way - allowed, axis=1)
    if forbidden.max() > ROUNDING:
        raise InputError(
            f"atom {forbidden.argmax()} is held by a constraint, "
            f"but lies {forbidden.max():.3g} A away at the end"
        )
    matched = snapshot(end)
    matched.calc = None
    matched.cell = start.cell.array
    matched.positions = start.positions + allowed
    if may_turn and not (start.pbc.any() or is_held(free)):
        matched.positions = _turned(matched.positions, start.positions)
    return matched
