"""Sorts each structure's atoms into columns along its longest side, and into short bins along each column.

The bins cover only the range that atoms take up, so the vacuum around a slab or a cluster costs nothing.
"""

from typing import Generic, NamedTuple

import numpy as np
import torch

from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, Count, blocks, kernel
from cellsmith.core.kernels.matrices import array, load_matrix, load_vector
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.batch import Batch, Membership

COLUMN_ATOMS = 25  # in a cube as wide as a column. Narrower ones fit the sphere better, but are more to find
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
    queued_rows: Array  # [rows, 3, lanes]: a program's room for the stretches that it found at once
    queued_vectors: Array  # [rows, 3, lanes]
    rows: Count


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


class BinAxis(NamedTuple):
    """Of a structure's bins."""

    low: Value
    width: Value
    bins: Value

    def bin(self, k: Trace, fraction: Value) -> Value:
        number = k.floor((fraction - self.low) * (1 / self.width))
        return k.minimum(k.maximum(number, 0.0), self.bins - 1)

    def touches(self, middle: Value, half: Value) -> Value:
        return (middle + half >= self.low) & (middle - half <= self.low + self.width * self.bins)

    def images(self, k: Trace, middle: Value, half: Value) -> tuple[Value, Value]:
        """The first and the last in which a range of fractions touches the bins."""
        first = -k.floor(self.low + self.width * self.bins - (middle - half))
        return first, k.floor(middle + half - self.low)

    def slices(self, k: Trace, middle: Value, half: Value) -> tuple[Value, Value]:
        """The first and the last bin that the range touches, numbered on from image to image."""
        first, last = self.images(k, middle, half)
        return (
            first * self.bins + self.bin(k, middle - half - first),
            last * self.bins + self.bin(k, middle + half - last),
        )

    def locate(self, k: Trace, number: Value) -> tuple[Value, Value, Value]:
        """Such a bin's image, its number there, and the fraction at its centre."""
        image = k.floor((number + 0.5) * (1 / self.bins))
        inside = number - image * self.bins
        return image, inside, self.low + (inside + 0.5) * self.width + image


def load_axes(layouts: Layouts[Pointer], slot: Value) -> list[BinAxis]:
    fields = (load_vector(field, slot) for field in (layouts.lows, layouts.widths, layouts.counts))
    return [BinAxis(*values) for values in zip(*fields, strict=True)]


def bin_row(axes: list[BinAxis], start: Value, x: Value, y: Value, z: Number) -> Value:
    return start + ((x * axes[1].bins + y) * axes[2].bins + z).to(torch.int32)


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
    axes = load_axes(layouts, slot)
    x, y, z = (axis.bin(k, fraction) for axis, fraction in zip(axes, fractions, strict=True))
    bins.store(atom, k.where(members.active[slot], bin_row(axes, start, x, y, z), atom), exists)
    for axis, coordinate in enumerate(fractions @ lattice):
        wrapped.store(axis * rows + atom, coordinate, exists)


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
            firsts=zeros(rows + 1, dtype=torch.int32),
            queued_rows=zeros(rows, 3, batch.device.lanes, dtype=torch.int32),
            queued_vectors=zeros(rows, 3, batch.device.lanes, dtype=dtype),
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
        torch.searchsorted(self._sorted_bins, self._every_bin, out_int32=True, out=self.atoms.firsts)
        torch.index_select(self._wrapped, 1, self.atoms.order, out=self.atoms.positions)
