"""What both kinds of design share: attempts, each of which descends through stages from a coarse grid on.

A recipe holds only the settings. It says what the stages are, what each minimizes and when it has settled,
and how an attempt ends. All that changes is in the run that it drives, so it goes on from any checkpoint.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.core.memory import ranks_on_host, shortage
from cellsmith.core.ranks import Ranks
from cellsmith.topology.optimizers.linearized import Linearized
from cellsmith.topology.optimizers.memory import descent_bytes
from cellsmith.topology.optimizers.newton import Newton
from cellsmith.topology.optimizers.outer import DesignOptimizer
from cellsmith.topology.problem.filters import Taps
from cellsmith.topology.problem.goals import optimum_goal
from cellsmith.topology.problem.interpolation import Interpolation
from cellsmith.topology.problem.objectives import Goal
from cellsmith.topology.problem.problem import Formulation, GridProblem
from cellsmith.topology.problem.regularization import Interface
from cellsmith.topology.problem.slabs import new_field, to_host
from cellsmith.topology.recipes.starts import first_density
from cellsmith.topology.result import Design
from cellsmith.topology.running.run import DesignRun, grid_of
from cellsmith.topology.settings import DesignSettings
from cellsmith.voxels.solver.grid import ALONE

COARSEST = {2: 64, 3: 32}  # voxels along the cell, on the grid where the first attempt begins
FEWEST_VOXELS = 8  # along any edge of a coarser grid
WORTH_COARSENING = 1.2  # an axis keeps the full grid's voxels unless those are so many times more
MOST_REJECTIONS = 12  # in a row; each has shortened the step at least twofold
MOST_EXCESS = 0.02  # of the volume; more is taken for a descent that has not settled
PART_BYTES = 110  # a voxel, beside the descent: a made part's geometry, which is whole on every rank


@dataclass(frozen=True)
class Stage:
    name: str
    shape: tuple[int, ...]
    realizations: tuple[Interpolation, ...]
    evaluations: int  # the most
    filter_width: float = 0.0  # in the units of the spacing
    interface: Interface | None = None
    price: float = 0.0  # of the volume's logarithm
    to_rest: bool = False  # whether it must reach its minimum, and not only come near

    def shares_problem(self, other: "Stage") -> bool:
        """Whether the two differ in nothing that is allocated."""
        same_filter = self.shape == other.shape and self.filter_width == other.filter_width
        return same_filter and len(self.realizations) == len(other.realizations)


class Recipe(ABC):
    name: str  # of the kind of design, in messages
    attempts: int  # the most

    def __init__(self, settings: DesignSettings) -> None:
        self.settings = settings

    @abstractmethod
    def stages(self, attempt: int, started: bool) -> list[Stage]:
        """Those of an attempt, which may be `started` from the user's density."""

    @abstractmethod
    def _grain(self, attempt: int) -> float:
        """Of the noise that an attempt starts from, in the units of the spacing."""

    @abstractmethod
    def _taps(self, stage: Stage) -> Sequence[Taps]:
        """The filter from the design variable to the voxels."""

    @abstractmethod
    def _target_goal(self, target: np.ndarray) -> Goal:
        """For a target in the solver's units."""

    @abstractmethod
    def _settled(self, run: DesignRun, optimizer: DesignOptimizer) -> bool:
        """Whether a stage has nothing more to gain."""

    @abstractmethod
    def _attempt(self, run: DesignRun, goal: Goal, start: np.ndarray | None) -> None:
        """Carry the run's attempt on to its end, and offer the run what comes of it."""

    @property
    def coarsest_edge(self) -> float:
        return float(self.settings.lengths.max()) / COARSEST[len(self.settings.grid)]

    def shape_with(self, edge: float) -> tuple[int, ...]:
        """The grid with an even number of voxels of about this edge, unless the full one is hardly finer."""
        even = 2 * np.round(self.settings.lengths / edge / 2)
        coarse = np.maximum(even, FEWEST_VOXELS).astype(int)
        full = self.settings.grid
        return tuple(np.where(WORTH_COARSENING * coarse < full, coarse, full).tolist())

    def goal(self, device: Device) -> Goal:
        if self.settings.target is None:
            return optimum_goal(self.settings, device)
        return self._target_goal(self.settings.target / self.settings.unit)

    def formulation(self, goal: Goal, stage: Stage) -> Formulation:
        settings = self.settings
        return Formulation(
            solid=settings.solid_tensor / settings.unit,
            physics=settings.physics,
            goal=goal,
            group=settings.group,
            realizations=stage.realizations,
            taps=self._taps(stage),
            interface=stage.interface,
            nodal=settings.nodal,
            hybrid=settings.binary,  # a made cell is judged by `homogenize`; a phase field is muTopOpt's
        )

    def problem(self, stage: Stage, device: Device, ranks: Ranks = ALONE) -> GridProblem:
        """That of one stage, outside any run."""
        grid = grid_of(self.settings, stage.shape, device, ranks)
        return GridProblem(grid, self.formulation(self.goal(device), stage))

    def _stage_bytes(self, stage: Stage, device: Device, ranks: Ranks) -> int:
        settings = self.settings
        grid = grid_of(settings, stage.shape, device, ranks)
        formulation = self.formulation(self.goal(device), stage)
        descent = descent_bytes(grid, formulation, newton=settings.optimizer == "newton")
        return descent + (PART_BYTES * grid.voxels if settings.binary else 0)

    def check_memory(self, started: bool, device: Device, ranks: Ranks) -> None:
        needed = max(self._stage_bytes(stage, device, ranks) for stage in self.stages(0, started))
        place = device.where.type
        if place == "cpu":
            needed *= ranks_on_host(ranks.size)
        work = f"a design on {' x '.join(map(str, self.settings.grid))} voxels"
        remedy = "choose a smaller grid, or split it with torchrun"
        cause = ranks.broadcast(shortage(work, needed, device.free_bytes(), remedy, place))
        if cause:
            raise InputError(cause)

    def follow(self, run: DesignRun, start: np.ndarray | None) -> Design:
        """From wherever the run stands, until an attempt has all that was asked or none is left."""
        goal = self.goal(run.device)
        state = run.state
        while state.attempt < self.attempts and (state.best is None or state.best.verdict.shortfalls):
            self._attempt(run, goal, start)
            state.next_attempt()
        return run.conclude()

    def _enter(self, run: DesignRun, start: np.ndarray | None) -> list[Stage]:
        """Give the run its design variable, and return the attempt's stages."""
        state = run.state
        stages = self.stages(state.attempt, started=start is not None)
        density = run.take_resumed_density()
        with run.timers("set-up"):
            if density is None:
                density = start
            if density is None:
                density = first_density(self.settings, self._grain(state.attempt), state.attempt)
            run.move_to(stages[min(state.stage, len(stages) - 1)].shape, density)
        return stages

    def _optimize(self, run: DesignRun, goal: Goal, stages: list[Stage]) -> DesignOptimizer:
        """Run the stages that are left, and return the last one's optimizer."""
        optimizer: DesignOptimizer | None = None
        before = stages[run.state.stage]
        for stage in stages[run.state.stage :]:
            if optimizer and stage.shares_problem(before):
                optimizer.problem.realizations = stage.realizations
            else:
                optimizer = None  # frees its memory before the next takes any
                with run.timers("set-up"):
                    if stage.shape != run.variable.grid.shape:
                        run.move_to(stage.shape, run.variable)
                    optimizer = self.optimizer(run, goal, stage)
            self.descend(run, stage, optimizer)
            before = stage
        assert optimizer is not None
        return optimizer

    def optimizer(self, run: DesignRun, goal: Goal, stage: Stage) -> DesignOptimizer:
        problem = GridProblem(run.variable.grid, self.formulation(goal, stage), run.timers)
        if self.settings.optimizer == "newton":
            return Newton(problem, run.variable.values)
        return Linearized(problem, run.variable.values, stage.to_rest)

    def descend(self, run: DesignRun, stage: Stage, optimizer: DesignOptimizer) -> None:
        state = run.state
        optimizer.proximal_weight = state.proximal_weight
        optimizer.problem.objective.expect_excess(state.excess)
        optimizer.problem.objective.set_price(stage.price)
        optimizer.start()
        if not np.isfinite([optimizer.value, optimizer.gradient_max]).all():
            raise InputError("the objective or its gradient is not finite at the start")
        run.begin_stage(stage.name, optimizer)
        rejections = 0
        while not self._settled(run, optimizer):
            if state.stage_evaluations >= stage.evaluations or rejections >= MOST_REJECTIONS:
                break
            moved = optimizer.step()
            rejections = 0 if moved else rejections + 1
            state.proximal_weight = optimizer.proximal_weight
            run.end_step(stage.name, optimizer, moved)
        run.count(optimizer.problem)
        volume = self.settings.volume
        if volume and self.settings.target is None:  # the method of multipliers
            excess = (state.excess + float(optimizer.response[-1])) / volume - 1
            state.excess = volume * min(max(excess, -MOST_EXCESS), MOST_EXCESS)
        state.next_stage()


def filtered(optimizer: DesignOptimizer) -> np.ndarray:
    """The filtered variable, whole on every rank's host."""
    grid = optimizer.problem.grid
    return grid.ranks.broadcast(to_host(grid, optimizer.problem.filter(optimizer.x, new_field(grid)).float()))


def thresholded(optimizer: DesignOptimizer) -> np.ndarray:
    """The voxels where the filtered variable is above 1/2, on the first rank's host."""
    grid = optimizer.problem.grid
    return to_host(grid, optimizer.problem.filter(optimizer.x, new_field(grid)) > 0.5)
