"""A part's surface as points with normals: where it crosses the lines between a grid's samples."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from cellsmith.voxels.geometry.level_set import LevelSet
from cellsmith.voxels.geometry.levels import LEAST_SLOPE

MOST_SPLITS = 4  # of a long voxel, which bounds the work on a grid with very unequal spacing
FINE_SPLITS = {2: 4, 3: 2}  # of a voxel's edge, where a part is measured,
MOST_SAMPLES = 128**3  # as far as the samples number no more than this
NEWTON_STEPS = 2  # from a linear guess, which leave a point within 0.001 voxels of the surface


def periodic_tree(points: np.ndarray, lengths: np.ndarray) -> KDTree:
    # The remainder of a tiny negative number rounds to the length itself, which a second one takes to zero.
    return KDTree(points % lengths % lengths, boxsize=lengths, balanced_tree=False)


def even_grid(part: LevelSet, splits: int = 1) -> tuple[int, ...]:
    """A grid of nearly cubic voxels, with so many to the part's shortest edge."""
    own = np.minimum(np.round(np.divide(part.spacing, min(part.spacing))), MOST_SPLITS)
    return tuple((splits * own * part.shape).astype(int).tolist())


def fine_splits(part: LevelSet) -> int:
    splits = range(1, FINE_SPLITS[len(part.shape)] + 1)
    return max((split for split in splits if math.prod(even_grid(part, split)) <= MOST_SAMPLES), default=1)


def _crossings(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By linear interpolation: their places in samples, and the axis of each one's line."""
    inside = samples < 0
    found = []
    for axis, unit in enumerate(np.eye(samples.ndim, dtype=int)):
        lower = np.transpose(
            np.unravel_index(np.flatnonzero(inside != np.roll(inside, -1, axis)), inside.shape)
        )
        near = samples[*lower.T]
        far = samples[*((lower + unit) % samples.shape).T]
        found.append(lower + 0.5 + (near / (near - far))[:, None] * unit)
    return np.concatenate(found), np.repeat(np.arange(samples.ndim), [len(places) for places in found])


@dataclass(frozen=True, eq=False)
class Surface:
    points: np.ndarray  # [point, axis]
    normals: np.ndarray  # out of the solid
    area: float
    lengths: np.ndarray  # of the cell
    step: float  # no place on the surface is much further than half of this from a point

    @classmethod
    def of(cls, part: LevelSet, splits: int = 1) -> "Surface":
        shape = even_grid(part, splits)
        edges = part.lengths / shape
        step = float(edges.max())
        places, axes = _crossings(part.values if shape == part.shape else part.samples(shape))
        points = places * edges
        for _ in range(NEWTON_STEPS):
            values, gradients = part.tangents(points)
            slopes = np.maximum(np.linalg.norm(gradients, axis=1), LEAST_SLOPE)
            normals = gradients / slopes[:, None]
            points -= np.clip(values / slopes, -step / 2, step / 2)[:, None] * normals
        # The lines along an axis see the share n^2 of each patch, and its shadow is n times its area.
        areas = abs(normals[np.arange(len(axes)), axes]) * edges.prod() / edges[axes]
        return cls(points, normals, float(areas.sum()), part.lengths, step)

    def thinned(self, step: float) -> "Surface":
        """With one point in each box of this edge, if that is more than its own step."""
        if step <= self.step:
            return self
        counts = np.ceil(self.lengths / step).astype(int)
        boxes = np.ravel_multi_index(tuple((self.points // step).astype(int).T), counts, mode="wrap")
        _, kept = np.unique(boxes, return_index=True)
        return replace(self, points=self.points[kept], normals=self.normals[kept], step=step)

    @cached_property
    def _tree(self) -> KDTree:
        return periodic_tree(self.points, self.lengths)

    def nearest(self, places: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which of the places have a point within reach; for those, the nearest one and the vector to it."""
        _, points = self._tree.query(places, distance_upper_bound=reach)
        near = np.flatnonzero(points < len(self.points))
        apart = self.points[points[near]] - places[near]
        return near, points[near], apart - self.lengths * np.round(apart / self.lengths)
