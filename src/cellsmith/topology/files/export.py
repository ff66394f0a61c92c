"""A design, an image or a lattice, tiled: for printers, cutters, ParaView and NumPy, or as a picture."""

import json
import math
from collections.abc import Callable, Sequence
from numbers import Integral
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from cellsmith.core.claim import claiming
from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.core.memory import check_fits, free_host_bytes
from cellsmith.core.options import as_flag, as_in_range
from cellsmith.core.output import replacing
from cellsmith.topology.files import meshes
from cellsmith.topology.files.block import CellBlock
from cellsmith.topology.files.subjects import GivenLabels, GivenSubject, Reading, Subject, read_subject
from cellsmith.topology.inputs import defaults
from cellsmith.topology.result import Design
from cellsmith.voxels.crop import GivenCrop
from cellsmith.voxels.files.attributes import LEVEL_SET_VARIABLE, SOLID_VARIABLE
from cellsmith.voxels.files.vti import write_vti

MOST_VOXELS = 2**31  # of the tiled block
LENGTHS = (1e-20, 1e20)  # well within an STL's single precision
CAVITY_NOTE = "The cell has sealed cavities, which trap powder or resin. A design with --open has none."


class Exported(TypedDict):
    path: str
    tile: list[int]
    extent: list[float]
    notes: list[str]  # for the user
    # Of .stl, .3mf and .svg.
    smooth: NotRequired[bool]
    volume: NotRequired[float]  # the solid's share of the block
    pieces: NotRequired[int]
    triangles: NotRequired[int]  # but not of .svg
    # Of a design's smooth part, at the size that is written. None if it has no such neck.
    feature: NotRequired[float | None]
    gap: NotRequired[float | None]


class _Writer(NamedTuple):
    write: Callable[[Path, CellBlock], Exported]
    options: tuple[str, ...]  # those that can act on it, besides `tile`
    voxel_bytes: int  # of memory, for each voxel of the block


@known_keywords
def export(
    design: GivenSubject,
    path: str | Path,
    *,
    tile: int | Sequence[int] | None = None,
    size: float | None = None,
    thickness: float | None = None,
    one_piece: bool = False,
    voxels: bool = False,
    solid: GivenLabels | None = None,
    spacing: float | Sequence[float] | None = None,
    crop: GivenCrop | None = None,
    boundary: str | None = None,
    shape: Sequence[int] | None = None,
    dtype: str | None = None,
    variable: str | None = None,
    axes: str | None = None,
    volume: float | None = None,
    grid: int | Sequence[int] | None = None,
    overwrite: bool = False,
) -> Exported:
    """Write .stl, .3mf, .svg, .vti, .npy or .png, and return what was written, with `notes` for the user.

    In place of a design or its file, give an image's file or an array of labels, of which those named by
    `solid` are exported; or a lattice's name, with its `volume`. Surfaces are smooth, unless `voxels` is set.

    Lengths are in the units of the spacing, unless `size` gives the length of one cell along x. A 2D cell is
    extruded by `thickness`. The block's faces may cut bits off its outer cells, which `one_piece` leaves out.
    """
    path = Path(path)
    size = None if size is None else as_in_range("size", size, *LENGTHS)
    thickness = None if thickness is None else as_in_range("thickness", thickness, *LENGTHS)
    one_piece = as_flag("one_piece", one_piece)
    voxels = as_flag("voxels", voxels)
    kind = _format_of(path, size=size, thickness=thickness, one_piece=one_piece, voxels=voxels)
    reading = Reading(solid, spacing, crop, boundary, shape, dtype, variable, axes, volume, grid)
    with claiming([path], reading.files(design), overwrite) as claim:
        subject = read_subject(design, reading, claim)
        claim.check_unchanged()
        if thickness and len(subject.shape) == 3:
            raise InputError("thickness is for 2D cells, which are extruded, and this one is 3D")
        counts = _counts(_default_tiles(subject, path) if tile is None else tile, len(subject.shape))
        _check_size(math.prod(subject.shape) * math.prod(counts), kind.voxel_bytes)
        edges = np.array(subject.spacing)
        if size:
            edges *= size / (edges[0] * subject.shape[0])
        return kind.write(path, CellBlock(subject, counts, edges, thickness, one_piece, voxels))


def _format_of(path: Path, **options: float | None) -> _Writer:
    """It refuses the `options` that are set and cannot act."""
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise InputError(f"{path} must end in {' or '.join(FORMATS)}")
    for name, value in options.items():
        if value and name not in FORMATS[suffix].options:
            takers = ", ".join(other for other, kind in FORMATS.items() if name in kind.options)
            raise InputError(f"{name} is an option of {takers}, and not of {suffix}")
    return FORMATS[suffix]


