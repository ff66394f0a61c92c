"""The exact share of each voxel that lies inside a closed mesh of triangles.

The triangles are cut at the grid's planes. By the divergence theorem, a piece with the signed shadow A on
the xy plane, and its centroid h above the floor of its voxel, adds A h to that voxel and A to all below it.
That gives the mean winding number, which is clipped to 1 where shells overlap.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.geometry.lattices import LEAST_SAMPLES
from cellsmith.voxels.geometry.levels import block_means

PIECES_AT_ONCE = 100_000  # bounds the memory
ROUNDING = 1e-9  # of a voxel's edge: a corner that is so near a plane lies on it
INSIDE_OUT = 0.5  # of a sample; shells of both signs that fill more than this are no rounding


class _Facets(NamedTuple):
    corners: np.ndarray  # [facet, 3, axis], in voxels
    shadows: np.ndarray  # positive where the outward normal points up

    def only(self, chosen: np.ndarray) -> "_Facets":
        return _Facets(self.corners[chosen], self.shadows[chosen])


def _joined(*parts: _Facets) -> _Facets:
    """Without those that cast no shadow."""
    facets = _Facets(*map(np.concatenate, zip(*parts, strict=True)))
    return facets.only(facets.shadows != 0)


def _layers(heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For heights [facet, 3]: the first layer of voxels that each facet reaches, and how many."""
    first = np.floor(heights.min(1))
    return first, np.maximum(np.ceil(heights.max(1)) - first, 1).astype(int)


def _halves(facets: _Facets, axis: int) -> _Facets:
    """Each cut level with its middle corner, into two whose last two corners are equally high."""
    order = facets.corners[..., axis].argsort(1)
    low, middle, high = np.take_along_axis(facets.corners, order[..., None], 1).swapaxes(0, 1)
    share = (middle - low)[:, axis] / (high - low)[:, axis]
    across = low + share[:, None] * (high - low)
    across[:, axis] = middle[:, axis]
    lower = _Facets(np.stack([low, middle, across], 1), share * facets.shadows)
    upper = _Facets(np.stack([high, middle, across], 1), (1 - share) * facets.shadows)
    return _joined(lower, upper)


def _strips(halves: _Facets, axis: int) -> _Facets:
    """The trapezium that each half has in each layer, as two triangles."""
    first, counts = _layers(halves.corners[..., axis])
    owners = np.repeat(np.arange(len(counts)), counts)
    floors = (first - counts.cumsum() + counts)[owners] + np.arange(len(owners))
    corners, shadows = halves.only(owners)
    apex = corners[:, :1]
    sides = corners[:, 1:] - apex
    ends = (floors[:, None] + (0, 1) - apex[..., axis]) / sides[..., axis]
    near, far = np.sort(np.clip(ends, 0, 1)).T  # as shares of the way from the apex
    inner = apex + near[:, None, None] * sides
    outer = apex + far[:, None, None] * sides
    on_inner = _Facets(np.concatenate([inner, outer[:, :1]], 1), shadows * near * (far - near))
    on_outer = _Facets(np.concatenate([outer, inner[:, 1:]], 1), shadows * far * (far - near))
    return _joined(on_inner, on_outer)


def _deposit(facets: _Facets, rises: np.ndarray) -> None:
    """Add pieces that lie within one voxel to `rises`, by which each voxel's share exceeds that above it."""
    centroids = facets.corners.mean(1)
    x, y, z = np.clip(centroids.astype(int), 0, np.subtract(rises.shape, 1)).T
    heights = np.minimum(centroids[:, 2] - z, 1)  # what is above the grid fills its column
    np.add.at(rises, (x, y, z), facets.shadows * heights)
    np.add.at(rises, (x, y, z - 1), np.where(z > 0, facets.shadows * (1 - heights), 0))


def _reaching(facets: _Facets, axis: int, shape: Sequence[int]) -> _Facets:
    """Without those that lie beside the grid along this axis, or below it."""
    heights = facets.corners[..., axis]
    stop = np.inf if axis == len(shape) - 1 else shape[axis]
    return facets.only((heights.max(1) > ROUNDING) & (heights.min(1) < stop - ROUNDING))


def _cut(facets: _Facets, axis: int, rises: np.ndarray) -> None:
    """At the planes across this axis and the later ones, in batches."""
    if axis == rises.ndim:
        _deposit(facets, rises)
        return
    heights = facets.corners[..., axis]
    heights[...] = np.where(abs(heights - heights.round()) < ROUNDING, heights.round(), heights)
    facets = _reaching(facets, axis, rises.shape)
    _, counts = _layers(facets.corners[..., axis])
    starts = np.flatnonzero(np.diff(counts.cumsum() // PIECES_AT_ONCE)) + 1
    for batch in np.split(np.arange(len(counts)), starts):
        whole = facets.only(batch[counts[batch] == 1])
        halves = _halves(facets.only(batch[counts[batch] > 1]), axis)
        _cut(_reaching(_joined(whole, _strips(halves, axis)), axis, rises.shape), axis + 1, rises)


class Mesh(NamedTuple):
    name: str
    triangles: np.ndarray  # [triangle, 3, axis]
    box: np.ndarray  # [axis, 2]: the ends of the cell

    def fractions(self, shape: Sequence[int]) -> np.ndarray:
        """On a grid over the box."""
        samples = mesh_samples(shape)
        windings = self._windings(samples)
        if min(windings.max(), -windings.min()) > INSIDE_OUT:
            sign = np.sign(windings.sum()) or 1
            sample = np.unravel_index((sign * windings).argmin(), samples)
            place = self.box[:, 0] + np.ptp(self.box, axis=1) * np.add(sample, 0.5) / samples
            raise InputError(
                f"{self.name} has a shell that is inside out, at ({', '.join(f'{x:g}' for x in place)});"
                " turn its triangles, so that all shells face the same way"
            )
        solid = np.clip(abs(windings), 0, 1)  # the whole mesh may be inside out
        return block_means(solid, shape).astype(np.float32)

    def _windings(self, shape: Sequence[int]) -> np.ndarray:
        corners = (self.triangles - self.box[:, 0]) * (shape / np.ptp(self.box, axis=1))
        sides = corners[:, 1:] - corners[:, :1]
        shadows = np.cross(sides[:, 0], sides[:, 1])[:, 2] / 2
        rises = np.zeros(shape)
        _cut(_joined(_Facets(corners, shadows)), 0, rises)
        return rises[..., ::-1].cumsum(2)[..., ::-1]


def mesh_samples(shape: Sequence[int]) -> list[int]:
    """A sample that two overlapping shells both cut gets too much, so a coarse grid is split first."""
    return [count * math.ceil(LEAST_SAMPLES / max(shape)) for count in shape]
