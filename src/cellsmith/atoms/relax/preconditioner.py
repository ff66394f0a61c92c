"""The preconditioner P: the Hessian of the springs, with the cell and two terms of many bodies.

Under atom moves u and a strain e, the bond D from atom i to j stretches by x = u_j - u_i + e D. Of that, an
atom's bonds share a turn w and a swelling v, which fit their stretches best. A bond then pulls as if its
stretch were

    x - (w_i + w_j) x D / 2 + (v_i + v_j) D / 2.

So a molecule or a polyhedron turns almost freely, and only angles resist sideways. A swelling costs twice
what the springs alone ask, which stands for the electron gas. Weak springs to the rest frame make P definite.
It is solved by conjugate gradients without a matrix, so the cost is linear in atoms. A lane is an atom.
"""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.atoms.relax.optimizers.trail import Spokes
from cellsmith.atoms.relax.problem import Problem
from cellsmith.atoms.relax.springs import ANCHOR, Bonds, Spring, SpringNetwork, springs_of
from cellsmith.atoms.space.vectors import Rows, dot, items, longest
from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.matrices import array, cross, load_matrix, load_vector, scaled
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.neighbours import Neighbours

BULK = 0.03  # eV/A^3, against any strain. Fitted with the springs
TENSION = 0.1  # 1/A: times the largest force, this anchors more firmly, so that stiff bonds relax first
BOND = 3.0  # A: a strain counts as the move that it gives the end of such a bond

LEAST_BULK = 1e-3  # eV, which keeps the Hessian definite for a cell without volume
TINY = 1e-30  # keeps a lane without an atom from dividing by zero
MOST_ITERATIONS = 200
SHARED_ITEMS = 4  # w and v


class Allowed(NamedTuple, Generic[Array]):
    free: Array  # [atoms, 3, 3]: the projector on the directions in which each may move
    strains: Array  # [slots, 9, 9]: the projector on those allowed
    volumes: Array
    residuals: Array  # the largest force, on an atom or on the cell


class Iterates(NamedTuple, Generic[Array]):
    """Of conjugate gradients: solution, residual, direction, and a field for products."""

    x: Array
    r: Array
    p: Array
    q: Array
    shared: Array  # [SHARED_ITEMS, atoms], within a product
    stretches: Array  # [bond, 3, atoms], within a product


