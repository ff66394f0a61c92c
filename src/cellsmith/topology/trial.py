"""Where a design runs, and the tiny case that a GPU must first optimize as the CPU does."""

import math
from functools import partial

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.core.ranks import Ranks
from cellsmith.core.trust import Trial, place
from cellsmith.topology import plan
from cellsmith.topology.optimizers.outer import Linearized
from cellsmith.topology.problem.goals import goal_of
from cellsmith.topology.problem.problem import Problem
from cellsmith.topology.problem.slabs import new_field
from cellsmith.topology.settings import Settings
from cellsmith.voxels import trial as homogenizing
from cellsmith.voxels.physics.physics import Physics
from cellsmith.voxels.solver.grid import ALONE

SHAPES = {2: (8, 40), 3: (8, 8, 40)}
TOLERANCE = 1e-8  # of the solves, so that one iteration more or less does not show
MODEL_STEPS = 3
# The work of a job, in homogenizations: on the full grid, on the coarsest, and in a user's own optimizer.
FULL_SOLVES, COARSE_SOLVES, OWN_SOLVES = 8, 200, 100


def _step(physics: Physics, phase_field: bool, second_order: bool, device: Device) -> list[np.ndarray]:
    """A value, a gradient, and steps of the model or a Hessian product."""
    shape = SHAPES[physics.dimension]
    target = "K=0.1,G=0.05" if physics.components > 1 else "k=0.3"
    settings = Settings.of(shape, target=target, phase_field=1 if phase_field else None)
    stage = plan.stages(settings, 0, started=True)[0]
    grid = plan.grid_of(settings, shape, device, ALONE)
    problem = Problem(grid, plan.formulation(settings, goal_of(settings, device), stage))
    x = device.tensor(np.random.default_rng(0).uniform(0.2, 0.8, shape), torch.float64)
    optimizer = Linearized(problem, x)
    optimizer.start(TOLERANCE)
    results = [np.array(optimizer.value), optimizer.gradient.cpu().numpy().copy()]
    if second_order:
        results.append(problem.product(x, x, new_field(grid), TOLERANCE).cpu().numpy())
    optimizer.model.begin(optimizer.steepness)
    optimizer.model.run(MODEL_STEPS)
    return [*results, optimizer.model.point.cpu().numpy()]


def trial(settings: Settings, second_order: bool) -> Trial:
    physics = settings.physics
    kind = "phase field" if settings.phase_field else "design"
    name = f"a {physics.dimension}D {physics.tensor_name} {kind}{' with its Hessian' if second_order else ''}"
    return Trial(name, partial(_step, physics, bool(settings.phase_field), second_order))


def place_design(settings: Settings, device: Device, ranks: Ranks) -> Device:
    physics = settings.physics
    voxels = math.prod(settings.grid)
    coarse = min(voxels, plan.COARSEST[physics.dimension] ** physics.dimension)
    seconds = homogenizing.core_seconds(physics, FULL_SOLVES * voxels + COARSE_SOLVES * coarse)
    trials = [homogenizing.trial(physics, 1), trial(settings, second_order=settings.optimizer == "newton")]
    return place(device, trials, seconds, ranks)


def place_problem(settings: Settings, device: Device) -> Device:
    seconds = homogenizing.core_seconds(settings.physics, OWN_SOLVES * math.prod(settings.grid))
    return place(device, [trial(settings, second_order=True)], seconds)
