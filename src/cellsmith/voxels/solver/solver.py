"""The cell problem on one grid: for each unit strain E, find the periodic u with K (u + E x) = 0.

Lengths are in units of the shortest voxel edge, and K is scaled by the voxel's volume, so that the effective
tensor is the mean over voxels of s_e u_i^T K_e u_j. Everything is allocated once.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch

from cellsmith.core.loop import DeviceLoop
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.solver import cg
from cellsmith.voxels.solver.cg import ConjugateGradients, Outcome, Stop
from cellsmith.voxels.solver.energy import Energies
from cellsmith.voxels.solver.green import Green
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.multigrid import Level, Multigrid
from cellsmith.voxels.solver.operator import STRAINED, Operator

Progress = Callable[[int, str], None]  # cases done, and a text
CAUTION = 0.1  # a confirmed solve expects modes as slow as effective / stiffest, divided by this
BATCHED_NODES = {"cpu": 20_000, "cuda": 2_200_000}  # up to here, all cases run at once, to save launches


def slots_for(grid: Grid, element: Element) -> int:
    return element.cases if grid.voxels <= BATCHED_NODES[grid.device.where.type] * grid.ranks.size else 1


def solver_bytes(grid: Grid, element: Element, fft: bool = False) -> int:
    """The memory of a `Solver` with two materials."""
    field, coarse, level = slots_for(grid, element) * element.components, 0, grid
    while max(level.shape) > 2:
        level = level.coarser()
        coarse += (3 * field + 3) * level.size
    fine = (element.cases * element.components + 5 * field + 3) * grid.size
    return (fine + (field + 3) * grid.size if fft else fine + coarse) * grid.device.dtype.itemsize


class Solver:
    """`materials` are one or two isotropic Voigt stiffnesses, or conductivities, of a size near 1.

    The preconditioner is multigrid or, given a `reference` material, that material's Green operator.
    `slender` gives multigrid a stronger cycle, which pays for struts and foams in void or in a soft matrix.
    """

    def __init__(
        self, grid: Grid, *materials: np.ndarray, elastic: bool, reference: np.ndarray | None = None,
        slender: bool = False,
    ) -> None:  # fmt: skip
        self.grid, self.element = grid, Element(grid.dimension, elastic)
        self.operator = Operator(grid, self.element, materials, slots_for(grid, self.element))
        self.scale = self.operator.scale
        self.u = self.operator.field(self.element.cases)
        self.energies = Energies(self.operator, self.u)
        level = Level(self.operator)
        inverse = Multigrid(level, slender) if reference is None else Green(grid, self.element, reference)
        self._setup = [grid.halo(self.scale).fill, *inverse.setup]
        self.cg = ConjugateGradients(level, inverse)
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
        floor: float = 1e-9, limit: int = 1000, impatient: bool = False, progress: Progress | None = None,
    ) -> Outcome:  # fmt: skip
        """Improve `self.u` until each case's C_ii is within `tolerance` x max(C_ii, floor).

        `confirm` ends on a true residual, and estimates the error with more caution. An `impatient` solve
        gives all cases up as soon as one seems beyond the precision.
        """
        voxels, rounding = self.grid.voxels, torch.finfo(self.u.dtype).eps ** 2
        stop = Stop(
            tolerance, floor * voxels, confirm, confirm * CAUTION * voxels, impatient * rounding * voxels
        )
        return self._run(self.u, None, cases, stop, limit, progress)

    def solve_forced(
        self, u: torch.Tensor, b: torch.Tensor, tolerance: float, cases: Iterable[int] | None = None, *,
        confirm: bool = True, limit: int = 1000,
    ) -> Outcome:  # fmt: skip
        """Improve u until the energy of its error in K u = b is `tolerance` times its own. Reuse u and b."""
        return self._run(u, b, cases, Stop(tolerance, 1e-150, confirm), limit, None)

    def _run(
        self, u: torch.Tensor, b: torch.Tensor | None, cases: Iterable[int] | None, stop: Stop, limit: int,
        progress: Progress | None,
    ) -> Outcome:  # fmt: skip
        key = (u.data_ptr(), 0 if b is None else b.data_ptr())
        loop = self._loops.pop(key, None) or self.cg.loop(u, b)
        self._loops = dict([*self._loops.items(), (key, loop)][-8:])
        self.grid.halo(u).fill()
        chosen = [int(case) for case in (range(len(u)) if cases is None else cases)]
        states, slots = np.zeros((len(chosen), cg.ENERGY + 1)), self.operator.slots
        for first in range(0, len(chosen), slots):
            show = None if progress is None else partial(progress, first)
            states[first : first + slots] = self.cg.run(
                loop, chosen[first : first + slots], stop, limit, show
            )
            if stop.hopeless and cg.STALLED in states[:, cg.STATUS]:
                break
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
