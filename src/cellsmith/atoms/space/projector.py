"""The atoms' constraints on the device. `constraints` has their form, and makes them on the host."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from cellsmith.atoms.driver.state import State, Values
from cellsmith.atoms.space.constraints import Constraints, unconstrained
from cellsmith.potentials.batch import Batch

FIELDS = ("free", "basis", "to_orbit", "shifts", "shares", "in_cell")  # of Constraints, and of the state


def _product(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Not bmm, whose rounding depends on the size of the batch."""
    return (matrices * vectors[:, None, :]).sum(-1)


class Projector:
    """Until it `is_needed`, every atom is free, and a step skips this arithmetic."""

    def __init__(self, batch: Batch, state: State) -> None:
        self._batch = batch
        self.is_needed = False
        self.free = state.by_atom("free", 3, 3)
        self._basis = state.by_atom("basis", 3, 3)
        for projectors in (self.free, self._basis):
            projectors.diagonal(dim1=1, dim2=2).fill_(1)
        self._to_orbit = state.by_atom("to_orbit", dtype=torch.int64)
        self._shifts = state.by_atom("shifts", 3, 3)
        self._shares = state.by_atom("shares", 3, 3)
        self.in_cell = state.by_atom("in_cell", 1, dtype=torch.bool)
        self._rows = torch.arange(batch.atoms, device=batch.device.where)

    def expect(self, each: Iterable[Constraints | None]) -> bool:
        """Return whether these are the batch's first constraints."""
        if self.is_needed:
            return False
        self.is_needed = any(constraints is not None for constraints in each)
        return self.is_needed

    def start(self, each: Sequence[Constraints | None], sizes: Sequence[int]) -> Values:
        if not self.is_needed:
            return {}
        held = [constraints or unconstrained(size) for constraints, size in zip(each, sizes, strict=True)]
        return {name: np.concatenate([getattr(own, name) for own in held]) for name in FIELDS}

    def of_moves(self, v: Tensor) -> Tensor:
        """The centre of mass is held by shifting the free atoms."""
        allowed = self._symmetric(v)
        drift = self._total(_product(self._shares, allowed))
        return allowed - _product(self._shifts, drift)

    def of_forces(self, v: Tensor) -> Tensor:
        """The transpose of `of_moves`."""
        net = self._total(_product(self._shifts, v))
        return self._symmetric(v - _product(self._shares.mT, net))

    def _symmetric(self, v: Tensor) -> Tensor:
        orbit = self._rows + self._to_orbit
        in_use = (self._batch.slot > 0)[:, None]
        terms = torch.where(in_use, _product(self._basis.mT, v), 0.0)
        sums = torch.zeros_like(v).index_add_(0, orbit, terms)
        return _product(self._basis, sums[orbit])

    def _total(self, v: Tensor) -> Tensor:
        """Each atom gets its structure's sum."""
        batch = self._batch
        return batch.device.zeros(batch.slots, 3, dtype=v.dtype).index_add_(0, batch.slot, v)[batch.slot]
