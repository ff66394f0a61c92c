"""Whether a design has what was asked for. A 0/1 cell is judged by `homogenize`, as a user would judge it."""

import warnings
from dataclasses import dataclass, field

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.core.ranks import Ranks
from cellsmith.topology.logbook import measured
from cellsmith.topology.making.shapes import cavities
from cellsmith.topology.optimizers.outer import Optimizer, read
from cellsmith.topology.problem.goals import anisotropy
from cellsmith.topology.problem.objectives import Goal, Objective
from cellsmith.topology.problem.problem import Effort
from cellsmith.topology.problem.targets import MODULI, miss
from cellsmith.topology.settings import Settings
from cellsmith.voxels.homogenize import NotConverged, homogenize

FLAT = 2.5  # the projected gradient times the number of voxels, below which a phase field has converged
TOLERANCE = 1e-5  # of the tensor that is reported
UNSOLVED = "The solve of the cell did not converge, so its properties may be far off."


@dataclass(frozen=True)
class Verdict:
    tensor: list[list[float]]
    volume: float
    objective: float
    score: float  # the value of what was minimized, with its penalties
    shortfalls: list[str]
    joined: bool = True
    cavities: list[int] = field(default_factory=list)

    def rank(self) -> tuple:
        """The better design has the lower."""
        return bool(self.shortfalls), not self.joined, self.score


def shortfalls(settings: Settings, tensor: np.ndarray, volume: float) -> list[str]:
    """A phase field trades its target against the interface, so it cannot miss that."""
    gaps = {}
    if settings.target is not None and not settings.phase_field:
        gaps["misses its target"] = miss(settings.physics, tensor, settings.target)
    if settings.target is None and settings.symmetry == "isotropic" and tensor.any():
        gaps["departs from isotropy"] = anisotropy(settings.physics, tensor)
    if settings.volume:
        gaps[f"misses the volume {settings.volume:g}"] = abs(volume / settings.volume - 1)
    return [
        f"The cell {what} by {gap:.2%}, and the tolerance is {100 * settings.tolerance:g}%."
        for what, gap in gaps.items()
        if not gap <= settings.tolerance
    ]


def judge_grey(settings: Settings, optimizer: Optimizer) -> Verdict:
    """The descent's solves may be loose, so the figures come from one more."""
    problem = optimizer.problem
    value, *response = read(problem.evaluate(optimizer.x, TOLERANCE, Effort.CAREFUL), problem.response)
    tensor, volume = measured(settings, np.array(response))
    lacks = shortfalls(settings, tensor, volume)
    if optimizer.steepest >= FLAT:
        steepest = f"{optimizer.steepest:.3g}"
        lacks.append(f"The projected gradient is still {steepest}, and converged is under {FLAT}.")
    if not (optimizer.solved and problem.converged):
        lacks.append(UNSOLVED)
    return Verdict(tensor.tolist(), volume, value, value, lacks)


def _objective(settings: Settings, tensor: np.ndarray) -> float:
    """What the user asked to be least or greatest, in their units."""
    if settings.target is not None:
        return miss(settings.physics, tensor, settings.target) ** 2
    if settings.objective:
        return float(settings.objective(torch.tensor(tensor)).detach())
    found = settings.physics.constants(tensor)
    names = (
        [MODULI[settings.maximize]]
        if settings.maximize
        else [name for name in found if name.startswith("nu")]
    )
    return float(np.mean([found[name] or 0.0 for name in names]))


def judge_cell(
    settings: Settings, goal: Goal, solid: np.ndarray, joined: bool, device: Device, ranks: Ranks
) -> Verdict:
    planar = settings.physics.planar
    with warnings.catch_warnings(action="ignore", category=NotConverged):
        found = homogenize(
            solid,
            {0: "void", 1: settings.solid},
            spacing=settings.spacing,
            plane=settings.plane if planar else None,
            tolerance=TOLERANCE,
            device=device,
            precision=device.precision,
            ranks=ranks,
        )
    tensor, volume = found.tensor, int(np.count_nonzero(solid)) / solid.size
    lacks = shortfalls(settings, tensor, volume)
    if not joined:
        lacks.append("The solid does not join its neighbours in every direction.")
    if not found.converged:
        lacks.append(UNSOLVED)
    z = device.tensor([*tensor[np.triu_indices(len(tensor))] / settings.unit, volume], torch.float64)
    score = float(Objective(goal, device, 1)(z)[0].nan_to_num(1e300, 1e300))
    value = _objective(settings, tensor)
    return Verdict(tensor.tolist(), volume, value, score, lacks, joined, cavities(solid))
