"""Opens up a crowded start before the optimizer follows its forces.

Far inside any distance that it was trained on, a learned potential has holes, and its forces lead into them.
So there geometry alone gives the first moves: a cell that is far too dense swells, and atoms that are far too
close part. Lengths are in units of the sum of two atoms' covalent radii.
"""

import torch
from torch import Tensor

from cellsmith.atoms.problem import Problem
from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.batch import CLOSEST, span
from cellsmith.potentials.neighbours import Neighbours

# In 500 WBM crystals the shortest bond is 0.66 long, and the covalent spheres fill at most 1.56 volumes.
TOO_CLOSE, APART = 0.55, 0.85
STILL_CLOSE = 0.7  # once a start has proved crowded, shorter bonds are parted too: holes reach to 0.62
TOO_DENSE, ROOMY = 1.7, 0.8
TOO_STEEP, SQUEEZED = 10.0, 0.6  # above this residual in eV/A, that packing is too dense; silicon has 0.29
LEAST_APART = 1.1 * CLOSEST  # A
LEAST_SWELLING = 0.15  # of a length, in one move
MOST_MOVES = 10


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


class Crowding:
    """A structure is `crowded` when it is admitted, and until `relief` finds no move for it."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.crowded = problem.batch.opening
        self._identity = torch.eye(3, dtype=torch.float64, device=problem.batch.device.where)

    def relief(self, neighbours: Neighbours, calls: Tensor, moving: Tensor) -> Tensor:
        """Set `crowded`, and return the moves of those slots. A slot that once is not crowded stays so."""
        problem, b, vectors, n = self.problem, self.problem.batch, self.problem.vectors, neighbours
        starting = moving & self.crowded & (calls <= MOST_MOVES)
        packing = problem.filled / problem.volume
        swells = b.strained & (problem.settings.pressure_gpa <= 0)  # under pressure, density may be meant
        squeezed = swells & (packing > SQUEEZED) & (problem.residual > TOO_STEEP)
        dense = ((packing > TOO_DENSE) | squeezed) & packing.isfinite()
        moves = vectors.zeros()
        lists = (n.counts, n.index, n.vectors)
        _part(b.atoms, moves, *lists, problem.radii, b.slot, starting, dense, calls, n.width)
        strain = ((packing / ROOMY).log() / 3).clamp(min=LEAST_SWELLING)
        cells = torch.where(starting & dense & swells, strain * b.size, 0.0)[:, None, None] * self._identity
        vectors.cells(moves).copy_(problem.project_strain(cells))
        torch.where(moving, vectors.longest(moves) > 1e-6, self.crowded, out=self.crowded)
        return moves
