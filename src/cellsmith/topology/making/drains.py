"""Opens sealed cavities by straight channels along the axes.

A channel runs through the whole cell, so it always leads out of a tiled block, and gives each cavity on its
way a vent as well as a drain. Of the lines through a cavity, the one that costs the least solid is taken.
That line crosses walls squarely and keeps clear of the members along it.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from cellsmith.topology.making.shapes import sealed_pieces
from cellsmith.topology.making.wedge import least_image
from cellsmith.topology.problem.group import SymmetryGroup
from cellsmith.voxels.connectivity import find_pieces
from cellsmith.voxels.geometry.level_set import LevelSet
from cellsmith.voxels.geometry.levels import ramp
from cellsmith.voxels.labels import look_up

CLEARANCE = 1.0  # in radii: the standard deviation of the weight with which solid near a channel counts


class _Lines(NamedTuple):
    """Those along one axis, through the voxels' low corners, where the mirrors lie."""

    axis: int
    costs: np.ndarray  # with one entry along the axis

    def distances(self, part: LevelSet, line: int) -> np.ndarray:
        """Of the voxels' centres from the line with this flat index."""
        corner = np.unravel_index(line, self.costs.shape)
        offsets = [
            ((np.arange(count) + 0.5 - start + count / 2) % count - count / 2) * edge
            for count, start, edge in zip(part.shape, corner, part.spacing, strict=True)
        ]
        offsets[self.axis] = np.zeros(1)
        return np.sqrt(sum(np.square(along, dtype=np.float32) for along in np.ix_(*offsets)))


def _lines(part: LevelSet, axis: int, radius: float, group: SymmetryGroup) -> _Lines:
    crossed = ramp(-part.values / max(part.spacing)).sum(axis, keepdims=True) * part.spacing[axis]
    costs = ndimage.gaussian_filter(crossed, CLEARANCE * radius / np.array(part.spacing), mode="wrap")
    for across in set(range(crossed.ndim)) - {axis}:
        costs = (costs + np.roll(costs, 1, across)) / 2
        if across in group.mirrors:  # a line off the mirror has an image
            count = part.shape[across]
            np.moveaxis(costs, across, 0)[2 * np.arange(count) % count != 0] *= 2
    return _Lines(axis, costs)


def channels(part: LevelSet, radius: float, least_voxels: float, group: SymmetryGroup) -> np.ndarray | None:
    """The signed distance from channels through all cavities of at least this size, if there are any.

    The part's values must be distances.
    """
    voids = find_pieces(~part.solid, faces=True)
    sizes = voids.sizes()
    sealed = {piece for piece in sealed_pieces(voids) if sizes[piece] >= least_voxels}
    if not sealed:
        return None
    found = np.full(part.shape, np.inf, np.float32)
    labels = look_up(voids.piece_of, voids.parts)
    families = [_lines(part, axis, radius, group) for axis in range(len(part.shape))]
    while sealed:
        cavity = labels == max(sorted(sealed), key=sizes.__getitem__)
        # The channel should meet the cavity with its whole width, if there is room.
        middle = cavity & (part.values >= min(radius, part.values[cavity].max()))
        costs = [np.where(middle.any(lines.axis, keepdims=True), lines.costs, np.inf) for lines in families]
        axis = int(np.argmin([along.min() for along in costs]))
        distances = np.broadcast_to(families[axis].distances(part, int(costs[axis].argmin())), part.shape)
        found = np.minimum(found, least_image(distances - radius, group))
        sealed -= set(np.unique(labels[found < 0]).tolist())
    return found
