"""One batch on the device, and its step: geometry, neighbours, model, convergence, optimizer."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

from cellsmith.atoms.driver.entries import Entry
from cellsmith.atoms.relax.crowding import Crowding
from cellsmith.atoms.relax.optimizers import Optimizer
from cellsmith.atoms.relax.optimizers.fire import Fire
from cellsmith.atoms.relax.optimizers.lbfgs import Lbfgs
from cellsmith.atoms.relax.optimizers.precon import Precon
from cellsmith.atoms.relax.problem import Problem
from cellsmith.atoms.relax.settings import Settings
from cellsmith.atoms.relax.springs import Springs
from cellsmith.core.kernels.launch import blocks, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.loop import DeviceLoop
from cellsmith.core.timers import Timers
from cellsmith.potentials import evaluator
from cellsmith.potentials.batch import CLOSEST, Batch, Status
from cellsmith.potentials.evaluator import LARGEST_GROWTH, Evaluator
from cellsmith.potentials.potential import Potential

LARGEST_NUMBER = 1e300  # what is not below it is infinite or NaN
OPTIMIZER_BYTES = 6_000  # an atom, at most: L-BFGS keeps 100 pairs
LIST_BYTES = 80  # an edge, at most: the neighbour list and the springs


class Ending(IntEnum):
    """They share `batch.status` with `Status`."""

    CONVERGED = len(Status)
    STEP_LIMIT = len(Status) + 1
    ISOLATED = len(Status) + 2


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
        """One structure's geometry and results, as `results.recorded_step` takes them."""
        return self.positions[rows], self.cell[slot], self.energy[slot], self.forces[rows], self.virial[slot]


def bytes_per_atom(potential: Potential, width: int) -> int:
    return evaluator.bytes_per_atom(potential, width) + OPTIMIZER_BYTES + width * LIST_BYTES


@kernel
def _conclude(
    k: Trace,
    status: Pointer,
    active: Pointer,
    calls: Pointer,
    residuals: Pointer,
    growths: Pointer,
    values: Pointer,
    steepness: Pointer,
    strained: Pointer,
    virials: Pointer,
    fewest: Pointer,
    closest: Pointer,
    slots: Value,
    steps: Value,
    fmax: Value,
    *,
    own_cutoff: bool,
) -> None:
    """A lane is a slot. While atoms that overlap are being parted, the model's numbers mean nothing."""
    slot = k.program * k.lanes + k.lane
    running = active.load(slot, slot < slots)
    count = calls.load(slot, running) + 1
    growth = growths.load(slot, running)
    overlap = closest.load(slot, running) < CLOSEST
    at_rest = (residuals.load(slot, running) < fmax) & ~overlap
    isolated = strained.load(slot, running) & (fewest.load(slot, running) == 0)
    if own_cutoff:  # the model may see further than the list, and then there is some stress
        isolated &= sum(abs(virials.load(9 * slot + i, running)) for i in range(9)) == 0
    finite = abs(values.load(slot, running) + steepness.load(slot, running)) < LARGEST_NUMBER
    verdicts = (  # a later one overrules an earlier one
        (Ending.STEP_LIMIT, count > steps),
        (Status.OVERLAP, (count > steps) & overlap),
        (Ending.CONVERGED, at_rest),
        (Ending.ISOLATED, at_rest & isolated),
        (Status.EXPLODED, growth > LARGEST_GROWTH),
        (Status.COLLAPSED, growth < 1 / LARGEST_GROWTH),
        (Status.NOT_FINITE, ~finite & ~overlap),
    )
    verdict = status.load(slot, running)
    for candidate, holds in verdicts:
        verdict = k.where(holds, candidate, verdict)
    calls.store(slot, count, running)
    status.store(slot, verdict, running)
    active.store(slot, verdict == Status.RUNNING, running)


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
        self.evaluator = Evaluator(potential, self.batch, width, timers)
        self._bind()

    def _optimizer(self) -> Optimizer:
        vectors, name = self.problem.vectors, self.settings.optimizer
        if self.springs:
            return Precon(vectors, self.springs)
        return Lbfgs(vectors) if name == "lbfgs" else Fire(vectors, verlet=name == "fire-vv")

    def widen(self, needed: np.ndarray) -> None:
        """The structures keep their state."""
        self.evaluator.widen(needed)
        self._bind()

    def _bind(self) -> None:
        self.neighbours = self.evaluator.neighbours
        if self.springs:
            self.springs.bind(self.neighbours)

    def admit(
        self,
        entries: list[Entry],
        slots: np.ndarray,
        starts: np.ndarray,
        sizes: np.ndarray,
        owner: np.ndarray,
    ) -> None:
        """Start structures in free slots and rows. `owner` is the slot of every row, theirs included."""
        upload = self.batch.device.tensor
        self.problem.admit(entries, slots, starts, sizes)
        self.batch.slot.copy_(upload(owner, torch.int64))
        index = upload(slots, torch.int64)
        self.calls.index_fill_(0, index, 0)
        if self.crowding:
            self.crowding.crowded.index_fill_(0, index, True)

    def loop(self) -> DeviceLoop:
        b = self.batch
        flags = (b.status, self.calls, self.evaluator.needed)
        state = (b.energy, b.cell, b.virial, b.positions, b.forces)
        return DeviceLoop(self.step, *flags, *state, waits=not self.potential.on_device)

    def step(self) -> None:
        problem = self.problem
        with self.timers("neighbours"):
            problem.place()
        self.evaluator()
        with self.timers("optimizer"):
            problem.differentiate()
            moving = self._judge()
            if self.optimizer:
                problem.move(self._next_move(self.optimizer, moving), moving)

    def _next_move(self, optimizer: Optimizer, moving: torch.Tensor) -> torch.Tensor:
        problem, crowding = self.problem, self.crowding
        if self.springs:
            self.springs.update()
        # What the optimizer saw of a crowded structure tells it nothing.
        first = moving & (crowding.crowded if crowding else self.calls == 1)
        move = optimizer.step(problem.point, problem.gradient, problem.value, first, moving)
        if crowding:
            crowding.overrule(move, self.neighbours, self.calls, moving)
        return move

    def _judge(self) -> torch.Tensor:
        """Count the force call, and end the structures that are done. Return which of them move on."""
        b, problem = self.batch, self.problem
        _conclude(
            blocks(b.slots, b.device.lanes),
            b.status,
            b.active,
            self.calls,
            problem.residual,
            problem.growth,
            problem.value,
            problem.vectors.dot(problem.gradient, problem.gradient),
            b.strained,
            b.virial,
            self.evaluator.fewest,
            self.evaluator.closest,
            b.slots,
            int(self.settings.steps),
            float(self.settings.fmax),
            own_cutoff=self.evaluator.sees_further,
        )
        return b.active

    def reason(self, slot: int, status: int) -> str:
        """Why the structure in this slot failed."""
        if status == Ending.ISOLATED:
            return "it is no crystal: an atom has no neighbour within the model's reach"
        return self.evaluator.reason(slot, status)
