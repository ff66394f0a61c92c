"""The cell problem on one grid: for each macroscopic strain E, find the u with K (u + E x) = 0.

Lengths are in units of the shortest voxel edge, and K is scaled by the voxel's volume, so that the effective
tensor is the mean over voxels of s_e u_i^T K_e u_j. Everything is allocated once.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.loop import DeviceLoop
from cellsmith.voxels.physics.element import Element, Materials
from cellsmith.voxels.physics.physics import Physics
from cellsmith.voxels.solver.cg import (
    CONVERGED,
    STALLED,
    ConjugateGradients,
    Convergence,
    Preconditioner,
    Stop,
    WorkFields,
)
from cellsmith.voxels.solver.energy import Energies
from cellsmith.voxels.solver.green import Green
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.multigrid import Level, Multigrid
from cellsmith.voxels.solver.operator import Fused, Operands, Operator

Progress = Callable[[int, str], None]  # cases done, and a text
SLOW_MODE_SHARE = 0.1  # a confirmed solve expects modes as slow as effective / stiffest, divided by this
RESUMED_MARGIN = 3  # on the ratio that a long solve has measured, as its own estimate has
BATCHED_NODES = {"cpu": 20_000, "cuda": 2_200_000}  # up to here, all cases run at once, to save launches
LIMIT = 1000  # iterations of a case, for a caller without a limit of its own
FLOOR = 1e-9  # of a diagonal entry, likewise: far below that of any connected cell of a material near 1
NO_FLOOR = 1e-150  # its square is still a number
KEPT_LOOPS = 8  # of forced solves; on a GPU each holds a graph
LEVEL_SCALARS = 3  # fields on every level: the scales of two materials, and the smoother's weight
INDEXED_SCALARS = 2  # more fields on the finest: the index of each voxel's material, and its scale
COARSE_FIELDS = 3  # of a slot: the residual, the correction and scratch
TRANSFORM_SCRATCH = 3  # scalar fields, beside the spectrum


def slots_for(grid: Grid, physics: Physics) -> int:
    return physics.cases if grid.voxels <= BATCHED_NODES[grid.device.where.type] * grid.ranks.size else 1


def solver_bytes(grid: Grid, physics: Physics, fft: bool = False) -> int:
    """The memory of a `Solver` with any number of materials."""
    field = slots_for(grid, physics) * physics.components
    solutions = physics.cases * physics.components
    items = (solutions + len(WorkFields._fields) * field + LEVEL_SCALARS + INDEXED_SCALARS) * grid.size
    if fft:
        items += (field + TRANSFORM_SCRATCH) * grid.size
    else:
        items += (COARSE_FIELDS * field + LEVEL_SCALARS) * sum(level.size for level in grid.coarser_grids())
    return items * grid.device.dtype.itemsize


class Solver:
    """`materials` are one or two tensors C, of a size near 1, which `scale` mixes in each voxel.

    With `stand_ins` there may be any number, of which `operator.material` picks one for each voxel. The
    preconditioner then works on a mixture of the stand-ins, with the scales `mixed.scale`.

    The preconditioner is multigrid or, given a `reference` material, that material's Green operator.
    `slender` gives multigrid a stronger cycle, which pays for struts and foams in void or in a soft matrix.
    """

    def __init__(
        self,
        grid: Grid,
        physics: Physics,
        materials: Materials,
        *,
        hybrid: bool = False,
        stand_ins: Materials | None = None,
        reference: np.ndarray | None = None,
        slender: bool = False,
    ) -> None:
        self.grid = grid
        self.physics = physics
        self.element = Element.for_materials(physics, materials, hybrid)
        slots = slots_for(grid, physics)
        self.operator = self.mixed = Operator(
            grid, self.element, materials, slots, indexed=stand_ins is not None
        )
        filled = [self.operator.scale]
        if stand_ins is not None:
            self.mixed = Operator(grid, Element.for_materials(physics, stand_ins, hybrid), stand_ins, slots)
            filled += [self.operator.material, self.mixed.scale]
        self.scale = self.operator.scale
        self.u = self.operator.field(physics.cases)
        self.energies = Energies(self.operator, self.u)
        level = Level(self.mixed)
        preconditioner: Preconditioner
        if reference is None:
            preconditioner = Multigrid(level, slender)
        else:
            preconditioner = Green(grid, Element.for_materials(physics, [reference], hybrid), reference)
        self._setup = [*(grid.halo(field).fill for field in filled), *preconditioner.setup]
        self.cg = ConjugateGradients(self.operator, level, preconditioner)
        self._strains = np.eye(physics.cases)  # those that the last solve was for
        self._load = self.operator.coefficients.affine.clone()  # their modes
        self._forced_loops: dict[tuple[int, int], DeviceLoop] = {}  # the last used comes last
        self._order = torch.arange(physics.cases, device=grid.device.where)

    @cached_property
    def loop(self) -> DeviceLoop:
        """The iteration of `solve`."""
        return self.cg.strained_loop(self.u, self.operator.coefficients._replace(affine=self._load))

    def set_scale(self, scale: Tensor | None = None) -> None:
        """Take this rank's scales, or those written into `self.scale`, and set the multigrid up for them."""
        if scale is not None:
            self.grid.own(self.scale).copy_(scale)
        for launch in self._setup:
            launch()

    def _apply(self, strains: np.ndarray) -> None:
        """A design repeats its load at every step, so only a new one travels to the device."""
        if not np.array_equal(strains, self._strains):
            self._strains = strains.copy()
            self._load.copy_(self.grid.device.tensor(strains @ self.element.affine(self.grid.spacing)))

    def solve(
        self,
        tolerance: float,
        cases: Iterable[int] | None = None,
        *,
        strains: np.ndarray | None = None,
        confirm: bool = True,
        floor: float = FLOOR,
        energy: float = 0.0,
        limit: int = LIMIT,
        impatient: bool = False,
        progress: Progress | None = None,
    ) -> Convergence:
        """Improve `self.u` until each case's C_ii is within `tolerance` x max(C_ii, floor).

        `self.u[case]` answers the macroscopic strain `strains[case]`, or else the case's unit strain, which
        is what `tensor` and `loads` expect. `confirm` ends on a true residual, and allows for slow modes in
        the error. An `impatient` solve gives all cases up as soon as one seems beyond the precision.

        A solve that goes on from the last one starts with only slow modes left, which its first steps do not
        show. Given the `energy` that it expects, it takes over the last solve's ratio of error to residual.
        """
        self._apply(np.eye(self.physics.cases) if strains is None else strains)
        voxels = self.grid.voxels
        rounding = torch.finfo(self.u.dtype).eps ** 2
        known = RESUMED_MARGIN * energy * float(self.cg.recurrence.ratio.max()) if energy else 0.0
        stop = Stop(
            tolerance=tolerance,
            floor=floor * voxels,
            confirm=1.0 if confirm else 0.0,
            stiffest=max(SLOW_MODE_SHARE, known) * voxels if confirm else 0.0,
            hopeless=rounding * voxels if impatient else 0.0,
        )
        return self._run(self.loop, self.u, cases, stop, limit, progress)

    def solve_forced(
        self,
        u: Tensor,
        b: Tensor,
        tolerance: float,
        cases: Iterable[int] | None = None,
        *,
        confirm: bool = True,
        limit: int = LIMIT,
    ) -> Convergence:
        """Improve u until the energy of its error in K u = b is `tolerance` times its own.

        Reuse the memory of u and b, and their loop is not built anew.
        """
        stop = Stop(tolerance, NO_FLOOR, confirm=1.0 if confirm else 0.0, stiffest=0.0, hopeless=0.0)
        return self._run(self._forced_loop(u, b), u, cases, stop, limit, None)

    def _forced_loop(self, u: Tensor, b: Tensor) -> DeviceLoop:
        loops = self._forced_loops
        key = (u.data_ptr(), b.data_ptr())
        loops[key] = loops.pop(key) if key in loops else self.cg.forced_loop(u, b)
        if len(loops) > KEPT_LOOPS:
            del loops[next(iter(loops))]
        return loops[key]

    def _run(
        self,
        loop: DeviceLoop,
        u: Tensor,
        cases: Iterable[int] | None,
        stop: Stop[float],
        limit: int,
        progress: Progress | None,
    ) -> Convergence:
        self.grid.halo(u).fill()
        chosen = list(range(len(u))) if cases is None else [int(case) for case in cases]
        result = Convergence(np.zeros(len(chosen), int), np.zeros(len(chosen)), np.zeros(len(chosen), bool))
        slots = self.operator.slots
        for first in range(0, len(chosen), slots):
            batch = slice(first, first + slots)
            show = None if progress is None else partial(progress, first)
            standing = self.cg.run(loop, chosen[batch], stop, limit, show)
            result.iterations[batch] = standing.steps
            result.error[batch] = standing.error
            result.converged[batch] = standing.status == CONVERGED
            if stop.hopeless and STALLED in standing.status:
                break
        return result

    def combine(self, weights: np.ndarray) -> None:
        """u[i] = sum_j weights[i, j] u[j], in place, for a lower triangle with ones on its diagonal."""
        for i, j in np.argwhere(np.tril(weights, -1))[::-1]:
            self.u[i].add_(self.u[j], alpha=float(weights[i, j]))

    def tensor(self) -> Tensor:
        """The effective tensor, from the energy of `self.u`: float64, on the device."""
        return self.energies.tensor()

    def loads(self, scale: Tensor, out: Tensor, first: int = 0) -> Tensor:
        """out[j] = -K(scale) (u + E x) for the cases first + j: the loads that a change of scale causes."""
        self.grid.halo(scale).fill()
        operator = self.operator
        changed = operator.coefficients._replace(scale=scale)
        unread = self.cg.sums.residual
        for j in range(0, len(out), operator.slots):
            cases = self._order[: operator.slots] + (first + j)
            cases = torch.where(cases < first + len(out), cases, -1)
            fields = Operands(out[j:], self.u, self.u)
            for launch in operator.bind(Fused.STRAINED, fields, cases, sums=unread, coefficients=changed):
                launch()
        return out
