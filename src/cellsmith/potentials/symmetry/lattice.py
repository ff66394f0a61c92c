"""The point group of each slot's lattice: the integer matrices W that keep its metric.

Vectors are rows, so an operation takes fractions f to f W, and positions x to x R with R = B^-1 W B.
The basis B is reduced first. Then every entry of a W is -1, 0 or 1, so each of its rows is one of 27.
"""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, blocks, kernel
from cellsmith.core.kernels.matrices import array, load_matrix, scaled
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.potentials.batch import Batch
from cellsmith.potentials.symmetry.orbits import MOST_OPERATIONS

SHORT_VECTORS = 27
VECTOR_LANES = 32  # one for each of those
REDUCTIONS = 12  # four for each vector. The lattice of the neighbour search is already far from skewed
TIE_BREAK = 0.999  # in reducing a basis, so that a tie does not go back and forth
BOND = 4.0  # A
ENTRY_BITS = 3  # of a packed matrix. The product of two operations has entries from -3 to 3
ENTRY_OFFSET = 4


class PointGroups(NamedTuple, Generic[Array]):
    """Of each slot's lattice."""

    bases: Array  # [3, 3]
    counts: Array
    operations: Array  # [MOST_OPERATIONS], packed
    misfits: Array  # [MOST_OPERATIONS]: the A by which an operation strains a long bond


def pack(matrix: np.ndarray) -> Value:
    return matrices.dot(matrix.ravel() + ENTRY_OFFSET, [1 << ENTRY_BITS * place for place in range(9)])


def unpack(packed: Value) -> np.ndarray:
    fields = ((packed >> ENTRY_BITS * place) & (2**ENTRY_BITS - 1) for place in range(9))
    return array(field - ENTRY_OFFSET for field in fields).reshape(3, 3)


@kernel
def _reduce_bases(k: Trace, bases: Pointer, lattices: Pointer, searched: Pointer, slots: Value) -> None:
    """Shorten each vector in turn by the other two, their sum and their difference. A lane is a slot."""
    slot = k.program * k.lanes + k.lane
    exists = searched.load(slot, slot < slots)
    given = load_matrix(lattices, slot, exists)
    basis = array(k.variable(item, torch.float64, wide=True) for item in given.flat).reshape(3, 3)
    for _ in k.range(0, k.max(k.where(exists, REDUCTIONS, 0))):
        first, second, third = array(item.get() for item in basis.flat).reshape(3, 3)
        for by in (second, third, second + third, second - third):
            first = first - scaled(by, k.floor(TIE_BREAK * (first @ by) / (by @ by) + 0.5))
        for variable, item in zip(basis.flat, [*second, *third, *first], strict=True):
            variable.set(item)
    matrices.store(bases, slot, basis, exists)


def _short_vector(number: Value) -> np.ndarray:
    return array(number // 3**axis % 3 - 1 for axis in range(3))


@kernel
def _list_operations(
    k: Trace, groups: PointGroups[Pointer], searched: Pointer, tolerance: Value, *, mirrors: bool
) -> None:
    """A program is a slot. Loops choose the first two rows of a W, and the lanes try every third."""
    slot = k.program

    def misfit(rows: list[np.ndarray]) -> Value:
        """Of the last of the first rows of a W, against itself and those before it."""
        last = len(rows) - 1
        worst: Number = 0.0
        for n, row in enumerate(rows):
            change = (row @ basis) @ (rows[last] @ basis) - basis[n] @ basis[last]
            worst = k.maximum(worst, abs(change) * (0.5 * BOND / (lengths[n] * lengths[last])))
        assert isinstance(worst, Value)
        return worst

    def next_rows(*before: np.ndarray) -> Iterator[tuple[np.ndarray, Value]]:
        for number in k.range(0, SHORT_VECTORS):
            row = _short_vector(number)
            own = misfit([*before, row])
            with k.when(own < tolerance):
                yield row, own

    with k.when(searched[slot]):
        basis = load_matrix(groups.bases, slot)
        lengths = [k.sqrt(vector @ vector) for vector in basis]
        count = k.variable(0, torch.int64)
        third = _short_vector(k.lane)
        for first, first_misfit in next_rows():
            for second, second_misfit in next_rows(first):
                operation = array([first, second, third])
                worst = k.maximum(k.maximum(first_misfit, second_misfit), misfit([first, second, third]))
                keep = (k.lane < SHORT_VECTORS) & (worst < tolerance)
                if not mirrors:
                    keep &= matrices.determinant(operation) > 0
                found = k.sum(keep.to(torch.int32))
                with k.when((found > 0) & (count + found <= MOST_OPERATIONS)):
                    k.compress(groups.operations, slot * MOST_OPERATIONS + count, pack(operation), keep)
                    k.compress(groups.misfits, slot * MOST_OPERATIONS + count, worst, keep)
                    count += found
        groups.counts[slot] = count


class LatticeSearch:
    """A call fills `groups` in the `searched` slots. Without `mirrors`, it lists only rotations."""

    def __init__(self, batch: Batch, searched: Tensor, tolerance: float, mirrors: bool) -> None:
        zeros = batch.device.zeros
        slots = batch.slots
        self.groups = PointGroups(
            bases=zeros(slots, 3, 3, dtype=torch.float64),
            counts=zeros(slots, dtype=torch.int64),
            operations=zeros(slots, MOST_OPERATIONS, dtype=torch.int32),
            misfits=zeros(slots, MOST_OPERATIONS, dtype=torch.float32),
        )
        programs = blocks(slots, batch.device.lanes)
        bases = self.groups.bases
        self._reduce = _reduce_bases.bind(programs, bases, batch.lattice, searched, slots, threaded=None)
        self._list = _list_operations.bind(
            slots, self.groups, searched, tolerance, mirrors=mirrors, lanes=VECTOR_LANES, threaded=None
        )

    def __call__(self) -> None:
        self._reduce()
        self._list()
