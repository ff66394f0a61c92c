"""Design a unit cell: run the plan's stages, finish the 0/1 cell, judge it, and try again if it misses."""

import hashlib
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cellsmith.core.device import Device, choose_device
from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.core.ranks import Ranks
from cellsmith.topology import plan
from cellsmith.topology.files.checkpoint import Checkpoint, State, holding
from cellsmith.topology.logbook import Logbook, Progress, measured
from cellsmith.topology.making.finishing import Finisher, binary
from cellsmith.topology.making.shapes import Ball
from cellsmith.topology.making.verdict import FLAT, Verdict, judge_cell, judge_grey, shortfalls
from cellsmith.topology.optimizers.newton import Newton
from cellsmith.topology.optimizers.outer import Linearized, Optimizer
from cellsmith.topology.problem.goals import goal_of
from cellsmith.topology.problem.objectives import TensorFunction
from cellsmith.topology.problem.problem import Problem
from cellsmith.topology.problem.slabs import new_field, resampled, to_host
from cellsmith.topology.result import Design
from cellsmith.topology.settings import Settings
from cellsmith.topology.starts import as_start
from cellsmith.topology.trial import place_design
from cellsmith.voxels.homogenize import check_hooks
from cellsmith.voxels.solver.grid import ALONE

MOST_REJECTIONS = 12  # in a row
SLOW = 0.01  # a shaping stage ends when three steps gain less than this share
HOPELESS = 0.06  # a shaped cell that misses by more is not finished, if finer members can still be tried
MOST_ROUNDS = 25  # of flips
AIM = 0.3  # flips stop at this share of the tolerance
MOST_EXCESS = 0.02  # of the volume
TIGHT = 1e-6  # the solves' tolerance where a gradient decides on convergence; it is good to the root of this


class MissedTarget(RuntimeWarning):
    """The best cell that was found falls short of what was asked."""


@known_keywords
def design(
    grid: Sequence[int],
    *,
    target: Any = None,
    maximize: str | None = None,
    minimize: str | None = None,
    objective: TensorFunction | None = None,
    volume: float | None = None,
    solid: Any = None,
    spacing: Any = None,
    plane: str | None = None,
    symmetry: str | None = None,
    min_feature: float | None = None,
    tolerance: float | None = None,
    attempts: int | None = None,
    seed: int | None = None,
    phase_field: float | None = None,
    density: str | None = None,
    optimizer: str | None = None,
    max_evaluations: int | None = None,
    frames: int | None = None,
    start: Any = None,
    device: Any = None,
    precision: str = "single",
    ranks: Ranks = ALONE,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    stop: Callable[[], bool] | None = None,
    progress: Progress | None = None,
) -> Design:
    """Design a periodic cell of `grid` voxels, by default one that is 0/1, in one piece and on target.

    Give one of `target` ({"K": ..., "G": ...}, {"E": ..., "nu": ...}, {"k": ...}, a Voigt matrix or a file),
    `maximize`, `minimize`, and `objective`, a differentiable PyTorch function of the tensor, to be minimized.
    An option left at None has the default in `Settings`. A result that misses gives a `MissedTarget` warning.

    The run keeps the file `checkpoint` current, and with `resume` goes on from it. Once `stop()` is true, it
    saves and raises `Interrupted`. With several `ranks`, only the first one's result holds the density.
    """
    settings = Settings.of(
        grid,
        target=target,
        maximize=maximize,
        minimize=minimize,
        objective=objective,
        volume=volume,
        solid=solid,
        spacing=spacing,
        plane=plane,
        symmetry=symmetry,
        min_feature=min_feature,
        tolerance=tolerance,
        attempts=attempts,
        seed=seed,
        phase_field=phase_field,
        density=density,
        optimizer=optimizer,
        max_evaluations=max_evaluations,
        frames=frames,
        start=start,
    )
    check_hooks(ranks, stop=stop, progress=progress)
    chosen = place_design(settings, choose_device(device, precision), ranks)
    plan.check_memory(settings, plan.stages(settings, 0, start is not None), chosen, ranks)
    if not isinstance(checkpoint, str | Path | None):
        raise InputError(f"checkpoint must be a file's name; got {checkpoint!r}")
    if resume and checkpoint is None:
        raise InputError("resume needs the checkpoint to go on from")
    first = as_start(start, len(settings.grid))
    stored = described(settings, first, chosen)
    saver = Checkpoint(None if checkpoint is None else Path(checkpoint), stored, stop, chosen, ranks)
    with holding(saver.path, {"start": start, "target": target, "solid": solid}, ranks):
        state = saver.load() if resume else State()
        result = Run(Logbook(settings, saver, state, progress), first).complete()
    if not result.converged:
        warnings.warn(" ".join(result.shortfalls), MissedTarget, stacklevel=3)
    return result


