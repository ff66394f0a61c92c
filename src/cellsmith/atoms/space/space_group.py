"""A structure's space group, from spglib."""

import os
import warnings
from typing import TYPE_CHECKING

from ase import Atoms

if TYPE_CHECKING:
    from spglib import SpglibDataset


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
