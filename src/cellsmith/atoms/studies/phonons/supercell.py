"""Chooses a supercell by its length. A matrix's rows give the supercell's vectors in those of the cell."""

import numpy as np
from ase import Atoms
from ase.geometry import minkowski_reduce

from cellsmith.atoms.space.space_group import space_group
from cellsmith.core.errors import InputError

SYMMETRY_TOLERANCE = 1e-5  # A; phonopy's own
OFF_DIRECTIONS = 1e-3  # of a cell vector's length, where it still lies in the periodic directions
WHOLE = 1e-4  # a repeat that is this near to a whole number is one


def periodic_axes(atoms: Atoms, directions: np.ndarray) -> np.ndarray:
    """Which cell vectors lie in these orthonormal directions."""
    cell = atoms.cell.array
    across = np.linalg.norm(cell - cell @ directions.T @ directions, axis=1)
    axes = atoms.pbc & (across <= OFF_DIRECTIONS * atoms.cell.lengths())
    if axes.sum() != len(directions):
        raise InputError("its cell vectors do not lie along the directions in which it is periodic")
    return axes


def size_of(matrix: np.ndarray) -> int:
    return round(abs(np.linalg.det(matrix)))


def _repeats(cell: np.ndarray, length: float) -> np.ndarray:
    return np.ceil(length / np.linalg.norm(cell, axis=1) - WHOLE).astype(int)


def _of_conventional_cell(atoms: Atoms, length: float) -> np.ndarray | None:
    """None where the given cell does not tile it."""
    found = space_group(atoms, SYMMETRY_TOLERANCE)
    if found is None:
        return None
    conventional = np.linalg.inv(found.transformation_matrix).T
    matrix = _repeats(conventional @ atoms.cell.array, length)[:, None] * conventional
    return matrix.round().astype(int) if np.allclose(matrix, matrix.round(), atol=WHOLE) else None


def supercell_by_length(atoms: Atoms, axes: np.ndarray, length: float) -> np.ndarray:
    """Its periodic vectors are at least this long. A crystal's keeps the point group, which saves most."""
    reduced, change = minkowski_reduce(atoms.cell.array, axes)
    repeats = np.where(axes, _repeats(reduced, length), 1)
    matrix = _of_conventional_cell(atoms, length) if axes.all() else None
    if matrix is None:
        matrix = repeats[:, None] * change
    elif repeats.max() ** 3 <= size_of(matrix):
        matrix = repeats.max() * np.eye(3, dtype=int)
    return matrix if np.linalg.det(matrix) > 0 else -matrix
