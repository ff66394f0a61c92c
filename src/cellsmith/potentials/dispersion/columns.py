"""Walks all pairs within a long reach, in time linear in atoms, and stores none of them.

In a small structure a lane is one image of a partner, so what belongs to the two atoms is worked out once.
A larger one is cut into columns along its longest side, and sorted along each. A lane is then one partner,
from the stretch of a column that the sphere cuts. The columns cover only where atoms are, not the vacuum.
"""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import numpy as np
import torch

from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, Count, blocks, kernel
from cellsmith.core.kernels.matrices import array, load_matrix, load_vector, scaled
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.batch import COINCIDENT, Batch, Membership

SMALL_STRUCTURE = 64  # atoms, at most
COLUMN_ATOMS = 60  # in a cube as wide as a column. Narrower ones fit the sphere better, but are more to find
THINNEST = 3.0  # A, which a sheet counts as when its density is estimated
MARGIN = 1e-6  # periods around the atoms, so that a flat structure has bins


class Layouts(NamedTuple, Generic[Array]):
    """How each slot is cut. Fractions count from its first atom, and lie within half a period of it."""

    lattices: Array  # [slots, 3, 3], with the columns' axis last
    lows: Array  # [slots, 3]: the fraction at which the bins begin
    widths: Array  # [slots, 3]: of a bin, as a fraction
    counts: Array  # [slots, 3]. A structure has no more bins than atoms, so a bin is numbered as a row is


class SortedAtoms(NamedTuple, Generic[Array, Count]):
    """A structure keeps its range of rows."""

    order: Array  # the batch's row for each sorted one
    positions: Array  # [3, rows], wrapped
    firsts: Array  # [rows + 1]: the first sorted row of each bin
    rows: Count


class Separations(NamedTuple):
    """From an atom to a partner in each lane. Where none is within reach, `square` is that of the reach."""

    vector: np.ndarray
    square: Value
    within: Value


class Partners(NamedTuple):
    """One sorted row or a lane of them, with the walk over its images."""

    row: Value
    exists: Value | None
    images: Iterator[Separations]


def _fractions(
    k: Trace, positions: Pointer, atom: Value, exists: Value, first: Value, lattice: np.ndarray
) -> np.ndarray:
    apart = load_vector(positions, atom, exists) - load_vector(positions, first)
    return array(f - k.floor(f + 0.5) for f in apart @ matrices.inverse(lattice))


