"""The smooth contours of what can be exported: a designed part, a named lattice, and an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.topology.surfaces.contour import Contour, contour
from cellsmith.topology.surfaces.fitting import Fitter, check_grid_fits, fitted_finely
from cellsmith.voxels.boundary import Boundary
from cellsmith.voxels.geometry.lattices import FIELDS, LEAST_SAMPLES, lattice_field, samples_for
from cellsmith.voxels.geometry.level_set import LevelSet
from cellsmith.voxels.geometry.levels import level_for_volume, slopes
from cellsmith.voxels.geometry.smoothing import solid_depths

# Of an image's boundary. With more, it is contoured on its own grid, and not on the one twice as fine, on
# which it would have over three million triangles.
MOST_FINE_FACES = 250_000
VOLUME_TOLERANCE = 1e-3  # of an image's solid
MOST_GROWTH = 0.5  # in steps. If more is needed, the volume was lost elsewhere: at the edges of flat faces
# Steps across a lattice's thinnest sheet or strut: the fewest that leave it whole, and those it gets unasked.
LEAST_STEPS_ACROSS = 2
STEPS_ACROSS = 4
LEAST_THICKNESS = 1 / 100  # of its cell; a sheet then has over three million triangles


def part_contour(part: LevelSet) -> Contour:
    in_cells = LevelSet(part.values, tuple(1 / count for count in part.shape))
    return fitted_finely(in_cells, part.shape)


@dataclass(frozen=True)
class _Lattice:
    """The solid is where the named field lies below the level."""

    name: str
    level: float

    def at(self, points: np.ndarray) -> np.ndarray:
        return FIELDS[self.name](*points.T) - self.level

    def on_grid(self, places: Sequence[np.ndarray]) -> np.ndarray:
        x, y, z = np.ix_(*places)
        return np.concatenate([FIELDS[self.name](plane[None], y, z) - self.level for plane in x])


def _thickness(name: str, volume: float) -> float:
    """About that of a lattice's thinnest sheets or struts, in cells."""
    field = lattice_field(name, [LEAST_SAMPLES] * 3)
    return float(2 * np.quantile(field, volume) / slopes(field).max() / LEAST_SAMPLES)


def lattice_contour(name: str, volume: float, grid: Sequence[int], may_refine: bool) -> Contour:
    """With the steps of this `grid`, or with more if it is thin and `may_refine`."""
    thickness = _thickness(name, volume)
    if thickness < LEAST_THICKNESS:
        raise InputError(
            f"at a volume of {volume:g}, the {name} lattice is under 1/{1 / LEAST_THICKNESS:.0f} of its cell"
            " thick, which is too thin to export"
        )
    least = math.ceil(LEAST_STEPS_ACROSS / thickness)
    if may_refine:
        grid = [max(math.ceil(STEPS_ACROSS / thickness), count) for count in grid]
    elif min(grid) < least:
        raise InputError(
            f"a grid of {min(grid)} would leave holes in a lattice this thin; give {least} or more"
        )
    check_grid_fits(grid)
    level = level_for_volume(lattice_field(name, samples_for(grid)), volume)
    return Fitter(_Lattice(name, level), grid).fitted()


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
    faces = sum(int(np.count_nonzero(np.diff(solid, axis=axis))) for axis in range(solid.ndim))
    fine = faces <= MOST_FINE_FACES
    check_grid_fits([2 * count if fine else count for count in solid.shape])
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
