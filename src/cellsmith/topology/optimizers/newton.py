"""Trust-region Newton-CG on exact Hessian products, with bounds.

As in Coleman and Li's method, D is the root of each variable's distance to the bound that the gradient g
pushes it toward. Steihaug's CG runs on (D H D + |g|) s = -D g until it has converged, leaves the trust region
or meets negative curvature. The step D s is projected onto the box, and one more product gives the model's
value there.
"""

import torch

from cellsmith.topology.optimizers.outer import Optimizer, read
from cellsmith.topology.problem.problem import Problem
from cellsmith.topology.problem.slabs import new_field

FIRST_RADIUS, LARGEST_RADIUS = 0.1, 0.5  # root mean squares of the scaled step
MOST_PRODUCTS = 25
FORCING = 0.2  # CG stops when the residual has fallen by this factor
PRODUCT_TOLERANCE = 1e-3  # on the energy of the error, so a product is good to about 3%


class Newton(Optimizer):
    """`caution` is the inverse of the trust region's radius."""

    def __init__(self, problem: Problem, x: torch.Tensor) -> None:
        super().__init__(problem, x)
        self.gradient, self._step, self._residual, self._search, self._product = (
            new_field(problem.grid) for _ in range(5)
        )
        self._length = 0.0

    def step(self) -> bool:
        evaluations = self.problem.evaluations
        if not (moved := super().step()) and self.problem.evaluations == evaluations + 1:
            self.start(self.tolerance)  # products need the solution at x, not at the rejected point
        return moved

    def _times(self, direction: torch.Tensor) -> torch.Tensor:
        product = self.problem.product(self.x, direction, self._product, PRODUCT_TOLERANCE)
        self.problem.warn_unless_converged("a step is proposed from an inexact Hessian")
        return product

    def propose(self) -> tuple[torch.Tensor, float]:
        self.caution = self.caution or 1 / FIRST_RADIUS
        radius, mean, x, g = 1 / self.caution, self.problem.mean, self.x, self.gradient
        scale = torch.where(g > 0, x, 1 - x).sqrt_()
        squares = self._steihaug(scale, radius)
        trial = torch.addcmul(x, self._step, scale, out=self._residual).clamp_(0, 1)
        step = torch.sub(trial, x, out=self._step)
        slope, curvature, self._length = read(mean(g, step), mean(self._times(step), step), squares.sqrt())
        return trial, -slope - 0.5 * curvature

    def _steihaug(self, scale: torch.Tensor, radius: float) -> torch.Tensor:
        """Leave the scaled step in `_step`, and return its mean square."""
        mean, step = self.problem.mean, self._step.zero_()
        residual = torch.neg(self.gradient, out=self._residual).mul_(scale)
        search, squares = self._search.copy_(residual), mean(residual, residual)
        enough = FORCING**2 * squares
        for _ in range(MOST_PRODUCTS):
            product = self._times(search * scale).mul_(scale).addcmul_(self.gradient.abs(), search)
            curvature, ss, sp, pp = (
                mean(*pair) for pair in ((search, product), (step, step), (step, search), (search, search))
            )
            to_edge = ((sp * sp + pp * (radius**2 - ss)).sqrt() - sp) / pp.clamp_min(1e-300)
            inside = squares < to_edge * curvature
            alpha = torch.where(inside, squares / curvature, to_edge)
            step.addcmul_(search, alpha)
            residual.addcmul_(product, alpha, value=-1)
            before, squares = squares, mean(residual, residual)
            if not read(inside & (squares > enough))[0]:  # a status flag, like those of the solves
                break
            search.mul_(squares / before).add_(residual)
        return mean(step, step)

    def adapt(self, gain: float) -> None:
        assert self.caution is not None
        radius = 1 / self.caution
        if self.predicted <= 0 or gain < 0.25 * self.predicted:
            radius = 0.4 * min(radius, self._length or radius)
        elif gain > 0.7 * self.predicted:
            radius = min(2 * radius, LARGEST_RADIUS)
        self.caution = 1 / radius
