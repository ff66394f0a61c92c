"""Tells a scan from a periodic cell, by how its opposite faces match.

The *mismatch* of two planes is the number of voxels in which their labels differ. In a periodic cell the last
and the first plane are neighbours like any others, though they may be the worst pair, as where a layer or an
inclusion ends at a face. So an image counts as a scan only where their mismatch stands out from all others,
and is not of a kind that whole shapes inside a cell give.
"""

from typing import NamedTuple

import numpy as np

from cellsmith.voxels.boundary import MIRROR, PERIODIC, Boundary
from cellsmith.voxels.connectivity import find_parts
from cellsmith.voxels.physics.physics import AXES

# A mismatch stands out where it exceeds the largest inside by the sum of two margins.
# `benchmarks/homogenize.py faces` counts the periodic cells and the scans that are then taken for the other.
SPREADS = 0.5  # the spread is from the median inside to the largest
DEVIATIONS = 2.0  # of a count of independent voxels, which is the count's root
RATIO_OF_ALL = 1.5  # to the largest, however small those margins are: for the sums over all unequal faces
RATIO_OF_ONE = 2.0  # and for one axis alone
FEWEST_CHANGES = 7  # planes that differ from the next; fewer are a few flat faces, and give no statistics
# By dimension, the area on the faces over its growth in the next plane: 1.4 for a circle that touches a face,
# and 0.5 for a ball, but more on a coarse grid.
TANGENT_AREA = {2: 3.0, 3: 1.2}
CHANNEL_SHARE = 1 / 3  # of a face, at most; a phase with more is a pattern of blocks


class _Mismatch(NamedTuple):
    """Along one axis, or summed over several."""

    across: float  # of the opposite faces
    largest: float  # of neighbouring planes inside
    median: float

    def stands_out(self, ratio: float) -> bool:
        margin = SPREADS * (self.largest - self.median) + DEVIATIONS * np.sqrt(self.largest)
        return bool(self.across > max(self.largest + margin, ratio * self.largest))


def _offset(one: np.ndarray, other: np.ndarray) -> int:
    """The mismatch of two planes that is left without the flat face of any one phase."""
    differs = one != other
    faces = (np.unique(plane[differs], return_counts=True)[1].max(initial=0) for plane in (one, other))
    return int(np.count_nonzero(differs) - max(faces))


class _Planes:
    """An image's planes across one axis."""

    def __init__(self, labels: np.ndarray, axis: int) -> None:
        self.name = AXES[axis]
        self.planes = planes = np.moveaxis(labels, axis, 0)
        self.inside = (planes[1:] != planes[:-1]).sum(tuple(range(1, labels.ndim)), dtype=np.uint32)
        across = int(np.count_nonzero(planes[0] != planes[-1]))
        self.mismatch = _Mismatch(across, self.inside.max(), np.median(self.inside))

    def offset_at_faces(self) -> bool:
        """Whether shapes end on one face and begin elsewhere on the other, more than between any planes."""
        planes = self.planes
        across = _offset(planes[0], planes[-1])
        rivals = np.flatnonzero(self.inside >= across)
        return across > 0 and all(_offset(planes[i], planes[i + 1]) < across for i in rivals)

    def replaced_inwards(self) -> np.ndarray:
        """The labels on the two faces that the next plane inwards replaces."""
        pairs = [self.planes[:2], self.planes[:-3:-1]]
        return np.concatenate([face[face != behind] for face, behind in pairs])

    def cuts_a_channel(self) -> bool:
        """Whether a phase runs from face to face, and nowhere meets itself when they are joined."""
        planes = self.planes
        if len(planes) <= FEWEST_CHANGES:
            return False
        faces = planes[[0, -1]]
        for label in np.setdiff1d(np.intersect1d(*faces), faces[0][faces[0] == faces[1]]):
            if np.mean(faces == label) < CHANNEL_SHARE and all(label in plane for plane in planes):
                parts, _ = find_parts(np.ascontiguousarray(planes == label), faces=True)
                if np.intersect1d(parts[0], parts[-1]).any():
                    return True
        return False


def _only_touched(axes: list[_Planes]) -> bool:
    """Round inclusions that touch the faces from within all widen fast, at the cost of their matrix."""
    replaced = np.concatenate([axis.replaced_inwards() for axis in axes])
    across = sum(axis.mismatch.across for axis in axes)
    dimension = max(len(axes), 2)  # an axis of one voxel does not count
    return across < TANGENT_AREA[dimension] * len(replaced) and bool((replaced == replaced[0]).all())


def _summed(axes: list[_Planes]) -> _Mismatch:
    return _Mismatch(*np.sum([_Mismatch(0, 0, 0), *(axis.mismatch for axis in axes)], 0))


def _clearly_unmatched(unequal: list[_Planes], varied: list[_Planes]) -> list[_Planes]:
    if _summed(varied).stands_out(RATIO_OF_ALL):
        return varied
    alone = [axis for axis in varied if axis.mismatch.stands_out(RATIO_OF_ONE)]
    return unequal if not alone and len(unequal) == 1 and unequal[0].cuts_a_channel() else alone


def choose_boundary(labels: np.ndarray, is_cut: bool = False) -> tuple[Boundary, str | None]:
    """With a note, unless the image looks periodic. Doubt goes against one that `is_cut` from a larger."""
    axes = [_Planes(labels, axis) for axis, count in enumerate(labels.shape) if count > 1]
    unequal = [axis for axis in axes if axis.mismatch.across]
    varied = [axis for axis in unequal if np.count_nonzero(axis.inside) >= FEWEST_CHANGES]
    suspects = _clearly_unmatched(unequal, varied)
    total = _summed(varied)
    doubted = []
    if total.across > total.largest:
        doubted = [axis.name for axis in varied if axis.mismatch.across > axis.mismatch.largest]
    if not (suspects or doubted) or _only_touched(axes):
        return PERIODIC, None
    unmatched = [axis.name for axis in suspects if axis.offset_at_faces()]
    names = ", ".join(unmatched or doubted)
    if unmatched or (doubted and is_cut):
        return MIRROR, f"Opposite faces do not match across {names}, so the image is mirrored."
    if not doubted:
        return PERIODIC, None
    advice = "for a scan, give the boundary mirror"
    return PERIODIC, f"Opposite faces match poorly across {names}, but are joined; {advice}."
