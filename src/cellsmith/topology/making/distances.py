"""Signed distances on a part's voxels, near its surface and near sets of balls."""

import numpy as np
from scipy import ndimage

from cellsmith.topology.making.cloud import Cloud
from cellsmith.topology.making.surface_points import Surface
from cellsmith.topology.making.wedge import least_image, wedge_voxels
from cellsmith.topology.problem.group import SymmetryGroup
from cellsmith.voxels.geometry.level_set import LevelSet

BAND = 4  # in voxels, beyond which a distance is not followed
DISC = 0.7  # the radius of the tangent disc that a point of the surface stands for, in the surface's steps
BLUR = 0.6  # in voxels; it rounds the distance's ridges, near which a spline would ring
CORRECTIONS = 3  # each takes the surface most of the way back to where it was
MOST_CORRECTION = 0.08  # in voxels: enough for the thinnest rod, while a crease stays rounded
RIDGE = 1.0  # in voxels: the distance from a ball's centre is rounded within this


def grown(part: LevelSet, voxels: np.ndarray, reach: float) -> np.ndarray:
    """A mask of the voxels in a box of this reach around any place in these."""
    sizes = [2 * round(reach / edge + 0.5) + 1 for edge in part.spacing]
    return ndimage.maximum_filter(voxels, sizes, mode="wrap")


def holding(part: LevelSet, places: np.ndarray) -> tuple[np.ndarray, ...]:
    """The index of the voxels that hold these places."""
    return tuple((np.floor(places / part.spacing).astype(int) % part.shape).T)


def _voxels_near(
    part: LevelSet, places: np.ndarray, reach: float, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The flat indices and the centres of the `wanted` voxels in a box of this reach around any place."""
    near = np.zeros(part.shape, bool)
    near[holding(part, places)] = True
    voxels = np.flatnonzero(grown(part, near, reach) & wanted)
    return voxels, (np.transpose(np.unravel_index(voxels, part.shape)) + 0.5) * part.spacing


def _spread(part: LevelSet, voxels: np.ndarray, values: np.ndarray, group: SymmetryGroup) -> np.ndarray:
    """These values at these voxels and their images, and infinity elsewhere."""
    field = np.full(part.shape, np.inf, np.float32)
    field.flat[voxels] = values
    return least_image(field, group)


def as_distance(part: LevelSet, group: SymmetryGroup) -> LevelSet:
    """The same part, with values that are smooth and near the signed distance from its surface."""
    surface = Surface.of(part, group)
    band = BAND * max(part.spacing)
    voxels, centres = _voxels_near(part, surface.points, band, wedge_voxels(part, group))
    near, points, vectors, normals = surface.nearest(centres, band)
    heights = np.einsum("pa,pa->p", vectors, normals)
    aside = np.linalg.norm(vectors - heights[:, None] * normals, axis=1)
    distances = np.hypot(heights, np.maximum(aside - DISC * surface.step, 0))
    unsigned = np.minimum(_spread(part, voxels[near], distances, group), band)
    values = ndimage.gaussian_filter(np.where(part.solid, -unsigned, unsigned), BLUR, mode="wrap")
    used, back = np.unique(points, return_inverse=True)
    fading = np.clip(2 - 2 * distances / band, 0, 1)
    most = MOST_CORRECTION * max(part.spacing)
    for _ in range(CORRECTIONS):
        errors = LevelSet(values, part.spacing).at(surface.points[used])
        errors = fading * errors.clip(-most, most)[back]
        values = values - np.nan_to_num(_spread(part, voxels[near], errors, group), posinf=0)
    return LevelSet(least_image(values, group), part.spacing)


def around(part: LevelSet, centres: np.ndarray, radius: float, group: SymmetryGroup) -> np.ndarray:
    """The signed distance from the balls with these centres and their images. Far away it is infinite."""
    if not len(centres):
        return np.full(part.shape, np.inf, np.float32)
    reach = radius + BAND * max(part.spacing)
    voxels, places = _voxels_near(part, centres, reach, np.array(True))
    near, _, vectors = Cloud(centres, part.lengths).nearest(places, reach)
    distances = np.linalg.norm(vectors, axis=1)
    ridge = RIDGE * max(part.spacing)
    rounded = distances + np.square(np.maximum(ridge - distances, 0)) / (2 * ridge)
    return _spread(part, voxels[near], rounded - radius, group)
