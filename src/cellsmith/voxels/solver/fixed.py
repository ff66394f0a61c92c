"""The values that a mirrored grid holds at zero on its faces.

A reflection in a face leaves the mirrored image as it is, and keeps or reverses each unit load. So each
component of the solution is even or odd about that face. An even one is free there, and an odd one is zero.
For a conductor that fixes the two faces across the gradient and insulates the others. For a stiffness it
gives the mixed uniform conditions: a stretch fixes each face's normal displacement, and the shear xy fixes
the tangential ones on the faces across x and y, and the normal one on those across z.
"""

from functools import reduce
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.kernels.launch import Array, Count, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.voxels.boundary import MIRROR
from cellsmith.voxels.physics.physics import AXES, Physics
from cellsmith.voxels.solver import pointwise
from cellsmith.voxels.solver.grid import Grid, Launch


def reversed_loads(physics: Physics) -> np.ndarray:
    """[case, axis]: whether the reflection across an axis reverses a unit load."""
    return np.array([[name.count(axis) == 1 for axis in AXES[: physics.dimension]] for name in physics.names])


def odd_components(physics: Physics) -> np.ndarray:
    """[case, component, axis]: whether a component of the solution is odd about the faces across an axis."""
    normal = [[along == axis for axis in range(physics.dimension)] for along in physics.component_axes]
    return reversed_loads(physics)[:, None] ^ np.array(normal)


def odd_axes(physics: Physics) -> np.ndarray:
    """The same as [case, component], with a bit for each axis."""
    return odd_components(physics) @ 2 ** np.arange(physics.dimension)


def face_axes(grid: Grid, planes: slice) -> np.ndarray:
    """For each node of some planes, a bit for each axis on whose mirrored faces it lies."""
    bits = [np.zeros(count, np.uint8) for count in grid.shape]
    if grid.boundary == MIRROR:
        for axis, along in enumerate(bits):
            along[[0, -1]] = 1 << axis
    return reduce(np.bitwise_or.outer, [bits[0][planes], *bits[1:]]).ravel()


class FaceNodes(NamedTuple, Generic[Array, Count]):
    places: Array  # in a field
    axes: Array  # as from `face_axes`
    listed: Count


@kernel
def _zero(
    k: Trace,
    field: Pointer,
    nodes: FaceNodes[Pointer, Value],
    odd: Pointer,
    cases: Pointer,
    size: Value,
    *,
    components: int,
) -> None:
    slot = pointwise.slot_of(k, nodes.listed)
    case = cases[slot]
    with k.when(case >= 0):
        for i, entry, _, inside in pointwise.walk(k, nodes.listed, components):
            is_odd = odd[case * components + i] & nodes.axes.load(entry, inside) > 0
            field.store((slot * components + i) * size + nodes.places.load(entry, inside), 0, is_odd)


def _face_nodes(grid: Grid) -> FaceNodes[Tensor, int]:
    """Those of this rank's slab."""
    axes = face_axes(grid, grid.slab)
    places = np.flatnonzero(axes)
    device = grid.device
    return FaceNodes(
        device.tensor(places, torch.int64), device.tensor(axes[places], torch.int64), len(places)
    )


class FixedValues:
    """Of one grid. A periodic one has none."""

    def __init__(self, grid: Grid, physics: Physics) -> None:
        self.grid = grid
        self._nodes = None
        if grid.boundary == MIRROR:
            self._nodes = _face_nodes(grid)
            self._odd_axes = grid.device.tensor(odd_axes(physics), torch.int64)

    def zero(self, field: Tensor, cases: Tensor) -> list[Launch]:
        """Clear them in a field [slot, component, ...]."""
        if self._nodes is None:
            return []
        slots, components = field.shape[:2]
        launch = _zero.bind(
            slots * pointwise.programs(self.grid.device, self._nodes.listed),
            field,
            self._nodes,
            self._odd_axes,
            cases,
            self.grid.size,
            components=components,
            **self.grid.pointwise_options(slots),
        )
        return [launch]
