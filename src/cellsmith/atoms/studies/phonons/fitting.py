"""Steps that phonopy takes one symmetry operation or one atom at a time, here for whole arrays.

They give the same numbers. With a fast model, they would otherwise take longer than the forces.
"""

from functools import cached_property
from typing import Any

import numpy as np
from phonopy import Phonopy
from phonopy.structure.atoms import PhonopyAtoms
from phonopy.structure.cells import Primitive
from phonopy.structure.symmetry import Symmetry

from cellsmith.atoms.space.space_group import atom_images


class _CellSymmetry(Symmetry):
    def _set_atomic_permutations(self) -> None:
        self._atomic_permutations = atom_images(self._cell.scaled_positions, **self.symmetry_operations)

    def get_site_symmetry(self, atom_number: int) -> np.ndarray:
        return self.symmetry_operations["rotations"][self.atomic_permutations[:, atom_number] == atom_number]


class _SupercellSymmetry(_CellSymmetry):
    """The primitive cell's operations that keep the supercell, each followed by every lattice translation.

    spglib would search a magnetic supercell for most of a minute, so it does only if its dataset is wanted.
    """

    def __init__(self, supercell: PhonopyAtoms, primitive: Primitive, of_primitive: Symmetry) -> None:
        self._primitive = primitive
        self._of_primitive = of_primitive
        super().__init__(supercell, of_primitive.tolerance)

    def _set_symmetry_dataset(self) -> None:
        """As yet without the lattice translations, which phonopy's search for the point group would walk."""
        repeats = (self._cell.cell @ np.linalg.inv(self._primitive.cell)).T.round()
        inverse = np.linalg.inv(repeats)
        operations = self._of_primitive.symmetry_operations
        rotations = inverse @ operations["rotations"] @ repeats
        keeps = np.isclose(rotations, rotations.round()).all(axis=(1, 2))
        self._symmetry_operations = {
            "rotations": rotations[keeps].round().astype(np.int64),
            "translations": operations["translations"][keeps] @ inverse.T,
        }

    _set_symmetry_operations_with_magmoms = _set_symmetry_dataset

    def _set_atomic_permutations(self) -> None:
        super()._set_atomic_permutations()
        fractions = self._cell.scaled_positions
        shifted = self._primitive.atomic_permutations
        shifts = fractions[shifted[:, 0]] - fractions[0]
        operations = self.symmetry_operations
        self._symmetry_operations = {
            "rotations": np.tile(operations["rotations"], (len(shifts), 1, 1)),
            "translations": (shifts[:, None] + operations["translations"]).reshape(-1, 3) % 1,
        }
        self._atomic_permutations = shifted.take(self._atomic_permutations, 1).reshape(-1, len(fractions))
        self._map_atoms = self._atomic_permutations.min(axis=0)

    @cached_property
    def _searched(self) -> Symmetry:
        return _CellSymmetry(self._cell, self.tolerance)

    @property
    def dataset(self) -> Any:
        return self._searched.dataset

    def get_international_table(self) -> str | None:
        return self._searched.get_international_table()

    def get_Wyckoff_letters(self) -> list[str] | None:
        return self._searched.get_Wyckoff_letters()


class QuickPhonopy(Phonopy):
    def _search_symmetry(self) -> None:
        self._primitive_symmetry = _CellSymmetry(self.primitive, self._symprec)
        self._symmetry = _SupercellSymmetry(self.supercell, self.primitive, self._primitive_symmetry)

    def _search_primitive_symmetry(self) -> None:
        """It was needed first."""


def force_constants(phonopy: Phonopy, forces: np.ndarray) -> np.ndarray:
    """In compact form. An atom's are fitted to every displacement that an operation carries onto it."""
    cell = phonopy.supercell.cell
    rotations = cell.T @ phonopy.symmetry.symmetry_operations["rotations"] @ np.linalg.inv(cell.T)
    images = phonopy.symmetry.atomic_permutations
    displacements = np.array(phonopy.displacements)  # rows of an atom and its move
    moved = images[:, displacements[:, 0].astype(int)]
    blocks = []
    for atom in phonopy.primitive.p2s_map:
        operations, chosen = np.nonzero(moved == atom)
        moves = np.einsum("kab,kb->ka", rotations[operations], displacements[chosen, 1:])
        responses = np.empty_like(forces[chosen])
        responses[np.arange(len(chosen))[:, None], images[operations]] = (
            forces[chosen] @ rotations[operations].mT
        )
        blocks.append(-np.tensordot(np.linalg.pinv(moves), responses, 1).swapaxes(0, 1))
    return np.array(blocks, order="C")
