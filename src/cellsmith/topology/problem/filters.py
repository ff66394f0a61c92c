"""Periodic, separable linear maps from the design variable to the voxels: y = L x.

For a nodal density L is the mean over a voxel's corners, and its transpose is the scatter back to the nodes.
For a design that is to be made, L is a Gaussian filter.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from cellsmith.core.kernels.launch import blocks, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.topology.problem.slabs import new_field, window
from cellsmith.voxels.solver import pointwise
from cellsmith.voxels.solver.grid import Grid

Taps = Mapping[int, float]  # the weight of each offset along one axis


@kernel
def _convolve(
    k: Trace, out: Pointer, field: Pointer, shifts: Pointer, weights: Pointer, taps: Value, lines: Value,
    length: Value, period: Value,
) -> None:  # fmt: skip
    """out[line, i] = sum_t weights[t] field[line, (i + shifts[t]) % period], which serves for any axis."""
    runs = blocks(length, k.lanes)
    chunk = pointwise.chunk_runs(lines * runs, k.triton)
    for run in k.range(k.program * chunk, k.minimum((k.program + 1) * chunk, lines * runs)):
        line, first = run // runs, run % runs * k.lanes
        inside = k.lane < k.minimum(length - first, k.lanes).to(torch.int32)
        result = k.variable(0, torch.float64, wide=True)
        for tap in k.range(0, taps):
            start = first + shifts[tap]
            start = k.where(start < period, start, start - period)
            before = k.lane < k.minimum(period - start, k.lanes).to(torch.int32)
            at = line * period + start + k.lane
            result += weights[tap] * (
                field.load(at, inside & before) + field.load(at - period, inside & ~before)
            )
        out.store(line * length + first + k.lane, result, inside)


def corner_mean(dimension: int) -> list[Taps]:
    return [{0: 0.5, 1: 0.5}] * dimension


def gaussian(widths: Sequence[float]) -> list[Taps]:
    """With a standard deviation, in voxels, for each axis."""
    axes: list[Taps] = []
    for width in widths:
        offsets = np.arange(-round(3 * width), round(3 * width) + 1)
        weights = np.exp(-0.5 * (offsets / width) ** 2)
        axes.append(dict(zip(offsets.tolist(), (weights / weights.sum()).tolist(), strict=True)))
    return axes


class Filter:
    """Without any axes' taps, it is the identity."""

    def __init__(self, grid: Grid, axes: Sequence[Taps]) -> None:
        self.grid, self._scratch = grid, new_field(grid) if axes else None
        self._reach = max(map(abs, axes[0])) if axes and grid.ranks.size > 1 else 0
        self._wide = grid.device.zeros(
            (grid.owned + 2 * self._reach) * bool(self._reach), *grid.shape[1:], dtype=torch.float64
        )
        self._passes = {
            sign: [self._pass(axis, taps, sign) for axis, taps in enumerate(axes)] for sign in (1, -1)
        }

    def _pass(self, axis: int, taps: Taps, sign: int) -> tuple:
        shape, reach = (self.grid.owned, *self.grid.shape[1:]), self._reach * (axis == 0)
        stride, count = math.prod(shape[axis + 1 :]), shape[axis] + 2 * reach
        shifts = [(sign * offset + reach) % count * stride for offset in taps]
        tensor, lines, length = self.grid.device.tensor, math.prod(shape[:axis]), shape[axis] * stride
        tables = tensor(shifts, torch.int64), tensor(list(taps.values()), torch.float64)
        lanes = pointwise.lanes(self.grid.device)
        return (
            pointwise.programs(self.grid.device, lines * blocks(length, lanes) * lanes),
            *tables,
            len(taps),
            lines,
            length,
            count * stride,
        )

    def __call__(self, field: torch.Tensor, out: torch.Tensor, transposed: bool = False) -> torch.Tensor:
        """`out` must not be `field`."""
        if self._scratch is None:
            return out.copy_(field)
        if reach := self._reach:
            spans = [(a - reach, b + reach) for a, b in itertools.pairwise(self.grid.cuts)]
            field = window(self.grid, field, spans, self._wide)
        passes = self._passes[-1 if transposed else 1]
        for (programs, *arguments), target in zip(
            passes, [out, self._scratch, out][-len(passes) :], strict=True
        ):
            _convolve(programs, target, field, *arguments, lanes=pointwise.lanes(self.grid.device))
            field = target
        return out