class _Hessian:
    """One slot's springs, in a kernel. Its vectors hold the strain itself in the cell's rows."""

    def __init__(
        self,
        k: Trace,
        network: SpringNetwork[Pointer],
        allowed: Allowed[Pointer],
        iterates: Iterates[Pointer],
        rows: Rows[Pointer, Value],
    ) -> None:
        self.k = k
        self.network = network
        self.allowed = allowed
        self.shared = iterates.shared
        self.stretches = iterates.stretches
        self.start = rows.starts[k.program]
        self.size = rows.sizes[k.program]
        self.atoms = rows.atoms
        self.dtype = network.springs.dtype
        self.cell = rows.atoms // 3 + k.program  # in matrices
        tension = TENSION * allowed.residuals[k.program]
        bulk = BULK * allowed.volumes[k.program] + tension * BOND**2 * self.size + LEAST_BULK
        self.tension = tension.to(self.dtype)
        self.bulk = bulk.to(self.dtype)
        total = k.variable(0, self.dtype, wide=True)
        for atom, exists in span(k, self.start, self.size):
            total += network.diagonal.load(atom + self.atoms, exists)
        self.cell_diagonal = k.sum(total) + self.bulk

    def _springs(self, atom: Value, exists: Value) -> Iterator[tuple[Spring, list[Value]]]:
        """With the places of each one's stretch. To keep that is cheaper than to gather it twice."""
        for spring in springs_of(self.k, self.network, self.atoms, atom, exists):
            yield spring, [atom + (3 * spring.number + axis) * self.atoms for axis in range(3)]

    def _shared_by(self, atom: Value, exists: Value) -> np.ndarray:
        return array(self.shared.load(atom + item * self.atoms, exists) for item in range(SHARED_ITEMS))

    def _share(self, v: Pointer) -> None:
        """Set the stretches, and half of each atom's turn and swelling."""
        k = self.k
        strain = load_matrix(v, self.cell)
        for atom, exists in span(k, self.start, self.size):
            *torque, trace = (k.variable(0, self.dtype, wide=True) for _ in range(SHARED_ITEMS))
            own = load_vector(v, atom, exists)
            for spring, places in self._springs(atom, exists):
                stretch = load_vector(v, spring.partner, spring.exists) - own + strain @ spring.bond
                for place, item in zip(places, stretch, strict=True):
                    self.stretches.store(place, item, spring.exists)
                pull = spring.pull(stretch)
                trace += spring.bond @ pull
                for total, item in zip(torque, cross(spring.bond, stretch), strict=True):
                    total += spring.side * item
            turn = load_matrix(self.network.turning, atom, exists) @ array(torque)
            swelling = self.network.swelling.load(atom, exists) * trace
            for number, item in enumerate([*turn, swelling]):
                self.shared.store(atom + number * self.atoms, 0.5 * item, exists)
        k.barrier()

    def multiply(self, out: Pointer, v: Pointer) -> None:
        k = self.k
        self._share(v)
        virial = array(k.variable(0, self.dtype, wide=True) for _ in range(9))
        anchor = ANCHOR + self.tension
        for atom, exists in span(k, self.start, self.size):
            total = [k.variable(anchor * u, self.dtype, wide=True) for u in load_vector(v, atom, exists)]
            own = self._shared_by(atom, exists)
            for spring, places in self._springs(atom, exists):
                stretch = array(self.stretches.load(place, spring.exists) for place in places)
                *turn, swelling = own + self._shared_by(spring.partner, spring.exists)
                pull = spring.pull(stretch - cross(array(turn), spring.bond) + scaled(spring.bond, swelling))
                for a in range(3):
                    total[a] += -pull[a]
                    for c in range(3):
                        virial[3 * a + c] += pull[a] * spring.bond[c]
            free = array(item.to(self.dtype) for item in load_matrix(self.allowed.free, atom, exists).flat)
            matrices.store(out, atom, free.reshape(3, 3) @ array(total), exists)
        stress = array(0.5 * k.sum(item) for item in virial)
        self.store_allowed(out, stress + scaled(load_matrix(v, self.cell), self.bulk).ravel())
        k.barrier()

    def store_allowed(self, out: Pointer, strain: np.ndarray) -> None:
        """Put the allowed part of these nine numbers in the cell's rows."""
        for item, exists in span(self.k, 0, 9):
            row = load_vector(self.allowed.strains, 9 * self.k.program + item, exists, length=9)
            out.store(9 * self.cell + item, array(p.to(out.dtype) for p in row) @ strain, exists)

    def jacobi(self, item: Value, exists: Value, of_cell: bool) -> Value:
        if of_cell:
            return self.cell_diagonal
        return self.network.diagonal.load(item // 3, exists) + self.tension + TINY


def _iterate(
    k: Trace, hessian: _Hessian, iterates: Iterates[Pointer], tolerance: Value, rows: Rows[Pointer, Value]
) -> None:
    """Add P^-1 r to x."""
    x, r, p, q, *_ = iterates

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
    """out = P^-1 v. In both, a cell's rows are its strain times its atoms.

    P has no stiffness against a forbidden move, and such rounding may be all that is left in v.
    """
    with k.when(active[k.program]):
        hessian = _Hessian(k, network, allowed, iterates, rows)
        for atom, exists in span(k, hessian.start, hessian.size):
            pull = load_matrix(allowed.free, atom, exists) @ load_vector(v, atom, exists)
            matrices.store(iterates.r, atom, pull, exists)
        stress = scaled(load_vector(v, hessian.cell, length=9), hessian.size)
        hessian.store_allowed(iterates.r, array(item.to(hessian.dtype) for item in stress))
        for item, exists in items(k, rows):
            iterates.x.store(item, 0, exists)
            iterates.p.store(item, 0, exists)
        k.barrier()
        _iterate(k, hessian, iterates, tolerance, rows)
        for item, exists in span(k, 3 * hessian.start, 3 * hessian.size):
            out.store(item, iterates.x.load(item, exists), exists)
        k.barrier()
        strain = load_vector(iterates.x, hessian.cell, length=9)
        hessian.store_allowed(out, array(item.to(out.dtype) * hessian.size for item in strain))


@kernel
def _measure(
    k: Trace,
    spokes: Spokes[Pointer, Value],
    iterates: Iterates[Pointer],
    network: SpringNetwork[Pointer],
    allowed: Allowed[Pointer],
    chosen: Pointer,
    rows: Rows[Pointer, Value],
) -> None:
    with k.when(chosen[k.program]):
        hessian = _Hessian(k, network, allowed, iterates, rows)
        factors: tuple[float | Value, ...] = (1, 1 / hessian.size.to(torch.float64))
        for n in k.range(0, spokes.counts[k.program]):
            offset = n * spokes.stride
            for (item, exists), factor in zip(items(k, rows), factors, strict=True):
                iterates.p.store(item, spokes.moves.load(item + offset, exists) * factor, exists)
            k.barrier()
            hessian.multiply(iterates.q, iterates.p)
            for (item, exists), factor in zip(items(k, rows), factors, strict=True):
                spokes.pulls.store(item + offset, iterates.q.load(item, exists) * factor, exists)
            spokes.lengths[spokes.own(k, n)] = longest(k, iterates.p, rows, cell_factor=BOND)
            k.barrier()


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
        self._allowed = Allowed(
            problem.projector.free, problem.cells.strains, problem.cells.volume, problem.residual
        )
        self.bind(neighbours)

    def bind(self, neighbours: Neighbours) -> None:
        self._bonds = Bonds(self._batch, neighbours, self._problem.radii)
        zeros = self._batch.device.zeros
        atoms = self._batch.atoms
        x, r, p, q = zeros(4, *self._solution.shape)
        self._iterates = Iterates(x, r, p, q, zeros(SHARED_ITEMS, atoms), zeros(neighbours.width, 3, atoms))

    def update(self) -> None:
        self._bonds.update(self._batch.active)

    def solve(self, v: Tensor, tolerance: float) -> Tensor:
        active = self._batch.active
        self._vectors.launch(
            _solve, self._solution, v, self._iterates, self._bonds.network, self._allowed, active, tolerance
        )
        return self._solution

    def measure(self, spokes: Spokes[Tensor, int], chosen: Tensor) -> None:
        self._vectors.launch(_measure, spokes, self._iterates, self._bonds.network, self._allowed, chosen)

    def length(self, move: Tensor) -> Tensor:
        """The longest move of an atom, or of the end of a bond under the strain."""
        self._vectors.launch(_length, self._lengths, move)
        return self._lengths
