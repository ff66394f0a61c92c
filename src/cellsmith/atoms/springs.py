"""The preconditioner: a spring network on the current bonds, as a model of the Hessian.

Under atom moves u and a strain e, the bond D from atom i to j, of length d and direction n, stretches by
x = u_j - u_i + e D. It stores k (n.x)^2 / 2 + s |x|^2 / 2, with

    k = STIFFNESS (2.5 A / r0)^4 exp(-6 (d / r0 - 1)),    s = SIDEWAYS (2.5 A / r0)^4 exp(-3 (d / r0 - 1)).

r0 blends the two atoms' nearest-neighbour distances with their covalent radii. A term in tr(e)^2 stands for
the electron gas, and weak springs to the rest frame make the network definite. It is solved by conjugate
gradients without a matrix, so the cost is linear in atoms. A lane is an atom.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cellsmith.atoms.problem import Problem
from cellsmith.atoms.vectors import dot, items
from cellsmith.core.kernel import blocks, kernel
from cellsmith.core.trace import Pointer, Trace, Value
from cellsmith.potentials import matrices
from cellsmith.potentials.batch import span
from cellsmith.potentials.matrices import IDENTITY, array, load_matrix, load_vector, scaled
from cellsmith.potentials.neighbours import Neighbours

# Tuned for the fewest force calls; docs/performance-relax.md says on what.
STIFFNESS, SIDEWAYS, ANCHOR = 2.3, 0.16, 0.1  # eV/A^2
COVALENT_SHARE = 0.35  # of r0
REACH = 1.8  # r0; longer bonds get no spring
BULK, VOLUME_SHARE = 0.005, 0.35  # eV/A^3 against any strain; of the springs' own resistance, against tr(e)
BOND = 3.0  # A: a strain counts as the move that it gives the end of such a bond
MOST_ITERATIONS = 200


@kernel
def _connect(
    k: Trace,
    bonds: Pointer,
    partners: Pointer,
    springs: Pointer,
    diagonal: Pointer,
    counts: Pointer,
    index: Pointer,
    vectors: Pointer,
    radii: Pointer,
    slot: Pointer,
    active: Pointer,
    atoms: Value,
    width: Value,
) -> None:
    """Bond b of an atom has partners[b, atom], and springs[b, :, atom] = D, k / d^2 and s."""
    atom = k.program * k.lanes + k.lane
    inside = atom < atoms
    count = k.where(active[slot.load(atom, inside)], counts.load(atom, inside), 0)
    made = k.variable(0, torch.int32, wide=True)
    on_atom, on_cell = (k.variable(0, springs.dtype, wide=True) for _ in range(2))
    for e in k.range(0, k.max(count)):
        exists = e < count
        other = index.load(atom * width + e, exists)
        bond = array(vectors.load((3 * atom + a) * width + e, exists) for a in range(3))
        d, r0 = k.sqrt(bond @ bond), radii.load(atom, inside) + radii[other]
        size, decay = (2.5 / r0) ** 4, k.exp(-3 * (d / r0 - 1))
        along, side = STIFFNESS * size * decay**2, SIDEWAYS * size * decay
        keep = exists & (d < REACH * r0)
        partners.store(made * atoms + atom, other, keep)
        for n, item in enumerate([*bond, along / (d * d), side]):
            springs.store((5 * made + n) * atoms + atom, item, keep)
        made += keep
        on_atom += k.where(keep, along / 3 + side, 0.0)
        on_cell += k.where(keep, (along / 12 + side / 6) * d * d, 0.0)
    bonds.store(atom, made, inside)
    diagonal.store(atom, on_atom + ANCHOR, inside)
    diagonal.store(atom + atoms, on_cell, inside)


class _Network:
    """One slot's springs, in a kernel. Its vectors hold the strain itself in the cell's rows."""

    def __init__(self, k: Trace, args: tuple, layout: tuple) -> None:
        self.bonds, self.partners, self.springs, self.diagonal, self.free, self.strains, volumes = args
        self.k, self.start, self.size, self.atoms = k, layout[0][k.program], layout[1][k.program], layout[2]
        self.dtype, self.cell = self.springs.dtype, self.atoms // 3 + k.program
        self.bulk = (BULK * volumes[k.program]).to(self.dtype) + 1e-3
        total = k.variable(0, self.dtype, wide=True)
        for atom, exists in span(k, self.start, self.size):
            total += self.diagonal.load(atom + self.atoms, exists)
        self.cell_diagonal = k.sum(total) + self.bulk

    def multiply(self, out: Pointer, v: Pointer) -> None:
        k, strain = self.k, load_matrix(v, self.cell)
        virial = array(k.variable(0, self.dtype, wide=True) for _ in range(9))
        for atom, exists in span(k, self.start, self.size):
            own, count = load_vector(v, atom, exists), self.bonds.load(atom, exists)
            total = [k.variable(ANCHOR * u, self.dtype, wide=True) for u in own]
            for b in k.range(0, k.max(count)):
                real = b.to(torch.int32) < count
                spring = array(self.springs.load(atom + (5 * b + n) * self.atoms, real) for n in range(5))
                bond, along, side = spring[:3], spring[3], spring[4]
                partner = self.partners.load(atom + b * self.atoms, real)
                stretch = load_vector(v, partner, real) - own + strain @ bond
                pull = scaled(bond, along * (bond @ stretch)) + scaled(stretch, side)
                for a in range(3):
                    total[a] += -pull[a]
                    for c in range(3):
                        virial[3 * a + c] += pull[a] * bond[c]
            matrices.store(out, atom, array(total) * load_vector(self.free, atom, exists), exists)
        gas = scaled(IDENTITY, VOLUME_SHARE * self.cell_diagonal * np.trace(strain))
        stress = array(0.5 * k.sum(item) for item in virial) + (scaled(strain, self.bulk) + gas).ravel()
        matrices.store(out, self.cell, load_vector(self.strains, k.program, length=81).reshape(9, 9) @ stress)
        k.barrier()

    def jacobi(self, item: Value, exists: Value, of_cell: bool) -> Value:
        return self.cell_diagonal if of_cell else self.diagonal.load(item // 3, exists) + 1e-30


@kernel
def _solve(
    k: Trace, x: Pointer, r: Pointer, p: Pointer, q: Pointer, active: Pointer, tolerance: Value, *args: Any
) -> None:
    """Add P^-1 r to x."""
    layout = args[-3:]
    with k.when(active[k.program]):
        network = _Network(k, args[:-3], layout)

        def measure() -> Value:
            """Leave the Jacobi-scaled residual in q, and return its product with the residual."""
            for part, (item, exists) in enumerate(items(k, *layout)):
                q.store(item, r.load(item, exists) / network.jacobi(item, exists, part == 1), exists)
            return dot(k, q, r, layout)

        rho, beta = k.variable(measure(), x.dtype), k.variable(0, x.dtype)
        goal = rho * (tolerance**2).to(x.dtype)
        for _ in k.range(0, MOST_ITERATIONS):
            with k.when(rho > goal):
                for item, exists in items(k, *layout):
                    p.store(item, q.load(item, exists) + beta * p.load(item, exists), exists)
                k.barrier()
                network.multiply(q, p)
                alpha = rho / dot(k, p, q, layout)
                for item, exists in items(k, *layout):
                    x.store(item, x.load(item, exists) + alpha * p.load(item, exists), exists)
                    r.store(item, r.load(item, exists) - alpha * q.load(item, exists), exists)
                new = measure()
                beta.set(new / rho)
                rho.set(new)


class Springs:
    def __init__(self, problem: Problem) -> None:
        self.problem, b = problem, problem.batch
        self.bonds = b.device.zeros(b.atoms, dtype=torch.int32)
        self.diagonal = b.device.zeros(2, b.atoms)

    def bind(self, neighbours: Neighbours) -> None:
        b, self.neighbours = self.problem.batch, neighbours
        self.partners = b.device.zeros(neighbours.width, b.atoms, dtype=torch.int32)
        self.springs = b.device.zeros(neighbours.width, 5, b.atoms)
        self.network = (self.bonds, self.partners, self.springs, self.diagonal)

    def update(self) -> None:
        b, n = self.problem.batch, self.neighbours
        radii = ((1 - COVALENT_SHARE) / 2 * n.nearest + COVALENT_SHARE * self.problem.radii).to(
            b.device.dtype
        )
        lists = (n.counts, n.index, n.vectors, radii)
        _connect(blocks(b.atoms, b.device.lanes), *self.network, *lists, b.slot, b.active, b.atoms, n.width)

    def solve(self, v: Tensor, tolerance: float) -> Tensor:
        problem, dtype = self.problem, self.springs.dtype
        b, vectors = problem.batch, problem.vectors
        sizes = b.size[:, None, None]  # a cell's rows are its strain times its atoms
        r = vectors.join(vectors.atoms(v), vectors.cells(v) * sizes).to(dtype)
        x, p, q = r.new_zeros(3, *r.shape)
        freedom = (problem.free.to(dtype), problem.strains.to(dtype), problem.volume)
        args = (b.active, tolerance, *self.network, *freedom, *vectors.layout)
        _solve(b.slots, x, r, p, q, *args, lanes=vectors.lanes)
        x = x.double()
        return vectors.join(vectors.atoms(x), problem.project_strain(vectors.cells(x) * sizes))

    def length(self, move: Tensor) -> Tensor:
        """The longest move of an atom, or of the end of a bond under the strain."""
        vectors, sizes = self.problem.vectors, self.problem.batch.size[:, None, None]
        return vectors.longest(vectors.join(vectors.atoms(move), vectors.cells(move) * BOND / sizes))
