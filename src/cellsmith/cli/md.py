from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cellsmith.atoms.defaults import EVERY, FINAL_FILE, PRESSURE_GPA
from cellsmith.atoms.dynamics import defaults
from cellsmith.cli import common, structures
from cellsmith.cli.numbers import Numbers, gathered, numbers
from cellsmith.core.defaults import DEVICE, MODEL, PRECISION

if TYPE_CHECKING:
    from cellsmith.atoms.md.averages import Estimate
    from cellsmith.atoms.md.summary import RunSummary

LEAST_EXPONENT = -3  # of a number that is printed without one
MEANS = {  # those that are printed, with their units
    "temperature_k": ("temperature", "K"),
    "potential_energy": ("potential energy", "eV"),
    "pressure_gpa": ("pressure", "GPa"),
    "volume": ("volume", "A^3"),
    "density_g_cm3": ("density", "g/cm^3"),
}


class NumbersAndElements(Numbers, structures.Elements):
    """For --temperature-k 300 600, and for --types Bi Te."""


def estimate_text(estimate: "Estimate") -> str:
    """The error with two digits, and the value to the same place."""
    value = estimate.value
    error = estimate.error
    if not error:
        return f"{value:.6g}"
    decimals = 1 - int(f"{error:.1e}".partition("e")[2])
    exponent = int(f"{max(abs(value), error):e}".partition("e")[2])
    if exponent < LEAST_EXPONENT:
        digits = decimals + exponent
        return f"({value / 10**exponent:.{digits}f} +- {error / 10**exponent:.{digits}f})e{exponent}"
    return f"{value:.{max(decimals, 0)}f} +- {error:.{max(decimals, 0)}f}"


def _run_lines(run: "RunSummary") -> list[str]:
    rows = [
        (label, f"{estimate_text(run.means[name])} {unit}")
        for name, (label, unit) in MEANS.items()
        if name in run.means
    ]
    if run.drift_mev_atom_ps is not None:
        rows.append(("drift", f"{run.drift_mev_atom_ps:.2g} meV/atom/ps"))
    rows += [
        (f"diffusion of {name}", f"{estimate_text(value)} cm^2/s")
        for name, value in run.diffusion_cm2_s.items()
    ]
    rows += [(f"swaps {name}", f"{share:.1%} accepted") for name, share in run.swap_acceptance.items()]
    rows += [("note", note) for note in run.notes]
    steps = "1 step" if run.steps == 1 else f"{run.steps:,} steps"
    length = steps + (f", {run.time_fs / 1000:g} ps" if run.time_fs else "")
    ending = "failed after " if run.status == "failed" else ""
    return [f"{run.title}: {ending}{length}", *(f"  {label:<20}{text}" for label, text in rows)]


def _lines(runs: "list[RunSummary]") -> list[str]:
    lines = [line for run in runs[: structures.SHOWN] for line in _run_lines(run)]
    if len(runs) > structures.SHOWN:
        lines.append(f"... and {len(runs) - structures.SHOWN} more; --summary and --json give them all")
    return lines


