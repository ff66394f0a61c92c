"""`cellsmith design`."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from cellsmith.cli.common import (
    DeviceOption,
    JsonOption,
    OverwriteOption,
    PrecisionOption,
    finish,
    note,
    progress,
)
from cellsmith.cli.numbers import numbers
from cellsmith.core.signals import on_signals

Text = str | None
Number = float | None
Count = int | None
TARGET_HELP = "K=0.1,G=0.05 or E=0.08,nu=-0.3 or k=0.3, or a file with the Voigt tensor."
SOLID_HELP = "E=1,nu=0.3 (default) or K=,G= or k=1, or elastic.json[:ID] from `cellsmith elastic`."


def design(
    grid: Annotated[str, Option(metavar="NX NY [NZ]", help="Voxels along each axis.")],
    output: Annotated[Path, Option("--output", "-o", help="The result, as .nc.")],
    target: Annotated[Text, Option(help=TARGET_HELP)] = None,
    maximize: Annotated[Text, Option(help="bulk, shear or conductivity, at a given --volume.")] = None,
    minimize: Annotated[Text, Option(help="poisson.")] = None,
    volume: Annotated[Number, Option(help="The solid fraction, between 0 and 1.")] = None,
    solid: Annotated[Text, Option(help=SOLID_HELP)] = None,
    symmetry: Annotated[Text, Option(help="none (default), mirror, square, cubic or isotropic.")] = None,
    min_feature: Annotated[Number, Option(help="The thinnest member, in the spacing's units.")] = None,
    spacing: Annotated[
        Text, Option(metavar="DX DY [DZ]", help="Voxel edges, in any unit. Default: 1.")
    ] = None,
    plane: Annotated[Text, Option(help="In 2D: strain (default) or stress.")] = None,
    tolerance: Annotated[Number, Option(help="The miss allowed. Default: 0.01.")] = None,
    attempts: Annotated[Count, Option(help="Starts to try before giving up. Default: 4.")] = None,
    start: Annotated[Path | None, Option(help="A density: .npy, or .nc of cellsmith or muTopOpt.")] = None,
    seed: Annotated[Count, Option(help="Of the noise to start from. Default: 0.")] = None,
    phase_field: Annotated[Number, Option(help="Find the grey optimum with this interface weight.")] = None,
    density: Annotated[Text, Option(help="With --phase-field: nodal (default) or element.")] = None,
    optimizer: Annotated[Text, Option(help="linearized (default) or newton.")] = None,
    max_evaluations: Annotated[Count, Option(help="For each stage. Default: 500.")] = None,
    frames: Annotated[Count, Option(metavar="N", help="Keep the density of every Nth iterate.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from OUTPUT.resume, if it exists.")] = False,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "single",
    as_json: JsonOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Design a unit cell with a given, or the greatest, stiffness or conductivity."""
    options: dict[str, Any] = {
        "grid": numbers("--grid", grid, int), "spacing": numbers("--spacing", spacing, float),
        "target": target, "maximize": maximize, "minimize": minimize, "volume": volume, "solid": solid,
        "symmetry": symmetry, "min_feature": min_feature, "plane": plane, "tolerance": tolerance,
        "attempts": attempts, "seed": seed, "phase_field": phase_field, "density": density,
        "optimizer": optimizer, "frames": frames, "max_evaluations": max_evaluations,
    }  # fmt: skip
    from cellsmith.core.ranks import join
    from cellsmith.topology.files.checkpoint import Interrupted
    from cellsmith.topology.job import DesignJob

    chosen, ranks = join(device, precision)
    job = DesignJob(output, options | {"start": start}, chosen, ranks, resume, overwrite)
    caught: list[int] = []
    try:
        with progress("evaluations") as show:
            result = job.run(lambda: _stop_when_asked(caught), show if ranks.rank == 0 else None)
    except Interrupted:
        if ranks.rank == 0:
            note(f"Stopped, and saved {job.checkpoint}. Repeat the command with --resume to go on.")
        raise Exit(128 + (caught or [signal.SIGTERM])[0]) from None
    if ranks.rank == 0:
        finish(result.summary(), str(result), result.seconds, as_json, result.converged)


@contextmanager
def _stop_when_asked(caught: list[int]) -> Iterator[Callable[[], bool]]:
    """Collect signals, and yield the test of whether any came."""
    with on_signals(caught.append):
        yield lambda: bool(caught)
