"""A density that the user gives to start from. It is a host array on any grid."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from cellsmith.core.errors import InputError
from cellsmith.core.memory import check_fits, free_host_bytes
from cellsmith.core.stored import cause_of
from cellsmith.topology.inputs.tables import is_npy
from cellsmith.topology.result import Design
from cellsmith.voxels.defaults import LATTICES
from cellsmith.voxels.files.classic import check_whole
from cellsmith.voxels.files.netcdf import netcdf_file
from cellsmith.voxels.geometry.voxelize import lattice_named, voxelize

OVERSHOOT = 0.05  # beyond 0 and 1 that is clipped, as is left by resampling
READING_BYTES = 32  # for each value: four copies in double precision

GivenStart = str | Path | Design | ArrayLike


def _check_size(shape: tuple[int, ...]) -> None:
    values = f"its {' x '.join(map(str, shape))} values"
    check_fits(values, math.prod(shape) * READING_BYTES, free_host_bytes(), "give a coarser start")


def _read_npy(path: Path) -> np.ndarray:
    mapped = np.load(path, mmap_mode="r")
    _check_size(mapped.shape)
    return mapped


def _read_netcdf(path: Path) -> np.ndarray:
    """The variable `density`, or its last frame, with the axes in the order x, y, z."""
    check_whole(path)
    with netcdf_file(path) as file:
        if "density" not in file.variables:
            raise InputError(
                f"it has no variable named density, only {', '.join(file.variables) or 'nothing'}"
            )
        variable = file["density"]
        framed = variable.dimensions[:1] == ("frame",)
        if framed and not len(variable):
            raise InputError("it has no frames")
        spatial = slice(1 if framed else 0, None)
        _check_size(variable.shape[spatial])
        masked = variable[-1] if framed else variable[...]
        axes = [name.removeprefix("n") for name in variable.dimensions[spatial]]
    density = np.ma.filled(masked.astype(float), np.nan)
    return density.transpose(np.argsort(axes)) if set(axes) <= set("xyz") else density.squeeze()


def _as_array(given: GivenStart) -> np.ndarray:
    if isinstance(given, str | Path):
        path = Path(given)
        return _read_npy(path) if is_npy(path) else _read_netcdf(path)
    if isinstance(given, Design):
        return given.density
    if isinstance(given, torch.Tensor):
        return given.detach().cpu().numpy()
    return np.asarray(given)


def as_start(given: GivenStart | None, grid: Sequence[int], volume: float) -> np.ndarray | None:
    """From an array, a result, .npy, our or muTopOpt's NetCDF, or the name of a lattice of this `volume`."""
    if given is None:
        return None
    dimension = len(grid)
    lattice = lattice_named(given)
    if lattice is not None:
        if dimension != 3:
            raise InputError(f"the start {lattice} is a 3D lattice, and the grid is 2D")
        return voxelize(lattice, grid=grid, volume=volume).fractions.astype(float)
    name = f"the start {given}" if isinstance(given, str | Path) else "the start"
    try:
        start = _as_array(given)
    except (OSError, ValueError, EOFError, RuntimeError, AttributeError) as error:
        cause = cause_of(error) if isinstance(error, OSError) else error
        kinds = f".npy, NetCDF, or one of {', '.join(LATTICES)}"
        raise InputError(f"cannot read {name} ({kinds}): {cause}") from error
    if start.dtype.kind not in "biuf" or start.ndim != dimension or not start.size:
        raise InputError(
            f"{name} must be a {dimension}D array of numbers; it is {start.shape} of {start.dtype}"
        )
    low, high = float(start.min()), float(start.max())
    if not -OVERSHOOT <= low <= high <= 1 + OVERSHOOT:
        raise InputError(f"{name} must hold densities from 0 to 1; its values go from {low:g} to {high:g}")
    if high <= 0:
        raise InputError(f"{name} is all void, where nothing has a gradient")
    return np.clip(start, 0, 1, out=np.empty(start.shape))
