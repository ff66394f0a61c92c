"""What a reader yields: the shape first, so that an image too large is refused before it is decompressed."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.files.grains.polycrystal import Grains

SEVERAL_CHANNELS = "it has several channels; save the one with the labels"


@dataclass(frozen=True)
class OpenImage:
    """An open file. `axes` names the axes of the array that `read` returns.

    `spacing` gives the voxel's edges along x, y and z. It is asked only if the user gives none.
    """

    shape: tuple[int, ...]
    axes: str
    read: Callable[[], np.ndarray]
    spacing: Callable[[], Sequence[float] | None] = lambda: None
    voxel_bytes: int = 1  # that reading takes at least; none for a file that is mapped
    flipped: str = ""  # the axes that are stored from their far end
    oblique: bool = False  # whether the grid is turned against the file's own x, y and z
    plane: str | None = None
    material: str | None = None
    grains: Callable[[], tuple[np.ndarray, Grains]] | None = None  # a polycrystal's `read`

    def __post_init__(self) -> None:
        if len(self.shape) not in (2, 3) or min(self.shape) < 1:
            raise InputError(f"it holds an array of shape {self.shape}; labels must be 2D or 3D")


def forward(shape: Sized) -> str:
    """The axes in their own order."""
    return "xyz"[: len(shape)]


def backward(shape: Sized) -> str:
    """The axes of an array in which x changes fastest."""
    return forward(shape)[::-1]
