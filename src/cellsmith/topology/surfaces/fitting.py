"""Contours that have the volume and the stiffness of the smooth part, and not only its vertices.

Flat triangles between points of a convex surface lie inside it: with steps of half a voxel, a rod two voxels
thick would lose 5% of its section. So each vertex slides along its edge of the grid, until the field's mean
over the triangles around it is zero. The triangles then straddle the surface. A vertex cannot pass a node, so
nodes that are in its way change sides first. Places are in cells, from 0 to 1.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from cellsmith.core.memory import check_fits, free_host_bytes
from cellsmith.topology.surfaces.contour import Contour, contour, site_keys
from cellsmith.topology.surfaces.surface import area_vectors
from cellsmith.voxels.boundary import PERIODIC
from cellsmith.voxels.geometry.levels import LEAST_SLOPE

KNOTS = np.linspace(0, 1, 4)  # along an edge, where the field is taken to be the cubic through them
HALVINGS = 14  # of an edge, in the search for a level
PASSES = 2  # with these, a rod two voxels thick has its volume to 0.1% at two steps a voxel
CENTROID_WEIGHT = 3 / 4  # with the rest on the corners, a triangle's mean is exact for a quadratic
NODE_BYTES = {2: 60, 3: 24}  # at the peak, by dimension
# By dimension: how far triangles between points of the surface may sag, in voxels, and the most steps a
# voxel. In 3D, the worst mode of a designed cell was then off by 0.1%; with four times that sag, by 0.6%.
SAG = {2: 0.012, 3: 0.035}
MOST_REFINEMENT = {2: 4, 3: 3}
SAG_QUANTILE = 0.98  # of the area; the rest may lie on creases, which no step resolves
PROBE = 0.1  # in steps: the distance along a normal over which the slope is taken


class Implicit(Protocol):
    """A periodic field that is negative in the solid."""

    def at(self, points: np.ndarray) -> np.ndarray:
        """At points [point, axis]."""

    def on_grid(self, places: Sequence[np.ndarray]) -> np.ndarray:
        """At every combination of places along each axis."""


def _crossings(cubics: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Where cubics [power, edge] that start below and end above 0 reach their levels, or else that end."""
    shares = np.full(len(levels), 0.5)
    for halving in range(2, HALVINGS + 2):
        shares += np.where(_evaluated(cubics, shares) < levels, 0.5**halving, -(0.5**halving))
    return shares


