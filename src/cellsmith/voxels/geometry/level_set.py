"""A smooth periodic part: the places where the cubic spline through values on voxel centres is negative.

Lengths are in the spacing's unit, and the cell reaches from 0 to `lengths`. The spline is a product of one
B-spline for each axis, so it is evaluated on a grid one axis at a time.

Fractions come from small boxes. Each is cut exactly by the plane that fits the spline best in it, which has
the spline's *mean* and not its value at the centre. The volume then converges at fourth order. The ramp of
`levels` on point values would be 1% off for a rod or a diagonal wall two voxels thick.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import fft, ndimage, sparse

from cellsmith.voxels.geometry.levels import LEAST_SLOPE
from cellsmith.voxels.geometry.voxelize import Voxelized, as_shape
from cellsmith.voxels.labels import plane_runs

BOXES = {2: 8, 3: 4}  # at least, along a voxel's edge: a member two voxels thick is then right to 0.1%
BOXES_AT_ONCE = 1 << 21  # bounds the memory
POINTS_AT_ONCE = 4096  # their coefficients then stay in the cache
BOX_VARIANCE = 1 / 12  # of the distance from a unit box's centre, in any direction
LEAST_TILT = 1e-3  # of a plane against an axis, since the share below it is divided by that
GAUSS_POINTS = (0.5 - 12**-0.5, 0.5 + 12**-0.5)  # in a box of unit width; their mean is exact for a cubic


def _basis(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For places in voxels: the first of their four coefficients, and the weights [..., 4, 2] of these.

    The last axis is that of the cubic B-spline and its derivative.
    """
    below = np.floor(places - 0.5)
    t = (places - 0.5 - below).astype(np.float32)
    s = 1 - t
    values = [s * s * s / 6, 2 / 3 - t * t * (1 + s) / 2, 2 / 3 - s * s * (1 + t) / 2, t * t * t / 6]
    slopes = [-s * s / 2, t * (1.5 * t - 2), s * (2 - 1.5 * s), t * t / 2]
    return below.astype(int) - 1, np.stack([np.stack(values, -1), np.stack(slopes, -1)], -1)


def _weights(places: np.ndarray, count: int) -> sparse.csr_array:
    """[place, coefficient] along one periodic axis."""
    first, weights = _basis(places)
    columns = (first[:, None] + np.arange(4)) % count
    rows = np.arange(len(places)).repeat(4)
    entries = (weights[..., 0].ravel(), (rows, columns.ravel()))
    return sparse.csr_array(entries, shape=(len(places), count))


def _mean_weights(boxes: np.ndarray, width: float, count: int) -> sparse.csr_array:
    """Likewise for the means over boxes with these numbers, and this width in voxels."""
    first, second = (_weights((boxes + point) * width, count) for point in GAUSS_POINTS)
    return (first + second) / 2


def _applied(weights: Sequence[sparse.csr_array], coefficients: np.ndarray) -> np.ndarray:
    """One matrix along each axis. The first axis comes last, when it has whole planes to combine."""
    planes = np.unique(weights[0].indices)
    values = coefficients[planes]
    for axis, matrix in reversed(list(enumerate([weights[0][:, planes], *weights[1:]]))):
        lines = np.moveaxis(values, axis, 0)
        combined = matrix @ lines.reshape(len(lines), -1)
        values = np.moveaxis(combined.reshape(-1, *lines.shape[1:]), 0, axis)
    return values


def _block_counts(inside: np.ndarray, splits: Sequence[int]) -> np.ndarray:
    """The number of true entries in each block."""
    counts = inside
    for axis, split in enumerate(splits):
        kind = np.min_scalar_type(math.prod(splits[: axis + 1]))
        lines = np.moveaxis(counts, axis, 0)
        total = lines[::split].astype(kind)
        for first in range(1, split):
            total += lines[first::split]
        counts = np.moveaxis(total, 0, axis)
    return counts


