"""The outer iteration that both optimizers share, and the default one, which steps by the linearized model.

An iteration proposes a point, solves there once, and compares the gain with the predicted one. That decides
whether the point is accepted, and how far the next may lie. A solve is just accurate enough for this verdict.
A point whose solve does not converge is never accepted. The host reads a few scalars an iteration.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch

from cellsmith.core.loop import Download
from cellsmith.topology.optimizers import model
from cellsmith.topology.problem.problem import Problem

LOOSEST = 1e-3
TIGHTEST = {"single": 1e-7, "double": 1e-11}
MODEL_STEPS, PHASE_FIELD_STEPS = 8, 15  # more gained nothing; the interface energy slows the descent


def read(*scalars: torch.Tensor) -> list[float]:
    return Download(torch.cat([scalar.reshape(-1) for scalar in scalars])).arrays()[0].tolist()


class Optimizer(ABC):
    """Improves `x` in place. `caution` is all that it remembers, and is None before the first step."""

    gradient: torch.Tensor

    def __init__(self, problem: Problem, x: torch.Tensor) -> None:
        self.problem, self.x = problem, x
        self.caution: float | None = None
        self.tolerance = LOOSEST
        self.solved = False  # whether the solves at x converged
        self.value = self.steepest = self.steepness = self.leverage = self.predicted = math.inf
        self.response = np.zeros(0)

    @abstractmethod
    def propose(self) -> tuple[torch.Tensor, float]:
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
        problem, x, grid = self.problem, self.x, self.problem.grid
        self.solved = problem.converged
        problem.linearize(x)
        with problem.timers("sensitivities"):
            value = problem.model(x, None, self.gradient)
            room = torch.sub(x, self.gradient, alpha=1 / grid.voxels).clamp_(0, 1).sub_(x).mul_(grid.voxels)
            steepness, steepest = problem.mean(room, room).sqrt(), grid.ranks.max_(room.abs_().max())
            leverage = (problem.objective(problem.base)[1] * problem.base)[:-1].abs().sum()
        self.value, self.steepest, self.steepness, self.leverage, *z = read(
            value, steepest, steepness, leverage, problem.base
        )
        self.response, self.tolerance = np.array(z), tolerance

    def step(self) -> bool:
        """One iteration. Tell whether x moved."""
        problem = self.problem
        with problem.timers("optimizer"):
            trial, self.predicted = self.propose()
            problem.symmetry.average(trial)
        if not self.predicted > 0:
            self.adapt(-math.inf)
            return False
        enough = 0.05 * self.predicted / max(self.leverage, 1e-300)  # f errs by leverage x tolerance
        tolerance = min(max(enough, TIGHTEST[problem.grid.device.precision]), LOOSEST)
        gain = self.value - read(problem.evaluate(trial, tolerance))[0]
        if not problem.converged:
            self.adapt(-math.inf)
            return False
        if gain > 0:
            self.adapt(gain)
            self.x.copy_(trial)
            self._accept(tolerance)
        elif self.tolerance > 10 * tolerance:  # the value to beat may be the one in error
            self.start(tolerance)
        else:
            self.adapt(gain if math.isfinite(gain) else -math.inf)
        return gain > 0


class Linearized(Optimizer):
    """`caution` is the weight sigma of the model's proximal term."""

    def __init__(self, problem: Problem, x: torch.Tensor) -> None:
        super().__init__(problem, x)
        self.model = model.Model(problem, x)
        self.gradient, self._distance = self.model.gradient, 0.0

    def propose(self) -> tuple[torch.Tensor, float]:
        self.caution = self.caution or max(self.steepness, 1e-12)
        self.model.begin(self.caution)
        self.model.run(PHASE_FIELD_STEPS if self.problem.regularization else MODEL_STEPS)
        least, self._distance = read(self.model.state[: model.DISTANCE + 1])
        return self.model.point, self.value - least + 0.5 * self.caution * self._distance

    def adapt(self, gain: float) -> None:
        """Move sigma toward the curvature that the model lacked along this step."""
        assert self.caution is not None
        lacking = 2 * (self.predicted - gain) / max(self._distance, 1e-300) if gain > -math.inf else math.inf
        low, high = (1 / 3, 4) if gain > 0 else (2, 10)
        self.caution = min(max(lacking, low * self.caution), high * self.caution)
