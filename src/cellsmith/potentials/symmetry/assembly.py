"""Energy, forces and virial of a symmetric structure, from the gradients G on its distinct edges, in float64.

Each G is already weighted by its edge's orbit. On the edge from the representative q to the atom j, q gains
G. The representative of j loses (|H_j| / |H_q|) G R_j, where H is a site's group and R_j is in the coset of
j. Every atom then takes the mean of its representative's force and virial over its own coset. As without
symmetry, each atom fetches what it is owed, so the order of the sums is fixed.
"""

from typing import Generic, NamedTuple

import torch

from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.matrices import array, load_matrix, load_vector
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.assembly import Contribution, bind_forces, bind_totals, new_contribution, own_sums
from cellsmith.potentials.batch import Batch, Observables
from cellsmith.potentials.neighbours import EdgeLists, Neighbours, bit_length
from cellsmith.potentials.symmetry.orbits import Orbits


class _Sums(NamedTuple, Generic[Array]):
    """Of each representative, before the mean over a coset."""

    energies: Array
    forces: Array
    virials: Array
    debtors: Array  # [atoms, width]: the representative of each edge's partner


@kernel
def _own_edges(
    k: Trace,
    sums: _Sums[Pointer],
    term: Contribution[Pointer],
    edges: EdgeLists[Pointer, Value],
    orbits: Orbits[Pointer],
) -> None:
    """Sum a representative's own edges, and replace each G by G R_j / |H_q|."""
    atom = k.program
    with k.when(orbits.is_computed[atom] & orbits.is_symmetric(atom)):
        force, virial = own_sums(k, term.gradients, edges, atom)
        sums.energies[atom] = term.energies[atom]
        matrices.store(sums.forces, atom, array(map(k.sum, force)))
        matrices.store(sums.virials, atom, virial)
        share = 1 / orbits.site_orders[atom].to(torch.float64)
        for edge, exists in edges.of(k, atom):
            partner = edges.partners.load(edge, exists)
            sums.debtors.store(edge, orbits.representatives.load(partner, exists), exists)
            operation = bit_length(k, orbits.cosets.load(partner, exists)) - 1
            rotation = orbits.rotation(orbits.slot[atom], operation, exists)
            places = [edges.component(atom, edge, axis) for axis in range(3)]
            gradient = array(share * term.gradients.load(place, exists) for place in places)
            for place, item in zip(places, gradient @ rotation, strict=True):
                term.gradients.store(place, item, exists)


@kernel
def _owed_edges(
    k: Trace,
    sums: _Sums[Pointer],
    gradients: Pointer,
    edges: EdgeLists[Pointer, Value],
    orbits: Orbits[Pointer],
) -> None:
    """Visit each orbit that a representative has an edge to, once."""
    atom = k.program
    with k.when(orbits.is_computed[atom] & orbits.is_symmetric(atom)):
        owed = [k.variable(0, torch.float64, wide=True) for _ in range(3)]
        first = atom * edges.width
        for own in edges.each(k, atom):
            other = sums.debtors[own]
            visits = k.variable(0, torch.int32, wide=True)
            for earlier, exists in span(k, first, own - first):
                visits += exists & (sums.debtors.load(earlier, exists) == other.to(torch.int32))
            with k.when(k.sum(visits) == 0):
                for edge, exists in edges.of(k, other):
                    leads_back = exists & (sums.debtors.load(edge, exists) == atom.to(torch.int32))
                    for axis, total in enumerate(owed):
                        total += gradients.load(edges.component(other, edge, axis), leads_back)
        site_order = orbits.site_orders[atom].to(torch.float64)
        force = load_vector(sums.forces, atom) - array(site_order * k.sum(total) for total in owed)
        k.barrier()
        matrices.store(sums.forces, atom, force)


@kernel
def _share_out(
    k: Trace,
    total: Observables[Pointer],
    term: Contribution[Pointer],
    sums: _Sums[Pointer],
    orbits: Orbits[Pointer],
) -> None:
    """A program is an atom, and a lane is an operation."""
    atom = k.program
    with k.when(orbits.is_symmetric(atom)):
        source = orbits.representatives[atom]
        force = load_vector(sums.forces, source)
        virial = load_matrix(sums.virials, source)
        means = [k.variable(0, torch.float64, wide=True) for _ in range(3 + 9)]
        for operation, exists in span(k, 0, orbits.orders[orbits.slot[atom]]):
            is_in_coset = exists & ((orbits.cosets[atom] >> operation) & 1 == 1)
            rotation = orbits.rotation(orbits.slot[atom], operation, is_in_coset)
            rotated = [*(rotation @ force), *(rotation @ virial @ rotation.T).flat]
            for mean, item in zip(means, rotated, strict=True):
                mean += item
        share = 1 / orbits.site_orders[atom].to(torch.float64)
        own = array(share * k.sum(mean) for mean in means)
        new_force = load_vector(total.forces, atom) + own[:3]
        new_energy = total.energies[atom] + sums.energies[source]
        k.barrier()
        term.energies[atom] = sums.energies[source]
        total.energies[atom] = new_energy
        matrices.store(total.forces, atom, new_force)
        matrices.store(term.virials, atom, own[3:])


class OrbitAssembly:
    """As `Assembly`, for a term that fills `term` on the representatives and their `distinct` edges only."""

    def __init__(
        self,
        batch: Batch,
        neighbours: Neighbours,
        distinct: EdgeLists[torch.Tensor, int],
        orbits: Orbits[torch.Tensor],
    ) -> None:
        self._batch = batch
        self._orders = orbits.orders
        self._is_plain = torch.zeros_like(batch.active)
        self.term = term = new_contribution(batch, neighbours)
        sums = _Sums(*map(torch.zeros_like, (term.energies, batch.forces, term.virials, distinct.partners)))
        self._launches = [
            bind_forces(batch, term, neighbours, self._is_plain),
            _own_edges.bind(batch.atoms, sums, term, distinct, orbits, threaded=None),
            _owed_edges.bind(batch.atoms, sums, term.gradients, distinct, orbits, threaded=None),
            _share_out.bind(batch.atoms, batch.observables, term, sums, orbits, threaded=None),
            bind_totals(batch, term.energies, term.virials),
        ]

    def __call__(self) -> None:
        torch.logical_and(self._batch.active, self._orders == 0, out=self._is_plain)
        for launch in self._launches:
            launch()
