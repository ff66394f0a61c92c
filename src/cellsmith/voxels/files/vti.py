"""VTK's XML image files, which ParaView opens. On disk x changes fastest; arrays here are [x, y, z]."""

import base64
import lzma
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import quoteattr

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.core.output import replacing

DECOMPRESSORS: dict[str, Any] = {
    "vtkZLibDataCompressor": zlib.decompressobj,
    "vtkLZMADataCompressor": lzma.LZMADecompressor,
}


def write_vti(
    path: Path, arrays: Mapping[str, np.ndarray], spacing: Sequence[float], about: str = ""
) -> None:
    """Write scalar arrays of one 2D or 3D shape as cell data, and the text `about` as field data."""
    shape = next(iter(arrays.values())).shape
    extent = " ".join(f"0 {n}" for n in (*shape, 0)[:3])
    edges = " ".join(repr(float(h)) for h in (*spacing, min(spacing))[:3])
    kinds = {
        name: np.dtype("u1" if a.dtype == bool else a.dtype).newbyteorder("<") for name, a in arrays.items()
    }
    lines, offset = [], 0
    for name, kind in kinds.items():
        vtk_type = kind.name.title().replace("Ui", "UI")
        lines.append(
            f'<DataArray type="{vtk_type}" Name={quoteattr(name)} format="appended" offset="{offset}"/>'
        )
        offset += 8 + math.prod(shape) * kind.itemsize
    text = " ".join(map(str, about.encode() + b"\0"))
    head = f"""<?xml version="1.0"?>
<VTKFile type="ImageData" version="1.0" byte_order="LittleEndian" header_type="UInt64">
<ImageData WholeExtent="{extent}" Origin="0 0 0" Spacing="{edges}">
<FieldData><Array type="String" Name="cellsmith" NumberOfTuples="1" format="ascii">{text}</Array></FieldData>
<Piece Extent="{extent}"><CellData>
{chr(10).join(lines)}
</CellData></Piece></ImageData>
<AppendedData encoding="raw">_"""
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(head.encode())
        for name, kind in kinds.items():
            data = np.ascontiguousarray(arrays[name].T, kind)
            file.write(data.nbytes.to_bytes(8, "little"))
            file.write(data.data)
        file.write(b"\n</AppendedData>\n</VTKFile>\n")


class VtiFile:
    """Reads scalar cell or point data: text, base64 or raw bytes, plain or compressed with zlib or LZMA."""

    def __init__(self, path: Path) -> None:
        content = path.read_bytes()
        appended = re.search(rb"<AppendedData[^>]*encoding=.(\w+)[^>]*>\s*_", content)
        self._root = ElementTree.fromstring(
            content[: appended.start()] + b"</VTKFile>" if appended else content
        )
        self._tail = memoryview(content)[appended.end() if appended else 0 :]
        self._raw = bool(appended and appended[1] == b"raw")
        self._order: Any = ">" if self._root.get("byte_order") == "BigEndian" else "<"
        image, pieces = self._root.find("ImageData"), self._root.findall("ImageData/Piece")
        if image is None or len(pieces) != 1:
            raise InputError("it is not VTK image data in one piece")
        cells = np.diff(np.array(pieces[0].attrib["Extent"].split(), int).reshape(3, 2))[:, 0]
        axes = [0, 1, 2] if cells[2] else [0, 1]
        self.spacing = tuple(float(image.get("Spacing", "1 1 1").split()[axis]) for axis in axes)
        self.shapes, self._arrays = {}, {}
        for kind, extra in (("PointData", 1), ("CellData", 0)):
            for array in pieces[0].findall(f"{kind}/DataArray"):
                if array.get("NumberOfComponents", "1") == "1":
                    self._arrays[name := array.get("Name", "")] = array
                    self.shapes[name] = tuple(max(int(cells[axis]) + extra, 1) for axis in axes)

    def read(self, name: str) -> np.ndarray:
        array, shape = self._arrays[name], self.shapes[name]
        kind = np.dtype(array.attrib["type"].lower()).newbyteorder(self._order)
        if array.get("format") == "ascii":
            return np.array((array.text or "").split(), kind).reshape(shape, order="F")
        inline = array.get("format") != "appended"
        source = (
            "".join((array.text or "").split()).encode()
            if inline
            else self._tail[int(array.attrib["offset"]) :]
        )
        data = self._decode(memoryview(source), self._raw and not inline, math.prod(shape) * kind.itemsize)
        return np.frombuffer(data, kind).reshape(shape, order="F")

    def _decode(self, source: memoryview, raw: bool, size: int) -> bytes:
        word = np.dtype(self._root.get("header_type", "UInt32").lower()).newbyteorder(self._order)

        def take(source: memoryview, count: int) -> tuple[bytes, memoryview]:
            length = count if raw else -(-count // 3) * 4
            taken = bytes(source[:length]) if raw else base64.b64decode(source[:length])[:count]
            return taken, source[length:]

        if not (compressor := self._root.get("compressor")):
            if raw or source[-(-word.itemsize // 3) * 4 - 1] == ord("="):  # the header is encoded by itself
                return take(take(source, word.itemsize)[1], size)[0]
            return take(source, word.itemsize + size)[0][word.itemsize :]
        if compressor not in DECOMPRESSORS:
            raise InputError(f"{compressor} is not supported; save it with zlib or without compression")
        count = int(np.frombuffer(take(source, word.itemsize)[0], word)[0])
        header, rest = take(source, (3 + count) * word.itemsize)
        ends = np.cumsum(np.frombuffer(header, word)[3:]).tolist()
        packed, data = take(rest, ends[-1])[0], bytearray()
        for start, end in zip([0, *ends], ends, strict=False):
            data += DECOMPRESSORS[compressor]().decompress(packed[start:end], size + 1 - len(data))
            if len(data) > size:
                raise InputError("it holds more data than its extent says")
        return bytes(data)
