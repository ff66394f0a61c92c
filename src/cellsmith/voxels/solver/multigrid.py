"""A geometric multigrid cycle, z = M r, with Jacobi sweeps before and after each coarse correction.

A coarse voxel holds the sum of the scales that it covers, so every level runs the same matrix-free operator,
and the set-up is two kernels a level. The smoother's weight W is the inverse of a bound on the node's block
of K: the diagonal plus the sizes of the other entries, which cancel except at edges and corners of the solid.
With it, one damping factor is both stable at those corners and near its best in the bulk. In void, W is 0.

Coarse voxels are too stiff for `slender` parts, so their corrections fall short. One level, small enough to
cost little, can make up for that with three cycles: the eigenvalues x of its M K become
1 - (1 - 2.5 x)(1 - 1.5 x)(1 - x). The degree is odd, so they stay positive, even where x exceeds 1.
"""

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch

from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.solver import pointwise
from cellsmith.voxels.solver.grid import Launch
from cellsmith.voxels.solver.operator import RESIDUAL, SMOOTH, Operator
from cellsmith.voxels.solver.stencil import Box, butterflies, total
from cellsmith.voxels.solver.transfer import Transfer

# Damping factors of the sweeps, over the largest eigenvalue, for elasticity and for conduction. On the
# coarse levels a second sweep, with Chebyshev's factors, saves 15 to 30% of the iterations and costs 8%.
FINEST_SWEEPS = {True: (1.85,), False: (1.4,)}
COARSE_SWEEPS = {True: (4.66, 1.16), False: (3.15, 1.13)}
# That polynomial is 5 x (1 - 1.55 x (1 - 15 x / 31)). It saves a third of the iterations on struts and
# foams, and on a composite of low contrast it only costs 5%.
REPEATS, REPEATED_GAIN = (15 / 31, 1.55), 5.0
REPEATED_SHARE, REPEATED_VOXELS = 1 / 12, 500  # the level's most, of the finest grid, and its fewest


@kernel
def _jacobi(
    k: Trace, out: Pointer, b: Pointer, weight: Pointer, damping: Pointer, cases: Pointer, size: Value, *,
    n: int,
) -> None:  # fmt: skip
    slot = pointwise.slot_of(k, size)
    with k.when(cases[slot] >= 0):
        for i, node, item, inside in pointwise.walk(k, size, n):
            at = slot * n * size + item
            out.store(at, damping[i] * weight.load(node, inside) * b.load(at, inside), inside)


@kernel
def _weights(
    k: Trace, weight: Pointer, scale: Pointer, block: Pointer, tiles: Pointer, *extents: Value,
    element: Element, terms: int,
) -> None:  # fmt: skip
    box, n = Box(k, tiles, k.program, extents, element.dimension), element.components
    for row in box.rows(below=1, above=-1):  # the voxels around a node start one layer below it
        for run in box.runs():
            around = [(start, shift) for start in row.starts for shift in (-1, 0)]
            moments = [
                butterflies([run.load(scale, t * box.size + s, d) for s, d in around]) for t in range(terms)
            ]
            largest: Any = 0.0
            for i in range(n):
                modes = [element.bit(i) ^ element.bit(j) for j in range(n)]
                entries = (
                    total(block[(t * n + i) * n + j] * moments[t][mode] for t in range(terms))
                    for j, mode in enumerate(modes)
                )
                largest = k.maximum(total(abs(entry) for entry in entries), largest)
            run.store(weight, row.starts[-1], k.where(largest > 1e-30, 1 / k.maximum(largest, 1e-30), 0))


def _node_blocks(operator: Operator) -> np.ndarray:
    """For each material, a corner's block of the element matrix, scaled to bound that matrix."""
    element, n = operator.element, operator.element.components
    flat = sum(element.bit(axis) for axis, count in enumerate(operator.grid.shape) if count == 1)
    varies = np.repeat([not mode & flat for mode in range(1 << element.dimension)], n)  # not along one voxel
    corners = np.kron(np.eye(1 << element.dimension), np.ones((n, n)))
    result = []
    for matrix in operator.matrices:
        full = element.corner_matrix(matrix * np.outer(varies, varies))
        largest = np.linalg.eigvals(np.linalg.pinv(full * corners) @ full).real.max()
        result.append(full[:n, :n] * largest)
    return np.array(result)


