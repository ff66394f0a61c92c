"""From what is asked for to the function that is minimized. Tensors here are in the solver's units."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.topology.measures import MODULI, anisotropy_table, mandel, poisson_quadrature
from cellsmith.topology.problem.objectives import Goal, TensorFunction
from cellsmith.topology.settings import DesignSettings

CONSTRAINT_WEIGHT = 200.0  # beside a function whose change is 1 for a doubled tensor
# Shares of the solid's Young's and shear moduli, or conductivity, that a cell is made to keep.
SOFTEST_AUXETIC = 0.02
SOFTEST = 0.001
DIAGONAL_SHIFT = 1e-9  # gives a cell that has fallen apart a finite compliance
TYPICAL_POWER = 3  # a cell of uniform density has about the solid's tensor times this power of it


def mode_goal(settings: DesignSettings, target: np.ndarray) -> Goal:
    """The target in every mode. The volume's relative error weighs as much as that of all modes."""
    return Goal(0 * target, target, volume=settings.volume, by_modes=True, light=not settings.volume)


def load_case_goal(settings: DesignSettings, target: np.ndarray) -> Goal:
    """The sum over the unit strains E of |C:E - C*:E|^2 / |C*:E|^2."""
    rows = mandel(settings.physics).diagonal()[:, None]
    weights = rows / (rows * target**2).sum(0)
    return Goal(weights, target, volume=settings.volume, volume_weight=CONSTRAINT_WEIGHT)


def optimum_goal(settings: DesignSettings, device: Device) -> Goal:
    """For `maximize`, `minimize` or the user's `objective`."""
    physics = settings.physics
    solid = settings.solid_tensor / settings.unit
    on_host = settings.objective is not None
    table = partial((device.on_cpu() if on_host else device).tensor, dtype=torch.float64)
    function: TensorFunction
    if settings.maximize:
        function = partial(_log_compliance, table(physics.isotropic_parts()[MODULI[settings.maximize]]))
    elif callable(settings.objective):
        function = _scaled(settings.objective, settings.unit, table(solid), settings.starting_volume)
    else:
        function = _poisson(table(solid), *map(table, poisson_quadrature(physics.dimension)))
    if settings.symmetry == "isotropic":
        function = _held_isotropic(function, table(anisotropy_table(physics)), table(mandel(physics)))
    zeros = 0 * solid
    light = settings.binary and not settings.volume
    return Goal(zeros, zeros, function, settings.volume, CONSTRAINT_WEIGHT, waits=on_host, light=light)


def _inverse(matrix: Tensor) -> Tensor:
    """By Gauss and Jordan, for a positive definite matrix. PyTorch's own would make the host wait."""
    unit = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    both = torch.cat([matrix + DIAGONAL_SHIFT * unit, unit], 1)
    for i in range(len(matrix)):
        both = both - torch.outer(both[:, i] - unit[i], both[i] / both[i, i])
    return both[:, len(matrix) :]


def _log_compliance(part: Tensor, tensor: Tensor) -> Tensor:
    """Of Reuss's mean, not Voigt's, which a cell could raise with no stiffness across its members."""
    return (part * _inverse(tensor)).sum().log()


def _compliance_penalty(compliance: Tensor, most: Tensor) -> Tensor:
    """It keeps a cell from falling apart where its goal would not mind."""
    return (compliance.diagonal() / most).log().clamp_min(0).square().sum()


def _poisson(solid: Tensor, across: Tensor, along: Tensor) -> TensorFunction:
    """Poisson's ratio, in the mean over all directions."""
    most_compliance = _inverse(solid).diagonal() / SOFTEST_AUXETIC

    def function(tensor: Tensor) -> Tensor:
        compliance = _inverse(tensor)
        flat = compliance.reshape(-1)
        return _compliance_penalty(compliance, most_compliance) - (across @ flat / (along @ flat)).sum()

    return function


def _scaled(function: TensorFunction, unit: float, solid: Tensor, volume: float) -> TensorFunction:
    """The user's function, which takes their units, such that constraints weigh the same beside any.

    Its change from a uniform cell's value is divided by its sensitivity there, and grows like a logarithm.
    """
    uniform = (solid * volume**TYPICAL_POWER).requires_grad_()
    most_compliance = _inverse(solid).diagonal() / SOFTEST
    with torch.enable_grad():
        value = function(uniform * unit)
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
            raise InputError("the objective must return one number, computed from the tensor with PyTorch")
        (slope,) = torch.autograd.grad(value.sum(), uniform)
    sensitivity = float(slope.norm() * uniform.detach().norm())
    scale = 1 / sensitivity if 0 < sensitivity < np.inf else 1.0
    reference = value.detach().nan_to_num(0, 0, 0)

    def scaled(tensor: Tensor) -> Tensor:
        change = scale * (function(tensor * unit) - reference)
        return change.asinh() + _compliance_penalty(_inverse(tensor), most_compliance)

    return scaled


def _held_isotropic(function: TensorFunction, anisotropy: Tensor, factors: Tensor) -> TensorFunction:
    def penalized(tensor: Tensor) -> Tensor:
        value = function(tensor)
        penalty = CONSTRAINT_WEIGHT * (anisotropy @ tensor.reshape(-1)).square().sum()
        return value + penalty / (factors * tensor).square().sum()

    return penalized
