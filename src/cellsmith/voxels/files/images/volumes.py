"""NRRD and MetaImage: a header in text, and after or beside it the voxels, with x changing fastest."""

import bz2
import gzip
import io
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.files.images.arrays import array_image, kept_dimensions, named_axes
from cellsmith.voxels.files.images.placing import directed, signed
from cellsmith.voxels.files.images.source import SEVERAL_CHANNELS, OpenImage, backward

if TYPE_CHECKING:
    from nrrd import NRRDHeader

NRRD_PACKINGS: dict[str, Callable[[BinaryIO], io.BufferedIOBase]] = {
    "gzip": lambda file: gzip.GzipFile(fileobj=file),
    "gz": lambda file: gzip.GzipFile(fileobj=file),
    "bzip2": bz2.BZ2File,
    "bz2": bz2.BZ2File,
}
NRRD_AXES = ("domain", "space", "time", "none", "???")  # the other kinds are lists, vectors and colours
WIDEST_NUMBER = 8  # bytes
MOST_DIMENSIONS = 10  # MetaImage's own limit
ZLIB_OR_GZIP = zlib.MAX_WBITS | 32  # either header is recognized
META_TYPES = {
    "MET_CHAR": "i1",
    "MET_UCHAR": "u1",
    "MET_SHORT": "i2",
    "MET_USHORT": "u2",
    "MET_INT": "i4",
    "MET_UINT": "u4",
    "MET_LONG": "i4",
    "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8",
    "MET_ULONG_LONG": "u8",
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}
META_DATA = "elementdatafile"  # the header's last entry
META_DIRECTIONS = ("transformmatrix", "orientation", "rotation")  # names of one entry; a row for each axis
AT_THE_END = -1  # for a size to skip: the voxels are the file's last bytes
SEVERAL_FILES = r"LIST( .*)?|.*%\d*d.* \d+"  # a list of names, or a pattern and its range
TOO_LONG = "it holds more voxels than its header describes"


def _data_file(header: Path, name: str) -> Path:
    """Users do not read a header, so it may name only a file in or below its own folder."""
    if re.fullmatch(SEVERAL_FILES, name):
        raise InputError("its voxels lie in several files; save them as one")
    folder = header.resolve().parent
    path = (folder / name).resolve()
    if not path.is_relative_to(folder):
        raise InputError(f"its data file {name} lies outside its folder; put it there, and name it so")
    if not path.is_file():
        raise InputError(f"its data file {name} is not beside it")
    return path


def _read_nrrd(header: "NRRDHeader", source: Path, start: int) -> np.ndarray:
    import nrrd

    with source.open("rb") as file:
        file.seek(start)
        if header["encoding"] in NRRD_PACKINGS:  # the library would unpack any amount
            unpacked = NRRD_PACKINGS[header["encoding"]](file)
            unpacked.seek(WIDEST_NUMBER * math.prod(header["sizes"].tolist()))
            if unpacked.read(1):
                raise InputError(TOO_LONG)
            file.seek(start)
        return nrrd.read_data(header, file, index_order="C")


def _placed_nrrd(header: "NRRDHeader", read: Callable[[], np.ndarray]) -> OpenImage:
    shape = header["sizes"].tolist()[::-1]

    def of_each_axis(field: str, absent: object) -> list:
        values = list(header.get(field, [absent] * len(shape)))[::-1]
        return [values[i] for i in kept_dimensions(shape)]

    if not all(kind.lower() in NRRD_AXES for kind in of_each_axis("kinds", "domain")):
        raise InputError(SEVERAL_CHANNELS)
    axes = named_axes(shape, header.get("labels", [])[::-1]) or backward(kept_dimensions(shape))
    image = array_image(shape, read, axes)
    if "space directions" in header:
        return directed(image, of_each_axis("space directions", None), header.get("space units", ()))
    return signed(image, of_each_axis("spacings", math.nan), of_each_axis("units", ""))


def _nrrd_line(line: bytes) -> str:
    """The library drops accents, and takes no spaces within a vector."""
    text = line.decode("utf-8-sig", "replace")
    return re.sub(r"\([-+.,\deE ]*\)", lambda vector: vector[0].replace(" ", ""), text)


