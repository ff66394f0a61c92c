"""The exact share of each voxel that lies inside a closed mesh of triangles.

The triangles are cut into the grid's columns. By the divergence theorem, a piece with the signed shadow A on
the xy plane, and its centroid h above the floor of its voxel, adds A h to that voxel and A to all below it.
Where it crosses a floor, a volume that is known in closed form moves from below that floor to above it.
That gives the mean winding number, which is clipped to 1 where shells overlap.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.geometry.lattices import LEAST_SAMPLES
from cellsmith.voxels.geometry.levels import block_means

Z = 2  # the axis of the columns
LAYERS_BELOW = 2  # the grid. They and one above it take the rises that belong to no voxel
PIECES_AT_ONCE = 16_384  # they then stay in the cache
ROUNDING = 1e-9  # of a voxel's edge: a corner that is so near a plane lies on it
INSIDE_OUT = 0.5  # of a sample; shells of both signs that fill more than this are no rounding


class _Facets(NamedTuple):
    corners: np.ndarray  # [3, axis, facet], in voxels. NumPy is several times slower along a short last axis
    shadows: np.ndarray  # positive where the outward normal points up

    def taken(self, numbers: np.ndarray) -> "_Facets":
        return _Facets(self.corners.take(numbers, -1), self.shadows.take(numbers))

    def only(self, chosen: np.ndarray) -> "_Facets":
        return self if chosen.all() else self.taken(np.flatnonzero(chosen))


def _joined(*parts: _Facets) -> _Facets:
    return _Facets(*(np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True)))


def _layers(heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For heights [3, facet]: the first layer of voxels that each facet reaches, and how many."""
    first = np.floor(heights.min(0))
    return first, np.maximum(np.ceil(heights.max(0)) - first, 1).astype(int)


