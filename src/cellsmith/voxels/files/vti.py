"""VTK's XML image files, which ParaView opens. On disk x changes fastest; arrays here are [x, y, z]."""

import base64
import itertools
import lzma
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Protocol
from xml.etree import ElementTree
from xml.sax.saxutils import quoteattr

import numpy as np
from numpy.typing import ArrayLike

from cellsmith.core.errors import InputError
from cellsmith.core.output import replacing

LENGTH_BYTES = 8  # before each array that we write
COMPRESSION_WORDS = 3  # the number of blocks, their size, and the last one's; then each one's packed size


class _Decompressor(Protocol):
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


DECOMPRESSORS: dict[str, Callable[[], _Decompressor]] = {
    "vtkZLibDataCompressor": zlib.decompressobj,
    "vtkLZMADataCompressor": lzma.LZMADecompressor,
}


def _stored_type(array: np.ndarray) -> np.dtype:
    kind = np.dtype(np.uint8) if array.dtype == bool else array.dtype
    return kind.newbyteorder("<")


def _head(arrays: Mapping[str, np.ndarray], spacing: Sequence[float], about: str) -> str:
    cells = next(iter(arrays.values())).shape
    if len(cells) == 2:
        cells = (*cells, 0)
        spacing = (*spacing, min(spacing))
    extent = " ".join(f"0 {count}" for count in cells)
    edges = " ".join(repr(float(edge)) for edge in spacing[:3])
    tags = ""
    offset = 0
    for name, array in arrays.items():
        kind = _stored_type(array)
        vtk_type = kind.name.title().replace("Ui", "UI")
        tags += f'<DataArray type="{vtk_type}" Name={quoteattr(name)} format="appended" offset="{offset}"/>\n'
        offset += LENGTH_BYTES + array.size * kind.itemsize
    text = " ".join(map(str, about.encode() + b"\0"))
    return f"""<?xml version="1.0"?>
<VTKFile type="ImageData" version="1.0" byte_order="LittleEndian" header_type="UInt64">
<ImageData WholeExtent="{extent}" Origin="0 0 0" Spacing="{edges}">
<FieldData><Array type="String" Name="cellsmith" NumberOfTuples="1" format="ascii">{text}</Array></FieldData>
<Piece Extent="{extent}"><CellData>
{tags}</CellData></Piece></ImageData>
<AppendedData encoding="raw">_"""


def write_vti(
    path: Path, arrays: Mapping[str, np.ndarray], spacing: Sequence[float], about: str = ""
) -> None:
    """Write scalar arrays of one 2D or 3D shape as cell data, and the text `about` as field data."""
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(_head(arrays, spacing, about).encode())
        for array in arrays.values():
            data = np.ascontiguousarray(array.T, _stored_type(array))
            file.write(data.nbytes.to_bytes(LENGTH_BYTES, "little"))
            file.write(data.data)
        file.write(b"\n</AppendedData>\n</VTKFile>\n")


class VtkGrid(NamedTuple):
    """An image's counts along its own axes. With one point along the third, it is 2D."""

    points: tuple[int, ...]
    cells: tuple[int, ...]
    steps: np.ndarray  # [axis, axis of space], from a point to the next

    @classmethod
    def of(cls, extent: ArrayLike, spacing: ArrayLike, direction: ArrayLike | None = None) -> "VtkGrid":
        """The columns of VTK's `direction` are the grid's axes."""
        low, high = np.reshape(extent, (3, 2)).T
        axes = slice(3 if high[2] > low[2] else 2)
        cells = (high - low)[axes]
        directions = np.eye(3) if direction is None else np.reshape(direction, (3, 3))
        steps = (directions * np.asarray(spacing)).T[axes]
        return cls(tuple((cells + 1).tolist()), tuple(np.maximum(cells, 1).tolist()), steps)


