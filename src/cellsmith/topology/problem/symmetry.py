"""Design fields that have the cell's symmetry, and the solves that it saves.

The solutions of the unit loads have the cell's symmetry, which saves solves in two ways. Exchanging axes
turns one load's solution into another's. And a mirror flips the sign of a shear's solution and keeps a
stretch's, so the two are superposed in one solve and separated afterwards. A cubic cell takes one solve
instead of six.
"""

from typing import NamedTuple

import numpy as np
import torch

from cellsmith.topology.problem.group import Swap, SymmetryGroup, parities
from cellsmith.topology.problem.slabs import mirrored, swapped
from cellsmith.voxels.physics.physics import Physics
from cellsmith.voxels.solver.cg import Convergence
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.solver import Solver


def symmetrize(group: SymmetryGroup, grid: Grid, field: torch.Tensor, nodal: bool) -> torch.Tensor:
    """Average a design field over its images, in place."""
    for axis in group.mirrors:
        field.add_(mirrored(grid, field, axis, nodal)).mul_(0.5)
    for swaps in group.swap_rounds:
        images = [swapped(grid, field, *swap) for swap in swaps]
        field.copy_(sum(images, start=field) / (1 + len(images)))
    return field


class SwappedCase(NamedTuple):
    """A load case whose solution is that of another, with two axes exchanged."""

    original: int
    swap: Swap


class SuperposedCase(NamedTuple):
    """A load case that is solved on top of another. In the mirror it is odd, and the other even."""

    carrier: int
    mirror: int


class Symmetry:
    """`solved` lists the load cases that take a solve."""

    def __init__(self, group: SymmetryGroup, grid: Grid, physics: Physics, nodal: bool) -> None:
        self.group = group
        self.grid = grid
        self.physics = physics
        self.nodal = nodal
        self.solved: list[int] = []
        self._strains = np.eye(physics.cases)  # what each solve answers, as a sum of unit strains
        self._swapped: dict[int, SwappedCase] = {}
        self._superposed: dict[int, SuperposedCase] = {}
        for case in range(physics.cases):
            if case not in self._swapped:
                self._note_images(case)
                self._assign_solve(case)

    def _note_images(self, case: int) -> None:
        for swap in self.group.swaps:
            image = swap.cases(self.physics)[case]
            if image != case:
                self._swapped.setdefault(image, SwappedCase(case, swap))

    def _assign_solve(self, case: int) -> None:
        """Superpose the case on one that is solved already, if a mirror can separate the two."""
        odd_in = [axis for axis in self.group.mirrors[1:] if parities(self.physics, axis)[case] < 0]
        carriers = self.solved
        if self.physics.components > 1:  # a stretch carries one shear at most
            taken = {superposed.carrier for superposed in self._superposed.values()}
            carriers = [carrier for carrier in carriers if carrier not in taken]
        if odd_in and carriers:
            self._superposed[case] = SuperposedCase(carriers[0], odd_in[-1])
            self._strains[carriers[0], case] = 1
        else:
            self.solved.append(case)

    def average(self, field: torch.Tensor) -> torch.Tensor:
        return symmetrize(self.group, self.grid, field, self.nodal)

    def solve(self, solver: Solver, tolerance: float, limit: int, careful: bool = False) -> Convergence:
        """Improve every case of `solver.u`. The solver's scale must have the symmetry.

        A `careful` solve ends on a true residual, and gives up where the precision cannot reach that.
        """
        u = solver.u
        for case, superposed in self._superposed.items():
            u[superposed.carrier] += u[case]
        convergence = solver.solve(
            tolerance, self.solved, strains=self._strains, confirm=careful, impatient=careful, limit=limit
        )
        self._separate(self.grid.own(u))
        self._copy_swapped(self.grid.own(u))
        if self.group.mirrors:
            self.grid.halo(u).fill()
        return convergence

    def _separate(self, u: torch.Tensor) -> None:
        for case, (carrier, mirror) in self._superposed.items():
            for component, (both, odd) in enumerate(zip(u[carrier], u[case], strict=True)):
                sign = -1 if self.physics.component_axes[component] == mirror else 1
                torch.sub(both, mirrored(self.grid, both, mirror, nodal=True), alpha=sign, out=odd).mul_(0.5)
                both.sub_(odd)

    def _copy_swapped(self, u: torch.Tensor) -> None:
        for case, (original, swap) in self._swapped.items():
            for component, field in enumerate(u[original]):
                image = component if self.physics.component_axes[component] is None else swap.image(component)
                u[case, image].copy_(swapped(self.grid, field, *swap))
