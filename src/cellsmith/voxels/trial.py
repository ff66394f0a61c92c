"""Where a homogenization runs, and the tiny case that a GPU must first solve as the CPU does."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from cellsmith.core.device import Device
from cellsmith.core.ranks import Ranks
from cellsmith.core.trust import Trial, place
from cellsmith.voxels.physics.phases import Material
from cellsmith.voxels.physics.physics import Physics, physics_of
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.solver import Solver

SHAPES = {2: (8, 72), 3: (4, 4, 72)}  # a row has whole runs of lanes and a part of one
ITERATIONS = 2  # the second is replayed. More would converge, and hide a fault in the preconditioner
UNREACHED_TOLERANCE = 1e-12
MATERIALS = (Material(1.0, 0.3, conductivity=1.0), Material(1.0, 0.1, conductivity=1.0))  # for either physics
UNKNOWN_SECONDS = 4.5e-8  # on one core, for each voxel, component and load case of a typical cell


def _solve(physics: Physics, terms: int, device: Device) -> list[np.ndarray]:
    """With multigrid, and with the Green operator."""
    shape = SHAPES[physics.dimension]
    grid = Grid.of(shape, device)
    materials = [physics.tensor(material) for material in MATERIALS[:terms]]
    scales = np.random.default_rng(0).uniform(0.01, 1, (terms, *shape))
    results = []
    for reference in (None, materials[0]):
        solver = Solver(grid, physics, materials, reference=reference)
        solver.set_scale(device.tensor(scales))
        solver.solve(UNREACHED_TOLERANCE, limit=ITERATIONS)
        results += [solver.u.cpu().numpy(), solver.tensor().cpu().numpy()]
    return results


def trial(physics: Physics, terms: int) -> Trial:
    """For cells that mix `terms` materials."""
    name = f"{physics.dimension}D {physics.tensor_name}"
    if terms > 1:
        name += " with several Poisson ratios"
    return Trial(name, partial(_solve, physics, terms))


def core_seconds(physics: Physics, voxels: int) -> float:
    """About what one core needs to homogenize a cell."""
    return UNKNOWN_SECONDS * voxels * physics.components * physics.cases


def place_cell(shape: Sequence[int], phases: Mapping[int, Material], device: Device, ranks: Ranks) -> Device:
    physics = physics_of(phases.values(), len(shape))
    ratios = {material.poisson for material in phases.values() if not material.void}
    terms = 2 if len(ratios) > 1 else 1
    return place(device, [trial(physics, terms)], core_seconds(physics, math.prod(shape)), ranks)
