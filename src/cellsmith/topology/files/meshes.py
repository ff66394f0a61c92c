"""A surface as binary STL and as 3MF, and a plate's outline as SVG. Lengths count as millimetres."""

import html
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cellsmith import __version__
from cellsmith.core.output import replacing
from cellsmith.topology.surfaces.surface import TRIANGLES_AT_ONCE, ClosedMesh, area_vectors

STL_HEADER = b"cellsmith".ljust(80)
STL_RECORD = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("unused", "<u2")])
NUMBER = "%.9g"  # all that single precision holds
NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
XML = '<?xml version="1.0" encoding="UTF-8"?>\n'
TEXT_BYTES = 100  # of a 3MF's model, at most, for a triangle and its share of the vertices
MODEL = "3D/3dmodel.model"
PACKAGE = {
    "[Content_Types].xml": (
        '<Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types">'
        '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
        '<Default Extension="model" ContentType="application/vnd.ms-package.3dmanufacturing-3dmodel+xml"/>'
        "</Types>"
    ),
    "_rels/.rels": (
        '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">'
        f'<Relationship Target="/{MODEL}" Id="model"'
        ' Type="http://schemas.microsoft.com/3dmanufacturing/2013/01/3dmodel"/>'
        "</Relationships>"
    ),
}


class Caption(NamedTuple):
    title: str
    description: str


def _as_xml(text: str) -> str:
    """With named entities only, as lib3mf reads no others."""
    legal = NOT_IN_XML.sub("\N{REPLACEMENT CHARACTER}", text)
    return html.escape(legal, quote=False).replace('"', "&quot;")


def _lines(pattern: str, rows: np.ndarray) -> Iterator[str]:
    """The pattern, filled in for each row."""
    for first in range(0, len(rows), TRIANGLES_AT_ONCE):
        batch = rows[first : first + TRIANGLES_AT_ONCE]
        yield (pattern * len(batch)) % tuple(batch.ravel().tolist())


def write_stl(path: Path, surface: ClosedMesh) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(STL_HEADER + len(surface.triangles).to_bytes(4, "little"))
        for batch in surface.batches():
            corners = surface.vertices.take(batch, 0)
            normals = area_vectors(corners)
            records = np.zeros(len(batch), STL_RECORD)
            records["normal"] = normals / np.linalg.norm(normals, axis=1, keepdims=True)
            records["corners"] = corners
            file.write(records.data)


def _model(surface: ClosedMesh, caption: Caption) -> Iterator[str]:
    title = _as_xml(caption.title)
    yield (
        f'{XML}<model unit="millimeter" xmlns="http://schemas.microsoft.com/3dmanufacturing/core/2015/02">\n'
        f'<metadata name="Title">{title}</metadata>\n'
        f'<metadata name="Description">{_as_xml(caption.description)}</metadata>\n'
        f'<metadata name="Application">cellsmith {__version__}</metadata>\n'
        f'<resources>\n<object id="1" type="model" name="{title}">\n<mesh>\n<vertices>\n'
    )
    yield from _lines(f'<vertex x="{NUMBER}" y="{NUMBER}" z="{NUMBER}"/>\n', surface.vertices)
    yield "</vertices>\n<triangles>\n"
    yield from _lines('<triangle v1="%d" v2="%d" v3="%d"/>\n', surface.triangles)
    yield '</triangles>\n</mesh>\n</object>\n</resources>\n<build><item objectid="1"/></build>\n</model>\n'


def write_3mf(path: Path, surface: ClosedMesh, caption: Caption) -> None:
    is_large = TEXT_BYTES * len(surface.triangles) > zipfile.ZIP64_LIMIT  # not every slicer reads ZIP64
    with (
        replacing(path) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as package,
    ):
        for name, text in PACKAGE.items():
            with package.open(name, "w") as part:
                part.write((XML + text).encode())
        with package.open(MODEL, "w", force_zip64=is_large) as part:
            for text in _model(surface, caption):
                part.write(text.encode())


def write_svg(path: Path, surface: ClosedMesh, caption: Caption, extent: np.ndarray, y_down: bool) -> None:
    """As seen from above, with y upwards, unless `y_down`. The page is the block's `extent`."""
    width, height = (NUMBER % length for length in extent[:2])
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write(
            f'{XML}<svg xmlns="http://www.w3.org/2000/svg" width="{width}mm" height="{height}mm"'
            f' viewBox="0 0 {width} {height}">\n<title>{_as_xml(caption.title)}</title>\n'
            f'<desc>{_as_xml(caption.description)}</desc>\n<path fill-rule="evenodd" d="\n'
        )
        for loop in surface.outlines():
            points = loop if y_down else np.stack([loop[:, 0], extent[1] - loop[:, 1]], 1)
            file.writelines(
                [
                    *_lines(f"M{NUMBER},{NUMBER}", points[:1]),
                    *_lines(f" L{NUMBER},{NUMBER}", points[1:]),
                    " Z\n",
                ]
            )
        file.write('"/>\n</svg>\n')
