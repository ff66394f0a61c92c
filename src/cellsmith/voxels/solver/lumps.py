"""The lumps that a solid's necks divide it into, and the stiffness between their rigid motions, on the host.

The lumps are the basins of the smoothed stiffness. Their motions are the columns of Z.
"""

import itertools
from functools import partial, reduce
from operator import add
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cellsmith.voxels.boundary import MIRROR
from cellsmith.voxels.physics.physics import Physics
from cellsmith.voxels.solver.fixed import face_axes, odd_axes
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.operator import Operator

if TYPE_CHECKING:  # SciPy is slow to import, and most cells need no lumps
    import scipy.sparse

SMOOTHINGS = (1.0, 2.0, 4.0)  # in voxels; the first that leaves few enough lumps is taken
HEIGHT_LEVELS = 2**20
PLACE_BITS = 32  # a voxel's key is its height, and then its place
ELEMENTS_AT_ONCE = 1_024  # their blocks stay in the cache
SHIFT = 1e-5  # of the diagonal; motions with far less energy than this are free, and are left out
OUTSIDE = -1

Term = tuple[int, int | None, int]  # the component that moves, the axis that it grows along, and a sign
Motions = tuple[tuple[Term, ...], ...]


def rigid_motions(physics: Physics) -> Motions:
    """A shift of each component, and a rotation in each plane."""
    shifts = [((i, None, 1),) for i in range(physics.components)]
    planes = itertools.combinations(range(physics.components), 2)
    return (*shifts, *(((i, j, 1), (j, i, -1)) for i, j in planes))


def _largest_around(keys: np.ndarray, shifts: tuple[int, ...]) -> np.ndarray:
    for axis in range(keys.ndim):
        keys = reduce(np.maximum, [np.roll(keys, shift, axis) for shift in shifts], keys)
    return keys


def _summits(stiffness: np.ndarray, smoothing: float) -> np.ndarray:
    """For each node, the voxel at which a steepest ascent through the solid ends, or OUTSIDE."""
    import scipy.ndimage

    height = stiffness * scipy.ndimage.gaussian_filter(stiffness, smoothing, mode="wrap", truncate=3)
    levels = (height * (HEIGHT_LEVELS / height.max())).astype(np.int64)
    places = np.arange(stiffness.size).reshape(stiffness.shape)
    keys = np.where(stiffness > 0, levels << PLACE_BITS | places, OUTSIDE)  # no two are equally high
    place_mask = 2**PLACE_BITS - 1
    above = np.where(stiffness > 0, _largest_around(keys, (-1, 1)) & place_mask, places).ravel()
    while ((further := above[above]) != above).any():
        above = further
    highest = _largest_around(keys, (1,)).ravel()
    return np.where(highest == OUTSIDE, OUTSIDE, above.take(highest & place_mask, mode="clip"))


class Lumps(NamedTuple):
    """For each node of the whole grid."""

    number: np.ndarray  # of its lump, or OUTSIDE
    arm: np.ndarray  # [node, axis], from its lump's summit
    total: int


def find_lumps(grid: Grid, stiffness: np.ndarray, most: int) -> Lumps | None:
    """None where there are more than `most`."""
    for smoothing in SMOOTHINGS:
        summit = _summits(stiffness, smoothing)
        nodes = np.flatnonzero(summit != OUTSIDE)
        summits = np.flatnonzero(np.bincount(summit[nodes]))
        if len(summits) <= most:
            break
    else:
        return None
    number = np.where(summit == OUTSIDE, OUTSIDE, summits.searchsorted(summit)).astype(np.int16)
    steps = np.subtract(np.unravel_index(nodes, grid.shape), np.unravel_index(summit[nodes], grid.shape)).T
    if grid.boundary != MIRROR:
        half = np.array(grid.shape) // 2
        steps = (steps + half) % grid.shape - half
    arm = np.zeros((len(summit), grid.dimension), np.float32)
    arm[nodes] = steps * grid.spacing
    return Lumps(number, arm, len(summits))


