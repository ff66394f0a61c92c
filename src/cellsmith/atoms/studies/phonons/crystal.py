"""The phonons of a crystal, sheet or wire. phonopy picks the displacements, and fits the force constants."""

import warnings
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from ase import Atoms, units
from phonopy import Phonopy
from phonopy.harmonic.dynmat_to_fc import get_commensurate_points
from phonopy.structure.atoms import PhonopyAtoms
from phonopy.structure.cells import guess_primitive_matrix
from phonopy.structure.symmetry import symmetrize_borns_and_epsilon

from cellsmith.atoms import defaults
from cellsmith.atoms.studies.phonons.fitting import QuickPhonopy, force_constants
from cellsmith.atoms.studies.phonons.result import IMAGINARY_THZ, Sampling
from cellsmith.atoms.studies.phonons.settings import MOST_ATOMS, PhononSettings
from cellsmith.atoms.studies.phonons.supercell import SYMMETRY_TOLERANCE, size_of, supercell_by_length
from cellsmith.core.errors import InputError

VACUUM = 10.0  # A on either side, in a direction that is not periodic: phonopy needs a box
MESH_LENGTH = 60.0  # A. The mesh of wave vectors is that of a supercell so thick
ENLARGEMENT = 1.1  # of a supercell's shortest vector
SHIFTS = 3  # modes at Gamma
NET_CHARGE = 0.2  # of the largest Born charge. A smaller mean is numerical error, which phonopy removes
BORN_KEY = "born_effective_charges"
DIELECTRIC_KEY = "dielectric_tensor"


def _supercell_matrix(atoms: Atoms, axes: np.ndarray, settings: PhononSettings) -> np.ndarray:
    if settings.supercell is None:
        matrix = supercell_by_length(atoms, axes, settings.supercell_length or defaults.SUPERCELL_LENGTH)
    elif (np.array(settings.supercell)[~axes] > 1).any():
        raise InputError("the supercell repeats it along a direction in which it is not periodic")
    else:
        matrix = np.diag(settings.supercell)
    size = size_of(matrix) * len(atoms)
    if size == 1:
        raise InputError("its supercell would have one atom, whose displacement only shifts the crystal")
    if size > MOST_ATOMS:
        raise InputError(f"its supercell would have {size:,} atoms, and {MOST_ATOMS:,} is the most")
    return matrix


def _splits_an_element(atoms: Atoms, values: np.ndarray) -> bool:
    return len(set(zip(atoms.numbers, values, strict=True))) > len(set(atoms.numbers))


def _has_isotopes(atoms: Atoms) -> bool:
    return _splits_an_element(atoms, atoms.get_masses())


def _ordering_moments(atoms: Atoms) -> np.ndarray | None:
    """The magnetic moments, if they can lower the symmetry. Collinear ones that follow the elements can't."""
    moments = atoms.get_initial_magnetic_moments()
    can_lower = _splits_an_element(atoms, moments) if moments.ndim == 1 else moments.any()
    return moments if can_lower else None


def _dielectric_response(atoms: Atoms) -> tuple[np.ndarray, np.ndarray] | None:
    """The Born charges and the dielectric tensor that came with the structure, as labels or as results."""
    labels = atoms.info | atoms.arrays
    born, dielectric = (labels.get(key, labels.get(f"input_{key}")) for key in (BORN_KEY, DIELECTRIC_KEY))
    if born is None:
        return None
    try:
        charges = np.array(born, float).reshape(len(atoms), 3, 3)
        tensor = np.array(dielectric, float).reshape(3, 3)
    except (TypeError, ValueError):
        raise InputError(
            f"its {BORN_KEY} must be 3 x 3 for each atom, with a 3 x 3 {DIELECTRIC_KEY}"
        ) from None
    if not (np.isfinite([tensor, *charges]).all() and np.linalg.eigvalsh(tensor)[0] > 0):
        raise InputError(f"its {BORN_KEY} must be finite, and its {DIELECTRIC_KEY} positive definite")
    if np.abs(charges.mean(axis=0)).max() > NET_CHARGE * np.abs(charges).max():
        raise InputError(f"its {BORN_KEY} must sum to zero over the cell")
    return charges, tensor


