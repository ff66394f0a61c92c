"""A design's 0/1 cell, tiled, in the formats of printers, ParaView and NumPy, or as a picture."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from cellsmith.core.claim import claiming
from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.core.memory import check_fits, free_host_bytes
from cellsmith.core.options import as_in_range
from cellsmith.core.output import replacing
from cellsmith.topology.files.surface import write_stl
from cellsmith.topology.inputs import defaults
from cellsmith.topology.making.shapes import without_hinges
from cellsmith.topology.result import Design
from cellsmith.voxels.connectivity import find_parts, part_sizes
from cellsmith.voxels.files.vti import write_vti

MOST_VOXELS = 2**31  # of the tiled block
BYTES = {".stl": 8, ".vti": 11, ".npy": 1, ".png": 6}  # of memory, for each of them
LENGTHS = (1e-20, 1e20)  # well within an STL's single precision
DENSITY_NOTE = "This is the cut at 0.5 of a phase-field optimum, whose properties it need not have."


class Exported(TypedDict):
    path: str
    tile: list[int]
    extent: list[float]
    notes: list[str]  # for the user
    triangles: NotRequired[int]  # of an STL
    pieces: NotRequired[int]


@dataclass(frozen=True)
class _Tiled:
    """The block that is written."""

    design: Design
    counts: list[int]  # of cells
    spacing: np.ndarray

    def of(self, cell: np.ndarray) -> np.ndarray:
        return np.tile(cell, self.counts)

    def facts(self, path: Path) -> Exported:
        notes = [] if self.design.settings.binary else [DENSITY_NOTE]
        extent = self.spacing * self.design.solid.shape * self.counts
        return Exported(
            path=str(path), tile=self.counts, extent=extent.tolist(), notes=notes + self.design.shortfalls
        )


@known_keywords
def export(
    design: Design | str | Path,
    path: str | Path,
    *,
    tile: int | Sequence[int] | None = None,
    size: float | None = None,
    thickness: float | None = None,
    one_piece: bool = False,
    overwrite: bool = False,
) -> Exported:
    """Write .stl, .vti, .npy or .png, and return what was written, with `notes` for the user.

    Lengths are in the units of the design's spacing, unless `size` gives the length of one cell along x.
    The STL of a 2D cell is extruded by `thickness`. Its faces may cut bits off the block's outer cells, which
    `one_piece` leaves out.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    _check_options(path, size, thickness, one_piece)
    inputs = [] if isinstance(design, Design) else [Path(design)]
    with claiming([path], inputs, overwrite) as claim:
        if not isinstance(design, Design):
            design = Design.load(claim.path_of(Path(design)))
        claim.check_unchanged()
        block = _tiled(design, suffix, tile, size)
        if suffix == ".stl":
            return _write_surface(path, block, thickness, one_piece)
        WRITERS[suffix](path, block)
        return block.facts(path)


def _check_options(path: Path, size: float | None, thickness: float | None, one_piece: bool) -> None:
    suffix = path.suffix.lower()
    if suffix not in BYTES:
        raise InputError(f"{path} must end in {' or '.join(BYTES)}")
    for name, length in (("size", size), ("thickness", thickness)):
        if length is not None:
            as_in_range(name, length, *LENGTHS)
    if (one_piece or thickness) and suffix != ".stl":
        raise InputError("one_piece and thickness are options of .stl")
    if size and suffix not in (".stl", ".vti"):
        raise InputError(f"size is an option of .stl and .vti; a {suffix} file holds no lengths")


def _tiled(design: Design, suffix: str, tile: int | Sequence[int] | None, size: float | None) -> _Tiled:
    if tile is None:
        tile = defaults.PICTURE_TILES if suffix == ".png" else defaults.TILES
    counts = _counts(tile, design.solid.ndim)
    voxels = design.solid.size * math.prod(counts)
    if voxels > MOST_VOXELS:
        raise InputError(f"the tiled block has {voxels:,} voxels, and the limit is {MOST_VOXELS:,}")
    check_fits(
        f"a block of {voxels:,} voxels", voxels * BYTES[suffix], free_host_bytes(), "tile it fewer times"
    )
    spacing = np.array(design.settings.spacing)
    if size:
        spacing *= size / (spacing[0] * len(design.solid))
    return _Tiled(design, counts, spacing)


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


def _write_vti(path: Path, block: _Tiled) -> None:
    design = block.design
    arrays = {"solid": block.of(design.solid), "density": block.of(design.density.astype("f4"))}
    write_vti(path, arrays, block.spacing.tolist(), json.dumps(design.summary()))


def _write_npy(path: Path, block: _Tiled) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        np.save(file, block.of(block.design.solid).view(np.uint8))


def _write_png(path: Path, block: _Tiled) -> None:
    from cellsmith.topology.files.report import write_report  # Matplotlib is slow to import

    write_report(path, block.design, block.counts)


WRITERS = {".vti": _write_vti, ".npy": _write_npy, ".png": _write_png}


def _write_surface(path: Path, block: _Tiled, thickness: float | None, one_piece: bool) -> Exported:
    solid = block.design.solid
    if thickness and solid.ndim == 3:
        raise InputError("thickness is for 2D cells, which are extruded, and this one is 3D")
    if not solid.any():
        raise InputError("the cell has no solid, so it has no surface")
    facts = block.facts(path)
    notes = facts["notes"]
    manifold = without_hinges(solid)
    filled = np.count_nonzero(manifold != solid)
    if filled:
        notes.append(f"{filled} voxels a cell were filled in where solid met only at an edge or a corner.")
    voxels = block.of(manifold)
    labels, pieces = find_parts(voxels, faces=True)
    if pieces > 1:
        sizes = part_sizes(labels, pieces)[1:]
        loose = f"{pieces - 1} loose bits, with {1 - sizes.max() / sizes.sum():.2%} of the solid,"
        if one_piece:
            voxels = labels == 1 + sizes.argmax()
            notes.append(f"{loose} were left out.")
        else:
            notes.append(f"{loose} lie beside the main piece; --one-piece leaves them out.")
    del labels
    spacing = block.spacing
    if solid.ndim == 2:
        voxels = voxels[..., None]
        spacing = np.append(spacing, thickness or min(spacing * solid.shape))
    facts["extent"] = (spacing * voxels.shape).tolist()
    facts["triangles"] = write_stl(path, voxels, spacing.tolist())
    facts["pieces"] = 1 if one_piece else pieces
    return facts