def _evaluated(cubics: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return np.polynomial.polynomial.polyval(shares, cubics, tensor=False)


def check_grid_fits(steps: Sequence[int]) -> None:
    work = f"a contour on a grid of {' x '.join(map(str, steps))}"
    needed = NODE_BYTES[len(steps)] * math.prod(steps)
    check_fits(work, needed, free_host_bytes(), "export its voxels, or a smaller cell")


class Fitter:
    """A field's contour on a grid with so many `steps` along each axis.

    A vertex on a face of the cell has a twin on the opposite one. Twins are one *unknown*, which is how far
    they lie from the solid end of their edge.
    """

    def __init__(self, field: Implicit, steps: Sequence[int]) -> None:
        check_grid_fits(steps)
        self._field = field
        self._steps = steps
        self._values = np.atleast_3d(field.on_grid([np.arange(count) / count for count in steps]))
        self._lay_out(self._values)

    def _lay_out(self, signs: np.ndarray) -> None:
        """Contour these values at the nodes, and put the vertices on the field's surface."""
        wrapped = np.pad(signs, (0, 1), "wrap")
        self._found = found = contour(
            wrapped, [np.linspace(0, 1, count) for count in wrapped.shape], PERIODIC
        )
        keys = site_keys(found.sites % (2 * found.steps), found.steps)
        _, self._first, self._unknown = np.unique(keys, return_index=True, return_inverse=True)
        self._corners = self._unknown[found.skin]
        sites = found.sites[self._first].T
        ends = np.ravel_multi_index(tuple(np.stack([sites, sites + 1], 1) // 2), signs.shape, "wrap")
        self._falling = signs.take(ends[0]) >= 0
        self._ends = np.where(self._falling, ends[::-1], ends)  # [2, unknown]: the solid node, and the other
        self._cubics = self._along_edges()
        self._on_surface = _crossings(self._cubics, np.zeros(len(self._first)))

    def fitted(self) -> Contour:
        self._lay_out(self._values - self._levels_at_nodes(-self._residuals(self._on_surface)))
        outwards = self._on_surface
        for _ in range(PASSES):
            levels = _evaluated(self._cubics, outwards) - self._residuals(outwards)
            outwards = _crossings(self._cubics, levels)
        return replace(self._found, shares=self._shares(outwards))

    def sag(self) -> float:
        """How far triangles between points of the surface lie from it, in steps, but for a few."""
        if not len(self._corners):
            return 0
        corners = self._places(self._on_surface)[self._found.skin]
        normals = area_vectors(corners * self._found.steps)
        areas = np.linalg.norm(normals, axis=1)
        centroids = corners.mean(1)
        gaps = self._at(centroids)
        rises = self._at(centroids + PROBE * normals / areas[:, None] / self._found.steps) - gaps
        sags = CENTROID_WEIGHT * abs(gaps) * PROBE / np.maximum(abs(rises), LEAST_SLOPE)
        return float(np.quantile(sags, SAG_QUANTILE, weights=areas, method="inverted_cdf"))

    def hides_features(self) -> bool:
        """Whether a wall or a slit passes through the centre of a step's box, and by all its corners."""
        centres = self._field.on_grid([(np.arange(count) + 0.5) / count for count in self._steps])
        is_solid = np.atleast_3d(centres < 0)
        corners = np.lib.stride_tricks.sliding_window_view(self._found.inside, (2, 2, 2))
        hidden = np.ones(is_solid.shape, bool)
        for corner in np.ndindex(2, 2, 2):
            hidden &= corners[..., *corner] != is_solid
        return bool(hidden.any())

    def _at(self, places: np.ndarray) -> np.ndarray:
        return self._field.at(places[:, : len(self._steps)])

    def _shares(self, outwards: np.ndarray) -> np.ndarray:
        """Of all vertices, from the unknowns."""
        return np.where(self._falling, 1 - outwards, outwards)[self._unknown]

    def _places(self, outwards: np.ndarray) -> np.ndarray:
        return self._found.places(self._shares(outwards))

    def _sums(self, of_triangles: np.ndarray) -> np.ndarray:
        return np.bincount(self._corners.ravel(), of_triangles.repeat(3), len(self._first))

    def _levels_at_nodes(self, levels: np.ndarray) -> np.ndarray:
        """The mean level of the unknowns on each node's edges, or else 0."""
        on_edges = self._ends[0] != self._ends[1]  # the others lie on nodes of the caps
        nodes, owners = np.unique(self._ends[:, on_edges].ravel(), return_inverse=True)
        at_nodes = np.zeros(self._values.shape, self._values.dtype)
        at_nodes.put(nodes, np.bincount(owners, np.tile(levels[on_edges], 2)) / np.bincount(owners))
        return at_nodes

    def _along_edges(self) -> np.ndarray:
        """The field as a cubic [power, unknown] of each unknown."""
        inner, outer = self._values.take(self._ends)
        between = [self._at(self._places(np.full(len(inner), knot))[self._first]) for knot in KNOTS[1:-1]]
        samples = np.stack([inner, *between, outer])
        return np.linalg.inv(np.vander(KNOTS, increasing=True)) @ samples

    def _residuals(self, outwards: np.ndarray) -> np.ndarray:
        """The field's mean over the triangles around each unknown."""
        corners = self._places(outwards)[self._found.skin]
        areas = np.linalg.norm(area_vectors(corners), axis=1)
        means = CENTROID_WEIGHT * self._at(corners.mean(1))
        means += (1 - CENTROID_WEIGHT) * _evaluated(self._cubics, outwards)[self._corners].mean(1)
        return self._sums(areas * means) / np.maximum(self._sums(areas), np.finfo(float).tiny)


def fitted_finely(field: Implicit, voxels: Sequence[int]) -> Contour:
    """With as few steps a voxel as the surface's curvature allows. The sag falls with the step's square."""
    dimension = len(voxels)
    coarse = Fitter(field, voxels)
    refinement = min(math.ceil(math.sqrt(coarse.sag() / SAG[dimension])), MOST_REFINEMENT[dimension])
    if refinement <= 1 and not coarse.hides_features():
        return coarse.fitted()
    return Fitter(field, [max(refinement, 2) * count for count in voxels]).fitted()
