"""The smooth surface of one cell, from values at the nodes of a grid, and that of a block of such cells.

Marching cubes sees only the values' signs, with a layer of void around them. It runs with Lorensen's table,
which joins solid nodes only along the axes, and always gives a manifold; Lewiner's does not. A vertex has a
*site*, counted in half steps: it lies on an edge of the grid, or on a node of a cap. Vertices are merged by
their sites, so no tolerance decides whether two cells join.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.topology.surfaces.strips import fans, strip_ends
from cellsmith.topology.surfaces.surface import ClosedMesh, by_row, check_length, check_triangles, margin_for
from cellsmith.voxels.boundary import MIRROR, Boundary

FACES = list(itertools.product(range(3), (0, 1)))  # an axis, and its lower or its upper end


def site_keys(sites: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """One number for each site [..., axis] of a grid with so many `steps`."""
    return np.ravel_multi_index(tuple(np.moveaxis(sites, -1, 0)), 2 * steps + 1)


@dataclass(frozen=True)
class Contour:
    """One cell, with a cap on each face. Unless it is mirrored, opposite faces have the same nodes."""

    inside: np.ndarray  # [x, y, z] of the nodes
    ticks: Sequence[np.ndarray]  # along each axis, the nodes' places from 0 to 1
    boundary: Boundary
    sites: np.ndarray  # [vertex, axis]
    shares: np.ndarray  # [vertex]: how far along its edge it lies, from the lower node
    skin: np.ndarray  # [triangle, 3]: all but the caps
    caps: list[np.ndarray]  # likewise, on each of the FACES

    @property
    def steps(self) -> np.ndarray:
        return np.subtract(self.inside.shape, 1)

    def places(self, shares: np.ndarray) -> np.ndarray:
        """Of the vertices, if they had these shares."""
        columns = []
        for ticks, sites in zip(self.ticks, self.sites.T, strict=True):
            low = ticks[sites // 2]
            columns.append(low + shares * (ticks[(sites + 1) // 2] - low))
        return np.stack(columns, 1)

    def volume(self) -> float:
        """The solid's share of the cell."""
        return ClosedMesh(self.places(self.shares), np.concatenate([self.skin, *self.caps])).volume()

    def block(self, counts: Sequence[int]) -> np.ndarray:
        check_length((self.steps * counts).max())
        check_triangles(len(self.skin) * math.prod(counts))
        block = self.inside
        for axis, (steps, count) in enumerate(zip(self.steps, counts, strict=True)):
            nodes = np.arange(steps * count + 1)
            own = np.minimum(nodes % (2 * steps), -nodes % (2 * steps)) if self._mirrored else nodes % steps
            block = block.take(own, axis)
        return block

    def surface(self, block: np.ndarray, counts: Sequence[int]) -> ClosedMesh:
        steps = self.steps * counts
        margin = margin_for(steps.max())  # of a vertex, from the ends of its edge
        places = self.places(self.shares.clip(margin, 1 - margin))
        all_sites, all_places, all_triangles = [], [], []
        total = 0
        for cells, triangles in self._patches(counts):
            used, corners = np.unique(triangles, return_inverse=True)
            reflected = (self._mirrored & (cells % 2 == 1))[:, None]
            within = np.where(reflected, 2 * self.steps - self.sites[used], self.sites[used])
            sites = (2 * self.steps * cells[:, None] + within).reshape(-1, 3)
            all_sites.append(site_keys(sites, steps))
            all_places.append(
                (cells[:, None] + np.where(reflected, 1 - places[used], places[used])).reshape(-1, 3)
            )
            inside_out = reflected.sum(2, keepdims=True) % 2 == 1
            corners = np.where(inside_out, corners[:, ::-1], corners)
            corners = (corners + len(used) * np.arange(len(cells))[:, None, None]).reshape(-1, 3)
            is_left = block[*(sites // 2).T] | block[*((sites + 1) // 2).T]
            all_triangles.append(total + corners[is_left[corners[:, 0]]])
            total += len(sites)
        return _welded(*map(np.concatenate, (all_sites, all_places, all_triangles)))

    @property
    def _mirrored(self) -> bool:
        return self.boundary == MIRROR

    def _patches(self, counts: Sequence[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The cells [cell, axis] of a block that have the skin, and then each cap, with those triangles."""
        cells = np.argwhere(np.ones(counts, bool))
        yield cells, self.skin
        for (axis, end), cap in zip(FACES, self.caps, strict=True):
            layers = cells[:, axis]
            faces_up = (end == 1) != (self._mirrored & (layers % 2 == 1))
            yield cells[layers == np.where(faces_up, counts[axis] - 1, 0)], cap


def _welded(keys: np.ndarray, places: np.ndarray, triangles: np.ndarray) -> ClosedMesh:
    """With one vertex for each key that a triangle uses."""
    used = np.zeros(len(keys), bool)
    used[triangles] = True
    _, first, merged = np.unique(keys[used], return_index=True, return_inverse=True)
    renumbered = np.zeros(len(keys), np.int32)
    renumbered[used] = merged
    return ClosedMesh(places[used][first], renumbered[triangles])


def _full_squares(nodes: np.ndarray) -> np.ndarray:
    """Of a plane of nodes: the squares whose four corners are all true."""
    return nodes[:-1, :-1] & nodes[1:, :-1] & nodes[:-1, 1:] & nodes[1:, 1:]


def _buried(nodes: np.ndarray) -> np.ndarray:
    """Those of a plane that have four full squares around them."""
    return _full_squares(np.pad(_full_squares(nodes), 1))


def _marched(inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sites and the triangles. What lies in the void around the cell is pressed flat onto its faces."""
    from skimage.measure import marching_cubes

    signs = np.pad(inside, 1).astype(np.float32)
    full_columns = by_row(np.logical_and, inside.reshape(-1, inside.shape[2])).reshape(inside.shape[:2])
    needed = np.pad(~_buried(full_columns), 1, constant_values=True)  # spares most of a plate's caps
    mask = needed[..., None].repeat(signs.shape[2], 2)
    points, triangles, _, _ = marching_cubes(
        signs, 0.5, gradient_direction="ascent", method="lorensen", mask=mask
    )
    sites = np.rint(2 * points).astype(np.int32) - 2
    return sites.clip(0, 2 * np.subtract(inside.shape, 1, dtype=np.int32)), triangles


def _cap(inside: np.ndarray, axis: int, end: int, corners: np.ndarray) -> np.ndarray:
    """The sites [triangle, 3, axis] on one face, from the `corners` on all. Whole squares become strips."""
    site = end * 2 * (inside.shape[axis] - 1)
    nodes = inside.take(site // 2, axis)
    full = _full_squares(nodes)
    flat = np.delete(corners.compress(by_row(np.logical_and, corners[..., axis] == site), 0), axis, 2)
    least = by_row(np.minimum, flat)
    has_area = by_row(np.logical_and, least < by_row(np.maximum, flat))  # or it was pressed onto an edge
    partial = flat.compress(has_area, 0).compress(~full[*(least.compress(has_area, 0) // 2).T], 0)
    strips = fans(np.flatnonzero(nodes & ~_buried(nodes)), *strip_ends(full), up=nodes.shape[1])
    if (axis == 1) != (end == 1):  # along x across points up only for y
        strips = strips[:, ::-1]
    whole = 2 * np.stack(np.unravel_index(strips, nodes.shape), 2)
    return np.insert(np.concatenate([partial, whole]), axis, site, 2)


def contour(values: np.ndarray, ticks: Sequence[np.ndarray], boundary: Boundary) -> Contour:
    """`values` [x, y, z] are negative in the solid, and are taken as linear along each edge."""
    inside = values < 0
    if not inside.any():
        raise InputError("the cell has no solid, so it has no surface")
    check_triangles(2 * sum(int(np.count_nonzero(np.diff(inside, axis=axis))) for axis in range(3)))
    steps = np.subtract(inside.shape, 1)
    sites, triangles = _marched(inside)
    is_node = by_row(np.logical_and, sites & 1 == 0)
    in_cap = by_row(np.logical_or, is_node[triangles])
    corners = sites.take(triangles.compress(in_cap, 0), 0)
    caps = [site_keys(_cap(inside, axis, end, corners), steps) for axis, end in FACES]
    keys, merged = np.unique(site_keys(sites, steps), return_inverse=True)
    sites = np.stack(np.unravel_index(keys, 2 * steps + 1), 1)
    low = values[*(sites // 2).T].astype(float)
    high = values[*((sites + 1) // 2).T]
    shares = np.divide(low, low - high, out=np.zeros(len(low)), where=low != high)
    skin = merged[triangles.compress(~in_cap, 0)]
    return Contour(inside, ticks, boundary, sites, shares, skin, [np.searchsorted(keys, cap) for cap in caps])
