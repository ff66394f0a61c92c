"""The objective of a part that must meet a target in every mode, however soft.

With W C* W^T = 1, the eigenvalues of W C W^T are the modes' stiffnesses over their targets. The residual is
that matrix's logarithm, r. So a mode that is twice too stiff counts like one that is half as stiff as it
should be, and a cell gains nothing by fading away. f is the mean square of r's eigenvalues, plus the terms
in the volume.

The logarithm takes a decomposition, which the host makes of the few numbers in z, once an evaluation. The
device minimizes Gauss and Newton's quadratic model.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.device import Device
from cellsmith.core.loop import Download
from cellsmith.topology.measures import whitening
from cellsmith.topology.problem.objectives import LEAST_VOLUME, Goal, Objective, pair_numbers

SOFTEST = 1e-12  # of a mode's target; it keeps the logarithm finite for a cell that has fallen apart
SAME_MODE = 1e-6  # stiffnesses that differ by a smaller share are taken for equal
# The weight of the realizations' spread, beside that of their mean's error.
SPREAD = 0.1


class _Quadratic(NamedTuple):
    value: float
    slope: np.ndarray
    curvature: np.ndarray


class ModeObjective(Objective):
    """A call gives the model around the response that was linearized last."""

    def __init__(self, goal: Goal, device: Device, realizations: int) -> None:
        super().__init__(goal, device, realizations)
        white = whitening(goal.target)
        numbers = pair_numbers(len(goal.target))
        units = np.eye(numbers.max() + 1)[:, numbers]
        self._units = white @ units @ white.T  # [pair, case, case]: what each entry of z adds to W C W^T
        self._shift = np.zeros(goal.target.size)  # of the residual
        self._volume_shift = 0.0
        size = realizations * len(units) + 1
        self._numbers_of_model = device.zeros(1 + size * (2 + size), dtype=torch.float64)
        self._value, self._point, self._slope, flat = self._numbers_of_model.split([1, size, size, size**2])
        self._hessian = flat.view(size, size)

    def _logarithm(self, triangle: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of one realization, flat, and its derivatives [entry, pair]."""
        values, vectors = np.linalg.eigh(np.tensordot(triangle, self._units, 1))
        values = np.maximum(values, SOFTEST)
        logs = np.log(values)
        rises = logs[:, None] - logs
        same = abs(rises) < SAME_MODE
        quotients = np.where(same, 1 / values, rises / np.where(same, 1, values[:, None] - values))
        changes = vectors @ (quotients * (vectors.T @ self._units @ vectors)) @ vectors.T
        return (vectors * logs @ vectors.T).ravel(), changes.reshape(len(changes), -1).T

    def _quadratic(self, z: np.ndarray) -> _Quadratic:
        count = self.realizations
        pairs = len(self._units)
        residuals = np.zeros((count, self._shift.size))
        jacobian = np.zeros((count, self._shift.size, len(z)))
        for number, triangle in enumerate(z[:-1].reshape(count, pairs)):
            own = slice(number * pairs, (number + 1) * pairs)
            residuals[number], jacobian[number, :, own] = self._logarithm(triangle)
        residuals += self._shift
        weights = (SPREAD * np.eye(count) + (1 - SPREAD) / count) / (count * len(self.goal.target))
        value = np.vdot(residuals, weights @ residuals)
        slope = 2 * np.tensordot(weights @ residuals, jacobian, 2)
        curvature = 2 * np.tensordot(jacobian, np.tensordot(weights, jacobian, 1), ([0, 1], [0, 1]))
        volume = max(z[-1] + self._volume_shift, LEAST_VOLUME)
        if self.goal.volume:
            weight = self.goal.volume_weight / self.goal.volume**2
            value += weight * (volume - self.goal.volume) ** 2
            slope[-1] = 2 * weight * (volume - self.goal.volume)
            curvature[-1, -1] = 2 * weight
        else:
            value += self.price * np.log(volume)
            slope[-1] = self.price / volume
        return _Quadratic(float(value), slope, curvature)

    def calibrate(self, response: np.ndarray, true: np.ndarray) -> None:
        self._shift = self._logarithm(true[:-1])[0] - self._logarithm(response[:-1])[0]
        self._volume_shift = float(true[-1] - response[-1])

    def calibrated(self, response: np.ndarray) -> np.ndarray:
        if not self._shift.any():
            return response
        target = self.goal.target
        logs, vectors = np.linalg.eigh(
            (self._logarithm(response[:-1])[0] + self._shift).reshape(target.shape)
        )
        root = np.linalg.cholesky(target) @ vectors
        tensor = root * np.exp(logs) @ root.T
        return np.append(tensor[np.triu_indices(len(target))], response[-1] + self._volume_shift)

    def exact(self, z: Tensor) -> Tensor:
        (response,) = Download(z).arrays()
        value = self._quadratic(response).value if np.isfinite(response).all() else np.inf
        return z.new_full((), value)

    def linearize(self, z: Tensor) -> None:
        (response,) = Download(z).arrays()
        value, slope, curvature = self._quadratic(np.nan_to_num(response))
        numbers = np.concatenate([[value], response, slope, curvature.ravel()])
        self._numbers_of_model.copy_(self._device.tensor(numbers, torch.float64))

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]:
        change = z - self._point
        slope = torch.addmv(self._slope, self._hessian, change)
        return self._value[0] + 0.5 * torch.dot(slope + self._slope, change), slope

    def product(self, z: Tensor, change: Tensor) -> Tensor:
        return self._hessian @ change


def objective_for(goal: Goal, device: Device, realizations: int) -> Objective:
    return (ModeObjective if goal.by_modes else Objective)(goal, device, realizations)
