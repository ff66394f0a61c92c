"""One batch on the device, and its step: geometry, neighbours, model, convergence, optimizer."""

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
from cellsmith.potentials.batch import CLOSEST, Batch, Potential, Status
from cellsmith.potentials.neighbours import MOST_NEIGHBOURS, Neighbours, most_neighbours, too_many_neighbours

LARGEST_GROWTH = 100.0  # of a cell's volume, or of its inverse
LARGEST_NUMBER = 1e300  # what is not below it is infinite or NaN
OPTIMIZER_BYTES = 6_000  # an atom, at most: L-BFGS keeps 100 pairs
LIST_BYTES = 80  # an edge, at most: the neighbour list and the springs
REASONS = {
    Status.OVERLAP: f"two atoms overlap: they are closer than {CLOSEST} A",
    Status.COLLAPSED: "the structure collapsed: it is far denser than any solid",
    Status.EXPLODED: f"the structure exploded: it grew {LARGEST_GROWTH:.0f} times, or an atom flew away",
    Status.NOT_FINITE: "the model gave an energy, force or stress that is not finite",
    Status.ISOLATED: "it is no crystal: an atom has no neighbour within the model's reach",
}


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
    return potential.bytes_per_atom + OPTIMIZER_BYTES + width * (potential.bytes_per_edge + LIST_BYTES)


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
        (Status.STEP_LIMIT, count > steps),
        (Status.OVERLAP, (count > steps) & overlap),
        (Status.CONVERGED, at_rest),
        (Status.ISOLATED, at_rest & isolated),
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
            self.neighbours.fewest,
            self.neighbours.closest,
            b.slots,
            int(self.settings.steps),
            float(self.settings.fmax),
            own_cutoff=not self.potential.on_device,
        )
        return b.active

    def reason(self, slot: int, status: int) -> str:
        """Why the structure in this slot failed."""
        if status == Status.COLLAPSED and most_neighbours(self.potential.cutoff) == MOST_NEIGHBOURS:
            return f"{too_many_neighbours(self.potential.cutoff)}, unless the structure collapsed"
        return REASONS.get(Status(status)) or self.batch.reasons.pop(slot)
