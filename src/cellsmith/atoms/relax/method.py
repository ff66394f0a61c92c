"""Relaxation as a method: what the host prepares, one step on the device, and the results."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Generic, NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.data import covalent_radii
from ase.units import GPa
from torch import Tensor

from cellsmith.atoms.driver.entries import Entry, EntryMaker, Intake
from cellsmith.atoms.driver.method import LARGEST_NUMBER, Context, Ended, Method, Stepper
from cellsmith.atoms.driver.results import extents, volumes
from cellsmith.atoms.driver.state import Values
from cellsmith.atoms.relax.crowding import Crowding
from cellsmith.atoms.relax.holes import HOLE, MOST_TRIES, Holes
from cellsmith.atoms.relax.minima import describe_minima
from cellsmith.atoms.relax.optimizers import Optimizer
from cellsmith.atoms.relax.optimizers.fire import Fire
from cellsmith.atoms.relax.optimizers.lbfgs import History, Lbfgs
from cellsmith.atoms.relax.optimizers.precon import Precon
from cellsmith.atoms.relax.preconditioner import Springs
from cellsmith.atoms.relax.problem import Posed, Problem
from cellsmith.atoms.relax.saddles import PAIRS, REPORTED, Saddles
from cellsmith.atoms.relax.settings import Settings
from cellsmith.atoms.relax.symmetric_moves import SymmetricMoves
from cellsmith.atoms.space.constraints import Operations, read_constraints, symmetrized
from cellsmith.atoms.space.freedom import cell_freedom, remember_kind
from cellsmith.atoms.space.vacuum import surely_bulk
from cellsmith.atoms.space.vectors import Vectors
from cellsmith.core.kernels.launch import Array, blocks, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.batch import CLOSEST, Status
from cellsmith.potentials.evaluator import LARGEST_GROWTH
from cellsmith.potentials.neighbours import sphere

MOST_QUICK_ATOMS = 200  # the quick test for bulk crystals passes few larger cells
SPHERES = sphere(1.0) * covalent_radii**3


class Ending(IntEnum):
    """Of a slot that is DONE."""

    STEP_LIMIT = 0
    CONVERGED = 1
    ISOLATED = 2  # its cell is free, and it came to rest with an atom that has no neighbour
    IN_HOLE = 3


ISOLATION = (
    "an atom has no neighbour within the model's cutoff, so nothing holds the crystal together; "
    "start denser, or take a model that reaches further"
)
FAILURES = {Ending.ISOLATED: ISOLATION, Ending.IN_HOLE: HOLE}
STATUSES = {Ending.STEP_LIMIT: "step_limit", Ending.CONVERGED: "converged"} | dict.fromkeys(
    FAILURES, "failed"
)


class _Verdicts(NamedTuple, Generic[Array]):
    status: Array
    active: Array
    ending: Array


class _Findings(NamedTuple, Generic[Array]):
    """Of each slot, at this step."""

    calls: Array
    returns: Array  # from holes
    residual: Array
    growth: Array
    value: Array
    gradient_square: Array
    strained: Array
    virial: Array
    fewest_neighbours: Array
    closest: Array


@kernel
def _conclude(
    k: Trace,
    verdicts: _Verdicts[Pointer],
    found: _Findings[Pointer],
    slots: Value,
    steps: Value,
    fmax: Value,
    *,
    sees_further: bool,
) -> None:
    """A lane is a slot. While atoms that overlap are being parted, the model's numbers mean nothing."""
    slot = k.program * k.lanes + k.lane
    running = verdicts.active.load(slot, slot < slots)
    out_of_steps = found.calls.load(slot, running) > steps
    out_of_tries = found.returns.load(slot, running) == MOST_TRIES
    growth = found.growth.load(slot, running)
    overlap = found.closest.load(slot, running) < CLOSEST
    at_rest = (found.residual.load(slot, running) < fmax) & ~overlap
    isolated = found.strained.load(slot, running) & (found.fewest_neighbours.load(slot, running) == 0)
    if sees_further:  # than the list, and then there is some stress
        isolated &= sum(abs(found.virial.load(9 * slot + i, running)) for i in range(9)) == 0
    finite = abs(found.value.load(slot, running) + found.gradient_square.load(slot, running)) < LARGEST_NUMBER

    status = verdicts.status.load(slot, running)
    for candidate, holds in (  # a later one overrules an earlier one
        (Status.DONE, out_of_steps | out_of_tries | at_rest),
        (Status.OVERLAP, out_of_steps & overlap),
        (Status.EXPLODED, growth > LARGEST_GROWTH),
        (Status.COLLAPSED, growth < 1 / LARGEST_GROWTH),
        (Status.NOT_FINITE, ~finite & ~overlap),
    ):
        status = k.where(holds, candidate, status)
    rested = k.where(isolated, k.constant(Ending.ISOLATED, torch.int64), Ending.CONVERGED)
    stopped = k.where(out_of_tries, k.constant(Ending.IN_HOLE, torch.int64), Ending.STEP_LIMIT)
    verdicts.ending.store(slot, k.where(at_rest, rested, stopped), running)
    verdicts.status.store(slot, status, running)
    verdicts.active.store(slot, status == Status.RUNNING, running)


