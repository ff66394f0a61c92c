"""Finds the operations f -> f W + t that take each atom to one of its element, within a tolerance.

The search is made anew in every force call, and keeps nothing. So whatever lowers a structure's symmetry, be
it a constraint, a load or a kick, lowers the group that is used.

An anchor is chosen among the atoms with a rare mark. An operation must take it to one of those, which gives
t. Pure translations come first, and only those that the earlier ones do not generate are tried. Then each W
of the lattice needs one t. Near the tolerance, what passes may be no group, and the search starts again with
a smaller one. A program is a slot, and the time is linear in its atoms, but for the bisection.
"""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, blocks, kernel
from cellsmith.core.kernels.matrices import IDENTITY, array, load_matrix
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.batch import Batch, Membership
from cellsmith.potentials.neighbours import Neighbours, bit_length
from cellsmith.potentials.symmetry.lattice import LatticeSearch, PointGroups, pack, unpack
from cellsmith.potentials.symmetry.orbits import MOST_OPERATIONS, Orbits
from cellsmith.potentials.symmetry.sites import Sites, SiteSurvey, boxes_along

# In A, between an atom's image and the atom there. What less does to the forces is like the model's rounding.
TOLERANCE = {torch.float32: 4e-6, torch.float64: 1e-10}
ATTEMPTS = 3
TIGHTENING = 1 / 3  # of the tolerance, from one attempt to the next
MARK_TOLERANCE = 1e-3  # far above what those tolerances and rounding do to a mark
# A search may try so many passes over all atoms, and so many more runs of lanes. A cube's group takes 48.
MOST_PASSES = 128
SPARE_RUNS = 256
SKIPPED_RUNS = 64  # after an operation has failed, which take as long as one that is tried
MOST_ATOMS_ON_A_GPU = 512  # there one warp searches a structure, while the whole card would compute it
SEARCH_BYTES = 1_400  # for each atom, with its share of a slot


class Scratch(NamedTuple, Generic[Array]):
    targets: Array  # [atoms]: from a structure's first row, the atoms with the anchor's mark
    firsts: Array  # [atoms]: the first atom that each is known to be a translation of
    images: Array  # [MOST_OPERATIONS, atoms]: the first of the atom that an operation takes each to
    operations: Array  # [slots, MOST_OPERATIONS]: those that passed, packed


