"""`cellsmith export`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cellsmith.cli.common import JsonOption, OverwriteOption, finish, printable
from cellsmith.cli.numbers import numbers
from cellsmith.topology.inputs import defaults

TILE_HELP = f"Cells along each axis. Default: {defaults.TILES}, and {defaults.PICTURE_TILES} for .png."
SIZE_HELP = "The length of one cell along x, such as 10 for 10 mm. Default: from the design's spacing."
THICKNESS_HELP = "Of an extruded 2D cell. Default: the cell's shorter edge."
PIECE_HELP = "Leave out the bits that the block's faces cut off."


def export(
    design: Annotated[Path, Argument(help="The .nc file that `cellsmith design` wrote.")],
    output: Annotated[Path, Option("--output", "-o", help=".stl, .vti, .npy, or .png for a report.")],
    tile: Annotated[str | None, Option(metavar="NX NY [NZ]", help=TILE_HELP)] = None,
    size: Annotated[float | None, Option(help=SIZE_HELP)] = None,
    thickness: Annotated[float | None, Option(help=THICKNESS_HELP)] = None,
    one_piece: Annotated[bool, Option("--one-piece", help=PIECE_HELP)] = False,
    as_json: JsonOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Write a designed cell for a printer, ParaView or NumPy, or draw a report of it."""
    counts = numbers("--tile", tile, int)
    from cellsmith.topology.files import export as library

    began = time.perf_counter()
    facts = library.export(
        design, output, tile=counts, size=size, thickness=thickness, one_piece=one_piece, overwrite=overwrite
    )
    stages = {"export": time.perf_counter() - began}
    cells = " x ".join(f"{count:g}" for count in facts["tile"])
    extent = " x ".join(f"{length:g}" for length in facts["extent"])
    headline = f"Wrote {printable(output)}: {cells} cells, {extent} in all"
    if "triangles" in facts:
        headline += f", {facts['triangles']:,} triangles"
    finish(dict(facts), "\n".join([headline, *facts["notes"]]), stages, as_json, ok=True)
