"""Design fields: contiguous, with this rank's planes [owned, ny(, nz)] and no ghosts.

The functions here are the only ones that move such a field between ranks, or between grids.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from cellsmith.core.ranks import Message
from cellsmith.voxels.labels import plane_runs
from cellsmith.voxels.solver.grid import Grid

GAUSSIAN_REACH = 3  # standard deviations, beyond which a Gaussian is cut off
NARROWEST_BLUR = 0.45  # samples; linear interpolation is already as wide as a Gaussian of 0.41


class GridField(NamedTuple):
    grid: Grid
    values: torch.Tensor


def new_field(grid: Grid, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    return grid.own(grid.field(dtype=dtype))


def mean_product(grid: Grid, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The mean of a b over the whole cell."""
    return grid.ranks.sum_(torch.dot(a.view(-1), b.view(-1))) / grid.voxels


def _exchange(grid: Grid, send: list[Message], receive: list[Message]) -> None:
    me = grid.ranks.rank
    sources = [block for block, rank in send if rank == me]
    targets = [block for block, rank in receive if rank == me]
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
    outgoing = [(block.contiguous(), rank) for block, rank in send if rank != me]
    incoming = [(block, rank) for block, rank in receive if rank != me]
    if outgoing or incoming:
        wait = grid.ranks.swap(outgoing, incoming)
        wait()


def window(
    grid: Grid, field: torch.Tensor, spans: Sequence[tuple[int, int]], out: torch.Tensor | None = None
) -> torch.Tensor:
    """The planes from spans[rank][0] up to spans[rank][1] of the endlessly repeated field."""
    me = grid.ranks.rank
    period = grid.shape[0]
    if out is None:
        out = field.new_empty(spans[me][1] - spans[me][0], *field.shape[1:])
    send: list[Message] = []
    receive: list[Message] = []
    for receiver, (low, high) in enumerate(spans):
        senders = range(grid.ranks.size) if receiver == me else [me]
        origins = range(low // period * period, high, period)
        for origin, sender in itertools.product(origins, senders):
            start = origin + grid.cuts[sender]
            first = max(low, start)
            last = min(high, origin + grid.cuts[sender + 1])
            if first < last and sender == me:
                send.append((field[first - start : last - start], receiver))
            if first < last and receiver == me:
                receive.append((out[first - low : last - low], sender))
    _exchange(grid, send, receive)
    return out


def mirrored(grid: Grid, field: torch.Tensor, axis: int, nodal: bool) -> torch.Tensor:
    """The mirror image in the plane through node 0. Nodes go from i to -i, and voxels to -1 - i."""
    if axis > 0:
        return field.flip(axis).roll(1, axis) if nodal else field.flip(axis)
    shift = 1 if nodal else 0
    spans = [(shift - stop, shift - start) for start, stop in itertools.pairwise(grid.cuts)]
    return window(grid, field, spans).flip(0)


def swapped(grid: Grid, field: torch.Tensor, a: int, b: int) -> torch.Tensor:
    """The field, or a view of it, with the axes a < b exchanged. They must be equally long."""
    if a > 0 or grid.ranks.size == 1:
        return field.transpose(a, b)
    blocks = field.transpose(0, b).split(np.diff(grid.cuts).tolist())
    parts = [field.new_empty(block.transpose(0, b).shape) for block in blocks]
    send = [(block, rank) for rank, block in enumerate(blocks)]
    receive = [(part, rank) for rank, part in enumerate(parts)]
    _exchange(grid, send, receive)
    return torch.cat(parts, b)


def to_host(grid: Grid, field: torch.Tensor) -> np.ndarray:
    """A copy of the whole field on the first of the grid's ranks, and an empty array on the others."""
    # NumPy asks for huge pages, so a large copy faults far less often than into PyTorch's memory.
    own = np.empty(field.shape, torch.empty(0, dtype=field.dtype).numpy().dtype)
    torch.from_numpy(own).copy_(field)
    parts = grid.ranks.gather(own) or [np.zeros(0)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _uploaded(grid: Grid, source: np.ndarray, planes: np.ndarray) -> torch.Tensor:
    """These planes of a host array, on the device. The host copies only a few at a time."""
    field = grid.device.zeros(len(planes), *source.shape[1:], dtype=torch.float64)
    for run in plane_runs(slice(0, len(planes)), source.shape):
        field[run] = grid.device.tensor(source[planes[run]], torch.float64)
    return field


class _Resampling(NamedTuple):
    """Along one axis: for each new sample, the old ones around it and their weights."""

    around: np.ndarray
    weights: np.ndarray


def _resampling(old: int, new: int, shift: float, blur: float) -> _Resampling:
    """Sample i of so many is at (i + shift) / count."""
    places = (np.arange(new)[:, None] + shift) * old / new - shift
    hat = max(old / new, 1)
    width = blur * old
    blurred = width > NARROWEST_BLUR
    reach = math.ceil(GAUSSIAN_REACH * width if blurred else hat)
    around = np.floor(places).astype(int) + np.arange(1 - reach, 1 + reach)
    apart = abs(around - places)
    weights = np.exp(-0.5 * (apart / width) ** 2) if blurred else np.maximum(1 - apart / hat, 0)
    return _Resampling(around, weights / weights.sum(1, keepdims=True))


def resampled(
    grid: Grid, source: np.ndarray | GridField, nodal: bool, blur: Sequence[float] = (0, 0, 0)
) -> torch.Tensor:
    """Interpolate a whole host array, or a field on another grid, periodically.

    That is done linearly or, with a `blur` for each axis as a share of the cell, by a Gaussian of that width.
    """
    shape = source.shape if isinstance(source, np.ndarray) else source.grid.shape
    shift = 0.0 if nodal else 0.5
    axes = [_resampling(shape[axis], new, shift, blur[axis]) for axis, new in enumerate(grid.shape)]
    around, weights = axes[0]
    spans = [(int(around[a, 0]), int(around[b - 1, -1]) + 1) for a, b in itertools.pairwise(grid.cuts)]
    low, high = spans[grid.ranks.rank]
    if isinstance(source, np.ndarray):
        field = _uploaded(grid, source, np.arange(low, high) % shape[0])
    else:
        field = window(source.grid, source.values, spans if source.grid.ranks.size > 1 else [(low, high)])
    axes[0] = _Resampling(around[grid.slab] - low, weights[grid.slab])
    for around, weights in axes:  # each pass takes the first axis, and leaves it last
        matrix = np.zeros((len(field), len(around)))
        np.add.at(matrix, (around % len(field), np.arange(len(around))[:, None]), weights)
        field = torch.tensordot(field, grid.device.tensor(matrix, torch.float64), ([0], [0]))
    return field.clamp_(0, 1)
