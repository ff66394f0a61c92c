"""Structures on their way in: checked and measured on the host, a block at a time.

NumPy's cost is nearly all in its calls, so what every structure needs is done for the whole block at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols

from cellsmith.atoms.driver.results import volumes
from cellsmith.atoms.driver.state import Values
from cellsmith.core.errors import InputError
from cellsmith.potentials.neighbours import (
    DENSEST,
    FARTHEST,
    MOST_NEIGHBOURS,
    SKEWED,
    search_lattice,
    sphere,
    too_many_neighbours,
)
from cellsmith.potentials.potential import Potential

MOST_ATOMS = 5_000_000  # a sort key has 24 bits for the row
MANY = 100  # structures, which between them need most of the tables for their elements
OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)

Preparation = TypeVar("Preparation")  # what a method works out for a structure on the host


@dataclass(slots=True, eq=False)
class Entry(Generic[Preparation]):
    atoms: Atoms  # as it came in
    start: Atoms  # the same, unless the method starts from another geometry
    size: int
    lattice: np.ndarray
    edges: float  # for each atom, from the mean density
    preparation: Preparation


@dataclass(slots=True, eq=False)
class Group(Generic[Preparation]):
    """Structures that are admitted and handed back together."""

    key: int  # the caller's
    entries: list[Entry[Preparation]]
    size: int  # in atoms
    saved: Values | None = None  # the state that it goes on from
    width: int = 0  # the edges that one of its atoms is known to need, where memory was short for them
    alone: bool = False  # memory was short, so it gets a batch to itself


class Refusal(NamedTuple):
    reason: str


class Intake:
    """Measures a block of structures. Raises InputError if any cannot run, with the reason if it is alone."""

    def __init__(self, structures: Sequence[Atoms], potential: Potential) -> None:
        self.structures = structures
        self.potential = potential
        each_numbers = [atoms.arrays["numbers"] for atoms in structures]
        self.sizes = np.array([len(numbers) for numbers in each_numbers])
        if not 0 < self.sizes.min() <= self.sizes.max() <= MOST_ATOMS:
            raise InputError(f"it has {self.sizes.max():,} atoms, and from 1 to {MOST_ATOMS:,} can be run")
        self.numbers = np.concatenate(each_numbers)
        self.positions = np.concatenate([atoms.arrays["positions"] for atoms in structures])
        self.lattices = np.array([atoms.cell.array for atoms in structures])
        self._check_ranges()
        for numbers in [self.numbers] if len(structures) >= MANY else each_numbers:
            potential.admit(numbers)
        self.periodic = np.array([atoms.pbc for atoms in structures]).all(axis=1)  # in three directions
        self.volumes = volumes(self.lattices)
        self._straighten_lattices()
        self._edges = self._count_edges().tolist()

    def _check_ranges(self) -> None:
        if not (np.abs(self.positions).max() < FARTHEST and np.abs(self.lattices).max() < FARTHEST):
            raise InputError(f"its positions or cell are not finite, or pass {FARTHEST:,.0f} A")
        if not 0 <= self.numbers.min() <= self.numbers.max() < len(chemical_symbols):
            raise InputError("it has an atomic number that belongs to no element")

    def _straighten_lattices(self) -> None:
        """A cell that is skewed or has an open direction is not searched for neighbours as it is."""
        square = self.volumes**2 > SKEWED * (self.lattices * self.lattices).sum(axis=2).prod(axis=1)
        for n in np.flatnonzero(~(self.periodic & square)).tolist():
            self.lattices[n] = search_lattice(self.lattices[n], self.structures[n].pbc)
            self.volumes[n] = volumes(self.lattices[n])

    def _count_edges(self) -> np.ndarray:
        cutoff = self.potential.cutoffs[-1]
        densities = self.sizes / self.volumes
        edges = sphere(cutoff) * densities
        if ((edges > MOST_NEIGHBOURS) & (densities < DENSEST)).any():
            raise InputError(too_many_neighbours(cutoff))
        return edges

    def entry(self, n: int, preparation: Preparation) -> Entry[Preparation]:
        atoms = self.structures[n]
        return Entry(atoms, atoms, len(atoms), self.lattices[n], self._edges[n], preparation)


EntryMaker = Callable[[int], Entry[Preparation]]  # from a structure's place in its block


def _refusal(error: Exception) -> Refusal:
    return Refusal(
        str(error) if isinstance(error, InputError) else "there is not enough memory to prepare it"
    )


def prepare(
    structures: Sequence[Atoms], potential: Potential, maker_for: Callable[[Intake], EntryMaker[Preparation]]
) -> list[Entry[Preparation] | Refusal]:
    """In order. A block that holds a structure that cannot run is halved until that one is alone."""
    try:
        make_entry = maker_for(Intake(structures, potential))
    except (InputError, *OUT_OF_MEMORY) as error:
        if len(structures) == 1:
            return [_refusal(error)]
        half = len(structures) // 2
        first_half = prepare(structures[:half], potential, maker_for)
        return first_half + prepare(structures[half:], potential, maker_for)
    prepared: list[Entry[Preparation] | Refusal] = []
    for n in range(len(structures)):
        try:
            prepared.append(make_entry(n))
        except (InputError, *OUT_OF_MEMORY) as error:
            prepared.append(_refusal(error))
    return prepared
