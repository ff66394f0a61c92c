"""What makes a periodic 0/1 cell fit to be made. This is all on the host, with one byte a voxel.

The *core* is the set of places where a ball as wide as the least feature fits inside the solid. A sound cell
is what that ball sweeps as it moves through one connected core, and has no two voxels, solid or void, that
touch only along an edge or at a corner.
"""

import itertools
from collections.abc import Sequence
from functools import reduce

import numpy as np

from cellsmith.voxels.connectivity import find_pieces


class Ball:
    """The voxels of a ball, as offsets. Along an axis where their count is even, its centre is on a node."""

    def __init__(self, diameter: float, spacing: Sequence[float]) -> None:
        self.counts = counts = np.maximum(np.ceil(diameter / np.array(spacing) - 1e-6), 1).astype(int)
        box = np.argwhere(np.ones(counts))
        self.offsets = box[(((box + 0.5) / counts - 0.5) ** 2).sum(1) <= 0.25] - counts // 2

    def cover(self, centres: np.ndarray, sign: int = 1) -> np.ndarray:
        """The union of the balls at `centres`, from lines along the last axis, eight voxels to a byte."""
        lines: dict[tuple, list[int]] = {}
        for *lead, last in (sign * self.offsets).tolist():
            lines.setdefault(tuple(lead), []).append(last)
        line, done, union = np.zeros_like(centres), set[int](), np.zeros(1, np.uint8)
        for _, group in itertools.groupby(
            sorted(lines, key=lambda lead: len(lines[lead])), lambda a: len(lines[a])
        ):
            leads = list(group)
            for shift in set(lines[leads[0]]) - done:  # the lines are nested
                line |= np.roll(centres, shift, -1)
                done.add(shift)
            packed = np.packbits(line, -1)
            for lead in leads:
                union = union | np.roll(packed, lead, tuple(range(len(lead))))
        return np.unpackbits(union, -1, centres.shape[-1]).view(bool)

    def core(self, solid: np.ndarray) -> np.ndarray:
        return ~self.cover(~solid, -1)


def hinges(solid: np.ndarray) -> np.ndarray:
    """The voxels of all 2 x 2 and 2 x 2 x 2 blocks in which two opposite ones differ from all the rest."""
    found = np.zeros_like(solid)
    for size in range(2, solid.ndim + 1):
        for axes in itertools.combinations(range(solid.ndim), size):
            shifts = list(itertools.product((0, 1), repeat=size))
            corners = [np.roll(solid, shift, axes) for shift in shifts]
            alike = reduce(
                np.logical_and,
                (a == b for a, b in zip(corners[: len(shifts) // 2], corners[::-1], strict=False)),
            )
            pairs = sum(corner.view(np.uint8) for corner in corners[: len(shifts) // 2])
            if (blocks := alike & (pairs % 2 == 1)).any():
                for shift in shifts:
                    found |= np.roll(blocks, np.negative(shift), axes)
    return found


def without_hinges(solid: np.ndarray) -> np.ndarray:
    """Fill them in, so that the surface is a manifold."""
    while (found := hinges(solid)).any():
        solid = solid | found
    return solid


def sound(solid: np.ndarray, ball: Ball) -> tuple[np.ndarray, bool]:
    """The largest sound part of a cell, and whether it joins its neighbours in every direction."""
    while True:
        pieces = find_pieces(ball.core(solid))
        if not pieces.count:
            return np.zeros_like(solid), False
        sizes = np.bincount(pieces.labels.ravel())
        directions = {n: len(basis) for n, basis in pieces.periods.items()} or {
            int(1 + sizes[1:].argmax()): 0
        }
        joins, _, main = max((count, sizes[n], n) for n, count in directions.items())
        solid = ball.cover(pieces.labels == main)
        if not (found := hinges(solid)).any():
            return solid, joins == solid.ndim
        solid &= ~found


def cavities(solid: np.ndarray) -> list[int]:
    """The voxel counts of the voids that have no way out. A 2D cell is extruded, so it has none."""
    if solid.ndim == 2:
        return []
    pieces = find_pieces(~solid, faces=True)
    sizes = np.bincount(pieces.labels.ravel()).tolist()
    return sorted((size for n, size in enumerate(sizes) if n and n not in pieces.periods), reverse=True)


def keeps_topology(around: np.ndarray) -> np.ndarray:
    """Whether the Euler number stays if the middle voxel of each block [block, 3, 3(, 3)] flips.

    It does if the corners, edges and faces that it shares with its solid neighbours add up to a point's.
    """
    around, euler = around.copy(), np.zeros(len(around), int)
    around[(slice(None), *[slice(1, 2)] * (around.ndim - 1))] = False
    for part in itertools.product((slice(0, 2), slice(1, 2), slice(1, 3)), repeat=around.ndim - 1):
        euler += (-1) ** part.count(slice(1, 2)) * around[(slice(None), *part)].any(
            tuple(range(1, around.ndim))
        )
    return euler == 1
