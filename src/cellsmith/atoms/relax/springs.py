"""The preconditioner: a spring network on the current bonds, as a model of the Hessian.

Under atom moves u and a strain e, the bond D from atom i to j, of length d and direction n, stretches by
x = u_j - u_i + e D. It stores k (n.x)^2 / 2 + s |x|^2 / 2, with

    k = STIFFNESS (2.5 A / r0)^4 exp(-6 (d / r0 - 1)),    s = SIDEWAYS (2.5 A / r0)^4 exp(-3 (d / r0 - 1)).

r0 blends the two atoms' nearest-neighbour distances with their covalent radii. A term in tr(e)^2 stands for
the electron gas, and weak springs to the rest frame make the network definite. It is solved by conjugate
gradients without a matrix, so the cost is linear in atoms. A lane is an atom.
"""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.atoms.relax.problem import Problem
from cellsmith.atoms.space.vectors import Rows, dot, items, longest
from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, blocks, kernel
from cellsmith.core.kernels.matrices import IDENTITY, array, load_matrix, load_vector, scaled
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.batch import Batch, Membership
from cellsmith.potentials.neighbours import EdgeLists, Neighbours

# Tuned for the fewest force calls; docs/performance-relax.md says on what.
STIFFNESS = 2.3  # eV/A^2, along a bond
SIDEWAYS = 0.16  # eV/A^2, in any direction
ANCHOR = 0.1  # eV/A^2, to the rest frame
USUAL_LENGTH = 2.5  # A, the r0 at which those hold
DECAY = 3  # of the sideways stiffness with d / r0; along the bond it is twice that
COVALENT_SHARE = 0.35  # of r0
REACH = 1.8  # r0; longer bonds get no spring
BULK = 0.005  # eV/A^3, against any strain
VOLUME_SHARE = 0.35  # of the springs' own resistance, against tr(e)
BOND = 3.0  # A: a strain counts as the move that it gives the end of such a bond

LEAST_BULK = 1e-3  # eV, which keeps the Hessian definite for a cell without volume
TINY = 1e-30  # keeps a lane without an atom from dividing by zero
MOST_ITERATIONS = 200
SPRING_ITEMS = 5  # D, k / d^2 and s


class SpringNetwork(NamedTuple, Generic[Array]):
    bonds: Array  # [atoms]: how many each has
    partners: Array  # [bond, atoms]
    springs: Array  # [bond, SPRING_ITEMS, atoms]
    diagonal: Array  # [2, atoms]: of the Hessian, for the atom, and its share of that for the cell


@kernel
def _connect(
    k: Trace,
    network: SpringNetwork[Pointer],
    edges: EdgeLists[Pointer, Value],
    radii: Pointer,
    members: Membership[Pointer],
    atoms: Value,
) -> None:
    atom = k.program * k.lanes + k.lane
    inside = atom < atoms
    count = k.where(members.active[members.slot.load(atom, inside)], edges.counts.load(atom, inside), 0)
    made = k.variable(0, torch.int32, wide=True)
    on_atom = k.variable(0, network.springs.dtype, wide=True)
    on_cell = k.variable(0, network.springs.dtype, wide=True)
    for n in k.range(0, k.max(count)):
        exists = n < count
        edge = atom * edges.width + n
        other = edges.partners.load(edge, exists)
        bond = array(edges.vector(atom, edge, exists))
        d = k.sqrt(bond @ bond)
        r0 = radii.load(atom, inside) + radii[other]
        size = (USUAL_LENGTH / r0) ** 4
        decay = k.exp(-DECAY * (d / r0 - 1))
        along = STIFFNESS * size * decay**2
        side = SIDEWAYS * size * decay
        keep = exists & (d < REACH * r0)
        network.partners.store(made * atoms + atom, other, keep)
        for place, item in enumerate([*bond, along / (d * d), side]):
            network.springs.store((SPRING_ITEMS * made + place) * atoms + atom, item, keep)
        made += keep
        on_atom += k.where(keep, along / 3 + side, 0.0)
        on_cell += k.where(keep, (along / 12 + side / 6) * d * d, 0.0)
    network.bonds.store(atom, made, inside)
    network.diagonal.store(atom, on_atom + ANCHOR, inside)
    network.diagonal.store(atom + atoms, on_cell, inside)


class Spring(NamedTuple):
    """One of each lane's atom, in a kernel."""

    exists: Value
    partner: Value
    bond: np.ndarray
    along: Value
    side: Value

    def pull(self, stretch: np.ndarray) -> np.ndarray:
        return scaled(self.bond, self.along * (self.bond @ stretch)) + scaled(stretch, self.side)


