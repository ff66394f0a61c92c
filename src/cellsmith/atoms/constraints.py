"""Constraints as projectors, made on the host.

Atoms: a displacement v becomes B_i mean_j(B_j^T v_j), over the atoms j in the orbit of i. Without symmetry an
atom is its own orbit and B masks its fixed components. With it, B_i is the rotation from the orbit's first
atom to i, times the projector on the directions in which that atom may move.
Cell: a 9 x 9 projector on the strain, in the filter's coordinates.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from ase import Atoms

from cellsmith.atoms.settings import Settings
from cellsmith.core.errors import InputError

VOIGT = np.array([[0, 5, 4], [5, 1, 3], [4, 3, 2]])
TRANSPOSE = np.eye(9)[np.arange(9).reshape(3, 3).T.ravel()]


@dataclass
class Constraints:
    free: np.ndarray  # [atoms, 3]
    basis: np.ndarray  # [atoms, 3, 3]: B over the root of the orbit's size
    orbit: np.ndarray  # [atoms]: its first atom
    shifts: np.ndarray  # [atoms, 3]: FixCom takes shifts x sum(shares x v) from a displacement v
    shares: np.ndarray  # [atoms, 3]: zero without FixCom
    rotations: np.ndarray | None  # [operations, 3, 3], Cartesian


def _null_projector(penalty: np.ndarray) -> np.ndarray:
    """The projector on the null space of a sum of projectors: on what none of them forbids."""
    values, vectors = np.linalg.eigh(penalty)
    return ((vectors * (values < 1e-6)[..., None, :]) @ vectors.mT).round(14)


def symmetrized(atoms: Atoms) -> Atoms:
    """A copy, snapped to the symmetry found within 0.01 A, that carries a FixSymmetry."""
    from ase.constraints import FixSymmetry

    if any(isinstance(constraint, FixSymmetry) for constraint in atoms.constraints):
        return atoms
    if atoms.cell.rank < 3:
        raise InputError("symmetry can be kept only in a cell with three vectors")
    copy = atoms.copy()
    copy.set_constraint()
    try:
        copy.set_constraint([*atoms.constraints, FixSymmetry(copy)])
    except Exception as error:  # spglib reports a failure in several ways
        raise InputError(f"its symmetry could not be found ({error})") from error
    return copy


def _orbits(atoms: Atoms, symmetry: Any, free: np.ndarray) -> tuple[np.ndarray, ...]:
    cell, images = atoms.cell.array, np.array(symmetry.symm_map)
    rotations = cell.T @ symmetry.rotations @ np.linalg.inv(cell.T)
    fractions = atoms.get_scaled_positions(wrap=False)
    if images.shape[1] == len(atoms):
        shifts = fractions @ symmetry.rotations.mT - fractions[images]
        miss = shifts - shifts[:, :1]  # spglib's own translations are good only to its tolerance
        distorted = np.abs(rotations @ rotations.mT - np.eye(3)).max() > 1e-6
    if images.shape[1] != len(atoms) or distorted or np.abs((miss - miss.round()) @ cell).max() > 1e-4:
        raise InputError("it does not have the symmetry of its FixSymmetry; make the constraint again")
    orbit, own = images.min(axis=0), np.arange(len(atoms))
    carry = rotations[(images[:, orbit] == own).argmax(axis=0)]
    stays = images == own
    penalty = np.eye(3) - np.einsum("gi,gab->iab", stays / stays.sum(axis=0), rotations)
    np.add.at(penalty, orbit, carry.mT @ (~free[:, :, None] * carry))
    basis = carry @ _null_projector(penalty)[orbit] / np.sqrt(np.bincount(orbit)[orbit])[:, None, None]
    return basis, orbit, rotations


def read_constraints(atoms: Atoms, settings: Settings) -> Constraints:
    from ase.constraints import FixAtoms, FixCartesian, FixCom, FixSymmetry  # takes 0.6 s, so only if needed

    free, centred, symmetry = np.ones((len(atoms), 3), bool), False, None
    for constraint in atoms.constraints:
        kind = type(constraint)  # not isinstance: a subclass means something else
        if kind in (FixAtoms, FixCartesian):
            if ((constraint.index < -len(atoms)) | (constraint.index >= len(atoms))).any():
                raise InputError(f"its {kind.__name__} names an atom that it does not have")
            free[constraint.index] &= ~np.asarray(getattr(constraint, "mask", True), bool)
        elif kind is FixCom:
            centred = True
        elif kind is FixSymmetry and symmetry is None:
            symmetry = constraint
        else:
            raise InputError(
                f"the constraint {kind.__name__} is not supported; "
                "FixAtoms, FixCartesian, FixCom and one FixSymmetry are"
            )
    masses = atoms.get_masses()[:, None] * free * centred
    shifts = masses if settings.follows_ase else free * 1.0  # ASE projects; a translation stretches no spring
    shares = masses / np.maximum((masses * shifts).sum(axis=0), 1e-30)
    if symmetry is None:
        return Constraints(free, free[:, :, None] * np.eye(3), np.arange(len(atoms)), shifts, shares, None)
    basis, orbit, rotations = _orbits(atoms, symmetry, free)
    return Constraints(free, basis, orbit, shifts, shares, rotations)


@cache
def _forbidden_strains(settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    mask = np.array(settings.strain_mask)[VOIGT]
    penalty = np.diag(1.0 - mask.ravel())
    if not settings.follows_ase:
        penalty += (np.eye(9) - TRANSPOSE) / 2
    if settings.hydrostatic_strain:  # equal strain along the axes that the mask leaves free
        equal = (mask * np.eye(3)).ravel()
        penalty += np.eye(9) - np.outer(equal, equal) / max(equal.sum(), 1)
    if settings.constant_volume:
        penalty += np.outer(np.eye(3), np.eye(3)) / 3
    return penalty, _null_projector(penalty)


def strain_projector(settings: Settings, rotations: np.ndarray | None) -> np.ndarray:
    penalty, projector = _forbidden_strains(settings)
    if rotations is None:
        return projector
    invariant = np.einsum("gac,gbd->abcd", rotations, rotations).reshape(9, 9) / len(rotations)
    return _null_projector(penalty + np.eye(9) - invariant)