def _longest_last(k: Trace, lengths: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Rotate an array's rows."""
    first = (lengths[0] > lengths[1]) & (lengths[0] > lengths[2])
    second = lengths[1] > lengths[2]
    choices = zip(np.roll(items, -1, 0).flat, np.roll(items, 1, 0).flat, items.flat, strict=True)
    return array(k.where(first, a, k.where(second, b, c)) for a, b, c in choices).reshape(items.shape)


def _bin_counts(k: Trace, lengths: np.ndarray, size: Value) -> np.ndarray:
    atoms = size.to(torch.float64)
    x, y, z = (length + THINNEST for length in lengths)
    width = k.exp(k.log(COLUMN_ATOMS * x * y * z / atoms) / 3)
    across = [
        k.floor(k.minimum(k.maximum(length / width + 0.5, 1.0), k.sqrt(atoms))) for length in lengths[:2]
    ]
    return array([*across, k.floor(atoms / (across[0] * across[1]))])


@kernel
def _lay_out(
    k: Trace, layouts: Layouts[Pointer], positions: Pointer, lattices: Pointer, members: Membership[Pointer]
) -> None:
    slot = k.program
    with k.when(members.active[slot]):
        start = members.start[slot]
        lattice = load_matrix(lattices, slot)
        least = [k.variable(0, torch.float64, wide=True) for _ in range(3)]
        most = [k.variable(0, torch.float64, wide=True) for _ in range(3)]
        for atom, exists in span(k, start, members.size[slot]):
            for axis, fraction in enumerate(_fractions(k, positions, atom, exists, start, lattice)):
                least[axis].set(k.where(exists, k.minimum(least[axis], fraction), least[axis]))
                most[axis].set(k.where(exists, k.maximum(most[axis], fraction), most[axis]))
        lows = array(-k.max(-fraction) - MARGIN for fraction in least)
        extents = array(k.max(fraction) + MARGIN for fraction in most) - lows
        lengths = extents * array(k.sqrt(row @ row) for row in lattice)
        counts = _bin_counts(k, _longest_last(k, lengths, lengths), members.size[slot])
        matrices.store(layouts.lattices, slot, _longest_last(k, lengths, lattice))
        matrices.store(layouts.lows, slot, _longest_last(k, lengths, lows))
        matrices.store(layouts.widths, slot, _longest_last(k, lengths, extents) / counts)
        matrices.store(layouts.counts, slot, counts)


class _Axis(NamedTuple):
    """Of a structure's bins."""

    low: Value
    width: Value
    count: Value  # type: ignore[assignment]

    def bin(self, k: Trace, fraction: Value) -> Value:
        number = k.floor((fraction - self.low) * (1 / self.width))
        return k.minimum(k.maximum(number, 0.0), self.count - 1).to(torch.int64)

    def stretches(self, k: Trace, middle: Value, half: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Each image that a range of fractions touches, with its first bin there and one past its last."""
        lowest = -k.floor(self.low + self.width * self.count - (middle - half))
        highest = k.floor(middle + half - self.low)
        for image in k.range(lowest.to(torch.int64), highest.to(torch.int64) + 1):
            yield image, self.bin(k, middle - half - image), self.bin(k, middle + half - image) + 1

    def slices(self, k: Trace, middle: Value, half: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Each bin that the range touches, with its image, and its centre's offset from the middle."""
        for image, first, stop in self.stretches(k, middle, half):
            for number in k.range(first, stop):
                yield number, image, self.low + (number + 0.5) * self.width + image - middle


def _axes(layouts: Layouts[Pointer], slot: Value) -> list[_Axis]:
    fields = (load_vector(field, slot) for field in (layouts.lows, layouts.widths, layouts.counts))
    return [_Axis(*values) for values in zip(*fields, strict=True)]


def _bin_row(axes: list[_Axis], start: Value, x: Value, y: Value, z: Number) -> Value:
    return start + (x * axes[1].count.to(torch.int64) + y) * axes[2].count.to(torch.int64) + z


@kernel
def _assign(
    k: Trace,
    bins: Pointer,
    wrapped: Pointer,
    rows: Value,
    positions: Pointer,
    layouts: Layouts[Pointer],
    members: Membership[Pointer],
) -> None:
    """A lane is an atom. One that takes no part stays in its row."""
    atom = k.program * k.lanes + k.lane
    exists = atom < rows
    slot = members.slot.load(atom, exists)
    start = members.start[slot]
    lattice = load_matrix(layouts.lattices, slot)
    fractions = _fractions(k, positions, atom, exists, start, lattice)
    axes = _axes(layouts, slot)
    x, y, z = (axis.bin(k, fraction) for axis, fraction in zip(axes, fractions, strict=True))
    bins.store(atom, k.where(members.active[slot], _bin_row(axes, start, x, y, z), atom), exists)
    for axis, coordinate in enumerate(fractions @ lattice):
        wrapped.store(axis * rows + atom, coordinate, exists)


class PairWalk:
    """The partners of the atom in a program's sorted row, images included, and the atom itself left out."""

    def __init__(
        self,
        k: Trace,
        atoms: SortedAtoms[Pointer, Value],
        layouts: Layouts[Pointer],
        members: Membership[Pointer],
        reach: Number,
    ) -> None:
        slot = members.slot[k.program]
        self._k = k
        self._atoms = atoms
        self._dtype = atoms.positions.dtype
        self._start = members.start[slot]
        self._size = members.size[slot]
        self._axes = _axes(layouts, slot)
        self._lattice = load_matrix(layouts.lattices, slot)
        self._inverse = matrices.inverse(self._lattice)
        self._reach = k.convert(reach, torch.float64, False)
        self._periods = array(self._reach * k.sqrt(column @ column) for column in self._inverse.T)
        self._here = self._position(k.program, None)

    def partners(self) -> Iterator[Partners]:
        small = self._size <= SMALL_STRUCTURE
        with self._k.when(small):
            for row in self._k.range(self._start, self._start + self._size):
                yield Partners(row, None, self._images(row))
        with self._k.when(~small):
            for shift, first, stop in self._runs():
                offset = self._rounded(shift @ self._lattice - self._here)
                for row, exists in span(self._k, first, stop - first):
                    yield Partners(
                        row, exists, iter([self._separations(self._position(row, exists) + offset, exists)])
                    )

    def _position(self, row: Value, exists: Value | None) -> np.ndarray:
        return array(self._atoms.positions.load(axis * self._atoms.rows + row, exists) for axis in range(3))

    def _rounded(self, items: np.ndarray) -> np.ndarray:
        return array(item.to(self._dtype) for item in items.flat).reshape(items.shape)

    def _separations(self, vector: np.ndarray, exists: Value) -> Separations:
        square = vector @ vector
        limit = (self._reach**2).to(self._dtype)
        within = exists & (square < limit) & (square > (COINCIDENT / 2) ** 2)
        return Separations(vector, self._k.where(within, square, limit), within)

    def _images(self, row: Value) -> Iterator[Separations]:
        """Those in the box of cells around the sphere. A lane works out its cell from its number."""
        k = self._k
        apart = self._position(row, None) - self._here
        fractions = apart @ self._inverse
        lowest = array(-k.floor(end) for end in self._periods + fractions)
        counts = array(k.floor(end) + 1 for end in self._periods - fractions) - lowest
        lattice = self._rounded(self._lattice)
        total = (counts[0] * counts[1] * counts[2]).to(torch.int64)
        _, across, along = self._rounded(counts)
        for first in k.range(0, total, k.lanes):
            number = k.lane.to(self._dtype) + first.to(self._dtype)
            line = k.floor((number + 0.5) * (1 / along))
            plane = k.floor((number + 0.5) * (1 / (along * across)))
            cell = array([plane, line - plane * across, number - line * along]) + self._rounded(lowest)
            vector = array(sum(cell * column, part) for part, column in zip(apart, lattice.T, strict=True))
            yield self._separations(vector, number < total.to(self._dtype))

    def _runs(self) -> Iterator[tuple[np.ndarray, Value, Value]]:
        """Each image of a column that the sphere touches, with the sorted rows of that stretch."""
        k = self._k
        x_axis, y_axis, z_axis = self._axes
        centre = self._here @ self._inverse
        z_square = self._lattice[2] @ self._lattice[2]
        per_length = 1 / k.sqrt(z_square)
        # The other two vectors, as periods along the columns and a part across them.
        slants = scaled(self._lattice[:2] @ self._lattice[2], 1 / z_square)
        a, b = self._lattice[:2] - np.outer(slants, self._lattice[2])
        sides = scaled(a, x_axis.width), scaled(b, y_axis.width)
        radius = 0.5 * k.sqrt(sides[0] @ sides[0] + sides[1] @ sides[1] + 2 * abs(sides[0] @ sides[1]))
        slack = 0.5 * (abs(slants[0]) * x_axis.width + abs(slants[1]) * y_axis.width)
        for x, x_image, dx in x_axis.slices(k, centre[0], self._periods[0]):
            for y, y_image, dy in y_axis.slices(k, centre[1], self._periods[1]):
                across = scaled(a, dx) + scaled(b, dy)
                gap = k.maximum(k.sqrt(across @ across) - radius, 0.0)
                with k.when(gap < self._reach):
                    half = k.sqrt(self._reach**2 - gap**2) * per_length + slack
                    middle = centre[2] - dx * slants[0] - dy * slants[1]
                    column = _bin_row(self._axes, self._start, x, y, 0)
                    for z_image, first, stop in z_axis.stretches(k, middle, half):
                        shift = array([x_image, y_image, z_image])
                        yield shift, self._atoms.firsts[column + first], self._atoms.firsts[column + stop]


class Columns:
    """A call sorts the atoms of the active slots."""

    def __init__(self, batch: Batch, dtype: torch.dtype) -> None:
        zeros = batch.device.zeros
        rows = batch.atoms
        vectors = (zeros(batch.slots, 3, dtype=torch.float64) for _ in range(3))
        self.layouts = Layouts(torch.zeros_like(batch.lattice), *vectors)
        self.atoms = SortedAtoms(
            order=zeros(rows, dtype=torch.int64),
            positions=zeros(3, rows, dtype=dtype),
            firsts=zeros(rows + 1, dtype=torch.int64),
            rows=rows,
        )
        self._bins = zeros(rows, dtype=torch.int64)
        self._sorted_bins = zeros(rows, dtype=torch.int64)
        self._every_bin = torch.arange(rows + 1, device=batch.device.where)
        self._wrapped = zeros(3, rows, dtype=dtype)
        members = batch.members
        self._lay_out = _lay_out.bind(
            batch.slots, self.layouts, batch.positions, batch.lattice, members, threaded=None
        )
        programs = blocks(rows, batch.device.lanes)
        self._assign = _assign.bind(
            programs, self._bins, self._wrapped, rows, batch.positions, self.layouts, members, threaded=None
        )

    def __call__(self) -> None:
        self._lay_out()
        self._assign()
        torch.sort(self._bins, stable=True, out=(self._sorted_bins, self.atoms.order))
        torch.searchsorted(self._sorted_bins, self._every_bin, out=self.atoms.firsts)
        torch.index_select(self._wrapped, 1, self.atoms.order, out=self.atoms.positions)
