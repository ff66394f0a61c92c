"""Contours that have the volume and the stiffness of the smooth part, and not only its vertices.

Flat triangles between points of a convex surface lie inside it: with steps of half a voxel, a rod two voxels
thick would lose 5% of its section. So each vertex slides along its edge of the grid, until the field's mean
over the triangles around it is zero. The triangles then straddle the surface. Places are in cells, 0 to 1.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from cellsmith.core.memory import check_fits, free_host_bytes
from cellsmith.topology.surfaces.contour import Contour, contour, site_keys
from cellsmith.topology.surfaces.surface import area_vectors
from cellsmith.voxels.boundary import PERIODIC

KNOTS = np.linspace(0, 1, 4)  # along an edge, where the field is taken to be the cubic through them
HALVINGS = 14  # of an edge, in the search for a level
PASSES = 2  # the second makes up for the vertices that reached the end of their edge
CENTROID_WEIGHT = 3 / 4  # with the rest on the corners, a triangle's mean is exact for a quadratic
NODE_BYTES = {2: 60, 3: 24}  # at the peak, by dimension
# By dimension: how far a vertex may have to move off the surface, in voxels, and the most steps a voxel.
# In 3D, the worst mode of a designed cell was then off by 0.1%; with four times that sag, by 0.6%.
SAG = {2: 0.012, 3: 0.035}
MOST_REFINEMENT = {2: 4, 3: 3}
SAG_QUANTILE = 0.98  # of the vertices; the rest may lie on creases, which no step resolves


class Implicit(Protocol):
    """A periodic field that is negative in the solid."""

    def at(self, points: np.ndarray) -> np.ndarray:
        """At points [point, axis]."""

    def on_grid(self, places: Sequence[np.ndarray]) -> np.ndarray:
        """At every combination of places along each axis."""


class Fit(NamedTuple):
    contour: Contour
    sag: float  # in steps: how far vertices had to move off the surface, but for a few


def _crossings(cubics: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Where cubics [power, edge] that start below and end above 0 reach their levels, or else that end."""
    shares = np.full(len(levels), 0.5)
    for halving in range(2, HALVINGS + 2):
        shares += np.where(_evaluated(cubics, shares) < levels, 0.5**halving, -(0.5**halving))
    return shares


def _evaluated(cubics: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return np.polynomial.polynomial.polyval(shares, cubics, tensor=False)


class _Fitter:
    """A vertex on a face of the cell has a twin on the opposite one. Twins are one *unknown*."""

    def __init__(self, field: Implicit, dimension: int, found: Contour) -> None:
        self._field = field
        self._dimension = dimension
        self._found = found
        keys = site_keys(found.sites % (2 * found.steps), found.steps)
        _, self._first, self._unknown = np.unique(keys, return_index=True, return_inverse=True)
        self._corners = self._unknown[found.skin]
        self._falling = ~found.inside[*(found.sites[self._first] // 2).T]

    def _at(self, places: np.ndarray) -> np.ndarray:
        return self._field.at(places[:, : self._dimension])

    def _shares(self, outwards: np.ndarray) -> np.ndarray:
        """Of all vertices, from how far each unknown lies from the solid end of its edge."""
        return np.where(self._falling, 1 - outwards, outwards)[self._unknown]

    def _places(self, outwards: np.ndarray) -> np.ndarray:
        return self._found.places(self._shares(outwards))

    def _sums(self, of_triangles: np.ndarray) -> np.ndarray:
        return np.bincount(self._corners.ravel(), of_triangles.repeat(3), len(self._first))

    def _cubics(self, values: np.ndarray) -> np.ndarray:
        sites = self._found.sites[self._first]
        ends = values[*(sites // 2).T], values[*((sites + 1) // 2).T]
        between = [self._at(self._places(np.full(len(sites), knot))[self._first]) for knot in KNOTS[1:-1]]
        samples = np.stack([np.minimum(*ends), *between, np.maximum(*ends)])
        return np.linalg.inv(np.vander(KNOTS, increasing=True)) @ samples

    def _residuals(self, outwards: np.ndarray, at_vertices: np.ndarray) -> np.ndarray:
        """The field's mean over the triangles around each unknown."""
        corners = self._places(outwards)[self._found.skin]
        areas = np.linalg.norm(area_vectors(corners), axis=1)
        means = CENTROID_WEIGHT * self._at(corners.mean(1))
        means += (1 - CENTROID_WEIGHT) * at_vertices[self._corners].mean(1)
        return self._sums(areas * means) / np.maximum(self._sums(areas), np.finfo(float).tiny)

    def _sag(self, before: np.ndarray, after: np.ndarray) -> float:
        """The moves' parts along the normals."""
        steps = self._found.steps
        places = self._places(after) * steps
        normals = np.stack([self._sums(part) for part in area_vectors(places[self._found.skin]).T], 1)
        moves = (places - self._places(before) * steps)[self._first]
        on_skin = normals.any(1)
        sags = abs((moves * normals).sum(1))[on_skin] / np.linalg.norm(normals[on_skin], axis=1)
        return float(np.quantile(sags, SAG_QUANTILE))

    def fit(self, values: np.ndarray) -> Fit:
        cubics = self._cubics(values)
        levels = np.zeros(len(self._first))
        outwards = on_surface = _crossings(cubics, levels)
        for _ in range(PASSES):
            levels -= self._residuals(outwards, _evaluated(cubics, outwards))
            outwards = _crossings(cubics, levels)
        return Fit(replace(self._found, shares=self._shares(outwards)), self._sag(on_surface, outwards))


def check_grid_fits(steps: Sequence[int]) -> None:
    work = f"a contour on a grid of {' x '.join(map(str, steps))}"
    needed = NODE_BYTES[len(steps)] * math.prod(steps)
    check_fits(work, needed, free_host_bytes(), "export its voxels, or a smaller cell")


def fitted(field: Implicit, steps: Sequence[int]) -> Fit:
    """On a grid with so many steps along each axis."""
    check_grid_fits(steps)
    samples = field.on_grid([np.arange(count) / count for count in steps])
    values = np.pad(np.atleast_3d(samples), (0, 1), "wrap")
    found = contour(values, [np.linspace(0, 1, count) for count in values.shape], PERIODIC)
    return _Fitter(field, len(steps), found).fit(values) if len(found.skin) else Fit(found, 0)


def _hides_features(field: Implicit, coarse: Contour, voxels: Sequence[int]) -> bool:
    """Whether a wall or a slit passes through a voxel's centre, and by all its corners."""
    centres = np.atleast_3d(field.on_grid([(np.arange(count) + 0.5) / count for count in voxels]) < 0)
    corners = np.lib.stride_tricks.sliding_window_view(coarse.inside, (2, 2, 2))
    hidden = np.ones(centres.shape, bool)
    for corner in np.ndindex(2, 2, 2):
        hidden &= corners[..., *corner] != centres
    return bool(hidden.any())


def fitted_finely(field: Implicit, voxels: Sequence[int]) -> Contour:
    """With as few steps a voxel as the surface's curvature allows. The sag falls with the step's square."""
    dimension = len(voxels)
    coarse = fitted(field, voxels)
    refinement = min(math.ceil(math.sqrt(coarse.sag / SAG[dimension])), MOST_REFINEMENT[dimension])
    if refinement <= 1 and not _hides_features(field, coarse.contour, voxels):
        return coarse.contour
    return fitted(field, [max(refinement, 2) * count for count in voxels]).contour
