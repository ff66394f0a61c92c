"""A design's 0/1 cell, tiled, in the formats of printers, ParaView and NumPy, or as a picture."""

import json
import math
import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cellsmith.core.claim import claiming
from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.core.memory import free_host_bytes
from cellsmith.core.output import replacing
from cellsmith.topology.files.surface import write_stl
from cellsmith.topology.making.shapes import without_hinges
from cellsmith.topology.result import Design
from cellsmith.voxels.connectivity import find_parts, part_sizes
from cellsmith.voxels.files.vti import write_vti

MOST_VOXELS = 2**31  # of the tiled block
BYTES = {".stl": 8, ".vti": 11, ".npy": 1, ".png": 6}  # of memory, for each of them


@known_keywords
def export(
    design: Design | str | Path,
    path: str | Path,
    *,
    tile: Sequence[int] | None = None,
    size: float | None = None,
    thickness: float | None = None,
    one_piece: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write .stl, .vti, .npy or .png, and return what was written, with `notes` for the user.

    Lengths are in the units of the design's spacing, unless `size` gives the length of one cell along x.
    The STL of a 2D cell is extruded by `thickness`. Its faces may cut bits off the block's outer cells, which
    `one_piece` leaves out.
    """
    path, suffix = Path(path), Path(path).suffix.lower()
    if suffix not in BYTES:
        raise InputError(f"{path} must end in {' or '.join(BYTES)}")
    with claiming([path], [] if isinstance(design, Design) else [Path(design)], overwrite) as claim:
        loaded = design if isinstance(design, Design) else Design.load(claim.path_of(Path(design)))
        claim.check_unchanged()
        return _write(loaded, path, tile, size, thickness, one_piece)


def _write(
    design: Design,
    path: Path,
    tile: Sequence[int] | None,
    size: float | None,
    thickness: float | None,
    one_piece: bool,
) -> dict[str, Any]:
    suffix = path.suffix.lower()
    solid, spacing = design.solid, np.array(design.settings["spacing"])
    for name, length in (("size", size), ("thickness", thickness)):
        if length is not None and not (isinstance(length, numbers.Real) and 1e-20 < length < 1e20):
            raise InputError(f"the {name} must be a positive length; got {length}")
    if (one_piece or thickness) and suffix != ".stl":
        raise InputError("one_piece and thickness are options of .stl")
    if size and suffix not in (".stl", ".vti"):
        raise InputError(f"size is an option of .stl and .vti; a {suffix} file holds no lengths")
    if thickness and solid.ndim == 3:
        raise InputError("thickness is for 2D cells, which are extruded, and this one is 3D")
    counts = _counts(
        [1 + (suffix == ".png")] * solid.ndim if tile is None else tile, solid.shape, BYTES[suffix]
    )
    spacing *= size / (spacing[0] * len(solid)) if size else 1
    facts = {
        "path": str(path),
        "tile": counts,
        "extent": (spacing * solid.shape * counts).tolist(),
        "notes": [],
    }
    if suffix == ".stl":
        facts |= _write_stl(path, solid, counts, spacing, thickness, one_piece)
    elif suffix == ".vti":
        arrays = {"solid": np.tile(solid, counts), "density": np.tile(design.density.astype("f4"), counts)}
        write_vti(path, arrays, spacing.tolist(), json.dumps(design.summary()))
    elif suffix == ".npy":
        with replacing(path) as partial, partial.open("wb") as file:
            np.save(file, np.tile(solid, counts).view(np.uint8))
    else:
        from cellsmith.topology.files.report import write_report  # Matplotlib is slow to import

        write_report(path, design, counts)
    grey = "This is the cut at 0.5 of a grey phase-field optimum, whose properties it need not have."
    return facts | {
        "notes": [grey] * bool(design.settings["phase_field"]) + design.shortfalls + facts["notes"]
    }


def _counts(tile: Any, shape: tuple[int, ...], each: int) -> list[int]:
    counts = list(tile) if np.iterable(tile) else [tile]
    counts *= len(shape) if len(counts) == 1 else 1
    if counts[len(shape) :] == [1]:  # a 2D cell is one layer
        counts.pop()
    if len(counts) != len(shape) or not all(isinstance(n, numbers.Integral) and int(n) >= 1 for n in counts):
        raise InputError(f"a {len(shape)}D cell is tiled by {len(shape)} whole numbers from 1 up; got {tile}")
    voxels = math.prod(shape) * math.prod(map(int, counts))
    if voxels > (most := min(MOST_VOXELS, free_host_bytes() // each)):
        raise InputError(f"the tiled block has {voxels:,} voxels, and the limit here is {most:,}")
    return list(map(int, counts))


def _write_stl(
    path: Path,
    solid: np.ndarray,
    counts: list[int],
    spacing: np.ndarray,
    thickness: float | None,
    one_piece: bool,
) -> dict[str, Any]:
    if not solid.any():
        raise InputError("the cell has no solid, so it has no surface")
    mended, notes = without_hinges(solid), []
    if filled := int((mended != solid).sum()):
        notes.append(f"{filled} voxels a cell were filled in where solid met only at an edge or a corner.")
    block = np.tile(mended, counts)
    labels, pieces = find_parts(block, faces=True)
    if pieces > 1:
        sizes = part_sizes(labels, pieces)[1:]
        loose = f"{pieces - 1} loose bits, with {1 - sizes.max() / sizes.sum():.2%} of the solid,"
        fate = "were left out." if one_piece else "lie beside the main piece; --one-piece leaves them out."
        notes.append(f"{loose} {fate}")
        block = labels == 1 + sizes.argmax() if one_piece else block
    del labels
    if solid.ndim == 2:
        block, spacing = block[..., None], np.append(spacing, thickness or min(spacing * solid.shape))
    count = write_stl(path, block, spacing.tolist())
    extent = (spacing * block.shape).tolist()
    return {"extent": extent, "triangles": count, "pieces": 1 if one_piece else pieces, "notes": notes}
