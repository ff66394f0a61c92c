"""Neighbour lists, rebuilt on the device at every step.

Every structure is searched as a triclinic crystal: an open direction gets a period that nothing reaches.
Atoms are sorted by bin, and a bin is found by bisection, so vacuum costs neither time nor memory.
Atom i's edge e goes to an image of atom partners[i, e], along vectors[i, :, e]. Each edge is also listed from
its other end, with the opposite vector and image code.
"""

import math
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
from ase.geometry import minkowski_reduce
from torch import Tensor

from cellsmith.core.errors import InputError
from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, Count, blocks, kernel
from cellsmith.core.kernels.matrices import array, load_matrix, load_vector
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.batch import CLOSEST, COINCIDENT, Batch, Membership, Status

BIN_BITS = 13  # for each axis; a sort key is the structure's first row, then three bin numbers
OPEN_PERIOD = 60_000.0  # A
FARTHEST = OPEN_PERIOD / 4  # no coordinate may pass this, so that open directions never meet an image
MOST_IMAGES = 400  # along one axis; also bounds the image code
DENSEST = 2.0  # atoms per cubic A around an atom; 11 times diamond's
MOST_NEIGHBOURS = 65_536  # of an atom, as the time for its force grows with their square; copper at 56 A
SKEWED = 0.1  # a cell whose squared volume is under this share of a box's with the same edges is reduced
FLAT = 1e-14  # and under this share, it has no volume but for rounding
LEAST_LIMIT = 512  # neighbours are allowed at any cutoff, since a small sphere's density says little
BIN_WIDTH = 1.1999  # cutoffs, at least. 1.2 fills the lanes; just under keeps a round cell off a boundary
ROUNDING = 1e-9  # periods, by which a search reaches further, so that it loses no atom on a bin's face
SPARE_REACH = 20_000  # cubic periods in a cube of one cutoff, beside those of a cell of 2 cubic A
UNCOUNTABLE = 2**30  # the count of an atom whose cell is too small or too flat to search
WIDTH_STEP = 32  # a list's width is a whole number of lanes on any device


def most_neighbours(cutoff: float) -> int:
    return min(max(round(DENSEST * sphere(cutoff)), LEAST_LIMIT), MOST_NEIGHBOURS)


def too_many_neighbours(cutoff: float) -> str:
    return f"an atom has over {MOST_NEIGHBOURS:,} neighbours within {cutoff:g} A: shorten the cutoff"


def sphere(radius: float) -> float:
    return 4 / 3 * math.pi * radius**3


def search_lattice(cell: np.ndarray, pbc: np.ndarray) -> np.ndarray:
    """Three vectors that are far from skewed: the periodic ones, and long normals in place of the others."""
    periods = cell[pbc]
    squares = (periods * periods).sum(axis=1)
    squareness = np.linalg.det(periods @ periods.T) / squares.prod() if squares.all() else 0.0
    if squareness < FLAT:
        raise InputError("its periodic cell vectors are zero or lie in one plane")
    if squareness < SKEWED:
        periods = np.asarray(minkowski_reduce(cell, pbc)[0])[pbc]
    if len(periods) == 3:
        return periods
    return np.vstack([periods, OPEN_PERIOD * np.linalg.svd(periods)[2][len(periods) :]])


class EdgeLists(NamedTuple, Generic[Array, Count]):
    """The methods are for a kernel, where atom i's edge e has the number i * width + e."""

    counts: Array  # [atoms]
    partners: Array  # [atoms, width]
    images: Array  # [atoms, width]
    vectors: Array  # [atoms, 3, width]
    width: Count

    def of(self: "EdgeLists[Any, Any]", k: Trace, atom: Value) -> Iterator[tuple[Value, Value]]:
        """Walk an atom's edges, a lane each. Yield their numbers, and which lanes exist."""
        return span(k, atom * self.width, self.counts[atom])

    def each(self: "EdgeLists[Any, Any]", k: Trace, atom: Value) -> Iterator[Value]:
        """Walk an atom's edges one at a time."""
        return k.range(atom * self.width, atom * self.width + self.counts[atom])

    def component(self: "EdgeLists[Any, Any]", atom: Value, edge: Value, axis: int) -> Value:
        """Where a component of one of this atom's edges lies in an array shaped like `vectors`."""
        return edge + (2 * atom + axis) * self.width

    def vector(self: "EdgeLists[Any, Any]", atom: Value, edge: Value, exists: Value) -> list[Value]:
        return [self.vectors.load(self.component(atom, edge, axis), exists) for axis in range(3)]


