"""Where a homogenization runs, and the tiny case that a GPU must first solve as the CPU does."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from cellsmith.core.device import Device
from cellsmith.core.ranks import Ranks
from cellsmith.core.trust import Trial, place
from cellsmith.voxels import defaults
from cellsmith.voxels.boundary import MIRROR, PERIODIC
from cellsmith.voxels.physics.material import Material
from cellsmith.voxels.physics.mixture import MOST_MIXED
from cellsmith.voxels.physics.physics import Physics, physics_of
from cellsmith.voxels.solver.filling import filled_solver
from cellsmith.voxels.solver.grid import Grid

SHAPES = {2: (8, 72), 3: (4, 4, 72)}  # a row has whole runs of lanes and a part of one
ITERATIONS = 2  # the second is replayed. More would converge, and hide a fault in the preconditioner
UNREACHED_TOLERANCE = 1e-12
POISSON_RATIOS = (0.3, 0.1, 0.2)
UNKNOWN_SECONDS = 4.5e-8  # on one core, for each voxel, component and load case of a typical cell
LEVELS = 16  # of stiffness, of each material


class CellKind(NamedTuple):
    """What decides which kernels a cell needs."""

    physics: Physics
    materials: int = 1  # up to one more than can be mixed
    isotropic: bool = True
    hybrid: bool = True


def _tensors(kind: CellKind, random: np.random.Generator) -> np.ndarray:
    physics = kind.physics
    plain = physics.tensors([Material(1.0, nu, conductivity=1.0) for nu in POISSON_RATIOS[: kind.materials]])
    if kind.isotropic:
        return plain
    couplings = random.uniform(0, 0.3, plain.shape)
    return plain + couplings @ couplings.mT


def _solve(kind: CellKind, device: Device) -> list[np.ndarray]:
    """With each preconditioner and each boundary, since the device is chosen before them."""
    shape = SHAPES[kind.physics.dimension]
    random = np.random.default_rng(0)
    materials = _tensors(kind, random)
    solids = np.concatenate([scale * materials for scale in random.uniform(0.01, 1, LEVELS)])
    tensors = np.concatenate([solids, np.zeros_like(solids[:1])])  # a mirrored grid ends in void
    image = random.integers(len(solids), size=shape)
    results = []
    for boundary, reference in itertools.product((PERIODIC, MIRROR), (None, materials[0])):
        grid = Grid.of(shape, device, boundary=boundary)
        rows = boundary.padded(image, len(solids))
        solver = filled_solver(grid, kind.physics, tensors, rows, hybrid=kind.hybrid, reference=reference)
        solver.solve(UNREACHED_TOLERANCE, limit=ITERATIONS)
        results += [solver.u.cpu().numpy(), solver.tensor().cpu().numpy()]
    return results


def trial(kind: CellKind) -> Trial:
    name = f"{kind.physics.dimension}D {kind.physics.tensor_name}"
    if not kind.isotropic:
        name += f" with {('one', 'two', 'many')[kind.materials - 1]} anisotropic"
        name += " material" if kind.materials == 1 else " materials"
    elif kind.materials > 1:
        name += " with many Poisson ratios" if kind.materials > MOST_MIXED else " with several Poisson ratios"
    if not kind.hybrid:
        name += ", q1 elements"
    return Trial(name, partial(_solve, kind))


def core_seconds(physics: Physics, voxels: int) -> float:
    """About what one core needs to homogenize a cell."""
    return UNKNOWN_SECONDS * voxels * physics.components * physics.cases


def place_cell(
    shape: Sequence[int],
    phases: Mapping[int, Material],
    device: Device,
    ranks: Ranks,
    element: str = defaults.ELEMENT,
    mixtures: bool = False,
) -> Device:
    """With `mixtures`, some voxels hold several phases."""
    physics = physics_of(phases.values(), len(shape))
    solids = [material for material in phases.values() if not material.void]
    isotropic = not any(material.stiffness or material.conductivities for material in solids)
    hybrid = element == "hybrid"
    count = len({m.poisson if isotropic else replace(m, expansion=None) for m in solids})
    if mixtures and count > 1:
        count = MOST_MIXED + 1
    most = MOST_MIXED if isotropic and not hybrid else MOST_MIXED + 1
    kind = CellKind(physics, min(max(count, 1), most), isotropic, hybrid)
    return place(device, [trial(kind)], core_seconds(physics, math.prod(shape)), ranks)
