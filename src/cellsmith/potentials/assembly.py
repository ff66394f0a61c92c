"""From the energies of atoms and the gradients on their edges to energy, forces and virial, in float64.

With G = dE/dv on the edge v from atom i to atom j, F_i gains G, F_j loses it, and the virial gains v G^T.
Each atom fetches what its neighbours owe it, so there are no atomic additions and the order is fixed.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value, Variable
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.batch import Batch, Membership, Observables
from cellsmith.potentials.neighbours import EdgeLists, Neighbours


class Contribution(NamedTuple, Generic[Array]):
    """Of one term."""

    energies: Array  # [atoms]
    gradients: Array  # [atoms, 3, width]
    virials: Array  # [atoms, 9]


def _owed(
    k: Trace, gradients: Pointer, edges: EdgeLists[Pointer, Value], atom: Value, own: Value
) -> list[Value]:
    """The gradient on the reverse of the atom's edge `own`, in one of the lanes."""
    other = edges.partners[own]
    code = (-edges.images[own]).to(torch.int32)
    owed = [k.variable(0, gradients.dtype, wide=True) for _ in range(3)]
    for edge, exists in edges.of(k, other):
        reverse = exists & (edges.partners[edge] == atom.to(torch.int32)) & (edges.images[edge] == code)
        for a in range(3):
            owed[a] += gradients.load(edges.component(other, edge, a), reverse)
    return list(owed)


def own_sums(
    k: Trace, gradients: Pointer, edges: EdgeLists[Pointer, Value], atom: Value
) -> tuple[list[Variable], np.ndarray]:
    """Over an atom's own edges: its force, still to be added over the lanes, and its virial."""
    force = [k.variable(0, torch.float64, wide=True) for _ in range(3)]
    virial = [k.variable(0, torch.float64, wide=True) for _ in range(9)]
    for edge, exists in edges.of(k, atom):
        vector = edges.vector(atom, edge, exists)
        for a in range(3):
            gradient = gradients.load(edges.component(atom, edge, a), exists).to(torch.float64)
            force[a] += gradient
            for b in range(3):
                virial[3 * a + b] += gradient * vector[b]
    pairs = [virial[3 * a + b] + virial[3 * b + a] for a in range(3) for b in range(3)]
    return force, matrices.array(0.5 * k.sum(pair) for pair in pairs)


@kernel
def _forces(
    k: Trace,
    total: Observables[Pointer],
    term: Contribution[Pointer],
    edges: EdgeLists[Pointer, Value],
    members: Membership[Pointer],
) -> None:
    atom = k.program
    with k.when(members.active[members.slot[atom]]):
        force, virial = own_sums(k, term.gradients, edges, atom)
        for own in edges.each(k, atom):
            for a, owed in enumerate(_owed(k, term.gradients, edges, atom, own)):
                force[a] += -owed
        energy = total.energies[atom] + term.energies[atom]
        sums = [total.forces[3 * atom + a] + k.sum(force[a]) for a in range(3)]
        k.barrier()
        total.energies[atom] = energy
        matrices.store(total.forces, atom, matrices.array(sums))
        matrices.store(term.virials, atom, virial)


@kernel
def _totals(
    k: Trace, total: Observables[Pointer], energies: Pointer, virials: Pointer, members: Membership[Pointer]
) -> None:
    slot = k.program
    with k.when(members.active[slot]):
        energy = k.variable(0, torch.float64, wide=True)
        virial = [k.variable(0, torch.float64, wide=True) for _ in range(9)]
        for atom, exists in span(k, members.start[slot], members.size[slot]):
            energy += energies.load(atom, exists)
            for i in range(9):
                virial[i] += virials.load(9 * atom + i, exists)
        new_energy = total.energy[slot] + k.sum(energy)
        new_virial = [total.virial[9 * slot + i] + k.sum(virial[i]) for i in range(9)]
        k.barrier()
        total.energy[slot] = new_energy
        for i in range(9):
            total.virial[9 * slot + i] = new_virial[i]


def new_contribution(batch: Batch, neighbours: Neighbours) -> Contribution[Tensor]:
    virials = batch.device.zeros(batch.atoms, 9, dtype=torch.float64)
    return Contribution(torch.zeros_like(batch.energies), torch.zeros_like(neighbours.vectors), virials)


def bind_forces(
    batch: Batch, term: Contribution[Tensor], neighbours: Neighbours, chosen: Tensor
) -> Callable[[], None]:
    """The call that adds a term's energies and forces to those of the atoms in the chosen slots."""
    members = batch.members._replace(active=chosen)
    return _forces.bind(batch.atoms, batch.observables, term, neighbours.edges, members, threaded=None)


def bind_totals(batch: Batch, energies: Tensor, virials: Tensor) -> Callable[[], None]:
    """The call that adds a term's energies and virials of atoms to those of their slots."""
    return _totals.bind(batch.slots, batch.observables, energies, virials, batch.members, threaded=None)


class Assembly:
    """A term fills the energies and gradients of `term`. A call then adds them to the batch's observables."""

    def __init__(self, batch: Batch, neighbours: Neighbours) -> None:
        self.term = new_contribution(batch, neighbours)
        self._forces = bind_forces(batch, self.term, neighbours, batch.active)
        self._totals = bind_totals(batch, self.term.energies, self.term.virials)

    def __call__(self) -> None:
        self._forces()
        self._totals()
