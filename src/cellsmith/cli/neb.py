import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cellsmith.atoms import defaults
from cellsmith.cli import common, structures
from cellsmith.core.defaults import DEVICE, MODEL, PRECISION

if TYPE_CHECKING:
    from cellsmith.atoms.bands.band import BandSummary

SHOWN = 20  # bands printed


def _line(band: "BandSummary") -> str:
    if band.status == "failed":
        return f"{band.id}: failed: {band.reason}"
    parts = [f"{band.barrier:.3f} eV forward, {band.reverse_barrier:.3f} eV back"]
    parts.append(f"{band.force_calls} force calls")
    parts += [f"image {image} is an intermediate minimum" for image in band.intermediate_minima]
    if band.remark is not None:
        parts.append(band.remark)
    if band.status != "converged":
        parts.append("not converged")
    return f"{band.id}: {'; '.join(parts)}"


def _lines(bands: "list[BandSummary]") -> list[str]:
    lines = list(map(_line, bands[:SHOWN]))
    if len(bands) > SHOWN:
        lines.append(f"... and {len(bands) - SHOWN} more; --json gives them all")
    return lines


def _entry(band: "BandSummary") -> dict[str, object]:
    """JSON has no NaN."""
    lacking = {"barrier": None, "reverse_barrier": None} if math.isnan(band.barrier) else {}
    return asdict(band) | lacking


def neb(
    inputs: structures.Inputs,
    output: structures.Output = Path(defaults.BANDS_FILE),
    model: structures.ModelOption = MODEL,
    head: structures.HeadOption = None,
    d3: structures.D3Option = None,
    images: Annotated[int, typer.Option(help="Of each band, between its ends.")] = defaults.IMAGES,
    fmax: structures.FmaxOption = defaults.FMAX,
    steps: Annotated[int, typer.Option(help="The most steps for a band, and for each end.")] = defaults.STEPS,
    as_given: Annotated[
        bool, typer.Option("--as-given", help="Do not shift or turn an end, nor renumber its like atoms.")
    ] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the energy along the bands in a .png file.")] = None,
    format: structures.FormatOption = None,
    types: structures.TypesOption = None,
    output_format: structures.OutputFormat = None,
    device: common.DeviceOption = DEVICE,
    precision: common.PrecisionOption = PRECISION,
    no_symmetry: structures.NoSymmetryOption = False,
    resume: structures.ResumeOption = False,
    overwrite: common.OverwriteOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Find barriers with nudged elastic bands. The structures pair up: start, end, start, end."""
    from cellsmith.atoms.bands.job import BandJob, BandsOutcome
    from cellsmith.atoms.bands.settings import BandSettings
    from cellsmith.atoms.bands.task import Banding
    from cellsmith.atoms.jobs.job import Request
    from cellsmith.atoms.jobs.outputs import Outputs

    task = Banding(BandSettings(images=images, fmax=fmax, steps=steps, as_given=as_given))
    request = Request(
        inputs=inputs,
        outputs=Outputs(output, plot=plot),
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
    with BandJob(task, request) as job:
        outcome = structures.attend(job)
    if isinstance(outcome, BandsOutcome):
        more = {"bands": list(map(_entry, outcome.bands))}
        structures.conclude(job, outcome, _lines(outcome.bands), more, as_json)
