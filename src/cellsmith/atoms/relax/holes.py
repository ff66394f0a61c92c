"""Takes a structure out of a hole of a learned potential.

Where it saw no data, such a potential may fall without end. Real matter has huge forces only on the walls of
its valleys, so a new lowest enthalpy with huge forces is a hole. The structure then returns to its start, and
tries again with shorter steps. If these find a hole too, the way downhill leads there, and it fails.
"""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from cellsmith.atoms.relax.optimizers.lbfgs import Sample
from cellsmith.atoms.relax.problem import Problem
from cellsmith.atoms.space.vectors import Rows, items, longest
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value

HUGE_FORCE = 40.0  # eV/A, on an atom: twice the pull that breaks the strongest bond
STEEPER = 2.0  # a force under this many times the start's largest is not huge either
MOST_TRIES = 4
HOLE = (
    "it slides into a hole of the model, where the energy falls without end, and with short steps too; "
    "take another model, or start elsewhere"
)


class _Retreat(NamedTuple, Generic[Array]):
    """Of each slot."""

    start: Array
    huge_force: Array
    lowest: Array  # enthalpy of this try
    returns: Array
    returned: Array


@kernel
def _turn_back(
    k: Trace,
    move: Pointer,
    retreat: _Retreat[Pointer],
    now: Sample[Pointer],
    values: Pointer,
    first: Pointer,
    moving: Pointer,
    rows: Rows[Pointer, Value],
) -> None:
    slot = k.program
    with k.when(moving[slot]):
        force = longest(k, now.gradient, rows, cell_factor=0)
        returns = retreat.returns[slot]
        is_lowest = first[slot] | retreat.returned[slot] | (values[slot] < retreat.lowest[slot])
        in_hole = is_lowest & ~first[slot] & (force > retreat.huge_force[slot])
        k.barrier()
        retreat.returned[slot] = in_hole
        with k.when(is_lowest):
            retreat.lowest[slot] = values[slot]
        with k.when(first[slot]):
            retreat.huge_force[slot] = k.maximum(STEEPER * force, HUGE_FORCE)
            for item, exists in items(k, rows):
                retreat.start.store(item, now.point.load(item, exists), exists)
        with k.when(in_hole):
            retreat.returns[slot] = returns + 1
            for item, exists in items(k, rows):
                move.store(item, retreat.start.load(item, exists) - now.point.load(item, exists), exists)


class Holes:
    """It counts each slot's `returns`. Where one has just `returned`, the optimizer must start afresh."""

    def __init__(self, problem: Problem, returns: Tensor) -> None:
        self._problem = problem
        by_slot = problem.vectors.state.by_slot
        self.returned = by_slot("holes.returned", dtype=torch.bool)
        self._state = _Retreat(
            start=problem.vectors.declare("holes.start"),
            huge_force=by_slot("holes.huge_force"),
            lowest=by_slot("holes.lowest"),
            returns=returns,
            returned=self.returned,
        )

    def overrule(self, move: Tensor, first: Tensor, moving: Tensor) -> None:
        """Replace the moves of the slots that are in a hole. Those that are `first` are at their start."""
        problem = self._problem
        now = Sample(problem.point, problem.gradient)
        problem.vectors.launch(_turn_back, move, self._state, now, problem.value, first, moving)