class Level:
    """One grid's operator and smoother."""

    def __init__(self, operator: Operator, sweeps: dict[bool, Any] = FINEST_SWEEPS) -> None:
        self.operator, grid = operator, operator.grid
        node_blocks = _node_blocks(operator)
        diagonal = node_blocks.sum(0).diagonal() + 1e-30
        weight = grid.field()
        self.sweeps = [(weight, grid.device.tensor(f / diagonal)) for f in sweeps[operator.element.elastic]]
        tiles = grid.tiles(0, grid.owned)
        self.weigh = _weights.bind(
            len(tiles), weight, operator.scale, grid.device.tensor(node_blocks / diagonal[:, None]), tiles,
            *grid.extents, element=operator.element, terms=len(node_blocks), **grid.options(),
        )  # fmt: skip

    def jacobi(self, out: torch.Tensor, b: torch.Tensor, cases: torch.Tensor) -> Launch:
        """out = W b, the first sweep from zero."""
        grid, (slots, n) = self.operator.grid, out.shape[:2]
        arguments = out, b, *self.sweeps[0], cases, grid.size
        programs = slots * pointwise.programs(grid.device, grid.size)
        return _jacobi.bind(programs, *arguments, n=n, **grid.pointwise_options(slots))


class Multigrid:
    def __init__(self, finest: Level, slender: bool = False) -> None:
        self.levels, operator = [finest], finest.operator
        self._repeated_voxels = slender * REPEATED_SHARE * operator.grid.voxels
        grid, always = operator.grid, operator.grid.device.zeros(1, dtype=torch.int64)
        self.setup: list[Launch] = [finest.weigh]
        while max(grid.shape) > 2:
            grid = grid.coarser()
            coarser = Operator(grid, operator.element, operator.materials, operator.slots)
            self.levels.append(Level(coarser, COARSE_SWEEPS))
        for fine, coarse in itertools.pairwise(self.levels):
            a, b = fine.operator, coarse.operator
            self.setup += Transfer(a.grid, b.grid, voxels=True).restrict(b.scale[None], a.scale[None], always)
            self.setup += [b.grid.halo(b.scale).fill, coarse.weigh]

    def bind(
        self, z: torch.Tensor, r: torch.Tensor, t: torch.Tensor, cases: torch.Tensor, depth: int = 0
    ) -> list[Launch]:
        """z = M r, where the scratch field t holds the first sweep. Each further one swaps the two."""
        level = self.levels[depth]
        steps: list[Launch] = []
        for sweep in level.sweeps[1:]:
            steps += level.operator.bind(SMOOTH, z, t, r, cases, smoother=sweep)
            z, t = t, z
        if depth + 1 < len(self.levels):
            below = self.levels[depth + 1]
            transfer = Transfer(level.operator.grid, below.operator.grid)
            coarse_z, coarse_r = (below.operator.field() for _ in range(2))
            steps += level.operator.bind(RESIDUAL, z, t, r, cases)
            steps += transfer.restrict(coarse_r, z, cases)
            steps += self._correct(coarse_z, coarse_r, cases, depth + 1)
            steps += transfer.interpolate(t, coarse_z, cases)
        for sweep in reversed(level.sweeps):
            steps += level.operator.bind(SMOOTH, z, t, r, cases, smoother=sweep)
            z, t = t, z
        return steps

    def _correct(self, z: torch.Tensor, r: torch.Tensor, cases: torch.Tensor, depth: int) -> list[Launch]:
        """z = M r on a coarse level, where r may be overwritten."""
        level, above = self.levels[depth], self.levels[depth - 1].operator.grid
        operator, t = level.operator, level.operator.field()
        cycle = [level.jacobi(t, r, cases), *self.bind(z, r, t, cases, depth)]
        if not REPEATED_VOXELS <= operator.grid.voxels <= self._repeated_voxels < above.voxels:
            return cycle
        kept = operator.field()
        residual = operator.bind(RESIDUAL, r, z, kept, cases)
        steps: list[Launch] = [partial(kept.copy_, r), *cycle]
        for factor in REPEATS:
            steps += [partial(z.mul_, factor), *residual, *cycle]
        return [*steps, partial(z.mul_, REPEATED_GAIN)]
