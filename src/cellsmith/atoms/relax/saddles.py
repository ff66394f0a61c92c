"""Tests whether a structure at rest is at a minimum, and pushes it off a saddle.

With the Hessian H and the masses M, no mode lies below -SOFTEST_THZ if A = H + w^2 M is positive definite.
Conjugate gradients solve A x = -b for a random b, and each product A s is one force call, a probe at the
small move s. They cannot shrink the residual's part along a mode of negative curvature, which starts as a
standard normal number. So either the residual falls below LEAST_RESIDUAL, and the lowest curvature is
positive, or a probe has s . A s <= 0, and the structure leaves along that s.

The probes share the optimizer's history: its older pairs precondition them, and their own keep them
conjugate. The solution x is mostly the softest modes, and a force under fmax can leave those far from their
place, with the wrong space group. So a structure that has passed takes Newton's step by that history, and
settles until its force is small for the curvature along x.
"""

import math
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch
from ase import units
from torch import Tensor

from cellsmith.atoms.driver.entries import Entry
from cellsmith.atoms.driver.state import Values
from cellsmith.atoms.relax.optimizers.lbfgs import History, Pair
from cellsmith.atoms.relax.preconditioner import BOND, Springs
from cellsmith.atoms.relax.problem import NO_STRAIN, Posed, Problem
from cellsmith.atoms.relax.rigid import Floating, floating, hold_still
from cellsmith.atoms.relax.settings import Settings
from cellsmith.atoms.space.vectors import assign

THZ = 1e-12 * units.s / (2 * math.pi)  # of a mode whose curvature is 1 eV/A^2 for each amu
SOFTEST_THZ = 0.15
CURVATURE_NOISE = 5e-4  # eV/A^2, of a probe in single precision
PROBE = 0.002  # A. Rounding spoils a shorter one, and the third derivative a longer one
# These were tuned for the fewest force calls; docs/performance-relax.md says on what.
PAIRS = 40  # in the history
LEAST_RESIDUAL = 0.05
SOLVE_TOLERANCE = 0.02
PUSH = 0.4  # A
TIGHTENING = 0.1  # of the force at which a structure is at rest, with each saddle: soft modes pull weakly
LEAST_FORCE = 2e-4  # eV/A, to which it tightens
SETTLED = 0.002  # A: the force over the softest curvature, at which a structure has settled
SETTLED_FORCE = 4e-4  # eV/A, at which it has in any case
ANHARMONICITY = 8.0  # eV/A^3. It is tested again if that, times its move since, exceeds the softest curvature
REPORTED = ("saddles.left", "saddles.first_value")


class Activity(IntEnum):
    DESCENDING = 0
    PROBING = 1
    RETURNING = 2  # from the last probe to where it passed
    SETTLING = 3


