"""Traced building blocks for kernels on a grid. Lanes run along the last axis.

Lists of corner values, and of modes, are ordered as in `element`, with the last axis changing fastest.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from cellsmith.core.kernels.launch import Count
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.voxels.solver.grid import BOX_NUMBERS, Indexing, Tiling

Summand = TypeVar("Summand", Value, Number, torch.Tensor)
AHEAD = 128  # items that are prefetched; 64 and 256 were slower


def butterflies(values: Sequence[Summand], back: bool = False) -> list[Summand]:
    """Corner values to modes, or by the transpose, mode forces to corner forces."""
    if len(values) == 1:
        return list(values)
    half = len(values) // 2
    pairs = list(zip(butterflies(values[:half], back), butterflies(values[half:], back), strict=True))
    if back:
        return [a - b for a, b in pairs] + [a + b for a, b in pairs]
    return [a + b for a, b in pairs] + [b - a for a, b in pairs]


class Row(NamedTuple):
    """A line of voxels along z."""

    x: Value
    y: Value
    starts: list[Value]  # flat indices of the 2 or 4 lines of nodes around it; the first is also the voxels'


class Box:
    """One program's tile of a grid."""

    def __init__(self, k: Trace, tiling: Tiling[Pointer, Value], tile: Value, indexing: Indexing) -> None:
        self.k = k
        self.tiling = tiling
        self.indexing = indexing
        *bounds, self.joined = (tiling.boxes[BOX_NUMBERS * tile + i] for i in range(BOX_NUMBERS))
        self.x0, self.x1, self.y0, self.y1, self.z0, self.z1 = bounds
        self._length = tiling.nz  # of the present row
        self.size = tiling.planes * tiling.ny * tiling.nz

    def _sides(self, index: Value, count: Value) -> list[Value]:
        """The nodes on both sides of a voxel, which may be the one before the first."""
        low = self.k.where(index < 0, count - 1, index)
        high = self.k.where(index + 1 == count, 0, index + 1)
        return [low, high]

    def _planes(self, x: Value) -> list[Value]:
        if self.indexing.ghosts:
            return [self.k.where(x < 0, self.tiling.planes - 1, x), x + 1]
        return self._sides(x, self.tiling.planes)

    def rows(self, below: int = 0, above: int = 0) -> Iterator[Row]:
        """Loop over the tile's rows, with `below` (0 or 1) more layers before it, and `above` after it."""
        ny, nz = self.tiling.ny, self.tiling.nz
        for x in self.k.range(self.x0 - below, self.x1 + above):
            planes = self._planes(x)
            if self.indexing.dimension == 2:
                yield Row(x, self.y0, [i * nz for i in planes])
                continue
            for y in self._row_numbers(self.y0 - below, self.y1 + above):
                yield Row(x, y, [(i * ny + j) * nz for i in planes for j in self._sides(y, ny)])

    def _row_numbers(self, first: Value, stop: Value) -> Iterator[Value]:
        """On a CPU, the box's first row runs on through those that are `joined` to it."""
        k = self.k
        if k.triton:
            yield from k.range(first, stop)
            return
        for y in k.range(first, stop - self.joined):
            self._length = k.where(y == self.y0, self.joined + 1, 1) * self.tiling.nz
            yield k.where(y > self.y0, y + self.joined, y)

    def runs(self) -> Iterator["Lanes"]:
        """A GPU's box is a single run, so its masks and offsets are made once for all rows."""
        firsts = [self.z0] if self.k.triton else self.k.range(0, self._length, self.k.lanes)
        for z in firsts:
            yield Lanes(self.k, z, self._length)

    def line_masks(self, row: Row, run: "Lanes") -> list[Value]:
        """Which lanes of each of a row's lines of nodes belong to the box."""
        sides = [row.x >= self.x0, row.x + 1 < self.x1]
        if self.indexing.dimension == 3:
            along_y = [row.y >= self.y0, row.y + 1 < self.y1]
            sides = [x & y for x, y in itertools.product(sides, along_y)]
        return [run.inside & side for side in sides]


