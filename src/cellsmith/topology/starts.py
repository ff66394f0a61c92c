"""Densities to start from. They are host arrays on any grid, and do not depend on the ranks."""

import math
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cellsmith.core.device import choose_device
from cellsmith.core.errors import InputError
from cellsmith.core.memory import free_host_bytes
from cellsmith.topology.problem.symmetry import symmetrize
from cellsmith.voxels.solver.grid import Grid

OVERSHOOT = 0.05  # beyond 0 and 1 that is clipped, as is left by resampling
READING_BYTES = 32  # for each value


def noise(lengths: np.ndarray, symmetry: str, nodal: bool, seed: list[int]) -> np.ndarray:
    """Gaussian-filtered noise of mean 0 and variance 1, in a cell whose edges are so many filter widths."""
    shape = np.maximum(np.round(2 * lengths).astype(int), 1)
    field = np.random.default_rng(seed).standard_normal(shape)
    for axis, (count, length) in enumerate(zip(shape, lengths, strict=True)):
        waves = 2 * np.pi * np.fft.rfftfreq(count, length / count).reshape(-1, *[1] * (len(shape) - 1 - axis))
        field = np.fft.irfft(np.fft.rfft(field, axis=axis) * np.exp(-0.5 * waves**2), count, axis)
    symmetrize(symmetry, Grid.of(field.shape, choose_device("cpu")), torch.from_numpy(field), nodal)
    return (field - field.mean()) / (field.std() or 1)


def foam(shape: tuple[int, ...], volume: float) -> np.ndarray:
    """Kelvin's foam, with bubbles at the corners and in the middle. Its walls take this share of the cell.

    The stiffest cells have closed walls. From noise, descent ends in struts, which are about a tenth softer.
    """
    from_middle = np.ix_(*(abs((np.arange(n) + 0.5) / n - 0.5) for n in shape))
    corner = 0.75 - sum(from_middle)
    # The distances to the walls across the diagonals, and to those across the axes.
    oblique = abs(corner) / np.sqrt(3)
    straight = [np.where(corner > 0, 0.5 - offset, offset) for offset in from_middle]
    gap = reduce(np.minimum, straight, oblique)
    return np.clip(1.5 - gap / (np.quantile(gap, volume) + 1e-9), 0, 1)


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) * READING_BYTES > free_host_bytes():
        raise InputError(f"its {' x '.join(map(str, shape))} values do not fit in the free memory")


def _read(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        _check_size((mapped := np.load(path, mmap_mode="r")).shape)
        return mapped
    import netCDF4

    with netCDF4.Dataset(path) as file:
        if "density" not in file.variables:
            raise InputError(
                f"it has no variable named density, only {', '.join(file.variables) or 'nothing'}"
            )
        variable = file["density"]
        if (framed := variable.dimensions[:1] == ("frame",)) and not len(variable):
            raise InputError("it has no frames")
        _check_size(variable.shape[framed:])
        density = np.ma.filled((variable[-1] if framed else variable[...]).astype(float), np.nan)
        axes = [name.removeprefix("n") for name in variable.dimensions[framed:]]
        return density.transpose(np.argsort(axes)) if set(axes) <= set("xyz") else density.squeeze()


def as_start(given: Any, dimension: int) -> np.ndarray | None:
    """From an array, a result, an .npy file, or a NetCDF file of ours or of muTopOpt."""
    if given is None:
        return None
    name = f"the start {given}" if isinstance(given, str | Path) else "the start"
    try:
        if isinstance(given, str | Path):
            given = _read(Path(given))
        given = getattr(given, "density", given)
        start = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except (OSError, ValueError, EOFError, RuntimeError, AttributeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {name} (.npy or NetCDF): {cause}") from error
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
