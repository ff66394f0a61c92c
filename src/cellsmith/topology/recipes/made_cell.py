"""A 0/1 cell that is to be made: shaped on a coarse grid, settled on the full one, finished, and judged.

It is shaped *robustly*: the filtered density is projected at thresholds both above and below 1/2, and the
eroded and the dilated cell must both come near the goal. That rules out hinges of intermediate density, and
near contacts. The projections sharpen and close in stage by stage. Each further attempt may have finer
members than the one before, as far as the grid and the least feature allow.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cellsmith.topology.making.finishing import Finisher, binary
from cellsmith.topology.making.shapes import Ball, Part
from cellsmith.topology.making.verdict import judge_cell, measured, shortfalls
from cellsmith.topology.optimizers.outer import DesignOptimizer
from cellsmith.topology.problem.filters import Taps, gaussian
from cellsmith.topology.problem.goals import relative_error_goal
from cellsmith.topology.problem.interpolation import Interpolation
from cellsmith.topology.problem.objectives import Goal
from cellsmith.topology.problem.problem import GridProblem
from cellsmith.topology.recipes.recipe import Recipe, Stage, thresholded
from cellsmith.topology.result import Design
from cellsmith.topology.running.run import DesignRun
from cellsmith.topology.settings import DesignSettings


class Projection(NamedTuple):
    sharpness: float
    margin: float  # the thresholds' distance from 1/2
    evaluations: int  # the most


SHAPING = [
    Projection(2, 0.1, 15),
    Projection(4, 0.1, 15),
    Projection(8, 0.1, 20),
    Projection(16, 0.08, 20),
    Projection(32, 0.04, 15),
]
SHAPING_POWER = 3  # SIMP's usual one, under which an intermediate density does not pay
OPEN_MARGIN = 0.1  # where ever thinner hinges would always pay, the two thresholds stay this far from 1/2
FILTER_VOXELS = 1.2  # the filter's standard deviation, on the grid where a cell is shaped
FILTER_FEATURES = 0.75  # and at least, over a least feature that was asked for
GRAIN = 1.5  # of the noise to start from, over the filter's width
REFINEMENT = 1.5  # from one attempt's grid to the next's
MOST_REFINEMENTS = 50  # more than any grid allows, and few enough that the power is finite
HOPELESS = 0.06  # a shaped cell with more error is not finished, if finer members can still be tried

# A stage ends when its last few steps have together gained less than a share of the objective.
SLOW_STEPS = 3
SLOW_GAIN = 0.01
OPTIMUM_SIZE = 0.1  # stands for the objective of goals other than a target, which is scaled like a logarithm

SETTLING_POWER = 2  # only the surface has intermediate densities by now
SETTLING_EVALUATIONS = 8  # these are the costly ones, on the full grid
SETTLING_VOXELS = 2.0  # the widest filter on the full grid, whose cost would else grow faster than the grid
SETTLING_SHARPNESS = 14  # for each voxel of the filter's width, so that the surface is half a voxel thick

MOST_ROUNDS = 25  # of flips, each with a solve on the full grid
AIM = 0.3  # flips stop at this share of the tolerance, which leaves room for the verdict's tighter solve


def _realizations(power: int, sharpness: float, margin: float) -> tuple[Interpolation, ...]:
    """The dilated and the eroded cell, or with no margin, one."""
    thresholds = sorted({0.5 - margin, 0.5 + margin})
    return tuple(Interpolation(power, sharpness=sharpness, threshold=threshold) for threshold in thresholds)


class MadeCellRecipe(Recipe):
    name = "design"

    def __init__(self, settings: DesignSettings) -> None:
        super().__init__(settings)
        self.attempts = settings.attempts

    def _filter_width(self, attempt: int) -> float:
        settings = self.settings
        least = max(FILTER_VOXELS * min(settings.spacing), FILTER_FEATURES * (settings.min_feature or 0))
        if settings.target is None and settings.min_feature:
            return least  # an optimum gains from the finest members allowed
        refinements = attempt
        if settings.group.mirrors:  # they leave only half of each edge free
            refinements += 1
        return max(
            least, FILTER_VOXELS * self.coarsest_edge / REFINEMENT ** min(refinements, MOST_REFINEMENTS)
        )

    def _refines(self, attempt: int) -> bool:
        """Whether this attempt has finer members than the one before."""
        return self._filter_width(attempt) < self._filter_width(attempt - 1)

    def stages(self, attempt: int, started: bool) -> list[Stage]:
        settings = self.settings
        width = self._filter_width(attempt)
        coarse = self._shape_with(min(width / FILTER_VOXELS, self.coarsest_edge))
        least_margin = OPEN_MARGIN if settings.minimize or settings.objective else 0.0
        shaping = [
            Stage(
                name=f"sharpness {sharpness}",
                shape=coarse,
                realizations=_realizations(SHAPING_POWER, sharpness, max(margin, least_margin)),
                evaluations=min(evaluations, settings.max_evaluations),
                filter_width=width,
            )
            for sharpness, margin, evaluations in SHAPING
        ]
        voxel = min(settings.spacing)
        sharpness = max(SHAPING[-1].sharpness, SETTLING_SHARPNESS * width / voxel)
        settling = Stage(
            name="settling",
            shape=settings.grid,
            realizations=_realizations(SETTLING_POWER, sharpness, least_margin),
            evaluations=min(SETTLING_EVALUATIONS, settings.max_evaluations),
            filter_width=min(width, SETTLING_VOXELS * voxel),
        )
        return [*shaping, settling]

    def _grain(self, attempt: int) -> float:
        return GRAIN * self._filter_width(attempt)

    def _taps(self, stage: Stage) -> Sequence[Taps]:
        return gaussian((stage.filter_width * np.divide(stage.shape, self.settings.lengths)).tolist())

    def _target_goal(self, target: np.ndarray) -> Goal:
        return relative_error_goal(self.settings, target)

    def _settled(self, run: DesignRun, optimizer: DesignOptimizer) -> bool:
        has_target = self.settings.target is not None
        if has_target and optimizer.value < (self.settings.tolerance / 2) ** 2:
            return True
        values = run.logbook.objectives(run.state.attempt, run.state.stage)
        size = optimizer.value if has_target else OPTIMUM_SIZE
        return len(values) > SLOW_STEPS and values[-1 - SLOW_STEPS] - values[-1] < SLOW_GAIN * size

    def _gives_up(self, run: DesignRun) -> bool:
        following = run.state.attempt + 1
        can_refine = following < self.attempts and self._refines(following)
        error = run.logbook.history[-1].relative_error
        return can_refine and error is not None and error > HOPELESS + self.settings.tolerance

    def follow(self, run: DesignRun, start: np.ndarray | None) -> Design:
        """A resumed run's best cell is judged again, as an earlier release had another element."""
        best = run.state.best
        if best is not None:
            with run.timers("final check"):
                part = Part(best.solid, best.verdict.joined)
                verdict = judge_cell(self.settings, self.goal(run.device), part, run.device, run.ranks)
            run.state.best = replace(best, verdict=verdict)
        return super().follow(run, start)

    def _attempt(self, run: DesignRun, goal: Goal, start: np.ndarray | None) -> None:
        state = run.state
        if state.attempt > 0 and not self._refines(state.attempt):
            start = None  # it would only repeat the attempt before
        stages = self._enter(run, start)
        if state.stage < len(stages):
            optimizer = self._optimize(run, goal, stages)
            if optimizer is None:
                return
            cut = thresholded(optimizer)
            del optimizer  # frees its memory for the finishing
            state.solid = run.ranks.broadcast(cut)
        part = self._finish(run, goal, stages[-1])
        with run.timers("final check"):
            run.keep_if_best(judge_cell(self.settings, goal, part, run.device, run.ranks), part.solid)

    def _finish(self, run: DesignRun, goal: Goal, stage: Stage) -> Part:
        """Make the state's 0/1 cell manufacturable, and flip voxels until it is on its goal."""
        settings = self.settings
        state = run.state
        assert state.solid is not None
        ball = Ball(settings.least_feature, settings.spacing)
        with run.timers("set-up"):
            problem = GridProblem(run.variable.grid, binary(self.formulation(goal, stage)), run.timers)
        problem.objective.expect_excess(state.excess)
        with run.timers("finishing"):
            finisher = Finisher(problem, ball, state.solid, settings.seed)
        if not finisher.joined:
            run.count(problem)
            return Part(finisher.solid, joined=False)
        state.solid = finisher.solid
        run.begin_stage("flips", finisher)
        rounds = min(MOST_ROUNDS, settings.max_evaluations)
        while state.stage_evaluations < rounds and not finisher.stuck and not self._on_target(finisher):
            moved = finisher.step()
            state.solid = finisher.solid
            run.end_step("flips", finisher, moved)
        return Part(finisher.solid, joined=True)

    def _on_target(self, finisher: Finisher) -> bool:
        settings = self.settings
        if settings.target is None:
            return False
        return not shortfalls(settings, measured(settings, finisher.response), AIM * settings.tolerance)
