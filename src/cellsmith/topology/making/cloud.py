"""The nearest of a set of points that repeats from cell to cell.

SciPy's periodic trees take twice as long as its plain ones, so the points near a face are copied beyond it.
"""

import numpy as np
import torch
from scipy.spatial import KDTree

LEAF_POINTS = 32  # a search then takes up to a third less time than with SciPy's 10
QUERIES_A_THREAD = 5000  # at least, to be worth starting it


def shortest(vectors: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Among those that differ by whole cells."""
    return vectors - lengths * np.round(vectors / lengths)


class Cloud:
    """Unless it is `periodic`, its points have no images."""

    def __init__(self, points: np.ndarray, lengths: np.ndarray, periodic: bool = True) -> None:
        self.points = points
        self.lengths = lengths
        self.periodic = periodic
        self._margin = -1.0  # up to which the tree holds the images
        self._tree: KDTree
        self._owners: np.ndarray  # of the tree's points

    def _plant(self, margin: float) -> None:
        points = shortest(self.points, self.lengths) if self.periodic else self.points
        owners = np.arange(len(points))
        for axis, shift in enumerate(np.diag(self.lengths) if self.periodic else []):
            near = np.flatnonzero(abs(points[:, axis]) >= self.lengths[axis] / 2 - margin)
            images = points[near] - np.copysign(1, points[near, axis, None]) * shift
            points = np.concatenate([points, images])
            owners = np.concatenate([owners, owners[near]])
        self._tree = KDTree(points, LEAF_POINTS, balanced_tree=False)
        self._owners = owners
        self._margin = margin if self.periodic else np.inf

    def nearest(self, places: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which of the places have a point within reach; for those, the nearest one and the vector to it."""
        if max(reach, 0) > self._margin:
            self._plant(max(reach, 0))
        if self.periodic:
            places = shortest(places, self.lengths)
        workers = min(torch.get_num_threads(), 1 + len(places) // QUERIES_A_THREAD)
        _, found = self._tree.query(places, distance_upper_bound=reach, workers=workers)
        near = np.flatnonzero(found < self._tree.n)
        return near, self._owners[found[near]], self._tree.data[found[near]] - places[near]
