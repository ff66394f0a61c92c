"""A part whose surface the design variable moves along its normal, by REACH (2 y - 1) voxels.

A voxel has its solid fraction times the solid's stiffness, and that fraction is a ramp over one voxel of
depth. So only voxels on the surface have a derivative. Guards stop the surface where a member or a gap has
its least width.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.topology.inputs.defaults import VOID
from cellsmith.voxels.geometry.level_set import LevelSet
from cellsmith.voxels.geometry.levels import ramp, slopes
from cellsmith.voxels.solver.grid import Grid

REACH = 1.5  # voxels; a part's values are distances only so far from its surface
AT_REST = 0.5  # the y that leaves it in place
SLACK = 1e-3  # of a fraction: a surface that rests on a guard keeps its derivative, so that it can leave


class Room(NamedTuple):
    """A part whose values are signed distances, and the values between which it keeps its limits."""

    part: LevelSet
    lowest: np.ndarray
    highest: np.ndarray


def _across(part: LevelSet) -> np.ndarray | float:
    """The voxels' widths along the normal."""
    least = min(part.spacing)
    most = max(part.spacing)
    return least if least == most else slopes(part.values).clip(least, most)


def rough_fractions(part: LevelSet) -> np.ndarray:
    """As the design problem sees them."""
    return ramp(-part.values / _across(part))


class MovedSurface:
    def __init__(self, grid: Grid, room: Room) -> None:
        def upload(values: np.ndarray) -> Tensor:
            return grid.device.tensor(values[grid.slab], torch.float64)

        self._room = room
        self._across = _across(room.part)
        self._inmost = upload(0.5 - REACH - room.part.values / self._across)  # the ramp's argument at y = 0
        self._least = upload(ramp(-room.highest / self._across))
        self._most = upload(ramp(-room.lowest / self._across))

    def density(self, y: Tensor, order: int = 0) -> Tensor:
        if order == 2:
            return torch.zeros_like(y)
        free = torch.add(self._inmost, y, alpha=2 * REACH)
        guarded = free.clamp(self._least, self._most)
        if order == 0:
            return guarded
        moves = (free.sub_(guarded).abs_() < SLACK) & (guarded > 0) & (guarded < 1)
        return guarded.copy_(moves).mul_(2 * REACH)

    def scale(self, y: Tensor, order: int = 0) -> Tensor:
        scale = self.density(y, order).mul_(1 - VOID)
        return scale.add_(VOID) if order == 0 else scale

    def part(self, y: np.ndarray) -> LevelSet:
        """For the whole of y, on the host."""
        part, lowest, highest = self._room
        values = part.values - 2 * REACH * self._across * (y - AT_REST)
        return LevelSet(values.clip(lowest, highest).astype(np.float32), part.spacing)
