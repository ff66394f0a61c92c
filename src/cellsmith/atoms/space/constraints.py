"""Constraints as projectors, made on the host.

A displacement v becomes B_i mean_j(B_j^T v_j), over the atoms j in the orbit of i. Without symmetry an
atom is its own orbit and B projects on its free directions. With it, B_i is the rotation from the orbit's
first atom to i, times the projector on the directions in which that atom may move.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from cellsmith.atoms.space.space_group import SNAP, atom_images, space_group
from cellsmith.core.errors import InputError

NULL_EIGENVALUE = 1e-6  # of a sum of projectors, below which it is rounding
PROJECTOR_DIGITS = 14  # so that what is forbidden is exactly zero
LARGEST_DISTORTION = 1e-6  # of a symmetry's rotation, from an orthogonal one
LARGEST_MISMATCH = 1e-4  # A, between an atom's image under a symmetry and the atom that it maps to
SINGULAR_SHARE = 1e-10  # of the largest mass that may move: less means that none moves in that direction


@dataclass
class Constraints:
    free: np.ndarray  # [atoms, 3, 3]: the projector on the directions in which an atom may move
    basis: np.ndarray  # [atoms, 3, 3]: B over the root of the orbit's size
    to_orbit: np.ndarray  # [atoms]: its orbit's first atom, counted from itself
    shifts: np.ndarray  # [atoms, 3, 3]: FixCom takes shifts sum(shares v) from a displacement v
    shares: np.ndarray  # [atoms, 3, 3]: zero without FixCom
    in_cell: np.ndarray  # [atoms, 1]: the free directions are cell vectors, and so turn with a moving cell
    rotations: np.ndarray | None  # [operations, 3, 3], Cartesian
    holds_atoms: bool


@lru_cache(maxsize=256)
def unconstrained(count: int) -> Constraints:
    free = np.broadcast_to(np.eye(3), (count, 3, 3))
    zeros = np.broadcast_to(0.0, free.shape)
    return Constraints(
        free=free,
        basis=free,
        to_orbit=np.zeros(count, np.int64),
        shifts=zeros,
        shares=zeros,
        in_cell=np.zeros((count, 1), bool),
        rotations=None,
        holds_atoms=False,
    )


def null_projector(penalty: np.ndarray) -> np.ndarray:
    """The projector on the null space of a sum of projectors: on what none of them forbids."""
    values, vectors = np.linalg.eigh(penalty)
    null = values < NULL_EIGENVALUE
    return ((vectors * null[..., None, :]) @ vectors.mT).round(PROJECTOR_DIGITS)


class Operations(NamedTuple):
    rotations: np.ndarray  # [operations, 3, 3], of scaled positions
    images: np.ndarray  # [operations, atoms]: the atom onto which each is carried


def symmetrized(atoms: Atoms) -> tuple[Atoms, Operations | None]:
    """A copy whose metric and positions are the means of their images, under the symmetry within SNAP.

    One that has a FixSymmetry keeps that instead.
    """
    from ase.constraints import FixSymmetry

    if any(isinstance(constraint, FixSymmetry) for constraint in atoms.constraints):
        return atoms, None
    if atoms.cell.rank < 3:
        raise InputError("symmetry can be kept only in a cell with three vectors")
    cell = atoms.cell.array
    group = space_group(Atoms(atoms.numbers, atoms.positions, cell=cell, pbc=True), SNAP)
    if group is None:
        raise InputError("its symmetry could not be found: atoms may overlap")
    rotations = group.rotations
    fractions = atoms.get_scaled_positions(wrap=False)
    images = atom_images(fractions, rotations, group.translations)
    misses = fractions @ rotations.mT + group.translations[:, None] - fractions[images]
    moves = np.zeros_like(fractions)
    np.add.at(moves, images, (misses - misses.round()) / len(images))
    turns = cell.T @ rotations @ np.linalg.inv(cell.T)
    squares, axes = np.linalg.eigh((turns.mT @ turns).mean(axis=0))  # of the stretch to the mean metric
    copy = atoms.copy()
    copy.cell = cell @ (axes * np.sqrt(squares)) @ axes.T
    copy.positions = (fractions + moves - moves.mean(axis=0)) @ copy.cell.array
    return copy, Operations(rotations, images)


def _has_symmetry(atoms: Atoms, symmetry: Operations, rotations: np.ndarray) -> bool:
    images = symmetry.images
    if images.shape[1] != len(atoms):
        return False
    if np.abs(rotations @ rotations.mT - np.eye(3)).max() > LARGEST_DISTORTION:
        return False
    fractions = atoms.get_scaled_positions(wrap=False)
    shifts = fractions @ symmetry.rotations.mT - fractions[images]
    mismatch = shifts - shifts[:, :1]  # spglib's own translations are good only to its tolerance
    return np.abs((mismatch - mismatch.round()) @ atoms.cell.array).max() <= LARGEST_MISMATCH


def _with_symmetry(constraints: Constraints, atoms: Atoms, symmetry: Operations) -> Constraints:
    cell = atoms.cell.array
    rotations = cell.T @ symmetry.rotations @ np.linalg.inv(cell.T)
    if not _has_symmetry(atoms, symmetry, rotations):
        raise InputError("it does not have the symmetry of its FixSymmetry; make the constraint again")
    images = symmetry.images
    orbit = images.min(axis=0)  # its first atom
    own = np.arange(len(atoms))
    carry = rotations[(images[:, orbit] == own).argmax(axis=0)]
    stays = images == own
    penalty = np.eye(3) - np.einsum("gi,gab->iab", stays / stays.sum(axis=0), rotations)
    np.add.at(penalty, orbit, carry.mT @ (np.eye(3) - constraints.free) @ carry)
    basis = carry @ null_projector(penalty)[orbit] / np.sqrt(np.bincount(orbit)[orbit])[:, None, None]
    return replace(constraints, basis=basis, to_orbit=orbit - own, rotations=rotations)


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


def read_constraints(atoms: Atoms, projects_centre: bool, symmetry: Operations | None = None) -> Constraints:
    """Under FixCom, a move is projected as in ASE, or else translated, which stretches no spring."""
    from ase.constraints import FixCom, FixScaled, FixSymmetry

    count = len(atoms)
    penalty = np.zeros((count, 3, 3))
    masses = np.zeros((count, 1, 1))  # without FixCom
    for constraint in atoms.constraints:
        name = type(constraint).__name__
        forbidden = _forbidden_moves(constraint, atoms)
        if forbidden is not None:
            if ((constraint.index < -count) | (constraint.index >= count)).any():
                raise InputError(f"its {name} names an atom that it does not have")
            penalty[constraint.index] += forbidden
        elif type(constraint) is FixCom:
            masses = atoms.get_masses()[:, None, None]
        elif type(constraint) is FixSymmetry and symmetry is None:
            symmetry = Operations(constraint.rotations, np.array(constraint.symm_map))
        else:
            raise InputError(
                f"the constraint {name} is not supported; FixAtoms, FixCartesian, FixScaled, "
                "FixedLine, FixedPlane, FixCom and, except in dynamics, one FixSymmetry are"
            )
    held = penalty.any(axis=(1, 2))
    free = np.tile(np.eye(3), (count, 1, 1))
    free[held] = null_projector(penalty[held])
    shifts = masses * free if projects_centre else free
    shares = np.linalg.pinv((masses * shifts).sum(axis=0), rtol=SINGULAR_SHARE) @ (masses * free)
    is_scaled = any(type(constraint) is FixScaled for constraint in atoms.constraints)
    constraints = Constraints(
        free=free,
        basis=free,
        to_orbit=np.zeros(count, np.int64),
        shifts=shifts,
        shares=shares,
        in_cell=np.full((count, 1), is_scaled),
        rotations=None,
        holds_atoms=bool(held.any()),
    )
    return _with_symmetry(constraints, atoms, symmetry) if symmetry else constraints
