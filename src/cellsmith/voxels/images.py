"""Reads labelled images into arrays [x, y(, z)].

Pictures and raw bytes have x changing fastest: columns are x, rows are y from the top down, and pages or
files are z. Arrays (.npy, HDF5, NetCDF) are taken as [x, y, z], unless their dimensions are named after the
axes. A reader first finds the shape, so that an image too large is refused before it is decompressed.
"""

import itertools
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.phases import COLOUR
from cellsmith.voxels.vti import VtiFile

TIFFS = (".tif", ".tiff")
PICTURES = (".png", ".bmp", ".gif", ".pgm", ".pbm", ".ppm")
RAW = (".raw", ".bin", ".dat", ".vol", ".img")
DESIGN_VARIABLE = "solid"


@dataclass
class Source:
    """An open file. `axes` names the axes of the array that `read` returns."""

    shape: tuple[int, ...]
    axes: str
    read: Callable[[], Any]
    spacing: Sequence[float] | None = None
    plane: str | None = None
    material: str | None = None


class Image(NamedTuple):
    """The labels, and the settings that their file suggests."""

    labels: np.ndarray
    axes: str  # as stored, slowest first
    spacing: Sequence[float] | None
    plane: str | None
    material: str | None  # of label 1, in a design


def _forward(shape: Sequence[Any]) -> str:
    return "xyz"[: len(shape)]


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


@contextmanager
def _picture(path: Path) -> Iterator[Source]:
    from PIL import Image as Pillow

    def read() -> np.ndarray:
        pages = []
        for page in range(count):
            picture.seek(page)
            plain = picture.mode in ("1", "L", "I", "F") or picture.mode.startswith("I;16")
            pages.append(np.asarray(picture) if plain else _from_colours(np.asarray(picture.convert("RGBA"))))
        return np.stack(pages) if count > 1 else pages[0]

    with Pillow.open(path) as picture:
        count = getattr(picture, "n_frames", 1)
        shape = (count, picture.height, picture.width)[count == 1 :]
        yield Source(shape, _forward(shape)[::-1], read)


def _tiff_spacing(file: Any, dimension: int) -> list[float] | None:
    """The voxel size of a calibrated ImageJ file."""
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
        return pixels.reshape(shape)

    with _strict("tifffile"), tifffile.TiffFile(path) as file:
        first, several = file.series[0], len(file.series) > 1
        if any(series.shape != first.shape for series in file.series):
            raise InputError("its pages differ in size")
        if "C" in first.axes and "Z" in first.axes:
            raise InputError("it has several channels; save the one with the labels")
        coloured = "S" in first.axes
        shape = (len(file.series),) * several + tuple(
            n for n, a in zip(first.shape, first.axes, strict=True) if a != "S"
        )
        shape = tuple(n for n in shape[:-2] if n > 1) + shape[-2:]
        yield Source(shape, _forward(shape)[::-1], read, _tiff_spacing(file, len(shape)))


def _slices(folder: Path) -> list[Path]:
    """In the order of the last number in their names, which must be all that tells them apart."""
    files = [
        p for p in folder.iterdir() if p.suffix.lower() in TIFFS + PICTURES and not p.name.startswith(".")
    ]
    if not files:
        raise InputError(f"the folder holds no slices ({', '.join(TIFFS + PICTURES)})")
    numbered = [(re.fullmatch(r"(.*?)(\d+)(\D*)", p.stem.lower()), p) for p in sorted(files)]
    slices = sorted((int(match[2]), match[1] + match[3], p) for match, p in numbered if match)
    series = [name for _, name, _ in slices]
    odd = [
        p for match, p in numbered if not match or match[1] + match[3] != max(set(series), key=series.count)
    ]
    if odd and len(files) > 1:
        raise InputError(f"{odd[0].name} is not numbered like the other slices; move it out of the folder")
    steps = [(b - a, before, after) for (a, _, before), (b, _, after) in itertools.pairwise(slices)]
    usual = max(min((step for step, *_ in steps), default=1), 1)
    for step, before, after in steps:
        if step != usual:
            raise InputError(f"a slice is missing or doubled between {before.name} and {after.name}")
    return [p for *_, p in slices] or files


