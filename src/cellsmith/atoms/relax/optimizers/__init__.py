"""Optimizers. Each sees points, gradients and values, and knows nothing of cells or constraints."""

from typing import Protocol

from torch import Tensor


class Optimizer(Protocol):
    def step(self, point: Tensor, gradient: Tensor, value: Tensor, first: Tensor, moving: Tensor) -> Tensor:
        """The next move. Groups that are `first` start afresh; those not `moving` must keep their state."""