@contextmanager
def open_nrrd(path: Path) -> Iterator[OpenImage]:
    import nrrd

    with path.open("rb") as file:
        header = nrrd.read_header(map(_nrrd_line, file))
        start = file.tell()
    source = path
    for field in header.keys() & {"data file", "datafile"}:
        source = _data_file(path, header.pop(field))
        start = 0
    yield _placed_nrrd(header, lambda: _read_nrrd(header, source, start))


def _meta_header(file: BinaryIO) -> dict[str, str]:
    """Its entries, with their names in lower case."""
    header = {}
    for line in file:
        name, _, value = line.decode("utf-8-sig", "replace").partition("=")
        header[name.strip().lower()] = value.strip()
        if META_DATA in header:
            break
    for name in ("DimSize", "ElementType", "ElementDataFile"):
        if name.lower() not in header:
            raise InputError(f"its header lacks {name}")
    return header


def _is_set(header: Mapping[str, str], name: str) -> bool:
    return header.get(name, "").lower() in ("true", "1")


def _meta_numbers(header: Mapping[str, str], names: Sequence[str], absent: np.ndarray) -> np.ndarray:
    """Of the first entry that is there, in the shape and type of `absent`, slowest axis first."""
    name = next((name for name in names if name in header), None)
    if name is None:
        return absent[::-1]
    try:
        return np.array(header[name].split(), absent.dtype).reshape(absent.shape)[::-1]
    except (ValueError, OverflowError):
        raise InputError(f"its {name} should be {absent.size} numbers, and is {header[name]!r}") from None


def _meta_type(header: Mapping[str, str]) -> np.dtype:
    name = header["elementtype"].upper()
    if int(header.get("elementnumberofchannels", 1)) != 1:
        raise InputError(SEVERAL_CHANNELS)
    if name not in META_TYPES:
        raise InputError(f"its ElementType {name} is no type of number")
    if "binarydata" in header and not _is_set(header, "binarydata"):
        raise InputError("its voxels are written as text; save them as binary")
    big_endian = _is_set(header, "binarydatabyteordermsb") or _is_set(header, "elementbyteordermsb")
    return np.dtype(META_TYPES[name]).newbyteorder(">" if big_endian else "<")


def _check_length(found: int, needed: int) -> None:
    if found < needed:
        cause = f"it has {max(found, 0):,} bytes of voxels, and its header describes {needed:,}"
        raise InputError(f"it is cut short: {cause}")
    if found > needed:
        raise InputError(TOO_LONG)


def _meta_voxels(header: Mapping[str, str], shape: Sequence[int], source: Path, start: int) -> OpenImage:
    def unpacked() -> np.ndarray:
        unpacker = zlib.decompressobj(ZLIB_OR_GZIP)
        data = unpacker.decompress(source.read_bytes()[start:], needed + 1)
        _check_length(len(data), needed)
        if not unpacker.eof:
            raise InputError("it is cut short")
        return np.frombuffer(data, kind)

    kind = _meta_type(header)
    needed = math.prod(shape) * kind.itemsize
    axes = backward(kept_dimensions(shape))
    size = source.stat().st_size
    skipped = int(header.get("headersize", 0))
    start = max(skipped, start)
    if _is_set(header, "compresseddata"):
        return replace(array_image(shape, unpacked, axes), voxel_bytes=kind.itemsize)
    if skipped == AT_THE_END:
        start = max(size - needed, start)
    _check_length(size - start, needed)
    return replace(array_image(shape, lambda: np.memmap(source, kind, "r", start), axes), voxel_bytes=0)


@contextmanager
def open_metaimage(path: Path) -> Iterator[OpenImage]:
    with path.open("rb") as file:
        header = _meta_header(file)
        start = file.tell()
    source = path
    if header[META_DATA].upper() != "LOCAL":
        source = _data_file(path, header[META_DATA])
        start = 0
    count = len(header["dimsize"].split())
    if not 2 <= count <= MOST_DIMENSIONS:
        raise InputError(f"it has {count} dimensions; labels must be 2D or 3D")
    shape = _meta_numbers(header, ["dimsize"], np.ones(count, int)).tolist()
    edges = _meta_numbers(header, ["elementspacing", "elementsize"], np.ones(count))
    directions = _meta_numbers(header, META_DIRECTIONS, np.eye(count))
    if not directions.any(axis=1).all():  # VTK writes 1 0 0 0 for a picture
        directions = np.eye(count)[::-1]
    image = _meta_voxels(header, shape, source, start)
    yield directed(image, (edges[:, None] * directions)[kept_dimensions(shape)])