@contextmanager
def _folder(path: Path) -> Iterator[Source]:
    def one(file: Path) -> np.ndarray:
        with _reading(file), _opener(file)(file) as source:
            if source.shape != shape or len(shape) != 2:
                raise InputError(f"a slice must be one picture, of the size of {files[0].name}")
            return source.read()

    files = _slices(path)
    with _reading(files[0]), _opener(files[0])(files[0]) as first:
        shape = first.shape
    yield Source((len(files), *shape[-2:]), "zyx", lambda: np.stack([one(file) for file in files]))


@contextmanager
def _raw(path: Path, shape: Sequence[int] | None, dtype: str | None) -> Iterator[Source]:
    size = path.stat().st_size
    if not shape or len(shape) not in (2, 3) or min(shape) < 1:
        raise InputError(f"raw bytes need --shape NX NY [NZ]; the file has {size:,} bytes")
    kind, voxels = np.dtype(dtype or "uint8"), math.prod(shape)
    if size != voxels * kind.itemsize:
        fits = {1: "uint8", 2: "uint16", 4: "int32 or float32", 8: "float64"}.get(size / voxels)  # type: ignore[call-overload]
        raise InputError(
            f"it has {size:,} bytes, but {' x '.join(map(str, shape))} voxels of {kind} take"
            f" {voxels * kind.itemsize:,}; "
            + (f"try --dtype {fits}" if fits else "check --shape and --dtype")
        )
    yield Source(
        tuple(shape[::-1]), _forward(shape)[::-1], lambda: np.fromfile(path, kind).reshape(shape[::-1])
    )


def _pick(shapes: Mapping[str, Sequence[int]], variable: str | None) -> str:
    images = [name for name, shape in shapes.items() if len(shape) in (2, 3)]
    wanted = variable.lstrip("/") if variable else DESIGN_VARIABLE if len(images) != 1 else images[0]
    if wanted not in shapes:
        asked = f"it has no variable {variable!r}" if variable else "choose the labels with --variable"
        raise InputError(f"{asked}; its 2D and 3D arrays are: {', '.join(images[:20]) or 'none'}")
    return wanted


def _named(dimensions: Sequence[str]) -> str:
    """The axes that dimension names such as x, nx or x_dim stand for, or else x, y, z."""
    letters = "".join(
        re.sub(r"^(n|dim_?)|_?(dim|axis)$", "", name.lower().rpartition("/")[2]) for name in dimensions
    )
    return letters if sorted(letters) == [*_forward(dimensions)] else _forward(dimensions)


@contextmanager
def _numpy(path: Path, variable: str | None) -> Iterator[Source]:
    array = np.load(path, mmap_mode="r")
    if isinstance(array, np.ndarray):
        yield Source(array.shape, _forward(array.shape), lambda: array)
        return
    with array as archive:
        shapes = {}
        for name in archive.files:
            with archive.zip.open(f"{name}.npy") as member:
                old = np.lib.format.read_magic(member) == (1, 0)
                shapes[name] = (
                    np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
                )(member)[0]
        name = _pick(shapes, variable)
        yield Source(shapes[name], _forward(shapes[name]), lambda: archive[name])


@contextmanager
def _hdf5(path: Path, variable: str | None) -> Iterator[Source]:
    """NetCDF-4 files are HDF5 files, whose dimensions are attached scales."""
    import h5py

    with h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        shapes = {name: file[name].shape or () for name in names if isinstance(file[name], h5py.Dataset)}
        array = file[name := _pick(shapes, variable)]
        axes = _named([axis.label or (axis[0].name if len(axis) else "") for axis in array.dims])
        about = {
            key: value.decode() if isinstance(value, bytes) else value for key, value in file.attrs.items()
        }
        material = about.get("solid_material") if name == DESIGN_VARIABLE else None
        spacing = np.ravel(about["spacing"]).tolist() if "spacing" in about else None
        yield Source(array.shape, axes, lambda: array[...], spacing, about.get("plane"), material)


