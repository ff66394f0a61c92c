"""Structures on the device, as a potential sees them. Lengths are in A and energies in eV.

A batch has a fixed number of atom rows and of slots. A slot holds one structure, whose atoms are consecutive
rows. Row and slot numbers never enter a result, so a structure does not depend on its batch-mates.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.core.kernels.launch import blocks
from cellsmith.core.kernels.trace import Number, Trace, Value

if TYPE_CHECKING:
    from ase import Atoms

    from cellsmith.potentials.neighbours import Neighbours

TILE = 12  # atoms that share one pass over a weight matrix; rows come in whole tiles
CLOSEST = 0.4  # A. Closer atoms overlap: H2 has 0.74, and no model is trained there
COINCIDENT = 0.05  # A. Closer atoms are one atom that was listed twice, and are never parted


class Status(IntEnum):
    EMPTY = 0
    RUNNING = 1
    CONVERGED = 2
    STEP_LIMIT = 3
    OVERLAP = 4
    COLLAPSED = 5
    EXPLODED = 6
    NOT_FINITE = 7
    REFUSED = 8  # by an outside model, which left its reason in `Batch.reasons`
    ISOLATED = 9  # its cell is free, and it came to rest with an atom that has no neighbour


class Batch:
    def __init__(self, device: Device, atoms: int, slots: int) -> None:
        self.device, self.atoms, self.slots = device, blocks(atoms, TILE) * TILE, slots + 1
        atoms, slots = self.atoms, self.slots  # slot 0 stays empty, and owns the rows that are not in use
        f64, i64 = torch.float64, torch.int64
        self.slot = device.zeros(atoms, dtype=i64)
        self.numbers = device.zeros(atoms, dtype=i64)
        self.positions = device.zeros(atoms, 3, dtype=f64)
        self.start = device.zeros(slots, dtype=i64)
        self.size = device.zeros(slots, dtype=i64)
        self.cell = device.zeros(slots, 3, 3, dtype=f64)
        self.lattice = device.zeros(slots, 3, 3, dtype=f64)  # from `search_lattice`, strained with the cell
        self.strained = device.zeros(slots, dtype=torch.bool)  # the cell may move
        self.status = device.zeros(slots, dtype=i64)
        self.active = device.zeros(slots, dtype=torch.bool)  # running, and its neighbours fit this step
        self.opening = device.zeros(slots, dtype=torch.bool)  # it is being opened up, so atoms may overlap
        # A potential writes these for active slots, and leaves the others as they are.
        self.energy = device.zeros(slots, dtype=f64)
        self.energies = device.zeros(atoms, dtype=f64)  # each atom's share, where the potential has one
        self.forces = device.zeros(atoms, 3, dtype=f64)
        self.virial = device.zeros(slots, 3, 3, dtype=f64)  # dE/dstrain = stress x volume
        # On the host, for outside models.
        self.sources: dict[int, Atoms] = {}
        self.reasons: dict[int, str] = {}
        self.extras: dict[int, dict[str, Any]] = {}  # their other results, such as magnetic moments
        self.reports_stress = True  # false where stress is wanted only to move a cell


def span(k: Trace, start: Number, count: Number) -> Iterator[tuple[Value, Value]]:
    """In a kernel, walk `count` items from `start` a lane each. Yield their index, and which lanes exist."""
    for first in k.range(0, count, k.lanes):
        yield first + start + k.lane, k.lane < k.convert(count - first, torch.int32, False)


class Potential(ABC):
    """Energy, forces and virial of a batch."""

    name: str
    device: Device
    cutoff: float
    on_device = True  # false where a call makes the host wait, so that a step cannot be a graph
    learned = False  # then it has holes at very short distances
    bytes_per_atom = 0
    bytes_per_edge = 0

    def admit(self, numbers: np.ndarray) -> None:  # noqa: B027
        """Get ready for a structure with these atomic numbers, or raise InputError."""

    @abstractmethod
    def bind(self, batch: Batch, neighbours: "Neighbours") -> Callable[[], None]:
        """Allocate what a call needs, and return the call. It runs after `neighbours.update`."""

    def on_cpu(self) -> "Potential":
        """The same potential there. One that cellsmith placed on a GPU by itself must have this."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """What identifies the model in a stored result."""
        return {"model": self.name}
