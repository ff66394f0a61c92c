"""DREAM.3D's images, in the layouts of its version 6 and of DREAM3D-NX, with their grains.

An array of the voxels is [z, y, x, component], and one of the grains [grain, component]. Euler angles are
Bunge's, in radians. Grain 0 and phase 0 mark the voxels that belong to none.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.files.grains.polycrystal import ONLY_PHASE, Grain, Grains, check_grain_count
from cellsmith.voxels.files.images.arrays import pick
from cellsmith.voxels.files.images.hierarchies import datasets_in
from cellsmith.voxels.files.images.placing import stated_spacing
from cellsmith.voxels.files.images.source import OpenImage

if TYPE_CHECKING:
    import h5py

GRAIN_IDS = ("FeatureIds", "GrainIds")
PHASES = "Phases"
ANGLES = "EulerAngles"
GRAIN_ANGLES = ("AvgEulerAngles", ANGLES)
GATHERING_BYTES = 64  # a voxel, while those with one phase and orientation are gathered


class _VoxelArray(NamedTuple):
    values: "h5py.Dataset"
    spacing: Sequence[float]


def _voxel_arrays(arrays: Mapping[str, "h5py.Dataset"]) -> dict[str, _VoxelArray]:
    """Those that fill an image. An array lies in a matrix of attributes, and that in its geometry."""
    found = {}
    for name, array in arrays.items():
        geometry = array.parent.parent
        if "_SPACING" in geometry.attrs:
            counts = geometry.attrs["_DIMENSIONS"]
            spacing = geometry.attrs["_SPACING"]
        elif "_SIMPL_GEOMETRY/SPACING" in geometry:
            counts = geometry["_SIMPL_GEOMETRY/DIMENSIONS"][...]
            spacing = geometry["_SIMPL_GEOMETRY/SPACING"][...]
        else:
            continue
        if array.shape[:-1] == tuple(counts[::-1]):
            found[name] = _VoxelArray(array, spacing.tolist())
    return found


def _grains(phases: np.ndarray, radians: np.ndarray) -> Grains:
    """Numbered as the rows are. Those of phase 0 are none."""
    rows = np.flatnonzero(phases).tolist()
    degrees = np.degrees(radians.astype(float)).tolist()
    return Grains({row: Grain(int(phases[row]), tuple(degrees[row])) for row in rows})


def _arrays_of_grains(voxels: "h5py.Group", names: Sequence[str]) -> list["h5py.Dataset"]:
    """Those of the first name that the geometry has."""
    arrays = [array for array in datasets_in(voxels.parent).values() if array.ndim == 2]
    by_name = ([array for array in arrays if PurePosixPath(array.name).name == name] for name in names)
    return next(filter(None, by_name), [])


def _numbered_grains(ids: "h5py.Dataset") -> tuple[np.ndarray, Grains]:
    voxels = ids.parent
    labels = ids[..., 0]
    angles = _arrays_of_grains(voxels, GRAIN_ANGLES)
    if len(angles) > 1:
        names = " and ".join(array.name for array in angles)
        raise InputError(f"{names} may each be the grains' angles; keep one, or give --orientations")
    count = len(angles[0]) if angles else int(labels.max()) + 1
    check_grain_count(count - 1)
    phases = np.full(count, ONLY_PHASE)
    listed_phases = [array for array in _arrays_of_grains(voxels, [PHASES]) if len(array) >= count]
    if listed_phases:
        phases = min(listed_phases, key=len)[:count, 0]
    elif PHASES in voxels:
        listed = (labels >= 0) & (labels < count)
        phases[labels[listed]] = voxels[PHASES][..., 0][listed]
    phases[0] = 0
    return labels, _grains(phases, angles[0][...] if angles else np.full((count, 3), np.nan))


def _gathered_grains(angles: "h5py.Dataset") -> tuple[np.ndarray, Grains]:
    """The voxels that have one phase and one orientation are a grain. Only the first of a run is sorted."""
    voxels = angles.parent
    rows = np.zeros((1 + angles.size // 3, 4), np.float32)  # phase and angles; the first row is grain 0
    rows[1:, 0] = voxels[PHASES][...].ravel() if PHASES in voxels else ONLY_PHASE
    rows[1:, 1:] = angles[...].reshape(-1, 3)
    rows[rows[:, 0] == 0] = 0
    check_grain_count(len(np.unique(rows[:, 1])) - 1)  # a bound that is quickly found
    records = rows.view(f"V{rows[0].nbytes}").ravel()
    starts = np.flatnonzero(np.append(True, records[1:] != records[:-1]))
    distinct, of_runs = np.unique(records[starts], return_inverse=True)
    check_grain_count(len(distinct) - 1)
    labels = np.repeat(of_runs.astype(np.uint16), np.diff(starts, append=len(rows)))
    kinds = distinct.view(np.float32).reshape(-1, 4)
    return labels[1:].reshape(angles.shape[:-1]), _grains(kinds[:, 0], kinds[:, 1:])


def _with_grains(image: OpenImage, array: "h5py.Dataset") -> OpenImage:
    """The grains' own angles serve before those of the voxels, which scatter in a measured grain."""
    voxels = array.parent
    name = PurePosixPath(array.name).name
    if name not in (*GRAIN_IDS, ANGLES):
        return image
    own_angles = _arrays_of_grains(voxels, GRAIN_ANGLES)
    if name == ANGLES or (ANGLES in voxels and len(own_angles) != 1):
        return replace(image, grains=partial(_gathered_grains, voxels[ANGLES]), voxel_bytes=GATHERING_BYTES)
    if own_angles or PHASES in voxels or _arrays_of_grains(voxels, [PHASES]):
        return replace(image, grains=partial(_numbered_grains, array))
    return image


@contextmanager
def open_dream3d(path: Path, variable: str | None) -> Iterator[OpenImage]:
    import h5py

    def read() -> np.ndarray:
        if array.shape[-1] > 1:
            raise InputError(f"{name} holds no labels; choose the grains' numbers with --variable")
        return array[..., 0]

    with h5py.File(path, "r") as file:
        arrays = _voxel_arrays(datasets_in(file))
        shapes = {
            name: array.shape[:-1]
            for name, (array, _) in arrays.items()
            if array.shape[-1] == 1 or PurePosixPath(name).name == ANGLES
        }
        name = pick(shapes, variable, usual=(*GRAIN_IDS, ANGLES, PHASES))
        array, spacing = arrays[name]
        image = OpenImage(shapes[name], "zyx", read, lambda: stated_spacing(spacing), array.dtype.itemsize)
        yield _with_grains(image, array)
