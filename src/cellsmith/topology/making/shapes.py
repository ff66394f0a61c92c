"""What makes a periodic 0/1 cell fit to be made. This is all on the host, with one byte a voxel.

The *core* is the solid's erosion: the places where a ball as wide as the least feature fits inside it. A
manufacturable cell is what that ball sweeps as it moves through one connected core, and has no *hinges*: no
two voxels, solid or void, that touch only along an edge or at a corner.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from cellsmith.voxels.connectivity import Pieces, find_pieces

ROUNDING = 1e-6  # of a voxel, by which a diameter may pass a whole number and not take one more


class Part(NamedTuple):
    solid: np.ndarray
    joined: bool  # to its neighbours, in every direction


class Ball:
    """The voxels of a ball, as offsets, and their `counts` along each axis."""

    def __init__(self, diameter: float, spacing: Sequence[float]) -> None:
        self.counts = np.maximum(np.ceil(diameter / np.array(spacing) - ROUNDING), 1).astype(int)
        box = np.argwhere(np.ones(self.counts))
        from_centre = (box + 0.5) / self.counts - 0.5  # in diameters
        self.offsets = box[(from_centre**2).sum(1) <= 0.25] - self.counts // 2

    @property
    def on_nodes(self) -> list[bool]:
        """Along each axis, whether its centre is on a node, and not in a voxel."""
        return (self.counts % 2 == 0).tolist()

    def cover(self, centres: np.ndarray) -> np.ndarray:
        """The union of the balls at `centres`."""
        return _dilated(centres, self.offsets)

    def core(self, solid: np.ndarray) -> np.ndarray:
        return ~_dilated(~solid, -self.offsets)

    def fullness(self, solid: np.ndarray) -> np.ndarray:
        """The number of solid voxels in the box around the ball at each place, in a signed type."""
        total = solid.astype(np.min_scalar_type(-1 - int(self.counts.prod())))
        for axis, count in enumerate(self.counts.tolist()):
            total = reduce(np.add, (np.roll(total, count // 2 - step, axis) for step in range(count)))
        return total


def _dilated(mask: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The union of the mask's shifts by a ball's offsets.

    The ball is a bundle of lines along the last axis, and a longer line holds the shifts of a shorter one. So
    the mask is smeared ever further along that axis, and moved to each line's place, eight voxels to a byte.
    """
    lines: dict[tuple[int, ...], set[int]] = defaultdict(set)
    for *place, shift in offsets.tolist():
        lines[tuple(place)].add(shift)
    leading = tuple(range(mask.ndim - 1))
    smeared = np.zeros_like(mask)
    done: set[int] = set()
    union = packed = np.zeros(1, np.uint8)
    for place, shifts in sorted(lines.items(), key=lambda line: len(line[1])):
        if shifts != done:
            for shift in shifts - done:
                smeared |= np.roll(mask, shift, -1)
            done = shifts
            packed = np.packbits(smeared, -1)
        union = union | np.roll(packed, place, leading)
    return np.unpackbits(union, -1, mask.shape[-1]).view(bool)


def hinges(solid: np.ndarray) -> np.ndarray:
    """The voxels of all 2 x 2 and 2 x 2 x 2 blocks in which two opposite ones differ from all the rest."""
    leading = tuple(range(solid.ndim - 1))
    # Eight voxels to a byte. Bytes cannot roll along the last axis, so there is a copy for each shift.
    packed = [np.packbits(solid, -1), np.packbits(np.roll(solid, 1, -1), -1)]
    found = [np.zeros_like(bits) for bits in packed]
    for extent in itertools.product((1, 2), repeat=solid.ndim):
        if extent.count(2) < 2:
            continue
        shifts = list(np.ndindex(extent))
        corners = [np.roll(packed[shift[-1]], shift[:-1], leading) for shift in shifts]
        half = corners[: len(corners) // 2]
        opposites = corners[::-1]
        unlike = reduce(np.bitwise_or, (a ^ b for a, b in zip(half, opposites, strict=False)))
        blocks = reduce(np.bitwise_xor, half) & ~unlike
        if blocks.any():
            for shift in shifts:
                found[shift[-1]] |= np.roll(blocks, np.negative(shift[:-1]), leading)
    unshifted, shifted = (np.unpackbits(bits, -1, solid.shape[-1]).view(bool) for bits in found)
    return unshifted | np.roll(shifted, -1, -1)


def without_hinges(solid: np.ndarray) -> np.ndarray:
    """Fill them in, so that the surface is a manifold."""
    while True:
        found = hinges(solid)
        if not found.any():
            return solid
        solid = solid | found


def main_piece(pieces: Pieces) -> int:
    """The largest of those that run on in the most directions."""
    directions = np.zeros(pieces.count + 1, int)
    directions[list(pieces.periods)] = [len(basis) for basis in pieces.periods.values()]
    rivals = 1 + np.flatnonzero(directions[1:] == directions.max())
    if len(rivals) == 1:
        return int(rivals[0])
    return int(rivals[pieces.sizes()[rivals].argmax()])


def is_joined(solids: Pieces) -> bool:
    """Whether there is one piece, which runs on in every direction."""
    return solids.count == 1 and len(solids.periods.get(1, ())) == solids.parts.ndim


def sealed_pieces(voids: Pieces) -> list[int]:
    """Those that have no way out of the tiled cells."""
    return [piece for piece in range(1, voids.count + 1) if piece not in voids.periods]


def manufacturable(solid: np.ndarray, ball: Ball) -> Part:
    """The largest part of a cell that is."""
    while True:
        core = ball.core(solid)
        pieces = find_pieces(core)
        if not pieces.count:
            return Part(np.zeros_like(solid), joined=False)
        main = main_piece(pieces)
        solid = ball.cover(core if pieces.count == 1 else pieces.voxels([main]))
        found = hinges(solid)
        if not found.any():
            return Part(solid, joined=len(pieces.periods.get(main, ())) == solid.ndim)
        solid &= ~found


def cavities(solid: np.ndarray) -> list[int]:
    """The voxel counts of the voids that have no way out. A 2D cell is extruded, so it has none."""
    if solid.ndim == 2:
        return []
    pieces = find_pieces(~solid, faces=True)
    sealed = sealed_pieces(pieces)
    if not sealed:
        return []
    return sorted(pieces.sizes()[sealed].tolist(), reverse=True)


def keeps_topology(around: np.ndarray) -> np.ndarray:
    """Whether the Euler number stays if the middle voxel of each block [block, 3, 3(, 3)] flips.

    It does if the corners, edges and faces that it shares with its solid neighbours add up to a point's.
    """
    dimension = around.ndim - 1
    axes = tuple(range(1, around.ndim))
    middle = slice(1, 2)
    neighbours = around.copy()
    neighbours[:, *[middle] * dimension] = False
    euler = np.zeros(len(around), int)
    for sharers in itertools.product((slice(0, 2), middle, slice(1, 3)), repeat=dimension):
        shared = neighbours[:, *sharers].any(axes)
        euler[shared] += (-1) ** sharers.count(middle)
    return euler == 1
