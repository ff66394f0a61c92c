"""Traced building blocks for kernels on a grid. Lanes run along the last axis, and indices wrap around.

Lists of corner values, and of modes, are ordered as in `element`, with the last axis changing fastest.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from cellsmith.core.kernels.trace import Pointer, Trace, Value

AHEAD = 128  # items; 64 and 256 were slower


def butterflies(values: Sequence[Any], back: bool = False) -> list[Any]:
    """Corner values to modes, or by the transpose, mode forces to corner forces."""
    if len(values) == 1:
        return list(values)
    half = len(values) // 2
    pairs = list(zip(butterflies(values[:half], back), butterflies(values[half:], back), strict=True))
    if back:
        return [a - b for a, b in pairs] + [a + b for a, b in pairs]
    return [a + b for a, b in pairs] + [b - a for a, b in pairs]


def total(terms: Any) -> Any:
    """A sum that is the number 0 when empty, which then costs nothing."""
    result: Any = 0
    for term in terms:
        result = result + term
    return result


class Row(NamedTuple):
    """A line of voxels along z."""

    x: Value
    y: Value
    starts: list[Value]  # flat indices of the 2 or 4 lines of nodes around it; the first is also the voxels'


class Box:
    """One program's tile of a grid; see `Grid.tiles`."""

    def __init__(
        self, k: Trace, tiles: Pointer, tile: Value, extents: Sequence[Value], dimension: int
    ) -> None:
        self.k, self.dimension = k, dimension
        self.x0, self.x1, self.y0, self.y1, self.z0, self.z1 = (tiles[6 * tile + i] for i in range(6))
        self.planes, self.ny, self.nz = extents
        self.size = self.planes * self.ny * self.nz

    def _sides(self, index: Value, count: Value) -> list[Value]:
        where = self.k.where
        return [where(index < 0, count - 1, index), where(index + 1 == count, 0, index + 1)]

    def rows(self, below: int = 0, above: int = 0) -> Iterator[Row]:
        """Loop over the tile's rows, with `below` (0 or 1) more layers before it, and `above` after it."""
        for x in self.k.range(self.x0 - below, self.x1 + above):
            xs = self._sides(x, self.planes)
            if self.dimension == 2:
                yield Row(x, self.y0, [i * self.nz for i in xs])
                continue
            for y in self.k.range(self.y0 - below, self.y1 + above):
                yield Row(x, y, [(i * self.ny + j) * self.nz for i in xs for j in self._sides(y, self.ny)])

    def runs(self) -> Iterator["Run"]:
        """A GPU's box is a single run, so its masks and offsets are made once for all rows."""
        for z in [self.z0] if self.k.triton else self.k.range(self.z0, self.z1, self.k.lanes):
            yield Run(self.k, z, self.nz)


class Run:
    """The lanes at z, z + 1, ... of any row."""

    def __init__(self, k: Trace, z: Value, nz: Value) -> None:
        self.k, self.z, self.nz = k, z, nz
        self.index = z + k.lane
        self._left = (nz - z).to(torch.int32)
        self.inside = k.lane < self._left

    def load(self, field: Pointer, start: Value, shift: int = 0) -> Value:
        """The row at `start`, moved by -1, 0 or 1 along z. Unmoved, it is zero past its end."""
        k, index = self.k, start + self.index
        if shift == 0:
            return field.load(index, self.inside)
        if k.triton:  # where a gather costs no more than any load
            return field.load(start + self._wrapped(shift))
        if shift > 0:
            inner = field.load(index + 1, k.lane < self._left - 1)
            return k.where(k.lane == self._left - 1, field[start], inner)
        wraps = k.lane == (-self.z).to(torch.int32)
        return k.where(wraps, field[start + self.nz - 1], field.load(index - 1, self.inside & ~wraps))

    def _wrapped(self, shift: int) -> Value:
        """Each lane's neighbour along z. Lanes past the end get the row's first item."""
        z = self.index + shift
        return self.k.where(z < 0, self.nz - 1, self.k.where(z < self.nz, z, 0))

    def prefetch(self, field: Pointer, starts: Sequence[Value]) -> None:
        """A stencil has more streams than a CPU's prefetcher follows; this halves the time on large grids."""
        for start in starts:
            field.prefetch(start + self.z + AHEAD)

    def store(self, field: Pointer, start: Value, value: Value) -> None:
        field.store(start + self.index, value, self.inside)

    def modes(self, field: Pointer, first: Value, row: Row, size: Value, components: int) -> list[Any]:
        """The modes of this run's elements, for the nodal field [component, size] that begins at `first`."""
        self.prefetch(
            field, [first + i * size + start for i in range(components) for start in row.starts[1::2]]
        )
        corners = [(start, shift) for start in row.starts for shift in (0, 1)]
        each = [
            butterflies([self.load(field, first + i * size + start, shift) for start, shift in corners])
            for i in range(components)
        ]
        return [modes[m] for m in range(len(corners)) for modes in each]
