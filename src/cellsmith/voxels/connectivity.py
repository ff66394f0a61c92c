"""The connected pieces of a cell, and the directions in which they run on from cell to cell."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

import cc3d
import numpy as np

from cellsmith.voxels.boundary import MIRROR, PERIODIC, Boundary
from cellsmith.voxels.labels import CACHED_VOXELS, look_up, plane_runs
from cellsmith.voxels.physics.physics import Physics

# A shift by whole cells is one integer, with a signed digit of this base for each axis, so that shifts add
# as numbers do. A piece would have to wind through half as many cells to overflow a digit.
SHIFT_BASE = 1 << 20
FACE_NEIGHBOURS: dict[int, Literal[4, 6]] = {2: 4, 3: 6}
NODE_NEIGHBOURS: dict[int, Literal[8, 26]] = {2: 8, 3: 26}
VOXELS_A_PART = 4  # at least, in a run whose parts are counted: the counts then cost less than the run
DEPENDENT = 1e-9  # singular values below this share belong to rows that repeat others
ROUNDING = 1e-12  # of a projector's entries
Links = dict[int, list[tuple[int, int]]]  # for a part: each part that it touches, and that one's shift


@dataclass(frozen=True)
class Pieces:
    """A part is connected inside the cell. A piece is the parts that join across the cell's boundary."""

    parts: np.ndarray  # 1, 2, ... in the solid, and 0 outside it
    piece_of: np.ndarray  # for each part: 1, 2, ..., and 0 for the outside
    count: int
    periods: dict[int, np.ndarray]  # for pieces that reach their own copies: independent shifts, in cells

    def voxels(self, pieces: Collection[int]) -> np.ndarray:
        """A mask of these pieces."""
        return look_up(np.isin(self.piece_of, list(pieces)), self.parts)

    def floating(self) -> np.ndarray:
        """A mask of the islands: the pieces that do not reach their own copies."""
        return look_up(~np.isin(self.piece_of, [0, *self.periods]), self.parts)

    def sizes(self) -> np.ndarray:
        """The number of voxels outside the solid, and then in each piece."""
        sizes = part_sizes(self.parts, len(self.piece_of) - 1)
        return np.bincount(self.piece_of, sizes).astype(int)


def find_parts(solid: np.ndarray, faces: bool) -> tuple[np.ndarray, int]:
    """Number what is connected in a block that does not repeat, and count it."""
    neighbours = (FACE_NEIGHBOURS if faces else NODE_NEIGHBOURS)[solid.ndim]
    # As bytes: cc3d 4.1's route for booleans is no faster, and runs out of labels on some odd shapes.
    return cc3d.connected_components(solid.view(np.uint8), connectivity=neighbours, return_N=True)


def part_sizes(parts: np.ndarray, count: int) -> np.ndarray:
    """The number of voxels outside the solid, and then in each part."""
    sizes = np.zeros(count + 1, int)
    for run in plane_runs(slice(0, len(parts)), parts.shape, max(CACHED_VOXELS, VOXELS_A_PART * count)):
        sizes += np.bincount(parts[run].ravel().astype(np.intp), minlength=count + 1)
    return sizes


