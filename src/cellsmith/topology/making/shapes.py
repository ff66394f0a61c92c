"""The pieces of a periodic image of solid and void, and its *hinges*: two voxels of one kind that touch only
along an edge or at a corner. This is all on the host, with one byte a voxel."""

import itertools
from functools import reduce

import numpy as np

from cellsmith.voxels.connectivity import Pieces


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
