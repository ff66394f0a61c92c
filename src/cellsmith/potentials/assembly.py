"""From the energies of atoms and the gradients on their edges to energy, forces and virial, in float64.

With G = dE/dv on the edge v from atom i to atom j, F_i gains G, F_j loses it, and the virial gains v G^T.
Each atom fetches what its neighbours owe it, so there are no atomic additions and the order is fixed.
"""

import torch

from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.batch import Batch, span
from cellsmith.potentials.neighbours import Neighbours


@kernel
def _forces(
    k: Trace,
    forces: Pointer,
    virials: Pointer,
    gradients: Pointer,
    counts: Pointer,
    index: Pointer,
    images: Pointer,
    vectors: Pointer,
    slot: Pointer,
    active: Pointer,
    width: Value,
) -> None:
    atom = k.program
    with k.when(active[slot[atom]]):
        force = [k.variable(0, torch.float64, wide=True) for _ in range(3)]
        virial = [k.variable(0, torch.float64, wide=True) for _ in range(9)]
        for edge, exists in span(k, 3 * atom * width, counts[atom]):
            for a in range(3):
                gradient = gradients.load(edge + a * width, exists).to(torch.float64)
                force[a] += gradient
                for b in range(3):
                    virial[3 * a + b] += gradient * vectors.load(edge + b * width, exists)
        for own in k.range(atom * width, atom * width + counts[atom]):
            other, code = index[own], (-images[own]).to(torch.int32)
            owed = [k.variable(0, gradients.dtype, wide=True) for _ in range(3)]
            for edge, exists in span(k, other * width, counts[other]):
                reverse = exists & (index[edge] == atom.to(torch.int32)) & (images[edge] == code)
                for a in range(3):
                    owed[a] += gradients.load(edge + (2 * other + a) * width, reverse)
            for a in range(3):
                force[a] += -owed[a]
        for a in range(3):
            forces[3 * atom + a] = k.sum(force[a])
            for b in range(3):
                virials[9 * atom + 3 * a + b] = 0.5 * k.sum(virial[3 * a + b] + virial[3 * b + a])


@kernel
def _totals(
    k: Trace,
    energy: Pointer,
    virial: Pointer,
    energies: Pointer,
    virials: Pointer,
    starts: Pointer,
    sizes: Pointer,
    active: Pointer,
) -> None:
    slot = k.program
    with k.when(active[slot]):
        sums = [k.variable(0, torch.float64, wide=True) for _ in range(10)]
        for atom, exists in span(k, starts[slot], sizes[slot]):
            sums[9] += energies.load(atom, exists)
            for i in range(9):
                sums[i] += virials.load(9 * atom + i, exists)
        energy[slot] = k.sum(sums[9])
        for i in range(9):
            virial[9 * slot + i] = k.sum(sums[i])


class Assembly:
    """A potential fills `energies` and `gradients`, then calls this."""

    def __init__(self, batch: Batch, neighbours: Neighbours) -> None:
        self.batch, self.neighbours = batch, neighbours
        self.energies = batch.energies
        self.gradients = torch.zeros_like(neighbours.vectors)
        self._virials = batch.device.zeros(batch.atoms, 9, dtype=torch.float64)

    def __call__(self) -> None:
        b, n = self.batch, self.neighbours
        lists = (n.counts, n.index, n.images, n.vectors)
        _forces(b.atoms, b.forces, self._virials, self.gradients, *lists, b.slot, b.active, n.width)
        _totals(b.slots, b.energy, b.virial, self.energies, self._virials, b.start, b.size, b.active)
