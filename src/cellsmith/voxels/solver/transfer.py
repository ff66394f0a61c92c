"""Moves fields between a grid and its coarser one.

An axis of n voxels becomes one of m = ceil(n / 2), or stays. Both grids are uniform, so for odd n they are
not nested, yet node i always lies between the coarse nodes i // 2 and i // 2 + 1, and voxel i within those
two coarse voxels. One table an axis gives the share of the upper one. Restriction is the transpose of
interpolation.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.kernels.launch import Array, Count, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.voxels.solver.grid import Grid, Indexing, Launch
from cellsmith.voxels.solver.stencil import Lanes, Sharing, plane_part

Taps = list[list[tuple[int, float]]]  # for each index on one grid, the indices and weights on the other
Lines = list[tuple[Value, Value]]  # the starts and weights of rows
INTERPOLATION_TAPS = 2
RESTRICTION_TAPS = 3  # at least: one width for most grids, and so one kernel


class Weighting(NamedTuple, Generic[Array]):
    """How the planes and rows that a kernel writes are mixed from those that it reads."""

    sources: Array  # [planes, then rows; tap]
    weight: Array
    shares: Array  # [fine z], of the upper coarse node


class GridFields(NamedTuple, Generic[Array, Count]):
    """Fields [slot, field, ...] on one of the grids."""

    values: Array
    fields: Count  # of a slot
    size: Count  # of a field
    ny: Count
    nz: Count


def _upper_shares(fine: Grid, coarse: Grid, axis: int, voxels: bool) -> np.ndarray:
    n = fine.image_shape[axis]
    m = coarse.image_shape[axis]
    i = np.arange(fine.shape[axis])
    if m == n:
        return np.zeros(len(i))
    if voxels:
        return np.where(i < n, np.maximum((i + 1) * m - (i // 2 + 1) * n, 0) / m, 0)  # a margin is void
    return (i * m - i // 2 * n) / n


def _axis_taps(shares: np.ndarray, own: slice, stored_at: np.ndarray, halved: bool) -> Taps:
    """The coarse nodes around each of the `own` fine ones, by where they are stored."""
    places = stored_at.tolist()
    taps = []
    for i, share in enumerate(shares[own].tolist(), own.start):
        low = i // 2 if halved else i
        taps.append([(places[j], weight) for j, weight in [(low, 1 - share), (low + 1, share)] if weight])
    return taps


def _taps(fine: Grid, coarse: Grid, voxels: bool) -> list[Taps]:
    """The coarse planes around each of this rank's fine planes, and likewise the rows."""
    ny, my = fine.extents.ny, coarse.extents.ny
    nx, mx = fine.shape[0], coarse.shape[0]
    along_x = _upper_shares(fine, coarse, 0, voxels)
    along_y = _upper_shares(fine, coarse, 1, voxels) if fine.dimension == 3 else np.zeros(1)
    return [
        _axis_taps(along_x, fine.slab, coarse.stored_plane(np.arange(mx + 1) - coarse.slab.start), mx < nx),
        _axis_taps(along_y, slice(0, ny), np.arange(my + 1) % my, my < ny),
    ]


def _transposed(taps: Taps, count: int) -> Taps:
    result: Taps = [[] for _ in range(count)]
    for i, pairs in enumerate(taps):
        for j, weight in pairs:
            result[j].append((i, weight))
    return result


def _lines(
    weighting: Weighting[Pointer], source: GridFields[Pointer, Value], entries: Sequence[Value], taps: int
) -> Lines:
    """The source's rows that the table's entries reach: that of a plane, and in 3D that of a row."""
    sources, weight, _ = weighting
    of_plane = [entries[0] * taps + tap for tap in range(taps)]
    planes = [(sources[i] * source.ny * source.nz, weight[i]) for i in of_plane]
    if len(entries) == 1:
        return planes
    of_row = [entries[1] * taps + tap for tap in range(taps)]
    return [
        (start + sources[i] * source.nz, w * weight[i]) for (start, w), i in itertools.product(planes, of_row)
    ]


