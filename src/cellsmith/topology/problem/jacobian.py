"""The Jacobian of the response z by the filtered design variable y.

A realization's tensor has dC_ij / dy_e = q_ij,e s'(y_e) / voxels, where q_ij,e = u_i K_e u_j is a voxel's
energy product. The pairs ij are those of the upper triangle.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from cellsmith.core.kernels.halves import HALF, unpacked
from cellsmith.core.kernels.launch import Array, Count, blocks, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.topology.problem.slabs import new_field
from cellsmith.voxels.solver import pointwise
from cellsmith.voxels.solver.grid import Grid

# A pair's energies begin this many items after a multiple of the block, so that the pairs of one voxel fall
# on different cache sets. The block is a multiple of the lanes, so a load needs no mask.
BLOCK = 1024
STAGGER = 96


class JacobianRows(NamedTuple, Generic[Array, Count]):
    """Those of one realization: J[pair, e] = energies[pair, e] slope[e]."""

    energies: Array
    slope: Array
    volume_slope: Array  # the row of the solid fraction, where a kernel is `with_volume`
    size: Count  # voxels
    stride: Count  # from one pair to the next


class Slopes(NamedTuple):
    """Derivatives by y, at each voxel."""

    scales: Sequence[Tensor]  # of s, for each realization
    density: Tensor | None  # of the realizations' mean rho, if the goal has a volume


def _energies(k: Trace, rows: JacobianRows[Pointer, Value], voxel: Value, pairs: int) -> list[Value]:
    return [unpacked(k, rows.energies[pair * rows.stride + voxel]) for pair in range(pairs)]


@kernel
def _push(
    k: Trace,
    sums: Pointer,
    rows: JacobianRows[Pointer, Value],
    change: Pointer,
    *,
    pairs: int,
    with_volume: bool,
) -> None:
    """sums[program, pair] = sum_e J[pair, e] change[e], and last the same for the solid fraction."""
    running = [k.variable(0, change.dtype, wide=True) for _ in range(pairs + 1)]
    for _, voxel, _, inside in pointwise.walk(k, rows.size, 1):
        moved = change.load(voxel, inside)
        weight = rows.slope.load(voxel, inside) * moved
        for pair, energy in enumerate(_energies(k, rows, voxel, pairs)):
            running[pair] += weight * energy
        if with_volume:
            running[pairs] += rows.volume_slope.load(voxel, inside) * moved
    for row, total in enumerate(running):
        sums[k.program * len(running) + row] = k.sum(total)


@kernel
def _pull(
    k: Trace,
    out: Pointer,
    rows: JacobianRows[Pointer, Value],
    weights: Pointer,
    volume_weight: Pointer,
    add: Value,
    *,
    pairs: int,
    with_volume: bool,
) -> None:
    """out[e] = sum_pair weights[pair] J[pair, e], or unless `add` is 0, that is added."""
    factors = [weights[pair].to(out.dtype) for pair in range(pairs)]
    for _, voxel, _, inside in pointwise.walk(k, rows.size, 1):
        terms = zip(factors, _energies(k, rows, voxel, pairs), strict=True)
        result = out.load(voxel, inside & (add != 0))
        result += rows.slope.load(voxel, inside) * sum(factor * energy for factor, energy in terms)
        if with_volume:
            result += rows.volume_slope.load(voxel, inside) * volume_weight[0].to(out.dtype)
        out.store(voxel, result, inside)


class Jacobian:
    """Its owner fills in `energies` [realization, pair, voxel] and `slopes`.

    The energies are the most of a design's memory after the solutions. `halved`, they take 16 bits each.
    """

    def __init__(self, grid: Grid, realizations: int, pairs: int, with_volume: bool, halved: bool) -> None:
        device = grid.device
        self.grid = grid
        scales = [new_field(grid, device.dtype) for _ in range(realizations)]
        self.slopes = Slopes(scales, new_field(grid, device.dtype) if with_volume else None)
        self._size = scales[0].numel()
        self._stride = blocks(self._size, BLOCK) * BLOCK + STAGGER
        self.energies = device.zeros(realizations, pairs, self._stride, dtype=HALF if halved else None)
        self._pairs = pairs
        self._lanes = pointwise.lanes(device)
        self._programs = pointwise.programs(device, self._size)
        self._sums = device.zeros(realizations, self._programs, pairs + 1, dtype=torch.float64)

    def _rows(self, slopes: Slopes, realization: int) -> tuple[JacobianRows[Tensor, int], dict[str, int]]:
        """With the constants of their kernels. The solid fraction goes with the last realization."""
        slope = slopes.scales[realization]
        volume_slope = slopes.density if realization == len(slopes.scales) - 1 else None
        with_volume = volume_slope is not None
        rows = JacobianRows(
            self.energies[realization],
            slope,
            slope if volume_slope is None else volume_slope,
            self._size,
            self._stride,
        )
        return rows, {"pairs": self._pairs, "with_volume": with_volume, "lanes": self._lanes}

    def push(self, change: Tensor) -> Tensor:
        """The change of z for a change of y."""
        for realization, sums in enumerate(self._sums):
            rows, constants = self._rows(self.slopes, realization)
            _push(self._programs, sums, rows, change, **constants)
        totals = self._sums.sum(1)
        result = totals[0] if len(totals) == 1 else torch.cat([*totals[:-1, :-1], totals[-1]])
        return self.grid.ranks.sum_(result).div_(self.grid.voxels)

    def pull(self, weights: Tensor, out: Tensor, slopes: Slopes | None = None, add: bool = False) -> Tensor:
        """The transpose of `push`, times the number of voxels. Other `slopes` may stand in for its own."""
        for realization in range(len(self.energies)):
            rows, constants = self._rows(slopes or self.slopes, realization)
            own = weights[realization * self._pairs :]
            _pull(self._programs, out, rows, own, weights[-1:], int(add or realization > 0), **constants)
        return out
