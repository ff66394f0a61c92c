"""All that a structure carries from one step to the next, as named tensors, by atom or by slot.

Whatever is declared here is admitted, downloaded, suspended and restored by name. A field may hold no row or
slot number, since a structure is restored to another place.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.loop import Download
from cellsmith.potentials.batch import Batch

Values = Mapping[str, np.ndarray]  # of fields, on the host


class _Field(NamedTuple):
    tensor: Tensor  # its first axis runs over the atoms' rows, or over the slots
    by_atom: bool


class State:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._fields: dict[str, _Field] = {}

    def by_atom(self, name: str, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """A new field of zeros."""
        tensor = self._batch.device.zeros(self._batch.atoms, *shape, dtype=dtype)
        self.declare(name, tensor, by_atom=True)
        return tensor

    def by_slot(self, name: str, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """A new field of zeros."""
        tensor = self._batch.device.zeros(self._batch.slots, *shape, dtype=dtype)
        self.declare(name, tensor, by_atom=False)
        return tensor

    def declare(self, name: str, tensor: Tensor, *, by_atom: bool) -> None:
        """Make a field of a tensor that exists, or of a view of one."""
        if name in self._fields:
            raise ValueError(f"the field {name} is declared twice")
        self._fields[name] = _Field(tensor, by_atom)

    @property
    def names(self) -> list[str]:
        return list(self._fields)

    def tensors(self, names: Iterable[str]) -> list[Tensor]:
        return [self._fields[name].tensor for name in names]

    def download(self, names: Iterable[str]) -> Download:
        return Download(*self.tensors(names))

    def upload(self, values: Values, slots: np.ndarray, rows: np.ndarray) -> None:
        """Set fields in these slots and rows. The host does not wait."""
        to_device = self._batch.device.tensor
        slot_index = to_device(slots, torch.int64)
        row_index = to_device(rows, torch.int64)
        for name, array in values.items():
            tensor, by_atom = self._fields[name]
            tensor.index_copy_(0, row_index if by_atom else slot_index, to_device(array, tensor.dtype))

    def part(self, values: Values, slots: slice, rows: slice) -> Values:
        """A copy of these slots and rows of the whole batch's values."""
        return {
            name: array[rows if self._fields[name].by_atom else slots].copy()
            for name, array in values.items()
        }
