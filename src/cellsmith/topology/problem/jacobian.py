"""The Jacobian of the response z by the filtered design variable y.

A realization's tensor has dC_ij / dy_e = q_ij,e s'(y_e) / voxels, where q_ij,e = u_i K_e u_j is a voxel's
energy product. The pairs ij are those of the upper triangle.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from cellsmith.core.kernels.launch import Array, Count, blocks, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.topology.problem.slabs import new_field
from cellsmith.voxels.solver import pointwise
from cellsmith.voxels.solver.grid import Grid

# A pair's energies begin this many items after a multiple of the block, so that the pairs of one voxel fall
# on different cache sets.
BLOCK = 1024
STAGGER = 48


class JacobianRows(NamedTuple, Generic[Array, Count]):
    """Those of one realization: J[pair, e] = energies[pair, e] slope[e]."""

    energies: Array
    slope: Array
    size: Count  # voxels
    stride: Count  # from one pair to the next


class Slopes(NamedTuple):
    """Derivatives by y, at each voxel."""

    scales: Sequence[Tensor]  # of s, for each realization
    density: Tensor | None  # of the realizations' mean rho, if the goal has a volume


@kernel
def _push(
    k: Trace, sums: Pointer, rows: JacobianRows[Pointer, Value], change: Pointer, *, pairs: int
) -> None:
    """sums[program, pair] = sum_e J[pair, e] change[e]."""
    running = [k.variable(0, torch.float64, wide=True) for _ in range(pairs)]
    for _, voxel, _, inside in pointwise.walk(k, rows.size, 1):
        weight = rows.slope.load(voxel, inside) * change.load(voxel, inside)
        for pair in range(pairs):
            running[pair] += weight * rows.energies.load(pair * rows.stride + voxel, inside)
    for pair in range(pairs):
        sums[k.program * pairs + pair] = k.sum(running[pair])


@kernel
def _pull(
    k: Trace, out: Pointer, rows: JacobianRows[Pointer, Value], weights: Pointer, add: Value, *, pairs: int
) -> None:
    """out[e] = sum_pair weights[pair] J[pair, e], or unless `add` is 0, that is added."""
    for _, voxel, _, inside in pointwise.walk(k, rows.size, 1):
        energy = sum(
            weights[pair] * rows.energies.load(pair * rows.stride + voxel, inside) for pair in range(pairs)
        )
        earlier = out.load(voxel, inside & (add != 0))
        out.store(voxel, earlier + rows.slope.load(voxel, inside) * energy, inside)


class Jacobian:
    """Its owner fills in `energies` [realization, pair, voxel] and `slopes`."""

    def __init__(self, grid: Grid, realizations: int, pairs: int, with_volume: bool) -> None:
        device = grid.device
        self.grid = grid
        scales = [new_field(grid) for _ in range(realizations)]
        self.slopes = Slopes(scales, new_field(grid) if with_volume else None)
        self._size = scales[0].numel()
        self._stride = blocks(self._size, BLOCK) * BLOCK + STAGGER
        self.energies = device.zeros(realizations, pairs, self._stride)
        self._pairs = pairs
        self._lanes = pointwise.lanes(device)
        self._programs = pointwise.programs(device, self._size)
        self._sums = device.zeros(realizations, self._programs, pairs, dtype=torch.float64)

    def _rows(self, slopes: Slopes) -> list[JacobianRows[Tensor, int]]:
        return [
            JacobianRows(self.energies[realization], slope, self._size, self._stride)
            for realization, slope in enumerate(slopes.scales)
        ]

    def push(self, change: Tensor) -> Tensor:
        """The change of z for a change of y."""
        for sums, rows in zip(self._sums, self._rows(self.slopes), strict=True):
            _push(self._programs, sums, rows, change, pairs=self._pairs, lanes=self._lanes)
        result = self._sums.new_zeros(len(self._sums) * self._pairs + 1)
        torch.sum(self._sums, 1, out=result[:-1].view(-1, self._pairs))
        if self.slopes.density is not None:
            result[-1] = torch.dot(self.slopes.density.view(-1), change.view(-1))
        return self.grid.ranks.sum_(result).div_(self.grid.voxels)

    def pull(self, weights: Tensor, out: Tensor, slopes: Slopes | None = None, add: bool = False) -> Tensor:
        """The transpose of `push`, times the number of voxels. Other `slopes` may stand in for its own."""
        slopes = slopes or self.slopes
        for row, rows in zip(weights[:-1].view(-1, self._pairs), self._rows(slopes), strict=True):
            _pull(self._programs, out, rows, row, int(add), pairs=self._pairs, lanes=self._lanes)
            add = True
        if slopes.density is not None:
            out.addcmul_(slopes.density, weights[-1])
        return out