class Minimizer(Stepper[Posed]):
    def __init__(self, context: Context, settings: Settings) -> None:
        self._context = context
        self._settings = settings
        self._ending = context.state.by_slot("ending", dtype=torch.int64)
        self._returns = context.state.by_slot("returns", dtype=torch.int64)
        self.problem = Problem(
            Vectors(context),
            pressure=float(settings.pressure_gpa * GPa),
            frechet=settings.cell_filter == "frechet",
            tests_filter_forces=settings.conventions.tests_filter_forces,
        )
        self._springs: Springs | None = None
        self._symmetric_moves = SymmetricMoves(self.problem)
        self._crowding: Crowding | None = None
        self._holes: Holes | None = None
        self._saddles: Saddles | None = None
        self._optimizer = self._make_optimizer() if settings.steps else None

    def _make_optimizer(self) -> Optimizer:
        vectors = self.problem.vectors
        name = self._settings.optimizer
        if name == "lbfgs":
            return Lbfgs(vectors)
        if name != "precon":
            return Fire(vectors, verlet=name == "fire-vv")
        evaluator = self._context.evaluator
        self._springs = Springs(self.problem, evaluator.neighbours)
        if evaluator.potential.learned:
            self._crowding = Crowding(self.problem, self._context.calls)
            self._holes = Holes(self.problem, self._returns)
        if not self._settings.minimum:
            return Precon(vectors, self._springs, self._returns)
        history = History(vectors, PAIRS)
        self._saddles = Saddles(self.problem, self._springs, history, self._context.calls, self._settings)
        return Precon(vectors, self._springs, self._returns, history)

    def rebind(self) -> None:
        if self._springs:
            self._springs.bind(self._context.evaluator.neighbours)

    def expect(self, entries: Sequence[Entry[Posed]]) -> bool:
        return self.problem.projector.expect(entry.preparation.constraints for entry in entries)

    def start(self, entries: Sequence[Entry[Posed]], geometry: Values) -> Values:
        opening = np.full(len(entries), self._crowding is not None)
        of_saddles = self._saddles.start(entries) if self._saddles else {}
        returns = np.zeros(len(entries), int)
        return {"opening": opening, "returns": returns, **self.problem.start(entries, geometry), **of_saddles}

    def place(self) -> None:
        self.problem.place()

    def advance(self) -> None:
        self.problem.differentiate()
        if self._saddles:
            self._search(self._saddles)
            return
        self._judge(self.problem.residual)
        if self._optimizer:
            moving = self._context.batch.active
            self.problem.move(self._next_move(self._optimizer, moving), moving)

    def _search(self, saddles: Saddles) -> None:
        """Only a structure that has passed the test of its curvature counts as at rest."""
        assert self._optimizer
        at_minimum = saddles.review(self._context.evaluator.closest >= CLOSEST)
        self._judge(torch.full_like(self.problem.residual, torch.inf).masked_fill_(at_minimum, 0))
        moving = self._context.batch.active
        descending = moving & saddles.descending
        self.problem.move(self._next_move(self._optimizer, descending), descending)
        saddles.move(moving)

    def _judge(self, residual: Tensor) -> None:
        """End the structures that are done. Those that stay active move on."""
        batch = self._context.batch
        evaluator = self._context.evaluator
        problem = self.problem
        findings = _Findings(
            calls=self._context.calls,
            returns=self._returns,
            residual=residual,
            growth=problem.cells.growth,
            value=problem.value,
            gradient_square=problem.vectors.dot(problem.gradient, problem.gradient),
            strained=batch.strained,
            virial=batch.virial,
            fewest_neighbours=evaluator.fewest,
            closest=evaluator.closest,
        )
        _conclude(
            blocks(batch.slots, batch.device.lanes),
            _Verdicts(batch.status, batch.active, self._ending),
            findings,
            batch.slots,
            self._settings.steps,
            float(self._settings.fmax),
            sees_further=evaluator.sees_further,
        )

    def _next_move(self, optimizer: Optimizer, moving: Tensor) -> Tensor:
        problem = self.problem
        crowding = self._crowding
        holes = self._holes
        if self._springs:
            self._springs.update()
        # What the optimizer saw of a crowded structure tells it nothing.
        starting = moving & (crowding.crowded if crowding else self._context.calls == 1)
        fresh = starting | (moving & holes.returned) if holes else starting
        move = optimizer.step(problem.point, problem.gradient, problem.value, fresh, moving)
        if holes:
            holes.overrule(move, starting, moving)
        if self._springs:
            self._symmetric_moves.clean(move, moving)
        if crowding:
            crowding.overrule(move, self._context.evaluator.neighbours, moving)
        return move


