"""`cellsmith homogenize`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option

from cellsmith.cli.cells import (
    PART_GRIDS,
    AxesOption,
    CellOptions,
    CropOption,
    DtypeOption,
    ShapeOption,
    SpacingOption,
    VariableOption,
    VolumeOption,
    crystal_files,
)
from cellsmith.cli.common import (
    DeviceOption,
    JsonOption,
    OverwriteOption,
    PrecisionOption,
    finish,
    progress,
)
from cellsmith.cli.numbers import numbers
from cellsmith.core.defaults import DEVICE, PRECISION
from cellsmith.core.errors import InputError, NotConverged
from cellsmith.voxels import defaults

if TYPE_CHECKING:
    import numpy as np

    from cellsmith.voxels.result import Homogenized

CELL_HELP = (
    "An image: .npy, TIFF, PNG, HDF5, NetCDF, .mat, .mhd, .nrrd, .dream3d, .vti, .vtk, a folder of slices or"
    f" raw bytes. Or a closed .stl, or one of {', '.join(defaults.LATTICES)}."
)
PHASE_HELP = (
    "LABEL:E=210,nu=0.3, LABEL:K=175,G=81, LABEL:C11=168,C12=121,C44=75,euler=30,45,0, LABEL:elastic.json,"
    " LABEL:k=129 or LABEL:void; add alpha=2e-5 for the thermal expansion. Repeat it for each label."
)
BOUNDARY_HELP = "periodic, mirror, or auto, which mirrors an image whose opposite faces do not match."
REFINE_HELP = (
    "With 2, solve on two grids and extrapolate to the smooth shape that the voxels sample."
    f" Default: {defaults.REFINE}, and {PART_GRIDS} for a design."
)
BOX_HELP = "Of a mesh: the cell, in its coordinates. Default: its bounding box."
GRID_HELP = (
    "Of a lattice, a mesh or a design: voxels along the longest edge, or along each."
    f" Default: {defaults.GRID}, or the design's."
)
ORIENTATIONS_HELP = "Of a polycrystal: a table of grain, phi1, Phi, phi2 (Bunge), or DAMASK's material.yaml."
LOAD_HELP = "For --fields: a case (default: xx or x), or the macroscopic Voigt strain or gradient."


class _ResultFiles(NamedTuple):
    summary: Path | None
    fields: Path | None
    plot: Path | None

    def checked(self) -> list[Path]:
        """Those that were asked for."""
        suffixes = ([".json"], [".vti"], [".png", ".pdf", ".svg"])
        for path, allowed in zip(self, suffixes, strict=True):
            if path is not None and path.suffix.lower() not in allowed:
                raise InputError(f"{path} must end in {' or '.join(allowed)}")
        return [path for path in self if path is not None]

    def write(self, result: "Homogenized", labels: "np.ndarray") -> None:
        if self.summary:
            result.save(self.summary)
        if self.fields:
            from cellsmith.voxels.files.fields import write_fields

            write_fields(self.fields, result, labels)
        if self.plot:
            from cellsmith.voxels.plots import plot_directional

            plot_directional(self.plot, result.tensor, result.physics)


def homogenize(
    image: Annotated[Path, Argument(help=CELL_HELP)],
    phase: Annotated[list[str] | None, Option(help=PHASE_HELP)] = None,
    shape: ShapeOption = None,
    dtype: DtypeOption = None,
    variable: VariableOption = None,
    axes: AxesOption = None,
    spacing: SpacingOption = None,
    crop: CropOption = None,
    orientations: Annotated[Path | None, Option(help=ORIENTATIONS_HELP)] = None,
    angles: Annotated[str | None, Option(help="The unit of that table: degrees or radians.")] = None,
    volume: VolumeOption = None,
    grid: Annotated[str | None, Option(metavar="N [NY NZ]", help=GRID_HELP)] = None,
    box: Annotated[str | None, Option(metavar="X0 X1 Y0 Y1 Z0 Z1", help=BOX_HELP)] = None,
    plane: Annotated[str | None, Option(help=f"In 2D: strain or stress. Default: {defaults.PLANE}.")] = None,
    boundary: Annotated[str, Option(help=BOUNDARY_HELP)] = defaults.BOUNDARY,
    element: Annotated[str, Option(help="hybrid, which does not lock, or q1.")] = defaults.ELEMENT,
    refine: Annotated[int | None, Option(help=REFINE_HELP)] = None,
    sharp: Annotated[bool, Option("--sharp", help="The voxels themselves are the shape.")] = False,
    tolerance: Annotated[float, Option(help="The solver's relative error allowed.")] = defaults.TOLERANCE,
    max_iterations: Annotated[int, Option(help="For each load case.")] = defaults.MOST_ITERATIONS,
    preconditioner: Annotated[str, Option(help="auto, multigrid or fft.")] = defaults.PRECONDITIONER,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the result as .json.")] = None,
    fields: Annotated[Path | None, Option(help="Write local stress and strain, or flux, as .vti.")] = None,
    load: Annotated[str | None, Option(help=LOAD_HELP)] = None,
    plot: Annotated[Path | None, Option(help="Plot the directional stiffness as .png, .pdf or .svg.")] = None,
    device: DeviceOption = DEVICE,
    precision: PrecisionOption = PRECISION,
    as_json: JsonOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Find the effective stiffness or conductivity of a segmented image, a lattice or a mesh."""
    files = _ResultFiles(output, fields, plot)
    outputs = files.checked()
    if load is not None and fields is None:
        raise InputError("--load is the load of the local fields; give --fields FILE.vti too")
    if overwrite and not outputs:
        raise InputError("--overwrite has nothing to replace; give -o, --fields or --plot")
    from cellsmith.core.claim import claiming
    from cellsmith.core.ranks import join
    from cellsmith.core.timers import Timers
    from cellsmith.voxels import homogenize as library
    from cellsmith.voxels.crop import as_crop
    from cellsmith.voxels.physics.phases import parse_phases
    from cellsmith.voxels.physics.physics import physics_of
    from cellsmith.voxels.solving import check_size
    from cellsmith.voxels.trial import place_cell

    given = parse_phases(phase or [])
    options = CellOptions(
        image,
        shape=numbers("--shape", shape, int),
        dtype=dtype,
        variable=variable,
        axes=axes,
        spacing=numbers("--spacing", spacing, float),
        crop=crop,
        orientations=orientations,
        angles=angles,
        volume=volume,
        grid=numbers("--grid", grid, int),
        box=numbers("--box", box, float),
        sharp=sharp,
    ).checked(given)
    chosen, ranks = join(device, precision)
    timers = Timers()

    def admit(size: Sequence[int], usual_refine: int) -> None:
        nonlocal chosen
        grids = library.as_refine(usual_refine if refine is None else refine)
        finest = [grids * (part.stop - part.start) for part in as_crop(crop, size)]
        chosen = place_cell(finest, given, chosen, ranks, element)
        check_size(finest, physics_of(given.values(), len(size)), chosen, ranks)

    with claiming(outputs, [*options.files(), *crystal_files(phase or [])], overwrite, ranks) as claim:
        with timers("read"):
            cell = options.read(claim, given, admit)
        physics = physics_of(cell.phases.values(), len(cell.whole.shape))
        if fields and load is None:
            load = physics.names[0]
        if plane is None and physics.planar:
            plane = cell.plane
        if boundary == defaults.BOUNDARY and cell.periodic:
            boundary = "periodic"
        with progress("load cases") as show, warnings.catch_warnings(action="ignore", category=NotConverged):
            result = library.homogenize(
                cell.whole,
                cell.phases,
                spacing=cell.spacing,
                plane=plane,
                boundary=boundary,
                crop=crop,
                element=element,
                refine=cell.refine if refine is None else refine,
                sharp=sharp,
                tolerance=tolerance,
                max_iterations=max_iterations,
                preconditioner=preconditioner,
                load=load,
                device=chosen,
                precision=precision,
                ranks=ranks,
                progress=show if ranks.rank == 0 else None,
            )
        if ranks.rank > 0:
            return
        claim.check_unchanged()
        result = replace(result, settings=replace(result.settings, image=str(image), axes=cell.axes))
        with timers("write"):
            files.write(result, cell.labels)
    stages = timers.seconds() | result.seconds
    finish(result.summary(), f"{cell.origin}\n{result}", stages, as_json, result.converged)