class CrystalVibrations:
    """`axes` tells which cell vectors are periodic."""

    def __init__(self, atoms: Atoms, axes: np.ndarray, settings: PhononSettings) -> None:
        self.axes = axes
        self._residual_forces = atoms.calc.results["forces"]
        self._atoms = atoms.copy()
        self._atoms.set_constraint()
        if not atoms.pbc.all():
            self._atoms.center(vacuum=VACUUM, axis=np.flatnonzero(~atoms.pbc).tolist())
        self._atoms.cell[axes.argmax()] *= self._atoms.cell.handedness  # phonopy needs a right-handed cell
        matrix = _supercell_matrix(self._atoms, axes, settings)
        response = _dielectric_response(atoms)
        if response and not axes.all():
            raise InputError(f"its {BORN_KEY} give the LO-TO splitting of a bulk crystal only")
        with warnings.catch_warnings(action="ignore"):  # that the primitive cell is another
            self.phonopy = self._set_up(matrix)
        if response:
            self._set_response(*response)
        self.phonopy.generate_displacements(distance=settings.displacement)
        self.count = len(self.phonopy.displacements)

    def _set_up(self, matrix: np.ndarray) -> Phonopy:
        """The search for a primitive cell sees elements only, so isotopes and moments keep the cell."""
        atoms = self._atoms
        moments = _ordering_moments(atoms)
        cell = PhonopyAtoms(
            numbers=atoms.numbers,
            cell=atoms.cell.array,
            positions=atoms.positions,
            masses=atoms.get_masses(),
            magnetic_moments=moments,
        )
        is_plain = self.axes.all() and moments is None and not _has_isotopes(atoms)
        primitive = guess_primitive_matrix(cell, SYMMETRY_TOLERANCE) if is_plain else np.eye(3)
        if round(1 / np.linalg.det(primitive)) == 1:  # so that wave vectors are in the given cell's basis
            primitive = np.eye(3)
        return QuickPhonopy(cell, matrix.T, primitive, symprec=SYMMETRY_TOLERANCE)

    def _set_response(self, charges: np.ndarray, tensor: np.ndarray) -> None:
        charges, tensor = symmetrize_borns_and_epsilon(charges, tensor, self.phonopy.unitcell)
        own = self._origins()[self.phonopy.primitive.p2s_map]
        self.phonopy.nac_params = {
            "born": charges[own],
            "dielectric": tensor,
            "factor": units.Ha * units.Bohr,
        }

    def _origins(self) -> np.ndarray:
        """The given atom that each of the supercell's is an image of."""
        supercell = self.phonopy.supercell
        return np.array([supercell.u2u_map[first] for first in supercell.s2u_map])

    @property
    def next_length(self) -> float:
        """A least length that gives a larger supercell than this one."""
        return ENLARGEMENT * float(np.linalg.norm(self.phonopy.supercell.cell[self.axes], axis=1).min())

    def displaced(self) -> Iterator[Atoms]:
        supercell = self._atoms[self._origins()]
        supercell.cell = self.phonopy.supercell.cell
        supercell.positions = self.phonopy.supercell.positions
        for atom, *move in self.phonopy.displacements:
            copy = supercell.copy()
            copy.positions[atom] += move
            yield copy

    def conclude(self, forces: np.ndarray) -> None:
        """A model without parity leaves forces at rest that break a mirror or an inversion.

        The fit would take them for the response to a displacement, which moves modes by up to 1 THz.
        """
        forces = forces - self._residual_forces[self._origins()]
        self.phonopy.forces = forces
        self.phonopy.force_constants = force_constants(self.phonopy, forces)
        self.phonopy.symmetrize_force_constants()

    def frequencies(self) -> np.ndarray:
        return self.phonopy.run_qpoints([(0, 0, 0)]).frequencies[0]

    @cached_property
    def _lowest_exact(self) -> float:
        phonopy = self.phonopy
        repeats = (phonopy.supercell.cell @ np.linalg.inv(phonopy.primitive.cell)).T.round()
        frequencies = phonopy.run_qpoints(get_commensurate_points(repeats)).frequencies
        return frequencies[self._vibrating(frequencies)].min(initial=0.0)

    @property
    def is_in_doubt(self) -> bool:
        """As its sampling's, which is spared where an exact mode is imaginary."""
        return self._lowest_exact >= IMAGINARY_THZ and self.sampling.is_in_doubt

    @cached_property
    def sampling(self) -> Sampling:
        phonopy = self.phonopy
        inverse = np.linalg.inv(phonopy.primitive.cell)
        counts = np.where(self.axes, np.ceil(MESH_LENGTH * np.linalg.norm(inverse, axis=0)), 1)
        with warnings.catch_warnings(action="ignore"):  # that it cannot use the symmetry on this mesh
            mesh = phonopy.run_mesh(
                MESH_LENGTH if self.axes.all() else counts.astype(int),
                is_gamma_center=True,
                is_mesh_symmetry=not _has_isotopes(self._atoms),
            )
        weights = mesh.weights / mesh.weights.sum() * len(self._atoms) / len(phonopy.primitive)
        vibrates = self._vibrating(mesh.frequencies)
        return Sampling(
            frequencies=mesh.frequencies[vibrates],
            weights=np.broadcast_to(weights[:, None], vibrates.shape)[vibrates],
            lowest_exact=self._lowest_exact,
        )

    def _vibrating(self, frequencies: np.ndarray) -> np.ndarray:
        """A mask on [wave vectors, modes]. At Gamma, the first, it omits the shifts and a wire's turn."""
        kept = np.ones(frequencies.shape, bool)
        sizes = np.abs(frequencies[0])
        order = np.argsort(sizes)
        kept[0, order[:SHIFTS]] = False
        if self.axes.sum() == 1:
            turn = order[SHIFTS : SHIFTS + 1]
            kept[0, turn] = sizes[turn] > -IMAGINARY_THZ  # a straight chain has none
        return kept
