"""Reads the phases and orientations of a polycrystal's grains, from a file beside its image."""

from pathlib import Path

from cellsmith.core.errors import InputError
from cellsmith.core.options import as_choice
from cellsmith.voxels.files.damage import reading
from cellsmith.voxels.files.grains.damask import read_damask
from cellsmith.voxels.files.grains.polycrystal import Grains
from cellsmith.voxels.files.grains.table import UNITS, read_table

YAML = (".yaml", ".yml")


def read_grains(orientations: str | Path | None, angles: str | None) -> Grains | None:
    is_table = orientations is not None and Path(orientations).suffix.lower() not in YAML
    if angles is not None and not is_table:
        raise InputError("--angles is the unit of a table of Euler angles; give one with --orientations")
    if orientations is None:
        return None
    unit = None if angles is None else as_choice("angles", angles, UNITS)
    path = Path(orientations)
    with reading(path):
        return read_table(path, unit) if is_table else read_damask(path)
