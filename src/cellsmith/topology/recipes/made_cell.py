"""A part that is to be made: shaped as a density on a coarse grid, and then finished as a smooth surface.

It is shaped *robustly*: the filtered density is projected at thresholds both above and below 1/2, and the
eroded and the dilated cell must both come near the goal. That rules out hinges of intermediate density, and
near contacts. The projections sharpen and close in stage by stage. Where no volume is given, material has a
price, which falls to nothing at the end.

Which optimum a descent finds depends on its start. So *scouts* take the first stages from several, and the
best goes on. After a miss, the next attempt has less symmetry or finer members.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cellsmith.topology.optimizers.outer import DesignOptimizer
from cellsmith.topology.problem.filters import Taps, gaussian
from cellsmith.topology.problem.goals import mode_goal
from cellsmith.topology.problem.group import SymmetryGroup
from cellsmith.topology.problem.interpolation import Interpolation
from cellsmith.topology.problem.objectives import LEAST_VOLUME, Goal
from cellsmith.topology.problem.regularization import Interface
from cellsmith.topology.problem.slabs import to_host
from cellsmith.topology.recipes.finishing import CORRECTING, SETTLING, TRIMMING, Finishing
from cellsmith.topology.recipes.recipe import Recipe, Stage, filtered
from cellsmith.topology.recipes.starts import first_density, has_symmetry
from cellsmith.topology.running.run import DesignRun, Scouted
from cellsmith.topology.running.state import Leader
from cellsmith.topology.settings import DesignSettings


class Projection(NamedTuple):
    sharpness: float
    margin: float  # the thresholds' distance from 1/2
    evaluations: int  # the most
    price: float  # of the volume's logarithm, beside the mean square of the modes' errors


class Round(NamedTuple):
    evaluations: int
    price: float


SHAPING = [
    Projection(2, 0.1, 12, 0.2),
    Projection(4, 0.1, 10, 0.2),
    Projection(8, 0.1, 14, 0.2),
    Projection(16, 0.08, 14, 0.1),
    Projection(32, 0.04, 15, 0.05),
]
SHAPING_POWER = 3  # SIMP's usual one, under which an intermediate density does not pay
OPEN_MARGIN = 0.1  # where ever thinner hinges would always pay, the two thresholds stay this far from 1/2
FILTER_VOXELS = 1.2  # the filter's standard deviation, on the grid where a cell is shaped
FILTER_FEATURES = 0.75  # and at least, over a least feature that was asked for
FILTER_GAPS = 0.4  # and over a least gap: with more, members are too thick, and with less, gaps are cut
GRAIN = 1.5  # of the noise to start from, over the filter's width
REFINEMENT = 1.5  # from one attempt's grid to the next's
MOST_REFINEMENTS = 50  # more than any grid allows, and few enough that the power is finite
LATE_THRIFT = 0.3  # with each miss from the second on, as the target matters more than the weight
AMPLE = 1.2  # a volume of this multiple of the bound's leaves material to spare
OUTLINE_PRICE = 0.01  # the weight of a phase field's interface
OUTLINE_VOXELS = 2  # and its width
OPTIMUM_PRICE = 0.1  # of those above, for a goal other than a target; it only clears away what is idle

SCOUTED_STAGES = 4  # sooner than that, the leader is not yet clear
SCOUTING_WORK = {2: 100_000, 3: 140_000}  # voxels, times the scouts, times the loads that take a solve
LOADS = {"none": 6, "mirror": 3, "square": 2, "cubic": 1}  # in 3D; in 2D, time is about in this proportion
MOST_SCOUTS = {2: 12, 3: 4}
OPTIMUM_SCOUTS = 2  # the most; a step toward an optimum takes longer, and only an auxetic has many
LIGHT_ENOUGH = 1.15  # a scout that is worth this multiple of the bound's volume ends the search

TRIMMING_ROUNDS = [Round(30, 0.05), Round(30, 0.02), Round(30, 0.01)]
SETTLING_ROUND = Round(20, 0.01)
CORRECTING_ROUND = Round(40, 0.0)
OPTIMUM_CORRECTING_ROUND = Round(4, 0.0)  # it has only its volume and its isotropy to put right
MOST_CORRECTIONS = 10
TRIMMING_REFINEMENT = 2  # of the grid on which the cell was shaped
# The standard deviation of a surface's move, in voxels. With 1.5 it cut grooves, which the grid bridges.
SURFACE_FILTER = 2.2
FRACTIONS = (Interpolation(power=1),)  # stands for a stage's surface, until there is one

# A stage ends when its last few steps have together gained less than shares of the misfit and of the price.
SLOW_STEPS = 3
SLOW_GAIN = 0.01
SLOW_SAVING = 0.004
OPTIMUM_SIZE = 0.1  # stands for the objective of goals other than a target, which is scaled like a logarithm
CLOSE = 0.05  # of the tolerance: an error that needs no more steps


class AttemptPlan(NamedTuple):
    """How an attempt differs from the others."""

    symmetry: str
    filter_width: float
    thrift: float = 1.0  # multiplies every price


def _realizations(sharpness: float, margin: float) -> tuple[Interpolation, ...]:
    """The dilated and the eroded cell."""
    return tuple(
        Interpolation(SHAPING_POWER, sharpness=sharpness, threshold=threshold)
        for threshold in (0.5 - margin, 0.5 + margin)
    )


class MadeCellRecipe(Recipe):
    """Each attempt has one of its own, with its plan."""

    name = "design"

    def __init__(self, settings: DesignSettings, plan: AttemptPlan | None = None) -> None:
        super().__init__(settings)
        self.attempts = settings.attempts
        self.plan = plan or AttemptPlan(settings.symmetry, self._first_width())

    def _least_width(self) -> float:
        settings = self.settings
        asked = max(FILTER_FEATURES * (settings.min_feature or 0), FILTER_GAPS * (settings.min_gap or 0))
        return max(FILTER_VOXELS * min(settings.spacing), asked)

    def _first_width(self) -> float:
        if self.settings.target is None and self.settings.min_feature:
            return self._least_width()  # an optimum gains from the finest members allowed
        return max(self._least_width(), FILTER_VOXELS * self.coarsest_edge)

    def _plan(self, attempt: int, start: np.ndarray | None) -> AttemptPlan:
        """Attempts alternate between the most symmetry and none, and every second has finer members."""
        settings = self.settings
        kinds = [settings.symmetry]
        if settings.symmetry == "auto":
            groups = (SymmetryGroup(kind, len(settings.grid)) for kind in settings.symmetries)
            kinds = [group.kind for group in groups if start is None or has_symmetry(group, start)]
        refinements = attempt // 2 if len(kinds) > 1 else attempt
        first = self._first_width()
        width = max(first / REFINEMENT ** min(refinements, MOST_REFINEMENTS), self._least_width())
        if attempt % 2:
            kind = kinds[-1]
        else:  # without finer members, there is only the mirror left to try
            kind = "mirror" if attempt and width == first and "mirror" in kinds else kinds[0]
        return AttemptPlan(kind, width, LATE_THRIFT ** max(attempt - 1, 0))

    def stages(self, attempt: int, started: bool) -> list[Stage]:
        settings = self.settings
        edge = min(self.plan.filter_width / FILTER_VOXELS, self.coarsest_edge)
        least_margin = OPEN_MARGIN if settings.minimize or settings.objective else 0.0
        shaping = [
            Stage(
                name=f"sharpness {sharpness}",
                shape=self.shape_with(edge),
                realizations=_realizations(sharpness, max(margin, least_margin)),
                evaluations=min(evaluations, settings.max_evaluations),
                filter_width=self.plan.filter_width,
                interface=self._outline_price(edge),
                price=self._price(price),
            )
            for sharpness, margin, evaluations, price in SHAPING
        ]
        finer = self.shape_with(self._trimming_edge(edge))
        trimming = [self._surface_stage(TRIMMING, finer, each) for each in TRIMMING_ROUNDS]
        settling = self._surface_stage(SETTLING, settings.grid, SETTLING_ROUND)
        correcting = OPTIMUM_CORRECTING_ROUND if settings.target is None else CORRECTING_ROUND
        corrections = [self._surface_stage(CORRECTING, settings.grid, correcting)] * MOST_CORRECTIONS
        return [*shaping, *trimming, settling, *corrections]

    def _outline_price(self, edge: float) -> Interface | None:
        """With material to spare, every blob of the start would meet the target, and so would stay."""
        settings = self.settings
        least = settings.least_volume
        if least is None or not settings.volume or settings.volume < AMPLE * least:
            return None
        unit_edge = float(settings.lengths.prod()) ** (1 / len(settings.grid))
        return Interface(OUTLINE_PRICE * self.plan.thrift, OUTLINE_VOXELS * edge / unit_edge)

    def _trimming_edge(self, shaping_edge: float) -> float:
        """Its thinnest members must be verified on a grid four times finer, which in 3D needs a mirror."""
        settings = self.settings
        finer = shaping_edge / TRIMMING_REFINEMENT
        if len(settings.grid) == 2 or settings.group.mirrors:
            return finer
        return min(max(finer, 2 * min(settings.spacing)), shaping_edge)

    def _surface_stage(self, name: str, shape: tuple[int, ...], effort: Round) -> Stage:
        return Stage(
            name,
            shape,
            FRACTIONS,
            evaluations=min(effort.evaluations, self.settings.max_evaluations),
            filter_width=SURFACE_FILTER * float(min(self.settings.lengths / shape)),
            price=self._price(effort.price),
            to_rest=name == CORRECTING and self.settings.target is not None,
        )

    def _price(self, price: float) -> float:
        if self.settings.volume:
            return 0.0
        return price * (OPTIMUM_PRICE if self.settings.target is None else self.plan.thrift)

    def _grain(self, attempt: int) -> float:
        return GRAIN * self.plan.filter_width

    def _taps(self, stage: Stage) -> Sequence[Taps]:
        return gaussian((stage.filter_width * np.divide(stage.shape, self.settings.lengths)).tolist())

    def _target_goal(self, target: np.ndarray) -> Goal:
        return mode_goal(self.settings, target)

    def _settled(self, run: DesignRun, optimizer: DesignOptimizer) -> bool:
        price = optimizer.problem.objective.price
        misfit = OPTIMUM_SIZE
        if self.settings.target is not None:
            misfit = optimizer.value - price * math.log(max(optimizer.response[-1], LEAST_VOLUME))
            if not price and misfit < (CLOSE * self.settings.tolerance) ** 2:
                return True
        values = run.logbook.objectives(run.state.attempt, run.state.stage)
        enough = SLOW_GAIN * misfit + SLOW_SAVING * price
        return len(values) > SLOW_STEPS and values[-1 - SLOW_STEPS] - values[-1] < enough

    def _attempt(self, run: DesignRun, goal: Goal, start: np.ndarray | None) -> None:
        state = run.state
        plan = self._plan(state.attempt, start)
        earlier = [
            self._plan(attempt, start)._replace(thrift=plan.thrift) for attempt in range(state.attempt)
        ]
        if plan in earlier:
            start = None  # it would only repeat that attempt
        state.symmetry = state.symmetry or plan.symmetry
        MadeCellRecipe(replace(self.settings, symmetry=state.symmetry), plan)._make(run, goal, start)

    def _make(self, run: DesignRun, goal: Goal, start: np.ndarray | None) -> None:
        state = run.state
        stages = self.stages(state.attempt, started=start is not None)
        scouts = self._scouts(stages[0])
        if start is None and scouts > 1 and state.stage == state.stage_evaluations == 0:
            self._scout(run, goal, stages[:SCOUTED_STAGES], scouts)
        else:
            self._enter(run, start)
        if state.stage < len(SHAPING):
            density = filtered(self._optimize(run, goal, stages[: len(SHAPING)]))
            state.part = 0.5 - density
        tries_lattices = start is None and len(self.settings.grid) == 3
        last_attempt = state.attempt + 1 == self.attempts
        Finishing(self, run, goal, stages).follow(tries_lattices, last_attempt)

    def _scouts(self, stage: Stage) -> int:
        settings = self.settings
        work = math.prod(stage.shape) * LOADS[settings.group.kind]
        most = (
            OPTIMUM_SCOUTS
            if settings.target is None and not settings.minimize
            else MOST_SCOUTS[len(stage.shape)]
        )
        return min(SCOUTING_WORK[len(stage.shape)] // work, most, settings.max_evaluations)

    def _scout(self, run: DesignRun, goal: Goal, stages: list[Stage], scouts: int) -> None:
        """Each rank takes one at a time. They count in their order, so the ranks' number has no effect."""
        state = run.state
        while state.scouts < scouts and not self._good_enough(state.leader, stages[-1]):
            number = state.scouts + run.ranks.rank
            mine = self._scouted(run, goal, stages, number) if number < scouts else None
            for scouted in run.ranks.exchange(mine):
                if scouted is None or self._good_enough(state.leader, stages[-1]):
                    break
                run.absorb(scouted)
            run.save_or_stop(with_variable=False)
        assert state.leader is not None
        run.move_to(stages[-1].shape, state.leader.field)
        state.leader = None
        state.stage = len(stages)

    def _scouted(self, run: DesignRun, goal: Goal, stages: list[Stage], number: int) -> Scouted:
        scout = run.scout(stages[0].shape)
        attempt = run.state.attempt
        scout.move_to(stages[0].shape, first_density(self.settings, self._grain(attempt), attempt, number))
        value = self._optimize(scout, goal, stages).value
        end = Leader(value, to_host(*scout.variable))
        return Scouted(end, scout.state, scout.logbook.history, scout.logbook.frames)

    def _good_enough(self, leader: Leader | None, stage: Stage) -> bool:
        least = self.settings.least_volume
        if leader is None or least is None or not stage.price:
            return False
        return leader.value < stage.price * math.log(LIGHT_ENOUGH * least)
