"""Three steps that phonopy takes one symmetry operation or one atom at a time, here for whole arrays.

They give the same numbers. With a fast model, they would otherwise take longer than the forces.
"""

import numpy as np
from phonopy import Phonopy
from phonopy.structure.cells import compute_all_sg_permutations
from phonopy.structure.symmetry import Symmetry
from scipy.spatial import KDTree


class _SupercellSymmetry(Symmetry):
    def _set_atomic_permutations(self) -> None:
        """Each operation is the first one with its rotation, and then a pure translation."""
        cell = self._cell
        rotations = self.symmetry_operations["rotations"]
        translations = self.symmetry_operations["translations"]
        _, firsts, kinds = np.unique(rotations.reshape(-1, 9), axis=0, return_index=True, return_inverse=True)
        pure = np.flatnonzero((rotations == np.eye(3)).all(axis=(1, 2)))
        turned, shifted = (
            compute_all_sg_permutations(
                cell.scaled_positions,
                rotations[chosen],
                translations[chosen],
                cell.cell.T.copy(),
                self.tolerance,
                cell.numbers,
            )
            for chosen in (firsts, pure)
        )
        shifts = KDTree(translations[pure] % 1 % 1, boxsize=1)  # the first remainder may round up to 1
        _, nearest = shifts.query(translations - translations[firsts[kinds]])
        self._atomic_permutations = shifted[nearest[:, None], turned[kinds]]

    def get_site_symmetry(self, atom_number: int) -> np.ndarray:
        return self.symmetry_operations["rotations"][self.atomic_permutations[:, atom_number] == atom_number]


class QuickPhonopy(Phonopy):
    def _search_symmetry(self) -> None:
        self._symmetry = _SupercellSymmetry(
            self.supercell, self._symprec, self._is_symmetry, s2p_map=self.primitive.s2p_map
        )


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
