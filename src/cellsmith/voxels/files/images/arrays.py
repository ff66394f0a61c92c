"""Raw bytes, with x changing fastest, and arrays: [x, y, z], unless their dimensions say otherwise."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.core.stored import DESIGN
from cellsmith.voxels import defaults
from cellsmith.voxels.files import attributes
from cellsmith.voxels.files.classic import check_whole
from cellsmith.voxels.files.images.source import OpenImage, backward, forward
from cellsmith.voxels.files.vti import VtiFile

USUAL_DTYPES = {1: "uint8", 2: "uint16", 4: "int32 or float32", 8: "float64"}  # by their bytes
LONGEST_TYPE_CODE = 3  # as in >u2; unlike a type's name, a code depends on its letter case
SHOWN_ARRAYS = 20  # in a message


@contextmanager
def open_raw(path: Path, shape: Sequence[int] | None, dtype: str | None) -> Iterator[OpenImage]:
    size = path.stat().st_size
    if not shape or len(shape) not in (2, 3) or min(shape) < 1:
        raise InputError(f"raw bytes need --shape NX NY [NZ]; the file has {size:,} bytes")
    name = defaults.RAW_DTYPE if dtype is None else dtype
    kind = np.dtype(name.lower() if len(name) > LONGEST_TYPE_CODE else name)
    voxels = math.prod(shape)
    if size != voxels * kind.itemsize:
        each, rest = divmod(size, voxels)
        fits = each in USUAL_DTYPES and not rest
        remedy = f"try --dtype {USUAL_DTYPES[each]}" if fits else "check --shape and --dtype"
        asked = f"{' x '.join(map(str, shape))} voxels of {kind}"
        raise InputError(f"it has {size:,} bytes, but {asked} take {voxels * kind.itemsize:,}; {remedy}")
    stored = tuple(reversed(shape))
    yield OpenImage(stored, backward(shape), lambda: np.fromfile(path, kind).reshape(stored))


def _kept(shape: Sequence[int]) -> list[int]:
    """The dimensions that are axes. Beyond three, those of length 1 are a time, a batch or a component."""
    return [i for i, n in enumerate(shape) if n > 1 or len(shape) <= 3]


def _pick(shapes: Mapping[str, Sequence[int]], variable: str | None) -> str:
    images = [name for name, shape in shapes.items() if len(_kept(shape)) in (2, 3)]
    if variable is None:
        wanted = images[0] if len(images) == 1 else attributes.SOLID_VARIABLE
        cause = "choose the labels with --variable"
    else:
        wanted = variable.lstrip("/")
        cause = f"it has no variable {variable!r}"
    if wanted not in shapes:
        raise InputError(f"{cause}; its 2D and 3D arrays are: {', '.join(images[:SHOWN_ARRAYS]) or 'none'}")
    return wanted


def _axis_letter(dimension: str) -> str:
    """The x of names such as x, nx, x_dim and /scan/dim_x."""
    name = dimension.lower().rpartition("/")[2]
    return re.sub(r"^(n|dim_?)|_?(dim|axis)$", "", name)


def _array(shape: Sequence[int], read: Callable[[], np.ndarray], dimensions: Sequence[str] = ()) -> OpenImage:
    """The names of the dimensions give the order of the axes, if they name each once."""
    kept = _kept(shape)
    sizes = tuple(shape[i] for i in kept)
    letters = "".join(_axis_letter(name) for i, name in enumerate(dimensions) if i in kept)
    axes = letters if sorted(letters) == list(forward(sizes)) else forward(sizes)
    return OpenImage(sizes, axes, lambda: read().reshape(sizes))


def _npy_shape(member: IO[bytes]) -> tuple[int, ...]:
    if np.lib.format.read_magic(member) == (1, 0):
        return np.lib.format.read_array_header_1_0(member)[0]
    return np.lib.format.read_array_header_2_0(member)[0]


@contextmanager
def open_numpy(path: Path, variable: str | None) -> Iterator[OpenImage]:
    array = np.load(path, mmap_mode="r")
    if isinstance(array, np.ndarray):
        yield _array(array.shape, lambda: array)
        return
    with array as archive:
        shapes = {}
        for name in archive.files:
            with archive.zip.open(f"{name}.npy") as member:
                shapes[name] = _npy_shape(member)
        name = _pick(shapes, variable)
        yield _array(shapes[name], lambda: archive[name])


def _text(attribute: str | bytes | None) -> str | None:
    return attribute.decode() if isinstance(attribute, bytes) else attribute


@contextmanager
def open_hdf5(path: Path, variable: str | None) -> Iterator[OpenImage]:
    """NetCDF-4 files are HDF5 files, whose dimensions are attached scales."""
    import h5py

    with h5py.File(path, "r") as file:
        stored_format = file.attrs.get("format")
        if isinstance(stored_format, str | bytes) and _text(stored_format) == DESIGN.name:
            version = np.ravel(file.attrs.get("format_version"))[0]
            DESIGN.check({"format": DESIGN.name, "format_version": version})
        names: list[str] = []
        file.visit(names.append)
        shapes = {name: file[name].shape or () for name in names if isinstance(file[name], h5py.Dataset)}
        name = _pick(shapes, variable)
        array = file[name]
        dimensions = [axis.label or (axis[0].name if len(axis) else "") for axis in array.dims]
        image = _array(array.shape, lambda: array[...], dimensions)
        if attributes.SPACING in file.attrs:
            image = replace(image, spacing=np.ravel(file.attrs[attributes.SPACING]).tolist())
        if name == attributes.SOLID_VARIABLE:
            image = replace(image, material=_text(file.attrs.get(attributes.SOLID_MATERIAL)))
        yield replace(image, plane=_text(file.attrs.get(attributes.PLANE)))


@contextmanager
def _open_classic_netcdf(path: Path, variable: str | None) -> Iterator[OpenImage]:
    from scipy.io import netcdf_file

    check_whole(path)
    with netcdf_file(path, mmap=False) as file:
        shapes = {name: array.shape for name, array in file.variables.items()}
        array = file.variables[_pick(shapes, variable)]
        unsigned = getattr(array, "_Unsigned", b"") == b"true"
        kind = array.data.dtype.str.replace("i", "u") if unsigned else array.data.dtype
        yield _array(array.shape, lambda: array.data.view(kind), array.dimensions)


def open_netcdf(path: Path, variable: str | None) -> AbstractContextManager[OpenImage]:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"CDF\x05":
        raise InputError("it is in NetCDF's CDF-5 format; convert it with `nccopy -k netCDF-4`")
    return _open_classic_netcdf(path, variable) if magic.startswith(b"CDF") else open_hdf5(path, variable)


@contextmanager
def open_vti(path: Path, variable: str | None) -> Iterator[OpenImage]:
    file = VtiFile(path)
    name = _pick(file.shapes, variable)
    yield OpenImage(file.shapes[name], forward(file.spacing), lambda: file.read(name), file.spacing)
