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
from cellsmith.voxels import defaults
from cellsmith.voxels.files import attributes
from cellsmith.voxels.files.images.placing import listed_spacing
from cellsmith.voxels.files.images.source import OpenImage, backward, forward

USUAL_DTYPES = {1: "uint8", 2: "uint16", 4: "int32 or float32", 8: "float64"}  # by their bytes
LONGEST_TYPE_CODE = 3  # as in >u2; unlike a type's name, a code depends on its letter case
SHOWN_ARRAYS = 20  # in a message
MATLAB_NUMBERS = r"logical|double|single|u?int\d+"  # its classes of arrays that may hold labels
MATLAB_HDF5 = 2  # the major version in the header of a file saved with -v7.3


def _raw_type(name: str) -> np.dtype:
    try:
        kind = np.dtype(name.lower() if len(name) > LONGEST_TYPE_CODE else name)
    except (TypeError, ValueError, SyntaxError):
        kind = np.dtype(object)
    if kind.kind not in "biuf":
        raise InputError(f"--dtype {name} is no type of number; give uint8, uint16, '>u2' or the like")
    return kind


@contextmanager
def open_raw(path: Path, shape: Sequence[int] | None, dtype: str | None) -> Iterator[OpenImage]:
    size = path.stat().st_size
    if not shape or len(shape) not in (2, 3) or min(shape) < 1:
        raise InputError(f"raw bytes need --shape NX NY [NZ]; the file has {size:,} bytes")
    kind = _raw_type(defaults.RAW_DTYPE if dtype is None else dtype)
    voxels = math.prod(shape)
    if size != voxels * kind.itemsize:
        each, rest = divmod(size, voxels)
        fits = each in USUAL_DTYPES and not rest
        remedy = f"try --dtype {USUAL_DTYPES[each]}" if fits else "check --shape and --dtype"
        asked = f"{' x '.join(map(str, shape))} voxels of {kind}"
        raise InputError(f"it has {size:,} bytes, but {asked} take {voxels * kind.itemsize:,}; {remedy}")
    stored = tuple(reversed(shape))
    yield OpenImage(stored, backward(shape), lambda: np.memmap(path, kind, "r", shape=stored), voxel_bytes=0)


def kept_dimensions(shape: Sequence[int]) -> list[int]:
    """Those that are axes. Beyond three, those of length 1 are a time, a batch or a component."""
    return [i for i, n in enumerate(shape) if n > 1 or len(shape) <= 3]


def pick(shapes: Mapping[str, Sequence[int]], variable: str | None, usual: Sequence[str] = ()) -> str:
    """The array that was asked for, the only image, or else the first that has a usual name.

    The groups of an array may be left out where its own name is unique.
    """
    images = [name for name, shape in shapes.items() if len(kept_dimensions(shape)) in (2, 3)]
    if not images:
        raise InputError("it has no plain 2D or 3D array of numbers; save the labels as one")
    if variable is None and len(images) == 1:
        return images[0]
    for wanted in [attributes.SOLID_VARIABLE, *usual] if variable is None else [variable.lstrip("/")]:
        if wanted in shapes:
            return wanted
        named = [name for name in images if name.endswith(f"/{wanted}")]
        if len(named) == 1:
            return named[0]
        if named:
            images = named
            break
    cause = (
        "choose the labels with --variable" if variable is None else f"it has no one variable {variable!r}"
    )
    raise InputError(f"{cause}; its 2D and 3D arrays are: {', '.join(images[:SHOWN_ARRAYS])}")


def _axis_letter(dimension: str) -> str:
    """The x of names such as x, nx, x_dim and /scan/dim_x."""
    name = dimension.lower().rpartition("/")[2]
    return re.sub(r"^(n|dim_?)|_?(dim|axis)$", "", name)


def named_axes(shape: Sequence[int], dimensions: Sequence[str]) -> str | None:
    """The order of the axes, if the names of the dimensions name each once."""
    kept = kept_dimensions(shape)
    letters = "".join(_axis_letter(name) for i, name in enumerate(dimensions) if i in kept)
    return letters if sorted(letters) == list(forward(kept)) else None


def array_image(shape: Sequence[int], read: Callable[[], np.ndarray], axes: str | None = None) -> OpenImage:
    sizes = tuple(shape[i] for i in kept_dimensions(shape))
    return OpenImage(sizes, axes or forward(sizes), lambda: read().reshape(sizes))


def _among_variables(
    shapes: Mapping[str, Sequence[int]], read: Callable[[str], np.ndarray], variable: str | None
) -> OpenImage:
    """One of a file's variables, of which another may be the spacing."""
    name = pick(shapes, variable)
    image = array_image(shapes[name], lambda: read(name))
    if attributes.SPACING in shapes and math.prod(shapes[attributes.SPACING]) <= 3:
        return replace(image, spacing=lambda: listed_spacing(read(attributes.SPACING)))
    return image


def _npy_shape(member: IO[bytes]) -> tuple[int, ...]:
    if np.lib.format.read_magic(member) == (1, 0):
        return np.lib.format.read_array_header_1_0(member)[0]
    return np.lib.format.read_array_header_2_0(member)[0]


@contextmanager
def open_numpy(path: Path, variable: str | None) -> Iterator[OpenImage]:
    array = np.load(path, mmap_mode="r")
    if isinstance(array, np.ndarray):
        yield replace(array_image(array.shape, lambda: array), voxel_bytes=0)
        return
    with array as archive:
        shapes = {}
        for name in archive.files:
            with archive.zip.open(f"{name}.npy") as member:
                shapes[name] = _npy_shape(member)
        yield _among_variables(shapes, archive.__getitem__, variable)


def _matlab_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """MATLAB's numbers and vectors are matrices, but no images."""
    return (math.prod(shape),) if len(shape) == 2 and 1 in shape else tuple(shape)


@contextmanager
def _open_matlab_5(path: Path, variable: str | None) -> Iterator[OpenImage]:
    from scipy.io import loadmat, whosmat

    listed = whosmat(path)
    shapes = {
        name: _matlab_shape(shape) for name, shape, kind in listed if re.fullmatch(MATLAB_NUMBERS, kind)
    }
    yield _among_variables(shapes, lambda name: loadmat(path, variable_names=[name])[name], variable)


@contextmanager
def _open_matlab_hdf5(path: Path, variable: str | None) -> Iterator[OpenImage]:
    """HDF5 sees MATLAB's dimensions in reverse."""
    import h5py

    with h5py.File(path, "r") as file:
        shapes = {}
        for name, array in file.items():
            kind = array.attrs.get("MATLAB_class", b"").decode()
            if isinstance(array, h5py.Dataset) and re.fullmatch(MATLAB_NUMBERS, kind):
                shapes[name] = _matlab_shape(array.shape[::-1])
        yield _among_variables(shapes, lambda name: file[name][...].T, variable)


def open_matlab(path: Path, variable: str | None) -> AbstractContextManager[OpenImage]:
    from scipy.io.matlab import matfile_version

    major, _ = matfile_version(path)
    return _open_matlab_hdf5(path, variable) if major == MATLAB_HDF5 else _open_matlab_5(path, variable)