def md(
    inputs: structures.Inputs,
    steps: Annotated[int, typer.Option(help="Of each run. With --resume, more extend a finished run.")],
    output: structures.Output = Path(FINAL_FILE),
    model: structures.ModelOption = MODEL,
    head: structures.HeadOption = None,
    d3: structures.D3Option = None,
    ensemble: Annotated[str, typer.Option(help="nvt, nve or npt.")] = defaults.ENSEMBLE,
    temperature_k: Annotated[
        list[str] | None,
        typer.Option(
            metavar="T...",
            help=f"Each structure runs at each.  [default: its own, or {defaults.TEMPERATURE_K:g}]",
        ),
    ] = None,
    ramp_to_k: Annotated[float | None, typer.Option(help="Change the temperature linearly to this.")] = None,
    timestep_fs: Annotated[float | None, typer.Option(help="By default it suits the lightest atom.")] = None,
    thermostat: Annotated[
        str | None, typer.Option(help=f"langevin, csvr or nose-hoover.  [default: {defaults.THERMOSTAT}]")
    ] = None,
    thermostat_time_fs: Annotated[float | None, typer.Option(help="The thermostat's time constant.")] = None,
    pressure_gpa: Annotated[
        list[str] | None,
        typer.Option(
            metavar="P...", help=f"For npt, a run at each.  [default: its own, or {PRESSURE_GPA:g}]"
        ),
    ] = None,
    barostat: Annotated[str | None, typer.Option(help="isotropic, or anisotropic for a free shape.")] = None,
    barostat_time_fs: Annotated[float | None, typer.Option(help="The barostat's time constant.")] = None,
    strain_mask: Annotated[
        str | None, typer.Option(metavar="0|1...", help="1 where xx yy zz yz xz xy may change, else 0.")
    ] = None,
    cell: Annotated[str | None, typer.Option(help="free lets the barostat strain a box with vacuum.")] = None,
    swap: Annotated[
        list[str] | None, typer.Option(metavar="A:B", help="Try swaps of two elements. It may be repeated.")
    ] = None,
    swap_every: Annotated[
        int | None, typer.Option(help=f"Steps for each swap trial.  [default: {defaults.SWAP_EVERY}]")
    ] = None,
    swap_only: Annotated[bool, typer.Option("--swap-only", help="Each step is a swap trial alone.")] = False,
    seed: Annotated[int, typer.Option(help="Of the random numbers.")] = defaults.SEED,
    every: Annotated[int, typer.Option(help="Steps from one frame and row of the log to the next.")] = EVERY,
    trajectory: Annotated[
        Path | None, typer.Option(help="Record frames in an .extxyz or .traj file.")
    ] = None,
    log: Annotated[
        Path | None,
        typer.Option(
            "--log", "--log-file", help="Record energies in a .csv file. torchrun needs the second name."
        ),
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the runs in a .png file.")] = None,
    format: structures.FormatOption = None,
    types: structures.TypesOption = None,
    output_format: structures.OutputFormat = None,
    summary: Annotated[Path | None, typer.Option(help="Also write a CSV table of each run's means.")] = None,
    device: common.DeviceOption = DEVICE,
    precision: common.PrecisionOption = PRECISION,
    resume: structures.ResumeOption = False,
    overwrite: common.OverwriteOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Run molecular dynamics, or swap Monte Carlo, on atomic structures."""
    from cellsmith.atoms.dynamics.settings import DynamicsSettings
    from cellsmith.atoms.jobs.job import Request
    from cellsmith.atoms.jobs.outputs import Outputs
    from cellsmith.atoms.md.job import DynamicsJob, DynamicsOutcome
    from cellsmith.atoms.md.task import Simulating

    settings = DynamicsSettings(
        steps=steps,
        ensemble=ensemble,
        temperature_k=gathered("--temperature-k", temperature_k),
        ramp_to_k=ramp_to_k,
        timestep_fs=timestep_fs,
        thermostat=thermostat,
        thermostat_time_fs=thermostat_time_fs,
        pressure_gpa=gathered("--pressure-gpa", pressure_gpa),
        barostat=barostat,
        barostat_time_fs=barostat_time_fs,
        strain_mask=numbers("--strain-mask", strain_mask, int),
        cell=cell,
        swap=swap,
        swap_every=swap_every,
        swap_only=swap_only,
        seed=seed,
    )
    request = Request(
        inputs=inputs,
        outputs=Outputs(output, summary, trajectory, log, plot),
        format=format,
        types=structures.symbols(types),
        output_format=output_format,
        model=model,
        head=head,
        d3=d3,
        device=device,
        precision=precision,
        resume=resume,
        overwrite=overwrite,
    )
    with DynamicsJob(Simulating(settings, every), request) as job:
        outcome = structures.attend(job)
    if isinstance(outcome, DynamicsOutcome):
        more = {"steps": steps, "runs": list(map(asdict, outcome.runs))}
        structures.conclude(job, outcome, _lines(outcome.runs), more, as_json)