def described(settings: Settings, start: np.ndarray | None, device: Device) -> dict[str, Any]:
    """All that a result depends on. A function is told from another by its value for one tensor."""
    digest = None if start is None else f"{start.shape} sha256:{hashlib.sha256(start.data).hexdigest()}"
    stored: dict[str, Any] = settings.stored() | {"start": digest, "precision": device.precision}
    if settings.objective:
        probe = np.random.default_rng(0).uniform(0, 0.01 * settings.unit, settings.solid_tensor.shape)
        value = settings.objective(torch.from_numpy(0.2 * settings.solid_tensor + probe + probe.T))
        stored["objective"] += f" ({torch.as_tensor(value).detach().sum():.6g} at a probe)"
    return stored


class Run:
    """Goes on from wherever the logbook's state stands."""

    def __init__(self, log: Logbook, start: np.ndarray | None) -> None:
        self.log, self.start = log, start
        self.settings, self.state, self.timers = log.settings, log.state, log.timers
        self.device, self.ranks = log.checkpoint.device, log.checkpoint.ranks
        self.goal = goal_of(self.settings, self.device)

    def complete(self) -> Design:
        state = self.state
        attempts = 1 if self.settings.phase_field else self.settings.attempts
        while state.attempt < attempts and (state.best is None or state.best["shortfalls"]):
            self._attempt()
            state.next_attempt()
        assert state.best is not None
        with self.timers("checkpoints"):
            self.log.checkpoint.save(state)  # in case the result cannot be written
        best = Verdict(**state.best)
        frames = [array for name, array in state.arrays.items() if name.startswith("frame_")]
        return Design(
            density=state.arrays["best_density"],
            solid=state.arrays["best_solid"],
            tensor=np.array(best.tensor),
            objective=best.objective,
            volume=best.volume,
            shortfalls=best.shortfalls,
            cavities=best.cavities,
            counts={
                "attempts": state.attempt,
                "evaluations": state.evaluations,
                "iterations": state.iterations,
            },
            settings=self.log.checkpoint.settings,
            history={name: np.array([row[name] for row in state.history]) for name in state.history[0]},
            frames=np.stack(frames) if frames and self.ranks.rank == 0 else None,
            seconds=self.timers.seconds(),
        )

    def _attempt(self) -> None:
        state, settings = self.state, self.settings
        started = self.start is not None and (state.attempt == 0 or plan.refines(settings, state.attempt))
        stages = plan.stages(settings, state.attempt, started)
        source = state.arrays.pop("density", self.start if started else None)
        with self.timers("set-up"):
            source = plan.first_density(settings, state.attempt) if source is None else source
            self._move_to(stages[min(state.stage, len(stages) - 1)], source)
        del source
        if state.stage < len(stages):
            if (optimizer := self._optimize(stages)) is None:
                return
            grid = optimizer.problem.grid
            cut = to_host(grid, optimizer.problem.filter(optimizer.x, new_field(grid)) > 0.5)
            if settings.phase_field:
                with self.timers("final check"):
                    self._keep(judge_grey(settings, optimizer), cut)
                return
            del optimizer  # frees its memory for the finishing
            state.arrays["solid"] = self.ranks.broadcast(cut)
        solid, joined = self._finish(stages[-1])
        with self.timers("final check"):
            self._keep(judge_cell(settings, self.goal, solid, joined, self.device, self.ranks), solid)

    def _keep(self, verdict: Verdict, solid: np.ndarray) -> None:
        state = self.state
        if state.best is None or verdict.rank() < Verdict(**state.best).rank():
            state.arrays |= {"best_solid": solid, "best_density": to_host(*self.log.field)}
            state.best = vars(verdict)

    def _move_to(self, stage: plan.Stage, source: Any, blur: float = 0.0) -> None:
        """`blur` is in the units of the spacing."""
        grid = plan.grid_of(self.settings, stage.shape, self.device, self.ranks)
        field = resampled(grid, source, self.settings.nodal, (blur / self.settings.lengths).tolist())
        self.log.field = grid, new_field(grid).copy_(field)

    def _optimize(self, stages: list[plan.Stage]) -> Optimizer | None:
        """Run the stages that are left. Return the last one's optimizer, unless the attempt is given up."""
        state, settings = self.state, self.settings
        optimizer, before = None, stages[state.stage]
        for stage in stages[state.stage :]:
            if optimizer and stage.shares_problem(before):
                optimizer.problem.laws = stage.laws
            else:
                optimizer = None  # frees its memory before the next takes any
                with self.timers("set-up"):
                    if stage is not before:  # what the new filter is narrower by goes into the variable
                        blur = math.sqrt(before.filter_width**2 - stage.filter_width**2)
                        self._move_to(stage, self.log.field, blur)
                    kind = Newton if settings.optimizer == "newton" else Linearized
                    formulation = plan.formulation(settings, self.goal, stage)
                    optimizer = kind(Problem(self.log.field[0], formulation, self.timers), self.log.field[1])
            self._descend(stage, optimizer)
            before = stage
            if state.stage == len(stages) - 1 and self._hopeless():
                return None
        return optimizer

    def _hopeless(self) -> bool:
        settings, following = self.settings, self.state.attempt + 1
        finer = following < settings.attempts and plan.refines(settings, following)
        return finer and self.state.history[-1].get("miss", 0) > HOPELESS + settings.tolerance

    def _descend(self, stage: plan.Stage, optimizer: Optimizer) -> None:
        state, volume = self.state, self.settings.volume
        optimizer.caution, rejections = state.caution, 0
        optimizer.problem.objective.expect_excess(state.excess)
        optimizer.start()
        if not np.isfinite([optimizer.value, optimizer.steepest]).all():
            raise InputError("the objective or its gradient is not finite at the start")
        self.log.begin(stage.name, optimizer)
        while (
            not self._settled(optimizer) and state.spent < stage.evaluations and rejections < MOST_REJECTIONS
        ):
            moved = optimizer.step()
            state.caution, rejections = optimizer.caution, 0 if moved else rejections + 1
            self.log.record(stage.name, optimizer, moved)
        self.log.count(optimizer)
        if volume and self.settings.target is None:  # the method of multipliers
            excess = (state.excess + float(optimizer.response[-1])) / volume - 1
            state.excess = volume * min(max(excess, -MOST_EXCESS), MOST_EXCESS)
        state.next_stage()

    def _settled(self, optimizer: Optimizer) -> bool:
        settings = self.settings
        if settings.phase_field:
            final = optimizer.problem.grid.shape == settings.grid
            if final and optimizer.steepest < FLAT and optimizer.tolerance > TIGHT:
                optimizer.start(TIGHT)
            return optimizer.steepest < FLAT
        if settings.target is not None and optimizer.value < (settings.tolerance / 2) ** 2:
            return True
        values = self.log.stage_values()
        size = 0.1 if settings.target is None else optimizer.value  # other goals are scaled like a logarithm
        return len(values) > 3 and values[-4] - values[-1] < SLOW * size

    def _finish(self, stage: plan.Stage) -> tuple[np.ndarray, bool]:
        """The finished cell, and whether it joins its neighbours in every direction."""
        state, settings = self.state, self.settings
        ball = Ball(settings.least_feature, settings.spacing)
        with self.timers("set-up"):
            formulation = binary(plan.formulation(settings, self.goal, stage))
            problem = Problem(self.log.field[0], formulation, self.timers)
        problem.objective.expect_excess(state.excess)
        with self.timers("finishing"):
            finisher = Finisher(problem, settings.shape_symmetry, ball, state.arrays["solid"], settings.seed)
        if not finisher.joined:
            self.log.count(finisher)
            return finisher.solid, False
        state.arrays["solid"] = finisher.solid
        self.log.begin("flips", finisher)
        strict = replace(settings, tolerance=AIM * settings.tolerance)
        while state.spent < min(MOST_ROUNDS, settings.max_evaluations) and not finisher.stuck:
            if settings.target is not None and not shortfalls(strict, *measured(settings, finisher.response)):
                break
            moved = finisher.step()
            state.arrays["solid"] = finisher.solid
            self.log.record("flips", finisher, moved)
        return finisher.solid, True
