"""Where a design runs, and the tiny case that a GPU must first optimize as the CPU does."""

import math
from functools import partial

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.core.ranks import Ranks
from cellsmith.core.trust import Trial, place
from cellsmith.topology.inputs.options import DesignOptions
from cellsmith.topology.optimizers.linearized import Linearized
from cellsmith.topology.problem.slabs import new_field
from cellsmith.topology.recipes import recipe_for
from cellsmith.topology.recipes.recipe import COARSEST, Recipe
from cellsmith.voxels import trial as homogenizing

SHAPES = {2: (8, 40), 3: (8, 8, 40)}
TARGETS = {"stiffness": "K=0.1,G=0.05", "conductivity": "k=0.3"}
TOLERANCE = 1e-8  # of the solves, so that one iteration more or less does not show
MODEL_STEPS = 3  # the first runs plainly, the second is captured, and the third replayed
# The work of a job, in homogenizations.
FULL_SOLVES = 8  # on the full grid
COARSE_SOLVES = 200  # on the coarsest
OWN_SOLVES = 100  # in a user's own optimizer


def _step(options: DesignOptions, second_order: bool, device: Device) -> list[np.ndarray]:
    """A value, a gradient, perhaps a Hessian product, and steps of the model."""
    recipe = recipe_for(options.checked())
    problem = recipe.problem(recipe.stages(0, started=True)[0], device)
    x = device.tensor(np.random.default_rng(0).uniform(0.2, 0.8, problem.grid.shape), torch.float64)
    optimizer = Linearized(problem, x)
    optimizer.start(TOLERANCE)
    results = [np.array(optimizer.value), optimizer.gradient.cpu().numpy().copy()]
    if second_order:
        results.append(problem.product(x, x, new_field(problem.grid), TOLERANCE).cpu().numpy())
    optimizer.model.begin(optimizer.gradient_rms)
    optimizer.model.run(MODEL_STEPS)
    return [*results, optimizer.model.point.cpu().numpy()]


def trial(recipe: Recipe, second_order: bool) -> Trial:
    physics = recipe.settings.physics
    name = f"a {physics.dimension}D {physics.tensor_name} {recipe.name}"
    if second_order:
        name += " with its Hessian"
    weight = None if recipe.settings.binary else 1.0
    options = DesignOptions(
        SHAPES[physics.dimension], TARGETS[physics.tensor_name], symmetry="none", phase_field=weight
    )
    return Trial(name, partial(_step, options, second_order))


def place_design(recipe: Recipe, device: Device, ranks: Ranks) -> Device:
    settings = recipe.settings
    physics = settings.physics
    voxels = math.prod(settings.grid)
    coarse = min(voxels, COARSEST[physics.dimension] ** physics.dimension)
    seconds = homogenizing.core_seconds(physics, FULL_SOLVES * voxels + COARSE_SOLVES * coarse)
    cell = homogenizing.CellKind(physics, hybrid=settings.binary)
    trials = [homogenizing.trial(cell), trial(recipe, second_order=settings.optimizer == "newton")]
    return place(device, trials, seconds, ranks)


def place_problem(recipe: Recipe, device: Device) -> Device:
    settings = recipe.settings
    seconds = homogenizing.core_seconds(settings.physics, OWN_SOLVES * math.prod(settings.grid))
    return place(device, [trial(recipe, second_order=True)], seconds)
