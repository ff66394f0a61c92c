"""What is minimized, as a function of the response z of a design.

z holds the upper triangle of the effective tensor of each realization of the design, in the solver's units,
and last the solid fraction. An objective is a weighted sum of squares, plus any differentiable function of
the tensor.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.device import Device

TensorFunction = Callable[[Tensor], Tensor]
# A function counts by a soft maximum over the realizations, of this sharpness. By its mean, a cell of
# intermediate density would win that is solid in one and void in the other.
SOFT_MAXIMUM = 4.0
LEAST_VOLUME = 1e-6  # keeps the logarithm finite for an empty cell


def pair_numbers(cases: int) -> np.ndarray:
    """Each entry's place in the upper triangle."""
    numbers = np.zeros((cases, cases), int)
    numbers[np.triu_indices(cases)] = range(cases * (cases + 1) // 2)
    return np.maximum(numbers, numbers.T)


@dataclass(frozen=True)
class Goal:
    """sum_ij weights_ij (C_ij - target_ij)^2 + function(C) + volume_weight (V / volume - 1)^2."""

    weights: np.ndarray
    target: np.ndarray
    function: TensorFunction | None = None
    volume: float | None = None
    volume_weight: float = 1.0
    waits: bool = False  # for the function: a user's runs on the host, where their constants are
    by_modes: bool = False  # the target is to be met in every mode, and the weights are unused
    light: bool = False  # whether volume may have a price


class _Differentiated(NamedTuple):
    """The goal's function, on the device where it runs."""

    point: Tensor
    value: Tensor
    slope: Tensor


class Objective:
    def __init__(self, goal: Goal, device: Device, realizations: int) -> None:
        self.goal = goal
        self.realizations = realizations
        self.price = 0.0
        self._device = device
        cases = len(goal.target)
        numbers = pair_numbers(cases)
        pair_weights = np.bincount(numbers.ravel(), goal.weights.ravel()) / realizations
        volume_weight = goal.volume_weight / goal.volume**2 if goal.volume else 0.0
        weights = np.append(np.tile(pair_weights, realizations), volume_weight)
        centre = np.append(np.tile(goal.target[np.triu_indices(cases)], realizations), goal.volume or 0)
        self._curvature = device.tensor(2 * weights, torch.float64)
        self._centre = device.tensor(centre, torch.float64)
        self._difference = np.zeros(len(centre))  # of the true response from z
        self._offset = torch.zeros_like(self._centre)  # the same, on the device
        self._price = device.zeros(1, dtype=torch.float64)[0]
        self._numbers = device.tensor(numbers, torch.int64)
        self._function_numbers = torch.from_numpy(numbers) if goal.waits else self._numbers
        self._halves = device.tensor((1 + np.eye(cases)) / 2, torch.float64)

    def expect_excess(self, excess: float) -> None:
        """Aim so much below the volume. A penalty alone would let an optimum take a little more."""
        self._centre[-1].fill_((self.goal.volume or 0) - excess)

    def set_price(self, price: float) -> None:
        """Of the volume's logarithm. It counts if the goal is `light`."""
        self.price = price
        self._price.fill_(price)

    def calibrate(self, response: np.ndarray, true: np.ndarray) -> None:
        """From now on, allow for the difference between this one realization's response and the true one."""
        self._difference = true - response
        self._offset.copy_(self._device.tensor(self._difference, torch.float64))

    def calibrated(self, response: np.ndarray) -> np.ndarray:
        """The true response that is expected."""
        return response + self._difference

    def exact(self, z: Tensor) -> Tensor:
        """The value, which a call may only model."""
        return self(z)[0]

    def linearize(self, z: Tensor) -> None:
        """Calls will be near this response."""

    def tensors(self, z: Tensor) -> Tensor:
        """[realization, case, case]."""
        return z[:-1].view(self.realizations, -1)[:, self._numbers]

    def matrices(self, slope: Tensor) -> Tensor:
        """Symmetric derivatives by the whole tensors, from those by z."""
        return self.tensors(slope) * self._halves

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The value and the gradient."""
        z = z + self._offset
        distance = z - self._centre
        slope = self._curvature * distance
        value = 0.5 * torch.dot(slope, distance)
        if self.goal.light:
            volume = z[-1].clamp_min(LEAST_VOLUME)
            value = value + self._price * volume.log()
            slope[-1] = self._price / volume
        if self.goal.function is None:
            return value, slope
        with torch.enable_grad():
            function = self._differentiated(self.goal.function, z, again=False)
        return value + function.value.detach().to(z.device), slope + function.slope.to(z.device)

    def product(self, z: Tensor, change: Tensor) -> Tensor:
        """The Hessian times a change of z."""
        result = self._curvature * change
        if self.goal.light:
            result[-1] = -self._price * change[-1] / (z[-1] + self._offset[-1]).clamp_min(LEAST_VOLUME) ** 2
        if self.goal.function is None:
            return result
        with torch.enable_grad():
            point, _, slope = self._differentiated(self.goal.function, z + self._offset, again=True)
            if slope.requires_grad:
                # Given as `grad_outputs`, the change would make PyTorch import SymPy, for a second.
                along = torch.dot(slope, change.to(point.device))
                result += torch.autograd.grad(along, point, materialize_grads=True)[0].to(z.device)
        return result

    def _differentiated(self, function: TensorFunction, z: Tensor, again: bool) -> _Differentiated:
        point = z.detach().to(self._function_numbers.device).requires_grad_()
        tensors = point[:-1].view(self.realizations, -1)[:, self._function_numbers]
        values = torch.stack([function(tensor).reshape(()) for tensor in tensors])
        value = (torch.logsumexp(SOFT_MAXIMUM * values, 0) - math.log(len(values))) / SOFT_MAXIMUM
        (slope,) = torch.autograd.grad(value, point, create_graph=again)
        return _Differentiated(point, value, slope)
