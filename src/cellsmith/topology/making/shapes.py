"""What makes a periodic 0/1 cell fit to be made. This is all on the host, with one byte a voxel.

The *core* is the set of places where a ball as wide as the least feature fits inside the solid. A sound cell
is what that ball sweeps as it moves through one connected core, and has no two voxels, solid or void, that
touch only along an edge or at a corner.
"""

import itertools
from collections.abc import Sequence
from functools import reduce

import numpy as np

from cellsmith.voxels.connectivity import Pieces, find_pieces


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

    def fullness(self, solid: np.ndarray) -> np.ndarray:
        """The number of solid voxels in the box around the ball at each place, in a signed type."""
        total = solid.astype(np.min_scalar_type(-1 - int(self.counts.prod())))
        for axis, count in enumerate(self.counts.tolist()):
            total = reduce(np.add, (np.roll(total, count // 2 - step, axis) for step in range(count)))
        return total


def hinges(solid: np.ndarray) -> np.ndarray:
    """The voxels of all 2 x 2 and 2 x 2 x 2 blocks in which two opposite ones differ from all the rest."""
    leading = tuple(range(solid.ndim - 1))
    # Eight voxels to a byte. Bytes cannot roll along the last axis, so there is a copy for each shift.
    packed = [np.packbits(solid, -1), np.packbits(np.roll(solid, 1, -1), -1)]
    found = [np.zeros_like(bits) for bits in packed]
    for extent in itertools.product((1, 2), repeat=solid.ndim):
        if extent.count(2) < 2:
            continue
        shifts = list(itertools.product(*map(range, extent)))
        corners = [np.roll(packed[shift[-1]], shift[:-1], leading) for shift in shifts]
        half = corners[: len(corners) // 2]
        unlike = reduce(np.bitwise_or, (a ^ b for a, b in zip(half, corners[::-1], strict=False)))
        blocks = reduce(np.bitwise_xor, half) & ~unlike
        if blocks.any():
            for shift in shifts:
                found[shift[-1]] |= np.roll(blocks, np.negative(shift[:-1]), leading)
    unshifted, shifted = (np.unpackbits(bits, -1, solid.shape[-1]).view(bool) for bits in found)
    return unshifted | np.roll(shifted, -1, -1)


def without_hinges(solid: np.ndarray) -> np.ndarray:
    """Fill them in, so that the surface is a manifold."""
    while (found := hinges(solid)).any():
        solid = solid | found
    return solid


def _main_piece(pieces: Pieces) -> int:
    """The largest of those that run on in the most directions."""
    directions = np.zeros(pieces.count + 1, int)
    directions[list(pieces.periods)] = [len(basis) for basis in pieces.periods.values()]
    rivals = 1 + np.flatnonzero(directions[1:] == directions.max())
    return int(rivals[0] if len(rivals) == 1 else rivals[pieces.sizes()[rivals].argmax()])


def sound(solid: np.ndarray, ball: Ball) -> tuple[np.ndarray, bool]:
    """The largest sound part of a cell, and whether it joins its neighbours in every direction."""
    while True:
        core = ball.core(solid)
        pieces = find_pieces(core)
        if not pieces.count:
            return np.zeros_like(solid), False
        main = _main_piece(pieces)
        joins = len(pieces.periods.get(main, ()))
        solid = ball.cover(core if pieces.count == 1 else pieces.voxels([main]))
        if not (found := hinges(solid)).any():
            return solid, joins == solid.ndim
        solid &= ~found


def cavities(solid: np.ndarray) -> list[int]:
    """The voxel counts of the voids that have no way out. A 2D cell is extruded, so it has none."""
    if solid.ndim == 2:
        return []
    pieces = find_pieces(~solid, faces=True)
    if pieces.count == len(pieces.periods):
        return []
    sizes = pieces.sizes().tolist()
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
