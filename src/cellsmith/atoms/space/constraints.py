"""Constraints as projectors, made on the host.

Atoms: a displacement v becomes B_i mean_j(B_j^T v_j), over the atoms j in the orbit of i. Without symmetry an
atom is its own orbit and B projects on its free directions. With it, B_i is the rotation from the orbit's
first atom to i, times the projector on the directions in which that atom may move.
Cell: a 9 x 9 projector on the strain, in the filter's coordinates.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from ase import Atoms

from cellsmith.atoms.relax.settings import Settings
from cellsmith.core.errors import InputError

VOIGT = np.array([[0, 5, 4], [5, 1, 3], [4, 3, 2]])
TRANSPOSE = np.eye(9)[np.arange(9).reshape(3, 3).T.ravel()]


@dataclass
class Constraints:
    free: np.ndarray  # [atoms, 3, 3]: the projector on the directions in which an atom may move
    basis: np.ndarray  # [atoms, 3, 3]: B over the root of the orbit's size
    orbit: np.ndarray  # [atoms]: its first atom
    shifts: np.ndarray  # [atoms, 3, 3]: FixCom takes shifts sum(shares v) from a displacement v
    shares: np.ndarray  # [atoms, 3, 3]: zero without FixCom
    in_cell: np.ndarray  # [atoms, 1]: the free directions are cell vectors, and so turn with a moving cell
    rotations: np.ndarray | None  # [operations, 3, 3], Cartesian
    holds_atoms: bool


@lru_cache(maxsize=256)
def unconstrained(count: int) -> Constraints:
    free = np.broadcast_to(np.eye(3), (count, 3, 3))
    none = np.broadcast_to(0.0, free.shape)
    return Constraints(free, free, np.arange(count), none, none, np.zeros((count, 1), bool), None, False)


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
    np.add.at(penalty, orbit, carry.mT @ (np.eye(3) - free) @ carry)
    basis = carry @ _null_projector(penalty)[orbit] / np.sqrt(np.bincount(orbit)[orbit])[:, None, None]
    return basis, orbit, rotations


def _along(vectors: np.ndarray) -> np.ndarray:
    """The projector on the span of these rows."""
    return np.linalg.pinv(vectors) @ vectors


def _forbidden_moves(constraint: Any, atoms: Atoms) -> np.ndarray | None:
    """The projector on what a constraint on single atoms forbids. None for a constraint of another kind."""
    from ase import constraints  # takes 0.6 s, so only if needed

    kind = type(constraint)  # not isinstance: a subclass means something else
    if kind is constraints.FixAtoms:
        return np.eye(3)
    if kind is constraints.FixCartesian:
        return np.diag(np.asarray(constraint.mask, float))
    if kind is constraints.FixScaled:
        return np.eye(3) - _along(atoms.cell.complete()[~constraint.mask])
    if kind not in (constraints.FixedLine, constraints.FixedPlane):
        return None
    if not np.isfinite(constraint.dir).all():
        raise InputError(f"its {kind.__name__} has no direction")
    along = np.outer(constraint.dir, constraint.dir)
    return along if kind is constraints.FixedPlane else np.eye(3) - along


def read_constraints(atoms: Atoms, settings: Settings) -> Constraints:
    from ase.constraints import FixCom, FixScaled, FixSymmetry

    count = len(atoms)
    penalty = np.zeros((count, 3, 3))
    masses = np.zeros((count, 1, 1))  # without FixCom
    symmetry = None
    for constraint in atoms.constraints:
        name = type(constraint).__name__
        if (forbidden := _forbidden_moves(constraint, atoms)) is not None:
            if ((constraint.index < -count) | (constraint.index >= count)).any():
                raise InputError(f"its {name} names an atom that it does not have")
            penalty[constraint.index] += forbidden
        elif type(constraint) is FixCom:
            masses = atoms.get_masses()[:, None, None]
        elif type(constraint) is FixSymmetry and symmetry is None:
            symmetry = constraint
        else:
            raise InputError(
                f"the constraint {name} is not supported; FixAtoms, FixCartesian, FixScaled, "
                "FixedLine, FixedPlane, FixCom and one FixSymmetry are"
            )
    held = penalty.any(axis=(1, 2))
    free = np.tile(np.eye(3), (count, 1, 1))
    free[held] = _null_projector(penalty[held])
    shifts = (
        masses * free if settings.follows_ase else free
    )  # ASE projects; a translation stretches no spring
    shares = np.linalg.pinv((masses * shifts).sum(axis=0), rtol=1e-10) @ (masses * free)
    in_cell = np.full((count, 1), any(type(constraint) is FixScaled for constraint in atoms.constraints))
    basis, orbit, rotations = _orbits(atoms, symmetry, free) if symmetry else (free, np.arange(count), None)
    return Constraints(free, basis, orbit, shifts, shares, in_cell, rotations, bool(held.any()))


def _forbidden_strains(settings: Settings, periodic: np.ndarray) -> np.ndarray:
    """A sum of projectors. `periodic` is the projector on the directions along which the cell may change."""
    mask = np.array(settings.mask)[VOIGT]
    penalty = np.diag(1.0 - mask.ravel()) + np.eye(9) - np.kron(periodic, periodic)
    if not settings.follows_ase:
        penalty += (np.eye(9) - TRANSPOSE) / 2
    if settings.hydrostatic_strain:  # equal strain along the directions that are left free
        equal = _null_projector(2 * np.eye(3) - mask * np.eye(3) - periodic).ravel()
        penalty += np.eye(9) - np.outer(equal, equal) / max(equal @ equal, 1)
    if settings.constant_volume:
        penalty += np.outer(np.eye(3), np.eye(3)) / 3
    return penalty


@lru_cache(maxsize=64)
def _bulk_projector(settings: Settings) -> np.ndarray:
    return _null_projector(_forbidden_strains(settings, np.eye(3)))


def strain_projector(
    settings: Settings, rotations: np.ndarray | None, directions: np.ndarray | None = None
) -> np.ndarray:
    """`directions` are orthonormal rows: the periodic directions of a sheet or wire."""
    if rotations is None and directions is None:
        return _bulk_projector(settings)
    penalty = _forbidden_strains(settings, np.eye(3) if directions is None else directions.T @ directions)
    if directions is not None and not _null_projector(penalty).any():
        raise InputError(f"{settings.cell_option} leaves no strain along its periodic directions")
    if rotations is not None:
        penalty += np.eye(9) - np.einsum("gac,gbd->abcd", rotations, rotations).reshape(9, 9) / len(rotations)
    return _null_projector(penalty)