class _GroupSearch:
    """Of one slot, in a kernel."""

    def __init__(
        self,
        k: Trace,
        scratch: Scratch[Pointer],
        sites: Sites[Pointer, Value],
        lattices: PointGroups[Pointer],
        members: Membership[Pointer],
    ) -> None:
        self.k = k
        self.scratch = scratch
        self.sites = sites
        self.lattices = lattices
        self.start = members.start[k.program]
        self.size = members.size[k.program]
        self.first_operation = k.program * MOST_OPERATIONS
        self.basis = load_matrix(lattices.bases, k.program)
        self.inverse = matrices.inverse(self.basis)
        self.boxes = boxes_along(k, self.basis)
        self.runs = blocks(self.size, k.lanes)
        self.patience = k.variable(MOST_PASSES * self.runs + SPARE_RUNS, torch.int64)
        self.target_count = self._list_targets()
        self.anchor = scratch.targets.load(self.start, self.target_count > 0)

    def atoms(self) -> Iterator[tuple[Value, Value]]:
        return span(self.k, self.start, self.size)

    def image(self, operation: Value | int, atom: Value, mask: Value | None = None) -> Value:
        return self.scratch.images.load(atom + operation * self.sites.atoms, mask)

    def _list_targets(self) -> Value:
        """Those with the largest mark, or with the smallest if they are fewer: a defect's neighbours."""
        k = self.k
        marks = self.sites.marks
        largest = k.variable(marks[self.start], marks.dtype, wide=True)
        smallest = k.variable(marks[self.start], marks.dtype, wide=True)
        for atom, exists in self.atoms():
            mark = marks.load(atom, exists)
            largest.set(k.where(exists, k.maximum(largest, mark), largest))
            smallest.set(k.where(exists, k.minimum(smallest, mark), smallest))
        high = k.max(largest)
        low = -k.max(-smallest)

        def like(mark: Value) -> Iterator[tuple[Value, Value]]:
            for atom, exists in self.atoms():
                yield atom, exists & (abs(marks.load(atom, exists) - mark) < MARK_TOLERANCE)

        excess = k.variable(0, torch.int32, wide=True)
        for mark, sign in ((high, 1), (low, -1)):
            for _, alike in like(mark):
                excess += sign * alike.to(torch.int32)
        count = k.variable(0, torch.int64)
        for atom, alike in like(k.where(k.sum(excess) > 0, low, high)):
            k.compress(self.scratch.targets, self.start + count, atom, alike)
            count += k.sum(alike.to(torch.int32))
        k.barrier()
        return count.get()

    def _targets(self) -> Iterator[Value]:
        """Walk those that are no known translation of an earlier one, while there is patience."""
        for place in self.k.range(self.start, self.start + self.target_count):
            target = self.scratch.targets[place]
            with self.k.when((self.scratch.firsts[target] == target) & (self.patience > 0)):
                yield target

    def _passes(self, matrix: np.ndarray, target: Value, row: Value | int, tolerance: Value) -> Value:
        """Try the operation that takes the anchor to `target`, and fill that row of the images."""
        k = self.k
        sites = self.sites
        shift = sites.place(target) - sites.place(self.anchor) @ matrix
        misses = k.variable(0, torch.int64)
        self.patience += -(self.runs // SKIPPED_RUNS)
        k.barrier()
        for atom, exists in self.atoms():
            with k.when(misses == 0):
                self.patience += -1
                place = sites.place(atom, exists) @ matrix + shift
                other = sites.atom_at(k, place, self.boxes, self.start, self.size)
                offset = array(d - k.floor(d + 0.5) for d in place - sites.place(other, exists)) @ self.basis
                is_alike = sites.numbers.load(other, exists) == sites.numbers.load(atom, exists)
                hits = is_alike & (offset @ offset < tolerance**2)
                misses += k.sum((exists & ~hits).to(torch.int32))
                first = self.scratch.firsts.load(other, exists)
                self.scratch.images.store(atom + row * sites.atoms, first, exists)
        k.barrier()
        return misses == 0

    def find_translations(self, tolerance: Value) -> Value:
        """Set the firsts, and return whether there is a translation."""
        k = self.k
        firsts = self.scratch.firsts
        found = k.variable(0, torch.int64)
        k.barrier()
        for atom, exists in self.atoms():
            firsts.store(atom, atom, exists)
        k.barrier()
        for target in self._targets():
            with k.when(target != self.anchor), k.when(self._passes(IDENTITY, target, 0, tolerance)):
                self._add_translation()
                found.set(1)
        return found > 0

    def _add_translation(self) -> None:
        """It is the first row of the images. Each round doubles it, and the run of its multiples."""
        k = self.k
        firsts = self.scratch.firsts
        images = self.scratch.images
        for _ in k.range(0, bit_length(k, self.target_count)):
            for atom, exists in self.atoms():
                other = self.image(0, atom, exists)
                images.store(atom + self.sites.atoms, self.image(0, other, exists), exists)
                first = k.minimum(firsts.load(atom, exists), firsts.load(other, exists))
                images.store(atom + 2 * self.sites.atoms, first, exists)
            k.barrier()
            for atom, exists in self.atoms():
                images.store(atom, self.image(1, atom, exists), exists)
                firsts.store(atom, self.image(2, atom, exists), exists)
            k.barrier()

    def find_rotations(self, rotations: Pointer, tolerance: Value) -> Value:
        """Fill the rotations, operations and images, and return how many there are."""
        k = self.k
        lattices = self.lattices
        order = k.variable(0, torch.int64)
        for number in k.range(self.first_operation, self.first_operation + lattices.counts[k.program]):
            packed = lattices.operations[number]
            matrix = array(entry.to(torch.float64) for entry in unpack(packed).flat).reshape(3, 3)
            rotation = self.inverse @ matrix @ self.basis
            moment = self.sites.moment(self.anchor) @ rotation
            is_open = k.variable(lattices.misfits[number] < tolerance, torch.int64)
            for target in self._targets():
                change = self.sites.moment(target) - moment
                is_likely = (is_open > 0) & (change @ change < MARK_TOLERANCE**2)
                with k.when(is_likely), k.when(self._passes(matrix, target, order.get(), tolerance)):
                    self.scratch.operations[self.first_operation + order] = packed
                    for n, item in enumerate(rotation.flat):
                        rotations[9 * self.first_operation + n * MOST_OPERATIONS + order] = item
                    order += 1
                    is_open.set(0)
        k.barrier()
        return order.get()

    def is_group(self, order: Value) -> Value:
        """Whether each operation takes translations to translations, and each product is an operation."""
        k = self.k
        operations = self.scratch.operations
        faults = k.variable(0, torch.int32, wide=True)
        for second in k.range(0, order):
            for atom, exists in self.atoms():
                first = self.scratch.firsts.load(atom, exists)
                faults += self.image(second, atom, exists) != self.image(second, first, exists)
            matrix = unpack(operations[self.first_operation + second].to(torch.int32))
            for first, exists in span(k, 0, order):
                product = pack(unpack(operations.load(self.first_operation + first, exists)) @ matrix)
                target = self.image(second, self.image(first, self.anchor, exists), exists)
                matches = k.variable(0, torch.int32, wide=True)
                for other in k.range(0, order):
                    is_same = product == operations[self.first_operation + other].to(torch.int32)
                    matches += is_same & (target == self.image(other, self.anchor).to(torch.int32))
                faults += exists & (matches == 0)
        return (order > 0) & (k.sum(faults) == 0)

    def set_orbits(self, orbits: Orbits[Pointer], order: Value) -> None:
        k = self.k
        for atom, exists in self.atoms():
            first = k.variable(atom, torch.int32, wide=True)
            for operation in k.range(0, order):
                first.set(k.minimum(first, self.image(operation, atom, exists)))
            coset = k.variable(0, torch.int64, wide=True)
            count = k.variable(0, torch.int32, wide=True)
            for operation in k.range(0, order):
                leads_there = self.image(operation, atom, exists) == first
                coset += leads_there.to(torch.int64) << operation
                count += leads_there
            orbits.is_computed.store(atom, first == atom, exists)
            orbits.representatives.store(atom, first, exists)
            orbits.originals.store(atom, self.scratch.firsts.load(atom, exists), exists)
            orbits.cosets.store(atom, coset, exists)
            orbits.site_orders.store(atom, count, exists)


@kernel
def _find_orbits(
    k: Trace,
    orbits: Orbits[Pointer],
    scratch: Scratch[Pointer],
    sites: Sites[Pointer, Value],
    lattices: PointGroups[Pointer],
    searched: Membership[Pointer],
    loosest: Value,
) -> None:
    slot = k.program
    used = k.variable(0, torch.int64)
    with k.when(searched.active[slot]):
        search = _GroupSearch(k, scratch, sites, lattices, searched)
        tolerance = k.variable(loosest, torch.float64)
        is_open = k.variable(search.target_count > 0, torch.int64)
        for _ in k.range(0, ATTEMPTS):
            with k.when(is_open > 0):
                repeats = search.find_translations(tolerance.get())
                order = search.find_rotations(orbits.rotations, tolerance.get())
                is_open.set(repeats | (order > 1))
                with k.when(is_open > 0), k.when(search.is_group(order)):
                    search.set_orbits(orbits, order)
                    orbits.repeats[slot] = repeats
                    used.set(order)
                    is_open.set(0)
                tolerance.set(TIGHTENING * tolerance)
    orbits.orders[slot] = used


def _new_orbits(batch: Batch) -> Orbits[Tensor]:
    zeros = batch.device.zeros
    return Orbits(
        is_computed=zeros(batch.atoms, dtype=torch.bool),
        representatives=zeros(batch.atoms, dtype=torch.int32),
        originals=zeros(batch.atoms, dtype=torch.int32),
        cosets=zeros(batch.atoms, dtype=torch.int64),
        site_orders=zeros(batch.atoms, dtype=torch.int32),
        slot=batch.slot,
        orders=zeros(batch.slots, dtype=torch.int64),
        repeats=zeros(batch.slots, dtype=torch.bool),
        rotations=zeros(batch.slots, 9, MOST_OPERATIONS, dtype=torch.float64),
    )


class OrbitSearch:
    """A call fills `orbits`, to the precision of the edges. Without `mirrors`, it takes only rotations."""

    def __init__(self, batch: Batch, neighbours: Neighbours, mirrors: bool) -> None:
        self._batch = batch
        zeros = batch.device.zeros
        tolerance = TOLERANCE[neighbours.vectors.dtype]
        self.orbits = _new_orbits(batch)
        self._searched = zeros(batch.slots, dtype=torch.bool)
        self._most_atoms = MOST_ATOMS_ON_A_GPU if batch.device.triton else batch.atoms
        self._lattices = LatticeSearch(batch, self._searched, tolerance, mirrors)
        groups = self._lattices.groups
        self._survey = SiteSurvey(batch, neighbours, self.orbits, groups.bases, self._searched)
        scratch = Scratch(
            targets=zeros(batch.atoms, dtype=torch.int32),
            firsts=zeros(batch.atoms, dtype=torch.int32),
            images=zeros(MOST_OPERATIONS, batch.atoms, dtype=torch.int32),
            operations=zeros(batch.slots, MOST_OPERATIONS, dtype=torch.int32),
        )
        members = batch.members._replace(active=self._searched)
        self._find = _find_orbits.bind(
            batch.slots, self.orbits, scratch, self._survey.sites, groups, members, tolerance, threaded=None
        )

    def __call__(self) -> None:
        torch.logical_and(self._batch.active, self._batch.size <= self._most_atoms, out=self._searched)
        self._lattices()
        self._survey()
        self._find()
