"""From a filtered design variable y to a voxel's share of the solid's stiffness, s = void + (1 - void) rho^p.

This is SIMP. The density rho is y itself, or its projection: a smooth step at a threshold.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import torch

from cellsmith.topology.inputs.defaults import PENALTY, VOID

LEAST_DENSITY = 1e-12  # keeps the curvature finite in void, with a power between 1 and 2


class Realization(Protocol):
    """A material made of y. Both give a field, or its first or second derivative by y."""

    def density(self, y: torch.Tensor, order: int = 0) -> torch.Tensor: ...

    def scale(self, y: torch.Tensor, order: int = 0) -> torch.Tensor: ...


@dataclass(frozen=True)
class Interpolation:
    power: float = PENALTY
    void: float = VOID
    sharpness: float = 0.0  # of the projection, which at 0 is left out
    threshold: float = 0.5

    def density(self, y: torch.Tensor, order: int = 0) -> torch.Tensor:
        """rho(y), or its first or second derivative."""
        beta = self.sharpness
        if not beta:
            return y if order == 0 else torch.full_like(y, 1.0 if order == 1 else 0.0)
        low = math.tanh(beta * self.threshold)
        high = math.tanh(beta * (1 - self.threshold))
        step = (y - self.threshold).mul_(beta).tanh_()
        if order == 0:
            return step.add_(low).div_(low + high)
        slope = step.square().neg_().add_(1).mul_(beta / (low + high))
        return slope if order == 1 else slope.mul_(step).mul_(-2 * beta)

    def _raised(self, y: torch.Tensor, power: float) -> torch.Tensor:
        """rho(y)^power, in one new field."""
        if power % 1:  # a negative density has no such power
            return self.density(y).clamp_min(LEAST_DENSITY if power < 0 else 0).pow_(power)
        return self.density(y).pow_(power) if self.sharpness else y.pow(power)

    def scale(self, y: torch.Tensor, order: int = 0) -> torch.Tensor:
        """s(y), or its first or second derivative."""
        p = self.power
        solid = 1 - self.void
        if order == 0:
            return self._raised(y, p).mul_(solid).add_(self.void)
        if order == 1 and not self.sharpness:
            return self._raised(y, p - 1).mul_(solid * p)
        result = self.density(y, order).mul_(self._raised(y, p - 1))
        if order == 2 and p != 1:
            result.addcmul_(self._raised(y, p - 2), self.density(y, 1).square_(), value=p - 1)
        return result.mul_(solid * p)
