"""From what is asked for to the function that is minimized. Tensors here are in the solver's units."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.topology.problem.objectives import Goal, TensorFunction, load_case_weights, miss_weights
from cellsmith.topology.problem.targets import MODULI, from_moduli, mandel
from cellsmith.topology.settings import Settings
from cellsmith.voxels.physics.physics import Physics

STIFF = 200.0  # the weight of a constraint beside a function whose change is 1 for a doubled tensor
# Shares of the solid's Young's and shear moduli, or conductivity, that a cell is made to keep.
SOFTEST_AUXETIC, SOFTEST = 0.02, 0.001


def modulus_table(physics: Physics, name: str) -> np.ndarray:
    """T with modulus = sum_ij T_ij C_ij, for the mean K, G or k."""
    units = np.eye(physics.cases**2).reshape(-1, physics.cases, physics.cases)
    return np.reshape([physics.mean_moduli(unit)[name] for unit in units], units.shape[1:])


def isotropic_parts(physics: Physics) -> dict[str, np.ndarray]:
    """The tensor of a unit K, G or k."""
    d = physics.dimension
    return (
        {"K": from_moduli(d, 1, 0), "G": from_moduli(d, 0, 1)} if physics.components > 1 else {"k": np.eye(d)}
    )


def anisotropy_table(physics: Physics) -> np.ndarray:
    """A with A vec(C) = C less its isotropic part, in the Mandel norm."""
    parts = isotropic_parts(physics).items()
    isotropic = sum(np.outer(part, modulus_table(physics, name)) for name, part in parts)
    return mandel(physics).reshape(-1, 1) * (np.eye(physics.cases**2) - isotropic)


def anisotropy(physics: Physics, tensor: np.ndarray) -> float:
    """The miss of the tensor's own isotropic part."""
    return float(
        np.linalg.norm(anisotropy_table(physics) @ tensor.ravel()) / np.linalg.norm(mandel(physics) * tensor)
    )


def _inverse(matrix: torch.Tensor) -> torch.Tensor:
    """By Gauss and Jordan, for a positive definite matrix. PyTorch's own would make the host wait."""
    unit = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    both = torch.cat([matrix + 1e-9 * unit, unit], 1)
    for i in range(len(matrix)):
        both = both - torch.outer(both[:, i] - unit[i], both[i] / both[i, i])
    return both[:, len(matrix) :]


def _log_compliance(part: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Of Reuss's mean, not Voigt's, which a cell could raise with no stiffness across its members."""
    return (part * _inverse(tensor)).sum().log()


def _limpness(compliance: torch.Tensor, softest: torch.Tensor) -> torch.Tensor:
    """A penalty that keeps a cell from falling apart where its goal would not mind."""
    return (compliance.diagonal() / softest).log().clamp_min(0).square().sum()


def _poisson(solid: torch.Tensor, d: int) -> TensorFunction:
    """Poisson's ratio of the mean S12 and S11."""
    softest = _inverse(solid).diagonal() / SOFTEST_AUXETIC

    def function(tensor: torch.Tensor) -> torch.Tensor:
        compliance = _inverse(tensor)
        along = compliance.diagonal()[:d].sum()
        across = (compliance[:d, :d].sum() - along) / (d - 1)
        return _limpness(compliance, softest) - across / along

    return function


def _users(function: TensorFunction, unit: float, solid: torch.Tensor, volume: float) -> TensorFunction:
    """In the user's units. Its change from a grey cell's value is scaled by its sensitivity there, and grows
    like a logarithm, so that constraints weigh the same beside any function."""
    tensor, softest = (solid * volume**3).requires_grad_(), _inverse(solid).diagonal() / SOFTEST
    with torch.enable_grad():
        value = function(tensor * unit)
        if not (isinstance(value, torch.Tensor) and value.numel() == 1 and value.requires_grad):
            raise InputError("the objective must return one number, computed from the tensor with PyTorch")
        size = float(torch.autograd.grad(value.sum(), tensor)[0].norm() * tensor.detach().norm())
    scale, grey = 1 / size if 0 < size < np.inf else 1.0, value.detach().nan_to_num(0, 0, 0)
    return lambda tensor: (
        (scale * (function(tensor * unit) - grey)).asinh() + _limpness(_inverse(tensor), softest)
    )


def goal_of(settings: Settings, device: Device) -> Goal:
    physics, solid = settings.physics, settings.solid_tensor / settings.unit
    if settings.target is not None:
        target = settings.target / settings.unit
        if settings.phase_field:
            return Goal(load_case_weights(physics, target), target, None, settings.volume, STIFF)
        return Goal(miss_weights(physics, target), target, None, settings.volume)
    home = replace(device, where=torch.device("cpu")) if settings.objective else device
    table = partial(home.tensor, dtype=torch.float64)
    aim: TensorFunction
    if settings.maximize:
        aim = partial(_log_compliance, table(isotropic_parts(physics)[MODULI[settings.maximize]]))
    elif settings.objective:
        aim = _users(settings.objective, settings.unit, table(solid), settings.volume or 0.5)
    else:
        aim = _poisson(table(solid), physics.dimension)
    departure, norm = table(anisotropy_table(physics)), table(mandel(physics))

    def isotropic(tensor: torch.Tensor) -> torch.Tensor:
        return (
            aim(tensor)
            + STIFF * (departure @ tensor.reshape(-1)).square().sum() / (norm * tensor).square().sum()
        )

    function = isotropic if settings.symmetry == "isotropic" else aim
    return Goal(0 * solid, 0 * solid, function, settings.volume, STIFF, waits=bool(settings.objective))
