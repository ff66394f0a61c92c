import csv
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from cellsmith.atoms import defaults
from cellsmith.cli import common, structures
from cellsmith.cli.numbers import gathered, numbers
from cellsmith.core.defaults import DEVICE, MODEL, PRECISION

SHOWN = 20  # results printed
MOST_LISTED = 100  # in the JSON summary


class Stability(NamedTuple):
    id: str
    formula: str
    stable: bool
    instability: str | None
    lowest_frequency_thz: float | None
    zero_point_energy: float
    lo_to_splitting: bool


def _stabilities(table: Path) -> list[Stability]:
    """Of the structures that converged. The table has a row for each temperature."""
    with table.open(encoding="utf-8-sig", newline="") as file:
        firsts = (next(rows) for _, rows in groupby(csv.DictReader(file), itemgetter("index")))
        return [
            Stability(
                id=row["id"].removeprefix("'"),
                formula=row["formula"],
                stable=row["stable"] == "True",
                instability=row["reason"] or None,
                lowest_frequency_thz=float(row["lowest_frequency_THz"])
                if row["lowest_frequency_THz"]
                else None,
                zero_point_energy=float(row["zero_point_energy_eV"]),
                lo_to_splitting=row["lo_to_splitting"] == "True",
            )
            for row in firsts
            if row["status"] == "converged"
        ]


def _lines(results: list[Stability], unstable: int) -> list[str]:
    if not results:
        return []
    lines = [f"  {len(results) - unstable} stable, {unstable} unstable"]
    for result in results[:SHOWN]:
        verdict = f"stable, with a zero-point energy of {result.zero_point_energy:.4f} eV"
        lines.append(f"{result.id} ({result.formula}): {result.instability or verdict}")
    split = sum(result.lo_to_splitting for result in results)
    if split:
        return [*lines, f"LO-TO splitting is included for the {split} with Born charges."]
    return [*lines, "There is no LO-TO splitting: no crystal came with born_effective_charges."]


def phonons(
    inputs: structures.Inputs,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the results.")] = Path(
        defaults.PHONON_FOLDER
    ),
    model: structures.ModelOption = MODEL,
    head: structures.HeadOption = None,
    d3: structures.D3Option = None,
    supercell: Annotated[
        str | None, typer.Option(metavar="N N N", help="The repeats along the three cell vectors.")
    ] = None,
    supercell_length: Annotated[
        float | None,
        typer.Option(help=f"Or its least length in A; by default {defaults.SUPERCELL_LENGTH:g}."),
    ] = None,
    displacement: Annotated[float, typer.Option(help="Of one atom, in A.")] = defaults.DISPLACEMENT,
    temperature_k: Annotated[
        list[str] | None,
        typer.Option(metavar="T...", help="Those of the table; by default 0, 100, ... 1000."),
    ] = None,
    fmax: structures.FmaxOption = defaults.PHONON_FMAX,
    steps: structures.StepsOption = defaults.STEPS,
    cell: structures.CellOption = defaults.CELL,
    pressure_gpa: structures.PressureOption = defaults.PRESSURE_GPA,
    format: structures.FormatOption = None,
    types: structures.TypesOption = None,
    device: common.DeviceOption = DEVICE,
    precision: common.PrecisionOption = PRECISION,
    no_symmetry: structures.NoSymmetryOption = False,
    resume: structures.ResumeOption = False,
    overwrite: common.OverwriteOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Relax structures, then compute their phonons, stability and free energy."""
    from cellsmith.atoms.jobs.job import Job, Request
    from cellsmith.atoms.jobs.outputs import Outputs
    from cellsmith.atoms.studies.phonons.folder import TABLE
    from cellsmith.atoms.studies.phonons.settings import PhononSettings
    from cellsmith.atoms.studies.phonons.task import Vibrating

    settings = PhononSettings(
        supercell=numbers("--supercell", supercell, int),
        supercell_length=supercell_length,
        displacement=displacement,
        fmax=fmax,
        steps=steps,
        cell=cell,
        pressure_gpa=pressure_gpa,
    )
    task = Vibrating(settings, gathered("--temperature-k", temperature_k) or defaults.TEMPERATURES_K)
    request = Request(
        inputs=inputs,
        outputs=Outputs(output),
        format=format,
        types=structures.symbols(types),
        model=model,
        head=head,
        d3=d3,
        device=device,
        precision=precision,
        symmetry=not no_symmetry,
        resume=resume,
        overwrite=overwrite,
    )
    with Job(task, request) as job:
        outcome = structures.attend(job)
        if outcome is None:
            return
        results = _stabilities(output / TABLE)
        unstable = sum(not result.stable for result in results)
        listed = [result._asdict() for result in results[:MOST_LISTED]]
        entries = {"stable": len(results) - unstable, "unstable": unstable, "results": listed}
        structures.conclude(job, outcome, _lines(results, unstable), entries, as_json)
