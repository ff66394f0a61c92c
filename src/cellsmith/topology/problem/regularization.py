"""The phase-field energy R = w (eta INT |grad rho|^2 + INT rho^2 (1 - rho)^2 / eta) on a cell of unit volume.

eta is the voxel's longest edge. For a nodal density both integrals are exact for the interpolant: the first
is diagonal in the element's modes, and three Gauss points an axis integrate the second. For a density on
voxels they are sums of differences and of values. Derivatives come multiplied by the number of voxels.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.physics.physics import Conduction
from cellsmith.voxels.solver.grid import Grid, Indexing, Tiling
from cellsmith.voxels.solver.stencil import Box, butterflies, element_pair

GAUSS = ((-math.sqrt(0.6), 5 / 18), (0.0, 8 / 18), (math.sqrt(0.6), 5 / 18))


def _well(rho: Any, direction: Any = None) -> tuple[Any, Any]:
    """W and W', or with a direction v, W'' v^2 and W'' v."""
    bump = rho - rho * rho
    if direction is None:
        return bump * bump, bump * (2 - 4 * rho)
    force = (2 - 12 * bump) * direction
    return force * direction, force


def _integrals(fields: Sequence[list[Any]]) -> tuple[Any, list[Any]]:
    """Element means of the well's energy, and of its force times each power of t, from polynomials in t."""
    if (half := len(fields[0]) // 2) == 0:
        energy, force = _well(*(field[0] for field in fields))
        return energy, [force]
    energy, moments = 0, [0] * 2 * half
    for t, weight in GAUSS:
        part, forces = _integrals([[f[m] + t * f[half + m] for m in range(half)] for f in fields])
        energy = energy + weight * part
        terms = [weight * force for force in forces] + [weight * t * force for force in forces]
        moments = [moment + term for moment, term in zip(moments, terms, strict=True)]
    return energy, moments


@kernel
def _nodal(
    k: Trace, out: Pointer, sums: Pointer, rho: Pointer, direction: Pointer, stiffness: Pointer, depth: Value,
    tiling: Tiling[Pointer, Value], *, indexing: Indexing, second: bool,
) -> None:  # fmt: skip
    """Add the nodal forces to `out`. As in the operator, a lane computes both elements around its node."""
    box, corners = Box(k, tiling, k.program, indexing), 1 << indexing.dimension
    running = k.variable(0, torch.float64, wide=True)
    for row in box.rows(below=1):
        for run in box.runs():
            pairs = [element_pair(run, f, [row.starts]) for f in (rho, direction)[: 1 + second]]
            sides = []
            for fields in zip(*pairs, strict=True):
                well, moments = _integrals([[mode * (1 / corners) for mode in modes] for modes in fields])
                springs = [stiffness[m] * mode for m, mode in enumerate(fields[-1])]
                sides.append(
                    [2 * s + depth * (1 / corners) * w for s, w in zip(springs, moments, strict=True)]
                )
            lines = [
                sides[0][m] + sides[1][m] + sides[0][m + 1] - sides[1][m + 1] for m in range(0, corners, 2)
            ]
            masks = box.line_masks(row, run)
            for start, force, mask in zip(row.starts, butterflies(lines, back=True), masks, strict=True):
                out.store(start + run.index, out.load(start + run.index, mask) + force, mask)
            energy = depth * well + sum(s * mode for s, mode in zip(springs, fields[-1], strict=True))
            running += k.where(masks[0], energy, 0)  # of the element above the node
    sums[k.program] = k.sum(running)


class PhaseField:
    def __init__(self, grid: Grid, weight: float, nodal: bool) -> None:
        self.grid, self.nodal = grid, nodal
        edges = np.array(grid.spacing) / (grid.voxels * math.prod(grid.spacing)) ** (1 / grid.dimension)
        self._depth, self._tension = float(weight / edges.max()), float(weight * edges.max())
        self._edges = tuple(edges.tolist())
        laplacian = Element(Conduction(grid.dimension)).matrix(np.eye(grid.dimension), self._edges)
        self._stiffness = grid.device.tensor(self._tension * laplacian.diagonal(), torch.float64)
        self._tiling = grid.tiling()
        self._sums = grid.device.zeros(self._tiling.tiles, dtype=torch.float64)
        self._padded = [grid.field(dtype=torch.float64) for _ in range(2 * (grid.ranks.size > 1))]
        self._halos = [grid.halo(field) for field in self._padded]

    def _with_ghosts(self, field: torch.Tensor, slot: int) -> torch.Tensor:
        if not self._padded:
            return field
        self.grid.own(self._padded[slot]).copy_(field)
        self._halos[slot].fill()
        return self._padded[slot]

    def add_gradient(self, rho: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Add the gradient to `out`, and return R."""
        return self.grid.ranks.sum_(self._add(out, [self._with_ghosts(rho, 0)])) / self.grid.voxels

    def add_product(self, rho: torch.Tensor, direction: torch.Tensor, out: torch.Tensor) -> None:
        """Add the Hessian at rho times a direction to `out`."""
        self._add(out, [self._with_ghosts(rho, 0), self._with_ghosts(direction, 1)])

    def _add(self, out: torch.Tensor, fields: list[torch.Tensor]) -> torch.Tensor:
        grid = self.grid
        if self.nodal:
            _nodal(
                self._tiling.tiles, out, self._sums, fields[0], fields[-1], self._stiffness, self._depth,
                self._tiling, indexing=grid.indexing, second=len(fields) > 1,
                lanes=grid.lanes,
            )  # fmt: skip
            return self._sums.sum()
        well, force = _well(*map(grid.own, fields))
        out.add_(force, alpha=self._depth)
        energy = self._depth * well.sum()
        for axis, edge in enumerate(self._edges):
            rise, tension = fields[-1].roll(-1, axis).sub_(fields[-1]), self._tension / edge**2
            out.add_(grid.own(rise.roll(1, axis).sub_(rise)), alpha=2 * tension)
            energy += tension * grid.own(rise).square().sum()
        return energy
