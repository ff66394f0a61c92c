"""`relax_files`, `evaluate_files` and `elastic_files`: the commands' jobs, for Python."""

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from cellsmith.atoms import defaults, files
from cellsmith.atoms.calls import CALLER
from cellsmith.atoms.jobs.job import Job, Outcome, Request
from cellsmith.atoms.jobs.outputs import Outputs
from cellsmith.atoms.jobs.tasks import Evaluating, Relaxing, Straining
from cellsmith.atoms.relax.settings import Settings
from cellsmith.core.defaults import MODEL
from cellsmith.core.errors import InputError, NotConverged
from cellsmith.core.keywords import known_keywords
from cellsmith.core.options import as_flag

FileName = str | os.PathLike[str]


def as_path(name: str, given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"{name} must be a path, not of type {type(given).__name__}")
    return Path(given)


def as_optional_path(name: str, given: object) -> Path | None:
    return None if given is None else as_path(name, given)


def input_paths(given: FileName | Iterable[FileName]) -> list[Path]:
    each = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    paths = [as_path("each of the inputs", item) for item in each]
    if not paths:
        raise InputError("inputs names no file")
    return paths


def _outputs(
    output: FileName, summary: FileName | None = None, trajectory: FileName | None = None
) -> Outputs:
    return Outputs(
        results=as_path("output", output),
        summary=as_optional_path("summary", summary),
        trajectory=as_optional_path("trajectory", trajectory),
    )


def run_job(job: Job) -> Outcome | None:
    """Warn once of all that the command's exit status 1 stands for, and of each remark that it prints."""
    as_flag("resume", job.request.resume)
    as_flag("overwrite", job.request.overwrite)
    with job:
        outcome = job.run()
    if outcome is None:
        return None
    problems = outcome.tally.problems
    if problems.count:
        first = problems.first[0]
        cause = f"{first['source']}: {first.get('reason', 'not converged')}"
        message = f"{cause}. In all, {problems.count} failed, did not converge or could not be read"
        warnings.warn(message, NotConverged, stacklevel=CALLER)
    for remark in (*files.skipping_remarks(outcome.skipped), *outcome.remarks):
        warnings.warn(remark, stacklevel=CALLER)
    return outcome


@known_keywords
def relax_files(
    inputs: FileName | Iterable[FileName],
    output: FileName,
    model: object = MODEL,
    *,
    optimizer: str = defaults.OPTIMIZER,
    fmax: float = defaults.FMAX,
    steps: int = defaults.STEPS,
    pressure_gpa: float = defaults.PRESSURE_GPA,
    cell: str = defaults.CELL,
    cell_filter: str = defaults.CELL_FILTER,
    keep_symmetry: bool = False,
    strain_mask: Sequence[int] | None = None,
    hydrostatic_strain: bool = False,
    constant_volume: bool = False,
    minimum: bool = False,
    seed: int = 0,
    trajectory: FileName | None = None,
    summary: FileName | None = None,
    output_format: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    format: str | None = None,
    types: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    head: str | None = None,
    d3: str | None = None,
    symmetry: bool = True,
) -> Outcome | None:
    """Do what `cellsmith relax` does, with any model that `relax` takes. Ranks but the first get None."""
    request = Request(
        inputs=input_paths(inputs),
        outputs=_outputs(output, summary, trajectory),
        output_format=output_format,
        resume=resume,
        overwrite=overwrite,
        format=format,
        types=types,
        model=model,
        device=device,
        precision=precision,
        head=head,
        d3=d3,
        symmetry=symmetry,
    )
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
    return run_job(Job(Relaxing(settings), request))


@known_keywords
def evaluate_files(
    inputs: FileName | Iterable[FileName],
    output: FileName,
    model: object = MODEL,
    *,
    summary: FileName | None = None,
    output_format: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    format: str | None = None,
    types: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    head: str | None = None,
    d3: str | None = None,
    symmetry: bool = True,
) -> Outcome | None:
    """Do what `cellsmith evaluate` does, as `relax_files`."""
    request = Request(
        inputs=input_paths(inputs),
        outputs=_outputs(output, summary),
        output_format=output_format,
        resume=resume,
        overwrite=overwrite,
        format=format,
        types=types,
        model=model,
        device=device,
        precision=precision,
        head=head,
        d3=d3,
        symmetry=symmetry,
    )
    return run_job(Job(Evaluating(), request))


@known_keywords
def elastic_files(
    inputs: FileName | Iterable[FileName],
    output: FileName,
    model: object = MODEL,
    *,
    strain: float = defaults.ELASTIC_STRAIN,
    fmax: float = defaults.ELASTIC_FMAX,
    steps: int = defaults.STEPS,
    cell: str = defaults.CELL,
    keep_symmetry: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    format: str | None = None,
    types: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    head: str | None = None,
    d3: str | None = None,
    symmetry: bool = True,
) -> Outcome | None:
    """Do what `cellsmith elastic` does, as `relax_files`."""
    request = Request(
        inputs=input_paths(inputs),
        outputs=_outputs(output),
        resume=resume,
        overwrite=overwrite,
        format=format,
        types=types,
        model=model,
        device=device,
        precision=precision,
        head=head,
        d3=d3,
        symmetry=symmetry,
    )
    settings = Settings(fmax=fmax, steps=steps, cell=cell, keep_symmetry=keep_symmetry)
    return run_job(Job(Straining(settings, strain), request))
