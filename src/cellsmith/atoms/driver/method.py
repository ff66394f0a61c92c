"""A method is what happens around a force call: a single point, or a step of a relaxation.

A `Method` lives on the host for a whole run. For each batch it makes a `Stepper`, which declares its state.
One step is

    stepper.place()  ->  evaluator()  ->  stepper.advance()

A slot whose neighbours do not fit sits the step out, and so does every slot when the evaluator runs out of
memory. So `place` must be harmless to repeat, and `advance` may change only the slots in `batch.active`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic, NamedTuple

import numpy as np
from ase import Atoms
from torch import Tensor

from cellsmith.atoms.driver.entries import Entry, EntryMaker, Intake, Preparation
from cellsmith.atoms.driver.groups import Groups
from cellsmith.atoms.driver.results import Provenance, failure, result, stresses
from cellsmith.atoms.driver.state import State, Values
from cellsmith.potentials.batch import Batch
from cellsmith.potentials.evaluator import Evaluator

LARGEST_NUMBER = 1e300  # what is not below it is infinite or NaN
RESULT_FIELDS = ("calls", "strained", "positions", "cell", "energy", "forces", "virial")


class Context(NamedTuple):
    """What a stepper works with."""

    batch: Batch
    evaluator: Evaluator
    state: State  # has the batch's geometry, results and status already, under their names there
    groups: Groups
    calls: Tensor  # of each slot; in `advance` they include this step's


class Stepper(ABC, Generic[Preparation]):
    def expect(self, entries: Sequence[Entry[Preparation]]) -> bool:
        """Get ready for these, new or restored. Return whether that changes what a step launches."""
        return False

    def start(self, entries: Sequence[Entry[Preparation]], geometry: Values) -> Values:
        """The first values of fields, beside the numbers, positions, cell and lattice in `geometry`.

        A field that is left out holds what the last tenant left, so a step must write it before reading it.
        """
        return {}

    def place(self) -> None:
        """Set the batch's geometry from the state, unless that geometry is itself the state."""

    @abstractmethod
    def advance(self) -> None:
        """Use the batch's results. End a slot, and so its group, by setting its status to DONE or a fault."""

    def rebind(self) -> None:
        """The evaluator has replaced its neighbour lists with wider ones."""


class Members(NamedTuple, Generic[Preparation]):
    """Structures, and where each is in the batch. A group's members follow one another."""

    entries: list[Entry[Preparation]]
    slots: list[int]
    rows: list[slice]


class Ended(Generic[Preparation]):
    """The structures that are DONE after one step. `extras` are an outside model's other results, by slot."""

    def __init__(
        self,
        members: Members[Preparation],
        values: Values,
        extras: Mapping[int, Mapping[str, object]],
        provenance: Provenance,
    ) -> None:
        self.entries, self.slots, self.rows = members
        self.values = values  # of the whole batch: RESULT_FIELDS, and those that the method has `reported`
        self.provenance = provenance
        self._extras = extras

    def by_slot(self, name: str) -> np.ndarray:
        return self.values[name][self.slots]

    def structures(self, statuses: Sequence[str]) -> list[Atoms]:
        """Each at its last geometry, with its energy, forces and stress."""
        calls = self.by_slot("calls").tolist()
        strained = self.by_slot("strained").tolist()
        energies = self.by_slot("energy").tolist()
        cells = self.by_slot("cell")
        stress = stresses(cells, self.by_slot("virial"))
        positions = self.values["positions"]
        forces = self.values["forces"]
        made = []
        for n, (entry, rows) in enumerate(zip(self.entries, self.rows, strict=True)):
            labels = {
                "status": statuses[n],
                "force_calls": calls[n],
                "cell_relaxed": strained[n],
                **self.provenance,
            }
            numbers: dict[str, object] = {
                "energy": energies[n],
                "forces": forces[rows].copy(),
                "stress": stress[n].copy(),
            }
            if self._extras:
                numbers |= self._extras[self.slots[n]]
            made.append(result(entry.atoms, labels, positions[rows], cells[n], numbers))
        return made

    def failure(self, n: int, reason: str) -> Atoms:
        calls = int(self.values["calls"][self.slots[n]])
        return failure(self.entries[n].atoms, reason, self.provenance, calls)


class Method(ABC, Generic[Preparation]):
    stage: ClassVar[str]  # the name of its steps' time, in a job's table
    reported: tuple[str, ...] = ()  # the fields that `results` reads, beside RESULT_FIELDS
    most_calls: float = math.inf  # of one structure
    needs_stress = False  # of a fixed cell too, which an outside model is otherwise spared
    uses_symmetry = False  # atoms that are equal to within the model's rounding may get equal forces
    bytes_per_atom = 0  # at most
    bytes_per_edge = 0

    def stored(self) -> Mapping[str, object]:
        """Its settings, as results and journals record them."""
        return {}

    def explain(self, reason: str, entry: Entry[Preparation], values: Values) -> str:
        """Add the likely cause to a fault's reason. `entry` leads the group, which has these `values`."""
        return reason

    @abstractmethod
    def entry_maker(self, intake: Intake) -> EntryMaker[Preparation]:
        """Do what suits a whole block. The call that it returns may refuse a structure with InputError."""

    @abstractmethod
    def bind(self, context: Context) -> Stepper[Preparation]:
        """Declare and allocate all that a step needs."""

    @abstractmethod
    def results(self, ended: Ended[Preparation]) -> list[Atoms]: ...