class Binned(NamedTuple, Generic[Array, Count]):
    """A batch's atoms, each with the key of its bin and its position inside the cell."""

    keys: Array
    wrapped: Array  # [3, atoms]
    lattices: Array
    atoms: Count


class Survey(NamedTuple, Generic[Array]):
    """What a list shows of each slot."""

    needed: Array  # the most neighbours of any atom
    fewest: Array
    closest: Array  # two of its atoms; CLOSEST at most


class _Bins(NamedTuple):
    """How a cell is cut, along each axis."""

    inverse: np.ndarray  # of the lattice
    counts: list[Value]
    reach: list[Value]  # the cutoff, in periods


def _cut(k: Trace, lattice: np.ndarray, cutoff: Value) -> _Bins:
    inverse = matrices.inverse(lattice)
    reach = [cutoff * k.sqrt(column @ column) for column in inverse.T]
    counts = [k.minimum(k.maximum(k.floor(1 / (BIN_WIDTH * r)), 1.0), 2.0**BIN_BITS) for r in reach]
    return _Bins(inverse, counts, reach)


def _bin_number(k: Trace, fraction: Value, count: Value) -> Value:
    return k.minimum(k.maximum(k.floor(fraction * count), 0.0), count - 1).to(torch.int64)


@kernel
def _bin(
    k: Trace, binned: Binned[Pointer, Value], positions: Pointer, members: Membership[Pointer], cutoff: Value
) -> None:
    atom = k.program * k.lanes + k.lane
    exists = atom < binned.atoms
    owner = members.slot.load(atom, exists)
    lattice = load_matrix(binned.lattices, owner)
    position = load_vector(positions, atom, exists)
    bins = _cut(k, lattice, cutoff)
    fraction = position @ bins.inverse
    cells = array(k.floor(f + 0.5) for f in fraction)
    key = members.start[owner]
    for f, count in zip(fraction - cells, bins.counts, strict=True):
        key = (key << BIN_BITS) + _bin_number(k, f + 0.5, count)
    own_place = atom << 3 * BIN_BITS  # for an unused row
    binned.keys.store(atom, k.where(owner > 0, key, own_place), exists)
    for axis, coordinate in enumerate(position - cells @ lattice):
        binned.wrapped.store(axis * binned.atoms + atom, coordinate, exists)


def bit_length(k: Trace, number: Value) -> Value:
    """floor(log2(number)) + 1, of a positive integer with up to 52 bits."""
    return (k.bitcast(number.to(torch.float64), torch.int64) >> 52) - 1022


def bisect(k: Trace, keys: Pointer, start: Value, size: Value, key: Value) -> Value:
    """The first of the structure's sorted rows whose key is not below `key`."""
    low = k.variable(start, torch.int64, key.wide)
    left = k.variable(size, torch.int64, key.wide)
    for _ in k.range(0, bit_length(k, size)):
        below = (left > 0) & (keys[low + (left >> 1)] < key)
        low.set(k.where(below, low + (left >> 1) + 1, low))
        left.set(k.where(below, (left - 1) >> 1, left >> 1))
    return low.get()


def _images(k: Trace, bins: _Bins, centre: np.ndarray, axis: int) -> Iterator[tuple[Value, Value, Value]]:
    """Each image along an axis that the cutoff sphere touches, with its first and last bin there."""
    low = centre[axis] + 0.5 - bins.reach[axis] - ROUNDING
    high = centre[axis] + 0.5 + bins.reach[axis] + ROUNDING
    for image in k.range(k.floor(low).to(torch.int64), k.floor(high).to(torch.int64) + 1):
        first = _bin_number(k, low - image, bins.counts[axis])
        last = _bin_number(k, high - image, bins.counts[axis])
        yield image, first, last