class Lanes:
    """A run of lanes: those at z, z + 1, ... of any row."""

    def __init__(self, k: Trace, z: Value, nz: Value) -> None:
        self.k = k
        self.z = z
        self.nz = nz
        self.index = z + k.lane
        self._left = (nz - z).to(torch.int32)
        self.inside = k.lane < self._left

    def load(self, field: Pointer, start: Value, shift: int = 0) -> Value:
        """The row at `start`, moved by -1, 0 or 1 along z. Unmoved, it is zero past its end."""
        k = self.k
        index = start + self.index
        if shift == 0:
            return field.load(index, self.inside)
        if k.triton:  # where a gather costs no more than any load
            return field.load(start + self._neighbours(shift))
        if shift > 0:
            inner = field.load(index + 1, k.lane < self._left - 1)
            is_last = k.lane == self._left - 1
            return k.where(is_last, field[start], inner)
        is_first = k.lane == (-self.z).to(torch.int32)
        outer = field[start + (self.nz - 1)]
        return k.where(is_first, outer, field.load(index - 1, self.inside & ~is_first))

    def _neighbours(self, shift: int) -> Value:
        """Each lane's neighbour along z. Lanes past the end get that of the last."""
        where = self.k.where
        z = self.index + shift
        return where(z < 0, self.nz - 1, where(z < self.nz, z, 0))

    def prefetch(self, field: Pointer, starts: Sequence[Value]) -> None:
        """A stencil has more streams than a CPU's prefetcher follows; this halves the time on large grids."""
        for start in starts:
            field.prefetch(start + self.z + AHEAD)

    def store(self, field: Pointer, start: Value, value: Number) -> None:
        field.store(start + self.index, value, self.inside)

    def modes(self, field: Pointer, first: Value, row: Row, size: Value, components: int) -> list[Value]:
        """The modes of this run's elements, for the nodal field [component, size] that begins at `first`."""
        for i in range(components):
            self.prefetch(field, [first + i * size + start for start in row.starts[1::2]])
        corners = list(itertools.product(row.starts, (0, 1)))
        by_component = []
        for i in range(components):
            values = [self.load(field, first + i * size + start, shift) for start, shift in corners]
            by_component.append(butterflies(values))
        return list(itertools.chain.from_iterable(zip(*by_component, strict=True)))


def element_pair(
    run: Lanes, u: Pointer, starts: Sequence[Sequence[Value]], affine: Sequence[Number] | None = None
) -> list[list[Value]]:
    """The modes of the elements below and above each node of a row. `starts` is [component][line]."""

    def nodes(shift: int) -> list[list[Value]]:
        return [[run.load(u, start, shift) for start in lines] for lines in starts]

    return pair_modes(nodes, affine)


def pair_modes(
    nodes: Callable[[int], list[list[Value]]], affine: Sequence[Number] | None
) -> list[list[Value]]:
    """The same, where `nodes(shift)` gives the values [component][line], moved along the row."""
    across = [[butterflies(lines) for lines in nodes(shift)] for shift in (-1, 0, 1)]
    pair = []
    for low, high in itertools.pairwise(across):
        modes = []
        for m in range(len(low[0])):
            modes += [b[m] + a[m] for a, b in zip(low, high, strict=True)]
            modes += [b[m] - a[m] for a, b in zip(low, high, strict=True)]
        if affine is not None:
            modes = [mode + offset for mode, offset in zip(modes, affine, strict=True)]
        pair.append(modes)
    return pair


class Sharing(NamedTuple, Generic[Count]):
    """Of a kernel without tiles: `parts` programs share the `ny` rows of each plane of each slot."""

    planes: Count
    ny: Count
    parts: Count


class PlanePart(NamedTuple):
    """One program's rows of one plane."""

    slot: Value
    x: Value
    y0: Value
    y1: Value


def plane_part(k: Trace, sharing: Sharing[Value]) -> PlanePart:
    planes, ny, parts = sharing
    part = k.program % parts
    return PlanePart(
        slot=k.program // (planes * parts),
        x=k.program // parts % planes,
        y0=ny * part // parts,
        y1=ny * (part + 1) // parts,
    )
