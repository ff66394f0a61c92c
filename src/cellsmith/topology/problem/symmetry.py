"""Cells with mirror planes normal to every axis, and possibly with axes that can be exchanged.

The solutions of the unit loads have the cell's symmetry, which saves solves in two ways. Exchanging axes
turns one load's solution into another's. And a mirror flips the sign of a shear's solution and keeps a
stretch's, so the two are solved as one load and parted afterwards. A cubic cell takes one solve instead of
six.
"""

import numpy as np
import torch

from cellsmith.topology.problem.slabs import mirrored, swapped
from cellsmith.voxels.physics.physics import Physics
from cellsmith.voxels.solver.cg import Convergence
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.solver import Solver

Swap = tuple[int, int]


def exchanges(kind: str, dimension: int) -> list[Swap]:
    """The pairs of axes that a symmetry exchanges."""
    if kind in ("none", "mirror"):
        return []
    return [(0, 1)] if kind == "square" or dimension == 2 else [(0, 1), (0, 2), (1, 2)]


def _swapped_index(index: int, swap: Swap) -> int:
    return sum(swap) - index if index in swap else index


def swapped_cases(physics: Physics, swap: Swap) -> list[int]:
    """What each load case becomes."""
    letters = {"xyz"[axis]: "xyz"[_swapped_index(axis, swap)] for axis in range(3)}
    return [physics.names.index("".join(sorted(letters[c] for c in name))) for name in physics.names]


def parities(physics: Physics, axis: int) -> np.ndarray:
    """The sign that each load case takes in the mirror normal to an axis."""
    return np.array([(-1) ** name.count("xyz"[axis]) for name in physics.names])


def symmetric_tensor(kind: str, physics: Physics, tensor: np.ndarray) -> np.ndarray:
    """The nearest tensor that a cell of this symmetry can have."""
    for axis in range(physics.dimension * (kind != "none")):
        tensor = (tensor + tensor * np.outer(parities(physics, axis), parities(physics, axis))) / 2
    orders = [swapped_cases(physics, swap) for swap in exchanges(kind, physics.dimension)]
    for group in (orders[:1], orders[1:]):
        tensor = np.mean([tensor, *(tensor[np.ix_(order, order)] for order in group)], axis=0)
    return tensor


def symmetrize(kind: str, grid: Grid, field: torch.Tensor, nodal: bool) -> torch.Tensor:
    """Average a design field over its images, in place."""
    for axis in range(grid.dimension * (kind != "none")):
        field.add_(mirrored(grid, field, axis, nodal)).mul_(0.5)
    swaps = exchanges(kind, grid.dimension)
    if swaps:
        field.copy_((field + swapped(grid, field, 0, 1)) * 0.5)
    if len(swaps) > 1:  # these three are the cosets of the first swap
        across, along = (swapped(grid, field, *swap) for swap in swaps[1:])
        field.copy_((field + across + along) / 3)
    return field


class Symmetry:
    def __init__(self, kind: str, grid: Grid, physics: Physics, nodal: bool) -> None:
        self.kind, self.grid, self.physics, self.nodal = kind, grid, physics, nodal
        self._mirrors = range(grid.dimension * (kind != "none"))
        self._swaps = exchanges(kind, grid.dimension)
        self._images: dict[int, tuple[int, Swap]] = {}  # for a case not solved: its original, and the swap
        self.solved: list[int] = []
        self._guests: dict[int, tuple[int, int]] = {}  # for a case solved within another: that, and a mirror
        for case in range(physics.cases):
            if case in self._images:
                continue
            for swap in self._swaps:
                if (image := swapped_cases(physics, swap)[case]) != case:
                    self._images.setdefault(image, (case, swap))
            odd = [axis for axis in self._mirrors[1:] if parities(physics, axis)[case] < 0]
            hosts = [
                host
                for host in self.solved
                if physics.components == 1 or host not in dict(self._guests.values())
            ]
            if odd and hosts:
                self._guests[case] = (hosts[0], odd[-1])
            else:
                self.solved.append(case)

    def average(self, field: torch.Tensor) -> torch.Tensor:
        return symmetrize(self.kind, self.grid, field, self.nodal)

    def solve(self, solver: Solver, tolerance: float, limit: int, careful: bool = False) -> Convergence:
        """Improve every case of `solver.u`. The solver's scale must have the symmetry.

        A `careful` solve ends on a true residual, and gives up where the precision cannot reach that.
        """
        u = solver.u
        strains = np.eye(self.physics.cases)
        for guest, (host, _) in self._guests.items():
            u[host] += u[guest]
            strains[host, guest] = 1
        outcome = solver.solve(
            tolerance, self.solved, strains=strains, confirm=careful, impatient=careful, limit=limit
        )
        own = self.grid.own(u)
        for guest, (host, axis) in self._guests.items():
            for component, (both, odd) in enumerate(zip(own[host], own[guest], strict=True)):
                sign = -1 if self.physics.component_axes[component] == axis else 1
                torch.sub(both, mirrored(self.grid, both, axis, nodal=True), alpha=sign, out=odd).mul_(0.5)
                both.sub_(odd)
        for image, (case, swap) in self._images.items():
            for component, field in enumerate(own[case]):
                place = _swapped_index(component, swap) if self.physics.components > 1 else 0
                own[image, place].copy_(swapped(self.grid, field, *swap))
        if self._mirrors:
            self.grid.halo(u).fill()
        return outcome
