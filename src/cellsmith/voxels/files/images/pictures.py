"""Pictures, TIFF stacks and folders of slices. Columns are x, rows are y from the top, and pages are z."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.files.images.source import Source, forward, reading
from cellsmith.voxels.physics.phases import COLOUR

TIFFS = (".tif", ".tiff")
PICTURES = (".png", ".bmp", ".gif", ".pgm", ".pbm", ".ppm")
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


def _from_palette(picture: Any, known: Collection[int]) -> np.ndarray:
    """The colours shown, or the indices, if those all have phases and no colour contradicts them."""
    indices = np.asarray(picture)
    shown = _from_colours(np.reshape(picture.getpalette(), (-1, 3)).astype("u1"))
    named = [index for index in known if 0 <= index < len(shown)]
    if np.isin(indices, named).all() and all(shown[i] == i or shown[i] not in known for i in named):
        return indices
    return _from_colours(np.asarray(picture.convert("RGBA")))


@contextmanager
def _pillow(path: Path, known: Collection[int]) -> Iterator[Source]:
    from PIL import Image

    def page(number: int) -> np.ndarray:
        picture.seek(number)
        if picture.mode in ("1", "L", "I", "F") or picture.mode.startswith("I;16"):
            return np.asarray(picture)
        if picture.format == "PNG" and ";16" in str(picture.tile):  # Pillow would keep only the upper byte
            return _from_colours(import_module("imagecodecs").png_decode(path.read_bytes()))
        if picture.mode == "P" and count == 1:
            return _from_palette(picture, known)
        return _from_colours(np.asarray(picture.convert("RGBA")))

    with Image.open(path) as picture:
        count = getattr(picture, "n_frames", 1)
        shape = (count, picture.height, picture.width)[count == 1 :]
        yield Source(shape, forward(shape)[::-1], lambda: np.reshape([*map(page, range(count))], shape))


def _tiff_spacing(file: Any, dimension: int) -> list[float] | None:
    """The voxel size of a calibrated OME or ImageJ file, if one unit serves all axes."""
    if file.is_ome:
        about = dict(re.findall(r'PhysicalSize(\w+)="([^"]*)"', file.ome_metadata))
        axes = "XYZ"[:dimension]
        whole = about.keys() >= set(axes) and len({about.get(f"{axis}Unit") for axis in axes}) == 1
        return [float(about[axis]) for axis in axes] if whole else None
    about, page = file.imagej_metadata or {}, file.pages.first
    if "unit" not in about and "spacing" not in about:
        return None
    if {about.get(key, about.get("unit")) for key in ("yunit", "zunit")} != {about.get("unit")}:
        return None
    return [1 / page.resolution[0], 1 / page.resolution[1], float(about.get("spacing", 1))][:dimension]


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


@contextmanager
def _tiff(path: Path) -> Iterator[Source]:
    import tifffile

    def read() -> np.ndarray:
        pixels = np.stack([series.asarray() for series in file.series]) if several else first.asarray()
        if coloured:
            pixels = _from_colours(np.moveaxis(pixels, first.axes.index("S") + several, -1))
        page: Any = file.pages.first
        if pixels.dtype == bool and page.photometric == 0 and not page.software.startswith("tifffile"):
            pixels = ~pixels  # a paint program stored white as 0; tifffile stores an array as it is
        return pixels.reshape(shape)

    with _strict("tifffile"), tifffile.TiffFile(path) as file:
        first, several = file.series[0], len(file.series) > 1
        if any(series.shape != first.shape for series in file.series):
            raise InputError("its pages differ in size")
        if "C" in first.axes and ("Z" in first.axes or first.sizes["channel"] <= MOST_CHANNELS):
            raise InputError("it has several channels; save the one with the labels")
        coloured = "S" in first.axes
        shape = (len(file.series),) * several + tuple(
            n for n, a in zip(first.shape, first.axes, strict=True) if a != "S"
        )
        shape = tuple(n for n in shape[:-2] if n > 1) + shape[-2:]
        yield Source(shape, forward(shape)[::-1], read, _tiff_spacing(file, len(shape)))


def open_picture(path: Path, known: Collection[int]) -> AbstractContextManager[Source]:
    return _tiff(path) if path.suffix.lower() in TIFFS else _pillow(path, known)


def pictures_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix.lower() in TIFFS + PICTURES)


def _slices(folder: Path) -> list[Path]:
    """In the order of the last number in their names, which must be all that tells them apart."""
    files = [
        p for p in folder.iterdir() if p.suffix.lower() in TIFFS + PICTURES and not p.name.startswith(".")
    ]
    if not files:
        raise InputError(f"the folder holds no slices ({', '.join(TIFFS + PICTURES)})")
    numbered = [(re.fullmatch(r"(.*?)(\d+)(\D*)", p.stem.lower()), p) for p in sorted(files)]
    slices = sorted((int(match[2]), match[1] + match[3], p) for match, p in numbered if match)
    series = dict(Counter(name for _, name, _ in slices).most_common(1))
    odd = [p for match, p in numbered if not match or match[1] + match[3] not in series]
    if odd and len(files) > 1:
        raise InputError(f"{odd[0].name} is not numbered like the other slices; move it out of the folder")
    steps = [(b - a, before, after) for (a, _, before), (b, _, after) in itertools.pairwise(slices)]
    usual = max(min((step for step, *_ in steps), default=1), 1)
    for step, before, after in steps:
        if step != usual:
            raise InputError(f"a slice is missing or doubled between {before.name} and {after.name}")
    return [p for *_, p in slices] or files


@contextmanager
def open_folder(path: Path, known: Collection[int]) -> Iterator[Source]:
    def one(file: Path) -> np.ndarray:
        with reading(file), open_picture(file, known) as source:
            if source.shape != shape or len(shape) != 2:
                raise InputError(f"a slice must be one picture, of the size of {files[0].name}")
            return source.read()

    files = _slices(path)
    with reading(files[0]), open_picture(files[0], known) as first:
        shape = first.shape
    yield Source((len(files), *shape[-2:]), "zyx", lambda: np.stack([one(file) for file in files]))
