"""muTopOpt's problem: the misfit plus an interface energy, descended until the projected gradient vanishes.

The result is the density itself. There is one attempt, on grids that double up to the full one.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cellsmith.topology.inputs import defaults
from cellsmith.topology.making.verdict import UNSOLVED, Verdict, measured, shortfalls
from cellsmith.topology.optimizers.outer import DesignOptimizer, read
from cellsmith.topology.problem.filters import Taps, corner_mean
from cellsmith.topology.problem.goals import load_case_goal
from cellsmith.topology.problem.interpolation import Interpolation
from cellsmith.topology.problem.objectives import Goal
from cellsmith.topology.problem.problem import Effort, Formulation
from cellsmith.topology.problem.regularization import Interface
from cellsmith.topology.problem.slabs import to_host
from cellsmith.topology.recipes.recipe import Recipe, Stage, thresholded
from cellsmith.topology.running.run import DesignRun
from cellsmith.topology.running.state import Candidate

REPORTED_TOLERANCE = 1e-5  # of the solves behind the tensor that is reported
STATIONARY = 2.5  # the projected gradient times the number of voxels, below which a phase field has converged
TIGHT = 1e-6  # the solves' tolerance where a gradient decides on convergence; it is good to the root of this
# A descent pays while so many iterates gain as much as an interface of 1% of the cell's face costs.
RECENT = 10
LEAST_GAIN = 0.01 / 3  # over the weight
HALVED_VOXELS = 200_000  # from here on, the Jacobian's memory and traffic count for more than its last digits
GRAIN = 2.7  # of the noise to start from, in voxels of the coarsest grid
ROUNDING = 0.45  # of the number of doublings: just under a half, so that a tie takes the fewer


class PhaseFieldRecipe(Recipe):
    name = "phase field"
    attempts = 1

    def stages(self, attempt: int, started: bool) -> list[Stage]:
        """From the user's density, it stays on the full grid."""
        settings = self.settings
        voxel = min(settings.spacing)
        doublings = 0 if started else int(math.log2(max(self.coarsest_edge / voxel, 1)) + ROUNDING)
        coarser = [self.shape_with(voxel * 2**n) for n in range(doublings, 0, -1)]
        shapes = dict.fromkeys([*coarser, settings.grid])
        material = Interpolation(settings.penalty or defaults.PENALTY, settings.void or defaults.VOID)
        return [
            Stage(self.name, shape, (material,), settings.max_evaluations, interface=self._interface(shape))
            for shape in shapes
        ]

    def _interface(self, shape: tuple[int, ...]) -> Interface:
        """On a coarser grid, it is at least a voxel wide."""
        settings = self.settings
        assert settings.phase_field is not None
        voxel = float(max(settings.lengths / shape))
        width = settings.interface_width or voxel
        if shape != settings.grid:
            width = max(width, voxel)
        cell = math.prod(settings.lengths.tolist()) ** (1 / len(shape))
        return Interface(settings.phase_field, width / cell)

    def _grain(self, attempt: int) -> float:
        return GRAIN * self.coarsest_edge

    def _taps(self, stage: Stage) -> Sequence[Taps]:
        return corner_mean(len(stage.shape)) if self.settings.nodal else []

    def _target_goal(self, target: np.ndarray) -> Goal:
        return load_case_goal(self.settings, target)

    def formulation(self, goal: Goal, stage: Stage) -> Formulation:
        halved = self.settings.optimizer == "linearized" and math.prod(stage.shape) >= HALVED_VOXELS
        return replace(super().formulation(goal, stage), halved=halved)

    def _settled(self, run: DesignRun, optimizer: DesignOptimizer) -> bool:
        """On the full grid, only a tight solve can say so."""
        enough = self._stationary(run)
        final = optimizer.problem.grid.shape == self.settings.grid
        if final and optimizer.gradient_max < enough and optimizer.tolerance > TIGHT:
            optimizer.start(TIGHT)
        return optimizer.gradient_max < enough

    def _stationary(self, run: DesignRun) -> float:
        """The gradient at which to stop.

        The force that moves an interface goes with the weight, and so does this, while the descent still pays
        and has evaluations to spare.
        """
        state = run.state
        weight = self.settings.phase_field
        assert weight is not None
        values = run.logbook.objectives(state.attempt, state.stage)
        pays = len(values) <= RECENT or values[-1 - RECENT] - values[-1] > LEAST_GAIN * weight
        spare = 2 * state.stage_evaluations < self.settings.max_evaluations
        return STATIONARY * min(weight, 1) if pays and spare else STATIONARY

    def _attempt(self, run: DesignRun, goal: Goal, start: np.ndarray | None) -> None:
        stages = self._enter(run, start)
        optimizer = self._optimize(run, goal, stages)
        solid = thresholded(optimizer)
        with run.timers("final check"):
            run.keep_if_best(Candidate(self._judge(optimizer), solid, to_host(*run.variable)))

    def _judge(self, optimizer: DesignOptimizer) -> Verdict:
        """The descent's solves may be loose, so the figures come from one more."""
        problem = optimizer.problem
        on_device = problem.evaluate(optimizer.x, REPORTED_TOLERANCE, Effort.CAREFUL)
        value, *response = read(on_device, problem.response)
        found = measured(self.settings, np.array(response))
        lacks = shortfalls(self.settings, found, self.settings.tolerance)
        if optimizer.gradient_max >= STATIONARY:
            gradient = f"{optimizer.gradient_max:.3g}"
            lacks.append(f"The projected gradient is still {gradient}, and converged is under {STATIONARY}.")
        if not (optimizer.solved and problem.converged):
            lacks.append(UNSOLVED)
        return Verdict(found.tensor.tolist(), found.volume, objective=value, score=value, shortfalls=lacks)
