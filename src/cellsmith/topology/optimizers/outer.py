"""The outer iteration that both optimizers share.

An iteration proposes a point, solves there once, and compares the gain with the predicted one. That decides
whether the point is accepted, and how far the next may lie. A solve is just accurate enough for this verdict.
A point whose solve does not converge is never accepted. The host reads a few scalars an iteration.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.loop import Download
from cellsmith.topology.problem.problem import GridProblem

# The range of the solves' tolerance. Its tight end is what the precision can reach.
LOOSEST = 1e-3
TIGHTEST = {"single": 1e-7, "double": 1e-11}
ERROR_SHARE = 0.05  # of the predicted gain, by which f may err
TOLERANCE_RATIO = 10  # if x was solved so much more loosely than a rejected point, its value may be at fault
TINY = 1e-300  # keeps a quotient finite


def read(*tensors: Tensor) -> list[float]:
    """Their numbers, on the host, in one list."""
    (numbers,) = Download(torch.cat([tensor.reshape(-1) for tensor in tensors])).arrays()
    return numbers.tolist()


class DesignOptimizer(ABC):
    """Improves `x` in place.

    All that a checkpoint keeps of it is the `proximal_weight`, at first None. A greater one shortens a step.
    """

    gradient: Tensor  # at x; a solve may overwrite it

    def __init__(self, problem: GridProblem, x: Tensor) -> None:
        self.problem = problem
        self.x = x
        self._spare = [problem.scratch.field() for _ in range(2)]
        self.proximal_weight: float | None = None
        self.predicted = math.inf  # the gain of the last proposal, by the model
        # What is known at x.
        self.tolerance = LOOSEST
        self.solved = False  # whether the solves converged
        self.response = np.zeros(0)
        self.value = math.inf
        self.gradient_max = math.inf  # of the projected gradient
        self.gradient_rms = math.inf
        self.sensitivity = math.inf  # the error of f over the relative error of the tensors

    @abstractmethod
    def propose(self) -> tuple[Tensor, float]:
        """A trial point, and the gain that the model predicts."""

    @abstractmethod
    def adapt(self, gain: float) -> None:
        """Learn from the gain that the last proposal really had."""

    def start(self, tolerance: float = LOOSEST) -> None:
        """Evaluate x afresh, as is needed first and after any change of the problem."""
        self.problem.evaluate(self.problem.symmetry.average(self.x), tolerance)
        self.problem.warn_unless_converged("the design goes on from an inexact gradient")
        self._accept(tolerance)

    def _accept(self, tolerance: float) -> None:
        problem = self.problem
        grid = problem.grid
        self.tolerance = tolerance
        self.solved = problem.converged
        problem.linearize(self.x)
        with problem.timers("sensitivities"):
            value = problem.model(self.x, None, self.gradient)
            projected = self._projected_gradient()
            rms = problem.mean(projected, projected).sqrt()
            largest = grid.ranks.max_(projected.abs_().max())
            _, slope = problem.objective(problem.base)
            sensitivity = (slope * problem.base)[:-1].abs().sum()
        figures = read(value, largest, rms, sensitivity, problem.base)
        self.value, self.gradient_max, self.gradient_rms, self.sensitivity, *response = figures
        self.response = np.array(response)

    def _projected_gradient(self) -> Tensor:
        """The gradient, as far as a unit step along it stays in the box."""
        voxels = self.problem.grid.voxels
        room = self._spare[0].copy_(self.x).mul_(voxels)
        projected = torch.minimum(self._spare[1].copy_(self.gradient), room, out=self._spare[1])
        return torch.maximum(projected, room.sub_(voxels), out=projected)

    def step(self) -> bool:
        """One iteration. Tell whether x moved."""
        problem = self.problem
        with problem.timers("optimizer"):
            trial, self.predicted = self.propose()
            problem.symmetry.average(trial)
        if not self.predicted > 0:
            self.adapt(-math.inf)
            return False
        enough = ERROR_SHARE * self.predicted / max(self.sensitivity, TINY)
        tolerance = min(max(enough, TIGHTEST[problem.grid.device.precision]), LOOSEST)
        (value,) = read(problem.evaluate(trial, tolerance))
        gain = self.value - value
        if not problem.converged:
            self.adapt(-math.inf)
            return False
        if gain > 0:
            self.adapt(gain)
            self.x.copy_(trial)
            self._accept(tolerance)
        elif self.tolerance > TOLERANCE_RATIO * tolerance:
            self.start(tolerance)
        else:
            self.adapt(gain if math.isfinite(gain) else -math.inf)
        return gain > 0
