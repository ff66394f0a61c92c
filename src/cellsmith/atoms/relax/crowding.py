"""Opens up a crowded start before the optimizer follows its forces.

Far inside any distance that it was trained on, a learned potential has holes, and its forces lead into them.
So there geometry alone gives the first moves: a cell that is far too dense swells, and atoms that are far too
close part. Lengths are in units of the sum of two atoms' covalent radii.
"""

import math
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from cellsmith.atoms.relax.problem import Problem
from cellsmith.atoms.space.cell import Cells, own_slots, store_allowed
from cellsmith.atoms.space.vectors import Rows, items, longest
from cellsmith.core.kernels.launch import Array, blocks, kernel
from cellsmith.core.kernels.matrices import IDENTITY, scaled
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.batch import CLOSEST
from cellsmith.potentials.neighbours import Neighbours

# In 500 WBM crystals the shortest bond is 0.66 long, and the covalent spheres fill at most 1.56 volumes.
TOO_CLOSE, APART = 0.55, 0.85
STILL_CLOSE = 0.7  # once a start has proved crowded, shorter bonds are parted too: holes reach to 0.62
TOO_DENSE, ROOMY = 1.7, 0.8
TOO_STEEP, SQUEEZED = 10.0, 0.6  # above this residual in eV/A, that packing is too dense; silicon has 0.29
LEAST_APART = 1.1 * CLOSEST  # A
LEAST_SWELLING = 0.15  # of a length, in one move
MOST_MOVES = 10
LEAST_MOVE = 1e-6  # A. A shorter one is rounding


@kernel
def _part(
    k: Trace,
    moves: Pointer,
    counts: Pointer,
    index: Pointer,
    vectors: Pointer,
    radii: Pointer,
    slot: Pointer,
    parting: Pointer,
    dense: Pointer,
    calls: Pointer,
    width: Value,
) -> None:
    """In a cell that is too dense, only atoms that overlap are parted."""
    atom = k.program
    with k.when(parting[slot[atom]]):
        limit = k.where(calls[slot[atom]] == 1, k.constant(TOO_CLOSE, moves.dtype), STILL_CLOSE)
        move = [k.variable(0, moves.dtype, wide=True) for _ in range(3)]
        for edge, exists in span(k, atom * width, counts[atom]):
            bond = [vectors.load(edge + (2 * atom + a) * width, exists) for a in range(3)]
            length = k.sqrt(bond[0] ** 2 + bond[1] ** 2 + bond[2] ** 2)
            unit = radii[atom] + radii[index.load(edge, exists)]
            close = (length < CLOSEST) | (~dense[slot[atom]] & (length < limit * unit))
            apart = k.maximum(APART * unit, LEAST_APART)
            share = k.where(exists & close, 0.5 * (1 - apart / length), 0.0)
            for a in range(3):
                move[a] += share * bond[a]
        for a in range(3):
            moves[3 * atom + a] = k.sum(move[a])


class Symptoms(NamedTuple, Generic[Array]):
    """Of each slot."""

    moving: Array
    crowded: Array
    calls: Array
    strained: Array
    filled: Array  # the volume of the covalent spheres
    residual: Array


@kernel
def _swell(
    k: Trace,
    moves: Pointer,
    parting: Pointer,
    too_dense: Pointer,
    symptoms: Symptoms[Pointer],
    cells: Cells[Pointer, Value],
    pressure: Value,
) -> None:
    """Set the cells' moves. Under pressure, density may be meant. A lane is a slot."""
    slot, exists = own_slots(k, cells)
    moving, crowded, calls, strained, filled, residual = (field.load(slot, exists) for field in symptoms)
    starting = moving & crowded & (calls <= MOST_MOVES)
    packing = filled / cells.volume.load(slot, exists)
    swells = strained & (pressure <= 0)
    squeezed = swells & (packing > SQUEEZED) & (residual > TOO_STEEP)
    dense = ((packing > TOO_DENSE) | squeezed) & (packing < math.inf)
    parting.store(slot, starting, exists)
    too_dense.store(slot, dense, exists)
    strain = k.maximum(k.log(packing / ROOMY) / 3, LEAST_SWELLING)
    move = k.where(starting & dense & swells, strain * cells.sizes.load(slot, exists), 0.0)
    store_allowed(k, cells, moves, scaled(IDENTITY, move))


@kernel
def _overrule(
    k: Trace,
    move: Pointer,
    relief: Pointer,
    crowded: Pointer,
    parting: Pointer,
    moving: Pointer,
    rows: Rows[Pointer, Value],
) -> None:
    slot = k.program
    with k.when(moving[slot]):
        still = parting[slot] & (longest(k, relief, rows) > LEAST_MOVE)
        crowded[slot] = still
        with k.when(still):
            for item, exists in items(k, rows):
                move.store(item, relief.load(item, exists), exists)


class Crowding:
    """A structure is `crowded` when it is admitted, and until `overrule` finds no move for it."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.crowded = problem.batch.opening
        self._relief = problem.vectors.zeros()
        self._parting = problem.vectors.numbers(dtype=torch.bool)
        self._dense = problem.vectors.numbers(dtype=torch.bool)

    def overrule(self, move: Tensor, neighbours: Neighbours, calls: Tensor, moving: Tensor) -> None:
        """Set `crowded`, and replace the moves of those slots. A slot that once is not crowded stays so."""
        problem, b, vectors, n = self.problem, self.problem.batch, self.problem.vectors, neighbours
        symptoms = Symptoms(moving, self.crowded, calls, b.strained, problem.filled, problem.residual)
        verdicts = (self._parting, self._dense)
        pressure = float(problem.settings.pressure_gpa)
        programs = blocks(b.slots, b.device.lanes)
        _swell(programs, vectors.cells(self._relief), *verdicts, symptoms, problem.cells, pressure)
        lists = (n.counts, n.index, n.vectors)
        _part(b.atoms, self._relief, *lists, problem.radii, b.slot, *verdicts, calls, n.width)
        vectors.launch(_overrule, move, self._relief, self.crowded, self._parting, moving)
