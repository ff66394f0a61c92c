"""Counts a design's work, and records, shows and saves each accepted iterate."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from cellsmith.core.timers import Timers
from cellsmith.topology import plan
from cellsmith.topology.files.checkpoint import Checkpoint, State
from cellsmith.topology.making.finishing import Finisher
from cellsmith.topology.optimizers.outer import Optimizer
from cellsmith.topology.problem.objectives import pair_numbers
from cellsmith.topology.problem.slabs import resampled, to_host
from cellsmith.topology.problem.targets import miss
from cellsmith.topology.settings import Settings
from cellsmith.voxels.solver.grid import Grid

Progress = Callable[[int, str], None]  # evaluations so far, and a line of text


def measured(settings: Settings, response: np.ndarray) -> tuple[np.ndarray, float]:
    """The tensor, as the mean of the realizations and in the user's units, and the solid fraction."""
    numbers = pair_numbers(settings.physics.cases)
    triangle = response[:-1].reshape(-1, numbers.max() + 1).mean(0)
    return triangle[numbers] * settings.unit, float(response[-1])


class Logbook:
    """`field` is the design variable with its grid, and `state` the rest of what a checkpoint holds."""

    field: tuple[Grid, torch.Tensor]

    def __init__(self, settings: Settings, checkpoint: Checkpoint, state: State, progress: Progress | None):
        self.settings, self.checkpoint, self.state, self.progress = settings, checkpoint, state, progress
        self.timers = Timers(checkpoint.device.where)

    def begin(self, name: str, worker: Optimizer | Finisher) -> None:
        """Record a stage's first evaluation, unless it only brought a resumed run back to where it was."""
        if self.state.spent:
            worker.problem.evaluations = 0
        else:
            self.record(name, worker, moved=True)

    def count(self, worker: Optimizer | Finisher) -> None:
        state, problem = self.state, worker.problem
        state.spent += problem.evaluations
        state.evaluations += problem.evaluations
        state.iterations += problem.iterations
        problem.evaluations = problem.iterations = 0

    def record(self, name: str, worker: Optimizer | Finisher, moved: bool) -> None:
        state, settings = self.state, self.settings
        self.count(worker)
        if moved:
            if settings.frames and len(state.history) % settings.frames == 0:
                self._keep_frame()
            state.history.append(row := self._row(worker))
            if self.progress:
                self.progress(state.evaluations, self._line(name, row))
        with self.timers("checkpoints"):
            self.checkpoint.offer(self._whole_state)

    def stage_values(self) -> list[float]:
        """The objective at this stage's accepted iterates."""
        here = (self.state.attempt, self.state.stage)
        return [row["objective"] for row in self.state.history if (row["attempt"], row["stage"]) == here]

    def _row(self, worker: Optimizer | Finisher) -> dict[str, float]:
        state, physics, target = self.state, self.settings.physics, self.settings.target
        tensor, volume = measured(self.settings, worker.response)
        row = {"attempt": state.attempt, "stage": state.stage, "evaluations": state.evaluations}
        figures = {"objective": worker.value, "volume": volume, **physics.mean_moduli(tensor)}
        return row | figures | ({} if target is None else {"miss": miss(physics, tensor, target)})

    def _line(self, name: str, row: dict[str, float]) -> str:
        target = self.settings.target
        wanted = {} if target is None else self.settings.physics.mean_moduli(target)
        moduli = [f"{n} {row[n]:.4g}" + (f"/{wanted[n]:.4g}" if wanted else "") for n in "KGk" if n in row]
        start = f"start {self.state.attempt + 1}, " if self.state.attempt else ""
        where = f"{start}{'x'.join(map(str, self.field[0].shape))} {name}"
        return f"{where}: f {row['objective']:.4g}, {', '.join(moduli)}, solid {row['volume']:.1%}"

    def _keep_frame(self) -> None:
        full = plan.grid_of(self.settings, self.settings.grid, self.checkpoint.device, self.checkpoint.ranks)
        frame = resampled(full, self.field, self.settings.nodal).float()
        self.state.arrays[f"frame_{len(self.state.history)}"] = to_host(full, frame)

    def _whole_state(self) -> State:
        return replace(self.state, arrays=self.state.arrays | {"density": to_host(*self.field)})
