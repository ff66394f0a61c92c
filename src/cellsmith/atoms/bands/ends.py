"""A band's two ends: whether they belong together, and the shortest way from one to the other."""

import numpy as np
from ase import Atoms

from cellsmith.atoms.bands.alignment import ROUNDING, Alignment, aligned, nearest
from cellsmith.atoms.driver.results import snapshot
from cellsmith.atoms.space.constraints import read_constraints, unconstrained
from cellsmith.core.errors import InputError
from cellsmith.potentials.neighbours import FARTHEST

CONSTRAINTS = ("FixAtoms", "FixCartesian", "FixScaled", "FixedLine", "FixedPlane")


def free_directions(atoms: Atoms) -> np.ndarray:
    """[atoms, 3, 3]: the projector on the directions in which each may move."""
    if not atoms.constraints:
        return unconstrained(len(atoms)).free
    for name in (type(constraint).__name__ for constraint in atoms.constraints):
        if name not in CONSTRAINTS:
            raise InputError(f"a band takes no {name}, only {', '.join(CONSTRAINTS)}")
    return read_constraints(atoms, projects_centre=False).free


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


def _checked_way(start: Atoms, end: Atoms) -> np.ndarray:
    """To each atom's nearest image."""
    _check_atoms(start, end)
    _check_cells(start, end)
    free = free_directions(start)
    others = np.abs(free - free_directions(end)).max(axis=(1, 2)) > ROUNDING
    if others.any():
        raise InputError(f"the ends have other constraints, first on atom {others.argmax()}")
    way = nearest(end.positions - start.positions, start)
    allowed = np.einsum("aij,aj->ai", free, way)
    forbidden = np.linalg.norm(way - allowed, axis=1)
    if forbidden.max() > ROUNDING:
        raise InputError(
            f"atom {forbidden.argmax()} is held by a constraint, "
            f"but lies {forbidden.max():.3g} A away at the end"
        )
    return allowed


def matched_end(start: Atoms, end: Atoms, as_given: bool) -> tuple[Atoms, int]:
    """The end in the start's cell and as near to the start as it can be written, and the atoms renumbered."""
    way = _checked_way(start, end)
    given = np.arange(len(start))
    is_free = np.isclose(free_directions(start), np.eye(3)).all(axis=(1, 2))
    way, order = Alignment(way, given) if as_given else aligned(start, way, is_free)
    matched = snapshot(end)
    matched.calc = None
    matched.arrays = {name: array[order] for name, array in matched.arrays.items()}
    matched.cell = start.cell.array
    matched.positions = start.positions + way
    return matched, int((order != given).sum())