class _Encoded:
    """Bytes, raw or in base64, that are taken from the front in pieces which were encoded one by one."""

    def __init__(self, content: memoryview, raw: bool) -> None:
        self.content = content
        self.raw = raw

    def _length(self, count: int) -> int:
        return count if self.raw else 4 * math.ceil(count / 3)

    def ends_after(self, count: int) -> bool:
        """Whether a piece can end there. Base64 pads one whose length is no multiple of three."""
        return self.raw or self.content[self._length(count) - 1] == ord("=")

    def peek(self, count: int) -> bytes:
        piece = self.content[: self._length(count)]
        return bytes(piece) if self.raw else base64.b64decode(piece)[:count]

    def take(self, count: int) -> bytes:
        piece = self.peek(count)
        self.content = self.content[self._length(count) :]
        return piece


class VtiFile:
    """Reads scalar cell or point data: text, base64 or raw bytes, plain or compressed with zlib or LZMA."""

    def __init__(self, path: Path) -> None:
        content = path.read_bytes()
        self._appended = memoryview(b"")
        self._appended_raw = False
        appended = re.search(rb"<AppendedData[^>]*encoding=.(\w+)[^>]*>\s*_", content)
        if appended:  # raw bytes are not XML
            self._appended = memoryview(content)[appended.end() :]
            self._appended_raw = appended[1] == b"raw"
            content = content[: appended.start()] + b"</VTKFile>"
        self._root = ElementTree.fromstring(content)
        image = self._root.find("ImageData")
        pieces = self._root.findall("ImageData/Piece")
        if image is None or len(pieces) != 1:
            raise InputError("it is not VTK image data in one piece")
        self.grid = VtkGrid.of(
            np.array(pieces[0].attrib["Extent"].split(), int),
            np.array(image.get("Spacing", "1 1 1").split(), float),
            np.array(image.attrib["Direction"].split(), float) if "Direction" in image.attrib else None,
        )
        shapes = {"PointData": self.grid.points, "CellData": self.grid.cells}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._arrays: dict[str, ElementTree.Element] = {}
        for section, shape in shapes.items():
            for array in pieces[0].findall(f"{section}/DataArray"):
                if array.get("NumberOfComponents", "1") == "1":
                    name = array.get("Name", "")
                    self._arrays[name] = array
                    self.shapes[name] = shape

    def _dtype(self, vtk_type: str) -> np.dtype:
        order: Literal["<", ">"] = ">" if self._root.get("byte_order") == "BigEndian" else "<"
        return np.dtype(vtk_type.lower()).newbyteorder(order)

    def read(self, name: str) -> np.ndarray:
        array = self._arrays[name]
        shape = self.shapes[name]
        kind = self._dtype(array.attrib["type"])
        words = (array.text or "").split()
        if array.get("format") == "ascii":
            return np.array(words, kind).reshape(shape, order="F")
        if array.get("format") == "appended":
            encoded = _Encoded(self._appended[int(array.attrib["offset"]) :], self._appended_raw)
        else:
            encoded = _Encoded(memoryview("".join(words).encode()), raw=False)
        data = self._decode(encoded, math.prod(shape) * kind.itemsize)
        return np.frombuffer(data, kind).reshape(shape, order="F")

    def _decode(self, encoded: _Encoded, size: int) -> bytes:
        word = self._dtype(self._root.get("header_type", "UInt32"))
        compressor = self._root.get("compressor")
        if compressor:
            return _decompress(encoded, compressor, word, size)
        if encoded.ends_after(word.itemsize):  # the length is encoded by itself
            encoded.take(word.itemsize)
            return encoded.take(size)
        return encoded.take(word.itemsize + size)[word.itemsize :]


def _decompress(encoded: _Encoded, compressor: str, word: np.dtype, size: int) -> bytes:
    if compressor not in DECOMPRESSORS:
        raise InputError(f"{compressor} is not supported; save it with zlib or without compression")
    blocks = int(np.frombuffer(encoded.peek(word.itemsize), word)[0])
    header = np.frombuffer(encoded.take((COMPRESSION_WORDS + blocks) * word.itemsize), word)
    ends = np.cumsum(header[COMPRESSION_WORDS:]).tolist()
    packed = encoded.take(ends[-1])
    data = bytearray()
    for start, end in itertools.pairwise([0, *ends]):
        data += DECOMPRESSORS[compressor]().decompress(packed[start:end], size + 1 - len(data))
        if len(data) > size:
            raise InputError("it holds more data than its extent says")
    return bytes(data)
