"""The smooth part in a design's file, without the rest of the design."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.cell import as_spacing
from cellsmith.voxels.files.attributes import LEVEL_SET_VARIABLE, VERIFIED_GRID
from cellsmith.voxels.files.damage import reading
from cellsmith.voxels.files.netcdf import netcdf_file
from cellsmith.voxels.geometry.level_set import LevelSet


class StoredPart(NamedTuple):
    part: LevelSet
    verified_grid: list[int]  # the coarser of the two that gave the design's tensor


def read_part(path: Path, shape: tuple[int, ...], spacing: Sequence[float] | None) -> StoredPart | None:
    """From a file whose voxels have this shape and spacing. None if it holds only those."""
    with reading(path), netcdf_file(path) as file:
        if LEVEL_SET_VARIABLE not in file.variables:
            return None
        file.set_auto_mask(False)
        variable = file[LEVEL_SET_VARIABLE]
        if variable.shape != shape:
            raise InputError(
                f"its {LEVEL_SET_VARIABLE} has the shape {variable.shape}, and its voxels {shape}"
            )
        values = np.asarray(variable[...], np.float32)
        if not np.isfinite(values).all():
            raise InputError(f"its {LEVEL_SET_VARIABLE} has values that are not finite")
        grid = np.ravel(vars(file).get(VERIFIED_GRID, shape)).tolist()
    return StoredPart(LevelSet(values, as_spacing(spacing, len(shape))), grid)
