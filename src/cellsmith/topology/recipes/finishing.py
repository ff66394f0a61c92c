"""From a shaped density to a smooth part that is on target.

In each round of *trimming*, the part is made to keep its limits, and its surface then moves by up to a voxel
and a half. In 3D, a lattice first takes the shaped cell's place if it suits the goal better. The last round,
*settling*, is on the full grid. Then the part is verified on finer grids, and *corrected*: the difference
between those and the design's own is held fixed, while the surface moves on to the goal.
"""

import math
from collections.abc import Sequence

import numpy as np

from cellsmith.topology.making.conforming import conformed, room
from cellsmith.topology.making.fairing import faired
from cellsmith.topology.making.form import Form, Limits, breaches
from cellsmith.topology.making.measuring import measure
from cellsmith.topology.making.verdict import Measured, errors, judge_part
from cellsmith.topology.making.verification import Verified, Verifier
from cellsmith.topology.optimizers.outer import DesignOptimizer
from cellsmith.topology.problem.objectives import Goal
from cellsmith.topology.problem.surface import AT_REST, MovedSurface, Room, rough_fractions
from cellsmith.topology.recipes.lattices import best_start
from cellsmith.topology.recipes.recipe import Recipe, Stage, filtered
from cellsmith.topology.running.run import DesignRun
from cellsmith.topology.running.state import Calibration, Candidate
from cellsmith.voxels.geometry.level_set import LevelSet

TRIMMING = "trimming"
SETTLING = "settling"
CORRECTING = "correcting"

# If another attempt is left, a part with more error is not trimmed, or after that not verified.
HOPELESS_START = 0.4
HOPELESS = 0.1
HOPELESS_WHEN_COARSE = 0.25  # on a coarser grid than the full one, where hinges may yet thin
# Trimming ends after a round with less error, or for an optimum, with less gain.
TRIMMED_ERROR = 0.04
TRIMMED_GAIN = 0.01
THINNING = 0.8  # of the least width on the trimming's grid, that is kept on the full one
# Shares of the tolerance. Corrections end within the first, or if the uncertainty leaves less, within that.
AIM = 0.4
LEAST_AIM = 0.1
MOST_DOUBT = 0.6  # with more uncertainty, the grids are refined
WORTH_REFINING = 3  # but not for a part whose error is so many times more than that uncertainty
MOST_MENDINGS = 2  # of a part that is on its goal, but has moved beyond a limit
SMALL_CORRECTION = 0.05  # a larger one may need all of the surface's reach, and new guards
STALLED = 0.8  # two corrections that leave more of the error are the last


