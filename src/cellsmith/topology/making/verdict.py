"""Whether a design has what was asked for. A 0/1 cell is judged by `homogenize`, as a user would judge it."""

import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.core.errors import NotConverged
from cellsmith.core.ranks import Ranks
from cellsmith.topology.making.shapes import Part, cavities
from cellsmith.topology.measures import MODULI, anisotropy, relative_error
from cellsmith.topology.problem.objectives import Goal, Objective, pair_numbers
from cellsmith.topology.settings import DesignSettings
from cellsmith.voxels.homogenize import homogenize

REPORTED_TOLERANCE = 1e-5  # of the solves behind the tensor that is reported
WORST_SCORE = 1e300  # stands for one that is not finite, which could not be ranked
UNSOLVED = "The solve of the cell did not converge, so its properties may be far off."
UNJOINED = "The solid does not join its neighbours in every direction."


class Measured(NamedTuple):
    tensor: np.ndarray  # in the user's units
    volume: float


def measured(settings: DesignSettings, response: np.ndarray) -> Measured:
    """The mean of the realizations."""
    numbers = pair_numbers(settings.physics.cases)
    triangle = response[:-1].reshape(-1, numbers.max() + 1).mean(0)
    return Measured(triangle[numbers] * settings.unit, float(response[-1]))


@dataclass(frozen=True)
class Verdict:
    """A checkpoint stores these fields by their names."""

    tensor: list[list[float]]
    volume: float
    objective: float
    score: float  # the value of what was minimized, with its penalties
    shortfalls: list[str]
    joined: bool = True
    cavities: list[int] = field(default_factory=list)

    def rank(self) -> tuple[bool, bool, float]:
        """The better design has the lower."""
        return bool(self.shortfalls), not self.joined, self.score


def shortfalls(settings: DesignSettings, found: Measured, tolerance: float) -> list[str]:
    errors = {}
    if settings.binding_target is not None:
        errors["misses its target"] = relative_error(settings.physics, found.tensor, settings.binding_target)
    if settings.target is None and settings.symmetry == "isotropic" and found.tensor.any():
        errors["departs from isotropy"] = anisotropy(settings.physics, found.tensor)
    if settings.volume:
        errors[f"misses the volume {settings.volume:g}"] = abs(found.volume / settings.volume - 1)
    return [
        f"The cell {what} by {error:.2%}, and the tolerance is {100 * tolerance:g}%."
        for what, error in errors.items()
        if not error <= tolerance
    ]


def _objective(settings: DesignSettings, tensor: np.ndarray) -> float:
    """What the user asked to be least or greatest, in their units."""
    if settings.target is not None:
        return relative_error(settings.physics, tensor, settings.target) ** 2
    if callable(settings.objective):
        return float(settings.objective(torch.tensor(tensor)).detach())
    found = settings.physics.constants(tensor)
    if settings.maximize:
        return float(found[MODULI[settings.maximize]] or 0.0)
    return float(np.mean([value or 0.0 for name, value in found.items() if name.startswith("nu")]))


def _score(settings: DesignSettings, goal: Goal, found: Measured, device: Device) -> float:
    triangle = found.tensor[np.triu_indices(len(found.tensor))] / settings.unit
    response = device.tensor([*triangle, found.volume], torch.float64)
    value, _ = Objective(goal, device, realizations=1)(response)
    return float(value.nan_to_num(WORST_SCORE, WORST_SCORE))


def judge_cell(settings: DesignSettings, goal: Goal, part: Part, device: Device, ranks: Ranks) -> Verdict:
    solid = part.solid
    with warnings.catch_warnings(action="ignore", category=NotConverged):
        homogenized = homogenize(
            solid,
            {0: "void", 1: settings.solid},
            spacing=settings.spacing,
            plane=settings.plane if settings.physics.planar else None,
            boundary="periodic",
            tolerance=REPORTED_TOLERANCE,
            device=device,
            precision=device.precision,
            ranks=ranks,
        )
    found = Measured(homogenized.tensor, int(np.count_nonzero(solid)) / solid.size)
    lacks = shortfalls(settings, found, settings.tolerance)
    if not part.joined:
        lacks.append(UNJOINED)
    if not homogenized.converged:
        lacks.append(UNSOLVED)
    return Verdict(
        tensor=found.tensor.tolist(),
        volume=found.volume,
        score=_score(settings, goal, found, device),
        objective=_objective(settings, found.tensor),
        shortfalls=lacks,
        joined=part.joined,
        cavities=cavities(solid),
    )
