"""Neighbour lists, rebuilt on the device at every step.

Every structure is searched as a triclinic crystal: an open direction gets a period that nothing reaches.
Atoms are sorted by bin, and a bin is found by bisection, so vacuum costs neither time nor memory.
Atom i's edge e goes to an image of atom index[i, e], along vectors[i, :, e]. Each edge is also listed from
its other end, with the opposite vector and image code.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from ase.geometry import minkowski_reduce

from cellsmith.core.errors import InputError
from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import blocks, kernel
from cellsmith.core.kernels.matrices import array, load_matrix, load_vector
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.batch import CLOSEST, COINCIDENT, Batch, Status, span

BIN_BITS = 13  # for each axis; a sort key is the structure's first row, then three bin numbers
OPEN_PERIOD = 60_000.0  # A
FARTHEST = OPEN_PERIOD / 4  # no coordinate may pass this, so that open directions never meet an image
MOST_IMAGES = 400  # along one axis; also bounds the image code
DENSEST = 2.0  # atoms per cubic A around an atom; 11 times diamond's
MOST_NEIGHBOURS = 65_536  # of an atom, as the time for its force grows with their square; copper at 56 A
SKEWED = 0.1  # a cell whose squared volume is under this share of a box's with the same edges is reduced


def most_neighbours(cutoff: float) -> int:
    return min(max(round(DENSEST * sphere(cutoff)), 512), MOST_NEIGHBOURS)


def too_many_neighbours(cutoff: float) -> str:
    return f"an atom has over {MOST_NEIGHBOURS:,} neighbours within {cutoff:g} A: shorten the cutoff"


def sphere(radius: float) -> float:
    return 4 / 3 * math.pi * radius**3


def search_lattice(cell: np.ndarray, pbc: np.ndarray) -> np.ndarray:
    """Three vectors that are far from skewed: the periodic ones, and long normals in place of the others."""
    periods = cell[pbc]
    squares = (periods * periods).sum(axis=1)
    squareness = np.linalg.det(periods @ periods.T) / squares.prod() if squares.all() else 0.0
    if squareness < 1e-14:
        raise InputError("its periodic cell vectors are zero or lie in one plane")
    if squareness < SKEWED:
        periods = np.asarray(minkowski_reduce(cell, pbc)[0])[pbc]
    if len(periods) == 3:
        return periods
    return np.vstack([periods, OPEN_PERIOD * np.linalg.svd(periods)[2][len(periods) :]])


def _grid(k: Trace, lattice: np.ndarray, cutoff: Value) -> tuple[np.ndarray, list[Value], list[Value]]:
    """The inverse lattice and, along each axis, the number of bins and the cutoff in periods."""
    inverse = matrices.inverse(lattice)
    reach = [cutoff * k.sqrt(column @ column) for column in inverse.T]
    # Bins of 1.2 cutoffs or more fill the lanes. The 1.1999 keeps a round cell off the boundary.
    bins = [k.minimum(k.maximum(k.floor(1 / (1.1999 * r)), 1.0), 2.0**BIN_BITS) for r in reach]
    return inverse, bins, reach


@kernel
def _bin(
    k: Trace,
    keys: Pointer,
    wrapped: Pointer,
    positions: Pointer,
    slot: Pointer,
    start: Pointer,
    lattices: Pointer,
    atoms: Value,
    cutoff: Value,
) -> None:
    atom = k.program * k.lanes + k.lane
    exists = atom < atoms
    owner = slot.load(atom, exists)
    lattice, position = load_matrix(lattices, owner), load_vector(positions, atom, exists)
    inverse, bins, _ = _grid(k, lattice, cutoff)
    fraction = position @ inverse
    cells = array(k.floor(f + 0.5) for f in fraction)
    key = start[owner]
    for f, count in zip(fraction - cells, bins, strict=True):
        number = k.minimum(k.maximum(k.floor((f + 0.5) * count), 0.0), count - 1)
        key = (key << BIN_BITS) + number.to(torch.int64)
    keys.store(atom, k.where(owner > 0, key, atom << 3 * BIN_BITS), exists)  # an unused row keeps its place
    for axis, coordinate in enumerate(position - cells @ lattice):
        wrapped.store(axis * atoms + atom, coordinate, exists)


def _bisect(k: Trace, keys: Pointer, start: Value, size: Value, key: Value) -> Value:
    """The first of the structure's sorted rows whose key is not below `key`."""
    low, left = k.variable(start, torch.int64), k.variable(size, torch.int64)
    bits = (k.bitcast(size.to(torch.float64), torch.int64) >> 52) - 1022  # floor(log2(size)) + 1
    for _ in k.range(0, bits):
        below = (left > 0) & (keys[low + (left >> 1)] < key)
        low.set(k.where(below, low + (left >> 1) + 1, low))
        left.set(k.where(below, (left - 1) >> 1, left >> 1))
    return low.get()


