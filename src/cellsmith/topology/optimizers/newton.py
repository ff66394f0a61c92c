"""Trust-region Newton-CG on exact Hessian products, with bounds.

As in Coleman and Li's method, D is the root of each variable's distance to the bound that the gradient g
pushes it toward. Steihaug's CG runs on (D H D + |g|) s = -D g until it has converged, leaves the trust region
or meets negative curvature. The step D s is projected onto the box, and one more product gives the model's
value there.
"""

import torch
from torch import Tensor

from cellsmith.topology.optimizers.outer import TINY, DesignOptimizer, read
from cellsmith.topology.problem.problem import GridProblem
from cellsmith.topology.problem.slabs import new_field

# Radii are root mean squares of the scaled step.
FIRST_RADIUS = 0.1
LARGEST_RADIUS = 0.5
# The usual rule for a trust region: it shrinks after a poor share of the predicted gain, and grows after a
# good one.
POOR_GAIN = 0.25
GOOD_GAIN = 0.7
SHRINKING = 0.4
GROWTH = 2
MOST_PRODUCTS = 25  # in a step; each costs as many solves as an evaluation
FORCING = 0.2  # CG stops when the residual has fallen by this factor
PRODUCT_TOLERANCE = 1e-3  # on the energy of the error, so a product is good to about 3%


class Newton(DesignOptimizer):
    """The inverse of the trust region's radius stands for the proximal weight."""

    def __init__(self, problem: GridProblem, x: Tensor) -> None:
        super().__init__(problem, x)
        self.gradient = new_field(problem.grid)
        self._step = new_field(problem.grid)
        self._residual = new_field(problem.grid)
        self._search = new_field(problem.grid)
        self._product = new_field(problem.grid)
        self._length = 0.0  # of the last scaled step

    def step(self) -> bool:
        evaluations = self.problem.evaluations
        moved = super().step()
        if not moved and self.problem.evaluations == evaluations + 1:
            self.start(self.tolerance)  # products need the solution at x, not at the rejected point
        return moved

    def _times(self, direction: Tensor) -> Tensor:
        product = self.problem.product(self.x, direction, self._product, PRODUCT_TOLERANCE)
        self.problem.warn_unless_converged("a step is proposed from an inexact Hessian")
        return product

    def propose(self) -> tuple[Tensor, float]:
        self.proximal_weight = self.proximal_weight or 1 / FIRST_RADIUS
        scale = torch.where(self.gradient > 0, self.x, 1 - self.x).sqrt_()
        mean_square = self._steihaug(scale, radius=1 / self.proximal_weight)
        trial = torch.addcmul(self.x, self._step, scale, out=self._residual).clamp_(0, 1)
        step = torch.sub(trial, self.x, out=self._step)
        mean = self.problem.mean
        figures = read(mean(self.gradient, step), mean(self._times(step), step), mean_square.sqrt())
        slope, curvature, self._length = figures
        return trial, -slope - 0.5 * curvature

    def _steihaug(self, scale: Tensor, radius: float) -> Tensor:
        """Leave the scaled step in `_step`, and return its mean square."""
        mean = self.problem.mean
        step = self._step.zero_()
        residual = torch.neg(self.gradient, out=self._residual).mul_(scale)
        search = self._search.copy_(residual)
        squares = mean(residual, residual)
        enough = FORCING**2 * squares
        for _ in range(MOST_PRODUCTS):
            product = self._times(search * scale).mul_(scale).addcmul_(self.gradient.abs(), search)
            curvature = mean(search, product)
            to_edge = self._to_edge(radius)
            inside = squares < to_edge * curvature
            alpha = torch.where(inside, squares / curvature, to_edge)
            step.addcmul_(search, alpha)
            residual.addcmul_(product, alpha, value=-1)
            before = squares
            squares = mean(residual, residual)
            (going_on,) = read(inside & (squares > enough))  # a status flag, like those of the solves
            if not going_on:
                break
            search.mul_(squares / before).add_(residual)
        return mean(step, step)

    def _to_edge(self, radius: float) -> Tensor:
        """The multiple of the search direction p that takes the step s to the trust region's edge."""
        ss = self.problem.mean(self._step, self._step)
        sp = self.problem.mean(self._step, self._search)
        pp = self.problem.mean(self._search, self._search)
        return ((sp * sp + pp * (radius**2 - ss)).sqrt() - sp) / pp.clamp_min(TINY)

    def adapt(self, gain: float) -> None:
        assert self.proximal_weight is not None
        radius = 1 / self.proximal_weight
        if self.predicted <= 0 or gain < POOR_GAIN * self.predicted:
            radius = SHRINKING * min(radius, self._length or radius)
        elif gain > GOOD_GAIN * self.predicted:
            radius = min(GROWTH * radius, LARGEST_RADIUS)
        self.proximal_weight = 1 / radius
