"""Pictures, TIFF stacks and folders of slices. Columns are x, rows are y from the top, and pages are z."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.files.attributes import PLOT_MARK
from cellsmith.voxels.files.images.source import OpenImage, backward, reading
from cellsmith.voxels.physics.phases import COLOUR

if TYPE_CHECKING:
    import PIL.Image
    import tifffile

TIFFS = (".tif", ".tiff")
PICTURES = (".png", ".bmp", ".gif", ".pgm", ".pbm", ".ppm")
WHITE_IS_ZERO = 0  # TIFF's photometric interpretation
MOST_CHANNELS = 4  # more are slices: tifffile calls them channels in an ImageJ file, unless told otherwise


def _from_colours(pixels: np.ndarray) -> np.ndarray:
    """One label for each grey or RGB pixel [..., channel], with or without alpha."""
    if pixels.shape[-1] in (2, 4):
        if pixels[..., -1].min() != pixels[..., -1].max():
            raise InputError("parts of it are transparent, which is no label; flatten it onto a background")
        pixels = pixels[..., :-1]
    grey = (pixels == pixels[..., :1]).all(-1)
    if grey.all():
        return pixels[..., 0]
    if pixels.dtype != np.uint8:
        raise InputError("its colours have more than 8 bits a channel; save it in grey or as 8-bit RGB")
    red, green, blue = np.moveaxis(pixels, -1, 0).astype(np.int32)
    return np.where(grey, red, COLOUR + (red << 16) + (green << 8) + blue)


def _from_palette(picture: "PIL.Image.Image", known: Collection[int]) -> np.ndarray:
    """The colours shown, or the indices, if those all have phases and no colour contradicts them."""
    indices = np.asarray(picture)
    palette = np.array(picture.getpalette(), np.uint8).reshape(-1, 3)
    shown = _from_colours(palette)
    named = [index for index in known if 0 <= index < len(shown)]
    contradicted = any(shown[index] != index and shown[index] in known for index in named)
    if np.isin(indices, named).all() and not contradicted:
        return indices
    return _from_colours(np.asarray(picture.convert("RGBA")))


def _deep_png(path: Path) -> np.ndarray:
    """Of 16-bit channels, Pillow would keep only the upper bytes."""
    import imagecodecs

    return imagecodecs.png_decode(path.read_bytes())


@contextmanager
def _pillow(path: Path, known: Collection[int]) -> Iterator[OpenImage]:
    import PIL.Image

    def page(number: int) -> np.ndarray:
        picture.seek(number)
        if picture.mode in ("1", "L", "I", "F") or picture.mode.startswith("I;16"):
            return np.asarray(picture)
        if picture.format == "PNG" and ";16" in str(picture.tile):
            return _from_colours(_deep_png(path))
        if picture.mode == "P" and pages == 1:
            return _from_palette(picture, known)
        return _from_colours(np.asarray(picture.convert("RGBA")))

    def read() -> np.ndarray:
        return np.reshape([page(number) for number in range(pages)], shape)

    with PIL.Image.open(path) as picture:
        pages = getattr(picture, "n_frames", 1)
        shape: tuple[int, ...] = (picture.height, picture.width)
        if pages > 1:
            shape = (pages, *shape)
        yield OpenImage(shape, backward(shape), read)


def _ome_spacing(metadata: str, dimension: int) -> list[float] | None:
    sizes = dict(re.findall(r'PhysicalSize(\w+)="([^"]*)"', metadata))
    axes = "XYZ"[:dimension]
    units = {sizes.get(f"{axis}Unit") for axis in axes}
    if len(units) > 1 or not sizes.keys() >= set(axes):
        return None
    return [float(sizes[axis]) for axis in axes]


def _tiff_spacing(file: "tifffile.TiffFile", dimension: int) -> list[float] | None:
    """The voxel size of a calibrated OME or ImageJ file, if one unit serves all axes."""
    if file.is_ome:
        return _ome_spacing(file.ome_metadata or "", dimension)
    about = file.imagej_metadata or {}
    if "unit" not in about and "spacing" not in about:
        return None
    unit = about.get("unit")
    if about.get("yunit", unit) != unit or about.get("zunit", unit) != unit:
        return None
    along_x, along_y = file.pages.first.resolution
    return [1 / along_x, 1 / along_y, float(about.get("spacing", 1))][:dimension]


@contextmanager
def _strict(library: str) -> Iterator[None]:
    """Raise the errors that a library would only log, before going on with the pages that are left."""

    def refuse(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            raise InputError(f"it is damaged or cut short ({record.getMessage()})")
        return True

    logging.getLogger(library).addFilter(refuse)
    try:
        yield
    finally:
        logging.getLogger(library).removeFilter(refuse)


def _tiff_shape(file: "tifffile.TiffFile") -> tuple[int, ...]:
    """Without the colours, and without the axes of length 1 that precede the rows and columns."""
    first = file.series[0]
    if any(series.shape != first.shape for series in file.series):
        raise InputError("its pages differ in size")
    if "C" in first.axes and ("Z" in first.axes or first.sizes["channel"] <= MOST_CHANNELS):
        raise InputError("it has several channels; save the one with the labels")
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
        pixels = _from_colours(np.moveaxis(pixels, 1 + axes.index("S"), -1))
    page = file.pages.first
    if (
        pixels.dtype == bool
        and page.photometric == WHITE_IS_ZERO
        and not page.software.startswith("tifffile")
    ):
        return ~pixels  # as a paint program showed it; tifffile stores an array as it is
    return pixels


@contextmanager
def _tiff(path: Path) -> Iterator[OpenImage]:
    import tifffile

    with _strict("tifffile"), tifffile.TiffFile(path) as file:
        shape = _tiff_shape(file)
        spacing = _tiff_spacing(file, len(shape))
        yield OpenImage(shape, backward(shape), lambda: _tiff_labels(file).reshape(shape), spacing)


def open_picture(path: Path, known: Collection[int]) -> AbstractContextManager[OpenImage]:
    return _tiff(path) if path.suffix.lower() in TIFFS else _pillow(path, known)


def _is_plot(path: Path) -> bool:
    from PIL.PngImagePlugin import PngImageFile

    try:
        with PngImageFile(path) as picture:
            return PLOT_MARK.items() <= picture.info.items()
    except (OSError, SyntaxError, ValueError):  # no PNG, or a damaged one, which its reader reports
        return False


def pictures_in(folder: Path) -> list[Path]:
    """All but the plots that cellsmith drew."""
    pictures = [path for path in folder.iterdir() if path.suffix.lower() in TIFFS + PICTURES]
    return sorted(path for path in pictures if not _is_plot(path))


class _Slice(NamedTuple):
    number: int  # the last in its name
    series: str  # the rest of its name
    path: Path


def _slices(folder: Path) -> list[Path]:
    """In the order of the last number in their names, which must be all that tells them apart."""
    files = [path for path in pictures_in(folder) if not path.name.startswith(".")]
    if not files:
        raise InputError(f"the folder holds no slices ({', '.join(TIFFS + PICTURES)})")
    if len(files) == 1:
        return files
    numbered = []
    for path in files:
        match = re.fullmatch(r"(.*?)(\d+)(\D*)", path.stem.lower())
        if match:
            numbered.append(_Slice(int(match[2]), match[1] + match[3], path))
    numbered.sort()
    counts = Counter(item.series for item in numbered)
    usual_series = max(counts, key=counts.__getitem__, default=None)
    alike = {item.path for item in numbered if item.series == usual_series}
    for path in files:
        if path not in alike:
            raise InputError(f"{path.name} is not numbered like the other slices; move it out of the folder")
    _check_steps(numbered)
    return [item.path for item in numbered]


def _check_steps(slices: list[_Slice]) -> None:
    neighbours = list(itertools.pairwise(slices))
    least_step = min(after.number - before.number for before, after in neighbours)
    for before, after in neighbours:
        if after.number - before.number != max(least_step, 1):
            raise InputError(
                f"a slice is missing or doubled between {before.path.name} and {after.path.name}"
            )


@contextmanager
def open_folder(path: Path, known: Collection[int]) -> Iterator[OpenImage]:
    def one(file: Path) -> np.ndarray:
        with reading(file), open_picture(file, known) as source:
            if source.shape != shape or len(shape) != 2:
                raise InputError(f"a slice must be one picture, of the size of {files[0].name}")
            return source.read()

    files = _slices(path)
    with reading(files[0]), open_picture(files[0], known) as first:
        shape = first.shape
    yield OpenImage((len(files), *shape[-2:]), "zyx", lambda: np.stack([one(file) for file in files]))