@contextmanager
def _netcdf(path: Path, variable: str | None) -> Iterator[Source]:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"CDF\x05":
        raise InputError("it is in NetCDF's CDF-5 format; convert it with `nccopy -k netCDF-4`")
    if not magic.startswith(b"CDF"):
        with _hdf5(path, variable) as source:
            yield source
        return
    from scipy.io import netcdf_file

    with netcdf_file(path, mmap=False) as classic:
        array = classic.variables[_pick({name: v.shape for name, v in classic.variables.items()}, variable)]
        unsigned = getattr(array, "_Unsigned", b"") == b"true"
        kind = array.data.dtype.str.replace("i", "u") if unsigned else array.data.dtype
        yield Source(array.shape, _named(array.dimensions), lambda: array.data.view(kind))


@contextmanager
def _vti(path: Path, variable: str | None) -> Iterator[Source]:
    file = VtiFile(path)
    name = _pick(file.shapes, variable)
    yield Source(file.shapes[name], _forward(file.spacing), lambda: file.read(name), file.spacing)


def _opener(
    path: Path, shape: Sequence[int] | None = None, dtype: str | None = None, variable: str | None = None
) -> Callable[[Path], AbstractContextManager[Source]]:
    containers = {".npy": _numpy, ".npz": _numpy, ".h5": _hdf5, ".hdf5": _hdf5, ".hdf": _hdf5}
    containers |= {".nc": _netcdf, ".nc4": _netcdf, ".vti": _vti}
    suffix = path.suffix.lower()
    if path.is_dir():
        return _folder
    if suffix in containers:
        return partial(containers[suffix], variable=variable)
    if suffix in TIFFS + PICTURES:
        return _tiff if suffix in TIFFS else _picture
    if suffix in (".jpg", ".jpeg"):
        raise InputError("JPEG blurs labels; save the segmentation as PNG or TIFF")
    if suffix in RAW or shape:
        return partial(_raw, shape=shape, dtype=dtype)
    known = ", ".join([*containers, *TIFFS, *PICTURES])
    raise InputError(f"its kind is unknown; give {known}, a folder of slices, or raw bytes with --shape")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has its own errors for a damaged file
        raise InputError(f"cannot read {path}: {error or type(error).__name__}") from error


def read_image(
    path: str | Path, *, shape: Sequence[int] | None = None, dtype: str | None = None,
    variable: str | None = None, axes: str | None = None,
    admit: Callable[[Sequence[int]], None] | None = None,
) -> Image:  # fmt: skip
    """`axes` overrides the stored order, slowest first, as in "zyx". `admit(shape)` may refuse by raising."""
    if not (path := Path(path)).exists():
        raise InputError(f"{path} does not exist")
    with ExitStack() as stack:
        with _reading(path):
            source = stack.enter_context(_opener(path, shape, dtype, variable)(path))
        if len(source.shape) not in (2, 3) or 0 in source.shape:
            raise InputError(f"{path} holds an array of shape {source.shape}; labels must be 2D or 3D")
        stored = re.sub(r"[\s,]", "", axes).lower() if axes else source.axes
        if sorted(stored) != [*_forward(source.shape)]:
            raise InputError(
                f"--axes must be an order of {_forward(source.shape)} for this image, not {axes!r}"
            )
        order = [stored.index(axis) for axis in sorted(stored)]
        found = tuple(source.shape[axis] for axis in order)
        if shape and tuple(shape) != found and not axes:
            raise InputError(f"--shape is for raw bytes; {path} has its own shape, {found}")
        if admit is not None:
            admit(found)
        with _reading(path):
            labels = source.read().transpose(order)
    spacing = source.spacing
    if spacing is not None and len(spacing) == len(order):  # it follows its axis to the new name
        spacing = [spacing["xyz".index(source.axes[axis])] for axis in order]
    return Image(labels, stored, spacing, source.plane, source.material)
