"""The stages of one attempt at a design, from a coarse grid to the one asked for.

A cell that is to be made is shaped *robustly*: the filtered density is cut both above and below 1/2, and the
eroded and the dilated cell must both come near the goal. That rules out grey hinges and near contacts. The
cuts sharpen and close in stage by stage, and a last stage settles the surface on the full grid. Each further
attempt may have finer members than the one before, as far as the grid and the least feature allow.
"""

import math
import os
from dataclasses import dataclass

import numpy as np

from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.core.ranks import Ranks
from cellsmith.topology.optimizers.model import PAIRS
from cellsmith.topology.problem.filters import corner_mean, gaussian
from cellsmith.topology.problem.objectives import Goal
from cellsmith.topology.problem.problem import Formulation, Law
from cellsmith.topology.settings import Settings
from cellsmith.topology.starts import foam, noise
from cellsmith.voxels.solver.grid import ALONE, GATHERED_NODES, Grid
from cellsmith.voxels.solver.solver import solver_bytes

COARSEST = {2: 64, 3: 32}  # voxels along the cell, on the grid where the first attempt begins
REFINEMENT = 1.5  # from one attempt's grid to the next's
FILTER_VOXELS = 1.2  # the filter's standard deviation, on the grid where a cell is shaped
FILTER_FEATURES = 0.75  # and at least, over a least feature that was asked for
# Sharpness, the cuts' distance from 1/2, and the most evaluations.
SHAPING = [(2, 0.1, 15), (4, 0.1, 15), (8, 0.1, 20), (16, 0.08, 20), (32, 0.04, 15)]
SETTLING_EVALUATIONS = 8
SETTLING_VOXELS = 2.0  # the widest filter on the full grid, whose cost would else grow faster than the grid
OPEN_MARGIN = 0.1  # where ever thinner hinges would always pay, the two cuts stay this far from 1/2
SETTLING_SHARPNESS = 14
POWER = 2
GRAIN = 1.5  # of the noise to start from, over the filter's width


@dataclass(frozen=True)
class Stage:
    name: str
    shape: tuple[int, ...]
    laws: tuple[Law, ...]
    evaluations: int
    filter_width: float = 0.0  # in the units of the spacing

    def shares_problem(self, other: "Stage") -> bool:
        """Whether the two differ in nothing that is allocated."""
        alike = (self.shape, self.filter_width) == (other.shape, other.filter_width)
        return alike and len(self.laws) == len(other.laws)


def _coarsest_edge(settings: Settings) -> float:
    return float(settings.lengths.max()) / COARSEST[len(settings.grid)]


def filter_width(settings: Settings, attempt: int) -> float:
    least = max(FILTER_VOXELS * min(settings.spacing), FILTER_FEATURES * (settings.min_feature or 0))
    if settings.target is None and settings.min_feature:  # an optimum gains from the finest members allowed
        return least
    level = min(attempt + (settings.symmetry != "none"), 50)  # mirrors leave only half of each edge free
    return max(least, FILTER_VOXELS * _coarsest_edge(settings) / REFINEMENT**level)


def _shape(settings: Settings, edge: float) -> tuple[int, ...]:
    """The grid with voxels of about this edge, unless the full one is hardly finer."""
    sizes = np.maximum(2 * np.round(settings.lengths / edge / 2), 8).astype(int).tolist()
    return tuple(m if 1.2 * m < n else n for m, n in zip(sizes, settings.grid, strict=True))


def _laws(power: int, sharpness: float, margin: float) -> tuple[Law, ...]:
    return tuple(
        Law(power, sharpness=sharpness, threshold=cut) for cut in sorted({0.5 - margin, 0.5 + margin})
    )


def refines(settings: Settings, attempt: int) -> bool:
    """Whether this attempt has finer members than the one before."""
    return not settings.phase_field and filter_width(settings, attempt) < filter_width(settings, attempt - 1)


