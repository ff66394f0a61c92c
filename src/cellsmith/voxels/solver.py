"""The cell problem on one grid: for each unit strain E, find the periodic u with K (u + E x) = 0.

Lengths are in units of the shortest voxel edge, and K is scaled by the voxel's volume, so that the effective
tensor is the mean over voxels of s_e u_i^T K_e u_j. Everything is allocated once.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from cellsmith.core.loop import DeviceLoop
from cellsmith.voxels import cg
from cellsmith.voxels.cg import ConjugateGradients, Outcome
from cellsmith.voxels.element import Element
from cellsmith.voxels.energy import Energies
from cellsmith.voxels.grid import Grid
from cellsmith.voxels.multigrid import Multigrid
from cellsmith.voxels.operator import STRAINED, Operator

BATCHED_NODES = {"cpu": 20_000, "cuda": 2_200_000}  # up to here, all cases run at once, to save launches


def slots_for(grid: Grid, element: Element) -> int:
    return element.cases if grid.voxels <= BATCHED_NODES[grid.device.where.type] * grid.ranks.size else 1


class Solver:
    """`materials` are one or two isotropic Voigt stiffnesses, or conductivities, of a size near 1."""

    def __init__(self, grid: Grid, *materials: np.ndarray, elastic: bool) -> None:
        self.grid, self.element = grid, Element(grid.dimension, elastic)
        self.operator = Operator(grid, self.element, materials, slots_for(grid, self.element))
        self.scale = self.operator.scale
        self.u = self.operator.field(self.element.cases)
        self.energies = Energies(self.operator, self.u)
        multigrid = Multigrid(self.operator)
        self._setup = [grid.halo(self.scale).fill, *multigrid.setup]
        self.cg = ConjugateGradients(multigrid.levels[0], multigrid)
        self._loops: dict[tuple[int, int], DeviceLoop] = {}
        self._order = torch.arange(self.element.cases, device=grid.device.where)

    def set_scale(self, scale: torch.Tensor | None = None) -> None:
        """Take this rank's scales, or those written into `self.scale`, and set the multigrid up for them."""
        if scale is not None:
            self.grid.own(self.scale).copy_(scale)
        for launch in self._setup:
            launch()

    def solve(
        self, tolerance: float, cases: Iterable[int] | None = None, *, confirm: bool = True,
        floor: float = 1e-9, limit: int = 1000,
    ) -> Outcome:  # fmt: skip
        """Improve `self.u` until each case's C_ii is within `tolerance` x max(C_ii, floor)."""
        chosen = list(range(self.element.cases) if cases is None else cases)
        return self._run(self.u, None, chosen, (tolerance, floor * self.grid.voxels, confirm, limit))

    def solve_forced(
        self, u: torch.Tensor, b: torch.Tensor, tolerance: float, cases: Iterable[int] | None = None, *,
        confirm: bool = True, limit: int = 1000,
    ) -> Outcome:  # fmt: skip
        """Improve u until the energy of its error in K u = b is `tolerance` times its own. Reuse u and b."""
        return self._run(
            u, b, list(range(len(u)) if cases is None else cases), (tolerance, 0.0, confirm, limit)
        )

    def _run(self, u: torch.Tensor, b: torch.Tensor | None, cases: Sequence[int], settings: tuple) -> Outcome:
        key = (u.data_ptr(), 0 if b is None else b.data_ptr())
        loop = self._loops.pop(key, None) or self.cg.loop(u, b)
        self._loops = dict([*self._loops.items(), (key, loop)][-8:])
        self.grid.halo(u).fill()
        slots, states = self.operator.slots, np.zeros((len(cases), cg.ENERGY + 1))
        for first in range(0, len(cases), slots):
            states[first : first + slots] = self.cg.run(loop, list(cases[first : first + slots]), *settings)
        return Outcome(
            states[:, cg.STEPS].astype(int), states[:, cg.ERROR], states[:, cg.STATUS] == cg.CONVERGED
        )

    def tensor(self) -> torch.Tensor:
        """The effective tensor, from the energy of `self.u`: float64, on the device."""
        return self.energies.tensor()

    def loads(self, scale: torch.Tensor, out: torch.Tensor, first: int = 0) -> torch.Tensor:
        """out[j] = -K(scale) (u + E x) for the cases first + j: the loads that a change of scale causes."""
        self.grid.halo(scale).fill()
        slots = self.operator.slots
        for j in range(0, len(out), slots):
            cases = self._order[:slots] + (first + j)
            cases = torch.where(cases < first + len(out), cases, -1)
            for launch in self.operator.bind(
                STRAINED, out[j:], self.u, self.u, cases, self.cg.sums[1], scale=scale
            ):
                launch()
        return out
