"""The one place where a NetCDF file is opened."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import netCDF4


def netcdf_file(path: Path, mode: Literal["r", "w"] = "r") -> "netCDF4.Dataset":
    """By its absolute name, which the library cannot take for a URL, and as the bytes that the system has.

    Latin-1 hands those on unchanged, so a name need not be UTF-8.
    """
    import netCDF4

    return netCDF4.Dataset(os.fsencode(path.absolute()).decode("latin-1"), mode, encoding="latin-1")
