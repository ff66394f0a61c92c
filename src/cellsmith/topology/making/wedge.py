"""The wedge of a symmetric cell: the part of it whose images under the group fill the rest."""

from functools import reduce

import numpy as np

from cellsmith.topology.problem.group import SymmetryGroup
from cellsmith.voxels.geometry.level_set import LevelSet

ROUNDING = 1e-6  # of the cell: a place so near a mirror lies on it


def in_wedge(shares: list[np.ndarray], group: SymmetryGroup) -> np.ndarray:
    """For places given along each axis as shares of the cell. Their arrays broadcast."""
    inside = np.ones(np.broadcast_shapes(*(along.shape for along in shares)), bool)
    for axis in group.mirrors:
        inside &= (shares[axis] + ROUNDING) % 1 <= 0.5 + 2 * ROUNDING
    for low, high in group.swaps:
        inside &= (shares[low] + ROUNDING) % 1 <= (shares[high] + ROUNDING) % 1 + ROUNDING
    return inside


def wedge_voxels(part: LevelSet, group: SymmetryGroup) -> np.ndarray:
    return in_wedge(list(np.ix_(*((np.arange(count) + 0.5) / count for count in part.shape))), group)


def least_image(field: np.ndarray, group: SymmetryGroup) -> np.ndarray:
    """At each voxel, the least value among its images. So a wedge among infinities fills the cell."""
    for axis in group.mirrors:
        field = np.minimum(field, np.flip(field, axis))
    for swaps in group.swap_rounds:
        field = reduce(np.minimum, [field.swapaxes(*swap) for swap in swaps], field)
    return field
