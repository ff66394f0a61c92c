"""The tensor of a smooth part: solved on two grids, of which one is twice as fine, and extrapolated.

The error falls at second order, since each voxel has its true fraction of solid. A part with mirror planes
is solved in one corner between them, which is an eighth of the work in 3D.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np

from cellsmith.core.device import Device
from cellsmith.core.errors import InputError, NotConverged
from cellsmith.core.ranks import Ranks
from cellsmith.topology.measures import mode_error
from cellsmith.topology.settings import DesignSettings
from cellsmith.voxels.accuracy import DOUBT, SMOOTH_FALL, extrapolated
from cellsmith.voxels.geometry.level_set import LevelSet
from cellsmith.voxels.geometry.levels import block_means
from cellsmith.voxels.homogenize import homogenize
from cellsmith.voxels.result import Homogenized
from cellsmith.voxels.solver.grid import ALONE, GATHERED_NODES
from cellsmith.voxels.solving import check_size

SURFACE_ERROR = 1e-3  # of the fractions, and of the mesh that is exported
SOLVE_ERROR = 2e-4  # in the target's softest mode
SOLVE_TOLERANCES = (1e-9, 1e-5)  # the tightest, and that without a target
CHEAP_VOXELS = {2: 128**2, 3: 16**3}  # the coarser grid has at least so many to solve
MOST_VOXELS = 2**23  # to solve on the finer grid, unless it is twice the design's own
SOFTEST = 1e-9  # of the solid; added to a tensor, so that a cell which has fallen apart has an uncertainty


class Verified(NamedTuple):
    tensor: np.ndarray  # in the user's units
    volume: float
    uncertainty: float  # of the tensor: relative, and in the worst mode
    converged: bool
    grid: tuple[int, ...]  # the coarser


class Verifier:
    """`shape` is the coarser of its two grids, and no coarser than that on which the part was `resolved`."""

    def __init__(
        self, settings: DesignSettings, resolved: tuple[int, ...], device: Device, ranks: Ranks
    ) -> None:
        self.settings = settings
        self.device = device
        self.ranks = ranks
        self.shape = tuple(count + count % 2 for count in resolved)  # so that mirrors lie between voxels
        # A descent exploits the errors of its last grid, and in 2D those of a hinge fall slowly at first.
        if len(resolved) == 2 or resolved != settings.grid:
            self.refine()
        while math.prod(self._corner(self.shape)) < CHEAP_VOXELS[len(resolved)]:
            self.shape = _doubled(self.shape)

    def _corner(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """What is solved of a grid."""
        return tuple(count // 2 for count in shape) if self.settings.group.mirrors else shape

    def refine(self) -> bool:
        """Take grids twice as fine from now on, if they are affordable."""
        finer = _doubled(self.shape)
        solved = self._corner(_doubled(finer))
        within_own = all(count <= own + 2 for count, own in zip(finer, self.settings.grid, strict=True))
        affordable = within_own or math.prod(solved) <= MOST_VOXELS
        try:
            check_size(solved, self.settings.physics, self.device, self.ranks)
        except InputError:
            affordable = False
        if not all(self.ranks.exchange(affordable)):
            return False
        self.shape = finer
        return True

    def _tolerance(self) -> float:
        """The solver's is relative to the diagonal."""
        tightest, usual = SOLVE_TOLERANCES
        target = self.settings.target
        return usual if target is None else max(SOLVE_ERROR / float(np.linalg.cond(target)), tightest)

    def _solved(self, fractions: np.ndarray) -> Homogenized:
        settings = self.settings
        lengths = settings.lengths / 2 if settings.group.mirrors else settings.lengths
        small = fractions.size <= GATHERED_NODES or min(fractions.shape) < 2 * self.ranks.size
        with warnings.catch_warnings(action="ignore", category=NotConverged):
            return homogenize(
                {1: fractions},
                {1: settings.solid},
                spacing=(lengths / fractions.shape).tolist(),
                plane=settings.plane if settings.physics.planar else None,
                boundary="mirror" if settings.group.mirrors else "periodic",
                tolerance=self._tolerance(),
                device=self.device,
                precision=self.device.precision,
                ranks=ALONE if small else self.ranks,
            )

    def _fractions(self, part: LevelSet) -> np.ndarray:
        """What is solved of the finer grid. Each rank finds some of its planes."""
        finer = _doubled(self.shape)
        planes, *others = self._corner(finer)
        sharing = self.ranks if planes >= self.ranks.size else ALONE
        own = slice(planes * sharing.rank // sharing.size, planes * (sharing.rank + 1) // sharing.size)
        slabs = sharing.exchange(part.fractions(finer, [own, *map(slice, others)]))
        return slabs[0] if len(slabs) == 1 else np.concatenate(slabs)

    def __call__(self, part: LevelSet) -> Verified:
        settings = self.settings
        fractions = self._fractions(part)
        solved = [self._solved(block_means(fractions, self._corner(self.shape))), self._solved(fractions)]
        coarse, fine = (settings.group.nearest_tensor(settings.physics, each.tensor) for each in solved)
        tensor = extrapolated(coarse, fine, SMOOTH_FALL)
        floor = SOFTEST * settings.solid_tensor
        uncertainty = SURFACE_ERROR + DOUBT * mode_error(fine + floor, tensor + floor)
        converged = all(each.converged for each in solved)
        return self.ranks.broadcast(
            Verified(tensor, float(fractions.mean(dtype=float)), uncertainty, converged, self.shape)
        )


def _doubled(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(2 * count for count in shape)
