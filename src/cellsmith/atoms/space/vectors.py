"""The space that optimizers work in. A vector is [rows, 3] in float64, and each row belongs to one group.

The atoms' rows come first, then three rows for each slot's cell. A group's scalars are kept at its leader's
slot, so an optimizer moves a whole band as it moves one crystal. Sums over a group run in a fixed order.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from cellsmith.atoms.driver.groups import CELL_ROWS
from cellsmith.atoms.driver.method import Context
from cellsmith.core.kernels.launch import Array, Count, kernel
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.core.kernels.walks import span

GPU_LANES = 128  # of a kernel that gives a group one program


class Rows(NamedTuple, Generic[Array, Count]):
    """Where each group's rows lie, as kernels get it. A slot that leads no group has none."""

    starts: Array
    sizes: Array  # in atoms
    members: Array
    atoms: Count  # the cells' rows start here


def items(k: Trace, rows: Rows[Pointer, Value], per_row: int = 3) -> Iterator[tuple[Value, Value]]:
    """In a kernel with a program for each slot, walk its group's numbers, or with `per_row=1` its rows.

    It yields twice: for the atoms, and then for the cells.
    """
    yield from span(k, per_row * rows.starts[k.program], per_row * rows.sizes[k.program])
    first_cell_row = rows.atoms + CELL_ROWS * k.program
    yield from span(k, per_row * first_cell_row, per_row * CELL_ROWS * rows.members[k.program])


def dot(
    k: Trace,
    a: Pointer,
    b: Pointer,
    rows: Rows[Pointer, Value],
    into_a: Value | int = 0,
    into_b: Value | int = 0,
) -> Value:
    """In such a kernel, the group's part of a[into_a:] . b[into_b:]."""
    total = k.variable(0, a.dtype, wide=True)
    for item, exists in items(k, rows):
        total += a.load(item + into_a, exists) * b.load(item + into_b, exists)
    return k.sum(total)


def longest(k: Trace, v: Pointer, rows: Rows[Pointer, Value], cell_factor: Number = 1) -> Value:
    """In such a kernel, the length of the group's longest row."""
    largest = k.variable(0, torch.float64, wide=True)
    factors: tuple[Number, Number] = (1, cell_factor)
    for (row, exists), factor in zip(items(k, rows, per_row=1), factors, strict=True):
        square = sum((factor * v.load(3 * row + axis, exists)) ** 2 for axis in range(3))
        largest.set(k.maximum(largest, square))
    return k.sqrt(k.max(largest))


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
    def __init__(self, context: Context) -> None:
        self.batch = context.batch
        self.state = context.state
        groups = context.groups
        self._rows = Rows(self.batch.start, groups.atoms, groups.members, self.batch.atoms)
        self._row_leaders = groups.row_leaders
        self._lanes = GPU_LANES if self.batch.device.triton else None

    def launch(
        self, each_group: kernel, *args: Tensor | tuple[object, ...] | float, **constants: Hashable
    ) -> None:
        """Run a kernel that has a program for each slot, and takes the rows last."""
        each_group(self.batch.slots, *args, self._rows, lanes=self._lanes, **constants)

    def bind_longest(self, out: Tensor, v: Tensor) -> Callable[[], None]:
        """As `longest`, but cheaper to repeat."""
        return _longest.bind(self.batch.slots, out, v, self._rows, lanes=self._lanes, threaded=None)

    def zeros(self, *copies: int) -> Tensor:
        """A vector that is no part of the state, for use within one step."""
        return self.batch.device.zeros(*copies, len(self._row_leaders), 3, dtype=torch.float64)

    def declare(self, name: str, *copies: int) -> Tensor:
        """A vector that is part of the state: as `name` by atom, and as `name.cell` by slot."""
        vector = self.zeros(*copies)
        by_row = vector.movedim(-2, 0)
        atoms = self.batch.atoms
        self.state.declare(name, by_row[:atoms], by_atom=True)
        self.state.declare(f"{name}.cell", by_row[atoms:].unflatten(0, (-1, CELL_ROWS)), by_atom=False)
        return vector

    def scalars(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """Zeros for each slot, which are no part of the state."""
        return self.batch.device.zeros(self.batch.slots, *shape, dtype=dtype)

    def atoms(self, v: Tensor) -> Tensor:
        return v[: self.batch.atoms]

    def cells(self, v: Tensor) -> Tensor:
        return v[self.batch.atoms :].view(-1, CELL_ROWS, 3)

    def join(self, atoms: Tensor, cells: Tensor) -> Tensor:
        return torch.cat([atoms, cells.view(-1, 3)])

    def spread(self, scalars: Tensor) -> Tensor:
        """Each group's scalar on its rows, as a column."""
        return scalars.index_select(0, self._row_leaders)[:, None]

    def add(self, target: Tensor, v: Tensor, chosen: Tensor) -> None:
        """In the chosen groups only."""
        self.launch(_add, target, v, chosen)

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        out = self.scalars()
        self.launch(_dot, out, a, b)
        return out

    def longest(self, v: Tensor) -> Tensor:
        """The length of each group's longest row."""
        out = self.scalars()
        self.launch(_longest, out, v)
        return out


def assign(target: Tensor, where: Tensor, value: Tensor) -> None:
    torch.where(where, value, target, out=target)