def springs_of(
    k: Trace, network: SpringNetwork[Pointer], atoms: Value, atom: Value, exists: Value
) -> Iterator[Spring]:
    """`atoms` is the batch's number of rows."""
    count = network.bonds.load(atom, exists)
    for n in k.range(0, k.max(count)):
        real = n.to(torch.int32) < count
        places = [atom + (SPRING_ITEMS * n + item) * atoms for item in range(SPRING_ITEMS)]
        *bond, along, side = [network.springs.load(place, real) for place in places]
        yield Spring(real, network.partners.load(atom + n * atoms, real), array(bond), along, side)


class Bonds:
    """The network of a batch. `radii` are its atoms' covalent ones."""

    def __init__(self, batch: Batch, neighbours: Neighbours, radii: Tensor) -> None:
        self._batch = batch
        self._neighbours = neighbours
        self._radii = radii
        zeros = batch.device.zeros
        self.network = SpringNetwork(
            bonds=zeros(batch.atoms, dtype=torch.int32),
            partners=zeros(neighbours.width, batch.atoms, dtype=torch.int32),
            springs=zeros(neighbours.width, SPRING_ITEMS, batch.atoms),
            diagonal=zeros(2, batch.atoms),
        )

    def update(self, chosen: Tensor) -> None:
        """Other slots than the chosen get no springs."""
        batch = self._batch
        radii = (1 - COVALENT_SHARE) / 2 * self._neighbours.nearest + COVALENT_SHARE * self._radii
        programs = blocks(batch.atoms, batch.device.lanes)
        members = batch.members._replace(active=chosen)
        edges = self._neighbours.edges
        _connect(programs, self.network, edges, radii.to(batch.device.dtype), members, batch.atoms)


class Allowed(NamedTuple, Generic[Array]):
    free: Array  # [atoms, 3, 3]: the projector on the directions in which each may move
    strains: Array  # [slots, 9, 9]: the projector on those allowed
    volumes: Array


class Iterates(NamedTuple, Generic[Array]):
    """Of conjugate gradients: solution, residual, direction, and a field for products."""

    x: Array
    r: Array
    p: Array
    q: Array


