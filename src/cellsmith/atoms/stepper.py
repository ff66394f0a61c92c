"""One batch on the device, and its step: geometry, neighbours, model, convergence, optimizer."""

from typing import NamedTuple

import numpy as np
import torch

from cellsmith.atoms.crowding import Crowding
from cellsmith.atoms.optimizers import Optimizer
from cellsmith.atoms.optimizers.fire import Fire
from cellsmith.atoms.optimizers.lbfgs import Lbfgs
from cellsmith.atoms.optimizers.precon import Precon
from cellsmith.atoms.problem import Problem
from cellsmith.atoms.settings import Settings
from cellsmith.atoms.springs import Springs
from cellsmith.core.loop import DeviceLoop
from cellsmith.core.timers import Timers
from cellsmith.potentials.batch import Batch, Potential, Status
from cellsmith.potentials.neighbours import Neighbours

LARGEST_GROWTH = 100.0  # of a cell's volume, or of its inverse
OPTIMIZER_BYTES = 6_000  # an atom, at most: L-BFGS keeps 100 pairs
LIST_BYTES = 80  # an edge, at most: the neighbour list and the springs


class Report(NamedTuple):
    """What the host learns of a step."""

    status: np.ndarray
    calls: np.ndarray
    needed: np.ndarray
    energy: np.ndarray
    cell: np.ndarray
    virial: np.ndarray
    positions: np.ndarray
    forces: np.ndarray

    def of(self, slot: int, rows: slice) -> tuple:
        """One structure's geometry and results, as `entries.result` takes them."""
        return self.positions[rows], self.cell[slot], self.energy[slot], self.forces[rows], self.virial[slot]


def bytes_per_atom(potential: Potential, width: int) -> int:
    return potential.bytes_per_atom + OPTIMIZER_BYTES + width * (potential.bytes_per_edge + LIST_BYTES)


class Stepper:
    def __init__(
        self, potential: Potential, settings: Settings, atoms: int, width: int, timers: Timers
    ) -> None:
        self.potential, self.settings, self.timers = potential, settings, timers
        self.batch = Batch(potential.device, atoms, slots=max(atoms // 4, 1))
        self.problem = Problem(self.batch, settings)
        self.calls = self.problem.vectors.numbers(dtype=torch.int64)
        self.springs = Springs(self.problem) if settings.steps and settings.optimizer == "precon" else None
        self.crowding = Crowding(self.problem) if self.springs and potential.learned else None
        self.optimizer = self._optimizer() if settings.steps else None
        self.widen(width)

    def _optimizer(self) -> Optimizer:
        vectors, name = self.problem.vectors, self.settings.optimizer
        if self.springs:
            return Precon(vectors, self.springs)
        return Lbfgs(vectors) if name == "lbfgs" else Fire(vectors, verlet=name == "fire-vv")

    def widen(self, width: int) -> None:
        """Make room for `width` edges an atom. The structures keep their state."""
        self.neighbours = Neighbours(self.batch, self.potential.cutoff, width)
        self.model = self.potential.bind(self.batch, self.neighbours)
        if self.springs:
            self.springs.bind(self.neighbours)

    def loop(self) -> DeviceLoop:
        b = self.batch
        flags = (b.status, self.calls, self.neighbours.needed)
        state = (b.energy, b.cell, b.virial, b.positions, b.forces)
        return DeviceLoop(self.step, *flags, *state, waits=not self.potential.on_device)

    def step(self) -> None:
        problem = self.problem
        with self.timers("neighbours"):
            problem.place()
            self.neighbours.update()
        with self.timers("model"):
            self.model()
        with self.timers("optimizer"):
            problem.differentiate()
            moving = self._judge()
            if self.optimizer:
                problem.move(self._next_move(self.optimizer, moving), moving)

    def _next_move(self, optimizer: Optimizer, moving: torch.Tensor) -> torch.Tensor:
        problem, crowding, first = self.problem, self.crowding, moving & (self.calls == 1)
        if self.springs:
            self.springs.update()
        if crowding:
            first |= moving & crowding.crowded  # what the optimizer saw then tells it nothing
        move = optimizer.step(problem.point, problem.gradient, problem.value, first, moving)
        if not crowding:
            return move
        relief = crowding.relief(self.neighbours, self.calls, moving)
        return torch.where(problem.vectors.spread(crowding.crowded), relief, move)

    def _judge(self) -> torch.Tensor:
        """Count the force call, and end the structures that are done. Return which of them move on."""
        b, problem = self.batch, self.problem
        self.calls += b.active
        steepness = problem.vectors.dot(problem.gradient, problem.gradient)
        verdicts = (  # a later one overrules an earlier one
            (Status.STEP_LIMIT, self.calls > self.settings.steps),
            (Status.CONVERGED, problem.residual < self.settings.fmax),
            (Status.EXPLODED, problem.growth > LARGEST_GROWTH),
            (Status.COLLAPSED, problem.growth < 1 / LARGEST_GROWTH),
            (Status.NOT_FINITE, ~(problem.value + steepness).isfinite()),
        )
        for status, holds in verdicts:
            b.status.masked_fill_(holds & b.active, int(status))
        b.active &= b.status == Status.RUNNING
        return b.active
