"""Bands as a method. A group is a band's images in order, and its ends bring their energies with them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.data import covalent_radii

from cellsmith.atoms.bands.ends import free_directions, is_held
from cellsmith.atoms.bands.hessian import MEMORY, WORK_VECTORS, Workshop
from cellsmith.atoms.bands.image import ImageRecord
from cellsmith.atoms.bands.plan import FIRST_RADIUS, PASSES, improve_plan, update_models
from cellsmith.atoms.bands.settings import BandSettings
from cellsmith.atoms.bands.step import step_images
from cellsmith.atoms.bands.survey import Chain, Outlook, survey
from cellsmith.atoms.driver.entries import Entry, EntryMaker, Intake
from cellsmith.atoms.driver.method import Context, Ended, Method, Stepper
from cellsmith.atoms.driver.state import Values
from cellsmith.atoms.files.fields import results_of
from cellsmith.atoms.relax.springs import Bonds
from cellsmith.atoms.space.constraints import Constraints, read_constraints
from cellsmith.atoms.space.projector import Projector
from cellsmith.atoms.space.vectors import GPU_LANES
from cellsmith.potentials.batch import Batch, Status


class BandMember(NamedTuple):
    constraints: Constraints | None
    energy: float  # of an end
    floats: bool  # a shift of all its atoms changes nothing


def _new_outlook(batch: Batch) -> Outlook[torch.Tensor]:
    def by_slot(dtype: torch.dtype = torch.float64) -> torch.Tensor:
        return batch.device.zeros(batch.slots, dtype=dtype)

    return Outlook(
        is_live=by_slot(torch.bool),
        climbs=by_slot(torch.bool),
        may_climb=by_slot(torch.bool),
        residual=by_slot(),
        behind=by_slot(),
        ahead=by_slot(),
        curvature=by_slot(),
        turning=by_slot(),
        awaits_kick=by_slot(torch.bool),
        is_reeling=by_slot(torch.bool),
        tangents=torch.zeros_like(batch.positions),
        courses=torch.zeros_like(batch.positions),
    )


class BandStepper(Stepper[BandMember]):
    def __init__(self, context: Context, settings: BandSettings) -> None:
        self._context = context
        self._settings = settings
        batch = context.batch
        state = context.state

        def by_slot(dtype: torch.dtype = torch.float64) -> torch.Tensor:
            return batch.device.zeros(batch.slots, dtype=dtype)

        def vectors(*copies: int) -> torch.Tensor:
            return batch.device.zeros(*copies, batch.atoms, 3, dtype=torch.float64)

        self._projector = Projector(batch, state)
        self._radii = state.by_atom("covalent_radius")
        self._chain = Chain(
            positions=batch.positions,
            gradients=vectors(),
            energies=batch.energy,
            places=state.by_slot("place", dtype=torch.int64),
            calls=context.calls,
            kicked_at=state.by_slot("kicked_at", dtype=torch.int64),
            images=settings.images,
        )
        self._plan = self._chain._replace(positions=vectors(), gradients=vectors(), energies=by_slot())
        self._outlook = _new_outlook(batch)
        self._prospect = _new_outlook(batch)
        self._record = ImageRecord(
            moves=vectors(MEMORY),
            misfits=vectors(MEMORY),
            forecasts=state.by_atom("forecasts", 3),
            at_stake=state.by_slot("at_stake"),
            radius=state.by_slot("radius"),
            is_settled=state.by_slot("is_settled", dtype=torch.bool),
            steps=state.by_slot("steps", dtype=torch.int64),
            has_converged=state.by_slot("has_converged", dtype=torch.bool),
        )
        state.declare("moves", self._record.moves.movedim(1, 0), by_atom=True)
        state.declare("misfits", self._record.misfits.movedim(1, 0), by_atom=True)
        self._shop = Workshop(
            free=self._projector.free,
            floats=state.by_slot("floats", dtype=torch.bool),
            vectors=vectors(WORK_VECTORS),
            corrections=by_slot(torch.int64),
            atoms=batch.atoms,
        )
        self._resting = by_slot(torch.bool)
        self._lanes = GPU_LANES if batch.device.triton else None
        self.rebind()

    def rebind(self) -> None:
        self._bonds = Bonds(self._context.batch, self._context.evaluator.neighbours, self._radii)

    def expect(self, entries: Sequence[Entry[BandMember]]) -> bool:
        return self._projector.expect(entry.preparation.constraints for entry in entries)

    def start(self, entries: Sequence[Entry[BandMember]], geometry: Values) -> Values:
        last = self._settings.images + 1
        places = np.arange(len(entries)) % (last + 1)
        constraints = [entry.preparation.constraints for entry in entries]
        return {
            "place": places,
            "energy": np.array([entry.preparation.energy for entry in entries]),
            "floats": np.array([entry.preparation.floats for entry in entries]),
            "covalent_radius": covalent_radii[geometry["numbers"]],
            "radius": np.full(len(entries), FIRST_RADIUS),
            "is_settled": (places == 0) | (places == last),
            "kicked_at": np.zeros(len(entries), np.int64),
            "steps": np.zeros(len(entries), np.int64),
            **self._projector.start(constraints, [entry.size for entry in entries]),
        }

    def place(self) -> None:
        """A settled image rests. It may have to move again, so it first gets the list for its springs."""
        status = self._context.batch.status
        neighbours = self._context.evaluator.neighbours
        neighbours.update()
        fits = neighbours.survey.needed <= neighbours.width
        torch.logical_and(self._record.is_settled & fits, status == Status.RUNNING, out=self._resting)
        status.masked_fill_(self._resting, Status.EMPTY)

    def advance(self) -> None:
        batch = self._context.batch
        chain = self._chain
        batch.status.masked_fill_(self._resting & (batch.status == Status.EMPTY), Status.RUNNING)
        forces = self._projector.of_forces(batch.forces) if self._projector.is_needed else batch.forces
        torch.neg(forces, out=chain.gradients)
        survey(batch.slots, self._outlook, chain, batch.members, lanes=self._lanes)
        self._bonds.update(self._outlook.is_live)
        band = (self._record, self._outlook, chain, batch.members, self._bonds.network, self._shop)
        update_models(batch.slots, *band, lanes=self._lanes)
        plan = self._plan
        plan.positions.copy_(chain.positions)
        plan.gradients.copy_(chain.gradients)
        plan.energies.copy_(chain.energies)
        planning = (*band, self._prospect, plan, self._settings.fmax, self._settings.close_fmax)
        for _ in range(PASSES):
            survey(batch.slots, self._prospect, plan, batch.members, lanes=self._lanes)
            improve_plan(batch.slots, *planning, lanes=self._lanes)
        step_images(batch.slots, *planning, self._settings.steps, lanes=self._lanes)


class Nudging(Method[BandMember]):
    """Only the inner images' results mean anything."""

    stage = "optimizer"
    reported = ("has_converged",)
    uses_symmetry = True
    bytes_per_atom = 2_400
    bytes_per_edge = 40  # for the springs

    def __init__(self, settings: BandSettings, is_invariant: bool) -> None:
        self.settings = settings
        self._is_invariant = is_invariant
        self.most_calls = settings.steps + 1

    def entry_maker(self, intake: Intake) -> EntryMaker[BandMember]:
        def prepare(n: int) -> Entry[BandMember]:
            atoms = intake.structures[n]
            constraints = read_constraints(atoms, projects_centre=False) if atoms.constraints else None
            floats = self._is_invariant and not is_held(free_directions(atoms))
            return intake.entry(n, BandMember(constraints, results_of(atoms).get("energy", math.nan), floats))

        return prepare

    def bind(self, context: Context) -> Stepper[BandMember]:
        return BandStepper(context, self.settings)

    def results(self, ended: Ended[BandMember]) -> list[Atoms]:
        verdicts = ended.by_slot("has_converged").tolist()
        return ended.structures(["converged" if verdict else "step_limit" for verdict in verdicts])
