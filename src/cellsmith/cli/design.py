"""`cellsmith design`."""

import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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
from cellsmith.cli.homogenize import numbers
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_output, remove_scratch

if TYPE_CHECKING:
    from cellsmith.core.device import Device
    from cellsmith.topology.result import Design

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
    saved = _check_output(output, resume, overwrite)
    options: dict[str, Any] = {
        "grid": numbers("--grid", grid, int), "spacing": numbers("--spacing", spacing, float),
        "target": target, "maximize": maximize, "minimize": minimize, "volume": volume, "solid": solid,
        "symmetry": symmetry, "min_feature": min_feature, "plane": plane, "tolerance": tolerance,
        "attempts": attempts, "seed": seed, "phase_field": phase_field, "density": density,
        "optimizer": optimizer, "frames": frames, "max_evaluations": max_evaluations,
    }  # fmt: skip
    from cellsmith.core.ranks import join
    from cellsmith.core.timers import Timers
    from cellsmith.topology import checkpoint
    from cellsmith.topology import design as library

    timers, (chosen, ranks) = Timers(), join(device, precision)
    if output.exists() and not overwrite:
        result = _finished(output, options, start, chosen)
    else:
        try:
            with _signals() as caught, progress("evaluations") as show, warnings.catch_warnings():
                warnings.simplefilter("ignore", library.MissedTarget)
                result = library.design(
                    **options, start=start, device=chosen.where, precision=precision, ranks=ranks,
                    checkpoint=saved, resume=resume, stop=lambda: bool(caught),
                    progress=show if ranks.rank == 0 else None,
                )  # fmt: skip
        except checkpoint.Interrupted:
            if ranks.rank == 0:
                note(f"Stopped, and saved {saved}. Repeat the command with --resume to go on.")
            raise Exit(128 + (caught or [signal.SIGTERM])[0]) from None
        if ranks.rank == 0:
            try:
                with timers("write"):
                    result.save(output)
            except OSError as error:
                raise OSError(f"{error}; make room, and resume") from error
            saved.unlink(missing_ok=True)
            remove_scratch(saved, output)
    if ranks.rank == 0:
        finish(result.summary(), str(result), result.seconds | timers.seconds(), as_json, result.converged)


def _check_output(output: Path, resume: bool, overwrite: bool) -> Path:
    """Return the checkpoint's path."""
    if output.suffix.lower() != ".nc":
        raise InputError(f"{output} must end in .nc; `cellsmith export` makes other formats from it")
    check_output(output, overwrite or resume)
    saved = output.with_name(output.name + ".resume")
    if saved.exists() and not (resume or overwrite):
        raise InputError(
            f"{saved} holds an unfinished run; give --resume to go on, or --overwrite to start anew"
        )
    return saved


def _finished(output: Path, options: dict[str, Any], start: Path | None, device: "Device") -> "Design":
    """The result of a run that has nothing left to resume."""
    from cellsmith.topology.checkpoint import check_same
    from cellsmith.topology.design import described
    from cellsmith.topology.result import Design
    from cellsmith.topology.settings import Settings
    from cellsmith.topology.starts import as_start

    result, settings = Design.load(output), Settings.of(**options)
    check_same(output, result.settings, described(settings, as_start(start, len(settings.grid)), device))
    return result


@contextmanager
def _signals() -> Iterator[list[int]]:
    """Yield the list of the SIGINTs and SIGTERMs that have come."""
    caught: list[int] = []
    before = {
        number: signal.signal(number, lambda n, _: caught.append(n))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
