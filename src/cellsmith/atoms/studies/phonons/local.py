"""The vibrations of a molecule, or of the free atoms among held ones, by central differences."""

from collections.abc import Iterator

import numpy as np
from ase import Atoms
from scipy.linalg import null_space

from cellsmith.atoms.relax.rigid import unwrapping
from cellsmith.atoms.relax.saddles import THZ
from cellsmith.atoms.space.constraints import Constraints
from cellsmith.atoms.studies.phonons.result import Sampling
from cellsmith.atoms.studies.phonons.settings import MOST_ATOMS
from cellsmith.core.errors import InputError

STRAIGHT = 0.01  # A. A molecule whose atoms are so near to a line does not turn about it
HELD_SHARE = 1e-9  # of a rigid motion's square, below which the constraints do not hinder it


def _rigid_motions(atoms: Atoms) -> np.ndarray:
    """Rows, in mass-weighted coordinates: the shifts, and the turns about the principal axes."""
    whole = Atoms(atoms.numbers, atoms.positions + unwrapping(atoms), masses=atoms.get_masses())
    masses = whole.get_masses()
    arms = whole.positions - whole.get_center_of_mass()
    moments, axes = whole.get_moments_of_inertia(vectors=True)
    motions = [np.broadcast_to(axis, arms.shape) for axis in axes]
    motions += [np.cross(axis, arms) for axis in axes[moments > masses.sum() * STRAIGHT**2]]
    return (np.sqrt(masses)[:, None] * motions).reshape(len(motions), -1)


class LocalVibrations:
    """Each of its coordinates is one atom's move along one direction in which that atom is free."""

    phonopy = None

    def __init__(
        self, atoms: Atoms, constraints: Constraints, displacement: float, is_molecule: bool
    ) -> None:
        self._atoms = atoms.copy()
        self._atoms.set_constraint()
        self._floats = is_molecule
        self._displacement = displacement
        shares, directions = np.linalg.eigh(constraints.free)
        is_free = shares.round() == 1
        self._moved = np.nonzero(is_free)[0]
        self._directions = directions.mT[is_free]
        self.count = 2 * len(self._moved)
        if not 0 < len(self._moved) <= 3 * MOST_ATOMS:
            free_atoms = len(set(self._moved))
            raise InputError(
                f"{free_atoms:,} of its atoms are free, and from 1 to {MOST_ATOMS:,} can vibrate"
            )
        self._frequencies = np.zeros(0)

    def displaced(self) -> Iterator[Atoms]:
        for atom, direction in zip(self._moved, self._directions, strict=True):
            for sign in (1, -1):
                copy = self._atoms.copy()
                copy.positions[atom] += sign * self._displacement * direction
                yield copy

    def _free_rigid_motions(self) -> np.ndarray:
        """Rows, in its own coordinates: those that the constraints allow, as turns about one held atom."""
        motions = _rigid_motions(self._atoms).reshape(-1, len(self._atoms), 3)
        motions /= np.linalg.norm(motions, axis=(1, 2), keepdims=True)
        within = np.einsum("mca,ca->mc", motions[:, self._moved], self._directions)
        shares, mixtures = np.linalg.eigh(within @ within.T)
        return mixtures.T[shares > 1 - HELD_SHARE] @ within

    def conclude(self, forces: np.ndarray) -> None:
        along = np.einsum("dca,ca->dc", forces[:, self._moved], self._directions)
        hessian = (along[1::2] - along[::2]) / (2 * self._displacement)
        roots = np.sqrt(self._atoms.get_masses()[self._moved])
        dynamical = (hessian + hessian.T) / (2 * np.outer(roots, roots))
        if self._floats:
            inner = null_space(self._free_rigid_motions())
            dynamical = inner.T @ dynamical @ inner
        squares = np.linalg.eigvalsh(dynamical)
        self._frequencies = THZ * np.sign(squares) * np.sqrt(np.abs(squares))

    def frequencies(self) -> np.ndarray:
        return self._frequencies

    @property
    def sampling(self) -> Sampling:
        lowest = self._frequencies.min(initial=np.inf)
        return Sampling(self._frequencies, np.ones_like(self._frequencies), lowest)
