"""What the search knows of each atom: where it is, and a mark of its surroundings.

The cell is cut into boxes that are too small for two atoms, and the atoms are sorted by box, so bisection
finds the atom at a point. A mark is the sum of a weight w over the neighbours, and the sum of w v over the
vectors to them. An operation keeps the first and rotates the second. A box that is missed, or a mark that
differs, can only lose an operation: every one that is used has been tried on all atoms.
"""

from typing import Any, Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, Count, blocks, kernel
from cellsmith.core.kernels.matrices import array, load_matrix, load_vector
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.batch import Batch, Membership
from cellsmith.potentials.neighbours import BIN_BITS, EdgeLists, Neighbours, bisect
from cellsmith.potentials.symmetry.orbits import Orbits, start_alone

BOX = 0.25  # A, along each vector of the basis, at most
BOX_SHIFT = 2**-0.5  # periods. It is irrational, so that no special position lies on a box's face
MARK_ITEMS = 4
WEIGHT_PER_PROTON = 1 / 32  # so that elements weigh from 1 to 4


class Sites(NamedTuple, Generic[Array, Count]):
    """The methods are for a kernel."""

    fractions: Array  # [3, atoms], in the reduced basis
    marks: Array  # [MARK_ITEMS, atoms]
    numbers: Array
    keys: Array  # of the boxes, sorted within each structure
    order: Array  # the atom of each key
    atoms: Count

    def place(self: "Sites[Any, Any]", atom: Value, mask: Value | None = None) -> np.ndarray:
        return array(self.fractions.load(atom + axis * self.atoms, mask) for axis in range(3))

    def moment(self: "Sites[Any, Any]", atom: Value) -> np.ndarray:
        return array(self.marks[atom + item * self.atoms] for item in range(1, MARK_ITEMS))

    def atom_at(
        self: "Sites[Any, Any]", k: Trace, place: np.ndarray, boxes: list[Value], start: Value, size: Value
    ) -> Value:
        """The structure's atom in the box of `place`, or some other if that is empty."""
        row = bisect(k, self.keys, start, size, _key(k, place, boxes, start))
        return self.order[k.minimum(row, start + size - 1)]


def boxes_along(k: Trace, basis: np.ndarray) -> list[Value]:
    return [k.floor(k.sqrt(vector @ vector) * (1 / BOX)) + 1 for vector in basis]


def _key(k: Trace, place: np.ndarray, boxes: list[Value], start: Value) -> Value:
    key = start
    for fraction, count in zip(place + BOX_SHIFT, boxes, strict=True):
        box = ((fraction - k.floor(fraction)) * count).to(torch.int32)
        key = (key << BIN_BITS) + (box & (2**BIN_BITS - 1))
    return key


@kernel
def _locate(
    k: Trace,
    sites: Sites[Pointer, Value],
    positions: Pointer,
    bases: Pointer,
    members: Membership[Pointer],
) -> None:
    """Set the fractions, and the keys in the atoms' order. A lane is an atom."""
    atom = k.program * k.lanes + k.lane
    exists = atom < sites.atoms
    slot = members.slot.load(atom, exists)
    basis = load_matrix(bases, slot)
    place = load_vector(positions, atom, exists) @ matrices.inverse(basis)
    for axis, fraction in enumerate(place):
        sites.fractions.store(atom + axis * sites.atoms, fraction, exists)
    key = _key(k, place, boxes_along(k, basis), members.start[slot])
    sites.keys.store(atom, k.where(members.active[slot], key, atom << 3 * BIN_BITS), exists)


@kernel
def _mark(
    k: Trace,
    sites: Sites[Pointer, Value],
    orbits: Orbits[Pointer],
    edges: EdgeLists[Pointer, Value],
    active: Pointer,
    searched: Pointer,
    cutoff: Value,
) -> None:
    atom = k.program
    slot = orbits.slot[atom]
    start_alone(orbits, atom, active[slot])
    with k.when(searched[slot]):
        dtype = sites.marks.dtype
        sums = [k.variable(0, dtype, wide=True) for _ in range(MARK_ITEMS)]
        for edge, exists in edges.of(k, atom):
            vector = array(item.to(dtype) for item in edges.vector(atom, edge, exists))
            number = sites.numbers.load(edges.partners.load(edge, exists), exists).to(torch.int32).to(dtype)
            fade = 1 - (vector @ vector) * (1 / cutoff**2).to(dtype)
            weight = k.where(exists, (1 + WEIGHT_PER_PROTON * number) * fade**2, 0.0)
            for total, factor in zip(sums, [1, *vector], strict=True):
                total += weight * factor
        for item, total in enumerate(sums):
            sites.marks[atom + item * sites.atoms] = k.sum(total)


class SiteSurvey:
    """A call fills `sites` in the `searched` slots, and leaves every atom as an orbit of its own."""

    def __init__(
        self, batch: Batch, neighbours: Neighbours, orbits: Orbits[Tensor], bases: Tensor, searched: Tensor
    ) -> None:
        zeros = batch.device.zeros
        atoms = batch.atoms
        self.sites = Sites(
            fractions=zeros(3, atoms, dtype=torch.float64),
            marks=zeros(MARK_ITEMS, atoms, dtype=torch.float32),
            numbers=batch.numbers,
            keys=zeros(atoms + 1, dtype=torch.int64),
            order=zeros(atoms + 1, dtype=torch.int64),
            atoms=atoms,
        )
        self._unsorted = zeros(atoms + 1, dtype=torch.int64)
        self._unsorted[atoms:].fill_(torch.iinfo(torch.int64).max)  # bisection looks one row past a structure
        self._locate = _locate.bind(
            blocks(atoms, batch.device.lanes),
            self.sites._replace(keys=self._unsorted),
            batch.positions,
            bases,
            batch.members._replace(active=searched),
            threaded=None,
        )
        self._mark = _mark.bind(
            atoms,
            self.sites,
            orbits,
            neighbours.edges,
            batch.active,
            searched,
            neighbours.cutoff,
            threaded=None,
        )

    def __call__(self) -> None:
        self._locate()
        torch.sort(self._unsorted, stable=True, out=(self.sites.keys, self.sites.order))
        self._mark()
