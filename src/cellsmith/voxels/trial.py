"""Where a homogenization runs, and the tiny case that a GPU must first solve as the CPU does."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from cellsmith.core.device import Device
from cellsmith.core.ranks import Ranks
from cellsmith.core.trust import Trial, place
from cellsmith.voxels.physics.element import Element, isotropic
from cellsmith.voxels.physics.phases import Material, are_elastic
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.solver import Solver

SHAPES = {2: (8, 72), 3: (4, 4, 72)}  # a row has whole runs of lanes and a part of one
ITERATIONS = 2  # the second is replayed. More would converge, and hide a fault in the preconditioner
UNKNOWN_SECONDS = 4.5e-8  # on one core, for each voxel, component and load case of a typical cell


def _solve(element: Element, terms: int, device: Device) -> list[np.ndarray]:
    """With multigrid, and with the Green operator."""
    shape = SHAPES[element.dimension]
    grid = Grid.of(shape, device)
    materials = [np.eye(element.dimension)]
    if element.elastic:
        materials = [isotropic(element.dimension, 1.0, poisson) for poisson in (0.3, 0.1)[:terms]]
    scales = np.random.default_rng(0).uniform(0.01, 1, (terms, *shape))
    results = []
    for reference in (None, materials[0]):
        solver = Solver(grid, *materials, elastic=element.elastic, reference=reference)
        solver.set_scale(device.tensor(scales))
        solver.solve(1e-12, limit=ITERATIONS)
        results += [solver.u.cpu().numpy(), solver.tensor().cpu().numpy()]
    return results


def trial(element: Element, terms: int) -> Trial:
    """For cells that mix `terms` materials."""
    physics = "stiffness" if element.elastic else "conductivity"
    mixed = " with several Poisson ratios" if terms > 1 else ""
    return Trial(f"{element.dimension}D {physics}{mixed}", partial(_solve, element, terms))


def core_seconds(element: Element, voxels: int) -> float:
    """About what one core needs to homogenize a cell."""
    return UNKNOWN_SECONDS * voxels * element.components * element.cases


def place_cell(shape: Sequence[int], phases: Mapping[int, Material], device: Device, ranks: Ranks) -> Device:
    element = Element(len(shape), are_elastic(phases))
    ratios = {material.poisson for material in phases.values() if not material.void}
    terms = 2 if len(ratios) > 1 else 1
    return place(device, [trial(element, terms)], core_seconds(element, math.prod(shape)), ranks)
