"""`cellsmith homogenize`."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option

from cellsmith.cli.common import (
    DeviceOption,
    JsonOption,
    OverwriteOption,
    PrecisionOption,
    finish,
    printable,
    progress,
)
from cellsmith.cli.numbers import numbers
from cellsmith.core.defaults import DEVICE, PRECISION
from cellsmith.core.errors import InputError, NotConverged
from cellsmith.voxels import defaults

if TYPE_CHECKING:
    import numpy as np

    from cellsmith.voxels.result import Homogenized

IMAGE_HELP = ".npy, TIFF, PNG, HDF5, NetCDF, .vti, a folder of slices, or raw bytes."
PHASE_HELP = "LABEL:E=210,nu=0.3 or LABEL:K=175,G=81 or LABEL:k=129 or LABEL:void. Repeat it for each label."
DTYPE_HELP = f"Of raw bytes: {defaults.RAW_DTYPE} (default), uint16, '>u2', ..."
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
    image: Annotated[Path, Argument(help=IMAGE_HELP)],
    phase: Annotated[list[str] | None, Option(help=PHASE_HELP)] = None,
    shape: Annotated[str | None, Option(metavar="NX NY [NZ]", help="Of raw bytes, with x fastest.")] = None,
    dtype: Annotated[str | None, Option(help=DTYPE_HELP)] = None,
    variable: Annotated[str | None, Option(help="The array to read, in a file with several.")] = None,
    axes: Annotated[str | None, Option(help="The file's axes, slowest first, such as zyx.")] = None,
    spacing: Annotated[str | None, Option(metavar="DX DY [DZ]", help="Voxel edges, in any unit.")] = None,
    plane: Annotated[str | None, Option(help=f"In 2D: strain or stress. Default: {defaults.PLANE}.")] = None,
    tolerance: Annotated[float, Option(help="Relative error allowed in the tensor.")] = defaults.TOLERANCE,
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
    """Find the effective stiffness or conductivity of a periodic, segmented image."""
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
    from cellsmith.voxels.files.images import files_of, read_image
    from cellsmith.voxels.physics.phases import parse_phases
    from cellsmith.voxels.physics.physics import physics_of
    from cellsmith.voxels.trial import place_cell

    given = parse_phases(phase or [])
    chosen, ranks = join(device, precision)
    timers = Timers()

    def admit(size: Sequence[int]) -> None:
        nonlocal chosen
        chosen = place_cell(size, given, chosen, ranks)
        library.check_size(size, physics_of(given.values(), len(size)), chosen, ranks)

    with claiming(outputs, files_of(image), overwrite, ranks) as claim:
        with timers("read"):
            found = read_image(
                image if image.is_dir() else claim.path_of(image),
                shape=numbers("--shape", shape, int),
                dtype=dtype,
                variable=variable,
                axes=axes,
                spacing=numbers("--spacing", spacing, float),
                known=given,
                admit=admit,
            )
        phases = found.phases(given)
        physics = physics_of(phases.values(), found.labels.ndim)
        if fields and load is None:
            load = physics.names[0]
        if plane is None and physics.planar:
            plane = found.plane
        with progress("load cases") as show, warnings.catch_warnings(action="ignore", category=NotConverged):
            result = library.homogenize(
                found.labels,
                phases,
                spacing=found.spacing,
                plane=plane,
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
        result = replace(result, settings=replace(result.settings, image=str(image), axes=found.axes))
        with timers("write"):
            files.write(result, found.labels)
    stored = ", ".join(re.findall(r"-?\w", found.axes))
    origin = f"Read {printable(image)}, with its axes stored as {stored} (slowest first)"
    stages = timers.seconds() | result.seconds
    finish(result.summary(), f"{origin}\n{result}", stages, as_json, result.converged)
