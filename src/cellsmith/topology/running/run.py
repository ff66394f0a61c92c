"""A design in progress. A recipe drives it, and it knows nothing of recipes.

The run owns the device, the design variable and the state. It counts the work, tells the logbook of each
accepted iterate, and offers the checkpoint a snapshot after each step. Every rank takes the same steps.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.core.ranks import Ranks
from cellsmith.core.timers import Timers
from cellsmith.topology.files.checkpoint import Checkpoint, Interrupted
from cellsmith.topology.making.form import Form
from cellsmith.topology.problem.problem import GridProblem
from cellsmith.topology.problem.slabs import GridField, new_field, resampled, to_host
from cellsmith.topology.result import Design
from cellsmith.topology.running.logbook import Logbook, Progress
from cellsmith.topology.running.state import Candidate, Iterate, Leader, RunState, Snapshot
from cellsmith.topology.settings import DesignSettings
from cellsmith.voxels.geometry.level_set import LevelSet
from cellsmith.voxels.solver.grid import ALONE, GATHERED_NODES, Grid

StopTest = Callable[[], bool]


class Descent(Protocol):
    """An optimizer, at its current point."""

    problem: GridProblem
    value: float
    response: np.ndarray


class Scouted(NamedTuple):
    """What a scout brings back."""

    end: Leader
    state: RunState
    history: list[Iterate]
    frames: dict[int, np.ndarray]  # of every iterate, if the run keeps any


def grid_of(settings: DesignSettings, shape: tuple[int, ...], device: Device, ranks: Ranks) -> Grid:
    """The cell with so many voxels. A small, coarse grid is whole on every rank."""
    if shape == settings.grid:
        return Grid.of(shape, device, settings.spacing, ranks)
    small = math.prod(shape) <= GATHERED_NODES or shape[0] < 2 * ranks.size
    return Grid.of(shape, device, (settings.lengths / shape).tolist(), ALONE if small else ranks)


class DesignRun:
    variable: GridField  # from the first `move_to` on

    def __init__(
        self,
        settings: DesignSettings,
        device: Device,
        ranks: Ranks,
        checkpoint: Path | None,
        resume: bool,
        stop: StopTest | None,
        progress: Progress | None,
    ) -> None:
        """The settings are those to be stored, in which a function or a start is only described."""
        self._checkpoint = Checkpoint(checkpoint, settings, writes=ranks.rank == 0)
        snapshot = self._checkpoint.load() if resume else Snapshot()
        self.settings = settings
        self.ranks = ranks
        self.device = device
        self.state = snapshot.state
        self.logbook = Logbook(self.settings, snapshot.history, snapshot.frames, progress)
        self.timers = Timers(device.where)
        self._stop = stop
        self._resumed_density = snapshot.density

    def take_resumed_density(self) -> np.ndarray | None:
        """The design variable of the checkpoint. It is given once, so that its memory is freed."""
        density = self._resumed_density
        self._resumed_density = None
        return density

    def move_to(self, shape: tuple[int, ...], source: np.ndarray | GridField) -> None:
        """Make the design variable anew, on this grid."""
        grid = grid_of(self.settings, shape, self.device, self.ranks)
        values = resampled(grid, source, self.settings.nodal)
        self.variable = GridField(grid, new_field(grid).copy_(values))

    def scout(self, shape: tuple[int, ...]) -> "DesignRun":
        """A run on this grid and this rank alone, which is never saved. `absorb` takes its outcome."""
        spacing = tuple((self.settings.lengths / shape).tolist())
        settings = replace(self.settings, grid=shape, spacing=spacing, frames=min(self.settings.frames, 1))
        scout = DesignRun(settings, self.device, ALONE, None, False, None, self.logbook.progress)
        scout.state = RunState(self.state.attempt, evaluations=self.state.evaluations)
        scout.timers = self.timers
        return scout

    def absorb(self, scouted: Scouted) -> None:
        """Record a scout's steps, and take it for the leader if it has done best."""
        state = self.state
        logbook = self.logbook
        later = state.evaluations + 1 - scouted.history[0].evaluations
        for place, iterate in enumerate(scouted.history):
            if logbook.wants_frame:
                logbook.add_frame(self._frame(scouted.frames[place]))
            logbook.history.append(replace(iterate, evaluations=iterate.evaluations + later))
        state.evaluations = scouted.state.evaluations + later
        state.iterations += scouted.state.iterations
        state.scouts += 1
        if state.leader is None or scouted.end.value < state.leader.value:
            state.leader = scouted.end

    def begin_stage(self, name: str, descent: Descent) -> None:
        """Record a stage's first evaluation, unless it only brought a resumed run back to where it was."""
        if self.state.stage_evaluations:
            descent.problem.waive_evaluations()
        else:
            self.end_step(name, descent, moved=True)

    def count(self, problem: GridProblem) -> None:
        cost = problem.take_cost()
        self.state.stage_evaluations += cost.evaluations
        self.state.evaluations += cost.evaluations
        self.state.iterations += cost.iterations

    def end_step(self, name: str, descent: Descent, moved: bool) -> None:
        """Count, record and perhaps save. If the run is asked to stop, it does so here."""
        self.count(descent.problem)
        if moved:
            if self.logbook.wants_frame:
                self.logbook.add_frame(self._frame(self._density(descent.problem)))
            title = f"{'x'.join(map(str, self.variable.grid.shape))} {name}"
            response = descent.problem.objective.calibrated(descent.response)
            self.logbook.add(self.state, title, descent.value, response)
        self.save_or_stop()

    def _density(self, problem: GridProblem) -> GridField:
        """While a surface moves, the variable is only its displacement."""
        if self.state.part is None:
            return self.variable
        return GridField(problem.grid, problem.grid.own(problem.solvers[0].scale[0]).double())

    def _frame(self, density: np.ndarray | GridField) -> np.ndarray:
        full = grid_of(self.settings, self.settings.grid, self.device, self.ranks)
        return to_host(full, resampled(full, density, self.settings.nodal).float())

    def save_or_stop(self, with_variable: bool = True) -> None:
        with self.timers("checkpoints"):
            stopping, due = self._on_any_rank(bool(self._stop and self._stop()), self._checkpoint.due)
            if self._checkpoint.path is not None and (stopping or due):
                with self._checkpoint.pacing():
                    self._save(to_host(*self.variable) if with_variable else None)
        if stopping:
            raise Interrupted

    def _on_any_rank(self, *flags: bool) -> list[bool]:
        if self.ranks.size == 1:
            return list(flags)
        return self.ranks.max_(self.device.tensor(flags, torch.int32)).bool().tolist()

    def _save(self, density: np.ndarray | None) -> None:
        self._checkpoint.save(Snapshot(self.state, self.logbook.history, self.logbook.frames, density))

    def keep_if_best(self, candidate: Candidate) -> None:
        best = self.state.best
        if best is None or candidate.verdict.rank() < best.verdict.rank():
            self.state.best = candidate

    def conclude(self) -> Design:
        """The best attempt. It is saved first, in case the result cannot be written."""
        state = self.state
        assert state.best is not None
        with self.timers("checkpoints"):
            self._save(density=None)
        verdict = state.best.verdict
        frames = list(self.logbook.frames.values())
        return Design(
            density=state.best.density,
            solid=state.best.solid,
            part=None if state.best.part is None else LevelSet(state.best.part, self.settings.spacing),
            tensor=np.array(verdict.tensor),
            uncertainty=verdict.uncertainty,
            form=None if verdict.form is None else Form(**verdict.form),
            symmetry=verdict.symmetry,
            verified_grid=verdict.verified_grid,
            objective=verdict.objective,
            volume=verdict.volume,
            shortfalls=verdict.shortfalls,
            cavities=verdict.cavities,
            counts={
                "attempts": state.attempt,
                "evaluations": state.evaluations,
                "iterations": state.iterations,
            },
            settings=self.settings,
            history=self.logbook.columns(),
            frames=np.stack(frames) if frames and self.ranks.rank == 0 else None,
            seconds=self.timers.seconds(),
        )
