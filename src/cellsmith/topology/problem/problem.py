"""The design problem on one grid: f(x) = objective(z) + R(x), and its exact first and second derivatives.

The design variable x in [0, 1] is filtered, y = L x, and each realization r makes a material of it, s_r =
void + (1 - void) rho_r(y)^p. Since dC_ij / ds_e = q_ij,e / voxels, the forward solves give the whole Jacobian
J of the response z, and there is no adjoint solve. A Hessian product takes one more solve a load case.

Gradients and Hessian products here are multiplied by the number of voxels, so that they pair with a mean.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial

import numpy as np
import torch

from cellsmith.core.errors import NotConverged
from cellsmith.core.kernels.launch import blocks, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.timers import Timers
from cellsmith.topology.problem.filters import Filter, Taps
from cellsmith.topology.problem.objectives import Goal, Objective
from cellsmith.topology.problem.regularization import PhaseField
from cellsmith.topology.problem.slabs import mean_product, new_field
from cellsmith.topology.problem.symmetry import Symmetry
from cellsmith.voxels.defaults import MOST_ITERATIONS
from cellsmith.voxels.physics.physics import Physics
from cellsmith.voxels.solver import pointwise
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
class Law:
    """SIMP, on y itself or on its smooth step at a threshold."""

    power: int = 2
    void: float = 1e-6
    sharpness: float = 0.0
    threshold: float = 0.5

    def density(self, y: torch.Tensor, order: int = 0) -> torch.Tensor:
        """rho(y), or its first or second derivative."""
        if not (beta := self.sharpness):
            return torch.full_like(y, order == 1) if order else y
        low, high = math.tanh(beta * self.threshold), math.tanh(beta * (1 - self.threshold))
        step = (y - self.threshold).mul_(beta).tanh_()
        if order == 0:
            return step.add_(low).div_(low + high)
        slope = step.square().neg_().add_(1).mul_(beta / (low + high))
        return slope if order == 1 else slope.mul_(step).mul_(-2 * beta)

    def _raised(self, y: torch.Tensor, power: int) -> torch.Tensor:
        """rho(y)^power, in one new field."""
        return self.density(y).pow_(power) if self.sharpness else y.pow(power)

    def scale(self, y: torch.Tensor, order: int = 0) -> torch.Tensor:
        """s(y), or its first or second derivative."""
        p, solid = self.power, 1 - self.void
        if order == 0:
            return self._raised(y, p).mul_(solid).add_(self.void)
        result = self.density(y, order).mul_(self._raised(y, p - 1))
        if order == 2:
            result.addcmul_(self._raised(y, max(p - 2, 0)), self.density(y, 1).square_(), value=p - 1)
        return result.mul_(solid * p)


@dataclass(frozen=True)
class Formulation:
    """Everything that defines f, besides the grid."""

    solid: np.ndarray  # of a size near 1
    physics: Physics
    goal: Goal
    taps: Sequence[Taps] = ()
    laws: Sequence[Law] = (Law(),)
    phase_field: float = 0.0
    nodal: bool = False
    symmetry: str = "none"


@kernel
def _push(
    k: Trace,
    sums: Pointer,
    q: Pointer,
    slope: Pointer,
    change: Pointer,
    size: Value,
    stride: Value,
    *,
    pairs: int,
) -> None:
    """sums[program, pair] = sum_e q[pair, e] slope_e change_e."""
    running = [k.variable(0, torch.float64, wide=True) for _ in range(pairs)]
    for _, voxel, _, inside in pointwise.walk(k, size, 1):
        weight = slope.load(voxel, inside) * change.load(voxel, inside)
        for pair in range(pairs):
            running[pair] += weight * q.load(pair * stride + voxel, inside)
    for pair in range(pairs):
        sums[k.program * pairs + pair] = k.sum(running[pair])


@kernel
def _pull(
    k: Trace, out: Pointer, q: Pointer, slope: Pointer, weights: Pointer, add: Value, size: Value,
    stride: Value, *, pairs: int,
) -> None:  # fmt: skip
    """out_e = slope_e sum_pair weights[pair] q[pair, e], or with `add`, that is added."""
    for _, voxel, _, inside in pointwise.walk(k, size, 1):
        energy = sum(weights[pair] * q.load(pair * stride + voxel, inside) for pair in range(pairs))
        out.store(voxel, out.load(voxel, inside & (add != 0)) + slope.load(voxel, inside) * energy, inside)


def _balance(grid: Grid, loads: torch.Tensor) -> None:
    """Take away the net force that rounding leaves, in proportion to each node's load.

    No periodic field answers a net force, so CG would drift where loads nearly cancel, as along x itself.
    """
    own = grid.own(loads)
    axes = tuple(range(-grid.dimension, 0))
    sizes = own.abs()
    net, gross = grid.ranks.sum_(torch.stack([own.sum(axes, keepdim=True), sizes.sum(axes, keepdim=True)]))
    own.addcmul_(sizes, net / gross.clamp_min(torch.finfo(gross.dtype).tiny), value=-1)


class Problem:
    """`evaluate` solves at a point. `linearize` then keeps its Jacobian through later evaluations.

    `converged` tells whether every solve of the last `evaluate` or `product` met its tolerance. A caller must
    drop a result that did not, or `warn_unless_converged`.
    """

    def __init__(self, grid: Grid, formulation: Formulation, timers: Timers | None = None) -> None:
        self.grid, self.timers, self.laws = grid, timers or Timers(grid.device.where), formulation.laws
        self.physics = physics = formulation.physics
        self.solvers = [Solver(grid, physics, [formulation.solid]) for _ in self.laws]
        self.objective = Objective(formulation.goal, grid.device, len(self.laws))
        self.filter = Filter(grid, formulation.taps)
        self.symmetry = Symmetry(formulation.symmetry, grid, physics, formulation.nodal)
        weight = formulation.phase_field
        self.regularization = PhaseField(grid, weight, formulation.nodal) if weight else None
        self.evaluations = self.iterations = 0
        self.converged = True
        self._work, self.slopes = new_field(grid), [new_field(grid) for _ in self.laws]
        self._volume_slope = new_field(grid) if formulation.goal.volume else None
        size, pairs = self._work.numel(), physics.cases * (physics.cases + 1) // 2
        # The padding keeps the pairs of a voxel on different cache sets.
        self.energies = grid.device.zeros(len(self.laws), pairs, blocks(size, 1024) * 1024 + 48)
        self._sizes, self._programs = (size, self.energies.shape[-1]), pointwise.programs(grid.device, size)
        self._constants = {"pairs": pairs, "lanes": pointwise.lanes(grid.device)}
        self._sums = grid.device.zeros(len(self.laws), self._programs, pairs, dtype=torch.float64)
        self._upper = grid.device.tensor(np.flatnonzero(np.tri(physics.cases).T), torch.int64)
        # The response of the last evaluation, and that of the linearized point.
        self.response, self.base = grid.device.zeros(2, len(self.laws) * pairs + 1, dtype=torch.float64)

    def evaluate(self, x: torch.Tensor, tolerance: float, effort: Effort = Effort.USUAL) -> torch.Tensor:
        """f(x). The tolerance is on the relative error of the tensors."""
        self.evaluations += 1
        if not self.converged:  # a solve that failed may have run away, and is no start for another
            for solver in self.solvers:
                solver.u.zero_()
        self.converged = True
        with self.timers("sensitivities"):
            y, volume, tensors = self.filter(x, self._work), self.response[-1:].zero_(), []
            for law, solver in zip(self.laws, self.solvers, strict=True):
                volume += law.density(y).sum() / (len(self.laws) * self.grid.voxels)
                self.grid.own(solver.scale).copy_(law.scale(y))
                with self.timers("solve"):
                    solver.set_scale()
                    self.converged &= self._solve(solver, tolerance, effort)
                tensors.append(solver.tensor().view(-1)[self._upper])
            self.grid.ranks.sum_(volume)
            self.response[:-1] = torch.cat(tensors)
            return self.objective(self.response)[0] + self._regularize(x, self._work)

    def _solve(self, solver: Solver, tolerance: float, effort: Effort) -> bool:
        if effort is not Effort.CAREFUL:
            solved = self._count(self.symmetry.solve(solver, tolerance, QUICK_ITERATIONS))
            if solved or effort is Effort.QUICK:
                return solved
        return self._count(self.symmetry.solve(solver, tolerance, MOST_ITERATIONS, careful=True))

    def _count(self, outcome: Convergence) -> bool:
        """Add up a solve's iterations, and tell whether it converged."""
        self.iterations += int(outcome.iterations.sum())
        return bool(outcome.converged.all())

    def warn_unless_converged(self, consequence: str, stacklevel: int = 1) -> None:
        if not self.converged:
            causes = "a Poisson ratio near 0.5, parts that barely touch, or single precision"
            message = f"A solve did not converge, so {consequence}. The usual causes are {causes}."
            warnings.warn(message, NotConverged, stacklevel=stacklevel + 1)

    def _regularize(self, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor | float:
        return self.regularization.add_gradient(x, out) if self.regularization else 0.0

    def linearize(self, x: torch.Tensor) -> None:
        """`x` must be the point that was evaluated last."""
        with self.timers("sensitivities"):
            y = self.filter(x, self._work)
            self.base.copy_(self.response)
            for law, solver, slope, q in zip(
                self.laws, self.solvers, self.slopes, self.energies, strict=True
            ):
                slope.copy_(law.scale(y, 1))
                solver.energies.per_voxel(q)
            if self._volume_slope is not None:
                self._volume_slope.copy_(self._mean_density(y, 1))

    def _mean_density(self, y: torch.Tensor, order: int) -> torch.Tensor:
        densities = [law.density(y, order) for law in self.laws]
        return sum(densities[1:], densities[0]) / len(self.laws)

    def _pushed(self, change: torch.Tensor) -> torch.Tensor:
        """The change of z for a change of y."""
        for sums, q, slope in zip(self._sums, self.energies, self.slopes, strict=True):
            _push(self._programs, sums, q, slope, change, *self._sizes, **self._constants)
        result = torch.zeros_like(self.base)
        torch.sum(self._sums, 1, out=result[:-1].view(len(self.laws), -1))
        if self._volume_slope is not None:
            result[-1] = torch.dot(self._volume_slope.view(-1), change.view(-1))
        return self.grid.ranks.sum_(result).div_(self.grid.voxels)

    def _pulled(
        self, weights: torch.Tensor, slopes: Sequence[torch.Tensor], volume_slope: torch.Tensor | None,
        out: torch.Tensor, add: bool = False,
    ) -> torch.Tensor:  # fmt: skip
        """The transpose of `_pushed`, for any slopes."""
        for r, row in enumerate(weights[:-1].view(len(self.laws), -1)):
            arguments = out, self.energies[r], slopes[r], row, int(add or r > 0), *self._sizes
            _pull(self._programs, *arguments, **self._constants)
        return out if volume_slope is None else out.addcmul_(volume_slope, weights[-1])

    def model(self, x: torch.Tensor, step: torch.Tensor | None, out: torch.Tensor) -> torch.Tensor:
        """f at x with z linearized, where x is `step` away from the linearized point, or without one, at it.

        The gradient goes to `out`, which may be `step`.
        """
        z = self.base if step is None else self.base + self._pushed(self.filter(step, self._work))
        value, weights = self.objective(z)
        self.filter(self._pulled(weights, self.slopes, self._volume_slope, self._work), out, transposed=True)
        return value + self._regularize(x, out)

    @cached_property
    def _forced(self) -> tuple[torch.Tensor, ...]:
        operator = self.solvers[0].operator
        return (
            self.grid.field(),
            operator.field(),
            operator.field(),
            new_field(self.grid),
            new_field(self.grid),
        )

    def product(
        self, x: torch.Tensor, direction: torch.Tensor, out: torch.Tensor, tolerance: float
    ) -> torch.Tensor:
        """out = H direction. `x` must be the point that was evaluated and linearized last."""
        self.converged = True
        with self.timers("sensitivities"):
            change, result = self.filter(direction, self._forced[-2]), self._forced[-1]
            weights = self.objective(self.base)[1]
            self._pulled(
                self.objective.product(self.base, self._pushed(change)),
                self.slopes,
                self._volume_slope,
                result,
            )
            y = self.filter(x, self._work)
            volume = None if self._volume_slope is None else self._mean_density(y, 2).mul_(change)
            self._pulled(
                weights, [law.scale(y, 2).mul_(change) for law in self.laws], volume, result, add=True
            )
            for solver, slope, matrix in zip(
                self.solvers, self.slopes, self.objective.matrices(weights), strict=True
            ):
                torch.mul(slope, change, out=self._work)
                result.addcmul_(slope, self._relaxation(solver, matrix, tolerance), value=2)
            self.filter(result, out, transposed=True)
            if self.regularization:
                self.regularization.add_product(x, direction, out)
            return out

    def _relaxation(self, solver: Solver, matrix: torch.Tensor, tolerance: float) -> torch.Tensor:
        """Turn the change of scale in the work field into sum_ij W_ij u_i K_e du_j; du is its effect on u."""
        scale, loads, moves = self._forced[:3]
        self.grid.own(scale).copy_(self._work)
        for first in range(0, self.physics.cases, len(loads)):
            _balance(self.grid, solver.loads(scale, loads, first))
            with self.timers("solve"):
                solve = partial(solver.solve_forced, moves.zero_(), loads, tolerance)
                solved = self._count(solve(confirm=False, limit=QUICK_ITERATIONS))
                if not solved:
                    solved = self._count(solve(confirm=True, limit=MOST_ITERATIONS))
            self.converged &= solved
            solver.energies.contract(matrix[:, first : first + len(loads)], self._work, moves, add=first > 0)
        return self._work

    def mean(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return mean_product(self.grid, a, b)