class _TargetRow(NamedTuple):
    """A row that a kernel writes."""

    field: Value  # counted through the slots
    x: Value
    y: Value
    lines: Lines  # the source's rows that it is mixed from


def _target_rows(
    k: Trace,
    source: GridFields[Pointer, Value],
    weighting: Weighting[Pointer],
    cases: Pointer,
    sharing: Sharing[Value],
    dimension: int,
    taps: int,
) -> Iterator[_TargetRow]:
    """Loop over a program's rows, if its slot has a case."""
    slot, x, y0, y1 = plane_part(k, sharing)
    with k.when(cases[slot] >= 0):
        for y in k.range(y0, y1):
            entries = [x] if dimension == 2 else [x, sharing.planes + y]
            lines = _lines(weighting, source, entries, taps)
            for field in k.range(slot * source.fields, (slot + 1) * source.fields):
                yield _TargetRow(field, x, y, lines)


def _mixed(values: Pointer, first: Value, lines: Lines, z: Value, mask: Value) -> Value:
    """The weighted sum of rows of the field that begins at `first`."""
    terms = [weight * values.load(first + start + z, mask) for start, weight in lines]
    return sum(terms[1:], terms[0])


def _halved(mix: Callable[[Value, Value], Value], shares: Pointer, run: Lanes, nz: Value) -> Value:
    """A run of coarse lanes, of the fine row that `mix(index, mask)` loads."""
    k = run.k
    z = run.z
    lanes = k.lanes
    left = (nz - 2 * z).to(torch.int32)
    # The last two lanes from `before` are the fine nodes that precede this run.
    before = 2 * k.where(z == 0, run.nz, z) - lanes
    masks = [
        (k.lane >= lanes - 2) & (k.lane < (nz - before).to(torch.int32)),
        k.lane < left,
        k.lane < left - lanes,
    ]
    upper = []
    lower = []
    for first, mask in zip((before, 2 * z, 2 * z + lanes), masks, strict=True):
        value = mix(first + k.lane, mask)
        upper.append(value * shares.load(first + k.lane, mask))
        lower.append(value - upper[-1])
    # A fine node gives its upper share to the next coarse node, which is two lanes on. Then add the pairs.
    front = lower[1] + k.shuffle(upper[0], upper[1], lanes - 2)
    back = lower[2] + k.shuffle(upper[1], upper[2], lanes - 2)
    return k.shuffle(front, back, 0, 2) + k.shuffle(front, back, 1, 2)


@kernel
def _restrict(
    k: Trace,
    coarse: GridFields[Pointer, Value],
    fine: GridFields[Pointer, Value],
    weighting: Weighting[Pointer],
    cases: Pointer,
    sharing: Sharing[Value],
    *,
    indexing: Indexing,
    taps: int,
    halve: bool,
) -> None:
    for field, x, y, lines in _target_rows(k, fine, weighting, cases, sharing, indexing.dimension, taps):
        first = field * fine.size
        mix = partial(_mixed, fine.values, first, lines)
        for z in k.range(0, coarse.nz, k.lanes):
            run = Lanes(k, z, coarse.nz)
            if halve:
                for (start, _), half in itertools.product(lines, (0, 1)):  # for the next row
                    fine.values.prefetch(first + start + 2 * (fine.nz + z) + half * k.lanes)
                value = _halved(mix, weighting.shares, run, fine.nz)
            else:
                value = mix(run.index, run.inside)
            run.store(coarse.values, field * coarse.size + (x * coarse.ny + y) * coarse.nz, value)


def _add_to_row(fine: GridFields[Pointer, Value], start: Value, run: Lanes, value: Value) -> None:
    run.prefetch(fine.values, [start + fine.nz])
    run.store(fine.values, start, run.load(fine.values, start) + value)


def _mixed_run(run: Lanes, values: Pointer, first: Value, lines: Lines, shift: int) -> Value:
    terms = [weight * run.load(values, first + start, shift) for start, weight in lines]
    return sum(terms[1:], terms[0])


