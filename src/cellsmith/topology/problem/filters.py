"""Periodic, separable linear maps from the design variable to the voxels: y = L x.

For a nodal density L is the mean over a voxel's corners, and its transpose is the scatter back to the nodes.
For a design that is to be made, L is a Gaussian filter.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.kernels.launch import Array, Count, blocks, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.topology.problem.slabs import GAUSSIAN_REACH, window
from cellsmith.voxels.solver import pointwise
from cellsmith.voxels.solver.grid import Grid

Taps = Mapping[int, float]  # the weight of each offset along one axis


class FilterPass(NamedTuple, Generic[Array, Count]):
    """Along one axis. A line holds that axis and all later ones, flat."""

    shifts: Array  # of each tap, in items of a line
    weights: Array
    taps: Count
    lines: Count
    length: Count  # of a line of the result
    period: Count  # of a line of the field, which may have planes of other ranks around it


@kernel
def _convolve(k: Trace, out: Pointer, field: Pointer, along: FilterPass[Pointer, Value]) -> None:
    """out[line, i] = sum_t weights[t] field[line, (i + shifts[t]) % period], which serves for any axis."""
    runs = blocks(along.length, k.lanes)
    chunk = pointwise.chunk_runs(along.lines * runs, k.triton)
    for run in k.range(k.program * chunk, k.minimum((k.program + 1) * chunk, along.lines * runs)):
        line = run // runs
        first = run % runs * k.lanes
        inside = k.lane < k.minimum(along.length - first, k.lanes).to(torch.int32)
        result = k.variable(0, out.dtype, wide=True)
        for tap in k.range(0, along.taps):
            start = first + along.shifts[tap]
            start = k.where(start < along.period, start, start - along.period)
            unwrapped = k.lane < k.minimum(along.period - start, k.lanes).to(torch.int32)
            at = line * along.period + start + k.lane
            result += along.weights[tap].to(out.dtype) * (
                field.load(at, inside & unwrapped) + field.load(at - along.period, inside & ~unwrapped)
            )
        out.store(line * along.length + first + k.lane, result, inside)


def corner_mean(dimension: int) -> list[Taps]:
    return [{0: 0.5, 1: 0.5}] * dimension


def gaussian(widths: Sequence[float]) -> list[Taps]:
    """With a standard deviation, in voxels, for each axis."""
    axes: list[Taps] = []
    for width in widths:
        reach = round(GAUSSIAN_REACH * width)
        offsets = np.arange(-reach, reach + 1)
        weights = np.exp(-0.5 * (offsets / width) ** 2)
        axes.append(dict(zip(offsets.tolist(), (weights / weights.sum()).tolist(), strict=True)))
    return axes


class Filter:
    """Without any axes' taps, it is the identity. It overwrites the field `scratch`."""

    def __init__(self, grid: Grid, axes: Sequence[Taps], scratch: Tensor) -> None:
        self.grid = grid
        self._lanes = pointwise.lanes(grid.device)
        self._scratch = scratch
        # The planes of other ranks that it needs on either side, and a slab with room for them.
        self._reach = max(map(abs, axes[0])) if axes and grid.ranks.size > 1 else 0
        planes = grid.owned + 2 * self._reach if self._reach else 0
        self._wide = grid.device.zeros(planes, *grid.shape[1:], dtype=torch.float64)
        self._forward = [self._pass(axis, taps, sign=1) for axis, taps in enumerate(axes)]
        self._transposed = [self._pass(axis, taps, sign=-1) for axis, taps in enumerate(axes)]

    def _pass(self, axis: int, taps: Taps, sign: int) -> tuple[int, FilterPass[Tensor, int]]:
        """With the number of its programs."""
        device = self.grid.device
        shape = (self.grid.owned, *self.grid.shape[1:])
        reach = self._reach if axis == 0 else 0
        stride = math.prod(shape[axis + 1 :])
        count = shape[axis] + 2 * reach
        along = FilterPass(
            shifts=device.tensor([(sign * offset + reach) % count * stride for offset in taps], torch.int64),
            weights=device.tensor(list(taps.values()), torch.float64),
            taps=len(taps),
            lines=math.prod(shape[:axis]),
            length=shape[axis] * stride,
            period=count * stride,
        )
        padded_length = blocks(along.length, self._lanes) * self._lanes
        return pointwise.programs(device, along.lines * padded_length), along

    def __call__(self, field: Tensor, out: Tensor, transposed: bool = False) -> Tensor:
        """`out` must not be `field`."""
        if not self._forward:
            return out.copy_(field)
        if self._reach:
            spans = [(a - self._reach, b + self._reach) for a, b in itertools.pairwise(self.grid.cuts)]
            wide = self._wide.view(-1).view(field.dtype)[: self._wide.numel()].view(self._wide.shape)
            field = window(self.grid, field, spans, wide)
        passes = self._transposed if transposed else self._forward
        targets = [out, self._scratch, out][-len(passes) :]
        for (programs, along), target in zip(passes, targets, strict=True):
            _convolve(programs, target, field, along, lanes=self._lanes)
            field = target
        return out
