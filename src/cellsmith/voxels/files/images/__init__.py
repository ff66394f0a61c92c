"""Reads labelled images into arrays [x, y(, z)]."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.core.memory import check_fits, free_host_bytes
from cellsmith.voxels.files.damage import reading
from cellsmith.voxels.files.grains import read_grains
from cellsmith.voxels.files.grains.polycrystal import Grains
from cellsmith.voxels.files.images.arrays import open_matlab, open_numpy, open_raw
from cellsmith.voxels.files.images.dream3d import open_dream3d
from cellsmith.voxels.files.images.grids import open_legacy_vtk, open_vti
from cellsmith.voxels.files.images.hierarchies import open_hdf5, open_netcdf
from cellsmith.voxels.files.images.pictures import PICTURES, TIFFS, open_folder, open_picture, pictures_in
from cellsmith.voxels.files.images.source import OpenImage, forward
from cellsmith.voxels.files.images.volumes import open_metaimage, open_nrrd
from cellsmith.voxels.physics.phases import GivenPhases, Material, parse_phases

RAW = (".raw", ".bin", ".dat", ".vol", ".img")
CONTAINERS: dict[str, Callable[[Path, str | None], AbstractContextManager[OpenImage]]] = {
    ".npy": open_numpy,
    ".npz": open_numpy,
    ".mat": open_matlab,
    ".h5": open_hdf5,
    ".hdf5": open_hdf5,
    ".hdf": open_hdf5,
    ".nc": open_netcdf,
    ".nc4": open_netcdf,
    ".dream3d": open_dream3d,
    ".vti": open_vti,
    ".vtk": open_legacy_vtk,
}
VOLUMES: dict[str, Callable[[Path], AbstractContextManager[OpenImage]]] = {
    ".mhd": open_metaimage,
    ".mha": open_metaimage,
    ".nrrd": open_nrrd,
    ".nhdr": open_nrrd,
}
KINDS = (*CONTAINERS, *VOLUMES, *TIFFS, *PICTURES)


class Image(NamedTuple):
    """The labels, and the settings that their file suggests."""

    labels: np.ndarray
    axes: str  # as stored, slowest first; one that was stored from its far end has a minus, as in "z-yx"
    spacing: Sequence[float] | None
    plane: str | None
    material: str | None  # of label 1, where label 0 is void
    grains: Grains | None  # of a polycrystal, whose labels are its grains

    def phases(self, given: GivenPhases = ()) -> dict[int, Material]:
        """Each label's material, from the file unless it is `given`.

        In a polycrystal, those `given` are the phases to which the grains belong.
        """
        materials = parse_phases(given)
        if self.grains is not None:
            return self.grains.phases(self.labels, materials)
        return (parse_phases({0: "void", 1: self.material}) if self.material else {}) | materials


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
    if path.is_dir() or suffix in KINDS:
        for name, value in (("--shape", shape), ("--dtype", dtype)):
            if value is not None:
                raise InputError(f"{name} is for raw bytes, and this file says what it holds")
    if path.is_dir():
        return open_folder(path, known)
    if container:
        return CONTAINERS[suffix](path, variable)
    if suffix in VOLUMES:
        return VOLUMES[suffix](path)
    if suffix in TIFFS + PICTURES:
        return open_picture(path, known)
    if suffix in (".jpg", ".jpeg"):
        raise InputError("JPEG blurs labels; save the segmentation as PNG or TIFF")
    if suffix in (".gz", ".bz2", ".xz", ".zip"):
        raise InputError("it is compressed; unpack it first")
    if suffix in RAW or shape:
        return open_raw(path, shape, dtype)
    kinds = ", ".join(KINDS)
    raise InputError(f"its kind is unknown; give {kinds}, a folder of slices, or raw bytes with --shape")


def _stored_axes(path: Path, source: OpenImage, given: str | None) -> tuple[str, str]:
    """Their order, and those that are flipped."""
    if given is None:
        if source.oblique:
            raise InputError(
                f"the grid of {path} is turned against its x, y and z; give --axes {source.axes} to get the"
                " tensor along the grid's own axes"
            )
        return source.axes, source.flipped
    signed = re.sub(r"[\s,]", "", str(given)).lower()
    order = re.sub(r"-(?=\w)", "", signed)
    letters = forward(source.shape)
    if sorted(order) != list(letters):
        raise InputError(f"--axes must be an order of {letters} for this image, not {given!r}")
    return order, "".join(re.findall(r"-(\w)", signed))


def _own_spacing(source: OpenImage, order: Sequence[int]) -> Sequence[float] | None:
    """An edge follows its axis to a new name."""
    edges = source.spacing()
    if edges is None or len(edges) != len(order):
        return edges
    return [edges[forward(order).index(source.axes[axis])] for axis in order]


@known_keywords
def read_image(
    path: str | Path,
    *,
    shape: Sequence[int] | None = None,
    dtype: str | None = None,
    variable: str | None = None,
    axes: str | None = None,
    spacing: Sequence[float] | None = None,
    orientations: str | Path | None = None,
    angles: str | None = None,
    known: Collection[int] = (),
    admit: Callable[[Sequence[int]], None] | None = None,
) -> Image:
    """`axes`, slowest first as in "zyx", and `spacing` override those of the file.

    `orientations` is DAMASK's material.yaml, or a table of Euler angles whose unit is `angles`.
    The `known` labels, which have phases, tell whether a palette's colours or its indices are meant.
    `admit(shape)` may refuse an image by raising, before its voxels are read.
    """
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    grains = read_grains(orientations, angles)
    with ExitStack() as stack:
        with reading(path):
            source = stack.enter_context(_open(path, shape, dtype, variable, known))
        stored, flipped = _stored_axes(path, source, axes)
        order = [stored.index(letter) for letter in forward(stored)]
        size = tuple(source.shape[axis] for axis in order)
        if admit is not None:
            admit(size)
        with reading(path):
            voxels = f"its {' x '.join(map(str, size))} voxels"
            check_fits(voxels, math.prod(size) * source.voxel_bytes, free_host_bytes(), "save a part of it")
            if spacing is None:
                spacing = _own_spacing(source, order)
            if grains is None and source.grains is not None:
                labels, grains = source.grains()
            else:
                labels = source.read()
    if grains is not None:
        grains.check_count(labels)
    labels = np.flip(labels, tuple(map(stored.index, flipped))).transpose(order)
    signed = "".join(f"-{letter}" if letter in flipped else letter for letter in stored)
    return Image(labels, signed, spacing, source.plane, source.material, grains)
