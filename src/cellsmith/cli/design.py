"""`cellsmith design`."""

from pathlib import Path
from typing import Annotated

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
from cellsmith.core.defaults import DEVICE, PRECISION
from cellsmith.core.signals import StopRequest
from cellsmith.topology.inputs import defaults
from cellsmith.voxels.defaults import LATTICES, PLANE

TARGET_HELP = "K=0.1,G=0.05 or E=0.08,nu=-0.3 or k=0.3, or a file with the Voigt tensor."
MAXIMIZE_HELP = "bulk, shear or conductivity, at a given --volume."
VOLUME_HELP = "The solid fraction, between 0 and 1. Default: the least that meets the target."
SOLID_HELP = (
    "E=,nu= or K=,G= or k=, or elastic.json[:ID] from `cellsmith elastic`."
    f" Default: E={defaults.YOUNG:g},nu={defaults.POISSON:g} or k={defaults.CONDUCTIVITY:g}."
)
SYMMETRY_HELP = (
    f"auto, none, mirror, square, cubic or isotropic. Default: {defaults.SYMMETRY}, the most that suits."
)
FEATURE_HELP = "The thinnest member, in the spacing's units."
GAP_HELP = "The narrowest gap and throat, in the spacing's units. Default with --open: 1/16 of the cell."
OPEN_HELP = "Leave no sealed cavity, so that powder or resin can drain."
SPACING_HELP = "Voxel edges, in any unit. Default: 1."
PLANE_HELP = f"In 2D: strain or stress. Default: {PLANE}."
TOLERANCE_HELP = f"The relative error allowed in any mode. Default: {defaults.TOLERANCE}."
ATTEMPTS_HELP = f"How often to try before giving up. Default: {defaults.ATTEMPTS}."
START_HELP = f"A density (.npy, or .nc of cellsmith or muTopOpt), or a lattice: {', '.join(LATTICES)}."
SEED_HELP = f"Of the noise to start from. Default: {defaults.SEED}."
PHASE_FIELD_HELP = "Find the optimal density of a phase field with this interface weight."
DENSITY_HELP = f"With --phase-field: nodal or element. Default: {defaults.DENSITY}."
WIDTH_HELP = "With --phase-field: eta, in the spacing's units. Default: the voxel's longest edge."
VOID_HELP = f"With --phase-field: the void's share of the solid's stiffness. Default: {defaults.VOID:g}."
PENALTY_HELP = f"With --phase-field: the power of the density in the stiffness. Default: {defaults.PENALTY}."
OPTIMIZER_HELP = f"linearized or newton. Default: {defaults.OPTIMIZER}."
EVALUATIONS_HELP = f"For each stage. Default: {defaults.MAX_EVALUATIONS}."


def design(
    grid: Annotated[str, Option(metavar="NX NY [NZ]", help="Voxels along each axis.")],
    output: Annotated[Path, Option("--output", "-o", help="The result, as .nc.")],
    target: Annotated[str | None, Option(help=TARGET_HELP)] = None,
    maximize: Annotated[str | None, Option(help=MAXIMIZE_HELP)] = None,
    minimize: Annotated[str | None, Option(help="poisson.")] = None,
    volume: Annotated[float | None, Option(help=VOLUME_HELP)] = None,
    solid: Annotated[str | None, Option(help=SOLID_HELP)] = None,
    symmetry: Annotated[str | None, Option(help=SYMMETRY_HELP)] = None,
    min_feature: Annotated[float | None, Option(help=FEATURE_HELP)] = None,
    min_gap: Annotated[float | None, Option(help=GAP_HELP)] = None,
    open: Annotated[bool, Option("--open", help=OPEN_HELP)] = False,
    spacing: Annotated[str | None, Option(metavar="DX DY [DZ]", help=SPACING_HELP)] = None,
    plane: Annotated[str | None, Option(help=PLANE_HELP)] = None,
    tolerance: Annotated[float | None, Option(help=TOLERANCE_HELP)] = None,
    attempts: Annotated[int | None, Option(help=ATTEMPTS_HELP)] = None,
    start: Annotated[Path | None, Option(help=START_HELP)] = None,
    seed: Annotated[int | None, Option(help=SEED_HELP)] = None,
    phase_field: Annotated[float | None, Option(help=PHASE_FIELD_HELP)] = None,
    density: Annotated[str | None, Option(help=DENSITY_HELP)] = None,
    interface_width: Annotated[float | None, Option(help=WIDTH_HELP)] = None,
    void: Annotated[float | None, Option(help=VOID_HELP)] = None,
    penalty: Annotated[float | None, Option(help=PENALTY_HELP)] = None,
    optimizer: Annotated[str | None, Option(help=OPTIMIZER_HELP)] = None,
    max_evaluations: Annotated[int | None, Option(help=EVALUATIONS_HELP)] = None,
    frames: Annotated[int | None, Option(metavar="N", help="Keep the density of every Nth iterate.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from OUTPUT.resume, if it exists.")] = False,
    device: DeviceOption = DEVICE,
    precision: PrecisionOption = PRECISION,
    as_json: JsonOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Design a unit cell with a given, or the greatest, stiffness or conductivity."""
    shape = numbers("--grid", grid, int) or []
    edges = numbers("--spacing", spacing, float)
    from cellsmith.core.ranks import join
    from cellsmith.topology.files.checkpoint import Interrupted
    from cellsmith.topology.inputs.options import DesignOptions
    from cellsmith.topology.job import DesignJob

    options = DesignOptions(
        shape,
        target=target,
        maximize=maximize,
        minimize=minimize,
        volume=volume,
        solid=solid,
        spacing=edges,
        plane=plane,
        symmetry=symmetry,
        min_feature=min_feature,
        min_gap=min_gap,
        open=open,
        tolerance=tolerance,
        attempts=attempts,
        seed=seed,
        phase_field=phase_field,
        density=density,
        interface_width=interface_width,
        void=void,
        penalty=penalty,
        optimizer=optimizer,
        max_evaluations=max_evaluations,
        frames=frames,
        start=start,
    )
    chosen, ranks = join(device, precision)
    job = DesignJob(output, options, chosen, ranks, resume=resume, overwrite=overwrite)
    signals = StopRequest()
    try:
        with progress("evaluations") as show:
            result = job.run(signals, show if ranks.rank == 0 else None)
    except Interrupted:
        if ranks.rank == 0:
            note(f"Stopped, and saved {job.checkpoint}. Repeat the command with --resume to go on.")
        raise Exit(signals.exit_status) from None
    if ranks.rank == 0:
        finish(result.summary(), str(result), result.seconds, as_json, result.converged)
