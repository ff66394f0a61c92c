"""Walks all pairs within a long reach, in time linear in atoms, and stores none of them.

In a small structure a lane is one image of a partner, so what belongs to the two atoms is worked out once.
In a larger one a lane is one partner, from the stretch of a column that the sphere cuts.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.matrices import array, load_matrix, scaled
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.batch import COINCIDENT, Membership
from cellsmith.potentials.dispersion.columns import Layouts, SortedAtoms, bin_row, load_axes

SMALL_STRUCTURE = 64  # atoms, at most. Both walks then take about as long
TINY_SQUARE = 1e-6  # A^2, which keeps a quotient finite on a column's own axis


class Separations(NamedTuple):
    """From an atom to a partner in each lane. Where none is within reach, `square` is that of the reach."""

    vector: np.ndarray
    square: Value


class Partners(NamedTuple):
    """One sorted row or a lane of them, with the walk over its images."""

    row: Value
    exists: Value | None
    images: Iterable[Separations]


def _box(
    k: Trace, ranges: list[tuple[Value, Value]], dtype: torch.dtype
) -> Iterator[tuple[np.ndarray, Value]]:
    """Walk the whole numbers of three ranges, ends included, a triple a lane. Yield them as floats."""
    counts = [k.maximum(last - first + 1, 0.0).to(dtype) for first, last in ranges]
    corner = array(first.to(dtype) for first, _ in ranges)
    _, across, along = counts
    total = counts[0] * across * along
    for start in k.range(0, total.to(torch.int64), k.lanes):
        number = k.lane.to(dtype) + start.to(dtype)
        line = k.floor((number + 0.5) * (1 / along))
        plane = k.floor((number + 0.5) * (1 / (along * across)))
        yield array([plane, line - plane * across, number - line * along]) + corner, number < total


class PairWalk:
    """The partners of the atom in a program's sorted row, images included, and the atom itself left out."""

    def __init__(
        self,
        k: Trace,
        atoms: SortedAtoms[Pointer, Value],
        layouts: Layouts[Pointer],
        members: Membership[Pointer],
        reach: Value,
    ) -> None:
        slot = members.slot[k.program]
        self._k = k
        self._atoms = atoms
        self._dtype = atoms.positions.dtype
        self._start = members.start[slot]
        self._size = members.size[slot]
        self._axes = load_axes(layouts, slot)
        self._lattice = load_matrix(layouts.lattices, slot)
        self._inverse = matrices.inverse(self._lattice)
        self._reach = reach
        self._periods = array(self._reach * k.sqrt(column @ column) for column in self._inverse.T)
        self._here = self._position(k.program, None)

    def partners(self) -> Iterator[Partners]:
        small = self._size <= SMALL_STRUCTURE
        with self._k.when(small):
            for row in self._k.range(self._start, self._start + self._size):
                yield Partners(row, None, self._images(row))
        with self._k.when(~small):
            for offset, first, stop in self._runs():
                for row, exists in span(self._k, first, stop - first):
                    only_image = self._separations(self._position(row, exists) + offset, exists)
                    yield Partners(row, exists, [only_image])

    def _position(self, row: Value, exists: Value | None) -> np.ndarray:
        return array(self._atoms.positions.load(axis * self._atoms.rows + row, exists) for axis in range(3))

    def _separations(self, vector: np.ndarray, exists: Value) -> Separations:
        square = vector @ vector
        limit = (self._reach**2).to(self._dtype)
        within = exists & (square < limit) & (square > (COINCIDENT / 2) ** 2)
        return Separations(vector, self._k.where(within, square, limit))

    def _images(self, row: Value) -> Iterator[Separations]:
        """Those in the box of cells around the sphere."""
        k = self._k
        apart = self._position(row, None) - self._here
        fractions = apart @ self._inverse
        ranges = [
            (-k.floor(reach + f), k.floor(reach - f))
            for reach, f in zip(self._periods, fractions, strict=True)
        ]
        lattice = array(item.to(self._dtype) for item in self._lattice.flat).reshape(3, 3)
        for cell, exists in _box(k, ranges, self._dtype):
            vector = array(sum(cell * column, part) for part, column in zip(apart, lattice.T, strict=True))
            yield self._separations(vector, exists)

    def _stretches(self) -> Iterator[tuple[np.ndarray, Value, Value]]:
        """A lane is an image of a column. Yield its shift, and the sorted rows that the sphere cuts."""
        k = self._k
        x_axis, y_axis, z_axis = self._axes
        centre = self._here @ self._inverse
        z_square = self._lattice[2] @ self._lattice[2]
        # The other two vectors, as periods along the columns and a part across them.
        slants = scaled(self._lattice[:2] @ self._lattice[2], 1 / z_square)
        a, b = self._lattice[:2] - np.outer(slants, self._lattice[2])
        slack = 0.5 * (abs(slants[0]) * x_axis.width + abs(slants[1]) * y_axis.width)
        ranges = [
            x_axis.slices(k, centre[0], self._periods[0]),
            y_axis.slices(k, centre[1], self._periods[1]),
            z_axis.images(k, centre[2], self._periods[2]),
        ]
        for (x_slice, y_slice, z_image), exists in _box(k, ranges, torch.float64):
            x_image, x, x_centre = x_axis.locate(k, x_slice)
            y_image, y, y_centre = y_axis.locate(k, y_slice)
            offsets = array([x_centre, y_centre]) - centre[:2]
            across = scaled(a, offsets[0]) + scaled(b, offsets[1])
            square = across @ across
            ahead = square - 0.5 * (abs(across @ a) * x_axis.width + abs(across @ b) * y_axis.width)
            gap_square = k.maximum(ahead, 0.0) ** 2 / (square + TINY_SQUARE)  # no atom of it is nearer
            half = k.sqrt(k.maximum(self._reach**2 - gap_square, 0.0) * (1 / z_square)) + slack
            middle = centre[2] - z_image - offsets @ slants
            cut = exists & (gap_square < self._reach**2) & z_axis.touches(middle, half)
            bounds = z_axis.bin(k, middle - half), z_axis.bin(k, middle + half) + 1
            first, stop = (
                self._atoms.firsts.load(bin_row(self._axes, self._start, x, y, z), cut) for z in bounds
            )
            yield array([x_image, y_image, z_image]), first, stop

    def _runs(self) -> Iterator[tuple[np.ndarray, Value, Value]]:
        """The stretches that hold atoms, one at a time: what to add to their positions, and their rows."""
        k = self._k
        queue = self._atoms.queued_rows
        vectors = self._atoms.queued_vectors
        places = [(3 * k.program + field) * k.lanes for field in range(3)]
        for shift, first, stop in self._stretches():
            filled = stop > first
            k.compress(queue, places[0], first, filled)
            k.compress(queue, places[1], stop, filled)
            for axis, component in enumerate(shift @ self._lattice - self._here):
                k.compress(vectors, places[axis], component, filled)
            k.barrier()
            for n in k.range(0, k.sum(filled.to(torch.int32))):
                offset = array(vectors[place + n] for place in places)
                yield offset, queue[places[0] + n], queue[places[1] + n]
            k.barrier()
