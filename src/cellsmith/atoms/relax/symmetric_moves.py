"""Keeps rounding from moving a structure out of its symmetry, which would cost the speed that it gives.

The springs are solved by conjugate gradients, which magnify rounding a thousand times and more. So a move
that is nearly symmetric is made exactly so. No force is changed. One that does break the symmetry is left
when the others have relaxed, and then its move is far from symmetric, and is taken as it is.
"""

import numpy as np
import torch
from torch import Tensor

from cellsmith.atoms.relax.problem import Problem
from cellsmith.atoms.space.vectors import Rows, items, longest
from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.matrices import array, load_matrix, load_vector, scaled
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.symmetry.orbits import Orbits

NOISE_SHARE = 0.01  # of a move's longest row. An asymmetric part up to that is dropped


def _mean_over_cosets(
    k: Trace, move: Pointer, orbits: Orbits[Pointer], atom: Value, exists: Value
) -> np.ndarray:
    """What the move of each lane's representative gives its atom."""
    source = load_vector(move, orbits.representatives.load(atom, exists), exists)
    coset = orbits.cosets.load(atom, exists)
    total = array(k.variable(0, torch.float64, wide=True) for _ in range(3))
    for operation in k.range(0, orbits.orders[k.program]):
        for axis, item in enumerate(orbits.rotation(k.program, operation) @ source):
            total[axis] += k.where((coset >> operation) & 1 == 1, item, 0.0)
    return scaled(total, 1 / orbits.site_orders.load(atom, exists).to(torch.float64))


def _mean_strain(k: Trace, strain: np.ndarray, orbits: Orbits[Pointer]) -> np.ndarray:
    order = orbits.orders[k.program]
    total = array(k.variable(0, torch.float64, wide=True) for _ in range(9))
    for operation, exists in span(k, 0, order):
        rotation = orbits.rotation(k.program, operation, exists)
        for place, item in enumerate((rotation @ strain @ rotation.T).flat):
            total[place] += item
    return array(k.sum(item) / order.to(torch.float64) for item in total)


@kernel
def _drop_noise(
    k: Trace,
    move: Pointer,
    noise: Pointer,
    orbits: Orbits[Pointer],
    strains: Pointer,
    moving: Pointer,
    rows: Rows[Pointer, Value],
) -> None:
    """`strains` are the projectors on those allowed."""
    slot = k.program
    with k.when(moving[slot] & (orbits.orders[slot] > 0)):
        for atom, exists in span(k, rows.starts[slot], rows.sizes[slot]):
            own = load_vector(move, atom, exists)
            matrices.store(noise, atom, own - _mean_over_cosets(k, move, orbits, atom, exists), exists)
        cell = rows.atoms // 3 + slot  # in matrices
        mean = _mean_strain(k, load_matrix(move, cell), orbits)
        for item, exists in span(k, 0, 9):
            allowed = load_vector(strains, 9 * slot + item, exists, length=9) @ mean
            noise.store(9 * cell + item, move.load(9 * cell + item, exists) - allowed, exists)
        k.barrier()
        with k.when(longest(k, noise, rows) < NOISE_SHARE * longest(k, move, rows)):
            k.barrier()
            for item, exists in items(k, rows):
                move.store(item, move.load(item, exists) - noise.load(item, exists), exists)


class SymmetricMoves:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._noise = problem.vectors.zeros()

    def clean(self, move: Tensor, moving: Tensor) -> None:
        """In place, by the symmetry of the last force call, if that looked for one."""
        problem = self._problem
        for orbits in problem.batch.orbits.values():
            problem.vectors.launch(_drop_noise, move, self._noise, orbits, problem.cells.strains, moving)