class Finishing:
    """Of the attempt that a recipe has shaped, from wherever the run stands."""

    def __init__(self, recipe: Recipe, run: DesignRun, goal: Goal, stages: Sequence[Stage]) -> None:
        self.recipe = recipe
        self.settings = recipe.settings
        self.run = run
        self.state = run.state
        self.goal = goal
        self.stages = stages
        self._first_trimming = next(stage for stage in stages if stage.name == TRIMMING)

    @property
    def _stage(self) -> Stage:
        return self.stages[self.state.stage]

    @property
    def _part(self) -> LevelSet:
        """That which the stage moves."""
        values = self.state.part
        assert values is not None
        return LevelSet(values, tuple((self.settings.lengths / values.shape).tolist()))

    def follow(self, tries_lattices: bool, last_attempt: bool) -> None:
        state = self.state
        allowed = math.inf if last_attempt else self.settings.tolerance
        if tries_lattices and self._stage is self._first_trimming and not state.stage_evaluations:
            part, error = best_start(self.recipe, self.run, self.goal, self._stage, self._part)
            state.part = part.values
            if error > HOPELESS_START + allowed:
                return
        hopeless = HOPELESS if self._first_trimming.shape == self.settings.grid else HOPELESS_WHEN_COARSE
        while self._stage.name == TRIMMING:
            self._trim()
            if self._stage.name == SETTLING and self._expected_miss > hopeless + allowed:
                return
        self._settle()

    def _limits(self) -> Limits:
        """Members stay about as thick as they were trimmed, which is what the verification can resolve."""
        limits = self.settings.limits_on(self._stage.shape)
        trimmed = self.settings.limits_on(self._first_trimming.shape).min_feature
        return limits._replace(min_feature=max(limits.min_feature, THINNING * trimmed))

    def _rest(self, part: LevelSet) -> None:
        """Begin a stage with this part, which is first made to keep its limits."""
        shape = self._stage.shape
        with self.run.timers("geometry"):
            if len(shape) == 2 and self._stage.name != CORRECTING:
                part = faired(part)
            if part.shape != shape:
                part = part.resampled(shape)
            self.state.part = conformed(part, self._limits(), self.settings.group).values
        self.run.move_to(shape, np.full([1] * len(shape), AT_REST))

    def _optimizer(self) -> tuple[DesignOptimizer, MovedSurface]:
        part = self._part
        with self.run.timers("geometry"):
            lowest, highest = room(part, self._limits(), self.settings.group)
        with self.run.timers("set-up"):
            optimizer = self.recipe.optimizer(self.run, self.goal, self._stage)
            surface = MovedSurface(optimizer.problem.grid, Room(part, lowest, highest))
        optimizer.problem.realizations = [surface]
        return optimizer, surface

    def _trim(self) -> None:
        state = self.state
        logbook = self.run.logbook
        if not state.stage_evaluations:
            self._rest(self._part)
        optimizer, surface = self._optimizer()
        self.recipe.descend(self.run, self._stage, optimizer)
        state.part = surface.part(filtered(optimizer)).values
        error = logbook.history[-1].miss
        gain = logbook.objectives(state.attempt, state.stage - 2)[-1] - optimizer.value
        trimmed = gain < TRIMMED_GAIN if error is None else error < TRIMMED_ERROR
        if trimmed:
            state.stage = [stage.name for stage in self.stages].index(SETTLING)

    def _settle(self) -> None:
        """On the full grid, until the verified part is on its goal and within its limits."""
        state = self.state
        verifier = Verifier(self.settings, self._first_trimming.shape, self.run.device, self.run.ranks)
        mendings = 0
        while True:
            if not state.stage_evaluations:
                self._rest(self._part)
            part, verified = self._correct(verifier)
            state.part = part.values
            if self._needs_correction(verified):
                continue
            form = self._offer(part, verified)
            on_goal = self._error(verified) <= self.settings.tolerance
            left = mendings < MOST_MENDINGS and state.stage < len(self.stages)
            if not (breaches(form, self.settings.limits) and on_goal and left):
                return
            mendings += 1
            state.errors = []  # or the mending's own error would count as a stall

    def _correct(self, verifier: Verifier) -> tuple[LevelSet, Verified]:
        """Small corrections go on with the same problem, and from its point."""
        state = self.state
        optimizer, surface = self._optimizer()
        while True:
            if state.calibration is not None:
                response, true = np.array([state.calibration.response, state.calibration.true])
                optimizer.problem.objective.calibrate(response, true)
            correcting = self._stage.name == CORRECTING
            self.recipe.descend(self.run, self._stage, optimizer)
            part = surface.part(filtered(optimizer))
            verified = self._verified(verifier, part)
            true = Measured(verified.tensor, verified.volume).response(self.settings)
            state.calibration = Calibration(optimizer.response.tolist(), true.tolist())
            state.errors.append(self._error(verified))
            out_of_reach = correcting and self._expected_miss > self.settings.tolerance
            if not self._needs_correction(verified) or state.errors[-1] > SMALL_CORRECTION or out_of_reach:
                return part, verified

    @property
    def _expected_miss(self) -> float:
        """At the last iterate, by the stage's own grid and any calibration."""
        return self.run.logbook.history[-1].miss or 0.0

    def _error(self, verified: Verified) -> float:
        return max(errors(self.settings, Measured(verified.tensor, verified.volume)).values(), default=0.0)

    def _verified(self, verifier: Verifier, part: LevelSet) -> Verified:
        """On ever finer grids, while it is the uncertainty that keeps the part from its target."""
        with self.run.timers("verification"):
            while True:
                verified = verifier(part)
                doubtful = verified.uncertainty > MOST_DOUBT * self.settings.tolerance
                near = self._error(verified) < WORTH_REFINING * verified.uncertainty
                if not (self.settings.target is not None and doubtful and near and verifier.refine()):
                    return verified

    def _needs_correction(self, verified: Verified) -> bool:
        tolerance = self.settings.tolerance
        *before, error = self.state.errors
        doubt = 0.0 if self.settings.target is None else verified.uncertainty
        aim = min(max(tolerance - doubt, LEAST_AIM * tolerance), AIM * tolerance)
        patience = 1 if self._expected_miss > tolerance else 2  # less if even its own grid falls short
        stalled = len(before) >= patience and error > STALLED * max(before[-patience:])
        left = self.state.stage < len(self.stages)
        return error > aim and left and not stalled and bool(verified.tensor.any())

    def _offer(self, part: LevelSet, verified: Verified) -> Form:
        run = self.run
        with run.timers("geometry"):
            form = measure(part, self.settings.group)
        verdict = judge_part(self.settings, self.goal, verified, form, run.device)
        run.keep_if_best(Candidate(verdict, part.solid, rough_fractions(part), part.values))
        return form
