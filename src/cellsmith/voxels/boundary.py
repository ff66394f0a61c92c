"""What lies beyond the faces of an image: the image again, or its reflection.

Kernels always wrap around. A mirrored grid therefore ends in one more layer of voxels along each axis, which
is void: it parts the opposite faces, and its nodes are those of the far face. By symmetry, each component of
a load case's solution is then either free on a face, or zero there (see `solver.fixed`).

Exporting a design needs only its pieces, so importing this module does not import PyTorch.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np


@dataclass(frozen=True)
class Boundary(ABC):
    name: ClassVar[str]
    margin: ClassVar[int]  # layers of void after the image's last, on a grid

    @abstractmethod
    def image(self, index: np.ndarray, count: int) -> np.ndarray:
        """The voxel of the image that stands for any other along an axis."""

    def padded(self, voxels: np.ndarray, void: float) -> np.ndarray:
        """An image's voxels as a grid holds them."""
        return np.pad(voxels, (0, self.margin), constant_values=void) if self.margin else voxels


@dataclass(frozen=True)
class Periodic(Boundary):
    """The image repeats, so opposite faces are joined."""

    name = "periodic"
    margin = 0

    def image(self, index: np.ndarray, count: int) -> np.ndarray:
        return index % count


@dataclass(frozen=True)
class Mirror(Boundary):
    """The image is reflected in each face, so it repeats after twice its length."""

    name = "mirror"
    margin = 1

    def image(self, index: np.ndarray, count: int) -> np.ndarray:
        return np.minimum(index % (2 * count), (-1 - index) % (2 * count))


PERIODIC = Periodic()
MIRROR = Mirror()
