"""The preconditioner: a spring network on the current bonds, as a model of the Hessian.

Under atom moves u and a strain e, the bond D from atom i to j stretches by x = u_j - u_i + e D and stores
k (n.x)^2 / 2 + k SIDEWAYS |x|^2 / 2, with n = D / |D|. Weak springs to the rest frame make the network definite.
It is solved by conjugate gradients without a matrix, so the cost is linear in atoms. A lane is an atom.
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
from cellsmith.potentials.matrices import array, load_matrix, load_vector, scaled
from cellsmith.potentials.neighbours import Neighbours

T = dict(
    k=1.25,
    power=3.5,
    decay=4.0,
    side=0.08,
    anchor=0.1,
    bulk=0.02,
    reach=2.2,
    tol=0.01,
    strain=3.0,
    sdecay=4.0,
    rad=0.0,
    rpow=0.0,
)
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
    nearest: Pointer,
    slot: Pointer,
    active: Pointer,
    numbers: Pointer,
    radii: Pointer,
    atoms: Value,
    width: Value,
    *t: Any,
) -> None:
    """Bond b of an atom has partners[b, atom], and springs[b, :, atom] = D, k / |D|^2 and k SIDEWAYS."""
    t = dict(zip(T, [x.to(springs.dtype) for x in t]))
    atom = k.program * k.lanes + k.lane
    inside = atom < atoms
    count = k.where(active[slot.load(atom, inside)], counts.load(atom, inside), 0)
    made = k.variable(0, torch.int32, wide=True)
    on_atom, on_cell = (k.variable(0, springs.dtype, wide=True) for _ in range(2))
    for e in k.range(0, k.max(count)):
        exists = e < count
        other = index.load(atom * width + e, exists)
        bond = array(vectors.load((3 * atom + a) * width + e, exists) for a in range(3))
        r0 = (0.5 * (nearest.load(atom, inside) + nearest[other])).to(springs.dtype)
        rc = (radii[numbers.load(atom, inside)] + radii[numbers[other]]).to(springs.dtype)
        r0 = r0 + t["rad"] * (rc - r0)
        d = k.sqrt(bond @ bond)
        base = t["k"] * k.exp(t["power"] * k.log(2.5 / r0) + t["rpow"] * k.log(r0 / rc))
        stiffness, side = (
            base * k.exp(-t["decay"] * (d / r0 - 1)),
            t["side"] * base * k.exp(-t["sdecay"] * (d / r0 - 1)),
        )
        keep = exists & (d < t["reach"] * r0)
        partners.store(made * atoms + atom, other, keep)
        for n, item in enumerate([*bond, stiffness / (d * d), side]):
            springs.store((5 * made + n) * atoms + atom, item, keep)
        made += keep
        on_atom += k.where(keep, stiffness / 3 + side, 0.0)
        on_cell += k.where(keep, (stiffness / 12 + side / 6) * d * d, 0.0)
    bonds.store(atom, made, inside)
    diagonal.store(atom, on_atom + t["anchor"], inside)
    diagonal.store(atom + atoms, on_cell, inside)


class _Network:
    """One slot's springs, in a kernel. Its vectors hold the strain itself in the cell's rows."""

    def __init__(self, k: Trace, args: tuple, layout: tuple) -> None:
        self.k, self.layout, self.atoms = k, layout, layout[2]
        (
            self.bonds,
            self.partners,
            self.springs,
            self.diagonal,
            self.free,
            self.strains,
            volumes,
            anchor,
            bulk,
        ) = args
        self.start, self.size = layout[0][k.program], layout[1][k.program]
        self.dtype, self.cell = self.springs.dtype, self.atoms // 3 + k.program
        self.anchor = anchor.to(self.dtype)
        self.bulk = (bulk * volumes[k.program]).to(self.dtype) + 1e-3
        total = k.variable(0, self.dtype, wide=True)
        for atom, exists in span(k, self.start, self.size):
            total += self.diagonal.load(atom + self.atoms, exists)
        self.cell_diagonal = k.sum(total) + self.bulk

    def project(self, strain: np.ndarray) -> np.ndarray:
        return load_vector(self.strains, self.k.program, length=81).reshape(9, 9) @ strain.ravel()

    def multiply(self, out: Pointer, v: Pointer) -> None:
        k, strain = self.k, load_matrix(v, self.cell)
        virial = array(k.variable(0, self.dtype, wide=True) for _ in range(9))
        for atom, exists in span(k, self.start, self.size):
            own, count = load_vector(v, atom, exists), self.bonds.load(atom, exists)
            total = [k.variable(self.anchor * u, self.dtype, wide=True) for u in own]
            for b in k.range(0, k.max(count)):
                real = b.to(torch.int32) < count
                *vector, along, side = (
                    self.springs.load(atom + (5 * b + n) * self.atoms, real) for n in range(5)
                )
                bond = array(vector)
                stretch = (
                    load_vector(v, self.partners.load(atom + b * self.atoms, real), real)
                    - own
                    + strain @ bond
                )
                pull = scaled(bond, along * (bond @ stretch)) + scaled(stretch, side)
                for a in range(3):
                    total[a] += -pull[a]
                    for c in range(3):
                        virial[3 * a + c] += pull[a] * bond[c]
            matrices.store(out, atom, array(total) * load_vector(self.free, atom, exists), exists)
        stress = array(0.5 * k.sum(item) for item in virial) + scaled(strain, self.bulk).ravel()
        matrices.store(out, self.cell, self.project(stress))
        k.barrier()

    def jacobi(self, item: Value, exists: Value, of_cell: bool) -> Value:
        return self.cell_diagonal if of_cell else self.diagonal.load(item // 3, exists) + 1e-30


@kernel
def _solve(
    k: Trace, x: Pointer, r: Pointer, p: Pointer, q: Pointer, active: Pointer, tol: Value, *args: Any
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
        goal = rho * (tol * tol).to(x.dtype)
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
        from ase.data import covalent_radii

        self.radii = b.device.tensor(covalent_radii)

    def bind(self, neighbours: Neighbours) -> None:
        b, self.neighbours = self.problem.batch, neighbours
        self.partners = b.device.zeros(neighbours.width, b.atoms, dtype=torch.int32)
        self.springs = b.device.zeros(neighbours.width, 5, b.atoms)

    def update(self) -> None:
        b, n = self.problem.batch, self.neighbours
        own, lists = (
            (self.bonds, self.partners, self.springs, self.diagonal),
            (n.counts, n.index, n.vectors, n.nearest),
        )
        _connect(
            blocks(b.atoms, b.device.lanes),
            *own,
            *lists,
            b.slot,
            b.active,
            b.numbers,
            self.radii,
            b.atoms,
            n.width,
            *map(float, T.values()),
        )

    def solve(self, v: Tensor) -> Tensor:
        problem, b, vectors, dtype = (
            self.problem,
            self.problem.batch,
            self.problem.vectors,
            self.springs.dtype,
        )
        sizes = b.size[:, None, None]  # a cell's rows are its strain times its atoms
        r = torch.cat([vectors.atoms(v), (vectors.cells(v) * sizes).view(-1, 3)]).to(dtype)
        x, p, q = r.new_zeros(3, *r.shape)
        network = (
            self.bonds,
            self.partners,
            self.springs,
            self.diagonal,
            problem.free.to(dtype),
            problem.strains.to(dtype),
        )
        volumes = problem.first_volume * problem.growth
        _solve(
            b.slots,
            x,
            r,
            p,
            q,
            b.active,
            T["tol"],
            *network,
            volumes,
            T["anchor"],
            T["bulk"],
            *vectors.layout,
            lanes=vectors.lanes,
        )
        x = x.double()
        return torch.cat([vectors.atoms(x), problem.project_strain(vectors.cells(x) * sizes).view(-1, 3)])

    def length(self, move: Tensor) -> Tensor:
        """The longest move of an atom, or of the end of a typical bond under the strain."""
        vectors, sizes = self.problem.vectors, self.problem.batch.size[:, None, None]
        return vectors.longest(
            torch.cat([vectors.atoms(move), (vectors.cells(move) * T["strain"] / sizes).view(-1, 3)])
        )