def _below_plane(depths: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """The share of a unit box that is below a plane, from its centre's depth and the normal [axis, box].

    It is a sum of simplices at the box's corners, with alternating signs.
    """
    parts = np.maximum(abs(normals), LEAST_TILT, dtype=float)
    lowest = parts.sum(0) / 2 - abs(depths)  # the depth of the deepest corner on the plane's smaller side
    smaller = np.zeros(len(depths))
    for corner in list(np.ndindex((2,) * len(parts)))[:-1]:
        reach = np.maximum(lowest - np.dot(corner, parts), 0)
        smaller += (-1) ** sum(corner) * math.prod([reach] * len(parts))
    smaller /= math.factorial(len(parts)) * parts.prod(0)
    return np.where(depths > 0, 1 - smaller, smaller)


def _cuts(means: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of these flat indices whose boxes the surface cuts, and their shares of solid."""
    strides = np.array(means.strides)[:, None] // means.itemsize
    own = means.take(boxes)
    rises = (means.take(boxes + strides) - means.take(boxes - strides)) / 2
    cut = np.flatnonzero(abs(own) < abs(rises).sum(0) / 2)
    own = own[cut]
    rises = rises[:, cut]
    slopes = np.maximum(np.linalg.norm(rises, axis=0), LEAST_SLOPE)
    normals = rises / slopes
    depths = -own / slopes
    # A face along the grid cuts all its boxes at one depth, so the spline's bend would not average out.
    bends = 2 * (means.take(boxes[cut] + strides) - rises - own)
    across = np.clip((normals**2 * bends).sum(0) / slopes, -1, 1)
    return boxes[cut], _below_plane(depths - across / 2 * (depths**2 - BOX_VARIANCE), normals)


def _shares(means: np.ndarray, steepest: float, splits: Sequence[int]) -> np.ndarray:
    """The solid's share of each block of boxes. `means` has one more box beyond every face."""
    inner = (slice(1, -1),) * means.ndim
    counts = _block_counts(means[inner] < 0, splits)
    near = np.zeros(means.shape, bool)
    near[inner] = abs(means[inner]) < steepest / 2
    boxes, shares = _cuts(means, np.flatnonzero(near))
    places = zip(np.unravel_index(boxes, means.shape), splits, strict=True)
    blocks = np.ravel_multi_index([(place - 1) // split for place, split in places], counts.shape)
    gains = np.bincount(blocks, shares - (means.take(boxes) < 0), counts.size)
    return (counts + gains.reshape(counts.shape)) / math.prod(splits)


@dataclass(frozen=True, eq=False)
class LevelSet:
    """`values` [x, y(, z)] are negative in the solid. They should vary smoothly across its surface."""

    values: np.ndarray = field(repr=False)
    spacing: tuple[float, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def lengths(self) -> np.ndarray:
        return np.multiply(self.shape, self.spacing)

    @property
    def solid(self) -> np.ndarray:
        """The voxels whose centres lie in the part."""
        return self.values < 0

    @cached_property
    def volume(self) -> float:
        """The part's share of the cell."""
        return float(self.fractions(self.shape).mean(dtype=float))

    @cached_property
    def _coefficients(self) -> np.ndarray:
        """The values are these blurred by (1, 4, 1) / 6. An FFT undoes that six times sooner than SciPy."""
        spectrum = fft.rfftn(self.values.astype(np.float32, copy=False))
        waves = np.ix_(*map(np.arange, spectrum.shape))
        for numbers, count in zip(waves, self.shape, strict=True):
            spectrum *= (3 / (2 + np.cos(2 * np.pi * numbers / count))).astype(np.float32)
        return fft.irfftn(spectrum, self.shape, overwrite_x=True)

    def at(self, points: np.ndarray) -> np.ndarray:
        """The spline at any points [point, axis]."""
        places = (points / self.spacing - 0.5).T
        return ndimage.map_coordinates(self._coefficients, places, order=3, mode="grid-wrap", prefilter=False)

    def tangents(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The spline and its gradient [point, axis] at any points."""
        dimension = len(self.shape)
        padded = np.pad(self._coefficients, (0, 3), "wrap")
        windows = np.lib.stride_tricks.sliding_window_view(padded, (4,) * dimension)
        found = np.empty((len(points), 2**dimension), np.float32)
        for start in range(0, len(points), POINTS_AT_ONCE):
            run = slice(start, start + POINTS_AT_ONCE)
            first, weights = _basis(points[run] / self.spacing)
            sums = windows[*(first % self.shape).T]
            for axis in range(dimension):
                sums = sums.reshape(len(sums), 4, -1).swapaxes(1, 2) @ weights[:, axis]
            found[run] = sums.reshape(len(sums), -1)
        return found[:, 0], found[:, 2 ** np.arange(dimension)[::-1]] / self.spacing

    def on_grid(self, places: Sequence[np.ndarray]) -> np.ndarray:
        """The spline at every combination of these `places` along each axis, which may lie in any cell."""
        axes = zip(places, self.spacing, self.shape, strict=True)
        return _applied([_weights(along / edge, count) for along, edge, count in axes], self._coefficients)

    def samples(self, shape: Sequence[int]) -> np.ndarray:
        """The spline at the centres of another grid's voxels."""
        edges = self.lengths / shape
        return self.on_grid(
            [(np.arange(count) + 0.5) * edge for count, edge in zip(shape, edges, strict=True)]
        )

    def resampled(self, shape: Sequence[int]) -> "LevelSet":
        """Nearly the same part, on another grid."""
        return LevelSet(self.samples(shape), tuple((self.lengths / shape).tolist()))

    def fractions(self, shape: Sequence[int], block: Sequence[slice] | None = None) -> np.ndarray:
        """The part's share of each voxel of any grid over the cell, or of a `block` of that grid."""
        parts = [slice(None)] * len(shape) if block is None else block
        voxels = [range(count)[part] for count, part in zip(shape, parts, strict=True)]
        splits = np.ceil(BOXES[len(shape)] * np.divide(self.shape, shape)).astype(int).tolist()
        widths = np.divide(self.shape, np.multiply(shape, splits))
        across, *others = (
            _mean_weights(np.arange(along.start * split - 1, along.stop * split + 1), width, count)
            for along, split, width, count in zip(voxels, splits, widths, self.shape, strict=True)
        )
        steepest = self._steepest(widths)
        fractions = np.empty([len(along) for along in voxels], np.float32)
        for run in plane_runs(slice(0, len(fractions)), fractions.shape, BOXES_AT_ONCE // math.prod(splits)):
            planes = across[run.start * splits[0] : run.stop * splits[0] + 2]
            fractions[run] = _shares(_applied([planes, *others], self._coefficients), steepest, splits)
        return fractions

    def voxelized(self, grid: int | Sequence[int] | None = None) -> Voxelized:
        """What `homogenize` takes, on its own grid or another. `refine=2` then gives the part's tensor."""
        shape = self.shape if grid is None else as_shape(grid, self.lengths)
        spacing = tuple((self.lengths / shape).tolist())
        return Voxelized("the smooth part", shape, spacing, periodic=True, sample=self.fractions, smooth=True)

    def _steepest(self, widths: np.ndarray) -> float:
        """A bound on the spline's rise over a box with these widths, in voxels."""
        coefficients = self._coefficients
        rises = [abs(coefficients - np.roll(coefficients, 1, axis)).max() for axis in range(len(widths))]
        return float(np.dot(rises, widths))
