"""HDF5 and NetCDF, whose arrays lie in groups and describe themselves by attributes and coordinates."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.core.memory import check_fits, free_host_bytes
from cellsmith.core.stored import DESIGN
from cellsmith.voxels.files import attributes
from cellsmith.voxels.files.classic import check_whole
from cellsmith.voxels.files.images.arrays import array_image, kept_dimensions, named_axes, pick
from cellsmith.voxels.files.images.placing import even_step, listed_spacing, signed
from cellsmith.voxels.files.images.source import OpenImage, backward, forward
from cellsmith.voxels.files.netcdf import netcdf_file

if TYPE_CHECKING:
    import h5py
    import netCDF4

FANS_ORDER = "permute_order"  # the axes, slowest first
ILASTIK_ORDER = "axistags"  # JSON, with a key for each dimension
NAMED_ORDERS = ("axes", "_ARRAY_DIMENSIONS")  # the dimensions' names, as NeXus and xarray's Zarr give them
FIJI_SPACING = "element_size_um"  # along z, y and x, which is also the stored order
COORDINATE_BYTES = 48  # for each, while their steps are compared
NO_COORDINATES = "This is a netCDF dimension but not a netCDF variable"  # how such a scale's NAME begins

Attributes = Mapping[str, np.ndarray | np.generic | str | bytes]


class _Dimension(NamedTuple):
    name: str
    coordinates: Callable[[], np.ndarray] | None = None
    unit: str = ""


class _ChosenArray(NamedTuple):
    """What either library tells of the chosen array."""

    name: str
    shape: tuple[int, ...]
    itemsize: int
    read: Callable[[], np.ndarray]
    dimensions: Sequence[_Dimension]
    own: Attributes
    root: Attributes


def _text(described: Attributes, name: str, between: str = "") -> str:
    """Writers store a text as a string or as bytes, alone or in an array."""
    parts = np.ravel(described.get(name, "")).tolist()
    return between.join(part.decode() if isinstance(part, bytes) else str(part) for part in parts)


def _listed_names(described: Attributes, name: str) -> list[str]:
    """From an array of them, or from a text such as z:y:x or zyx."""
    names = re.findall(r"\w+", _text(described, name, " "))
    return list(names[0]) if len(names) == 1 else names


def _stated_axes(variable: _ChosenArray) -> str | None:
    kept = kept_dimensions(variable.shape)
    if FANS_ORDER in variable.own:
        order = _text(variable.own, FANS_ORDER).strip().lower()
        if sorted(order) != list(forward(order)):
            raise InputError(f"its {FANS_ORDER} is {order!r}, which is no order of the axes")
        return "".join(letter for letter in order if letter in forward(kept))
    if ILASTIK_ORDER in variable.own:
        tags = json.loads(_text(variable.own, ILASTIK_ORDER))["axes"]
        return named_axes(variable.shape, [tag["key"] for tag in tags])
    namings = [[dimension.name for dimension in variable.dimensions]]
    namings += [_listed_names(variable.own, name) for name in NAMED_ORDERS]
    stated = filter(None, (named_axes(variable.shape, names) for names in namings))
    return next(stated, backward(kept) if FIJI_SPACING in variable.own else None)


def _placed(image: OpenImage, variable: _ChosenArray) -> OpenImage:
    """By its coordinates, unless an attribute gives the spacing."""
    dimensions = [variable.dimensions[i] for i in kept_dimensions(variable.shape)]
    check_fits("its coordinates", COORDINATE_BYTES * max(image.shape), free_host_bytes(), "save a part of it")
    steps = [
        even_step(item.coordinates(), item.name) if item.coordinates else math.nan for item in dimensions
    ]
    image = signed(image, steps, [dimension.unit for dimension in dimensions])
    for described in (variable.own, variable.root):
        if attributes.SPACING in described:
            return replace(image, spacing=partial(listed_spacing, described[attributes.SPACING]))
    if FIJI_SPACING in variable.own:
        return replace(image, spacing=lambda: listed_spacing(variable.own[FIJI_SPACING])[::-1][: len(steps)])
    return image


def _described(variable: _ChosenArray) -> OpenImage:
    if _text(variable.root, "format") == DESIGN.name:
        DESIGN.check({"format": DESIGN.name, "format_version": np.ravel(variable.root["format_version"])[0]})
    image = array_image(variable.shape, variable.read, _stated_axes(variable))
    of_design = variable.name == attributes.SOLID_VARIABLE
    return replace(
        _placed(image, variable),
        voxel_bytes=variable.itemsize,
        plane=_text(variable.root, attributes.PLANE) or None,
        material=(_text(variable.root, attributes.SOLID_MATERIAL) or None) if of_design else None,
    )


def datasets_in(group: "h5py.Group") -> dict[str, "h5py.Dataset"]:
    """At any depth, by their paths. Links to other files are not followed."""
    import h5py

    names: list[str] = []
    group.visit(names.append)
    return {name: group[name] for name in names if isinstance(group[name], h5py.Dataset)}


def _hdf5_dimension(axis: "h5py.DimensionProxy") -> _Dimension:
    if not len(axis):
        return _Dimension(axis.label)
    scale = axis[0]
    name = axis.label or scale.name
    if scale.dtype.kind not in "iuf" or _text(scale.attrs, "NAME").startswith(NO_COORDINATES):
        return _Dimension(name)
    return _Dimension(name, lambda: scale[...], _text(scale.attrs, "units"))


@contextmanager
def open_hdf5(path: Path, variable: str | None) -> Iterator[OpenImage]:
    import h5py

    with h5py.File(path, "r") as file:
        arrays = datasets_in(file)
        name = pick({name: array.shape or () for name, array in arrays.items()}, variable)
        array = arrays[name]
        dimensions = [_hdf5_dimension(axis) for axis in array.dims]
        size = array.dtype.itemsize
        yield _described(
            _ChosenArray(name, array.shape, size, lambda: array[...], dimensions, array.attrs, file.attrs)
        )


def _netcdf_variables(group: "netCDF4.Dataset", prefix: str = "") -> dict[str, "netCDF4.Variable"]:
    found = {prefix + name: variable for name, variable in group.variables.items()}
    for name, inner in group.groups.items():
        found |= _netcdf_variables(inner, f"{prefix}{name}/")
    return found


def _netcdf_dimension(dimension: "netCDF4.Dimension") -> _Dimension:
    scale = dimension.group().variables.get(dimension.name)
    if scale is None or scale.ndim != 1 or np.dtype(scale.dtype).kind not in "iuf":
        return _Dimension(dimension.name)
    return _Dimension(dimension.name, lambda: scale[...], _text(vars(scale), "units"))


@contextmanager
def open_netcdf(path: Path, variable: str | None) -> Iterator[OpenImage]:
    check_whole(path)
    with netcdf_file(path) as file:
        file.set_auto_mask(False)
        arrays = _netcdf_variables(file)
        name = pick({name: array.shape for name, array in arrays.items()}, variable)
        array = arrays[name]
        dimensions = [_netcdf_dimension(dimension) for dimension in array.get_dims()]
        size = np.dtype(array.dtype).itemsize
        yield _described(
            _ChosenArray(name, array.shape, size, lambda: array[...], dimensions, vars(array), vars(file))
        )
