"""A structure's space group, from spglib. An operation takes scaled positions x to R x + t."""

import os
import warnings
from typing import TYPE_CHECKING

import numpy as np
from ase import Atoms

if TYPE_CHECKING:
    from spglib import SpglibDataset

SNAP = 0.01  # A, within which a relaxation finds the symmetry that it keeps


def space_group(atoms: Atoms, tolerance: float) -> "SpglibDataset | None":
    """Within this many A. None unless it is periodic in three directions, and spglib finds one."""
    import spglib

    if not atoms.pbc.all():
        return None
    os.environ.setdefault("SPGLIB_WARNING", "OFF")  # or its C code prints each attempt that it has to repeat
    cell = (atoms.cell.array, atoms.get_scaled_positions(), atoms.numbers)
    try:
        with warnings.catch_warnings(action="ignore"):  # about how spglib reports errors
            return spglib.get_symmetry_dataset(cell, tolerance)
    except Exception:  # spglib reports atoms that overlap in several ways
        return None


def atom_images(fractions: np.ndarray, rotations: np.ndarray, translations: np.ndarray) -> np.ndarray:
    """[operations, atoms]: the atom that is nearest to each one's image."""
    from scipy.spatial import KDTree

    places = KDTree(fractions % 1 % 1, boxsize=1)  # the first remainder may round up to 1
    return places.query(fractions @ rotations.mT + translations[:, None])[1]