def _beyond(parts: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The layer past the far face along an axis, with a rim one voxel wide, and the shifts of its cells."""
    indices = [np.arange(-1, count + 1) for count in parts.shape]
    indices[axis] = np.array([parts.shape[axis]])
    images = []
    shifts = []
    for direction, (index, count) in enumerate(zip(indices, parts.shape, strict=True)):
        images.append(index % count)
        shifts.append(index // count * SHIFT_BASE**direction)
    layer = parts[np.ix_(*images)]
    return layer.squeeze(axis), np.reshape(sum(np.ix_(*shifts)), layer.shape).squeeze(axis)


def _joints(parts: np.ndarray, axis: int, faces: bool) -> Iterator[tuple[int, int, int]]:
    """Parts that touch across the cell's far face along an axis, and the shift of the second one's cell."""
    near = np.moveaxis(parts, axis, 0)[-1].copy()
    beyond, shifts = _beyond(parts, axis)
    places = np.ravel_multi_index(np.nonzero(near), beyond.shape)
    here = near[near > 0]
    found = []
    offsets = (1,) if faces else (0, 1, 2)  # in the layer with its rim, where 1 is straight across
    for step in itertools.product(offsets, repeat=near.ndim):
        reached = places + np.ravel_multi_index(step, beyond.shape)
        there = beyond.take(reached)
        joints = np.stack([here, there, shifts.take(reached)], dtype=np.int64).compress(there > 0, 1)
        found.append(_without_repeats(joints))
    joints = np.concatenate(found, 1)
    return zip(*_without_repeats(joints[:, np.lexsort(joints)]).tolist(), strict=True)


def _without_repeats(columns: np.ndarray) -> np.ndarray:
    """Drop each column that equals the one before it."""
    new = np.ones(columns.shape[1], bool)
    new[1:] = (columns[:, 1:] != columns[:, :-1]).any(0)
    return columns.compress(new, 1)


def _lay_out(first: int, links: Links) -> tuple[list[int], set[int]]:
    """Follow a piece through the tiled space. Return its parts, and the shifts by which it meets itself."""
    cell = {first: 0}
    members = [first]
    loops = set()
    for part in members:
        for other, shift in links[part]:
            if other not in cell:
                cell[other] = cell[part] + shift
                members.append(other)
            loops.add(cell[part] + shift - cell[other])
    return members, loops - {0}


def _basis(loops: set[int], dimension: int) -> np.ndarray:
    """The shortest independent shifts [shift, axis]."""
    half = SHIFT_BASE // 2
    units = SHIFT_BASE ** np.arange(dimension)
    unsigned = np.array(sorted(loops))[:, None] + half * units.sum()  # no digit is negative
    shifts = unsigned // units % SHIFT_BASE - half
    basis: list[np.ndarray] = []
    for shift in shifts[np.abs(shifts).sum(1).argsort(kind="stable")]:
        if len(basis) < dimension and np.linalg.matrix_rank([*basis, shift]) > len(basis):
            basis.append(shift)
    return np.array(basis)


def _mirrored_pieces(parts: np.ndarray, count: int) -> Pieces:
    """A part meets only its own reflections. It runs on along each axis whose two faces it touches."""
    axes = defaultdict(list)
    for axis in range(parts.ndim):
        planes = np.moveaxis(parts, axis, 0)
        for part in np.setdiff1d(np.intersect1d(planes[0], planes[-1]), 0).tolist():
            axes[part].append(axis)
    shifts = 2 * np.eye(parts.ndim, dtype=int)
    return Pieces(parts, np.arange(count + 1), count, {part: shifts[along] for part, along in axes.items()})


def find_pieces(solid: np.ndarray, faces: bool = False, boundary: Boundary = PERIODIC) -> Pieces:
    """Voxels are joined by `faces` only or, as finite elements are, by any shared node."""
    parts, count = find_parts(solid, faces)
    if boundary == MIRROR:
        return _mirrored_pieces(parts, count)
    links: Links = defaultdict(list)
    for axis in range(solid.ndim):
        for part, other, shift in _joints(parts, axis, faces):
            links[part].append((other, shift))
            links[other].append((part, -shift))
    roots: dict[int, int] = {}
    periods = {}
    for first in sorted(links):
        if first not in roots:
            members, loops = _lay_out(first, links)
            roots.update(dict.fromkeys(members, first))
            if loops:
                periods[first] = _basis(loops, solid.ndim)
    root_of = np.arange(count + 1)
    root_of[list(roots)] = list(roots.values())
    is_root = root_of == np.arange(count + 1)
    piece_of = np.cumsum(is_root)[root_of] - 1
    by_piece = {int(piece_of[first]): basis for first, basis in periods.items()}
    return Pieces(parts, piece_of, int(piece_of.max()), by_piece)


def resisted(physics: Physics, periods: list[np.ndarray], lengths: np.ndarray) -> np.ndarray:
    """The projector on the loads that some piece resists, for a cell with these edge lengths.

    A piece with the periods t follows the strain E by a rigid rotation if t . E t' = 0 for all of them, and
    carries no flux if t . gradient = 0.
    """
    unit_loads = physics.unit_loads
    rows = [np.zeros(physics.cases)]
    distinct = {basis.tobytes(): basis for basis in periods}
    for basis in distinct.values():
        along = np.linalg.qr((basis * lengths).T)[0].T
        components = physics.constrained_components(along)
        rows += list(np.einsum("si,via,ta->stv", components, unit_loads, along).reshape(-1, physics.cases))
    projector = np.linalg.pinv(rows, DEPENDENT) @ rows
    return np.where(abs(projector) < ROUNDING, 0, projector)
