"""A second coarse space for multigrid: the rigid motions Z of the solid's lumps.

A coarse grid joins branches that nearly touch, so it cannot move one without the other, and such motions are
the slow modes of a barely connected foam. So a cycle also adds Z (Z^T K Z)^-1 Z^T r. Every rank finds the
same lumps, and keeps the whole dense inverse.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.kernels.launch import Array, Count, kernel
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.voxels.solver.grid import Grid, Launch
from cellsmith.voxels.solver.lumps import OUTSIDE, Lumps, Motions, coarse_inverses, find_lumps, rigid_motions
from cellsmith.voxels.solver.operator import Operator

MOTIONS_A_ROOT = 2.0  # of the voxels, at most: the dense inverse then costs a step less than a field does
MOST_MOTIONS = 2_000  # and making it takes under a second


class LumpNodes(NamedTuple, Generic[Array, Count]):
    """This rank's nodes, lump by lump."""

    places: Array  # in a field
    arms: Array  # [axis, node]
    starts: Array  # [lump + 1]
    listed: Count
    lumps: Count
    size: Count  # of a field


class CoarseInverses(NamedTuple, Generic[Array]):
    matrices: Array  # [set of fixed values, lump x motion, lump x motion]
    of_case: Array  # its set


class _NodeRun(NamedTuple):
    offsets: list[Value]  # of each component, in the fields of all slots
    inside: Value
    shapes: list[dict[int, Number]]  # for each motion, how far it moves the components that it moves


def _runs(k: Trace, nodes: LumpNodes[Pointer, Value], motions: Motions) -> Iterator[_NodeRun]:
    """Loop over the nodes of a program's lump, in its slot."""
    components = 1 + max(i for terms in motions for i, _, _ in terms)
    slot = k.program // nodes.lumps
    lump = k.program % nodes.lumps
    stop = nodes.starts[lump + 1]
    for first in k.range(nodes.starts[lump], stop, k.lanes):
        entry = first + k.lane
        inside = entry < stop
        place = nodes.places.load(entry, inside)
        arms: dict[int | None, Number] = {None: 1}
        for axis in range(components):
            arms[axis] = nodes.arms.load(axis * nodes.listed + entry, inside)
        shapes = [{i: sign * arms[axis] for i, axis, sign in terms} for terms in motions]
        yield _NodeRun(
            [(slot * components + i) * nodes.size + place for i in range(components)], inside, shapes
        )


@kernel
def _resultants(
    k: Trace, out: Pointer, r: Pointer, nodes: LumpNodes[Pointer, Value], *, motions: Motions
) -> None:
    """out [slot, lump, motion] = Z^T r."""
    sums = [k.variable(0, torch.float64, wide=True) for _ in motions]
    for run in _runs(k, nodes, motions):
        forces = [r.load(offset, run.inside) for offset in run.offsets]
        for running, shape in zip(sums, run.shapes, strict=True):
            running += sum(length * forces[i] for i, length in shape.items())
    for number, running in enumerate(sums):
        out[k.program * len(motions) + number] = k.sum(running)


@kernel
def _move(
    k: Trace,
    u: Pointer,
    resultants: Pointer,
    inverses: CoarseInverses[Pointer],
    cases: Pointer,
    nodes: LumpNodes[Pointer, Value],
    *,
    motions: Motions,
) -> None:
    """u += Z inverse resultants."""
    slot = k.program // nodes.lumps
    width = nodes.lumps * len(motions)
    with k.when(cases[slot] >= 0):
        first_row = inverses.of_case[cases[slot]] * width + k.program % nodes.lumps * len(motions)
        sums = [k.variable(0, torch.float64, wide=True) for _ in motions]
        for first in k.range(0, width, k.lanes):
            column = first + k.lane
            resultant = resultants.load(slot * width + column, column < width)
            for row, running in enumerate(sums):
                running += (
                    inverses.matrices.load((first_row + row) * width + column, column < width) * resultant
                )
        amounts = [k.sum(running).to(u.dtype) for running in sums]
        for run in _runs(k, nodes, motions):
            values = [u.load(offset, run.inside) for offset in run.offsets]
            for amount, shape in zip(amounts, run.shapes, strict=True):
                for i, length in shape.items():
                    values[i] += amount * length
            for offset, value in zip(run.offsets, values, strict=True):
                u.store(offset, value, run.inside)


def _own_nodes(grid: Grid, lumps: Lumps) -> LumpNodes[Tensor, int]:
    plane = math.prod(grid.shape[1:])
    own = slice(grid.slab.start * plane, grid.slab.stop * plane)
    number = lumps.number[own]
    places = np.flatnonzero(number != OUTSIDE)
    places = places[number[places].argsort(kind="stable")]
    device = grid.device
    return LumpNodes(
        places=device.tensor(places, torch.int64),
        arms=device.tensor(np.ascontiguousarray(lumps.arm[own][places].T)),
        starts=device.tensor(number[places].searchsorted(np.arange(lumps.total + 1)), torch.int64),
        listed=len(places),
        lumps=lumps.total,
        size=grid.size,
    )


def rigid_correction(operator: Operator, u: Tensor, r: Tensor, cases: Tensor) -> list[Launch]:
    """Launches that add the correction for r to u. There are none for a solid of too many lumps."""
    grid = operator.grid
    device = grid.device
    whole = device.zeros(len(operator.scale), *grid.shape)
    whole[:, grid.slab] = grid.own(operator.scale)
    scales = grid.ranks.sum_(whole).cpu().numpy()
    motions = rigid_motions(operator.element.physics)
    most = min(MOST_MOTIONS, MOTIONS_A_ROOT * math.sqrt(grid.voxels)) // len(motions)
    lumps = find_lumps(grid, scales.sum(0), int(most))
    if lumps is None:
        return []
    matrices, of_case = coarse_inverses(operator, scales, lumps)
    inverses = CoarseInverses(device.tensor(matrices, torch.float64), device.tensor(of_case, torch.int64))
    nodes = _own_nodes(grid, lumps)
    resultants = device.zeros(len(u), lumps.total, len(motions), dtype=torch.float64)
    programs = len(u) * lumps.total
    return [
        _resultants.bind(programs, resultants, r, nodes, motions=motions),
        partial(grid.ranks.sum_, resultants),
        _move.bind(programs, u, resultants, inverses, cases, nodes, motions=motions),
    ]
