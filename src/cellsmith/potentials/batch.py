"""Structures on the device, as a potential sees them. Lengths are in A and energies in eV.

A batch has a fixed number of atom rows and of slots. A slot holds one structure, whose atoms are consecutive
rows. Row and slot numbers never enter a result, so a structure does not depend on its batch-mates.
"""

from enum import IntEnum
from typing import Generic, NamedTuple

import torch
from ase import Atoms
from torch import Tensor

from cellsmith.core.device import Device
from cellsmith.core.kernels.launch import Array, blocks
from cellsmith.potentials.symmetry.orbits import Orbits

TILE = 12  # atoms that share one pass over a weight matrix; rows come in whole tiles
CLOSEST = 0.4  # A. Closer atoms overlap: H2 has 0.74, and no model is trained there
COINCIDENT = 0.05  # A. Closer atoms are one atom that was listed twice, and are never parted


class Status(IntEnum):
    """Those after DONE are faults. How a structure came to be done is for its method to say."""

    EMPTY = 0
    RUNNING = 1
    DONE = 2
    OVERLAP = 3
    COLLAPSED = 4
    EXPLODED = 5
    NOT_FINITE = 6
    REFUSED = 7  # by an outside model, which left its reason in `Batch.reasons`


class Membership(NamedTuple, Generic[Array]):
    """Which rows belong to which slot, and what each slot is doing."""

    slot: Array  # of each row
    start: Array
    size: Array
    status: Array
    active: Array


class Observables(NamedTuple, Generic[Array]):
    """What the terms of a potential add to."""

    energy: Array
    energies: Array
    forces: Array
    virial: Array


class OutsideResults(NamedTuple):
    """What an outside model gave for one structure."""

    energy: float
    others: dict[str, object]  # by ASE's names, such as magmoms


class Batch:
    """Kernels are bound to these tensors, so they are filled in place and never replaced."""

    def __init__(self, device: Device, atoms: int, slots: int) -> None:
        self.device = device
        self.atoms = blocks(atoms, TILE) * TILE
        self.slots = slots + 1  # slot 0 stays empty, and owns the rows that are not in use

        def per_atom(dtype: torch.dtype, *shape: int) -> Tensor:
            return device.zeros(self.atoms, *shape, dtype=dtype)

        def per_slot(dtype: torch.dtype, *shape: int) -> Tensor:
            return device.zeros(self.slots, *shape, dtype=dtype)

        self.slot = per_atom(torch.int64)
        self.numbers = per_atom(torch.int64)
        self.positions = per_atom(torch.float64, 3)
        self.start = per_slot(torch.int64)
        self.size = per_slot(torch.int64)
        self.cell = per_slot(torch.float64, 3, 3)
        self.lattice = per_slot(torch.float64, 3, 3)  # from `search_lattice`, strained with the cell
        self.strained = per_slot(torch.bool)  # the cell may move
        self.status = per_slot(torch.int64)
        self.active = per_slot(torch.bool)  # running, and its neighbours fit this step
        self.opening = per_slot(torch.bool)  # it is being opened up, so atoms may overlap
        self.ghostly = per_slot(torch.bool)  # its atoms may pass through each other, as an ideal gas's do
        # An evaluation writes these for active slots, and leaves the others as they are.
        self.energy = per_slot(torch.float64)
        self.energies = per_atom(torch.float64)  # each atom's share of the terms that are on the device
        self.forces = per_atom(torch.float64, 3)
        self.virial = per_slot(torch.float64, 3, 3)  # dE/dstrain = stress x volume
        # On the host, for outside models.
        self.sources: dict[int, Atoms] = {}
        self.reasons: dict[int, str] = {}
        self.outside_results: dict[tuple[int, object], OutsideResults] = {}  # by slot and term
        self.reports_stress = True  # false where stress is wanted only to move a cell
        self.uses_symmetry = False  # a term may take atoms as equal that differ by no more than its rounding
        self.orbits: dict[object, Orbits[Tensor]] = {}  # what each such term found in the last evaluation

    @property
    def members(self) -> Membership[Tensor]:
        return Membership(self.slot, self.start, self.size, self.status, self.active)

    @property
    def observables(self) -> Observables[Tensor]:
        return Observables(self.energy, self.energies, self.forces, self.virial)
