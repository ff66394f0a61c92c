"""The space that optimizers work in. A vector is [rows, 3] in float64, and each row belongs to one slot.

The atoms' rows come first, then three rows for each slot's cell. Sums over a slot run in a fixed order.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cellsmith.core.kernel import kernel
from cellsmith.core.trace import Pointer, Trace, Value
from cellsmith.potentials.batch import Batch, span


def items(
    k: Trace, starts: Pointer, sizes: Pointer, atoms: Value, per_row: int = 3
) -> Iterator[tuple[Value, Value]]:
    """In a kernel with a program for each slot, walk that slot's numbers, or with `per_row=1` its rows."""
    yield from span(k, per_row * starts[k.program], per_row * sizes[k.program])
    yield from span(k, per_row * (atoms + 3 * k.program), 3 * per_row)


def dot(k: Trace, a: Pointer, b: Pointer, layout: tuple, offset: Value | int = 0) -> Value:
    """In such a kernel, the slot's part of a[offset:] . b."""
    total = k.variable(0, a.dtype, wide=True)
    for item, exists in items(k, *layout):
        total += a.load(item + offset, exists) * b.load(item, exists)
    return k.sum(total)


@kernel
def _dot(k: Trace, out: Pointer, a: Pointer, b: Pointer, *layout: Any) -> None:
    out[k.program] = dot(k, a, b, layout)


@kernel
def _longest(k: Trace, out: Pointer, v: Pointer, starts: Pointer, sizes: Pointer, atoms: Value) -> None:
    longest = k.variable(0, torch.float64, wide=True)
    for row, exists in items(k, starts, sizes, atoms, per_row=1):
        longest.set(k.maximum(longest, sum(v.load(3 * row + a, exists) ** 2 for a in range(3))))
    out[k.program] = k.sqrt(k.max(longest))


class Vectors:
    def __init__(self, batch: Batch) -> None:
        self.batch, self.slots = batch, batch.slots
        self.layout = (batch.start, batch.size, batch.atoms)
        self.lanes = 128 if batch.device.triton else None  # of kernels that give a slot one program
        cells = torch.arange(3 * batch.slots, device=batch.device.where) // 3
        self.owner = torch.cat([batch.slot, cells])
        batch.slot = self.owner[: batch.atoms]

    def zeros(self, *copies: int) -> Tensor:
        return self.batch.device.zeros(*copies, len(self.owner), 3, dtype=torch.float64)

    def numbers(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """Zeros, for each slot."""
        return self.batch.device.zeros(self.slots, *shape, dtype=dtype)

    def atoms(self, v: Tensor) -> Tensor:
        return v[: self.batch.atoms]

    def cells(self, v: Tensor) -> Tensor:
        return v[self.batch.atoms :].view(-1, 3, 3)

    def join(self, atoms: Tensor, cells: Tensor) -> Tensor:
        return torch.cat([atoms, cells.view(-1, 3)])

    def spread(self, numbers: Tensor) -> Tensor:
        """Each slot's number on its rows, as a column."""
        return numbers.index_select(0, self.owner)[:, None]

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        _dot(self.slots, out := self.numbers(), a, b, *self.layout, lanes=self.lanes)
        return out

    def longest(self, v: Tensor) -> Tensor:
        """The length of each slot's longest row."""
        _longest(self.slots, out := self.numbers(), v, *self.layout, lanes=self.lanes)
        return out


def assign(target: Tensor, where: Tensor, value: Tensor) -> None:
    torch.where(where, value, target, out=target)