def _images(k: Trace, centre: Value, reach: Value, bins: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Each image along an axis that the cutoff sphere touches, with its first and last bin there."""
    low, high = centre + 0.5 - reach - 1e-9, centre + 0.5 + reach + 1e-9
    for image in k.range(k.floor(low).to(torch.int64), k.floor(high).to(torch.int64) + 1):
        first, last = (k.minimum(k.maximum(k.floor((f - image) * bins), 0.0), bins - 1) for f in (low, high))
        yield image, first.to(torch.int64), last.to(torch.int64)


@kernel
def _search(
    k: Trace,
    counts: Pointer,
    index: Pointer,
    images: Pointer,
    vectors: Pointer,
    nearest: Pointer,
    keys: Pointer,
    order: Pointer,
    wrapped: Pointer,
    slot: Pointer,
    starts: Pointer,
    sizes: Pointer,
    lattices: Pointer,
    status: Pointer,
    atoms: Value,
    width: Value,
    cutoff: Value,
) -> None:
    """One program a sorted row; `wrapped` is sorted too. Edges past `width` are counted but not stored."""
    atom = order[k.program]
    owner = slot[atom]
    with k.when(status[owner] == Status.RUNNING):
        start, size, lattice = starts[owner], sizes[owner], load_matrix(lattices, owner)
        inverse, bins, reach = _grid(k, lattice, cutoff)
        here = array(wrapped[axis * atoms + k.program] for axis in range(3))
        centre = here @ inverse
        sane = (reach[0] + reach[1] + reach[2] < MOST_IMAGES / 2) & (centre @ centre < 1)
        sane &= reach[0] * reach[1] * reach[2] < 20_000 + cutoff**3 / 2
        count = k.variable(k.where(sane, 0, 2**30), torch.int64)
        closest = k.variable(cutoff * cutoff, torch.float64, wide=True)

        def scan(shift: np.ndarray, first: Value, stop: Value) -> None:
            offset, code = shift @ lattice, shift @ [1 << 20, 1 << 10, 1]
            for row, exists in span(k, first, stop - first):
                vector = array(wrapped.load(axis * atoms + row, exists) for axis in range(3)) - here + offset
                square = vector @ vector
                keep = exists & (square < cutoff * cutoff) & ((row != k.program) | (code != 0))
                found = k.sum(keep.to(torch.int32))
                closest.set(k.where(keep, k.minimum(square, closest), closest))
                with k.when((found > 0) & (count + found <= width)):
                    k.compress(index, atom * width + count, order.load(row, keep), keep)
                    k.compress(images, atom * width + count, code, keep)
                    for axis in range(3):
                        k.compress(vectors, (3 * atom + axis) * width + count, vector[axis], keep)
                count.set(count + found)

        def rows_between(low: Value, high: Value) -> tuple[Value, Value]:
            """A small cell is one bin, which needs no search."""
            whole = bins[0] * bins[1] * bins[2] == 1
            searched = k.where(whole, 0, size)
            return _bisect(k, keys, start, searched, low), _bisect(
                k, keys, start + size - searched, searched, high
            )

        with k.when(sane):
            along = [(k, centre[axis], reach[axis], bins[axis]) for axis in range(3)]
            for a, x0, x1 in _images(*along[0]):
                for b, y0, y1 in _images(*along[1]):
                    for c, z0, z1 in _images(*along[2]):
                        for x in k.range(x0, x1 + 1):
                            for y in k.range(y0, y1 + 1):
                                column = ((((start << BIN_BITS) + x) << BIN_BITS) + y) << BIN_BITS
                                scan(array((a, b, c)), *rows_between(column + z0, column + z1 + 1))
        counts[atom] = count
        nearest[atom] = k.sqrt(-k.max(-closest))


@kernel
def _judge(
    k: Trace,
    status: Pointer,
    active: Pointer,
    needed: Pointer,
    fewest: Pointer,
    closest: Pointer,
    opening: Pointer,
    counts: Pointer,
    nearest: Pointer,
    positions: Pointer,
    starts: Pointer,
    sizes: Pointer,
    width: Value,
    limit: Value,
) -> None:
    slot, before = k.program, status[k.program]
    most, gone = (k.variable(0, torch.int32, wide=True) for _ in range(2))
    least = k.variable(MOST_NEIGHBOURS, torch.int32, wide=True)
    distance = k.variable(CLOSEST, torch.float64, wide=True)
    size = k.where(before == Status.RUNNING, sizes[slot], 0)
    for atom, exists in span(k, starts[slot], size):
        count = counts.load(atom, exists)
        most.set(k.maximum(most, count))
        least.set(k.where(exists, k.minimum(least, count), least))
        distance.set(k.where(exists & (count > 0), k.minimum(distance, nearest.load(atom, exists)), distance))
    shortest = -k.max(-distance)
    overlap = (shortest < COINCIDENT) | ((shortest < CLOSEST) & ~opening[slot])
    for item, exists in span(k, 3 * starts[slot], 3 * size):
        gone += ~(abs(positions.load(item, exists)) < FARTHEST)
    after = k.where(k.max(most) > limit, Status.COLLAPSED, before)
    after = k.where(k.sum(gone) > 0, Status.EXPLODED, k.where(overlap, Status.OVERLAP, after))
    k.barrier()
    status[slot] = after
    fewest[slot] = -k.max(-least)
    closest[slot] = shortest
    active[slot] = (after == Status.RUNNING) & (k.max(most) <= width)
    needed[slot] = k.where(after == Status.RUNNING, k.max(most), 0)


class Neighbours:
    """`width` edges for each atom. A structure that needs more sits the step out, and says so in `needed`."""

    def __init__(self, batch: Batch, cutoff: float, width: int) -> None:
        self.batch, self.cutoff, self.width = batch, float(cutoff), blocks(width, 32) * 32
        zeros, atoms = batch.device.zeros, batch.atoms
        self.counts = zeros(atoms, dtype=torch.int32)
        self.index = zeros(atoms, self.width, dtype=torch.int32)
        self.images = zeros(atoms, self.width, dtype=torch.int32)
        self.vectors = zeros(atoms, 3, self.width)
        self.nearest = zeros(atoms, dtype=torch.float64)  # the cutoff, for an atom alone
        self.needed = zeros(batch.slots, dtype=torch.int64)
        self.fewest = zeros(batch.slots, dtype=torch.int64)  # neighbours of any of a slot's atoms
        self.closest = zeros(batch.slots, dtype=torch.float64)  # two of a slot's atoms; CLOSEST at most
        self._keys = zeros(atoms + 1, dtype=torch.int64)
        self._sorted = zeros(atoms + 1, dtype=torch.int64)
        self._order = zeros(atoms + 1, dtype=torch.int64)
        self._wrapped = zeros(3, atoms, dtype=torch.float64)
        self._keys[atoms:].fill_(2**63 - 1)  # bisection looks one row past a structure

    def update(self) -> None:
        """List the edges of running structures, fail those that cannot be listed, and set `batch.active`."""
        b = self.batch
        programs = blocks(b.atoms, b.device.lanes)
        _bin(
            programs, self._keys, self._wrapped, b.positions, b.slot, b.start, b.lattice, b.atoms, self.cutoff
        )
        torch.sort(self._keys, stable=True, out=(self._sorted, self._order))
        wrapped = self._wrapped.index_select(1, self._order[:-1])
        lists = (self.counts, self.index, self.images, self.vectors, self.nearest)
        layout = (b.slot, b.start, b.size, b.lattice, b.status)
        _search(
            b.atoms, *lists, self._sorted, self._order, wrapped, *layout, b.atoms, self.width, self.cutoff
        )
        found = (self.counts, self.nearest, b.positions, b.start, b.size)
        verdicts = (b.status, b.active, self.needed, self.fewest, self.closest)
        _judge(b.slots, *verdicts, b.opening, *found, self.width, most_neighbours(self.cutoff))
