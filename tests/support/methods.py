"""Methods that only tests have, to show that the runner knows none by name; and runs in small batches."""

import math

import numpy as np
import torch

from cellsmith.atoms.calls import collect
from cellsmith.atoms.driver.method import Method, Stepper
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.driver.trajectory import recording
from cellsmith.atoms.relax.method import Relaxation
from cellsmith.atoms.relax.settings import Settings
from cellsmith.atoms.space.vectors import Vectors, assign
from cellsmith.potentials.batch import Status


def run(method, structures, potential, batch_edges=None, trajectory=None):
    with recording(trajectory, overwrite=trajectory is not None) as recorder:
        runner = Runner(potential, method, batch_edges=batch_edges, recorder=recorder)
        return collect(runner.stream(enumerate(structures)))


def relax_in_batches(structures, potential, batch_edges, trajectory=None, **settings):
    return run(Relaxation(Settings(**settings)), structures, potential, batch_edges, trajectory)


class _Plain(Method):
    stage = "moving"

    def __init__(self, steps):
        self.steps = steps
        self.most_calls = steps + 1

    def entry_maker(self, intake):
        return lambda n: intake.entry(n, None)

    def results(self, ended):
        return ended.structures(["finished"] * len(ended.entries))


def _end_after(steps, context):
    """Return which slots move on."""
    batch = context.batch
    last = batch.active & (context.calls > steps)
    batch.status.masked_fill_(last, Status.DONE)
    return batch.active & ~last


class Verlet(_Plain):
    """Velocity Verlet, cut at the force call. Its state is the batch's positions, and momenta of its own."""

    reported = ("momenta",)

    def __init__(self, steps, timestep):
        super().__init__(steps)
        self.timestep = timestep

    def bind(self, context):
        return _VerletStepper(context, self)

    def results(self, ended):
        structures = super().results(ended)
        for atoms, rows in zip(structures, ended.rows, strict=True):
            atoms.set_momenta(ended.values["momenta"][rows].copy())
        return structures


class _VerletStepper(Stepper):
    def __init__(self, context, method):
        self.context = context
        self.method = method
        self.momenta = context.state.by_atom("momenta", 3)
        self.masses = context.state.by_atom("masses", 1)

    def start(self, entries, geometry):
        return {
            "momenta": np.concatenate([entry.atoms.get_momenta() for entry in entries]),
            "masses": np.concatenate([entry.atoms.get_masses() for entry in entries])[:, None],
        }

    def advance(self):
        batch = self.context.batch
        timestep = self.method.timestep
        under_way = (batch.active & (self.context.calls > 1))[batch.slot, None]
        moving = _end_after(self.method.steps, self.context)[batch.slot, None]
        kick = 0.5 * timestep * batch.forces
        assign(self.momenta, under_way, self.momenta + kick)
        assign(self.momenta, moving, self.momenta + kick)
        assign(batch.positions, moving, batch.positions + timestep * self.momenta / self.masses)


class Jointly(_Plain):
    """One of relaxation's optimizers, on all the atoms of a group as one vector."""

    def __init__(self, steps, optimizer):
        super().__init__(steps)
        self.optimizer = optimizer

    def bind(self, context):
        return _JointStepper(context, self)


class _JointStepper(Stepper):
    def __init__(self, context, method):
        self.context = context
        self.steps = method.steps
        self.vectors = Vectors(context)
        self.point = self.vectors.declare("point")
        self.gradient = self.vectors.zeros()
        self.optimizer = method.optimizer(Vectors(context))  # a second one spoils nothing

    def start(self, entries, geometry):
        return {"point": geometry["positions"], "point.cell": np.zeros_like(geometry["cell"])}

    def place(self):
        self.context.batch.positions.copy_(self.vectors.atoms(self.point))

    def advance(self):
        batch = self.context.batch
        torch.neg(batch.forces, out=self.vectors.atoms(self.gradient))
        moving = _end_after(self.steps, self.context)
        first = moving & (self.context.calls == 1)
        move = self.optimizer.step(self.point, self.gradient, batch.energy, first, moving)
        self.vectors.add(self.point, move, moving)


class ShortOfMemory(Relaxation):
    """In a batch of over `rows`, memory runs out after `stage`, once a structure has had `calls` calls."""

    def __init__(self, settings, stage="place", rows=math.inf, calls=2):
        super().__init__(settings)
        self.failing_stage = stage
        self.rows = rows
        self.calls = calls
        self.calls_made = 0

    def bind(self, context):
        stepper = super().bind(context)
        advance = stepper.advance

        def counted():
            self.calls_made += int(context.batch.active.sum())
            advance()

        stepper.advance = counted
        stage = getattr(stepper, self.failing_stage)

        def failing():
            stage()
            if context.batch.atoms > self.rows and context.calls.max() >= self.calls:
                raise torch.OutOfMemoryError

        setattr(stepper, self.failing_stage, failing)
        return stepper
