"""Moves fields between a grid and its coarser one.

An axis of n nodes becomes one of m = ceil(n / 2), or stays. Both grids are uniform, so for odd n they are not
nested, yet node i always lies between the coarse nodes i // 2 and i // 2 + 1, and voxel i within those two
coarse voxels. One table an axis gives the share of the upper one. Restriction is the transpose of
interpolation.
"""

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch

from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.voxels.solver.grid import Grid, Launch
from cellsmith.voxels.solver.stencil import Run, total

Taps = list[list[tuple[int, float]]]  # for each index on one grid, the indices and weights on the other


def _upper_shares(n: int, m: int, voxels: bool) -> np.ndarray:
    i = np.arange(n)
    if m == n:
        return np.zeros(n)
    return np.maximum((i + 1) * m - (i // 2 + 1) * n, 0) / m if voxels else (i * m - i // 2 * n) / n


def _taps(fine: Grid, coarse: Grid, voxels: bool) -> list[Taps]:
    """The coarse planes around each of this rank's fine planes, and likewise the rows."""
    spans = [(fine.shape[0], coarse.shape[0], fine.slab, coarse.slab.start, coarse.stored[0])]
    spans.append((fine.extents[1], coarse.extents[1], slice(0, fine.extents[1]), 0, coarse.extents[1]))
    axes = []
    for n, m, own, first, stored in spans:
        shares, taps = _upper_shares(n, m, voxels), []
        for i in range(own.start, own.stop):
            low = (i if m == n else i // 2) - first
            taps.append([(j % stored, w) for j, w in ((low, 1 - shares[i]), (low + 1, shares[i])) if w])
        axes.append(taps)
    return axes


def _transposed(taps: Taps, count: int) -> Taps:
    result: Taps = [[] for _ in range(count)]
    for i, pairs in enumerate(taps):
        for j, weight in pairs:
            result[j].append((i, weight))
    return result


def _tables(grid: Grid, axes: list[Taps], width: int) -> list[torch.Tensor]:
    """Indices and weights [planes, then rows; width], filled up with weightless repeats."""
    rows = [
        pairs + [(pairs[0][0] if pairs else 0, 0.0)] * (width - len(pairs)) for taps in axes for pairs in taps
    ]
    table = np.array(rows)
    return [grid.device.tensor(table[..., 0], torch.int32), grid.device.tensor(table[..., 1])]


def _lines(
    index: Pointer, weight: Pointer, x: Value, y: Value, ny: Value, nz: Value, width: int, dimension: int
) -> list[tuple[Value, Value]]:
    """The starts and weights of the other grid's rows that the table entries x and y reach."""
    lines = [(index[x * width + t] * ny * nz, weight[x * width + t]) for t in range(width)]
    if dimension == 2:
        return lines
    return [
        (s + index[y * width + t] * nz, w * weight[y * width + t]) for s, w in lines for t in range(width)
    ]


def _restricted(k: Trace, mix: Any, shares: Pointer, z: Value, nz: Value, mz: Value) -> Value:
    """Coarse lanes z, z + 1, ... of the fine row that `mix(index, mask)` loads."""
    lanes, left = k.lanes, (nz - 2 * z).to(torch.int32)
    before = 2 * k.where(z == 0, mz, z) - lanes  # its last two lanes are the nodes that precede this run
    masks = [
        (k.lane >= lanes - 2) & (k.lane < (nz - before).to(torch.int32)),
        k.lane < left,
        k.lane < left - lanes,
    ]
    upper, lower = [], []
    for first, mask in zip((before, 2 * z, 2 * z + lanes), masks, strict=True):
        value = mix(first + k.lane, mask)
        upper.append(value * shares.load(first + k.lane, mask))
        lower.append(value - upper[-1])
    a, b = (lower[i] + k.shuffle(upper[i - 1], upper[i], lanes - 2) for i in (1, 2))
    return k.shuffle(a, b, 0, 2) + k.shuffle(a, b, 1, 2)


@kernel
def _restrict(
    k: Trace, coarse: Pointer, fine: Pointer, index: Pointer, weight: Pointer, shares: Pointer,
    cases: Pointer, fields: Value, planes: Value, my: Value, mz: Value, fine_size: Value, ny: Value,
    nz: Value, parts: Value, *, dimension: int, width: int, halve: bool,
) -> None:  # fmt: skip
    slot, x, part = k.program // (planes * parts), k.program // parts % planes, k.program % parts
    with k.when(cases[slot] >= 0):
        for y in k.range(my * part // parts, my * (part + 1) // parts):
            lines = _lines(index, weight, x, planes + y, ny, nz, width, dimension)
            for field in k.range(slot * fields, (slot + 1) * fields):

                def mix(
                    at: Value, mask: Value, first: Value = field * fine_size, lines: Any = lines
                ) -> Value:
                    return total(w * fine.load(first + start + at, mask) for start, w in lines)

                for z in k.range(0, mz, k.lanes):
                    run = Run(k, z, mz)
                    for (start, _), half in itertools.product(lines, range(2 * halve)):  # for the next row
                        fine.prefetch(field * fine_size + start + 2 * (nz + z) + half * k.lanes)
                    value = _restricted(k, mix, shares, z, nz, mz) if halve else mix(run.index, run.inside)
                    run.store(coarse, ((field * planes + x) * my + y) * mz, value)


@kernel
def _interpolate(
    k: Trace, fine: Pointer, coarse: Pointer, index: Pointer, weight: Pointer, shares: Pointer,
    cases: Pointer, fields: Value, planes: Value, ny: Value, nz: Value, fine_size: Value, coarse_size: Value,
    my: Value, mz: Value, parts: Value, *, dimension: int, halve: bool,
) -> None:  # fmt: skip
    slot, x, part = k.program // (planes * parts), k.program // parts % planes, k.program % parts
    with k.when(cases[slot] >= 0):
        for y in k.range(ny * part // parts, ny * (part + 1) // parts):
            lines = _lines(index, weight, x, planes + y, my, mz, 2, dimension)
            for field in k.range(slot * fields, (slot + 1) * fields):
                start = field * fine_size + (x * ny + y) * nz
                for z in k.range(0, mz, k.lanes):
                    source, first = Run(k, z, mz), field * coarse_size
                    low, high = (
                        total(w * source.load(coarse, first + s, d) for s, w in lines) for d in (0, 1)
                    )
                    for half in range(1 + halve):
                        run, value = Run(k, z * (1 + halve) + half * k.lanes, nz), low
                        if halve:
                            a, b = (k.shuffle(v, v, half * k.lanes // 2, repeat=2) for v in (low, high - low))
                            value = a + b * shares.load(run.index, run.inside)
                        run.prefetch(fine, [start + nz])
                        run.store(fine, start, run.load(fine, start) + value)


class Transfer:
    """Between two grids, for fields [slot, field, ...]. They sit on nodes, or on `voxels`."""

    def __init__(self, fine: Grid, coarse: Grid, voxels: bool = False) -> None:
        self.fine, self.coarse = fine, coarse
        self._taps = _taps(fine, coarse, voxels)
        self._shares = fine.device.tensor(_upper_shares(fine.shape[-1], coarse.shape[-1], voxels))
        self._constants: dict[str, Any] = {
            "dimension": fine.dimension,
            "halve": coarse.shape[-1] < fine.shape[-1],
        }

    def restrict(self, out: torch.Tensor, field: torch.Tensor, cases: torch.Tensor) -> list[Launch]:
        """Each rank scatters its own planes. What lands on another rank's is sent there and added."""
        fine, coarse = self.fine, self.coarse
        planes, my, mz = coarse.extents
        axes = [_transposed(taps, count) for taps, count in zip(self._taps, (planes, my), strict=True)]
        width = max(3, *(len(pairs) for taps in axes for pairs in taps))
        parts = coarse.plane_programs
        launch = _restrict.bind(
            len(out) * planes * parts, out, field, *_tables(fine, axes, width), self._shares, cases,
            out.shape[1], planes, my, mz, fine.size, *fine.extents[1:], parts,
            width=width, **self._constants, **fine.options(len(out)),
        )  # fmt: skip
        if fine.ranks.size == 1:
            return [launch]
        return [launch, coarse.halo(out).fold if coarse.ranks.size > 1 else partial(fine.ranks.sum_, out)]

    def interpolate(self, out: torch.Tensor, field: torch.Tensor, cases: torch.Tensor) -> list[Launch]:
        """Add the coarse field to `out`."""
        fine, coarse = self.fine, self.coarse
        _, ny, nz = fine.extents
        parts = fine.plane_programs
        launch = _interpolate.bind(
            len(out) * fine.owned * parts, out, field, *_tables(fine, self._taps, 2), self._shares,
            cases, out.shape[1], fine.owned, ny, nz, fine.size, coarse.size, *coarse.extents[1:],
            parts, **self._constants, **fine.options(len(out)),
        )  # fmt: skip
        return [launch] if coarse.ranks.size == 1 else [coarse.halo(field).fill, launch]