def _nearby_rows(
    k: Trace, keys: Pointer, bins: _Bins, centre: np.ndarray, start: Value, size: Value
) -> Iterator[tuple[np.ndarray, Value, Value]]:
    """Yield each image, and each run of sorted rows in it, that the cutoff sphere around `centre` touches."""
    whole = bins.counts[0] * bins.counts[1] * bins.counts[2] == 1  # a small cell is one bin: no search
    searched = k.where(whole, 0, size)
    for a, x0, x1 in _images(k, bins, centre, 0):
        for b, y0, y1 in _images(k, bins, centre, 1):
            for c, z0, z1 in _images(k, bins, centre, 2):
                for x in k.range(x0, x1 + 1):
                    for y in k.range(y0, y1 + 1):
                        column = ((((start << BIN_BITS) + x) << BIN_BITS) + y) << BIN_BITS
                        first = bisect(k, keys, start, searched, column + z0)
                        stop = bisect(k, keys, start + size - searched, searched, column + z1 + 1)
                        yield array((a, b, c)), first, stop


def _searchable(bins: _Bins, centre: np.ndarray, cutoff: Value) -> Value:
    """False for a cell with too many images in reach, and for what is not finite."""
    x, y, z = bins.reach
    return (x + y + z < MOST_IMAGES / 2) & (centre @ centre < 1) & (x * y * z < SPARE_REACH + cutoff**3 / 2)


@kernel
def _search(
    k: Trace,
    edges: EdgeLists[Pointer, Value],
    nearest: Pointer,
    binned: Binned[Pointer, Value],
    order: Pointer,
    members: Membership[Pointer],
    cutoff: Value,
) -> None:
    """One program a sorted row, and `binned` is sorted. Edges past the width are counted but not stored."""
    atom = order[k.program]
    owner = members.slot[atom]
    with k.when(members.status[owner] == Status.RUNNING):
        start = members.start[owner]
        size = members.size[owner]
        lattice = load_matrix(binned.lattices, owner)
        bins = _cut(k, lattice, cutoff)
        here = array(binned.wrapped[axis * binned.atoms + k.program] for axis in range(3))
        centre = here @ bins.inverse
        searchable = _searchable(bins, centre, cutoff)
        count = k.variable(k.where(searchable, 0, UNCOUNTABLE), torch.int64)
        closest = k.variable(cutoff * cutoff, torch.float64, wide=True)

        def scan(shift: np.ndarray, first: Value, stop: Value) -> None:
            offset = shift @ lattice
            code = shift @ [1 << 20, 1 << 10, 1]
            for row, exists in span(k, first, stop - first):
                there = array(binned.wrapped.load(axis * binned.atoms + row, exists) for axis in range(3))
                vector = there - here + offset
                square = vector @ vector
                keep = exists & (square < cutoff * cutoff) & ((row != k.program) | (code != 0))
                found = k.sum(keep.to(torch.int32))
                closest.set(k.where(keep, k.minimum(square, closest), closest))
                with k.when((found > 0) & (count + found <= edges.width)):
                    edge = atom * edges.width + count
                    k.compress(edges.partners, edge, order.load(row, keep), keep)
                    k.compress(edges.images, edge, code, keep)
                    for axis in range(3):
                        k.compress(edges.vectors, edges.component(atom, edge, axis), vector[axis], keep)
                count.set(count + found)

        with k.when(searchable):
            for shift, first, stop in _nearby_rows(k, binned.keys, bins, centre, start, size):
                scan(shift, first, stop)
        edges.counts[atom] = count
        nearest[atom] = k.sqrt(-k.max(-closest))


class _Evidence(NamedTuple, Generic[Array]):
    counts: Array
    nearest: Array
    positions: Array
    opening: Array
    ghostly: Array