def _solid_corners(solid: np.ndarray) -> np.ndarray:
    """The nodes [element, corner]."""
    nodes = np.arange(solid.size, dtype=np.int32).reshape(solid.shape)
    axes = tuple(range(solid.ndim))
    steps = itertools.product((0, -1), repeat=solid.ndim)
    return np.stack([np.roll(nodes, step, axes)[solid] for step in steps], 1)


def _shapes(motions: Motions, arms: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """[element, unknown, motion], from the arms [element, corner, axis] and the unknowns that move."""
    shapes = np.zeros((*moves.shape, len(motions)))
    for number, terms in enumerate(motions):
        for i, axis, sign in terms:
            length = sign if axis is None else sign * arms[..., axis]
            shapes[..., i, number] = np.where(moves[..., i], length, 0)
    return shapes.reshape(len(moves), -1, len(motions))


def _galerkin(
    operator: Operator, scales: np.ndarray, lumps: Lumps, corners: np.ndarray, free: np.ndarray
) -> "scipy.sparse.bsr_array":
    """Z^T K Z of some elements, where `free` [element, corner, component] tells the values that move."""
    import scipy.sparse

    element = operator.element
    motions = rigid_motions(element.physics)
    matrices = element.corner_matrix(element.matrix(np.array(operator.materials), operator.grid.spacing))
    terms = []
    for first in range(0, len(corners), ELEMENTS_AT_ONCE):
        some = slice(first, first + ELEMENTS_AT_ONCE)
        nodes = corners[some]
        # Z has a block for each element and each lump that holds one of its corners.
        pairs = np.unique(np.arange(len(nodes))[:, None] * lumps.total + lumps.number[nodes])
        owner, lump = np.divmod(pairs, lumps.total)
        moves = free[some][owner] & (lumps.number[nodes[owner]] == lump[:, None])[..., None]
        shapes = _shapes(motions, lumps.arm[nodes[owner]], moves)
        forces = np.tensordot(scales[:, nodes[owner, 0]], matrices, (0, 0)) @ shapes
        starts = owner.searchsorted(np.arange(len(nodes) + 1))
        shape = (len(nodes) * element.unknowns, lumps.total * len(motions))
        z, kz = (scipy.sparse.bsr_array((blocks, lump, starts), shape) for blocks in (shapes, forces))
        terms.append(z.T @ kz)
    return reduce(add, terms)


def _inverse(matrix: np.ndarray) -> np.ndarray:
    """Without the free motions: X A X, where X is the inverse of A + D for a small diagonal D."""
    import scipy.linalg

    shift = SHIFT * (matrix.diagonal() + 1)
    stiffened = scipy.linalg.inv(matrix + np.diag(shift), check_finite=False)
    root = stiffened * np.sqrt(shift)
    return stiffened - root @ root.T


def coarse_inverses(operator: Operator, scales: np.ndarray, lumps: Lumps) -> tuple[np.ndarray, np.ndarray]:
    """(Z^T K Z)^-1 for each set of fixed values, and the number of each load case's set."""
    import scipy.sparse

    physics = operator.element.physics
    corners = _solid_corners(scales.sum(0) > 0)
    faces = face_axes(operator.grid, slice(None))
    touched = faces[corners[:, 0]] | faces[corners[:, -1]]
    numbers = lumps.number[corners]
    meets_its_copy = (lumps.arm[corners[:, -1]] <= lumps.arm[corners[:, 0]]).any(1)
    strained = (numbers != numbers[:, :1]).any(1) | meets_its_copy | (touched > 0)
    sets, set_of_case = np.unique(odd_axes(physics) & faces.max(), axis=0, return_inverse=True)
    size = lumps.total * len(rigid_motions(physics))
    totals = [scipy.sparse.csr_array((size, size)) for _ in sets]
    galerkin = partial(_galerkin, operator, scales.reshape(len(scales), -1), lumps)
    for axes in np.unique(touched[strained]):  # several sets fix the same values on these elements
        group = corners[strained & (touched == axes)]
        patterns, pattern_of_set = np.unique(sets & axes, axis=0, return_inverse=True)
        parts = [galerkin(group, faces[group, None] & odd == 0) for odd in patterns]
        totals = [total + parts[pattern] for total, pattern in zip(totals, pattern_of_set, strict=True)]
    return np.array([_inverse(total.toarray()) for total in totals]), set_of_case