def stages(settings: Settings, attempt: int, started: bool) -> list[Stage]:
    """A phase field that is `started` from a given density stays on the full grid."""
    full, most, voxel = settings.grid, settings.max_evaluations, min(settings.spacing)
    if settings.phase_field:
        doublings = 0 if started else int(math.log2(max(_coarsest_edge(settings) / voxel, 1)) + 0.45)
        shapes = [_shape(settings, voxel * 2**n) for n in range(doublings, 0, -1)]
        return [Stage("phase field", shape, (Law(),), most) for shape in dict.fromkeys([*shapes, full])]
    width = filter_width(settings, attempt)
    coarse = _shape(settings, min(width / FILTER_VOXELS, _coarsest_edge(settings)))
    least = OPEN_MARGIN if settings.minimize or settings.objective else 0.0
    shaping = [
        Stage(
            f"sharpness {sharpness}", coarse, _laws(3, sharpness, max(margin, least)), min(count, most), width
        )
        for sharpness, margin, count in SHAPING
    ]
    laws = _laws(
        POWER, max(SHAPING[-1][0], SETTLING_SHARPNESS * width / voxel), least
    )  # grey for half a voxel
    narrow = min(width, SETTLING_VOXELS * voxel)
    return [*shaping, Stage("settling", full, laws, min(SETTLING_EVALUATIONS, most), narrow)]


def grid_of(settings: Settings, shape: tuple[int, ...], device: Device, ranks: Ranks) -> Grid:
    """A small, coarse grid is whole on every rank."""
    small = shape != settings.grid and (math.prod(shape) <= GATHERED_NODES or shape[0] < 2 * ranks.size)
    edges = settings.spacing if shape == settings.grid else (settings.lengths / shape).tolist()
    return Grid.of(shape, device, edges, ALONE if small else ranks)


def formulation(settings: Settings, goal: Goal, stage: Stage) -> Formulation:
    taps = corner_mean(len(stage.shape)) if settings.nodal else []
    if stage.filter_width:
        taps = gaussian((stage.filter_width * np.divide(stage.shape, settings.lengths)).tolist())
    solid, weight = settings.solid_tensor / settings.unit, settings.phase_field or 0.0
    return Formulation(
        solid,
        settings.physics,
        goal,
        taps,
        stage.laws,
        weight,
        settings.nodal,
        settings.shape_symmetry,
    )


def first_density(settings: Settings, attempt: int) -> np.ndarray:
    grain = (
        2.7 * _coarsest_edge(settings) if settings.phase_field else GRAIN * filter_width(settings, attempt)
    )
    field = noise(settings.lengths / grain, settings.shape_symmetry, settings.nodal, [settings.seed, attempt])
    mean = settings.volume or 0.5
    if settings.maximize and field.ndim == 3 and attempt == 0:
        return np.clip(foam(field.shape, mean) + 0.1 * field, 0, 1)
    if mean > 0.5:  # it must dip below the cuts somewhere, or no hole would open
        return np.clip(0.5 + 0.5 * (field - np.quantile(field, 1 - mean)), 0, 1)
    return np.clip(mean + mean * field, 0, 1)


def _shortage(settings: Settings, plan: list[Stage], device: Device, ranks: Ranks) -> str:
    pairs, needed = math.comb(settings.physics.cases + 1, 2), 0
    for stage in plan:
        grid = grid_of(settings, stage.shape, device, ranks)
        each = solver_bytes(grid, settings.physics) + (pairs * device.dtype.itemsize + 8) * grid.size
        needed = max(needed, len(stage.laws) * each + 8 * (2 * PAIRS + 10) * grid.size)
    if ranks.size > 1 and device.where.type == "cpu":
        needed *= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if needed <= (free := device.free_bytes()):
        return ""
    return (
        f"a design on {' x '.join(map(str, settings.grid))} voxels needs about {needed / 2**30:.1f} GiB on"
        f" the {device.where.type.upper()}, and {free / 2**30:.1f} GiB are free; choose a smaller grid, or"
        " split it with torchrun"
    )


def check_memory(settings: Settings, plan: list[Stage], device: Device, ranks: Ranks) -> None:
    if cause := ranks.broadcast(_shortage(settings, plan, device, ranks)):
        raise InputError(cause)
