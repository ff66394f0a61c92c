"""`cellsmith export`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cellsmith.cli.cells import (
    AxesOption,
    CropOption,
    DtypeOption,
    ShapeOption,
    SpacingOption,
    VariableOption,
    VolumeOption,
)
from cellsmith.cli.common import JsonOption, OverwriteOption, finish, printable
from cellsmith.cli.numbers import numbers
from cellsmith.topology.inputs import defaults
from cellsmith.voxels.defaults import GRID, LATTICES

CELL_HELP = (
    "The .nc file that `cellsmith design` wrote, any image that `cellsmith homogenize` reads, or one of"
    f" {', '.join(LATTICES)}."
)
OUTPUT_HELP = ".stl, .3mf, .svg for a 2D cell, .vti, .npy, or .png for a report."
TILE_HELP = f"Cells along each axis. Default: {defaults.TILES}, and {defaults.PICTURE_TILES} in a report."
SIZE_HELP = "The length of one cell along x, such as 10 for 10 mm. Default: from the spacing."
THICKNESS_HELP = "Of an extruded 2D cell. Default: the cell's shorter edge."
PIECE_HELP = "Leave out the bits that the block's faces cut off."
VOXELS_HELP = "The staircase of the voxels, in place of the smooth surface."
SOLID_HELP = "Of an image: its solid labels. Default: the only one besides 0."
BOUNDARY_HELP = "How an image is tiled: periodic, mirror, or auto (default), which mirrors a scan."
GRID_HELP = f"Of a lattice: steps along an edge, or along each. Default: {GRID}, or more if it is thin."


def export(
    design: Annotated[Path, Argument(metavar="CELL", help=CELL_HELP)],
    output: Annotated[Path, Option("--output", "-o", help=OUTPUT_HELP)],
    tile: Annotated[str | None, Option(metavar="NX NY [NZ]", help=TILE_HELP)] = None,
    size: Annotated[float | None, Option(help=SIZE_HELP)] = None,
    thickness: Annotated[float | None, Option(help=THICKNESS_HELP)] = None,
    one_piece: Annotated[bool, Option("--one-piece", help=PIECE_HELP)] = False,
    voxels: Annotated[bool, Option("--voxels", help=VOXELS_HELP)] = False,
    solid: Annotated[list[str] | None, Option(metavar="LABEL...", help=SOLID_HELP)] = None,
    spacing: SpacingOption = None,
    crop: CropOption = None,
    boundary: Annotated[str | None, Option(help=BOUNDARY_HELP)] = None,
    shape: ShapeOption = None,
    dtype: DtypeOption = None,
    variable: VariableOption = None,
    axes: AxesOption = None,
    volume: VolumeOption = None,
    grid: Annotated[str | None, Option(metavar="N [NY NZ]", help=GRID_HELP)] = None,
    as_json: JsonOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Write a design, an image or a lattice for a printer, a cutter, ParaView or NumPy, or draw it."""
    from cellsmith.topology.files import export as library

    began = time.perf_counter()
    facts = library.export(
        design,
        output,
        tile=numbers("--tile", tile, int),
        size=size,
        thickness=thickness,
        one_piece=one_piece,
        voxels=voxels,
        solid=" ".join(solid) if solid else None,
        spacing=numbers("--spacing", spacing, float),
        crop=crop,
        boundary=boundary,
        shape=numbers("--shape", shape, int),
        dtype=dtype,
        variable=variable,
        axes=axes,
        volume=volume,
        grid=numbers("--grid", grid, int),
        overwrite=overwrite,
    )
    stages = {"export": time.perf_counter() - began}
    cells = " x ".join(f"{count:g}" for count in facts["tile"])
    extent = " x ".join(f"{length:g}" for length in facts["extent"])
    headline = f"Wrote {printable(output)}: {cells} cells, {extent}"
    headline += f" mm in all, {facts['volume']:.2%} solid" if "volume" in facts else " in all"
    if "triangles" in facts:
        headline += f", {facts['triangles']:,} triangles"
    widths = {"thinnest member": facts.get("feature"), "narrowest gap": facts.get("gap")}
    sizes = ", ".join(f"{name} {width:.3g} mm" for name, width in widths.items() if width)
    lines = [headline, f"At this size: {sizes}."] if sizes else [headline]
    finish(dict(facts), "\n".join([*lines, *facts["notes"]]), stages, as_json, ok=True)
