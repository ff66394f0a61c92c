"""Reads labelled images into arrays [x, y(, z)]."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.files.images.arrays import open_hdf5, open_netcdf, open_numpy, open_raw, open_vti
from cellsmith.voxels.files.images.pictures import PICTURES, TIFFS, open_folder, open_picture, pictures_in
from cellsmith.voxels.files.images.source import OpenImage, forward, reading
from cellsmith.voxels.physics.phases import Material, parse_phases

RAW = (".raw", ".bin", ".dat", ".vol", ".img")
CONTAINERS: dict[str, Callable[[Path, str | None], AbstractContextManager[OpenImage]]] = {
    ".npy": open_numpy,
    ".npz": open_numpy,
    ".h5": open_hdf5,
    ".hdf5": open_hdf5,
    ".hdf": open_hdf5,
    ".nc": open_netcdf,
    ".nc4": open_netcdf,
    ".vti": open_vti,
}


class Image(NamedTuple):
    """The labels, and the settings that their file suggests."""

    labels: np.ndarray
    axes: str  # as stored, slowest first
    spacing: Sequence[float] | None
    plane: str | None
    material: str | None  # of label 1, where label 0 is void

    def phases(self) -> dict[int, Material]:
        """Those that the file gives."""
        return parse_phases({0: "void", 1: self.material}) if self.material else {}


def files_of(path: Path) -> list[Path]:
    """The file itself, or a folder's pictures."""
    return pictures_in(path) if path.is_dir() else [path]


def _open(
    path: Path, shape: Sequence[int] | None, dtype: str | None, variable: str | None, known: Collection[int]
) -> AbstractContextManager[OpenImage]:
    if path.is_file() and not path.stat().st_size:
        raise InputError("it is empty")
    suffix = path.suffix.lower()
    container = suffix in CONTAINERS and not path.is_dir()
    if variable is not None and (not container or suffix == ".npy"):
        raise InputError("it has only one array, so there is no --variable to choose")
    if container or path.is_dir() or suffix in TIFFS + PICTURES:
        for name, value in (("--shape", shape), ("--dtype", dtype)):
            if value is not None:
                raise InputError(f"{name} is for raw bytes, and this file says what it holds")
    if path.is_dir():
        return open_folder(path, known)
    if container:
        return CONTAINERS[suffix](path, variable)
    if suffix in TIFFS + PICTURES:
        return open_picture(path, known)
    if suffix in (".jpg", ".jpeg"):
        raise InputError("JPEG blurs labels; save the segmentation as PNG or TIFF")
    if suffix in (".gz", ".bz2", ".xz", ".zip"):
        raise InputError("it is compressed; unpack it first")
    if suffix in RAW or shape:
        return open_raw(path, shape, dtype)
    kinds = ", ".join([*CONTAINERS, *TIFFS, *PICTURES])
    raise InputError(f"its kind is unknown; give {kinds}, a folder of slices, or raw bytes with --shape")


def read_image(
    path: str | Path,
    *,
    shape: Sequence[int] | None = None,
    dtype: str | None = None,
    variable: str | None = None,
    axes: str | None = None,
    known: Collection[int] = (),
    admit: Callable[[Sequence[int]], None] | None = None,
) -> Image:
    """`axes` overrides the stored order, slowest first, as in "zyx". `admit(shape)` may refuse by raising.

    The `known` labels, which have phases, tell whether a palette's colours or its indices are meant.
    """
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    with ExitStack() as stack:
        with reading(path):
            source = stack.enter_context(_open(path, shape, dtype, variable, known))
        if len(source.shape) not in (2, 3) or 0 in source.shape:
            raise InputError(f"{path} holds an array of shape {source.shape}; labels must be 2D or 3D")
        stored = source.axes if axes is None else re.sub(r"[\s,]", "", axes).lower()
        letters = forward(source.shape)
        if sorted(stored) != list(letters):
            raise InputError(f"--axes must be an order of {letters} for this image, not {axes!r}")
        order = [stored.index(letter) for letter in letters]
        if admit is not None:
            admit(tuple(source.shape[axis] for axis in order))
        with reading(path):
            labels = source.read().transpose(order)
    spacing = source.spacing
    if spacing is not None and len(spacing) == len(order):  # it follows its axis to the new name
        spacing = [spacing[letters.index(source.axes[axis])] for axis in order]
    return Image(labels, stored, spacing, source.plane, source.material)
