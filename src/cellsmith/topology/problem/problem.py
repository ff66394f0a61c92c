"""The design problem on one grid: f(x) = objective(z) + R(x), and its exact first and second derivatives.

The design variable x in [0, 1] is filtered, y = L x, and each realization r makes a material of it, with the
scale s_r(y). The forward solves give the whole Jacobian of the response z, so there is no adjoint solve. A
Hessian product takes one more solve a load case.

Gradients and Hessian products here are multiplied by the number of voxels, so that they pair with a mean.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.errors import NotConverged
from cellsmith.core.timers import Timers
from cellsmith.topology.problem.filters import Filter, Taps
from cellsmith.topology.problem.group import SymmetryGroup
from cellsmith.topology.problem.interpolation import Realization
from cellsmith.topology.problem.jacobian import Jacobian, Slopes
from cellsmith.topology.problem.modes import objective_for
from cellsmith.topology.problem.objectives import Goal
from cellsmith.topology.problem.regularization import Interface, InterfaceEnergy
from cellsmith.topology.problem.scratch import IdleFields
from cellsmith.topology.problem.slabs import mean_product, new_field
from cellsmith.topology.problem.symmetry import Symmetry
from cellsmith.voxels.defaults import MOST_ITERATIONS
from cellsmith.voxels.physics.physics import Physics
from cellsmith.voxels.solver.cg import Convergence
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.solver import Solver

# A solve that needs more goes on with care, since in single precision its running residual would drift.
QUICK_ITERATIONS = 300


class Effort(Enum):
    QUICK = auto()  # trusts CG's running residual, for a limited number of iterations
    CAREFUL = auto()  # ends on a true residual, as `homogenize` does
    USUAL = auto()  # quick and, if that fails, careful


@dataclass(frozen=True)
class Formulation:
    """Everything that defines f, besides the grid."""

    solid: np.ndarray  # of a size near 1
    physics: Physics
    goal: Goal
    group: SymmetryGroup
    realizations: Sequence[Realization]
    taps: Sequence[Taps] = ()
    interface: Interface | None = None
    nodal: bool = False
    hybrid: bool = False  # the element
    halved: bool = False  # the Jacobian's entries, to 16 bits

    def halves_on(self, grid: Grid) -> bool:
        """Double precision keeps all digits."""
        return self.halved and grid.device.precision == "single"


class Cost(NamedTuple):
    evaluations: int
    iterations: int  # of CG


class _ProductFields(NamedTuple):
    """What only a Hessian product needs."""

    scale: Tensor  # a change of the solver's
    loads: Tensor  # that this causes
    moves: Tensor  # the change of u under those
    change: Tensor  # of y
    result: Tensor  # before the filter's transpose


def _balance(grid: Grid, loads: Tensor) -> None:
    """Take away the net force that rounding leaves, in proportion to each node's load.

    No periodic field answers a net force, so CG would drift where loads nearly cancel, as along x itself.
    """
    own = grid.own(loads)
    axes = tuple(range(-grid.dimension, 0))
    sizes = own.abs()
    net, gross = grid.ranks.sum_(torch.stack([own.sum(axes, keepdim=True), sizes.sum(axes, keepdim=True)]))
    own.addcmul_(sizes, net / gross.clamp_min(torch.finfo(gross.dtype).tiny), value=-1)


class GridProblem:
    """`evaluate` solves at a point. `linearize` then keeps its Jacobian through later evaluations.

    `converged` tells whether every solve of the last `evaluate` or `product` met its tolerance. A caller must
    drop a result that did not, or `warn_unless_converged`.
    """

    def __init__(self, grid: Grid, formulation: Formulation, timers: Timers | None = None) -> None:
        physics = formulation.physics
        count = len(formulation.realizations)
        pairs = physics.cases * (physics.cases + 1) // 2
        self.grid = grid
        self.physics = physics
        self.timers = timers or Timers(grid.device.where)
        self.realizations = formulation.realizations  # as many others may replace them
        self.solvers = [
            Solver(grid, physics, [formulation.solid], hybrid=formulation.hybrid) for _ in range(count)
        ]
        self.objective = objective_for(formulation.goal, grid.device, count)
        self.scratch = IdleFields(self.solvers[0])
        self.filter = Filter(grid, formulation.taps, self.scratch.field())
        self.symmetry = Symmetry(formulation.group, grid, physics, formulation.nodal)
        interface = formulation.interface
        self.regularization = InterfaceEnergy(grid, interface, formulation.nodal) if interface else None
        self._work = new_field(grid)
        self._model_work = self.scratch.field()
        with_volume = bool(formulation.goal.volume) or formulation.goal.light
        self.jacobian = Jacobian(grid, count, pairs, with_volume, formulation.halves_on(grid))
        self._upper = grid.device.tensor(np.flatnonzero(np.tri(physics.cases).T), torch.int64)
        diagonal = np.eye(physics.cases)[np.triu_indices(physics.cases)]
        self._trace = grid.device.tensor([*np.tile(diagonal, count), 0], torch.float64)  # as weights of z
        self.response = grid.device.zeros(count * pairs + 1, dtype=torch.float64)  # of the last evaluation
        self.base = torch.zeros_like(self.response)  # that of the linearized point
        self.converged = True
        self.evaluations = 0
        self._iterations = 0

    def take_cost(self) -> Cost:
        """The work since the last call."""
        cost = Cost(self.evaluations, self._iterations)
        self.evaluations = 0
        self._iterations = 0
        return cost

    def waive_evaluations(self) -> None:
        """Leave those so far out of the cost. Their iterations still count."""
        self.evaluations = 0

    def evaluate(self, x: Tensor, tolerance: float, effort: Effort = Effort.USUAL) -> Tensor:
        """f(x). The tolerance is on the relative error of the tensors."""
        self.evaluations += 1
        if not self.converged:  # a solve that failed may have run away, and is no start for another
            for solver in self.solvers:
                solver.u.zero_()
        self.converged = True
        with self.timers("sensitivities"):
            y = self.filter(x, self._work)
            volume = self.response[-1:].zero_()
            triangles = []
            for realization, solver in zip(self.realizations, self.solvers, strict=True):
                volume += realization.density(y).sum() / (len(self.realizations) * self.grid.voxels)
                self.grid.own(solver.scale).copy_(realization.scale(y))
                with self.timers("solve"):
                    solver.set_scale()
                    self.converged &= self._solve(solver, tolerance, effort)
                triangles.append(solver.tensor().view(-1)[self._upper])
            self.grid.ranks.sum_(volume)
            self.response[:-1] = torch.cat(triangles)
            return self.objective.exact(self.response) + self._regularize(x, self._model_work)

    def _solve(self, solver: Solver, tolerance: float, effort: Effort) -> bool:
        if effort is not Effort.CAREFUL:
            solved = self._count(self.symmetry.solve(solver, tolerance, QUICK_ITERATIONS))
            if solved or effort is Effort.QUICK:
                return solved
        return self._count(self.symmetry.solve(solver, tolerance, MOST_ITERATIONS, careful=True))

    def _count(self, convergence: Convergence) -> bool:
        """Add up a solve's iterations, and tell whether it converged."""
        self._iterations += int(convergence.iterations.sum())
        return bool(convergence.converged.all())

    def warn_unless_converged(self, consequence: str, stacklevel: int = 1) -> None:
        if not self.converged:
            causes = "a Poisson ratio near 0.5, parts that barely touch, or single precision"
            message = f"A solve did not converge, so {consequence}. The usual causes are {causes}."
            warnings.warn(message, NotConverged, stacklevel=stacklevel + 1)

    def _regularize(self, x: Tensor, out: Tensor) -> Tensor | float:
        return self.regularization.add_gradient(x, out) if self.regularization else 0.0

    def linearize(self, x: Tensor) -> None:
        """`x` must be the point that was evaluated last."""
        slopes = self.jacobian.slopes
        with self.timers("sensitivities"):
            y = self.filter(x, self._work)
            self.objective.linearize(self.base.copy_(self.response))
            for number, realization in enumerate(self.realizations):
                slopes.scales[number].copy_(realization.scale(y, 1))
                self.solvers[number].energies.per_voxel(self.jacobian.energies[number])
            if slopes.density is not None:
                slopes.density.copy_(self._mean_density(y, 1))

    def _mean_density(self, y: Tensor, order: int) -> Tensor:
        densities = (realization.density(y, order) for realization in self.realizations)
        return reduce(torch.add, densities) / len(self.realizations)

    def model(self, x: Tensor, step: Tensor | None, out: Tensor) -> Tensor:
        """f at x with z linearized, where x is `step` away from the linearized point, or without one, at it.

        The gradient goes to `out`, which may be `step`.
        """
        z = self.base
        if step is not None:
            z = z + self.jacobian.push(self.filter(step, self._model_work))
        value, weights = self.objective(z)
        self.filter(self.jacobian.pull(weights, self._model_work), out, transposed=True)
        return value + self._regularize(x, out)

    def strain_energy(self, out: Tensor) -> Tensor:
        """At the linearized point, what solid would store around each variable, over all load cases."""
        ones = Slopes([out.fill_(1)] * len(self.solvers), None)
        return self.filter(self.jacobian.pull(self._trace, self._model_work, ones), out, transposed=True)

    @cached_property
    def _product_fields(self) -> _ProductFields:
        operator = self.solvers[0].operator
        return _ProductFields(
            scale=self.grid.field(),
            loads=operator.field(),
            moves=operator.field(),
            change=new_field(self.grid),
            result=new_field(self.grid),
        )

    def product(self, x: Tensor, direction: Tensor, out: Tensor, tolerance: float) -> Tensor:
        """out = H direction. `x` must be the point that was evaluated and linearized last.

        Its terms are the curvatures of the objective, of the interpolations, of the solutions, and of R.
        """
        self.converged = True
        jacobian = self.jacobian
        with self.timers("sensitivities"):
            change = self.filter(direction, self._product_fields.change)
            result = self._product_fields.result
            _, weights = self.objective(self.base)
            jacobian.pull(self.objective.product(self.base, jacobian.push(change)), result)
            jacobian.pull(weights, result, self._slope_changes(x, change), add=True)
            matrices = self.objective.matrices(weights)
            for solver, slope, matrix in zip(self.solvers, jacobian.slopes.scales, matrices, strict=True):
                torch.mul(slope, change, out=self._work)
                result.addcmul_(slope, self._relaxation(solver, matrix, tolerance), value=2)
            self.filter(result, out, transposed=True)
            if self.regularization:
                self.regularization.add_product(x, direction, out)
            return out

    def _slope_changes(self, x: Tensor, change: Tensor) -> Slopes:
        """What a change of y does to the Jacobian's slopes."""
        y = self.filter(x, self._work)
        with_volume = self.jacobian.slopes.density is not None
        density = self._mean_density(y, 2).mul_(change) if with_volume else None
        return Slopes([realization.scale(y, 2).mul_(change) for realization in self.realizations], density)

    def _relaxation(self, solver: Solver, matrix: Tensor, tolerance: float) -> Tensor:
        """Turn the change of scale in the work field into sum_ij W_ij u_i K_e du_j; du is its effect on u."""
        fields = self._product_fields
        self.grid.own(fields.scale).copy_(self._work)
        at_once = len(fields.loads)
        for first in range(0, self.physics.cases, at_once):
            _balance(self.grid, solver.loads(fields.scale, fields.loads, first))
            with self.timers("solve"):
                solve = partial(solver.solve_forced, fields.moves.zero_(), fields.loads, tolerance)
                solved = self._count(solve(confirm=False, limit=QUICK_ITERATIONS))
                if not solved:
                    solved = self._count(solve(confirm=True, limit=MOST_ITERATIONS))
            self.converged &= solved
            solver.energies.contract(
                matrix[:, first : first + at_once], self._work, fields.moves, add=first > 0
            )
        return self._work

    def mean(self, a: Tensor, b: Tensor) -> Tensor:
        return mean_product(self.grid, a, b)
