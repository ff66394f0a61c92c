"""A part's surface as points with normals: where it crosses the lines between a grid's samples.

Of a part with mirrors, only the corner between them is sampled. The surface nearest to any place there lies
there too.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cellsmith.topology.making.cloud import Cloud, shortest
from cellsmith.topology.problem.group import SymmetryGroup
from cellsmith.voxels.geometry.level_set import LevelSet
from cellsmith.voxels.geometry.levels import LEAST_SLOPE

MOST_SPLITS = 4  # of a long voxel, which bounds the work on a grid with very unequal spacing
FINE_SPLITS = {2: 4, 3: 2}  # of a voxel's edge, where a part is measured,
MOST_SAMPLES = 96**3  # as far as the samples number no more than this,
MOST_MIRRORED_SAMPLES = 128**3  # or than this where an eighth of them is searched
NEWTON_STEPS = 2  # from a linear guess to the surface


def even_grid(part: LevelSet, splits: float = 1) -> tuple[int, ...]:
    """An even number of nearly cubic voxels along each axis, with so many to the part's shortest edge."""
    own = np.minimum(np.round(np.divide(part.spacing, min(part.spacing))), MOST_SPLITS)
    return tuple((2 * np.ceil(splits * own * part.shape / 2)).astype(int).tolist())


def fine_splits(part: LevelSet, group: SymmetryGroup) -> float:
    dimension = len(part.shape)
    most = MOST_MIRRORED_SAMPLES if group.mirrors else MOST_SAMPLES
    affordable = round((most / math.prod(even_grid(part))) ** (1 / dimension), 1)
    return min(max(affordable, 1), FINE_SPLITS[dimension])


def _crossings(samples: np.ndarray, periodic: bool) -> tuple[np.ndarray, np.ndarray]:
    """By linear interpolation: their places in samples, and the axis of each one's line."""
    inside = samples < 0
    found = []
    for axis, unit in enumerate(np.eye(samples.ndim, dtype=int)):
        crossed = inside != np.roll(inside, -1, axis)
        np.moveaxis(crossed, axis, 0)[-1] &= periodic
        lower = np.transpose(np.unravel_index(np.flatnonzero(crossed), inside.shape))
        near = samples[*lower.T]
        far = samples[*((lower + unit) % samples.shape).T]
        found.append(lower + 0.5 + (near / (near - far))[:, None] * unit)
    return np.concatenate(found), np.repeat(np.arange(samples.ndim), [len(places) for places in found])


class Nearest(NamedTuple):
    """For those of some places that have a point within reach."""

    places: np.ndarray  # their numbers
    points: np.ndarray  # the nearest one's
    vectors: np.ndarray  # to it, or to its image
    normals: np.ndarray  # there


@dataclass(frozen=True, eq=False)
class Surface:
    points: np.ndarray  # [point, axis]
    normals: np.ndarray  # out of the solid
    area: float  # in the whole cell
    lengths: np.ndarray  # of the cell
    step: float  # no place on the surface is much further than half of this from a point
    group: SymmetryGroup

    @classmethod
    def of(cls, part: LevelSet, group: SymmetryGroup, splits: float = 1) -> "Surface":
        shape = even_grid(part, splits)
        edges = part.lengths / shape
        step = float(edges.max())
        counts = [count // 2 if group.mirrors else count for count in shape]
        samples = part.on_grid(
            [(np.arange(count) + 0.5) * edge for count, edge in zip(counts, edges, strict=True)]
        )
        places, axes = _crossings(samples, periodic=not group.mirrors)
        points = places * edges
        for _ in range(NEWTON_STEPS):
            values, gradients = part.tangents(points)
            slopes = np.maximum(np.linalg.norm(gradients, axis=1), LEAST_SLOPE)
            normals = gradients / slopes[:, None]
            points -= np.clip(values / slopes, -step / 2, step / 2)[:, None] * normals
        # The lines along an axis see the share n^2 of each patch, and its shadow is n times its area.
        areas = abs(normals[np.arange(len(axes)), axes]) * edges.prod() / edges[axes]
        return cls(points, normals, 2 ** len(group.mirrors) * float(areas.sum()), part.lengths, step, group)

    def thinned(self, step: float) -> "Surface":
        """With one point in each box of this edge, if that is more than its own step."""
        if step <= self.step:
            return self
        counts = np.ceil(self.lengths / step).astype(int)
        boxes = np.ravel_multi_index(tuple((self.points // step).astype(int).T), counts, mode="wrap")
        _, kept = np.unique(boxes, return_index=True)
        return replace(self, points=self.points[kept], normals=self.normals[kept], step=step)

    @cached_property
    def _cloud(self) -> Cloud:
        return Cloud(self.points, self.lengths, periodic=not self.group.mirrors)

    def nearest(self, places: np.ndarray, reach: float) -> Nearest:
        places = shortest(places, self.lengths)
        signs = np.where((places < 0) & bool(self.group.mirrors), -1, 1)  # that take a place into the corner
        near, points, vectors = self._cloud.nearest(signs * places, reach)
        return Nearest(near, points, signs[near] * vectors, signs[near] * self.normals[points])