def _default_tiles(subject: Subject, path: Path) -> int:
    return defaults.PICTURE_TILES if subject.repeats and path.suffix.lower() == ".png" else defaults.TILES


def _check_size(voxels: int, voxel_bytes: int) -> None:
    if voxels > MOST_VOXELS:
        raise InputError(f"the tiled block has {voxels:,} voxels, and the limit is {MOST_VOXELS:,}")
    check_fits(
        f"a block of {voxels:,} voxels", voxels * voxel_bytes, free_host_bytes(), "tile it fewer times"
    )


def _counts(tile: object, dimension: int) -> list[int]:
    counts = list(tile) if np.iterable(tile) else [tile]
    if len(counts) == 1:
        counts *= dimension
    if counts[dimension:] == [1]:  # a 2D cell is one layer
        counts.pop()
    whole = [int(count) for count in counts if isinstance(count, Integral)]
    if len(counts) != dimension or len(whole) != dimension or min(whole) < 1:
        raise InputError(f"a {dimension}D cell is tiled by {dimension} whole numbers from 1 up; got {tile}")
    return whole


def _facts(path: Path, block: CellBlock, notes: Sequence[str]) -> Exported:
    notes = [*block.subject.notes, *notes]
    return Exported(path=str(path), tile=block.counts, extent=block.extent.tolist(), notes=notes)


def _write_vti(path: Path, block: CellBlock) -> Exported:
    design = block.subject.design
    arrays = {SOLID_VARIABLE: block.of(block.subject.voxels())}
    if design is not None:
        arrays["density"] = block.of(design.density.astype("f4"))
    if design is not None and design.part is not None:
        arrays[LEVEL_SET_VARIABLE] = block.of(design.part.values.astype("f4"))
    write_vti(path, arrays, block.spacing.tolist(), "" if design is None else json.dumps(design.summary()))
    return _facts(path, block, block.subject.remarks(extruded=False, smooth=False))


def _write_npy(path: Path, block: CellBlock) -> Exported:
    with replacing(path) as partial, partial.open("wb") as file:
        np.save(file, block.of(block.subject.voxels()).view(np.uint8))
    return _facts(path, block, block.subject.remarks(extruded=False, smooth=False))


def _write_png(path: Path, block: CellBlock) -> Exported:
    from cellsmith.topology.files.report import write_report  # Matplotlib is slow to import

    write_report(path, block)
    return _facts(path, block, block.subject.remarks(extruded=False, smooth=not block.staircase))


def _add_form(facts: Exported, design: Design, scale: float) -> None:
    """What decides whether a design can be made at this size."""
    if design.form is not None and facts["smooth"]:
        facts["feature"] = design.form.feature and scale * design.form.feature
        facts["gap"] = design.form.gap and scale * design.form.gap
    if design.cavities:
        facts["notes"].append(CAVITY_NOTE)


def _write_shape(path: Path, block: CellBlock) -> Exported:
    """As .stl, .3mf or .svg."""
    suffix = path.suffix.lower()
    subject = block.subject
    if suffix == ".svg" and block.dimension == 3:
        raise InputError("an .svg holds a 2D cell, and this one is 3D; export it as .stl or .3mf")
    surface, smooth, pieces, notes = block.meshed()
    facts = _facts(path, block, subject.remarks(extruded=block.dimension == 2, smooth=smooth) + notes)
    facts["smooth"] = smooth
    facts["volume"] = surface.volume() / math.prod(block.solid_extent.tolist())
    facts["pieces"] = pieces
    if subject.design is not None:
        _add_form(facts, subject.design, scale=float(block.spacing[0]) / subject.spacing[0])
    headline = [] if subject.design is None else [f"{line}." for line in subject.design.headline()]
    caption = meshes.Caption(subject.name, " ".join(headline + facts["notes"]))
    if suffix == ".svg":
        meshes.write_svg(path, surface, caption, block.extent, subject.y_down)
        return facts
    if suffix == ".stl":
        meshes.write_stl(path, surface)
    else:
        meshes.write_3mf(path, surface, caption)
    facts["extent"] = block.solid_extent.tolist()
    facts["triangles"] = len(surface.triangles)
    return facts


_MESH = _Writer(_write_shape, ("size", "thickness", "one_piece", "voxels"), 8)
FORMATS = {
    ".stl": _MESH,
    ".3mf": _MESH,
    ".svg": _Writer(_write_shape, ("size", "one_piece", "voxels"), 8),
    ".vti": _Writer(_write_vti, ("size",), 15),
    ".npy": _Writer(_write_npy, (), 2),
    ".png": _Writer(_write_png, ("voxels",), 8),
}
