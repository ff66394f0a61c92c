"""The simplest method: one force call, and nothing moves."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import torch
from ase import Atoms

from cellsmith.atoms.driver.entries import Entry, EntryMaker, Intake
from cellsmith.atoms.driver.method import LARGEST_NUMBER, Context, Ended, Method, Stepper
from cellsmith.atoms.driver.state import Values
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.trace import Pointer, Trace
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.batch import Status


class _Evaluated(NamedTuple, Generic[Array]):
    active: Array
    energy: Array
    forces: Array
    starts: Array
    sizes: Array


@kernel
def _finish(k: Trace, status: Pointer, evaluated: _Evaluated[Pointer]) -> None:
    slot = k.program
    with k.when(evaluated.active[slot]):
        squares = k.variable(0, torch.float64, wide=True)
        for item, exists in span(k, 3 * evaluated.starts[slot], 3 * evaluated.sizes[slot]):
            squares += evaluated.forces.load(item, exists) ** 2
        finite = abs(evaluated.energy[slot] + k.sum(squares)) < LARGEST_NUMBER
        status[slot] = k.where(finite, k.constant(Status.DONE, torch.int64), Status.NOT_FINITE)


class _SingleCall(Stepper[None]):
    def __init__(self, context: Context) -> None:
        self._batch = context.batch

    def start(self, entries: Sequence[Entry[None]], geometry: Values) -> Values:
        return {"positions": geometry["positions"] + 0.0}  # as from a relaxation, no result has a -0.0

    def advance(self) -> None:
        batch = self._batch
        evaluated = _Evaluated(batch.active, batch.energy, batch.forces, batch.start, batch.size)
        _finish(batch.slots, batch.status, evaluated)


class SinglePoint(Method[None]):
    """With `atom_energies`, results have each atom's share of the energy too."""

    stage = "batching"
    most_calls = 1
    needs_stress = True

    def __init__(self, atom_energies: bool = False, uses_symmetry: bool = True) -> None:
        self.uses_symmetry = uses_symmetry
        self.reported = ("energies",) if atom_energies else ()

    def entry_maker(self, intake: Intake) -> EntryMaker[None]:
        return lambda n: intake.entry(n, None)

    def bind(self, context: Context) -> Stepper[None]:
        return _SingleCall(context)

    def results(self, ended: Ended[None]) -> list[Atoms]:
        structures = ended.structures(["evaluated"] * len(ended.entries))
        for name in self.reported:
            for atoms, rows in zip(structures, ended.rows, strict=True):
                atoms.calc.results[name] = ended.values[name][rows].copy()
        return structures
