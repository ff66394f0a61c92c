from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from cellsmith.cli import common, structures


def relax(
    inputs: structures.Inputs,
    output: structures.Output = Path("relaxed.extxyz"),
    model: structures.ModelOption = "sevennet-0",
    head: structures.HeadOption = None,
    optimizer: Annotated[str, typer.Option(help="precon, lbfgs, fire or fire-vv.")] = "precon",
    fmax: structures.FmaxOption = 0.05,
    steps: structures.StepsOption = 500,
    pressure_gpa: Annotated[float, typer.Option(help="Outside pressure on cells that move.")] = 0.0,
    cell: structures.CellOption = "auto",
    cell_filter: Annotated[str, typer.Option(help="frechet or unit.")] = "frechet",
    keep_symmetry: structures.SymmetryOption = False,
    strain_mask: Annotated[
        tuple[int, int, int, int, int, int],
        typer.Option(help="1 where xx yy zz yz xz xy may change, else 0."),
    ] = (1, 1, 1, 1, 1, 1),
    hydrostatic_strain: Annotated[
        bool, typer.Option("--hydrostatic-strain", help="Keep the cell's shape.")
    ] = False,
    constant_volume: Annotated[
        bool, typer.Option("--constant-volume", help="Keep the cell's volume.")
    ] = False,
    trajectory: Annotated[Path | None, typer.Option(help="Record every step in this .traj file.")] = None,
    format: structures.FormatOption = None,
    output_format: structures.OutputFormat = None,
    summary: structures.SummaryOption = None,
    device: common.DeviceOption = "auto",
    precision: common.PrecisionOption = "single",
    resume: structures.ResumeOption = False,
    overwrite: common.OverwriteOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Relax atomic structures with a machine-learned potential."""
    from cellsmith.atoms.files import Writer
    from cellsmith.atoms.runner import Runner
    from cellsmith.atoms.settings import Settings
    from cellsmith.atoms.trajectory import check_trajectory, recording

    limits = (keep_symmetry, strain_mask, hydrostatic_strain, constant_volume)
    settings = Settings(optimizer, fmax, steps, pressure_gpa, cell, cell_filter, *limits)

    @contextmanager
    def work(potential: Any, timers: Any, ranks: Any) -> Iterator[Runner]:
        path = trajectory and (
            trajectory.with_stem(f"{trajectory.stem}-{ranks.rank}") if ranks.rank else trajectory
        )
        if path:
            check_trajectory(path, overwrite or resume)
        with recording(path, append=resume) as record:
            yield Runner(potential, settings, timers, record)

    job = structures.Job(
        "relax", inputs, output, format, model, head, device, precision, resume, overwrite, as_json
    )
    also = {"output format": output_format, "summary": summary is not None}
    job.run(asdict(settings), lambda replace, _: Writer(output, output_format, replace, summary), work, also)
