"""Raw bytes, with x changing fastest, and arrays: [x, y, z], unless their dimensions say otherwise."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.files.images.source import Source, forward
from cellsmith.voxels.files.vti import VtiFile

DESIGN_VARIABLE = "solid"


@contextmanager
def open_raw(path: Path, shape: Sequence[int] | None, dtype: str | None) -> Iterator[Source]:
    size = path.stat().st_size
    if not shape or len(shape) not in (2, 3) or min(shape) < 1:
        raise InputError(f"raw bytes need --shape NX NY [NZ]; the file has {size:,} bytes")
    name = "uint8" if dtype is None else dtype
    kind, voxels = np.dtype(name.lower() if len(name) > 3 else name), math.prod(shape)  # H and h differ
    if size != voxels * kind.itemsize:
        fits = {1: "uint8", 2: "uint16", 4: "int32 or float32", 8: "float64"}.get(size / voxels)  # type: ignore[call-overload]
        raise InputError(
            f"it has {size:,} bytes, but {' x '.join(map(str, shape))} voxels of {kind} take"
            f" {voxels * kind.itemsize:,}; "
            + (f"try --dtype {fits}" if fits else "check --shape and --dtype")
        )
    yield Source(
        tuple(shape[::-1]), forward(shape)[::-1], lambda: np.fromfile(path, kind).reshape(shape[::-1])
    )


def _kept(shape: Sequence[int]) -> list[int]:
    """The dimensions that are axes. Beyond three, those of length 1 are a time, a batch or a component."""
    return [i for i, n in enumerate(shape) if n > 1 or len(shape) <= 3]


def _pick(shapes: Mapping[str, Sequence[int]], variable: str | None) -> str:
    images = [name for name, shape in shapes.items() if len(_kept(shape)) in (2, 3)]
    usual = images[0] if len(images) == 1 else DESIGN_VARIABLE
    wanted = usual if variable is None else variable.lstrip("/")
    if wanted not in shapes:
        asked = (
            "choose the labels with --variable" if variable is None else f"it has no variable {variable!r}"
        )
        raise InputError(f"{asked}; its 2D and 3D arrays are: {', '.join(images[:20]) or 'none'}")
    return wanted


def _array(shape: Sequence[int], read: Callable[[], Any], dimensions: Sequence[str] = ()) -> Source:
    """Dimensions with names such as x, nx or x_dim give the order of the axes."""
    kept = _kept(shape)
    names = [name.lower().rpartition("/")[2] for i, name in enumerate(dimensions) if i in kept]
    letters = "".join(re.sub(r"^(n|dim_?)|_?(dim|axis)$", "", name) for name in names)
    sizes = tuple(shape[i] for i in kept)
    axes = letters if sorted(letters) == [*forward(sizes)] else forward(sizes)
    return Source(sizes, axes, lambda: read().reshape(sizes))


@contextmanager
def open_numpy(path: Path, variable: str | None) -> Iterator[Source]:
    array = np.load(path, mmap_mode="r")
    if isinstance(array, np.ndarray):
        yield _array(array.shape, lambda: array)
        return
    with array as archive:
        shapes = {}
        for name in archive.files:
            with archive.zip.open(f"{name}.npy") as member:
                if np.lib.format.read_magic(member) == (1, 0):
                    shapes[name] = np.lib.format.read_array_header_1_0(member)[0]
                else:
                    shapes[name] = np.lib.format.read_array_header_2_0(member)[0]
        name = _pick(shapes, variable)
        yield _array(shapes[name], lambda: archive[name])


@contextmanager
def open_hdf5(path: Path, variable: str | None) -> Iterator[Source]:
    """NetCDF-4 files are HDF5 files, whose dimensions are attached scales."""
    import h5py

    with h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        shapes = {name: file[name].shape or () for name in names if isinstance(file[name], h5py.Dataset)}
        array = file[name := _pick(shapes, variable)]
        dimensions = [axis.label or (axis[0].name if len(axis) else "") for axis in array.dims]
        about = {
            key: value.decode() if isinstance(value, bytes) else value for key, value in file.attrs.items()
        }
        material = about.get("solid_material") if name == DESIGN_VARIABLE else None
        spacing = np.ravel(about["spacing"]).tolist() if "spacing" in about else None
        source = _array(array.shape, lambda: array[...], dimensions)
        yield replace(source, spacing=spacing, plane=about.get("plane"), material=material)


@contextmanager
def open_netcdf(path: Path, variable: str | None) -> Iterator[Source]:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"CDF\x05":
        raise InputError("it is in NetCDF's CDF-5 format; convert it with `nccopy -k netCDF-4`")
    if not magic.startswith(b"CDF"):
        with open_hdf5(path, variable) as source:
            yield source
        return
    from scipy.io import netcdf_file

    with netcdf_file(path, mmap=False) as classic:
        array = classic.variables[_pick({name: v.shape for name, v in classic.variables.items()}, variable)]
        unsigned = getattr(array, "_Unsigned", b"") == b"true"
        kind = array.data.dtype.str.replace("i", "u") if unsigned else array.data.dtype
        yield _array(array.shape, lambda: array.data.view(kind), array.dimensions)


@contextmanager
def open_vti(path: Path, variable: str | None) -> Iterator[Source]:
    file = VtiFile(path)
    name = _pick(file.shapes, variable)
    yield Source(file.shapes[name], forward(file.spacing), lambda: file.read(name), file.spacing)
