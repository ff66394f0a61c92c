"""Pictures and folders of slices. Columns are x, rows are y from the top, and pages are z."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.files.attributes import PLOT_MARK
from cellsmith.voxels.files.damage import reading
from cellsmith.voxels.files.images.colours import from_colours
from cellsmith.voxels.files.images.placing import pixel_spacing, stated_spacing
from cellsmith.voxels.files.images.source import OpenImage, backward
from cellsmith.voxels.files.images.tiff import open_tiff

if TYPE_CHECKING:
    import PIL.Image

TIFFS = (".tif", ".tiff")
PICTURES = (".png", ".bmp", ".gif", ".pgm", ".pbm", ".ppm")
GIF_END = b"\0;"


def _from_palette(picture: "PIL.Image.Image", known: Collection[int]) -> np.ndarray:
    """The colours shown, or the indices, if those all have phases and no colour contradicts them."""
    indices = np.asarray(picture)
    palette = np.array(picture.getpalette(), np.uint8).reshape(-1, 3)
    shown = from_colours(palette)
    named = [index for index in known if 0 <= index < len(shown)]
    contradicted = any(shown[index] != index and shown[index] in known for index in named)
    if np.isin(indices, named).all() and not contradicted:
        return indices
    return from_colours(np.asarray(picture.convert("RGBA")))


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
            return from_colours(_deep_png(path))
        if picture.mode == "P" and pages == 1:
            return _from_palette(picture, known)
        return from_colours(np.asarray(picture.convert("RGBA")))

    def read() -> np.ndarray:
        return np.reshape([page(number) for number in range(pages)], shape)

    try:
        picture = PIL.Image.open(path)
    except PIL.Image.DecompressionBombError:
        raise InputError("it has too many pixels for its format; save it as TIFF") from None
    with picture:
        if picture.format == "GIF" and not path.read_bytes().endswith(
            GIF_END
        ):  # it does not count its frames
            raise InputError("it is cut short")
        pages = getattr(picture, "n_frames", 1)
        shape: tuple[int, ...] = (picture.height, picture.width)
        if pages > 1:
            shape = (pages, *shape)
        resolution = picture.info.get("dpi") or picture.info.get("aspect") or (1, 1)
        yield OpenImage(shape, backward(shape), read, lambda: pixel_spacing(resolution, len(shape)))


def open_picture(path: Path, known: Collection[int]) -> AbstractContextManager[OpenImage]:
    return open_tiff(path) if path.suffix.lower() in TIFFS else _pillow(path, known)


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
            if (source.shape, source.axes, source.flipped) != (first.shape, first.axes, first.flipped):
                raise InputError(f"a slice must be one picture, of the size of {files[0].name}")
            return source.read()

    def spacing() -> list[float] | None:
        with open_picture(files[0], known) as source:
            in_plane = source.spacing()
        return stated_spacing([*in_plane, math.nan]) if in_plane else None

    def read() -> np.ndarray:
        return np.stack([one(file) for file in files])

    files = _slices(path)
    with reading(files[0]), open_picture(files[0], known) as first:
        if len(first.shape) != 2:
            raise InputError("a slice must be one picture, and this is a stack")
    yield replace(first, shape=(len(files), *first.shape), axes=f"z{first.axes}", read=read, spacing=spacing)