def _counted(first: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """So many numbers from each first one on, and the facet that each belongs to."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return (first - counts.cumsum() + counts)[owners] + np.arange(len(owners)), owners


def _rising(corners: np.ndarray, axis: int) -> list[np.ndarray]:
    """Each facet's corners [axis, facet], from the lowest to the highest along this axis."""
    ordered = list(corners)
    for first in (0, 1, 0):
        a, b = ordered[first : first + 2]
        falls = a[axis] > b[axis]
        ordered[first : first + 2] = np.where(falls, b, a), np.where(falls, a, b)
    return ordered


def _halves(facets: _Facets, axis: int) -> _Facets:
    """Each cut level with its middle corner, into two whose last two corners are equally high."""
    low, middle, high = _rising(facets.corners, axis)
    share = (middle[axis] - low[axis]) / (high[axis] - low[axis])
    across = low + share * (high - low)
    across[axis] = middle[axis]
    lower = _Facets(np.stack([low, middle, across]), share * facets.shadows)
    upper = _Facets(np.stack([high, middle, across]), (1 - share) * facets.shadows)
    halves = _joined(lower, upper)
    return halves.only(halves.shadows != 0)


def _strips(halves: _Facets, axis: int) -> tuple[_Facets, _Facets]:
    """The trapezium that each half has in each layer, as two triangles."""
    floors, owners = _counted(*_layers(halves.corners[:, axis]))
    corners, shadows = halves.taken(owners)
    apex = corners[0]
    sides = corners[1:] - apex
    ends = np.clip((np.stack([floors, floors + 1]) - apex[axis]) / sides[0, axis], 0, 1)
    near = ends.min(0)  # as a share of the way from the apex
    far = ends.max(0)
    inner = apex + near * sides
    outer = apex + far * sides
    on_inner = _Facets(np.concatenate([inner, outer[:1]]), shadows * near * (far - near))
    on_outer = _Facets(np.concatenate([outer, inner[1:]]), shadows * far * (far - near))
    return on_inner, on_outer


def _bulges(heights: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """The mean height of facets above planes that they cross, less that of their centroids.

    Both count as 0 below the plane. A plane cuts off one corner, and with it a tetrahedron.
    """
    low, middle, high = np.concatenate(_rising(heights[:, None], 0))
    cuts_low = planes <= middle
    tip = np.where(cuts_low, low, high)
    depth = abs(planes - tip)
    tetrahedron = depth * depth * depth / (3 * (high - low) * abs(middle - tip))
    centroid = heights.mean(0) - planes
    return tetrahedron + np.where(cuts_low, centroid, 0) - np.maximum(centroid, 0)


def _deposit(facets: _Facets, shape: Sequence[int], rises: np.ndarray) -> None:
    """Add pieces that lie within one column to `rises`, by which each voxel's share exceeds that above it."""
    centroids = facets.corners.mean(0)
    x, y, z = np.clip(centroids.astype(int), 0, np.subtract(shape, 1)[:, None])
    floors = np.ravel_multi_index((x, y, LAYERS_BELOW), rises.shape)
    flat = rises.reshape(-1)
    shares = np.clip(centroids[Z] - z, 0, 1)  # what is above the grid fills its column
    np.add.at(flat, floors + z, facets.shadows * shares)
    np.add.at(flat, floors + z - 1, facets.shadows * (1 - shares))
    heights = facets.corners[:, Z]
    first = np.maximum(np.floor(heights.min(0)) + 1, 0).astype(int)
    stop = np.minimum(np.ceil(heights.max(0)), shape[Z] + 1).astype(int)
    planes, owners = _counted(first, np.maximum(stop - first, 0))
    moved = facets.shadows[owners] * _bulges(heights.take(owners, 1), planes)  # from below a plane to above
    places = floors[owners] + planes
    for lower, weight in enumerate((1, -2, 1)):
        np.add.at(flat, places - lower, weight * moved)


def _reaching(facets: _Facets, axis: int, shape: Sequence[int]) -> _Facets:
    """Without those that cast no shadow, or lie beside the grid along this axis, or below it."""
    heights = facets.corners[:, axis]
    stop = np.inf if axis == Z else shape[axis]
    return facets.only(
        (facets.shadows != 0) & (heights.max(0) > ROUNDING) & (heights.min(0) < stop - ROUNDING)
    )


def _cut(facets: _Facets, axis: int, shape: Sequence[int], rises: np.ndarray) -> None:
    """Into columns, at the planes across this axis and the next, in batches. Then deposit the pieces."""
    heights = facets.corners[:, axis]
    nearest = heights.round()
    np.copyto(heights, nearest, where=abs(heights - nearest) < ROUNDING)
    facets = _reaching(facets, axis, shape)
    _, counts = _layers(facets.corners[:, axis])
    starts = np.flatnonzero(np.diff(counts.cumsum() // PIECES_AT_ONCE)) + 1
    for batch in np.split(np.arange(len(counts)), starts):
        if axis == Z:
            _deposit(facets.taken(batch), shape, rises)
            continue
        whole = facets.taken(batch[counts[batch] == 1])
        halves = _halves(facets.taken(batch[counts[batch] > 1]), axis)
        pieces = _joined(whole, *_strips(halves, axis))
        _cut(_reaching(pieces, axis, shape), axis + 1, shape, rises)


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
        corners = np.ascontiguousarray(corners.transpose(1, 2, 0))
        a, b = corners[1:] - corners[0]
        shadows = (a[0] * b[1] - a[1] * b[0]) / 2
        rises = np.zeros((*shape[:Z], LAYERS_BELOW + shape[Z] + 1))
        _cut(_Facets(corners, shadows), 0, shape, rises)
        return rises[..., ::-1].cumsum(Z)[..., ::-1][..., LAYERS_BELOW:-1]


def mesh_samples(shape: Sequence[int]) -> list[int]:
    """A sample that two overlapping shells both cut gets too much, so a coarse grid is split first."""
    return [count * math.ceil(LEAST_SAMPLES / max(shape)) for count in shape]
