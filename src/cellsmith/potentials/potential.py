"""What gives a batch its energy, forces and virial: one term, or a sum of terms."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.potentials.batch import Batch
from cellsmith.potentials.neighbours import Neighbours

BOND_REACH = 4.0  # A. A list this long holds the nearest neighbours in all but the loosest solids
BOND_CUTOFF = 5.0  # A, of a list that is kept only to find overlaps and bonds, as in most learned models

Description = dict[str, object]  # plain data, which JSON can hold


class ListKind(NamedTuple):
    """Terms that ask for the same kind share one neighbour list."""

    cutoff: float
    dtype: torch.dtype


class Potential(ABC):
    name: str
    device: Device
    on_device = True  # false where a call makes the host wait, so that a step cannot be a graph
    batched = True  # false where it computes one structure at a time
    learned = False  # then it has spurious minima at very short distances

    @property
    @abstractmethod
    def terms(self) -> tuple["Term", ...]: ...

    @property
    def precision(self) -> str | None:
        """Of the model's own arithmetic. None where that is not known."""
        return self.device.precision

    @property
    def lists(self) -> list[ListKind]:
        """Those that an evaluator keeps, shortest first. Terms that ask for none still need one for bonds."""
        asked = [term.list_kind for term in self.terms]
        kinds = [kind for kind in dict.fromkeys(asked) if kind is not None]
        if None in asked and all(kind.cutoff < BOND_REACH for kind in kinds):
            kinds.append(ListKind(BOND_CUTOFF, self.device.dtype))
        return sorted(kinds, key=lambda kind: (kind.cutoff, kind.dtype.itemsize))

    @property
    def cutoffs(self) -> list[float]:
        return [kind.cutoff for kind in self.lists]

    def admit(self, numbers: np.ndarray) -> None:  # noqa: B027
        """Get ready for a structure with these atomic numbers, or raise InputError."""

    @abstractmethod
    def on_cpu(self) -> "Potential":
        """The same potential there."""

    def without_symmetry(self) -> "Potential":
        """The same potential, which computes every atom also where symmetry makes some equal."""
        return self

    def describe(self) -> Description:
        """What identifies the model in a stored result."""
        return {"model": self.name}


class Term(Potential):
    """A potential that is no sum of others."""

    cutoff: float | None = None  # of the neighbour list that it asks for
    is_dispersion = False  # a correction, which no other term of its sum may include
    bytes_per_atom = 0
    bytes_per_edge = 0  # of the list that it is bound to

    @property
    def terms(self) -> tuple["Term", ...]:
        return (self,)

    @property
    def list_kind(self) -> ListKind | None:
        return None if self.cutoff is None else ListKind(self.cutoff, self.device.dtype)

    @abstractmethod
    def on_cpu(self) -> "Term": ...

    @abstractmethod
    def bind(self, batch: Batch, neighbours: Neighbours) -> Callable[[], None]:
        """Allocate what a call needs, and return the call. It ADDS to the observables of active slots.

        `neighbours` is up to date at each call. A term that asks for no list gets that of the bonds.
        """
