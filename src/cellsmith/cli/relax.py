from pathlib import Path
from typing import Annotated

import typer

from cellsmith.atoms import defaults
from cellsmith.cli import common, structures
from cellsmith.core.defaults import DEVICE, MODEL, PRECISION


def relax(
    inputs: structures.Inputs,
    output: structures.Output = Path(defaults.RELAXED_FILE),
    model: structures.ModelOption = MODEL,
    head: structures.HeadOption = None,
    d3: structures.D3Option = None,
    optimizer: Annotated[str, typer.Option(help="precon, lbfgs, fire or fire-vv.")] = defaults.OPTIMIZER,
    fmax: structures.FmaxOption = defaults.FMAX,
    steps: structures.StepsOption = defaults.STEPS,
    pressure_gpa: structures.PressureOption = defaults.PRESSURE_GPA,
    cell: structures.CellOption = defaults.CELL,
    cell_filter: Annotated[str, typer.Option(help="frechet or unit.")] = defaults.CELL_FILTER,
    keep_symmetry: structures.KeepSymmetryOption = False,
    strain_mask: Annotated[
        tuple[int, int, int, int, int, int] | None,
        typer.Option(help="1 where xx yy zz yz xz xy may change, else 0."),
    ] = None,
    hydrostatic_strain: Annotated[
        bool, typer.Option("--hydrostatic-strain", help="Keep the cell's shape.")
    ] = False,
    constant_volume: Annotated[
        bool, typer.Option("--constant-volume", help="Keep the cell's volume.")
    ] = False,
    minimum: Annotated[
        bool, typer.Option("--minimum", help="Leave saddles, and confirm a minimum by its curvature.")
    ] = False,
    seed: Annotated[int, typer.Option(help="Of the random directions that --minimum tries.")] = 0,
    trajectory: Annotated[Path | None, typer.Option(help="Record every step in this .traj file.")] = None,
    format: structures.FormatOption = None,
    types: structures.TypesOption = None,
    output_format: structures.OutputFormat = None,
    summary: structures.SummaryOption = None,
    device: common.DeviceOption = DEVICE,
    precision: common.PrecisionOption = PRECISION,
    no_symmetry: structures.NoSymmetryOption = False,
    resume: structures.ResumeOption = False,
    overwrite: common.OverwriteOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Relax atomic structures with a machine-learned potential."""
    from cellsmith.atoms.jobs.job import Request
    from cellsmith.atoms.jobs.outputs import Outputs
    from cellsmith.atoms.jobs.tasks import Relaxing
    from cellsmith.atoms.relax.settings import Settings

    settings = Settings(
        optimizer=optimizer,
        fmax=fmax,
        steps=steps,
        pressure_gpa=pressure_gpa,
        cell=cell,
        cell_filter=cell_filter,
        keep_symmetry=keep_symmetry,
        strain_mask=strain_mask,
        hydrostatic_strain=hydrostatic_strain,
        constant_volume=constant_volume,
        minimum=minimum,
        seed=seed,
    )
    request = Request(
        inputs=inputs,
        outputs=Outputs(output, summary, trajectory),
        format=format,
        types=structures.symbols(types),
        output_format=output_format,
        model=model,
        head=head,
        d3=d3,
        device=device,
        precision=precision,
        symmetry=not no_symmetry,
        resume=resume,
        overwrite=overwrite,
    )
    structures.run(Relaxing(settings), request, as_json)
