"""The smooth contours of what can be exported: a designed part, a named lattice, and an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cellsmith.core.memory import check_fits, free_host_bytes
from cellsmith.topology.surfaces.contour import Contour, contour
from cellsmith.topology.surfaces.fitting import NODE_BYTES, fitted_finely
from cellsmith.voxels.boundary import Boundary
from cellsmith.voxels.geometry.lattices import FIELDS, lattice_field, samples_for
from cellsmith.voxels.geometry.levels import level_for_volume, slopes
from cellsmith.voxels.geometry.smoothing import solid_depths

if TYPE_CHECKING:
    from cellsmith.voxels.geometry.level_set import LevelSet

# Of an image's boundary. With more, it is contoured on its own grid, and not on the one twice as fine, on
# which it would have over three million triangles.
MOST_FINE_FACES = 250_000
VOLUME_TOLERANCE = 1e-3  # of an image's solid
MOST_GROWTH = 0.5  # in steps. If more is needed, the volume was lost elsewhere: at the edges of flat faces


def part_contour(part: "LevelSet") -> Contour:
    in_cells = type(part)(part.values, tuple(1 / count for count in part.shape))
    return fitted_finely(in_cells, part.shape)


@dataclass(frozen=True)
class Lattice:
    """The solid is where the named field lies below the level."""

    name: str
    level: float
    thickness: float  # of its thinnest sheets or struts, in cells

    @classmethod
    def with_volume(cls, name: str, volume: float, grid: Sequence[int]) -> "Lattice":
        """The same solid that `voxelize` gives on this grid."""
        samples = samples_for(grid)
        field = lattice_field(name, samples)
        level = level_for_volume(field, volume)
        steepest = float(slopes(field)[field < 2 * level].max(initial=0)) * max(samples)
        return cls(name, level, 2 * level / steepest if steepest else 0)

    def at(self, points: np.ndarray) -> np.ndarray:
        return FIELDS[self.name](*points.T) - self.level

    def on_grid(self, places: Sequence[np.ndarray]) -> np.ndarray:
        x, y, z = np.ix_(*places)
        return np.concatenate([FIELDS[self.name](plane[None], y, z) - self.level for plane in x])


def _with_faces(values: np.ndarray, axis: int, boundary: Boundary) -> np.ndarray:
    """The values at the voxels' centres along an axis, between those on the cell's two faces."""
    count = values.shape[axis]
    beyond = values.take(boundary.image(np.array([-1, count]), count), axis)
    low, high = np.split((values.take([0, -1], axis) + beyond) / 2, 2, axis)
    return np.concatenate([low, values, high], axis)


def _of_depths(depths: np.ndarray, boundary: Boundary) -> Contour:
    """From how deep in the solid the voxels' centres lie."""
    ticks = [np.array([0, *(np.arange(count) + 0.5) / count, 1]) for count in depths.shape]
    values = -depths
    for axis in range(depths.ndim):
        values = _with_faces(values, axis, boundary)
    if depths.ndim == 2:
        return contour(np.stack([values, values], 2), [*ticks, np.array([0.0, 1.0])], boundary)
    return contour(values, ticks, boundary)


def image_contour(solid: np.ndarray, boundary: Boundary) -> Contour | None:
    """Of the boundary that `homogenize` rebuilds. None if there are only flat faces, which stay as they are.

    What its triangles cut off the image's volume is given back, by moving all but the flat faces evenly.
    """
    faces = sum(np.count_nonzero(np.diff(solid, axis=axis)) for axis in range(solid.ndim))
    fine = faces <= MOST_FINE_FACES
    nodes = math.prod(2 * count if fine else count for count in np.atleast_3d(solid).shape)
    check_fits(f"smoothing {solid.size:,} voxels", NODE_BYTES * nodes, free_host_bytes(), "crop the image")
    depths = solid_depths(solid, boundary, fine)
    if depths is None:
        return None
    found = _of_depths(depths, boundary)
    lost = solid.mean() - found.volume()
    area = np.mean(abs(depths) < 1 / 2)  # of what can move, as the volume that it gains in a step
    if abs(lost) < VOLUME_TOLERANCE * solid.mean() or abs(lost) > MOST_GROWTH * area:
        return found
    del found
    depths[abs(depths) != 1] += lost / area
    return _of_depths(depths, boundary)
