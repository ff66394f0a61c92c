"""Opens up a crowded start before the optimizer follows its forces.

Far inside any distance that it was trained on, a learned potential has spurious minima, and its forces lead
into them. So there geometry alone gives the first moves: a cell that is far too dense expands, and atoms that
are far too close part. Lengths are in units of the sum of two atoms' covalent radii.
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
from cellsmith.potentials.batch import CLOSEST
from cellsmith.potentials.neighbours import EdgeLists, Neighbours

TOO_CLOSE = 0.55  # in 500 WBM crystals, the shortest bond is 0.66 long
STILL_CLOSE = 0.7  # once a start has proved crowded, shorter bonds are parted too: spurious minima reach 0.62
APART = 0.85  # the length that such a bond is given
# In A, for hydrogen, whose covalent radius is under half of H2. Metal hydrides have spurious minima at 0.6.
LEAST_CLOSE = 0.68
LEAST_APART = 0.8
# A packing is the share of the volume in covalent spheres. Silicon has 0.29, and those crystals up to 1.56.
TOO_DENSE = 1.7
SQUEEZED = 0.6  # too dense, if the residual is TOO_STEEP as well
TOO_STEEP = 10.0  # eV/A
ROOMY = 0.8  # the packing that a cell is expanded to
LEAST_EXPANSION = 0.15  # of a length, in one move
MOST_MOVES = 10
LEAST_MOVE = 1e-6  # A. A shorter one is rounding


class Symptoms(NamedTuple, Generic[Array]):
    """Of each slot."""

    moving: Array
    crowded: Array
    calls: Array
    strained: Array
    filled: Array  # the volume of the covalent spheres
    residual: Array


class Condition(NamedTuple, Generic[Array]):
    """Of each slot."""

    parting: Array
    too_dense: Array


@kernel
def _expand(
    k: Trace,
    moves: Pointer,
    condition: Condition[Pointer],
    symptoms: Symptoms[Pointer],
    cells: Cells[Pointer, Value],
    pressure: Value,
) -> None:
    """Set the condition and the cells' moves. A lane is a slot.

    Under pressure, density may be meant, unless the forces show that the structure is far from rest.
    """
    slot, exists = own_slots(k, cells)
    calls = symptoms.calls.load(slot, exists)
    starting = (
        symptoms.moving.load(slot, exists) & symptoms.crowded.load(slot, exists) & (calls <= MOST_MOVES)
    )
    packing = symptoms.filled.load(slot, exists) / cells.volume.load(slot, exists)
    steep = symptoms.residual.load(slot, exists) > TOO_STEEP
    may_expand = symptoms.strained.load(slot, exists) & (steep | (pressure <= 0))
    squeezed = may_expand & (packing > SQUEEZED) & steep
    dense = ((packing > TOO_DENSE) | squeezed) & (packing < math.inf)
    condition.parting.store(slot, starting, exists)
    condition.too_dense.store(slot, dense, exists)
    strain = k.maximum(k.log(packing / ROOMY) / 3, LEAST_EXPANSION)
    move = k.where(starting & dense & may_expand, strain * cells.sizes.load(slot, exists), 0.0)
    store_allowed(k, cells, moves, scaled(IDENTITY, move))


@kernel
def _part(
    k: Trace,
    moves: Pointer,
    edges: EdgeLists[Pointer, Value],
    radii: Pointer,
    slots: Pointer,
    condition: Condition[Pointer],
    calls: Pointer,
) -> None:
    """In a cell that is too dense, only atoms that overlap are parted. A program is an atom."""
    atom = k.program
    slot = slots[atom]
    with k.when(condition.parting[slot]):
        limit = k.where(calls[slot] == 1, k.constant(TOO_CLOSE, moves.dtype), STILL_CLOSE)
        move = [k.variable(0, moves.dtype, wide=True) for _ in range(3)]
        for edge, exists in edges.of(k, atom):
            bond = edges.vector(atom, edge, exists)
            length = k.sqrt(bond[0] ** 2 + bond[1] ** 2 + bond[2] ** 2)
            unit = radii[atom] + radii[edges.partners.load(edge, exists)]
            short = length < k.maximum(limit * unit, LEAST_CLOSE)
            close = (length < CLOSEST) | (~condition.too_dense[slot] & short)
            apart = k.maximum(APART * unit, LEAST_APART)
            share = k.where(exists & close, 0.5 * (1 - apart / length), 0.0)
            for axis in range(3):
                move[axis] += share * bond[axis]
        for axis in range(3):
            moves[3 * atom + axis] = k.sum(move[axis])


@kernel
def _overrule(
    k: Trace,
    move: Pointer,
    relief: Pointer,
    symptoms: Symptoms[Pointer],
    condition: Condition[Pointer],
    rows: Rows[Pointer, Value],
) -> None:
    slot = k.program
    with k.when(symptoms.moving[slot]):
        still = condition.parting[slot] & (longest(k, relief, rows) > LEAST_MOVE)
        symptoms.crowded[slot] = still
        with k.when(still):
            for item, exists in items(k, rows):
                move.store(item, relief.load(item, exists), exists)


class Crowding:
    """A structure is `crowded` when it is admitted, and until `overrule` finds no move for it."""

    def __init__(self, problem: Problem, calls: Tensor) -> None:
        self._problem = problem
        self._calls = calls
        self.crowded = problem.batch.opening
        vectors = problem.vectors
        self._relief = vectors.zeros()
        self._condition = Condition(vectors.scalars(dtype=torch.bool), vectors.scalars(dtype=torch.bool))

    def overrule(self, move: Tensor, neighbours: Neighbours, moving: Tensor) -> None:
        """Set `crowded`, and replace the moves of those slots. A slot that once is not crowded stays so."""
        problem = self._problem
        batch = problem.batch
        condition = self._condition
        symptoms = Symptoms(
            moving, self.crowded, self._calls, batch.strained, problem.filled, problem.residual
        )
        programs = blocks(batch.slots, batch.device.lanes)
        _expand(
            programs,
            problem.vectors.cells(self._relief),
            condition,
            symptoms,
            problem.cells,
            problem.pressure,
        )
        _part(batch.atoms, self._relief, neighbours.edges, problem.radii, batch.slot, condition, self._calls)
        problem.vectors.launch(_overrule, move, self._relief, symptoms, condition)
