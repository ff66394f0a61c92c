"""Whether a design has what was asked for."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.topology.making.form import Form, breaches
from cellsmith.topology.making.verification import Verified
from cellsmith.topology.measures import MODULI, anisotropy, mean_poisson, mode_error
from cellsmith.topology.problem.objectives import Goal, Objective, pair_numbers
from cellsmith.topology.settings import DesignSettings

WORST_SCORE = 1e300  # stands for one that is not finite, which could not be ranked
UNSOLVED = "The solve of the cell did not converge, so its properties may be far off."


class Measured(NamedTuple):
    tensor: np.ndarray  # in the user's units
    volume: float

    def response(self, settings: DesignSettings) -> np.ndarray:
        """As a problem with one realization has it."""
        return np.append(self.tensor[np.triu_indices(len(self.tensor))] / settings.unit, self.volume)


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
    # Only a smooth part has these.
    uncertainty: float | None = None
    form: dict[str, Any] | None = None
    symmetry: str | None = None
    verified_grid: list[int] | None = None

    def rank(self) -> tuple[bool, bool, float]:
        """The better design has the lower."""
        return bool(self.shortfalls), not self.joined, self.score


def errors(settings: DesignSettings, found: Measured) -> dict[str, float]:
    """All that the tolerance limits, by what the cell does."""
    limited = {}
    if settings.binding_target is not None:
        limited["misses its target"] = mode_error(found.tensor, settings.binding_target)
    if settings.target is None and settings.symmetry == "isotropic" and found.tensor.any():
        limited["departs from isotropy"] = anisotropy(settings.physics, found.tensor)
    if settings.volume:
        limited[f"misses the volume {settings.volume:g}"] = abs(found.volume / settings.volume - 1)
    return limited


def shortfalls(settings: DesignSettings, found: Measured, tolerance: float) -> list[str]:
    return [
        f"The cell {what} by {error:.2%}, and the tolerance is {100 * tolerance:g}%."
        for what, error in errors(settings, found).items()
        if not error <= tolerance
    ]


def _doubts(settings: DesignSettings, verified: Verified) -> list[str]:
    """A part is on target only if it is so anywhere within its uncertainty."""
    if not verified.converged:
        return [UNSOLVED]
    if settings.target is None:
        return []
    miss = mode_error(verified.tensor, settings.target)
    if miss <= settings.tolerance < miss + verified.uncertainty:
        return [
            f"The cell may miss its target: it is {miss:.2%} away, give or take {verified.uncertainty:.2%},"
            f" and the tolerance is {100 * settings.tolerance:g}%."
        ]
    return []


def _objective(settings: DesignSettings, tensor: np.ndarray) -> float:
    """What the user asked to be least or greatest, in their units."""
    if settings.target is not None:
        return mode_error(tensor, settings.target) ** 2
    if callable(settings.objective):
        return float(settings.objective(torch.tensor(tensor)).detach())
    if settings.maximize:
        return settings.physics.mean_moduli(tensor)[MODULI[settings.maximize]]
    return mean_poisson(settings.physics, tensor)


def _score(settings: DesignSettings, goal: Goal, verified: Verified, device: Device) -> float:
    found = Measured(verified.tensor, verified.volume)
    if settings.target is not None:
        return max(errors(settings, found).values()) + verified.uncertainty
    response = device.tensor(found.response(settings), torch.float64)
    value, _ = Objective(goal, device, realizations=1)(response)
    return float(value.nan_to_num(WORST_SCORE, WORST_SCORE))


def judge_part(
    settings: DesignSettings, goal: Goal, verified: Verified, form: Form, device: Device
) -> Verdict:
    lacks = shortfalls(settings, Measured(verified.tensor, verified.volume), settings.tolerance)
    return Verdict(
        tensor=verified.tensor.tolist(),
        volume=verified.volume,
        objective=_objective(settings, verified.tensor),
        score=_score(settings, goal, verified, device),
        shortfalls=[*lacks, *_doubts(settings, verified), *breaches(form, settings.limits)],
        joined=form.joined,
        cavities=[round(share * math.prod(settings.grid)) for share in form.cavities],
        uncertainty=verified.uncertainty,
        form=asdict(form),
        symmetry=settings.group.kind,
        verified_grid=list(verified.grid),
    )