@kernel
def _judge(
    k: Trace, survey: Survey[Pointer], members: Membership[Pointer], seen: _Evidence[Pointer], limit: Value
) -> None:
    slot = k.program
    before = members.status[slot]
    start = members.start[slot]
    size = k.where(before == Status.RUNNING, members.size[slot], 0)
    most = k.variable(0, torch.int32, wide=True)
    least = k.variable(MOST_NEIGHBOURS, torch.int32, wide=True)
    distance = k.variable(CLOSEST, torch.float64, wide=True)
    for atom, exists in span(k, start, size):
        count = seen.counts.load(atom, exists)
        most.set(k.maximum(most, count))
        least.set(k.where(exists, k.minimum(least, count), least))
        nearer = k.minimum(distance, seen.nearest.load(atom, exists))
        distance.set(k.where(exists & (count > 0), nearer, distance))
    shortest = -k.max(-distance)
    too_close = (shortest < COINCIDENT) | ((shortest < CLOSEST) & ~seen.opening[slot])
    overlap = too_close & ~seen.ghostly[slot]
    gone = k.variable(0, torch.int32, wide=True)
    for item, exists in span(k, 3 * start, 3 * size):
        gone += (~(abs(seen.positions.load(item, exists)) < FARTHEST)).to(torch.int32)
    after = k.where(k.max(most) > limit, Status.COLLAPSED, before)
    after = k.where(overlap, Status.OVERLAP, after)
    after = k.where(k.sum(gone) > 0, Status.EXPLODED, after)
    k.barrier()
    members.status[slot] = after
    survey.needed[slot] = k.max(most)
    survey.fewest[slot] = -k.max(-least)
    survey.closest[slot] = shortest


class Neighbours:
    """Room for `width` edges an atom, with vectors in `dtype`. `survey.needed` tells if that is enough."""

    def __init__(
        self, batch: Batch, cutoff: float, dtype: torch.dtype, width: int, survey: Survey[Tensor]
    ) -> None:
        zeros = batch.device.zeros
        atoms = batch.atoms
        self.cutoff = float(cutoff)
        self.width = blocks(width, WIDTH_STEP) * WIDTH_STEP
        self.survey = survey
        self.counts = zeros(atoms, dtype=torch.int32)
        self.index = zeros(atoms, self.width, dtype=torch.int32)
        self.images = zeros(atoms, self.width, dtype=torch.int32)
        self.vectors = zeros(atoms, 3, self.width, dtype=dtype)
        self.edges = EdgeLists(self.counts, self.index, self.images, self.vectors, self.width)
        self.nearest = zeros(atoms, dtype=torch.float64)  # the cutoff, for an atom alone

        def binned() -> Binned[Tensor, int]:
            keys = zeros(atoms + 1, dtype=torch.int64)
            keys[atoms:].fill_(torch.iinfo(torch.int64).max)  # bisection looks one row past a structure
            return Binned(keys, zeros(3, atoms, dtype=torch.float64), batch.lattice, atoms)

        self._unsorted = binned()
        self._sorted = binned()
        self._order = zeros(atoms + 1, dtype=torch.int64)
        self._atom_order = self._order[:atoms]
        members = batch.members
        programs = blocks(atoms, batch.device.lanes)
        self._bin = _bin.bind(programs, self._unsorted, batch.positions, members, self.cutoff, threaded=None)
        self._search = _search.bind(
            atoms, self.edges, self.nearest, self._sorted, self._order, members, self.cutoff, threaded=None
        )
        seen = _Evidence(self.counts, self.nearest, batch.positions, batch.opening, batch.ghostly)
        self._judge = _judge.bind(batch.slots, survey, members, seen, most_neighbours(cutoff), threaded=None)

    def update(self) -> None:
        """List the edges of running structures, and fail those that cannot be listed."""
        self._bin()
        torch.sort(self._unsorted.keys, stable=True, out=(self._sorted.keys, self._order))
        torch.index_select(self._unsorted.wrapped, 1, self._atom_order, out=self._sorted.wrapped)
        self._search()
        self._judge()
