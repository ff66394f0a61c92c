"""Structures on their way in: checked and prepared on the host, a block at a time.

NumPy's cost is nearly all in its calls, so what every structure needs is done for the whole block at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols, covalent_radii

from cellsmith.atoms.driver.results import volumes
from cellsmith.atoms.relax.settings import SINGLE_POINT, Settings
from cellsmith.atoms.space.constraints import Constraints, read_constraints, symmetrized
from cellsmith.atoms.space.freedom import Freedom, cell_freedom
from cellsmith.atoms.space.vacuum import surely_bulk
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
MOST_QUICK_ATOMS = 200  # the quick test for bulk crystals passes few larger cells
MANY = 100  # structures, which between them need most of the tables for their elements
SPHERES = sphere(1.0) * covalent_radii**3


@dataclass(slots=True)
class Entry:
    key: Any  # the caller's
    atoms: Atoms  # as it came in
    start: Atoms  # the same, or snapped to its symmetry
    size: int
    lattice: np.ndarray
    edges: float  # for each atom, from the mean density
    filled: float  # the volume of its covalent spheres; zero unless it is periodic in three directions
    constraints: Constraints | None
    freedom: Freedom
    width: int = 0  # the edges that one of its atoms is known to need, where memory was short for them
    alone: bool = False  # memory was short, so it gets a batch to itself
    frames: list[tuple] = field(default_factory=list)


class Refusal(NamedTuple):
    key: Any
    atoms: Atoms
    reason: str


def _refusal(key: Any, atoms: Atoms, error: Exception) -> Refusal:
    reason = str(error) if isinstance(error, InputError) else "there is not enough memory to prepare it"
    return Refusal(key, atoms, reason)


class _Measures(NamedTuple):
    lattice: np.ndarray
    volume: float  # of the lattice
    filled: float
    surely_bulk: bool


def _measure(structures: Sequence[Atoms], potential: Potential, settings: Settings) -> list[_Measures]:
    """Raise InputError if any of the structures cannot run. For a single one, it gives the reason."""
    each_numbers = [atoms.arrays["numbers"] for atoms in structures]
    sizes = np.array([len(numbers) for numbers in each_numbers])
    if not 0 < sizes.min() <= sizes.max() <= MOST_ATOMS:
        raise InputError(f"it has {sizes.max():,} atoms, and from 1 to {MOST_ATOMS:,} can be run")
    numbers = np.concatenate(each_numbers)
    positions = np.concatenate([atoms.arrays["positions"] for atoms in structures])
    lattices = np.array([atoms.cell.array for atoms in structures])
    if not (np.abs(positions).max() < FARTHEST and np.abs(lattices).max() < FARTHEST):
        raise InputError(f"its positions or cell are not finite, or pass {FARTHEST:,.0f} A")
    if not 0 <= numbers.min() <= numbers.max() < len(chemical_symbols):
        raise InputError("it has an atomic number that belongs to no element")
    for some in [numbers] if len(structures) >= MANY else each_numbers:
        potential.admit(some)

    periodic = np.array([atoms.pbc for atoms in structures]).all(axis=1)
    volume = volumes(lattices)
    square = volume**2 > SKEWED * (lattices * lattices).sum(axis=2).prod(axis=1)
    for n in np.flatnonzero(~(periodic & square)).tolist():
        lattices[n] = search_lattice(lattices[n], structures[n].pbc)
        volume[n] = volumes(lattices[n])
    filled = np.where(periodic, np.add.reduceat(SPHERES[numbers], sizes.cumsum() - sizes), 0.0)
    bulk = np.zeros(len(structures), bool)
    small = periodic & (sizes <= MOST_QUICK_ATOMS)
    if settings.cell == "auto" and small.any():
        rows = np.repeat(small, sizes)
        packings = (filled / volume)[small]
        bulk[small] = surely_bulk(positions[rows], numbers[rows], sizes[small], lattices[small], packings)
    return list(map(_Measures, lattices, volume.tolist(), filled.tolist(), bulk.tolist()))


def _entry(key: Any, atoms: Atoms, measures: _Measures, potential: Potential, settings: Settings) -> Entry:
    start = atoms
    if settings.keep_symmetry:
        start = symmetrized(atoms)
        (measures,) = _measure([start], potential, settings)
    size = len(atoms)
    density = size / measures.volume
    edges = sphere(potential.cutoffs[-1]) * density
    if edges > MOST_NEIGHBOURS and density < DENSEST:
        raise InputError(too_many_neighbours(potential.cutoffs[-1]))
    constraints = None
    if start.constraints and settings is not SINGLE_POINT:
        constraints = read_constraints(start, settings)
    freedom = cell_freedom(start, measures.lattice, constraints, measures.surely_bulk, settings)
    return Entry(key, atoms, start, size, measures.lattice, edges, measures.filled, constraints, freedom)


def prepare(
    block: Sequence[tuple[Any, Atoms]], potential: Potential, settings: Settings
) -> list[Entry | Refusal]:
    """In order. A block that holds a structure that cannot run is halved until that one is alone."""
    try:
        measured = _measure([atoms for _, atoms in block], potential, settings)
    except (InputError, MemoryError, torch.OutOfMemoryError) as error:
        if len(block) == 1:
            return [_refusal(*block[0], error)]
        half = len(block) // 2
        return prepare(block[:half], potential, settings) + prepare(block[half:], potential, settings)
    prepared: list[Entry | Refusal] = []
    for (key, atoms), measures in zip(block, measured, strict=True):
        try:
            prepared.append(_entry(key, atoms, measures, potential, settings))
        except (InputError, MemoryError, torch.OutOfMemoryError) as error:
            prepared.append(_refusal(key, atoms, error))
    return prepared
