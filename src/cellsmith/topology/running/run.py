"""A design in progress. A recipe drives it, and it knows nothing of recipes.

The run owns the device, the design variable and the state. It counts the work, tells the logbook of each
accepted iterate, and offers the checkpoint a snapshot after each step. Every rank takes the same steps.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.core.ranks import Ranks
from cellsmith.core.timers import Timers
from cellsmith.topology.files.checkpoint import Checkpoint, Interrupted
from cellsmith.topology.making.verdict import Verdict
from cellsmith.topology.problem.problem import GridProblem
from cellsmith.topology.problem.slabs import GridField, new_field, resampled, to_host
from cellsmith.topology.result import Design
from cellsmith.topology.running.logbook import Logbook, Progress
from cellsmith.topology.running.state import Candidate, Snapshot
from cellsmith.topology.settings import DesignSettings
from cellsmith.voxels.solver.grid import ALONE, GATHERED_NODES, Grid

StopTest = Callable[[], bool]


class Descent(Protocol):
    """An optimizer or a finisher, at its current point."""

    problem: GridProblem
    value: float
    response: np.ndarray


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

    def move_to(self, shape: tuple[int, ...], source: np.ndarray | GridField, blur: float = 0.0) -> None:
        """Make the design variable anew, on this grid. `blur` is in the units of the spacing."""
        grid = grid_of(self.settings, shape, self.device, self.ranks)
        values = resampled(grid, source, self.settings.nodal, (blur / self.settings.lengths).tolist())
        self.variable = GridField(grid, new_field(grid).copy_(values))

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
                self.logbook.add_frame(self._frame())
            title = f"{'x'.join(map(str, self.variable.grid.shape))} {name}"
            self.logbook.add(self.state, title, descent.value, descent.response)
        with self.timers("checkpoints"):
            self._save_or_stop()

    def _frame(self) -> np.ndarray:
        full = grid_of(self.settings, self.settings.grid, self.device, self.ranks)
        return to_host(full, resampled(full, self.variable, self.settings.nodal).float())

    def _save_or_stop(self) -> None:
        stopping, due = self._on_any_rank(bool(self._stop and self._stop()), self._checkpoint.due)
        if self._checkpoint.path is not None and (stopping or due):
            with self._checkpoint.pacing():
                self._save(to_host(*self.variable))
        if stopping:
            raise Interrupted

    def _on_any_rank(self, *flags: bool) -> list[bool]:
        if self.ranks.size == 1:
            return list(flags)
        return self.ranks.max_(self.device.tensor(flags, torch.int32)).bool().tolist()

    def _save(self, density: np.ndarray | None) -> None:
        self._checkpoint.save(Snapshot(self.state, self.logbook.history, self.logbook.frames, density))

    def keep_if_best(self, verdict: Verdict, solid: np.ndarray) -> None:
        best = self.state.best
        if best is None or verdict.rank() < best.verdict.rank():
            self.state.best = Candidate(verdict, solid, to_host(*self.variable))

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
            tensor=np.array(verdict.tensor),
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
