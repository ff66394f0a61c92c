"""A molecule or cluster that nothing around it can turn, so that its angular momentum is conserved."""

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from cellsmith.atoms.space.constraints import SINGULAR_SHARE
from cellsmith.atoms.space.vacuum import BOND, WIDE_VACUUM


def _is_bonded(atoms: Atoms) -> bool:
    """Into one piece, without its images."""
    from scipy.sparse import coo_array, csgraph
    from scipy.spatial import KDTree

    radii = covalent_radii[atoms.numbers]
    first, second = KDTree(atoms.positions).query_pairs(2 * radii.max() + BOND, output_type="ndarray").T
    lengths = np.linalg.norm(atoms.positions[first] - atoms.positions[second], axis=1)
    bonds = coo_array((lengths < radii[first] + radii[second] + BOND, (first, second)), (len(atoms),) * 2)
    bonds.eliminate_zeros()
    return bool(csgraph.connected_components(bonds, directed=False)[0] == 1)


def is_isolated(atoms: Atoms) -> bool:
    """In a periodic box, it must be one piece far from its images. A gas would soon meet them."""
    if not atoms.pbc.any():
        return True
    reciprocal = np.linalg.pinv(atoms.cell[atoms.pbc])
    gaps = (1 - np.ptp(atoms.positions @ reciprocal, axis=0)) / np.linalg.norm(reciprocal, axis=0)
    return gaps.min() > WIDE_VACUUM and _is_bonded(atoms)


def rigid_rotation(positions: np.ndarray, masses: np.ndarray, momenta: np.ndarray) -> np.ndarray:
    """The part of the momenta that turns the structure as a rigid body."""
    arms = positions - np.average(positions, axis=0, weights=masses)
    second_moment = (masses[:, None] * arms).T @ arms
    inertia = second_moment.trace() * np.eye(3) - second_moment
    spin = np.linalg.pinv(inertia, rtol=SINGULAR_SHARE) @ np.cross(arms, momenta).sum(axis=0)
    return masses[:, None] * np.cross(spin, arms)
