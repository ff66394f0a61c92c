"""An image's model of its Hessian, in a kernel. No matrix is made, so the cost is linear in atoms.

It starts as the springs P of `relax` across the band's course t, and as the band's own curvature c along it:

    B = Q P Q + c t t^T,    Q = 1 - t t^T.

Each of the last moves s, which changed the true gradient by y, then corrects it so that B s = y:

    B += j u^T + u j^T - (j.s) u u^T,    j = y - B s,    u ~ (y.s) y + (s.Ps) Ps,    u.s = 1.

This is Bofill's TS-BFGS with P for |B|. Unlike BFGS, it can learn that a curvature is negative.
The newest move comes first. An older one corrects only the directions that the newer ones left open, and
the less the further away it was. What is kept of y is its misfit y - P s, which stays valid as bonds turn.
"""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple

import numpy as np
import torch

from cellsmith.atoms.bands.algebra import Expression, ImageVector
from cellsmith.atoms.relax.springs import Spring, SpringNetwork, springs_of
from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, Count
from cellsmith.core.kernels.matrices import array, load_matrix, load_vector, scaled
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span

MEMORY = 8  # moves
LEAST_STIFFNESS = 0.4  # of the springs' own. A solve stops at a direction in which the model has less
STIFFENING = 1.1  # of the springs, for the many-body terms that `relax` adds to them
TETHER = 0.2  # eV/A^2, of each atom to its place
VALID_REACH = 0.4  # A. What a move taught at this distance counts half
LEAST_NEWS = 0.02  # of a move's energy. If no more of it lies in open directions, it counts half too
TOLERANCE = 0.03  # of a solve's residual
MOST_ITERATIONS = 60
VANISHING = 1e-200  # keeps a move of no length from dividing by zero
OWN_VECTORS = 5
SPARE_VECTORS = 3
WORK_VECTORS = OWN_VECTORS + SPARE_VECTORS + 3 * MEMORY


class Workshop(NamedTuple, Generic[Array, Count]):
    free: Array  # [atoms, 3, 3]: the projector on the directions in which each may move
    floats: Array  # of each slot: a shift of all its atoms changes nothing
    vectors: Array  # [WORK_VECTORS, atoms, 3], of no use after a step
    corrections: Array  # of each slot's model: how many
    atoms: Count  # of the batch


class _Correction(NamedTuple):
    s: ImageVector  # without its parts along the newer moves
    u: ImageVector  # at right angles to those
    j: ImageVector  # less (j.s) u / 2


