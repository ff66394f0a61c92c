"""The phase-field energy R = w (eta INT |grad rho|^2 + INT rho^2 (1 - rho)^2 / eta) on a cell of unit volume.

eta is the interface's width. For a nodal density both integrals are exact for the interpolant: the first
is diagonal in the element's modes, and three Gauss points an axis integrate the second. For a density on
voxels they are sums of differences and of values. Derivatives come multiplied by the number of voxels.
"""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.physics.physics import Conduction
from cellsmith.voxels.solver.grid import Grid, Indexing, Tiling
from cellsmith.voxels.solver.stencil import Box, butterflies, element_pair

GAUSS = ((-math.sqrt(0.6), 5 / 18), (0.0, 8 / 18), (math.sqrt(0.6), 5 / 18))  # points, and weights of a mean
NODE_CURVATURE = 3  # over the well's depth

Density = TypeVar("Density", Value, Tensor)
Modes = Sequence[Value]  # of one field in one element: the coefficients of a polynomial in t


class NodalFields(NamedTuple, Generic[Array]):
    rho: Array
    direction: Array  # of a Hessian product, and otherwise unused


def _well(rho: Density, direction: Density | None = None) -> tuple[Density, Density]:
    """W and W', or with a direction v, W'' v^2 and W'' v."""
    bump = rho - rho * rho
    if direction is None:
        return bump * bump, bump * (2 - 4 * rho)
    force = (2 - 12 * bump) * direction
    return force * direction, force


def _well_means(fields: Sequence[Modes]) -> tuple[Number, list[Number]]:
    """Element means of the well's energy, and of its force times each power of t. An axis goes at a time."""
    half = len(fields[0]) // 2
    if half == 0:
        well, force = _well(*(modes[0] for modes in fields))
        return well, [force]
    energy: Number = 0
    moments: list[Number] = [0] * (2 * half)
    for t, weight in GAUSS:
        part, forces = _well_means([_section(modes, t) for modes in fields])
        energy = energy + weight * part
        terms = [weight * force for force in forces] + [weight * t * force for force in forces]
        moments = [moment + term for moment, term in zip(moments, terms, strict=True)]
    return energy, moments


def _section(modes: Modes, t: float) -> Modes:
    """The polynomial in the other axes, where the first is at t."""
    half = len(modes) // 2
    return [modes[m] + t * modes[half + m] for m in range(half)]


def _element(fields: Sequence[Modes], stiffness: Pointer, depth: Value) -> tuple[Value, list[Value]]:
    """Its energy, and the force on each mode. The gradient term acts on the last field."""
    share = 1 / len(fields[0])
    well, moments = _well_means([[mode * share for mode in modes] for modes in fields])
    springs = [stiffness[m].to(mode.dtype) * mode for m, mode in enumerate(fields[-1])]
    forces = [2 * spring + depth * share * moment for spring, moment in zip(springs, moments, strict=True)]
    energy = depth * well + sum(spring * mode for spring, mode in zip(springs, fields[-1], strict=True))
    return energy, forces


@kernel
def _nodal(
    k: Trace,
    out: Pointer,
    sums: Pointer,
    given: NodalFields[Pointer],
    stiffness: Pointer,
    depth: Value,
    tiling: Tiling[Pointer, Value],
    *,
    indexing: Indexing,
    second: bool,
) -> None:
    """Add the nodal forces to `out`. As in the operator, a lane computes both elements around its node."""
    box = Box(k, tiling, k.program, indexing)
    fields = [given.rho, given.direction] if second else [given.rho]
    depth = depth.to(given.rho.dtype)
    running = k.variable(0, torch.float64, wide=True)
    for row in box.rows(below=1):
        for run in box.runs():
            pairs = [element_pair(run, field, [row.starts]) for field in fields]
            _, below = _element([pair[0] for pair in pairs], stiffness, depth)
            energy, above = _element([pair[1] for pair in pairs], stiffness, depth)
            lines = [below[m] + above[m] + below[m + 1] - above[m + 1] for m in range(0, len(above), 2)]
            masks = box.line_masks(row, run)
            for start, force, mask in zip(row.starts, butterflies(lines, back=True), masks, strict=True):
                out.store(start + run.index, out.load(start + run.index, mask) + force, mask)
            running += k.where(masks[0], energy, 0)
    sums[k.program] = k.sum(running)


class Interface(NamedTuple):
    weight: float
    width: float  # eta, on the cell of unit volume


class InterfaceEnergy:
    def __init__(self, grid: Grid, interface: Interface, nodal: bool) -> None:
        edges = np.array(grid.spacing) / (grid.voxels * math.prod(grid.spacing)) ** (1 / grid.dimension)
        self.grid = grid
        self.nodal = nodal
        self._edges = tuple(edges.tolist())
        self._depth = float(interface.weight / interface.width)  # of the double well
        self._tension = float(interface.weight * interface.width)  # the gradient term's weight
        laplacian = Element(Conduction(grid.dimension)).matrix(np.eye(grid.dimension), self._edges)
        self._stiffness = grid.device.tensor(self._tension * laplacian.diagonal(), torch.float64)
        self._tiling = grid.tiling()
        # A well this deep, with its gradient term, resists the change of one value about so much.
        self.curvature = NODE_CURVATURE * self._depth
        self._sums = grid.device.zeros(self._tiling.tiles, dtype=torch.float64)
        # Among ranks, rho and a direction are each copied to a field that has ghost planes.
        self._padded = [grid.field() for _ in range(2 if grid.ranks.size > 1 else 0)]
        self._halos = [grid.halo(field) for field in self._padded]

    def _with_ghosts(self, field: Tensor, slot: int) -> Tensor:
        if not self._padded:
            return field
        self.grid.own(self._padded[slot]).copy_(field)
        self._halos[slot].fill()
        return self._padded[slot]

    def add_gradient(self, rho: Tensor, out: Tensor) -> Tensor:
        """Add the gradient to `out`, and return R."""
        energy = self._add(out, self._with_ghosts(rho, 0), None)
        return self.grid.ranks.sum_(energy) / self.grid.voxels

    def add_product(self, rho: Tensor, direction: Tensor, out: Tensor) -> None:
        """Add the Hessian at rho times a direction to `out`."""
        self._add(out, self._with_ghosts(rho, 0), self._with_ghosts(direction, 1))

    def _add(self, out: Tensor, rho: Tensor, direction: Tensor | None) -> Tensor:
        return self._on_nodes(out, rho, direction) if self.nodal else self._on_voxels(out, rho, direction)

    def _on_nodes(self, out: Tensor, rho: Tensor, direction: Tensor | None) -> Tensor:
        _nodal(
            self._tiling.tiles,
            out,
            self._sums,
            NodalFields(rho, rho if direction is None else direction),
            self._stiffness,
            self._depth,
            self._tiling,
            indexing=self.grid.indexing,
            second=direction is not None,
            lanes=self.grid.lanes,
        )
        return self._sums.sum()

    def _on_voxels(self, out: Tensor, rho: Tensor, direction: Tensor | None) -> Tensor:
        own = self.grid.own
        well, force = _well(own(rho), None if direction is None else own(direction))
        out.add_(force, alpha=self._depth)
        energy = self._depth * well.sum(dtype=torch.float64)
        field = rho if direction is None else direction
        for axis, edge in enumerate(self._edges):
            rise = field.roll(-1, axis).sub_(field)
            tension = self._tension / edge**2
            out.add_(own(rise.roll(1, axis).sub_(rise)), alpha=2 * tension)
            energy += tension * own(rise).square().sum(dtype=torch.float64)
        return energy
