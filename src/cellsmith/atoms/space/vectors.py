"""The space that optimizers work in. A vector is [rows, 3] in float64, and each row belongs to one slot.

The atoms' rows come first, then three rows for each slot's cell. Sums over a slot run in a fixed order.
"""

from collections.abc import Iterator
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from cellsmith.core.kernels.launch import Array, Count, kernel
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.batch import Batch

GPU_LANES = 128  # of a kernel that gives a slot one program


class Rows(NamedTuple, Generic[Array, Count]):
    """Where each slot's rows lie, as kernels get it."""

    starts: Array
    sizes: Array
    atoms: Count  # the cells' rows start here


def items(k: Trace, rows: Rows[Pointer, Value], per_row: int = 3) -> Iterator[tuple[Value, Value]]:
    """In a kernel with a program for each slot, walk that slot's numbers, or with `per_row=1` its rows.

    It yields twice: for the atoms, and then for the cell.
    """
    yield from span(k, per_row * rows.starts[k.program], per_row * rows.sizes[k.program])
    yield from span(k, per_row * (rows.atoms + 3 * k.program), 3 * per_row)


def dot(k: Trace, a: Pointer, b: Pointer, rows: Rows[Pointer, Value], offset: Value | int = 0) -> Value:
    """In such a kernel, the slot's part of a[offset:] . b."""
    total = k.variable(0, a.dtype, wide=True)
    for item, exists in items(k, rows):
        total += a.load(item + offset, exists) * b.load(item, exists)
    return k.sum(total)


def longest(k: Trace, v: Pointer, rows: Rows[Pointer, Value], cell_factor: Number = 1) -> Value:
    """In such a kernel, the length of the slot's longest row."""
    square = k.variable(0, torch.float64, wide=True)
    for (row, exists), factor in zip(items(k, rows, per_row=1), (1, cell_factor), strict=True):
        square.set(k.maximum(square, sum((factor * v.load(3 * row + a, exists)) ** 2 for a in range(3))))
    return k.sqrt(k.max(square))


@kernel
def _dot(k: Trace, out: Pointer, a: Pointer, b: Pointer, rows: Rows[Pointer, Value]) -> None:
    out[k.program] = dot(k, a, b, rows)


@kernel
def _longest(k: Trace, out: Pointer, v: Pointer, rows: Rows[Pointer, Value]) -> None:
    out[k.program] = longest(k, v, rows)


@kernel
def _add(k: Trace, target: Pointer, v: Pointer, chosen: Pointer, rows: Rows[Pointer, Value]) -> None:
    with k.when(chosen[k.program]):
        for item, exists in items(k, rows):
            target.store(item, target.load(item, exists) + v.load(item, exists), exists)


class Vectors:
    def __init__(self, batch: Batch) -> None:
        self.batch, self.slots = batch, batch.slots
        self.rows = Rows(batch.start, batch.size, batch.atoms)
        self.lanes = GPU_LANES if batch.device.triton else None
        cells = torch.arange(3 * batch.slots, device=batch.device.where) // 3
        self.owner = torch.cat([batch.slot, cells])
        batch.slot = self.owner[: batch.atoms]

    def launch(self, each_slot: kernel, *args: Any, **constants: Any) -> None:
        """Run a kernel that has a program for each slot, and takes the rows last."""
        each_slot(self.slots, *args, self.rows, lanes=self.lanes, **constants)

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

    def add(self, target: Tensor, v: Tensor, chosen: Tensor) -> None:
        """In the chosen slots only."""
        self.launch(_add, target, v, chosen)

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        out = self.numbers()
        self.launch(_dot, out, a, b)
        return out

    def longest(self, v: Tensor) -> Tensor:
        """The length of each slot's longest row."""
        out = self.numbers()
        self.launch(_longest, out, v)
        return out


def assign(target: Tensor, where: Tensor, value: Tensor) -> None:
    torch.where(where, value, target, out=target)