class Relaxation(Method[Posed]):
    stage = "optimizer"
    bytes_per_atom = 6_000  # L-BFGS keeps 100 pairs
    bytes_per_edge = 70  # for the springs

    def __init__(self, settings: Settings, needs_stress: bool = False) -> None:
        self.settings = settings
        self.needs_stress = needs_stress
        self.uses_symmetry = not settings.minimum  # its probes compare forces to their last digits
        self.most_calls = settings.steps + 1
        self.reported = ("ending", *REPORTED) if settings.minimum else ("ending",)

    def stored(self) -> dict[str, object]:
        return self.settings.stored()

    def entry_maker(self, intake: Intake) -> EntryMaker[Posed]:
        if not self.settings.keep_symmetry:
            return self._poser(intake)

        def symmetric(n: int) -> Entry[Posed]:
            atoms = intake.structures[n]
            snapped, symmetry = self.snapped(atoms)
            entry = self._poser(Intake([snapped], intake.potential), symmetry)(0)
            entry.atoms = atoms
            return entry

        return symmetric

    def snapped(self, atoms: Atoms) -> tuple[Atoms, Operations | None]:
        return symmetrized(atoms)

    def _poser(self, intake: Intake, symmetry: Operations | None = None) -> EntryMaker[Posed]:
        rules = self.settings.cell_rules
        projects_centre = self.settings.conventions.projects_centre
        spheres = np.add.reduceat(SPHERES[intake.numbers], intake.sizes.cumsum() - intake.sizes)
        filled = np.where(intake.periodic, spheres, 0.0)
        is_bulk = _surely_bulk(intake, filled) if rules.choice != "free" else np.zeros(len(filled), bool)
        each = list(zip(intake.structures, intake.lattices, is_bulk.tolist(), filled.tolist(), strict=True))

        def pose(n: int) -> Entry[Posed]:
            atoms, lattice, bulk, own_filled = each[n]
            is_constrained = atoms.constraints or symmetry
            constraints = read_constraints(atoms, projects_centre, symmetry) if is_constrained else None
            freedom = cell_freedom(atoms, lattice, constraints, bulk, rules)
            return intake.entry(n, Posed(constraints, freedom, own_filled))

        return pose

    def bind(self, context: Context) -> Stepper[Posed]:
        return Minimizer(context, self.settings)

    def results(self, ended: Ended[Posed]) -> list[Atoms]:
        endings = ended.by_slot("ending")
        structures = ended.structures([STATUSES[ending] for ending in endings.tolist()])
        cells = ended.by_slot("cell")
        volume = volumes(cells)
        enthalpies = (ended.by_slot("energy") + self.settings.pressure_gpa * GPa * volume).tolist()
        given_cells = np.array([entry.atoms.cell.array for entry in ended.entries])
        growths = extents(cells) / extents(given_cells) - 1
        changes = np.where(ended.by_slot("strained"), growths, 0.0).tolist()
        last_volumes = volume.tolist()
        for n, atoms in enumerate(structures):
            atoms.info["enthalpy"] = enthalpies[n]
            atoms.info["volume_change"] = changes[n]
            kind = ended.entries[n].preparation.freedom.kind
            if kind:
                remember_kind(atoms, kind, last_volumes[n])
        if self.settings.minimum:
            describe_minima(structures, ended)
        for ending, reason in FAILURES.items():
            for n in np.flatnonzero(endings == ending).tolist():
                structures[n] = ended.failure(n, reason)
        return structures


def _surely_bulk(intake: Intake, filled: np.ndarray) -> np.ndarray:
    """For each structure. False decides nothing."""
    bulk = np.zeros(len(filled), bool)
    small = intake.periodic & (intake.sizes <= MOST_QUICK_ATOMS)
    if small.any():
        rows = np.repeat(small, intake.sizes)
        packings = (filled / intake.volumes)[small]
        bulk[small] = surely_bulk(
            intake.positions[rows],
            intake.numbers[rows],
            intake.sizes[small],
            intake.lattices[small],
            packings,
        )
    return bulk