class _Hessian:
    """One slot's springs, in a kernel. Its vectors hold the strain itself in the cell's rows."""

    def __init__(
        self, k: Trace, network: SpringNetwork[Pointer], allowed: Allowed[Pointer], rows: Rows[Pointer, Value]
    ) -> None:
        self.k = k
        self.network = network
        self.allowed = allowed
        self.start = rows.starts[k.program]
        self.size = rows.sizes[k.program]
        self.atoms = rows.atoms
        self.dtype = network.springs.dtype
        self.cell = rows.atoms // 3 + k.program  # in matrices
        self.bulk = (BULK * allowed.volumes[k.program]).to(self.dtype) + LEAST_BULK
        total = k.variable(0, self.dtype, wide=True)
        for atom, exists in span(k, self.start, self.size):
            total += network.diagonal.load(atom + self.atoms, exists)
        self.cell_diagonal = k.sum(total) + self.bulk

    def multiply(self, out: Pointer, v: Pointer) -> None:
        k = self.k
        strain = load_matrix(v, self.cell)
        virial = array(k.variable(0, self.dtype, wide=True) for _ in range(9))
        for atom, exists in span(k, self.start, self.size):
            own = load_vector(v, atom, exists)
            total = [k.variable(ANCHOR * u, self.dtype, wide=True) for u in own]
            for spring in springs_of(k, self.network, self.atoms, atom, exists):
                pull = spring.pull(load_vector(v, spring.partner, spring.exists) - own + strain @ spring.bond)
                for a in range(3):
                    total[a] += -pull[a]
                    for c in range(3):
                        virial[3 * a + c] += pull[a] * spring.bond[c]
            free = array(item.to(self.dtype) for item in load_matrix(self.allowed.free, atom, exists).flat)
            matrices.store(out, atom, free.reshape(3, 3) @ array(total), exists)
        gas = scaled(IDENTITY, VOLUME_SHARE * self.cell_diagonal * np.trace(strain))
        stress = array(0.5 * k.sum(item) for item in virial) + (scaled(strain, self.bulk) + gas).ravel()
        self.store_allowed(out, stress)
        k.barrier()

    def store_allowed(self, out: Pointer, strain: np.ndarray) -> None:
        """Put the allowed part of these nine numbers in the cell's rows."""
        for item, exists in span(self.k, 0, 9):
            row = load_vector(self.allowed.strains, 9 * self.k.program + item, exists, length=9)
            out.store(9 * self.cell + item, array(p.to(out.dtype) for p in row) @ strain, exists)

    def jacobi(self, item: Value, exists: Value, of_cell: bool) -> Value:
        return self.cell_diagonal if of_cell else self.network.diagonal.load(item // 3, exists) + TINY


def _iterate(
    k: Trace, hessian: _Hessian, iterates: Iterates[Pointer], tolerance: Value, rows: Rows[Pointer, Value]
) -> None:
    """Add P^-1 r to x."""
    x, r, p, q = iterates

    def measure() -> Value:
        """Leave the Jacobi-scaled residual in q, and return its product with the residual."""
        for (item, exists), of_cell in zip(items(k, rows), (False, True), strict=True):
            q.store(item, r.load(item, exists) / hessian.jacobi(item, exists, of_cell), exists)
        return dot(k, q, r, rows)

    rho = k.variable(measure(), x.dtype)
    beta = k.variable(0, x.dtype)
    goal = rho * (tolerance**2).to(x.dtype)
    for _ in k.range(0, MOST_ITERATIONS):
        with k.when(rho > goal):
            for item, exists in items(k, rows):
                p.store(item, q.load(item, exists) + beta * p.load(item, exists), exists)
            k.barrier()
            hessian.multiply(q, p)
            alpha = rho / dot(k, p, q, rows)
            for item, exists in items(k, rows):
                x.store(item, x.load(item, exists) + alpha * p.load(item, exists), exists)
                r.store(item, r.load(item, exists) - alpha * q.load(item, exists), exists)
            new = measure()
            beta.set(new / rho)
            rho.set(new)


@kernel
def _solve(
    k: Trace,
    out: Pointer,
    v: Pointer,
    iterates: Iterates[Pointer],
    network: SpringNetwork[Pointer],
    allowed: Allowed[Pointer],
    active: Pointer,
    tolerance: Value,
    rows: Rows[Pointer, Value],
) -> None:
    """out = P^-1 v. In both, a cell's rows are its strain times its atoms."""
    with k.when(active[k.program]):
        hessian = _Hessian(k, network, allowed, rows)
        factors: tuple[float | Value, ...] = (1, hessian.size)
        for (item, exists), factor in zip(items(k, rows), factors, strict=True):
            iterates.r.store(item, v.load(item, exists) * factor, exists)
            iterates.x.store(item, 0, exists)
            iterates.p.store(item, 0, exists)
        _iterate(k, hessian, iterates, tolerance, rows)
        for item, exists in span(k, 3 * hessian.start, 3 * hessian.size):
            out.store(item, iterates.x.load(item, exists), exists)
        k.barrier()
        strain = load_vector(iterates.x, hessian.cell, length=9)
        hessian.store_allowed(out, array(item.to(out.dtype) * hessian.size for item in strain))


@kernel
def _length(k: Trace, out: Pointer, move: Pointer, rows: Rows[Pointer, Value]) -> None:
    atoms = k.maximum(rows.sizes[k.program], 1).to(torch.float64)
    out[k.program] = longest(k, move, rows, cell_factor=BOND / atoms)


class Springs:
    """What `solve` and `length` return is overwritten by their next call."""

    def __init__(self, problem: Problem, neighbours: Neighbours) -> None:
        self._problem = problem
        self._batch = problem.batch
        self._vectors = problem.vectors
        self._solution = problem.vectors.zeros()
        self._lengths = problem.vectors.scalars()
        self._iterates = Iterates(*problem.batch.device.zeros(len(Iterates._fields), *self._solution.shape))
        self._allowed = Allowed(problem.projector.free, problem.cells.strains, problem.cells.volume)
        self.bind(neighbours)

    def bind(self, neighbours: Neighbours) -> None:
        self._bonds = Bonds(self._batch, neighbours, self._problem.radii)

    def update(self) -> None:
        self._bonds.update(self._batch.active)

    def solve(self, v: Tensor, tolerance: float) -> Tensor:
        active = self._batch.active
        self._vectors.launch(
            _solve, self._solution, v, self._iterates, self._bonds.network, self._allowed, active, tolerance
        )
        return self._solution

    def length(self, move: Tensor) -> Tensor:
        """The longest move of an atom, or of the end of a bond under the strain."""
        self._vectors.launch(_length, self._lengths, move)
        return self._lengths
