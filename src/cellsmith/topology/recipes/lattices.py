"""The lattices that a 3D part may start from: the named ones, and four foams of closed plates.

Descent from noise ends in struts, and plates are up to three times as stiff. Each lattice is tried for a few
steps on the coarsest grid, where fractions still give a wall of one voxel its stiffness.
"""

import itertools
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from cellsmith.topology.making.distances import as_distance
from cellsmith.topology.making.verdict import measured
from cellsmith.topology.measures import mode_error
from cellsmith.topology.optimizers.linearized import Linearized
from cellsmith.topology.problem.objectives import Goal
from cellsmith.topology.problem.problem import GridProblem
from cellsmith.topology.problem.slabs import new_field
from cellsmith.topology.problem.surface import AT_REST, MovedSurface, Room
from cellsmith.topology.recipes.recipe import Recipe, Stage
from cellsmith.topology.recipes.starts import has_symmetry
from cellsmith.topology.running.run import DesignRun
from cellsmith.topology.settings import DesignSettings
from cellsmith.voxels.geometry.lattices import FIELDS, Field
from cellsmith.voxels.geometry.level_set import LevelSet
from cellsmith.voxels.geometry.levels import ramp

STEPS = 5  # of each lattice's trial
UNSUITED = 3  # an error after a step, which the others would not make up
OVER_THE_BOUND = 1.2  # the volume at which a trial for a target begins
MOST_VOLUME = 0.9
ROOM_TO_THIN = 1.2  # the thinnest wall in a trial, over the least feature; a correction needs the difference
FILLET = 1.0  # voxels: the blur that rounds the corners between walls or struts
DEPTHS = 32  # at which a lattice's volume is tabulated
SHEET_SLOPES = {
    "gyroid": 9.6,
    "diamond": 9.4,
    "schwarz-p": 9.3,
}  # of their fields, in the mean over the sheet


def _from_whole(number: np.ndarray) -> np.ndarray:
    return abs(number - np.round(number))


def _boxes(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    return reduce(np.minimum, map(_from_whole, (x, y, z)))


def _octets(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Plates across the cube's diagonals."""
    sums = (x + a * y + b * z for a, b in itertools.product((-1, 1), repeat=2))
    return reduce(np.minimum, map(_from_whole, sums)) / np.sqrt(3)


def _boxes_and_octets(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """It is nearly isotropic, and nears all of the bounds at once."""
    return np.minimum(_boxes(x, y, z), _octets(x, y, z))


def _bubbles(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Kelvin's foam, with bubbles at the corners and in the middle."""
    from_middle = [abs(place - 0.5) for place in (x, y, z)]
    corner = 0.75 - sum(from_middle)
    straight = [np.where(corner > 0, 0.5 - offset, offset) for offset in from_middle]
    return reduce(np.minimum, straight, abs(corner) / np.sqrt(3))


def _named(name: str, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    return FIELDS[name](x, y, z) / SHEET_SLOPES.get(name, 1)


# Each gives the distance from the middle of its walls or struts, in the unit cube.
LATTICES: list[Field] = [
    _bubbles,
    _boxes,
    _octets,
    _boxes_and_octets,
    *(partial(_named, name) for name in FIELDS),
]


def _distances(settings: DesignSettings, lattice: Field, shape: tuple[int, ...]) -> LevelSet:
    places = np.ix_(*((np.arange(count) + 0.5) / count for count in shape))
    distances = lattice(*places) * settings.lengths.mean()
    return LevelSet(distances.astype(np.float32), tuple((settings.lengths / shape).tolist()))


def _depth_for(middle: LevelSet, volume: float) -> float:
    """Half the thickness that gives this volume."""
    depths = np.linspace(0, middle.values.max(), DEPTHS)
    volumes = [ramp((depth - middle.values) / np.mean(middle.spacing)).mean() for depth in depths]
    return float(np.interp(volume, volumes, depths))


def _first_volume(settings: DesignSettings) -> float:
    if settings.volume or settings.least_volume is None:
        return settings.starting_volume
    return min(OVER_THE_BOUND * settings.least_volume, MOST_VOLUME)


class _Tried(NamedTuple):
    value: float
    number: int  # of the lattice, or one past the last for the shaped cell
    error: float  # from the target, if there is one
    volume: float


def _lattice_room(
    settings: DesignSettings, number: int, shape: tuple[int, ...], least_depth: float
) -> Room | None:
    """None for a lattice that lacks the symmetry."""
    middle = _distances(settings, LATTICES[number], shape)
    if not has_symmetry(settings.group, middle.values):
        return None
    depth = max(_depth_for(middle, _first_volume(settings)), least_depth)
    return Room(
        replace(middle, values=middle.values - depth), np.full(shape, -np.inf), middle.values - least_depth
    )


def _shaped_room(settings: DesignSettings, shaped: LevelSet, shape: tuple[int, ...]) -> Room:
    free = np.full(shape, np.inf)
    return Room(as_distance(shaped.resampled(shape), settings.group), -free, free)


def _tried(settings: DesignSettings, problem: GridProblem, number: int, room: Room) -> _Tried:
    problem.realizations = [MovedSurface(problem.grid, room)]
    problem.solvers[0].u.zero_()  # so that a trial does not depend on the rank's last
    optimizer = Linearized(problem, new_field(problem.grid).fill_(AT_REST))
    optimizer.start()
    for _ in range(min(STEPS, settings.max_evaluations)):
        optimizer.step()
        tensor, volume = measured(settings, optimizer.response)
        error = 0.0 if settings.target is None else mode_error(tensor, settings.target)
        if error > UNSUITED:
            break
    return _Tried(optimizer.value, number, error, volume)


def best_start(
    recipe: Recipe, run: DesignRun, goal: Goal, stage: Stage, shaped: LevelSet
) -> tuple[LevelSet, float]:
    """The shaped cell or a lattice, and the error that its trial left. The ranks share the trials."""
    settings = recipe.settings
    shape = recipe.shape_with(recipe.coarsest_edge)
    width = stage.filter_width * max(np.divide(stage.shape, shape))
    least_depth = ROOM_TO_THIN * settings.limits_on(stage.shape).min_feature / 2
    trials = []
    with run.timers("lattices"):
        problem = recipe.problem(replace(stage, shape=shape, filter_width=width), run.device)
        problem.objective.set_price(stage.price)
        for number in range(run.ranks.rank, len(LATTICES) + 1, run.ranks.size):
            if number == len(LATTICES):
                trials.append(_tried(settings, problem, number, _shaped_room(settings, shaped, shape)))
            elif room := _lattice_room(settings, number, shape, least_depth):
                trials.append(_tried(settings, problem, number, room))
    for cost in run.ranks.exchange(problem.take_cost()):
        run.state.evaluations += cost.evaluations
        run.state.iterations += cost.iterations
    best = min(itertools.chain(*run.ranks.exchange(trials)))
    if best.number == len(LATTICES):
        return shaped, best.error
    middle = _distances(settings, LATTICES[best.number], stage.shape)
    middle = replace(middle, values=ndimage.gaussian_filter(middle.values, FILLET, mode="wrap"))
    depth = max(_depth_for(middle, best.volume), least_depth)
    return replace(middle, values=middle.values - depth), best.error
