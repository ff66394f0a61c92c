"""An image's model of its Hessian, in a kernel. No matrix is made, so the cost is linear in atoms.

It starts as the springs P of `relax` across the tangent t, and as the band's own curvature c along it:

    B = Q P Q + c t t^T,    Q = 1 - t t^T.

Each of the last moves s, which changed the true gradient by y, then corrects it so that B s = y:

    B += j u^T + u j^T - (j.s) u u^T,    j = y - B s,    u ~ (y.s) y + (s.Ps) Ps,    u.s = 1.

This is Bofill's TS-BFGS with P for |B|. Unlike BFGS, it can learn that a curvature is negative.
"""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import numpy as np
import torch

from cellsmith.atoms.bands.algebra import Expression, ImageVector
from cellsmith.atoms.relax.springs import ANCHOR, Spring, SpringNetwork, springs_of
from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, Count
from cellsmith.core.kernels.matrices import array, load_matrix, load_vector
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span

MEMORY = 8  # moves
LEAST_STIFFNESS = 0.4  # of the springs' own. A solve stops at a direction in which the model has less
TOLERANCE = 0.03  # of a solve's residual
MOST_ITERATIONS = 60
VANISHING = 1e-200  # keeps a move of no length from dividing by zero
OWN_VECTORS = 5
SPARE_VECTORS = 4
WORK_VECTORS = OWN_VECTORS + SPARE_VECTORS + 2 * MEMORY


class Workshop(NamedTuple, Generic[Array, Count]):
    free: Array  # [atoms, 3, 3]: the projector on the directions in which each may move
    vectors: Array  # [WORK_VECTORS, atoms, 3], of no use after a step
    atoms: Count  # of the batch


class ImageHessian:
    def __init__(
        self,
        network: SpringNetwork[Pointer],
        shop: Workshop[Pointer, Value],
        tangent: ImageVector,
        curvature: Value,
    ) -> None:
        self.k: Trace = tangent.k
        self._network = network
        self._shop = shop
        self._tangent = tangent
        self._curvature = curvature
        self._corrections = self.k.variable(0, torch.int64)
        own = map(self._work_vector, range(OWN_VECTORS))
        self._moved, self._pulled, self._product, self._residual, self._direction = own

    def spare(self, number: Value | int) -> ImageVector:
        """For the caller."""
        return self._work_vector(OWN_VECTORS + number)

    def _work_vector(self, number: Value | int) -> ImageVector:
        tangent = self._tangent
        return ImageVector(self.k, tangent.size, self._shop.vectors, tangent.row + number * self._shop.atoms)

    def _correction(self, number: Value) -> tuple[ImageVector, ImageVector]:
        """u, and j - (j.s) u / 2."""
        first = OWN_VECTORS + SPARE_VECTORS + 2 * number
        return self._work_vector(first), self._work_vector(first + 1)

    def _stretches(self, v: ImageVector, atom: Value, exists: Value) -> Iterator[tuple[Spring, np.ndarray]]:
        """Walk these atoms' springs, each with what the move `v` adds to its bond."""
        offset = v.row - self._tangent.row
        own = load_vector(v.array, atom + offset, exists)
        for spring in springs_of(self.k, self._network, self._shop.atoms, atom, exists):
            yield spring, load_vector(v.array, spring.partner + offset, spring.exists) - own

    def _springs(self, v: Expression) -> ImageVector:
        """P v, until the next call."""
        k = self.k
        pulled = self._pulled
        self._moved.set(v)
        for atom, exists in span(k, self._tangent.row, v.size):
            total = [k.variable(0, torch.float64, wide=True) for _ in range(3)]
            for spring, stretch in self._stretches(self._moved, atom, exists):
                for axis, item in enumerate(spring.pull(stretch)):
                    total[axis] += item
            allowed = load_matrix(self._shop.free, atom, exists) @ array(total)
            matrices.store(pulled.array, atom + (pulled.row - self._tangent.row), allowed, exists)
        pulled.set(self._moved * ANCHOR - pulled)
        return pulled

    def squeeze(self, move: ImageVector) -> Value:
        """The largest share by which it shortens a bond."""
        k = self.k
        largest = k.variable(0, torch.float64, wide=True)
        for atom, exists in span(k, self._tangent.row, move.size):
            for spring, stretch in self._stretches(move, atom, exists):
                share = -(spring.bond @ stretch) / (spring.bond @ spring.bond)
                largest.set(k.maximum(largest, k.where(spring.exists, share, 0.0)))
        return k.max(largest)

    def times(self, v: ImageVector) -> ImageVector:
        """B v, until the next call."""
        tangent = self._tangent
        product = self._product
        along = v @ tangent
        product.set(self._springs(v - tangent * along).across(tangent) + tangent * (self._curvature * along))
        for number in self.k.range(0, self._corrections):
            u, j = self._correction(number)
            product.set(product + u * (j @ v) + j * (u @ v))
        return product

    def learn(self, s: ImageVector, y: ImageVector) -> None:
        u, j = self._correction(self._corrections.get())
        j.set(y - self.times(s))
        pulled = self._springs(s)
        u.set(y * (y @ s) + pulled * (pulled @ s))
        u.set(u * (1 / (u @ s + VANISHING)))
        j.set(j - u * (0.5 * (j @ s)))
        self._corrections += 1

    def solve(self, x: ImageVector, shift: Value) -> None:
        """x becomes (B + shift)^-1 x across the tangent. Conjugate gradients stop where B is not convex."""
        k = self.k
        r = self._residual
        p = self._direction
        r.set(x.across(self._tangent))
        p.set(r)
        x.set(r * 0)
        rho = k.variable(r @ r, torch.float64)
        goal = TOLERANCE**2 * rho
        for _ in k.range(0, MOST_ITERATIONS):
            with k.when(rho > goal):
                q = self.times(p).across(self._tangent) + p * shift
                stiffness = p @ q
                least = LEAST_STIFFNESS * (p @ (self._pulled + p * shift))
                alpha = rho / k.maximum(abs(stiffness), least)
                x.set(x + p * alpha)
                r.set(r - q * alpha)
                new = r @ r
                p.set(r + p * (new / rho))
                rho.set(k.where(stiffness < least, 0.0, new))
