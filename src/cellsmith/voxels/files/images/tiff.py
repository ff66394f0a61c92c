"""TIFF stacks, also those of ImageJ and OME. Unless they say otherwise, pages are z and rows are y."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.files.images.colours import from_colours
from cellsmith.voxels.files.images.placing import listed_spacing, pixel_spacing, stated_spacing
from cellsmith.voxels.files.images.source import SEVERAL_CHANNELS, OpenImage, forward

if TYPE_CHECKING:
    import tifffile

WHITE_IS_ZERO = 0  # TIFF's photometric interpretation
MOST_CHANNELS = 4  # more are slices: tifffile calls them channels in an ImageJ file, unless told otherwise
OME_UNIT = "um"  # where it names none
ORIENTATIONS = {  # by the tag's value: the axes of the rows and columns, and those that are flipped
    1: ("yx", ""),
    2: ("yx", "x"),
    3: ("yx", "xy"),
    4: ("yx", "y"),
    5: ("xy", ""),
    6: ("xy", "x"),
    7: ("xy", "xy"),
    8: ("xy", "y"),
}


def _ome_spacing(metadata: str, axes: str) -> list[float] | None:
    pixels = next(ElementTree.fromstring(metadata).iterfind(".//{*}Pixels"))
    edges = [float(pixels.get(f"PhysicalSize{axis}", math.nan)) for axis in axes]
    return stated_spacing(edges, [pixels.get(f"PhysicalSize{axis}Unit", OME_UNIT) for axis in axes])


def _tiff_spacing(file: "tifffile.TiffFile", dimension: int) -> list[float] | None:
    if file.is_ome:
        return _ome_spacing(file.ome_metadata or "", "XYZ"[:dimension])
    about = file.imagej_metadata or (file.shaped_metadata or [{}])[0]
    along_x, along_y = file.pages.first.resolution
    if isinstance(about.get("spacing"), list):
        return listed_spacing(about["spacing"])
    if "unit" not in about and "spacing" not in about:
        return pixel_spacing((along_x, along_y), dimension)
    edges = [1 / along_x, 1 / along_y, float(about.get("spacing", 1))]
    unit = about.get("unit", "")
    return stated_spacing(edges[:dimension], [unit, about.get("yunit", unit), about.get("zunit", unit)])


@contextmanager
def _strict(library: str) -> Iterator[None]:
    """Raise the errors that a library would only log, before going on with the pages that are left."""

    def refuse(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            raise InputError("it is damaged or cut short")
        return True

    logging.getLogger(library).addFilter(refuse)
    try:
        yield
    finally:
        logging.getLogger(library).removeFilter(refuse)


def _check_pages(file: "tifffile.TiffFile") -> None:
    """A stack whose writer was stopped describes pages that it lacks. The library would make them up."""
    series = file.series[0]
    described = series.size // series.keyframe.size
    found = sum(page is not None for page in series) if file.is_ome else len(file.pages)
    in_one_page = series.is_truncated and found == 1  # as ImageJ saves a large stack
    if found < described and not in_one_page:
        raise InputError(f"it is cut short: it has {found:,} of the {described:,} pages that it describes")


def _tiff_shape(file: "tifffile.TiffFile") -> tuple[int, ...]:
    """Without the colours, and without the axes of length 1 that precede the rows and columns."""
    first = file.series[0]
    if any(series.shape != first.shape for series in file.series):
        raise InputError("its pages differ in size")
    if "C" in first.axes and "Z" in first.axes:
        raise InputError(SEVERAL_CHANNELS)
    if "C" in first.axes and first.sizes["channel"] <= MOST_CHANNELS:
        raise InputError(f"{SEVERAL_CHANNELS}, or if they are slices, save it with the axes ZYX")
    *outer, rows, columns = (
        count for count, axis in zip(first.shape, first.axes, strict=True) if axis != "S"
    )
    stacked = [count for count in (len(file.series), *outer) if count > 1]
    return (*stacked, rows, columns)


def _tiff_labels(file: "tifffile.TiffFile") -> np.ndarray:
    """[series, ...]."""
    arrays = [series.asarray() for series in file.series]
    pixels = np.stack(arrays) if len(arrays) > 1 else arrays[0][None]  # a view, where there is only one
    axes = file.series[0].axes
    if "S" in axes:
        pixels = from_colours(np.moveaxis(pixels, 1 + axes.index("S"), -1))
    page = file.pages.first
    if (
        pixels.dtype == bool
        and page.photometric == WHITE_IS_ZERO
        and not page.software.startswith("tifffile")
    ):
        return ~pixels  # as a paint program showed it; tifffile stores an array as it is
    return pixels


def _tiff_axes(file: "tifffile.TiffFile", dimension: int) -> tuple[str, str]:
    """Their stored order, and those that are flipped."""
    named = file.series[0].axes.lower()
    if len(named) == dimension and sorted(named) == list(forward(named)) and not named.endswith("yx"):
        return named, ""
    in_plane, flipped = ORIENTATIONS[file.pages.first.tags.valueof("Orientation") or 1]
    return f"z{in_plane}"[-dimension:], flipped


@contextmanager
def open_tiff(path: Path) -> Iterator[OpenImage]:
    import tifffile

    with _strict("tifffile"), tifffile.TiffFile(path) as file:
        _check_pages(file)
        shape = _tiff_shape(file)
        axes, flipped = _tiff_axes(file, len(shape))
        yield OpenImage(
            shape,
            axes,
            read=lambda: _tiff_labels(file).reshape(shape),
            spacing=lambda: _tiff_spacing(file, len(shape)),
            voxel_bytes=file.series[0].dtype.itemsize,
            flipped=flipped,
        )