class ImageHessian:
    def __init__(
        self,
        network: SpringNetwork[Pointer],
        shop: Workshop[Pointer, Value],
        course: ImageVector,
        curvature: Value,
    ) -> None:
        self.k: Trace = course.k
        self._network = network
        self._shop = shop
        self._course = course
        self._curvature = curvature
        self._corrections = self.k.variable(shop.corrections[self.k.program], torch.int64)
        own = map(self._work_vector, range(OWN_VECTORS))
        self._moved, self._pulled, self._product, self._residual, self._direction = own

    def spare(self, number: Value | int) -> ImageVector:
        """For the caller."""
        return self._work_vector(OWN_VECTORS + number)

    def _work_vector(self, number: Value | int) -> ImageVector:
        course = self._course
        return ImageVector(self.k, course.size, self._shop.vectors, course.row + number * self._shop.atoms)

    def _correction(self, number: Value) -> _Correction:
        first = OWN_VECTORS + SPARE_VECTORS + 3 * number
        return _Correction(*(self._work_vector(first + n) for n in range(3)))

    def _stretches(self, v: ImageVector, atom: Value, exists: Value) -> Iterator[tuple[Spring, np.ndarray]]:
        """Walk these atoms' springs, each with what the move `v` adds to its bond."""
        offset = v.row - self._course.row
        own = load_vector(v.array, atom + offset, exists)
        for spring in springs_of(self.k, self._network, self._shop.atoms, atom, exists):
            yield spring, load_vector(v.array, spring.partner + offset, spring.exists) - own

    def _sum_pulls(
        self, out: ImageVector, v: ImageVector, pull: Callable[[Spring, np.ndarray], np.ndarray]
    ) -> None:
        """The force on each atom, where `pull` gives a spring's from what `v` adds to its bond."""
        k = self.k
        for atom, exists in span(k, self._course.row, v.size):
            total = [k.variable(0, torch.float64, wide=True) for _ in range(3)]
            for spring, stretch in self._stretches(v, atom, exists):
                for axis, item in enumerate(pull(spring, stretch)):
                    total[axis] += STIFFENING * item
            allowed = load_matrix(self._shop.free, atom, exists) @ array(total)
            matrices.store(out.array, atom + (out.row - self._course.row), allowed, exists)

    def springs(self, v: Expression) -> ImageVector:
        """P v, until the next call."""
        self._moved.set(v)
        self._sum_pulls(self._pulled, self._moved, Spring.pull)
        self._pulled.set(self._moved * TETHER - self._pulled)
        return self._pulled

    def swing(self, out: ImageVector, move: ImageVector) -> None:
        """The force of the bonds that a straight move stretches as it turns them, at second order."""

        def pull(spring: Spring, stretch: np.ndarray) -> np.ndarray:
            square = self.k.where(spring.exists, spring.bond @ spring.bond, 1.0)
            sideways = stretch @ stretch - (spring.bond @ stretch) ** 2 / square
            return scaled(spring.bond, spring.along * sideways / 2)

        self.k.barrier()
        self._sum_pulls(out, move, pull)
        self.k.barrier()

    def squeeze(self, move: ImageVector) -> Value:
        """The largest share by which it shortens a bond."""
        k = self.k
        largest = k.variable(0, torch.float64, wide=True)
        for atom, exists in span(k, self._course.row, move.size):
            for spring, stretch in self._stretches(move, atom, exists):
                share = -(spring.bond @ stretch) / (spring.bond @ spring.bond)
                largest.set(k.maximum(largest, k.where(spring.exists, share, 0.0)))
        return k.max(largest)

    def times(self, v: ImageVector) -> ImageVector:
        """B v, until the next call."""
        course = self._course
        product = self._product
        along = v @ course
        product.set(self.springs(v - course * along).across(course) + course * (self._curvature * along))
        for number in self.k.range(0, self._corrections):
            _, u, j = self._correction(number)
            product.set(product + u * (j @ v) + j * (u @ v))
        return product

    def learn(self, lessons: Callable[[Value], tuple[ImageVector, ImageVector]], count: Value) -> None:
        """Make the model anew. `lessons` gives a move and its misfit by their age, from 0 for the newest."""
        k = self.k
        self._corrections.set(0)
        way_back = self.spare(0)
        way_back.set(self._course * 0)
        for age in k.range(0, count):
            move, misfit = lessons(age)
            distance = (way_back + move * 0.5).longest()
            self._correct(move, misfit, k.where(age > 0, (distance / VALID_REACH) ** 2 + LEAST_NEWS, 0.0))
            way_back.set(way_back + move)
        k.barrier()
        self._shop.corrections[k.program] = count

    def _correct(self, move: ImageVector, misfit: ImageVector, doubt: Value) -> None:
        k = self.k
        count = self._corrections.get()
        s, u, j = self._correction(count)
        j.set(misfit + self.springs(move))
        energy = self._pulled @ move
        j.set(j - self.times(move))
        s.set(move)
        for newer in map(self._correction, k.range(0, count)):
            s.set(s - newer.s * (newer.u @ s))
            j.set(j - newer.u * (newer.s @ j))
        y = self.times(s)
        pulled = self.springs(s)
        news = pulled @ s
        j.set(j * (news / (news + doubt * energy + VANISHING)))
        y.set(y + j)
        u.set(y * (y @ s) + pulled * news)
        for newer in map(self._correction, k.range(0, count)):
            u.set(u - newer.u * (newer.s @ u))
        u.set(u * (1 / (u @ s + VANISHING)))
        j.set(j - u * (0.5 * (j @ s)))
        self._corrections += 1

    def solve(self, x: ImageVector, tangent: ImageVector, shift: Value | float) -> None:
        """x becomes (B + shift)^-1 x across the tangent. Conjugate gradients stop where B is not convex."""
        k = self.k
        r = self._residual
        p = self._direction
        r.set(x.across(tangent))
        p.set(r)
        x.set(r * 0)
        rho = k.variable(r @ r, torch.float64)
        goal = TOLERANCE**2 * rho
        for _ in k.range(0, MOST_ITERATIONS):
            with k.when(rho > goal):
                q = self.times(p).across(tangent) + p * shift
                stiffness = p @ q
                least = LEAST_STIFFNESS * (p @ (self._pulled + p * shift))
                alpha = rho / k.maximum(abs(stiffness), least)
                x.set(x + p * alpha)
                r.set(r - q * alpha)
                new = r @ r
                p.set(r + p * (new / rho))
                rho.set(k.where(stiffness < least, 0.0, new))