@kernel
def _interpolate(
    k: Trace,
    fine: GridFields[Pointer, Value],
    coarse: GridFields[Pointer, Value],
    weighting: Weighting[Pointer],
    cases: Pointer,
    sharing: Sharing[Value],
    *,
    indexing: Indexing,
    halve: bool,
) -> None:
    rows = _target_rows(k, coarse, weighting, cases, sharing, indexing.dimension, INTERPOLATION_TAPS)
    for field, x, y, lines in rows:
        start = field * fine.size + (x * fine.ny + y) * fine.nz
        for z in k.range(0, coarse.nz, k.lanes):
            source = Lanes(k, z, coarse.nz)
            low = _mixed_run(source, coarse.values, field * coarse.size, lines, 0)
            if not halve:
                _add_to_row(fine, start, source, low)
                continue
            rise = _mixed_run(source, coarse.values, field * coarse.size, lines, 1) - low
            for half in (0, 1):
                run = Lanes(k, z * 2 + half * k.lanes, fine.nz)
                base, slope = (k.shuffle(v, v, half * k.lanes // 2, repeat=2) for v in (low, rise))
                share = weighting.shares.load(run.index, run.inside)
                _add_to_row(fine, start, run, base + slope * share)


def _on_grid(grid: Grid, values: Tensor) -> GridFields[Tensor, int]:
    return GridFields(values, values.shape[1], grid.size, grid.extents.ny, grid.extents.nz)


class Transfer:
    """Between two grids, for fields [slot, field, ...]. They sit on nodes, or on `voxels`."""

    def __init__(self, fine: Grid, coarse: Grid, voxels: bool = False) -> None:
        self.fine = fine
        self.coarse = coarse
        self._taps = _taps(fine, coarse, voxels)
        self._shares = fine.device.tensor(_upper_shares(fine, coarse, -1, voxels))
        self._halve = coarse.shape[-1] < fine.shape[-1]

    def _weighting(self, axes: list[Taps], taps: int) -> Weighting[Tensor]:
        """Entries with fewer taps are filled up with weightless repeats."""
        rows = []
        for pairs in itertools.chain(*axes):
            repeat = (pairs[0][0] if pairs else 0, 0.0)
            rows.append(pairs + [repeat] * (taps - len(pairs)))
        table = np.array(rows)
        device = self.fine.device
        return Weighting(
            device.tensor(table[..., 0], torch.int32), device.tensor(table[..., 1]), self._shares
        )

    def restrict(self, out: Tensor, field: Tensor, cases: Tensor) -> list[Launch]:
        """Each rank scatters its own planes. What lands on another rank's is sent there and added."""
        fine, coarse = self.fine, self.coarse
        planes, my, _ = coarse.extents
        axes = [_transposed(taps, count) for taps, count in zip(self._taps, (planes, my), strict=True)]
        taps = max(RESTRICTION_TAPS, *map(len, itertools.chain(*axes)))
        launch = _restrict.bind(
            len(out) * planes * coarse.plane_programs,
            _on_grid(coarse, out),
            _on_grid(fine, field),
            self._weighting(axes, taps),
            cases,
            Sharing(planes, my, coarse.plane_programs),
            indexing=fine.indexing,
            taps=taps,
            halve=self._halve,
            **fine.options(len(out)),
        )
        if not fine.has_ghosts:
            return [launch]
        if coarse.has_ghosts:
            return [launch, coarse.halo(out).fold]
        return [launch, partial(fine.ranks.sum_, out)]

    def interpolate(self, out: Tensor, field: Tensor, cases: Tensor) -> list[Launch]:
        """Add the coarse field to `out`."""
        fine, coarse = self.fine, self.coarse
        launch = _interpolate.bind(
            len(out) * fine.owned * fine.plane_programs,
            _on_grid(fine, out),
            _on_grid(coarse, field),
            self._weighting(self._taps, INTERPOLATION_TAPS),
            cases,
            Sharing(fine.owned, fine.extents.ny, fine.plane_programs),
            indexing=fine.indexing,
            halve=self._halve,
            **fine.options(len(out)),
        )
        return [coarse.halo(field).fill, launch] if coarse.has_ghosts else [launch]