class Saddles:
    """In each step, call `review` and then `move`. Between them, the optimizer steps where `descending`."""

    def __init__(
        self, problem: Problem, springs: Springs, history: History, calls: Tensor, settings: Settings
    ) -> None:
        self._problem = problem
        self._springs = springs
        self._history = history
        self._calls = calls
        self._settings = settings
        vectors = problem.vectors
        self._vectors = vectors
        state = vectors.state
        self._activity = state.by_slot("saddles.activity", dtype=torch.int64)
        self._left = state.by_slot("saddles.left", dtype=torch.int64)
        self._first_value = state.by_slot("saddles.first_value")  # where it first came to rest
        self._lowest_value = state.by_slot("saddles.lowest_value")  # since then
        self._fmax = state.by_slot("saddles.fmax")
        self._work = state.by_slot("saddles.work")  # x . A x
        self._softest = state.by_slot("saddles.softest")  # the curvature along x, in eV/A^2
        self._rest_force = state.by_slot("saddles.rest_force")
        self._floating = Floating(
            masses=state.by_atom("saddles.masses"),
            offsets=state.by_atom("saddles.offsets", 3),
            shifts=state.by_slot("saddles.shifts"),
            turns=state.by_slot("saddles.turns", 3, 3),
        )
        self._margin = vectors.declare("saddles.margin")  # w^2 M
        self._units = vectors.declare("saddles.units")  # the lengths in A of unit steps
        self._random = vectors.declare("saddles.random")
        self._lowest = vectors.declare("saddles.lowest")
        self._rest = vectors.declare("saddles.rest")
        self._rest_gradient = vectors.declare("saddles.rest_gradient")
        self._residual = vectors.declare("saddles.residual")
        self._solution = vectors.declare("saddles.solution")  # x

        self._ones = vectors.scalars() + 1
        self._probe = Pair(vectors.zeros(), vectors.zeros(), vectors.scalars())
        self.descending = vectors.scalars(dtype=torch.bool)
        self._none = vectors.scalars(dtype=torch.bool)
        self._arrived = vectors.scalars(dtype=torch.bool)
        self._solved = vectors.scalars(dtype=torch.bool)

    def start(self, entries: Sequence[Entry[Posed]]) -> Values:
        each = [self._first_values(entry) for entry in entries]
        return {f"saddles.{name}": np.concatenate([own[name] for own in each]) for name in each[0]}

    def _first_values(self, entry: Entry[Posed]) -> Values:
        """A strain counts as the moves that it gives the ends of a bond, for each atom."""
        constraints, freedom, _ = entry.preparation
        free = floating(entry.start, entry.lattice, constraints, freedom)
        margins = (SOFTEST_THZ / THZ) ** 2 * free["masses"] + CURVATURE_NOISE
        cell_unit = BOND / math.sqrt(entry.size)
        strains = NO_STRAIN if freedom.strains is None else freedom.strains
        rng = np.random.default_rng(self._settings.seed)
        return {
            "activity": np.array([Activity.DESCENDING]),
            "left": np.array([0]),
            "first_value": np.array([np.nan]),
            "lowest_value": np.array([np.inf]),
            "fmax": np.array([self._settings.fmax]),
            **free,
            "margin": margins[:, None].repeat(3, axis=1),
            "margin.cell": np.full((1, 3, 3), margins.mean() * cell_unit**2),
            "units": np.ones((entry.size, 3)),
            "units.cell": np.full((1, 3, 3), cell_unit),
            "random": rng.normal(size=(entry.size, 3)),
            "random.cell": cell_unit * (strains @ rng.normal(size=9)).reshape(1, 3, 3),
        }

    def _allowed(self, v: Tensor, chosen: Tensor, *, of_forces: bool) -> Tensor:
        """Without what the constraints forbid, and without rigid motion. `v` is used up."""
        vectors = self._vectors
        projector = self._problem.projector
        if projector.is_needed:
            project = projector.of_forces if of_forces else projector.of_moves
            vectors.atoms(v).copy_(project(vectors.atoms(v)))
        return hold_still(self._problem, v, self._floating, chosen, of_forces=of_forces)

    def review(self, apart: Tensor) -> Tensor:
        """Take in a force call, and return which slots are at a minimum. Atoms must be `apart` to rest."""
        problem = self._problem
        vectors = self._vectors
        active = problem.batch.active
        searching = active & (self._activity == Activity.DESCENDING)
        settling = active & (self._activity == Activity.SETTLING)
        torch.logical_or(searching, settling, out=self.descending)
        settled = settling & apart & self._is_settled(problem.residual)
        strayed = ANHARMONICITY * self._springs.length(problem.point - self._rest) > self._softest
        resting = searching & apart & (problem.residual < self._fmax)
        arrived = torch.logical_or(resting, settled & strayed, out=self._arrived)
        self._begin_test(arrived)
        self._keep_lowest(arrived, apart)
        self._take_probe(active & (self._activity == Activity.PROBING))
        residual = self._residual / self._units
        torch.lt(vectors.dot(residual, residual), LEAST_RESIDUAL**2, out=self._solved)
        return (arrived & self._solved) | (settled & ~strayed) | (self._activity == Activity.RETURNING)

    def _begin_test(self, arrived: Tensor) -> None:
        problem = self._problem
        on_rows = self._vectors.spread(arrived)
        assign(self._rest, on_rows, problem.point)
        assign(self._rest_gradient, on_rows, problem.gradient)
        assign(self._rest_force, arrived, problem.residual)
        assign(self._residual, on_rows, self._allowed(self._random.clone(), arrived, of_forces=True))
        self._solution.masked_fill_(on_rows, 0)
        self._work.masked_fill_(arrived, 0)

    def _is_settled(self, force: Tensor) -> Tensor:
        return force < (SETTLED * self._softest).clamp(min=SETTLED_FORCE).clamp(max=self._settings.fmax)

    def _keep_lowest(self, arrived: Tensor, apart: Tensor) -> None:
        problem = self._problem
        has_rested = self._lowest_value < torch.inf
        assign(self._first_value, arrived & ~has_rested, problem.value)
        is_lower = self.descending & apart & (arrived | has_rested) & (problem.value < self._lowest_value)
        assign(self._lowest_value, is_lower, problem.value)
        assign(self._lowest, self._vectors.spread(is_lower), problem.point)

    def _take_probe(self, probing: Tensor) -> None:
        vectors = self._vectors
        s, y, curvature = self._probe
        torch.sub(self._problem.point, self._rest, out=s)
        torch.addcmul(self._problem.gradient - self._rest_gradient, self._margin, s, out=y)
        self._allowed(y, probing, of_forces=True)
        curvature.copy_(vectors.dot(s, y))
        share = -vectors.dot(self._residual, s) / curvature
        convex = probing & (curvature > 0)
        vectors.add(self._residual, vectors.spread(share) * y, convex)
        # The rigid motions differ a little from probe to probe, and no probe could take back what leaks in.
        hold_still(self._problem, self._residual, self._floating, convex, of_forces=True)
        vectors.add(self._solution, vectors.spread(share) * s, convex)
        assign(self._work, convex, self._work + share**2 * curvature)
        solution = self._solution * self._units
        assign(self._softest, convex, self._work / vectors.dot(solution, solution))

    def move(self, moving: Tensor) -> None:
        """Set the next point of the slots that are at rest, over what the optimizer made of it."""
        spread = self._vectors.spread
        probed = moving & (self._activity == Activity.PROBING)
        concave = probed & (self._probe.curvature <= 0)
        passed = probed & ~concave & self._solved
        returning = passed & self._is_settled(self._rest_force)
        probing = (probed & ~concave & ~self._solved) | (moving & self._arrived)

        self._history.remember(self._probe, self._none, probed, convex=True)
        gradient = torch.where(spread(passed), self._rest_gradient, self._residual)
        direction = self._downhill(gradient, probing | passed)
        direction = torch.where(spread(concave), self._probe.s, direction)
        length = self._springs.length(direction)
        uphill = self._vectors.dot(direction, self._rest_gradient) > 0
        push = torch.where(uphill, -PUSH * self._ones, PUSH)
        factor = torch.where(concave, push, PROBE) / length
        assign(factor, passed, (PUSH / length).clamp(max=1))
        point = self._problem.point
        assign(point, spread(probed | probing), self._rest + spread(factor) * direction)
        assign(point, spread(returning), self._rest)

        self._activity.masked_fill_(probing, Activity.PROBING)
        self._activity.masked_fill_(passed, Activity.SETTLING)
        self._activity.masked_fill_(returning, Activity.RETURNING)
        self._activity.masked_fill_(concave, Activity.DESCENDING)
        given_up = self._give_up(moving & ~returning)
        self._left.add_(concave & ~given_up)
        tighter = (TIGHTENING * self._fmax).clamp(min=min(LEAST_FORCE, self._settings.fmax))
        assign(self._fmax, concave, tighter)

    def _downhill(self, gradient: Tensor, chosen: Tensor) -> Tensor:
        direction = self._history.direction(
            gradient, lambda q: self._springs.solve(q, SOLVE_TOLERANCE), self._ones, chosen
        )
        return self._allowed(direction, chosen, of_forces=False)

    def _give_up(self, chosen: Tensor) -> Tensor:
        """The last force call goes to the lowest point, and not to a probe or a push. Return whose it is."""
        is_last = chosen & (self._calls == self._settings.steps) & (self._lowest_value < torch.inf)
        assign(self._problem.point, self._vectors.spread(is_last), self._lowest)
        self._activity.masked_fill_(is_last, Activity.DESCENDING)
        return is_last
